// The twins that only compute. tests/emulator/test_twins.py holds them to the real instructions.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "emulator.h"

namespace emulator {
namespace {

constexpr u32 kNan = 0x7fffffff;

float flush(float x) { return std::fpclassify(x) == FP_SUBNORMAL ? std::copysign(0.f, x) : x; }

float approximate(double exact) { return std::isnan(exact) ? bit_cast<float>(kNan) : flush(exact); }

// A binary format narrower than float. `limit` is the code of whatever is too large.
template <int kExponentBits, int kMantissaBits, u32 kLimit>
struct Format {
  static constexpr u32 kSign = 1 << (kExponentBits + kMantissaBits);
  static constexpr int kMinExponent = 2 - (1 << (kExponentBits - 1));

  static u32 encode(float x) {
    if (std::isnan(x)) return kSign - 1;
    const u32 bits = bit_cast<u32>(x) & kNan, field = std::max(bits >> 23, 1u);
    const u64 significand = bits - ((field - 1) << 23);
    const int exponent = int(field) - 127, kept_exponent = std::max(exponent, kMinExponent);
    const int dropped = std::min(23 - kMantissaBits + kept_exponent - exponent, 32);
    const u64 to_even = (1ull << (dropped - 1)) - 1 + (significand >> dropped & 1);
    const u32 code =
        ((kept_exponent - kMinExponent) << kMantissaBits) + ((significand + to_even) >> dropped);
    return std::min(code, kLimit) | (std::signbit(x) ? kSign : 0);
  }

  static u32 encode(float low, float high) { return encode(low) | encode(high) * 2 * kSign; }

  static float decode_finite(u32 code) {
    const int magnitude = code & (kSign - 1), field = std::max(magnitude >> kMantissaBits, 1);
    const float unit = bit_cast<float>((field - 1 + kMinExponent - kMantissaBits + 127) << 23);
    return (magnitude - ((field - 1) << kMantissaBits)) * (code & kSign ? -unit : unit);
  }
};

using F16 = Format<5, 10, 0x7c00>;
using Bf16 = Format<8, 7, 0x7f80>;
using E4m3 = Format<4, 3, 0x7e>;
using E5m2 = Format<5, 2, 0x7b>;
using E2m1 = Format<2, 1, 0x7>;

// f of each half of some pairs of BF16.
u32 each_bf16(auto f, auto... pairs) {
  return Bf16::encode(f(bit_cast<float>(pairs << 16)...), f(bit_cast<float>(pairs & 0xffff0000)...));
}

// a b + c, where the product is exact, with the last bit set if the sum is not. Rounding that to
// fewer bits is the same as rounding only once.
float fma_to_odd(double a, double b, double c) {
  const double product = a * b, sum = product + c;
  const float near = sum;
  if (!std::isfinite(near)) return near;
  const double part = sum - product, lost = (product - (sum - part)) + (c - part);
  const double rest = (sum - near) + lost;
  if (rest == 0 || bit_cast<u32>(near) % 2) return near;
  return std::nextafter(near, rest > 0 ? INFINITY : -INFINITY);
}

template <class T>
T exchange(T* target, auto update) {
  require_aligned(target, sizeof(T), "atomic");
  const T old = *target;
  *static_cast<volatile T*>(target) = update(old);
  return old;
}

}  // namespace

float atomic_sum(float a, float b) { return approximate(flush(a) + flush(b)); }

float larger(float a, float b) {
  if (std::isnan(a)) return std::isnan(b) ? bit_cast<float>(kNan) : b;
  return b > a || (b == a && std::signbit(a)) ? b : a;
}

float smaller(float a, float b) {
  if (std::isnan(a)) return std::isnan(b) ? bit_cast<float>(kNan) : b;
  return b < a || (b == a && std::signbit(b)) ? b : a;
}

}  // namespace emulator

namespace te::ptx {

using namespace emulator;

u32 permute_bytes(u32 low, u32 high, u32 selector) {
  const u64 pair = u64{high} << 32 | low;
  u32 result = 0;
  for (int i = 0; i < 4; ++i) result |= u32{u8(pair >> 8 * (selector >> 4 * i & 7))} << 8 * i;
  return result;
}

u32 funnel_shift(u32 low, u32 high, u32 bits) { return (u64{high} << 32 | low) >> bits % 32; }

void shift_vectors(u32* result, const u32* low, const u32* high, u32 offset) {
  u32 words[8];
  std::copy_n(high, 4, std::copy_n(low, 4, words));
  std::memcpy(result, reinterpret_cast<const u8*>(words) + offset % 16, 16);
}

u32 blend_bits(u32 mask, u32 a, u32 b) { return (a & mask) | (b & ~mask); }

float max_or_nan(float a, float b) {
  return std::isnan(a) || std::isnan(b) ? bit_cast<float>(kNan) : larger(a, b);
}

float saturate(float x) { return x > 0 ? (x < 1 ? x : 1) : 0; }

u32 abs_bf16x2(u32 a) {
  return each_bf16([](float x) { return std::abs(x); }, a);
}

u32 max_bf16x2(u32 a, u32 b) { return each_bf16(larger, a, b); }
u32 max_or_nan_bf16x2(u32 a, u32 b) { return each_bf16(max_or_nan, a, b); }
u32 fma_bf16x2(u32 a, u32 b, u32 c) { return each_bf16(fma_to_odd, a, b, c); }

float exp2(float x) { return approximate(std::exp2(double{flush(x)})); }

float log2(float x) { return approximate(std::log2(double{flush(x)})); }

float reciprocal(float x) { return approximate(1.0 / flush(x)); }
float square_root(float x) { return approximate(__builtin_sqrt(flush(x))); }

u32 to_f16x2(float low, float high) { return F16::encode(low, high); }
u32 to_bf16x2(float low, float high) { return Bf16::encode(low, high); }
u16 to_e4m3x2(float low, float high) { return E4m3::encode(low, high); }
u16 to_e5m2x2(float low, float high) { return E5m2::encode(low, high); }
u32 to_e2m1x2(float low, float high) { return E2m1::encode(low, high); }

float from_f16(u16 bits) {
  if ((bits & 0x7fff) > 0x7c00) return bit_cast<float>(kNan);
  if ((bits & 0x7fff) == 0x7c00) return bits & F16::kSign ? -INFINITY : INFINITY;
  return F16::decode_finite(bits);
}

u32 min_magnitude_f16x2(u32 a, u32 b) {
  const auto half = [](u16 x, u16 y) {
    const float least = smaller(from_f16(x & 0x7fff), from_f16(y & 0x7fff));
    return (x ^ y) & F16::kSign ? -least : least;
  };
  return F16::encode(half(a, b), half(a >> 16, b >> 16));
}

u32 e4m3x2_to_f16x2(u16 pair) {
  const auto decode = [](u8 code) { return code % 128 == 0x7f ? NAN : E4m3::decode_finite(code); };
  return F16::encode(decode(pair), decode(pair >> 8));
}

u8 to_e8m0_up(float value) {
  if (std::isnan(value)) return 0xff;
  const u32 bits = bit_cast<u32>(value) & kNan;
  return bits <= 0x400000 ? 0 : std::min((bits + 0x7fffff) >> 23, 0xfeu);  // 0 stands for 2^-127
}

int atomic_max(int* target, int value) {
  return exchange(target, [=](int old) { return std::max(old, value); });
}

u64 atomic_max(u64* target, u64 value) {
  return exchange(target, [=](u64 old) { return std::max(old, value); });
}

u64 atomic_add(u64* target, u64 value) {
  return exchange(target, [=](u64 old) { return old + value; });
}

void reduce_add(float* target, float value) {
  exchange(target, [=](float old) { return atomic_sum(old, value); });
}

}  // namespace te::ptx
