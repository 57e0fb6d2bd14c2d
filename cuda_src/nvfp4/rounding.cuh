// From a block's values and its factor to E2M1 codes, which most GPUs have no instruction for.
#pragma once

#include "common/philox.cuh"
#include "nvfp4/block.cuh"

namespace te::nvfp4 {

using Codes = Pack<u8, kBlock / 2>;

// A word of codes from a byte for each, with its sign at the top and its magnitude from bit kLow.
template <int kLow>
TE_DEVICE u32 interleave(u32 even, u32 odd) {
  const u32 magnitudes = ptx::blend_bits(0x0f0f0f0f, even >> kLow, odd << (4 - kLow));
  return ptx::blend_bits(0x77777777, magnitudes, ptx::blend_bits(0x0f0f0f0f, even >> 4, odd));
}

// ---- To nearest. Ties go to the even code, and overflow saturates.

// A magnitude's code, in the low bits of the result. The codes' scale is the least of three lines,
// and adding a large anchor rounds each. Positive floats order as their bits do.
TE_DEVICE u32 nearest_code(float value) {
  constexpr float kAnchor = 1 << 23;
  const float m = fabsf(value);
  const u32 to_two = bit_cast<u32>(fmaf(m, 2, kAnchor)), to_four = bit_cast<u32>(m + (kAnchor + 2));
  const u32 to_six = bit_cast<u32>(fmaf(m, 0.5f, kAnchor + 4));
  return lesser(lesser(to_two, to_four), lesser(to_six, bit_cast<u32>(kAnchor + 7)));
}

TE_DEVICE Codes round_each(const Values& v) {
  Codes codes{};
  TE_UNROLL
  for (int w = 0; w < Codes::kWords; ++w) {
#if TE_HAS_E2M1_CONVERSION
    TE_UNROLL
    for (int i = 0; i < kPerWord; i += 2) {
      codes.word[w] |= ptx::to_e2m1x2(v[w * kPerWord + i], v[w * kPerWord + i + 1]) << 4 * i;
    }
#else
    u32 magnitudes = 0, signs = 0;
    TE_UNROLL
    for (int i = 0; i < kPerWord; ++i) {
      magnitudes = ptx::funnel_shift(magnitudes, nearest_code(v[w * kPerWord + i]), 4);
      signs = ptx::funnel_shift(bit_cast<u32>(v[(w + 1) * kPerWord - 1 - i]), signs, 28);
    }
    codes.word[w] = magnitudes | (signs & 0x88888888);
#endif
  }
  return codes;
}

// The same codes for BF16 values whose products are at most kMostInPairs, by way of E4M3.
//
// E2M1's steps are 2^e / 2, with e = 0 below 2, 1 below 4, and 2 from there. The code of v is then
// 2e + round(2v / 2^e). Two such lines give the same code within a quarter of where they meet, so a
// rough product of pairs can pick e. Dividing the input by 2^e is exact, and leaves the float32
// product's digits as they were. E4M3's subnormals are evenly spaced, so its conversion rounds.
constexpr float kMostInPairs = 6.75f;

TE_DEVICE Codes round_in_pairs(const Block<bf16>& x, float factor) {
  // 128 + 0.8 |v| is rounded to an integer, whose bits 1 and 2 change at 1.875, 4.375 and 6.875.
  const u32 rough = ptx::to_bf16x2(0.8f * factor, 0.8f * factor), anchors = 0x43004300;
  const auto four_bytes = [&](int w) {  // of the values 0, 2, 1 and 3 from that word on
    u32 twice_e[2];
    Pack<bf16, 4> divided;
    TE_UNROLL
    for (int i = 0; i < 2; ++i) {
      const u32 rounded = ptx::fma_bf16x2(ptx::abs_bf16x2(x.word[w + i]), rough, anchors);
      twice_e[i] = ptx::blend_bits(0x00060006, rounded, 0);
      divided.word[i] = x.word[w + i] - twice_e[i] * 64;
    }
    const Floats<4> v = widen(divided) * (factor * 0x1p-8f);
    return narrow<e4m3>(Floats<4>{v[0], v[2], v[1], v[3]}).word[0] + twice_e[0] + twice_e[1] * 256;
  };
  Codes codes;
  TE_UNROLL
  for (int w = 0; w < Codes::kWords; ++w) {
    const u32 low = four_bytes(4 * w), high = four_bytes(4 * w + 2);
    codes.word[w] =
        interleave<0>(ptx::permute_bytes(low, high, 0x5410), ptx::permute_bytes(low, high, 0x7632));
  }
  return codes;
}

// `amax` bounds the block's magnitudes.
template <class T>
TE_DEVICE Codes round_to_nearest(const Block<T>& x, float factor, float amax) {
  if constexpr (kSame<T, bf16> && TE_HAS_FP8_CONVERSION && !TE_HAS_E2M1_CONVERSION) {
    // The second bound keeps the factor far from float32's subnormals.
    if (amax * factor <= kMostInPairs && amax < 0x1p100f) return round_in_pairs(x, factor);
  }
  return factor > 0 ? round_each(widen(x) * factor) : Codes{};
}

// ---- Stochastically. The float16 of v / 2^14 has v's code above nine bits of fraction.

constexpr float kToFixed = 0x1p-14f;

TE_DEVICE u32 fixed_pair(float low, float high) {
  constexpr float kMost = kMax * kToFixed;
#if TE_HAS_FP8_CONVERSION
  return ptx::min_magnitude_f16x2(ptx::to_f16x2(low, high), ptx::to_f16x2(kMost, kMost));
#else
  const auto clamp = [](float v) { return fmaxf(fminf(v, kMost), -kMost); };
  return ptx::to_f16x2(clamp(low), clamp(high));
#endif
}

// Each value goes up with a probability, in 512ths, of its distance from the code below. The draws
// follow from the block's place, its values and the tensor's scale, so new values get new ones.
// Two values share 16 random bits: the highest two of one's nine are the lowest of the other's.
template <class T>
TE_DEVICE Codes round_stochastically(const Block<T>& x, float factor, u32 line, u32 block,
                                     float scale, u64 seed) {
  const Values v = widen(x) * (factor * kToFixed);
  u32 fixed[4][2], sum = 0;  // the even and the odd pair of each four values
  TE_UNROLL
  for (int i = 0; i < 4; ++i) {
    TE_UNROLL
    for (int odd = 0; odd < 2; ++odd) {
      sum += fixed[i][odd] = fixed_pair(v[4 * i + odd], v[4 * i + odd + 2]);
    }
  }
  const Draws draws = philox({block, line, sum, bit_cast<u32>(scale)}, u32(seed), u32(seed >> 32));
  TE_UNROLL
  for (int i = 0; i < 4; ++i) {
    fixed[i][0] += draws.word[i] & 0x01ff01ff;
    fixed[i][1] += ptx::blend_bits(0xff80ff80, draws.word[i], 0) >> 7;
  }
  Codes codes;
  TE_UNROLL
  for (int w = 0; w < Codes::kWords; ++w) {
    const auto high_bytes = [&](int odd) {
      return ptx::permute_bytes(fixed[2 * w][odd], fixed[2 * w + 1][odd], 0x7531);
    };
    codes.word[w] = interleave<1>(high_bytes(0), high_bytes(1)) & (factor > 0 ? ~0u : 0);
  }
  return codes;
}

}  // namespace te::nvfp4
