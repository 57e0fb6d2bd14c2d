// From an amax to a scale.
#pragma once

#include "common/convert.cuh"

namespace te {

// What values are multiplied by, and its inverse in the form that is stored.
template <class Stored>
struct Scale {
  float factor;
  Stored inverse;
};

struct ScaleOptions {
  float epsilon;  // the least amax
  int power_of_two;
};

// Maps amax to Fp8's largest value. An amax of 0 or infinity gives 1; an overflow gives `cap`.
template <class Fp8>
TE_DEVICE Scale<float> scale_to_fit(float amax, const ScaleOptions& options, float cap) {
  amax = fmaxf(amax, options.epsilon);
  float factor = amax > 0 && amax <= Format<float>::kMax ? Format<Fp8>::kMax / amax : 1;
  if (factor > Format<float>::kMax) factor = cap;
  if (options.power_of_two) factor = bit_cast<float>(bit_cast<u32>(factor) & 0x7f800000);
  return {factor, 1 / factor};
}

// MXFP8: the inverse is amax / max, rounded up to a power of two. `amax` is never NaN.
template <class Fp8>
TE_DEVICE Scale<e8m0> microscale(float amax) {
  const float ratio = amax * (1 / Format<Fp8>::kMax);
#if TE_HAS_E8M0_CONVERSION
  const u32 code = ptx::to_e8m0_up(ratio);
#else
  const u32 bits = bit_cast<u32>(ratio);
  const u32 code = ratio <= 0x1p-127f ? 0 : lesser((bits + 0x7fffff) >> 23, 254u);
#endif
  return {to_float(e8m0(254 - code)), e8m0(code)};
}

}  // namespace te
