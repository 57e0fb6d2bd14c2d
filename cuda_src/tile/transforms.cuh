// Transforms map the elements at one place in kInputs matrices to kParts values. Parts lie side by
// side in the result.
//
//   Options                 the type of args.transform
//   begin(args, row, col)   before each patch, with the patch's place in the matrix
//   apply(in, out, r, c)    for the element at (r, c) of the patch
#pragma once

#include "common/convert.cuh"
#include "scaling/scale_grid.cuh"
#include "tile/geometry.cuh"

namespace te {

struct Identity {
  static constexpr int kInputs = 1, kParts = 1;
  using Options = int;  // none

  template <class Args>
  TE_DEVICE void begin(const Args&, i64, i64) {}
  TE_DEVICE void apply(const float* in, float* out, int, int) const { out[0] = in[0]; }
};

// Multiplies each block of kBlockRows x kBlockCols by its stored inverse scale. One scale for the
// whole tensor is a grid of strides 0.
template <class Stored, int kBlockRows, int kBlockCols, bool kSwizzled>
struct Rescale : Identity {
  static constexpr int kRows = kBlockRows == 1 ? kMostPatchRows : 1;
  static constexpr int kCols = kBlockCols == 1 ? kPatchCols : 1;
  float inverse[kRows][kCols];

  template <class Args>
  TE_DEVICE void begin(const Args& args, u64 row, u64 col) {
    const ScaleGrid& grid = args.rowwise_scales;
    TE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      TE_UNROLL
      for (int c = 0; c < kCols; ++c) {
        const i64 i = lesser<i64>(row / kBlockRows + r, grid.rows - 1);
        const i64 j = lesser<i64>(col / kBlockCols + c, grid.cols - 1);
        inverse[r][c] = to_float(grid.at<Stored, kSwizzled, kBlockRows == 1>(i, j));
      }
    }
  }

  TE_DEVICE void apply(const float* in, float* out, int r, int c) const {
    out[0] = in[0] * inverse[r % kRows][c % kCols];
  }
};

}  // namespace te
