// Products by mma.sync, in which each warp reads the whole right factor from shared memory.
#pragma once

#include "attention/tile.cuh"

namespace te {

// d[m] += a[m] b, over kDepth, where a(m, step) gives a square of the left factor. b is the part of
// `tile` from column `col`, or with kTransposed the transpose of that.
template <int kDepth, bool kTransposed, int kCols, int kCount, class A, class B>
TE_DEVICE void warp_product(Fragment<kCols> (&d)[kCount], A a, const B& tile, int col = 0) {
  TE_UNROLL
  for (int step = 0; step < ceil_div(kDepth, kStep); ++step) {
    decltype(a(0, 0)) left[kCount];
    TE_UNROLL
    for (int m = 0; m < kCount; ++m) left[m] = a(m, step);
    TE_UNROLL
    for (int n = 0; n < kCols; n += 16) {
      const int k = step * kStep;
      const auto b = kTransposed ? tile.template square<Blocks::kAcrossFirst, false>(n, col + k)
                                 : tile.template square<Blocks::kDownFirst, true>(k, col + n);
      TE_UNROLL
      for (int m = 0; m < kCount; ++m) {
        ptx::warp_mma(&d[m][n / 2], left[m], b.word[0], b.word[1]);
        ptx::warp_mma(&d[m][n / 2 + 4], left[m], b.word[2], b.word[3]);
      }
    }
  }
}

// As a left factor: the rows of `tile` from `row`.
template <class A>
TE_DEVICE auto rows_of(const A& tile, int row) {
  return [&tile, row](int m, int step) {
    return tile.template square<Blocks::kDownFirst, false>(row + m * kFragmentRows, step * kStep);
  };
}

// As a left factor: the columns of `tile` from `col`.
template <class A>
TE_DEVICE auto columns_of(const A& tile, int col) {
  return [&tile, col](int m, int step) {
    return tile.template square<Blocks::kAcrossFirst, true>(step * kStep, col + m * kFragmentRows);
  };
}

template <class T, int kCols>
TE_DEVICE auto registers_of(const Factor<T, kCols>* factors) {
  return [factors](int m, int step) { return factors[m].step[step]; };
}

}  // namespace te
