// The arithmetic of one NVFP4 block: 16 E2M1 values in two words, and their E4M3 scale.
// te_rtc/core/formats/e2m1.py is the twin of this file and of rounding.cuh.
#pragma once

#include "scaling/rules.cuh"

namespace te::nvfp4 {

constexpr int kBlock = 16, kPerWord = 8;
constexpr float kMax = 6;
using Values = Floats<kBlock>;
template <class T>
using Block = Pack<T, kBlock>;

// What all block scales are multiplied by. The floor keeps every step below a normal number.
TE_DEVICE float tensor_scale(float amax) {
  return fmaxf(amax / (kMax * Format<e4m3>::kMax), 0x1p-90f);
}

// x / divisor, rounded correctly, in three operations (Brisebarre, Muller and Raina, "Accelerating
// correctly rounded floating-point division when the divisor is known in advance", 2004). An
// infinity on either side gives NaN.
TE_DEVICE float divide(float x, float divisor, float reciprocal) {
  const float quotient = x * reciprocal;
  return fmaf(fmaf(-quotient, divisor, x), reciprocal, quotient);
}

struct TensorScale {
  float scale, reciprocal;

  TE_DEVICE explicit TensorScale(float amax) : scale(tensor_scale(amax)), reciprocal(1 / scale) {}

  // Under a stored scale of zero or NaN the factor is NaN, and every code must be zero. A quotient
  // by four bits is never near a tie, so an approximate reciprocal of them is enough.
  TE_DEVICE Scale<e4m3> of_block(float amax) const {
    const e4m3 inverse = from_float<e4m3>(divide(divide(amax, kMax, 1 / kMax), scale, reciprocal));
    const float stored = widen_from<e4m3>(u32(inverse), 0);
    return {divide(reciprocal, stored, ptx::reciprocal(stored)), inverse};
  }
};

// NaN if any value is: E2M1 has none, so the block's scale must stand for it.
template <int kCount>
TE_DEVICE float largest(const Floats<kCount>& v) {
  return v.fold([](float a, float b) { return ptx::max_or_nan(fabsf(a), fabsf(b)); });
}

template <class T, int kCount>
TE_DEVICE float largest(const Pack<T, kCount>& x) {
  if constexpr (kSame<T, bf16>) {
    u32 pair = ptx::abs_bf16x2(x.word[0]);
    TE_UNROLL
    for (int w = 1; w < x.kWords; ++w) {
      pair = ptx::max_or_nan_bf16x2(pair, ptx::abs_bf16x2(x.word[w]));
    }
    return largest(widen(Pack<bf16, 2>{pair}));
  } else {
    return largest(widen(x));
  }
}

// The code's bits, moved to those of a float32, are 2^-126 of its value.
TE_DEVICE Floats<kPerWord> decode(u32 word) {
  return Floats<kPerWord>::of([&](int i) {
    return bit_cast<float>(u32(int(word << (28 - 4 * i)) >> 6) & 0x81c00000) * 0x1p126f;
  });
}

// ---- The random Hadamard transform: v @ diag(signs) @ H / 4, with Transformer Engine's signs.

TE_DEVICE float quarter_sign(int i) { return 0xd7e8 >> i & 1 ? -0.25f : 0.25f; }

// The steps from kFirst to before kEnd. All of them give v @ H, for the Hadamard matrix of v's
// size.
template <int kFirst, int kEnd, int kCount>
TE_DEVICE Floats<kCount> butterflies(Floats<kCount> v) {
  TE_UNROLL
  for (int step = kFirst; step < kEnd; step *= 2) {
    v = Floats<kCount>::of(
        [&](int i) { return i & step ? v[i ^ step] - v[i] : v[i] + v[i ^ step]; });
  }
  return v;
}

// The signs and the first step. A quarter of a 16-bit value is exact, so the two may be fused.
template <class T>
TE_DEVICE Values begin_rotation(const Block<T>& x) {
  const Values v = widen(x);
  return Values::of([&](int i) {
    const float even = v[i & ~1], sign = quarter_sign(i & ~1), odd = v[i | 1] * quarter_sign(i | 1);
    const float term = i % 2 ? -odd : odd;
    return sizeof(T) == 2 ? fmaf(even, sign, term) : even * sign + term;
  });
}

using Rotated = bf16;  // what the result is rounded to, as in Transformer Engine

template <class T>
TE_DEVICE Block<Rotated> rotate(const Block<T>& x) {
  return narrow<Rotated>(butterflies<2, kBlock>(begin_rotation(x)));
}

// The larger magnitude of each pair of the last step, a + b and a - b, before its rounding.
template <class T>
TE_DEVICE Floats<kBlock / 2> rotated_peaks(const Block<T>& x) {
  const Values v = butterflies<2, kBlock / 2>(begin_rotation(x));
  return Floats<kBlock / 2>::of([&](int i) { return fabsf(v[i]) + fabsf(v[i + kBlock / 2]); });
}

// The inverse, for a block whose halves are in two neighbouring lanes.
TE_DEVICE Floats<kPerWord> unrotate_half(const Floats<kPerWord>& half) {
  const bool second = threadIdx.x % 2;
  const auto v = butterflies<1, kPerWord>(half);
  return Floats<kPerWord>::of([&](int i) {
    const float other = ptx::shuffle_xor(v[i], 1);
    return (second ? other - v[i] : v[i] + other) * quarter_sign(second * kPerWord + i);
  });
}

}  // namespace te::nvfp4
