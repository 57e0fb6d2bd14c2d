// Packs of any float type to float32 and back. GPUs without FP8 instructions get the same bytes.
#pragma once

#include "common/floats.cuh"
#include "common/ptx.cuh"

namespace te {

template <class T>
struct Format;
template <>
struct Format<float> {
  static constexpr float kMax = 0x1.fffffep127f;
};
template <>
struct Format<bf16> {
  static constexpr float kMax = 0x1.fep127f;
};
template <>
struct Format<f16> {
  static constexpr float kMax = 65504;
};
template <>
struct Format<e4m3> {
  static constexpr float kMax = 448;
  static constexpr int kMantissaBits = 3, kBias = 7;
};
template <>
struct Format<e5m2> {
  static constexpr float kMax = 57344;
  static constexpr int kMantissaBits = 2, kBias = 15;
};

constexpr u32 kFloatNan = 0x7fffffff;

// Rounds to nearest even and saturates, by letting a float32 addition do the rounding.
template <class T>
TE_DEVICE u32 fp8_in_software(float value) {
  constexpr int kDropped = 23 - Format<T>::kMantissaBits;
  constexpr u32 kLeastNormal = (128 - Format<T>::kBias) << 23;
  const float magnitude = fminf(fabsf(value), Format<T>::kMax);
  const u32 binade = greater(bit_cast<u32>(magnitude) & 0x7f800000, kLeastNormal);
  // The anchor's last place is the FP8 spacing in this binade, so the sum counts those steps.
  const u32 anchor = binade + (kDropped << 23);
  const u32 steps = bit_cast<u32>(magnitude + bit_cast<float>(anchor)) - anchor;
  const u32 code = ((binade - kLeastNormal) >> kDropped) + steps;
  return value == value ? code | (bit_cast<u32>(value) >> 24 & 0x80) : 0x7f;
}

// Two narrow values in the low bits of a word.
template <class T>
TE_DEVICE u32 narrow_pair(float low, float high) {
  if constexpr (kSame<T, f16>) {
    return ptx::to_f16x2(low, high);
  } else if constexpr (kSame<T, bf16>) {
    return ptx::to_bf16x2(low, high);
  } else {
#if TE_HAS_FP8_CONVERSION
    return kSame<T, e4m3> ? ptx::to_e4m3x2(low, high) : ptx::to_e5m2x2(low, high);
#else
    return fp8_in_software<T>(low) | fp8_in_software<T>(high) << 8;
#endif
  }
}

// To nearest even. FP8 saturates; the 16-bit types overflow to infinity.
template <class T, int kCount>
TE_DEVICE Pack<T, kCount> narrow(const Floats<kCount>& v) {
  Pack<T, kCount> pack;
  TE_UNROLL
  for (int w = 0; w < pack.kWords; ++w) {
    const int i = w * pack.kPerWord;
    if constexpr (sizeof(T) == 4) {
      pack.word[w] = bit_cast<u32>(v[i]);
    } else if constexpr (kCount == 1) {
      pack.word[w] = narrow_pair<T>(v[0], 0);
    } else if constexpr (sizeof(T) == 2) {
      pack.word[w] = narrow_pair<T>(v[i], v[i + 1]);
    } else {
      pack.word[w] = narrow_pair<T>(v[i], v[i + 1]) | narrow_pair<T>(v[i + 2], v[i + 3]) << 16;
    }
  }
  return pack;
}

// Element `i` of a word of T.
template <class T>
TE_DEVICE float widen_from(u32 word, int i) {
  if constexpr (kSame<T, float>) {
    return bit_cast<float>(word);
  } else if constexpr (kSame<T, bf16>) {
    return bit_cast<float>(i == 0 ? word << 16 : word & 0xffff0000);
  } else if constexpr (kSame<T, f16>) {
    return ptx::from_f16(u16(word >> 16 * i));
  } else if constexpr (kSame<T, e5m2>) {
    return ptx::from_f16(u16(word >> 8 * i << 8));  // the upper half of a float16
  } else {
    static_assert(kSame<T, e4m3>);
#if TE_HAS_FP8_CONVERSION
    return widen_from<f16>(ptx::e4m3x2_to_f16x2(u16(word >> i / 2 * 16)), i % 2);
#else
    const u32 sign = word >> 8 * i & 0x80, magnitude = word >> 8 * i & 0x7f;
    const float rebiased = bit_cast<float>(sign << 24 | magnitude << 20) * 0x1p120f;
    return magnitude == 0x7f ? bit_cast<float>(kFloatNan) : rebiased;
#endif
  }
}

// Exact.
template <class T, int kCount>
TE_DEVICE Floats<kCount> widen(const Pack<T, kCount>& pack) {
  Floats<kCount> v;
  TE_UNROLL
  for (int i = 0; i < kCount; ++i) {
    v[i] = widen_from<T>(pack.word[i / pack.kPerWord], i % pack.kPerWord);
  }
  return v;
}

// The nearest value of T. A BF16 in the upper half of a word is that float already.
template <class T>
TE_DEVICE float rounded_to(float value) {
  if constexpr (kSame<T, bf16>) {
    return bit_cast<float>(ptx::to_bf16x2(0, value));
  } else {
    return widen(narrow<T>(Floats<1>{value}))[0];
  }
}

TE_DEVICE float to_float(float value) { return value; }

// 2^(code - 127), which for code 0 is subnormal.
TE_DEVICE float to_float(e8m0 scale) {
  const u32 code = u32(scale);
  return bit_cast<float>(code == 255 ? kFloatNan : greater(code << 23, 1u << 22));
}

template <class T>
TE_DEVICE T from_float(float value) {
  if constexpr (kSame<T, float>) {
    return value;
  } else {
    return T(narrow_pair<T>(value, 0));
  }
}

}  // namespace te
