// 16 rows of a matrix in a warp's registers, as both kinds of tensor core instruction hold them.
#pragma once

#include "common/convert.cuh"

namespace te {

constexpr int kFragmentRows = 16;

// How much of the summed axis one instruction takes: 16 elements of 16 bits, or 32 of FP8.
template <class T>
constexpr int kStep = 32 / sizeof(T);

TE_DEVICE int lane_index() { return threadIdx.x % kWarpSize; }

// Four adjacent lanes, a quad, share two rows. A thread has kPerRow elements of each.
template <int kCols>
struct Fragment : Floats<kCols / 2> {
  static constexpr int kPerRow = kCols / 4;

  static TE_DEVICE int row(int half) { return lane_index() / 4 + 8 * half; }
  static TE_DEVICE int col(int i) { return lane_index() % 4 * 2 + i / 2 * 8 + i % 2; }

  TE_DEVICE float& at(int half, int i) { return this->value[i / 2 * 4 + half * 2 + i % 2]; }
  TE_DEVICE float at(int half, int i) const { return this->value[i / 2 * 4 + half * 2 + i % 2]; }

  // f(element, half, i)
  template <class F>
  TE_DEVICE void each(F f) {
    TE_UNROLL
    for (int v = 0; v < kCols / 2; ++v) f(this->value[v], v / 2 % 2, v / 4 * 2 + v % 2);
  }
};

// kPart columns of `whole`, from `col` on.
template <int kPart, int kCols>
TE_DEVICE Fragment<kPart> columns(const Fragment<kCols>& whole, int col) {
  return {Floats<kPart / 2>::of([&](int i) { return whole[col / 2 + i]; })};
}

// Over this thread's part of a row, in two chains so that neither waits for its own results.
template <int kCols, class Op>
TE_DEVICE float fold_row(const Fragment<kCols>& s, int half, Op op) {
  Floats<2> chain{s.at(half, 0), s.at(half, 1)};
  TE_UNROLL
  for (int i = 2; i < s.kPerRow; ++i) chain[i % 2] = op(chain[i % 2], s.at(half, i));
  return chain.fold(op);
}

template <class Op>
TE_DEVICE float across_quad(float value, Op op) {
  value = op(value, ptx::shuffle_xor(value, 1));
  return op(value, ptx::shuffle_xor(value, 2));
}

// The left operand of a matmul, 16 x kCols of T. A step has four words: the upper and the lower row
// in the step's first half, and the same in its second. A quad's lanes hold adjacent words of a
// row.
template <class T, int kCols>
struct RegisterTile {
  using Element = T;
  static constexpr int kSteps = kCols / kStep<T>;
  static_assert(kCols % kStep<T> == 0);

  Pack<T, kStep<T> / 2> step[kSteps];
};

// Rounds a fragment to T, and leaves each element in its lane. That is the right order for 16 bits.
// In FP8, place 4t + i of every 16 columns gets the column 2t + i % 2 + i / 2 * 8, which costs
// nothing if the other operand's summed axis has that order too.
template <class T, int kCols>
TE_DEVICE RegisterTile<T, kCols> to_interleaved_operand(const Fragment<kCols>& fragment) {
  constexpr int kPerWord = 4 / sizeof(T);
  RegisterTile<T, kCols> operand;
  TE_UNROLL
  for (int s = 0; s < operand.kSteps; ++s) {
    operand.step[s] = narrow<T>(Floats<4 * kPerWord>::of([&](int i) {
      const int word = i / kPerWord;
      return fragment.at(word % 2, (2 * s + word / 2) * kPerWord + i % kPerWord);
    }));
  }
  return operand;
}

// Rounds a fragment to T, with its columns in order. FP8 takes two shuffles for each word.
template <class T, int kCols>
TE_DEVICE RegisterTile<T, kCols> to_operand(const Fragment<kCols>& fragment) {
  auto operand = to_interleaved_operand<T>(fragment);
  if constexpr (sizeof(T) == 1) {
    const auto from_lane = [](u32 word, int flip) {
      return bit_cast<u32>(ptx::shuffle_xor(bit_cast<float>(word), flip));
    };
    const int lane = lane_index() % 4;
    TE_UNROLL
    for (int i = 0; i < 4 * operand.kSteps; ++i) {
      // Neighbours pool their pairs, which leaves the quad's words in the order 0, 2, 1, 3.
      u32& word = operand.step[i / 4].word[i % 4];
      word = ptx::permute_bytes(word, from_lane(word, 1), lane % 2 ? 0x3276 : 0x5410);
      const u32 opposite = from_lane(word, 3);
      if (lane == 1 || lane == 2) word = opposite;
    }
  }
  return operand;
}

}  // namespace te
