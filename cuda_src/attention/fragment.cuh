// 16 rows of a matrix in a warp's registers, as both kinds of tensor core instruction hold them.
#pragma once

#include "common/convert.cuh"

namespace te {

constexpr int kFragmentRows = 16;
constexpr int kStep = 16;  // of the summed axis, that one instruction takes
constexpr float kInfinity = __builtin_bit_cast(float, 0x7f800000);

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

template <class Op>
TE_DEVICE float across_quad(float value, Op op) {
  value = op(value, ptx::shuffle_xor(value, 1));
  return op(value, ptx::shuffle_xor(value, 2));
}

// A fragment in 16 bits, as the left factor of a product.
template <class T, int kCols>
struct Factor {
  Pack<T, 8> step[kCols / kStep];
};

template <class T, int kCols>
TE_DEVICE Factor<T, kCols> to_factor(const Fragment<kCols>& fragment) {
  Factor<T, kCols> factor;
  TE_UNROLL
  for (int s = 0; s < kCols / kStep; ++s) {
    factor.step[s] = narrow<T>(Floats<8>::of([&](int i) { return fragment[8 * s + i]; }));
  }
  return factor;
}

// Where a fragment of scores starts, at multiples of 16. The forward pass has a query in each row,
// and the backward pass a key.
template <bool kRowsAreKeys>
struct Corner {
  int query, key;

  TE_DEVICE int query_at(int half, int i) const { return query + offset<!kRowsAreKeys>(half, i); }
  TE_DEVICE int key_at(int half, int i) const { return key + offset<kRowsAreKeys>(half, i); }

 private:
  template <bool kDown>
  static TE_DEVICE int offset(int half, int i) {
    return kDown ? Fragment<kStep>::row(half) : Fragment<kStep>::col(i);
  }
};

}  // namespace te
