// The tanh that caps scores.
//
// tanh.approx may be off by 2^-11 of its value, which under a cap of 50 is 2% of a weight. It would
// also double the work of the special function unit, which the exponentials already keep busy.
// Scores are mostly far below their cap, so most tiles take a polynomial instead, whose few
// instructions run between the exponentials. The other tiles take a pass of `exact_tanh` first.
#pragma once

#include "mma/fragment.cuh"

namespace te {

// An odd polynomial of degree 5 that only rises, and so keeps -infinity as it is.
struct Quintic {
  float first, third, fifth;

  // For scores that have been capped already. A last term of 0 would make NaN of the hidden ones.
  static TE_DEVICE Quintic line(float slope) { return {slope, 0, 0x1p-126f}; }

  // The value over x.
  TE_DEVICE float ratio(float x) const {
    const float square = x * x;
    return fmaf(fmaf(fifth, square, third), square, first);
  }
};

// The cap as a polynomial in q k^T, with a relative error of 1.5e-6 within `reach` of 0. Only the
// upper side needs a check. Below -reach, both the true weight and the polynomial's are too small
// to count, provided that the base-2 logarithm of the row's sum is at least `floor`.
struct ShortCap {
  Quintic fraction, log;  // give the score as a fraction of the cap, and as a base-2 logarithm
  float reach;
  float floor, ceiling;  // the latter is `log` at `reach`
};

struct SoftcapArgs {
  float limit, inverse;
  float scale;  // from q k^T to tanh's argument
  ShortCap short_cap;
};

// With a relative error under 1e-6. With kKeepsHidden, -infinity stays as it is.
template <bool kKeepsHidden>
TE_DEVICE float exact_tanh(float x) {
  const float far = fmaf(-2, ptx::reciprocal(1 + ptx::exp2(x * (2 * kLog2E))), 1);
  const float square = x * x;
  const float near =
      x * fmaf(fmaf(fmaf(-0.044750623f, square, 0.1320536f), square, -0.3332816f), square, 1);
  return kKeepsHidden && x == -kInfinity ? x : fabsf(x) > 0.5f ? far : near;
}

// tanh's slope, from its value. It is 0 for a hidden score.
TE_DEVICE float tanh_slope(float value) { return ptx::saturate(fmaf(-value, value, 1)); }

}  // namespace te
