// The arithmetic of the tensor cores, and how a warp's registers hold its matrices.
#pragma once

#include <cstring>

#include "emulator.h"

namespace emulator {

constexpr int kWarpRows = 16;  // of a and of d
constexpr int kDepth = 16;     // the summed axis

// The values of all 16-bit codes.
inline const float* values_of(bool is_f16) {
  static const auto tables = [] {
    std::vector<float> both(2 << 16);
    for (u32 code = 0; code < 1 << 16; ++code) {
      both[code] = bit_cast<float>(code << 16);
      both[code + (1 << 16)] = ptx::from_f16(code);
    }
    return both;
  }();
  return &tables[is_f16 << 16];
}

// Where a lane's pair of elements lies in a dense matrix of 16 rows. Its pairs go through the 8 x 8
// blocks, down first and then across.
constexpr int place_of_pair(int lane, int pair, int cols) {
  return (pair % 2 * 8 + lane / 4) * cols + pair / 2 * 8 + lane % 4 * 2;
}

// Puts a lane's four words into a[16, 16].
inline void place_words(float* a, int lane, const u32* words, const float* values) {
  for (int pair = 0; pair < 4; ++pair) {
    float* to = a + place_of_pair(lane, pair, kDepth);
    to[0] = values[u16(words[pair])];
    to[1] = values[words[pair] >> 16];
  }
}

// Puts a lane's sums into d[16, n].
inline void place_sums(float* d, int n, int lane, const float* sums) {
  for (int pair = 0; pair < n / 4; ++pair) {
    std::memcpy(d + place_of_pair(lane, pair, n), sums + 2 * pair, 2 * sizeof(float));
  }
}

// The reverse.
inline void take_sums(const float* d, int n, int lane, float* sums) {
  for (int pair = 0; pair < n / 4; ++pair) {
    std::memcpy(sums + 2 * pair, d + place_of_pair(lane, pair, n), 2 * sizeof(float));
  }
}

// d[rows, n] += a[rows, 16] b[16, n]. The manual leaves the order and the rounding of a sum open.
inline void add_product(float* d, const float* a, const float* b, int rows, int n) {
  using Four [[gnu::vector_size(16), gnu::aligned(4)]] = float;
  for (int row = 0; row < rows; ++row) {
    for (int col = 0; col < n; col += 8) {
      Four left{}, right{};
#pragma GCC unroll 16
      for (int k = 0; k < kDepth; ++k) {
        const Four* line = reinterpret_cast<const Four*>(b + k * n + col);
        left += a[row * kDepth + k] * line[0];
        right += a[row * kDepth + k] * line[1];
      }
      Four* sums = reinterpret_cast<Four*>(d + row * n + col);
      sums[0] += left;
      sums[1] += right;
    }
  }
}

}  // namespace emulator
