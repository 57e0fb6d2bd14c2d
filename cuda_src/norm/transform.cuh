// A norm as a transform of the tile kernel, from statistics that a first pass has saved. This is
// how a norm reaches the layouts whose scales need more than one row.
#pragma once

#include "common/convert.cuh"
#include "norm/formula.cuh"
#include "tile/transforms.cuh"

namespace te {

// The result is rounded to Held.
template <class Weight, class Held, bool kHasMean, bool kAddsOne>
struct Normalize {
  static constexpr int kInputs = 1, kParts = 1;
  static constexpr bool kCenters = kHasMean, kZeroCentered = kAddsOne;

  struct Options {
    const float *mean, *rstd;
    const Weight *gamma, *beta;
    i64 gamma_stride, beta_stride;
  };

  float mean[kMostPatchRows], rstd[kMostPatchRows];
  float gamma[kPatchCols], beta[kPatchCols];

  template <class Args>
  TE_DEVICE void begin(const Args& args, i64 row, i64 col) {
    const Options& from = args.transform;
    const auto weight = [](const Weight* address) {
      return widen(Pack<Weight, 1>::load(address))[0];
    };
    TE_UNROLL
    for (int r = 0; r < kMostPatchRows; ++r) {
      const i64 i = lesser(row + r, args.rows - 1);
      mean[r] = kCenters ? from.mean[i] : 0;
      rstd[r] = from.rstd[i];
    }
    TE_UNROLL
    for (int c = 0; c < kPatchCols; ++c) {
      const i64 j = lesser(col + c, args.cols - 1);
      gamma[c] = weight(from.gamma + j * from.gamma_stride);
      beta[c] = kCenters ? weight(from.beta + j * from.beta_stride) : 0;
    }
  }

  TE_DEVICE void apply(const float* in, float* out, int r, int c) const {
    const float y = normalize<Normalize>(in[0], mean[r], rstd[r], gamma[c], beta[c]);
    out[0] = rounded_to<Held>(y);
  }
};

// (x, residual) -> (x + residual), for cuDNN's norms, which do not fuse it.
struct Add : Identity {
  static constexpr int kInputs = 2;
  TE_DEVICE void apply(const float* in, float* out, int, int) const { out[0] = in[0] + in[1]; }
};

}  // namespace te
