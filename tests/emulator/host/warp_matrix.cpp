// A warp's matrix instructions. Each costs a lane one switch, and the last lane does all the work.
#include "fragments.h"

namespace emulator {
namespace {

constexpr int kBlockSide = 8;

// A lane's part in moving four blocks.
struct Move {
  u16* row;
  u16* elements;  // two of each block
};

// Calls visit(in shared memory, in a register) for each element.
template <bool kTranspose>
void for_each_element(const Lanes& lanes, auto visit) {
  const auto move = [&](int lane) -> const Move& { return *static_cast<Move*>(lanes[lane]); };
  for (int lane = 0; lane < kWarpSize; ++lane) {
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) {
      int row = lane / 4, col = lane % 4 * 2 + i % 2;
      if (kTranspose) std::swap(row, col);
      visit(move(i / 2 * kBlockSide + row).row[col], move(lane).elements[i]);
    }
  }
}

template <bool kTranspose>
void load_for_warp(const Lanes& lanes) {
  for_each_element<kTranspose>(lanes, [](u16 shared, u16& held) { held = shared; });
}

template <bool kTranspose>
void store_for_warp(const Lanes& lanes) {
  for_each_element<kTranspose>(lanes, [](u16& shared, u16 held) { shared = held; });
  for (void* lane : lanes) note_write(static_cast<Move*>(lane)->row, kVectorBytes);
}

Move begin_move(const void* row, const u32* words) {
  shared_offset(row, kVectorBytes, kVectorBytes, "a row of a block");
  return {static_cast<u16*>(const_cast<void*>(row)),
          reinterpret_cast<u16*>(const_cast<u32*>(words))};
}

// A lane's part in a matmul.
struct Fragments {
  Element a_type, b_type;
  float* d;
  const u32* a;
  u32 b[2];
};

template <int kDepth>
void multiply_for_warp(const Lanes& lanes) {
  constexpr int n = kBlockSide, kPerWord = kDepth / 8;
  const auto of = [&](int lane) -> Fragments& { return *static_cast<Fragments*>(lanes[lane]); };
  float a[kWarpRows * kDepth], b[kDepth * n], d[kWarpRows * n];
  for (int lane = 0; lane < kWarpSize; ++lane) {
    place_words(a, lane, of(lane).a, of(0).a_type);
    place_sums(d, n, lane, of(lane).d);
    for (int word = 0; word < 2; ++word) {
      float* to = b + (word * 4 + lane % 4) * kPerWord * n + lane / 4;
      decode(of(0).b_type, &of(lane).b[word], sizeof(u32), to, n);
    }
  }
  add_matmul<kDepth>(d, a, b, kWarpRows, n);
  for (int lane = 0; lane < kWarpSize; ++lane) take_sums(d, n, lane, of(lane).d);
}

}  // namespace

void load_blocks(u32* words, const void* row, bool transpose) {
  Move move = begin_move(row, words);
  note_read(row, kVectorBytes);
  meet_warp("at load_blocks", &move, transpose ? load_for_warp<true> : load_for_warp<false>);
}

void store_blocks(void* row, const u32* words, bool transpose) {
  Move move = begin_move(row, words);
  meet_warp("at store_blocks", &move, transpose ? store_for_warp<true> : store_for_warp<false>);
}

void warp_mma(Element a_type, Element b_type, float* d, const u32* a, u32 b0, u32 b1) {
  Fragments fragments{a_type, b_type, d, a, {b0, b1}};
  meet_warp("at warp_mma", &fragments,
            depth_of(a_type) == 16 ? multiply_for_warp<16> : multiply_for_warp<32>);
}

}  // namespace emulator
