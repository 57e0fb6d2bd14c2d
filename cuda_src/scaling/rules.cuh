// From an amax to a scale.
#pragma once

#include "common/convert.cuh"

namespace te {

enum class Scaling { kNone, kDelayed, kCurrent, kMxfp8, kBlock };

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

template <Scaling kScaling>
using StoredScale = Select<kScaling == Scaling::kMxfp8, e8m0, float>;

// The scale of a block of values of type Held.
template <class Fp8, Scaling kScaling, class Held>
TE_DEVICE Scale<StoredScale<kScaling>> block_scale(float amax, const ScaleOptions& options) {
  if constexpr (kScaling == Scaling::kMxfp8) {
    return microscale<Fp8>(amax);
  } else {
    return scale_to_fit<Fp8>(amax, options, Format<Held>::kMax);
  }
}

struct TensorScaleArgs {
  const float* source;  // the scale (kDelayed) or the amax (kCurrent)
  float* inverse[2];    // either may be null
};

// The factor for a whole tensor, or 1 if there is none. The first block stores its inverse.
template <class Fp8, Scaling kScaling>
TE_DEVICE float tensor_factor(const TensorScaleArgs& args, const ScaleOptions& options) {
  if constexpr (kScaling == Scaling::kDelayed || kScaling == Scaling::kCurrent) {
    float factor = *args.source;
    if constexpr (kScaling == Scaling::kCurrent) {
      factor = scale_to_fit<Fp8>(factor, options, Format<float>::kMax).factor;
    }
    if (blockIdx.x == 0 && threadIdx.x < 2) {
      if (float* inverse = args.inverse[threadIdx.x]) *inverse = 1 / factor;
    }
    return factor;
  } else {
    return 1;
  }
}

}  // namespace te
