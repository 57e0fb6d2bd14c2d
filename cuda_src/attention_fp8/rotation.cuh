// q and k are rotated before their cast: fixed random signs, and then Hadamard's transform. That
// keeps q k^T, and spreads each outlier over all channels, where its rounding errors average out.
#pragma once

#include "attention_fp8/tiles.cuh"

namespace te {

// A quad holds a token's 128 channels, and element i of a lane is among those from i / 8 * 32 on.
using Token = Floats<kSide / 4>;

// The transform treats all bits of a channel's number alike, so it needs no more than that.
TE_DEVICE Token hadamard(Token x) {
  TE_UNROLL
  for (int bit = 1; bit < kSide / 4; bit *= 2) {
    x = x.of([&](int i) { return i & bit ? x[i ^ bit] - x[i] : x[i] + x[i ^ bit]; });
  }
  TE_UNROLL
  for (int bit = 1; bit < 4; bit *= 2) {
    const float sign = threadIdx.x & bit ? -1 : 1;
    x = x.of([&](int i) { return fmaf(x[i], sign, ptx::shuffle_xor(x[i], bit)); });
  }
  return x;
}

// The signs, and the factor that makes the transform orthonormal. channel(i) is element i's.
template <class Channel>
TE_DEVICE Token with_signs(const Token& x, Channel channel) {
  constexpr u32 kSigns[]{0x243f6a88, 0x85a308d3, 0x13198a2e, 0x03707344};  // the digits of pi
  constexpr float kNorm = 0.08838834764831845f;                            // 128^-1/2
  return x.of(
      [&](int i) { return x[i] * (kSigns[i / 8] >> channel(i) % 32 & 1 ? -kNorm : kNorm); });
}

// The gradient of a rotated q or k becomes that of the caller's.
TE_DEVICE void rotate_back(Fragment<kSide>& rows) {
  TE_UNROLL
  for (int half = 0; half < 2; ++half) {
    const Token rotated = Token::of([&](int i) { return rows.at(half, i); });
    const Token x = with_signs(hadamard(rotated), rows.col);
    TE_UNROLL
    for (int i = 0; i < rows.kPerRow; ++i) rows.at(half, i) = x[i];
  }
}

}  // namespace te
