// The last step of both norms, written once so that every kernel gives the same bits.
#pragma once

#include "common/floats.cuh"

namespace te {

// RMSNorm has neither mean nor beta.
template <class Cfg>
TE_DEVICE float normalize(float x, float mean, float rstd, float gamma, float beta) {
  if constexpr (Cfg::kZeroCentered) gamma += 1;
  return Cfg::kCenters ? fmaf((x - mean) * rstd, gamma, beta) : x * rstd * gamma;
}

}  // namespace te
