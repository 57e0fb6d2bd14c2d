// A matrix in shared memory, laid out as TMA writes it and as both kinds of product read it without
// bank conflicts: panels of 64 columns, in which vector c of row r has the place c ^ r % 8.
#pragma once

#include "attention/fragment.cuh"
#include "attention/heads.cuh"
#include "common/ptx_matrix.cuh"

namespace te {

constexpr int kPanelCols = 64;

// The order of the four 8 x 8 blocks of a 16 x 16 square.
enum class Blocks { kDownFirst, kAcrossFirst };

// It must start at a multiple of 1024 bytes.
template <class T, int kRows, int kCols>
struct alignas(kVectorBytes) Tile {
  static constexpr int kPanels = ceil_div(kCols, kPanelCols);
  static_assert(kRows % kFragmentRows == 0);

  T panel[kPanels][kRows * kPanelCols];

  // The square at (row, col), multiples of 16. With kTranspose each block is transposed.
  template <Blocks kOrder, bool kTranspose>
  TE_DEVICE Pack<T, 8> square(int row, int col) const {
    const int block = lane_index() / 8, minor = block % 2, major = block / 2;
    const int down = kOrder == Blocks::kDownFirst ? minor : major;
    const int across = kOrder == Blocks::kDownFirst ? major : minor;
    return ptx::load_blocks<kTranspose>(at(row, col, down * 8 + lane_index() % 8, across));
  }

  template <int kWidth>
  TE_DEVICE Factor<T, kWidth> factor(int row) const {
    Factor<T, kWidth> rows;
    TE_UNROLL
    for (int s = 0; s < kWidth / kStep; ++s) {
      rows.step[s] = square<Blocks::kDownFirst, false>(row, s * kStep);
    }
    return rows;
  }

  TE_DEVICE void store(int row, const Factor<T, kCols>& rows) {
    const int lane = lane_index();
    TE_UNROLL
    for (int s = 0; s < kCols / kStep; ++s) {
#if TE_HAS_WARPGROUP_MMA
      ptx::store_blocks(at(row, s * kStep, lane % 16, lane / 16), rows.step[s]);
#else
      TE_UNROLL
      for (int block = 0; block < 4; ++block) {
        T* const vector = at(row, s * kStep, block % 2 * 8 + lane / 4, block / 2);
        Pack<T, 2>{rows.step[s].word[block]}.store(vector + lane % 4 * 2);
      }
#endif
    }
  }

  // The whole block starts to fill it, with zeros past the rows' ends.
  template <int kDim, class Cfg>
  TE_DEVICE void request(const Rows<T>& rows) {
    constexpr int kAcross = kPanelCols / kChunk, kDown = Cfg::kThreads / kAcross;
    const int down = threadIdx.x / kAcross, across = threadIdx.x % kAcross;
    const T* const own = rows.first + down * rows.stride + across * kChunk;
    TE_UNROLL
    for (int row = 0; row < kRows; row += kDown) {
      if (kRows % kDown && row + down >= kRows) break;
      TE_UNROLL
      for (int col = 0; col < kCols; col += kPanelCols) {
        T* const target = at(row, col, down, across);
        if constexpr (Cfg::kAligned) {
          const bool wide = col + kPanelCols <= kDim || col + across * kChunk < kDim;
          ptx::copy_async_or_zero(target, own + row * rows.stride + col,
                                  wide && row + down < rows.count);
        } else {
          rows.template chunk<kDim, false>(row + down, col + across * kChunk).store(target);
        }
      }
    }
  }

 private:
  // The vector `down` rows and `across` vectors from (row, col). Those two differ from lane to lane
  // and the others seldom do, so most of an address is the instruction's constant.
  TE_DEVICE T* at(int row, int col, int down, int across) const {
    const u32 own = down * kPanelCols | (across ^ down % 8) * kChunk;
    const T* const corner = panel[u32(col) / kPanelCols] + row * kPanelCols;
    return const_cast<T*>(corner) + (own ^ u32(col) % kPanelCols);
  }
};

// Returns once all that the block has requested is there, and every warp has got this far.
TE_DEVICE void await_tiles() {
  ptx::copy_async_commit();
  ptx::copy_async_await<0>();
  ptx::sync_block();
}

}  // namespace te
