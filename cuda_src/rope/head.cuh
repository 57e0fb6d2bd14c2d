// How threads share the heads of RoPE, and the arithmetic on one head.
//
// A team of kLanes adjacent lanes takes kHeads heads of one token, so it loads the token's cos and
// sin once. Each lane holds both channels of its pairs, so only QK-norm's sums cross lanes.
#pragma once

#include "common/convert.cuh"

namespace te {

// The tokens of a call are two axes, as batch and sequence in either order.
struct Extents {
  i64 teams, teams_per_token, inner, heads;
};

// A team's work. The teams of a token take its heads in turn, so a warp's accesses are adjacent.
// Past the end, it gives the last token or head again, so that no load waits behind a branch.
struct Team {
  i64 outer, inner, first, step, heads;
  bool exists;

  TE_DEVICE Team(const Extents& extents, i64 index)
      : step(extents.teams_per_token), heads(extents.heads), exists(index < extents.teams) {
    index = lesser(index, extents.teams - 1);
    const i64 token = u64(index) / u64(step);
    outer = u64(token) / u64(extents.inner);
    inner = token - outer * extents.inner;
    first = index - token * step;
  }

  TE_DEVICE i64 head(int i) const { return lesser(first + i * step, heads - 1); }
  TE_DEVICE bool has(int i) const { return exists && (i == 0 || first + i * step < heads); }
};

// An array with its strides, which are 0 along the axes that it lacks.
template <class T>
struct Strided {
  T* data;
  i64 outer, inner, head, channel;

  TE_DEVICE T* at(const Team& team) const { return data + team.outer * outer + team.inner * inner; }
  TE_DEVICE T* at(const Team& team, int i) const { return at(team) + team.head(i) * head; }
};

// One lane's share of a head: kSlots slots, each of two packs of kWidth channels. The first slots
// of a head have a pack from each half of the channels that turn, and the others have the rest.
template <class Cfg>
class Lane {
  static constexpr int kWidth = Cfg::kWidth, kPacks = 2 * Cfg::kSlots;
  static constexpr int kTurning = Cfg::kRotary / 2 / kWidth;
  static constexpr int kCopied = ceil_div(Cfg::kDim - Cfg::kRotary, 2 * kWidth);
  static constexpr bool kAllTurn = kTurning == Cfg::kLanes * Cfg::kSlots;
  static constexpr bool kPairsWithinPacks = Cfg::kInterleaved && kWidth > 1;

  const int lane_ = threadIdx.x % Cfg::kLanes;

  TE_DEVICE int slot(int pack) const { return pack / 2 * Cfg::kLanes + lane_; }
  TE_DEVICE bool turns(int pack) const { return kAllTurn || slot(pack) < kTurning; }

  TE_DEVICE int channel(int pack) const {
    const int s = slot(pack), side = pack % 2;
    if (!turns(pack)) return Cfg::kRotary + (s - kTurning + side * kCopied) * kWidth;
    return Cfg::kInterleaved && kWidth == 1 ? 2 * s + side : (s + side * kTurning) * kWidth;
  }

  TE_DEVICE bool holds(int pack) const {
    return turns(pack) || (slot(pack) < kTurning + kCopied && channel(pack) < Cfg::kDim);
  }

 public:
  using Values = Floats<kPacks * kWidth>;

  template <class T>
  struct Packed {
    Pack<T, kWidth> pack[kPacks];

    TE_DEVICE Values widened() const {
      return Values::of([&](int i) { return widen(pack[i / kWidth])[i % kWidth]; });
    }
  };

  // With zeros past the last channel. A table has only the channels that turn.
  template <bool kTable = false, class T>
  TE_DEVICE Packed<T> load(const T* head, i64 stride) const {
    Packed<T> packed = {};
    TE_UNROLL
    for (int p = 0; p < kPacks; ++p) {
      if (kTable ? turns(p) : holds(p)) {
        packed.pack[p] = Pack<T, kWidth>::load(head + channel(p) * (kWidth == 1 ? stride : 1));
      }
    }
    return packed;
  }

  // Like `load`, for packs that are whole vectors, but it only starts to copy pack p to *to(p).
  template <class T, class F>
  TE_DEVICE void copy_async(const T* head, F to) const {
    static_assert(sizeof(Pack<T, kWidth>) == kVectorBytes);
    TE_UNROLL
    for (int p = 0; p < kPacks; ++p) {
      ptx::copy_async_or_zero(to(p), head + (holds(p) ? channel(p) : 0), holds(p));
    }
  }

  template <class T>
  TE_DEVICE Packed<T> load_head(const Strided<const T>& array, const Team& team, int i) const {
    return load(array.at(team, i), array.channel);
  }

  template <class T>
  TE_DEVICE Packed<T> load_table(const Strided<const T>& table, const Team& team) const {
    return load<true>(table.at(team), table.channel);
  }

  template <class T>
  TE_DEVICE void store(T* head, const Values& v) const {
    TE_UNROLL
    for (int p = 0; p < kPacks; ++p) {
      const auto part = Floats<kWidth>::of([&](int i) { return v[p * kWidth + i]; });
      if (holds(p)) narrow<T>(part).store(head + channel(p));
    }
  }

  // x * cos + R(x) * sin, or its transpose x * cos - R(x * sin).
  template <bool kTranspose>
  TE_DEVICE Values rotated(const Values& x, const Values& cos, const Values& sin) const {
    return Values::of([&](int i) {
      constexpr int kApart = kPairsWithinPacks ? 1 : kWidth;
      const int other = i ^ kApart;
      const float cross = x[other] * sin[kTranspose ? other : i];
      const bool adds = (other < i) != kTranspose;
      return turns(i / kWidth) ? fmaf(x[i], cos[i], adds ? cross : -cross) : x[i];
    });
  }

  // The mean of a * b over the head. Every lane of the warp must make the call.
  static TE_DEVICE float mean(const Values& a, const Values& b) {
    float sum = dot(a, b, 0);
    TE_UNROLL
    for (int lanes = 1; lanes < Cfg::kLanes; lanes *= 2) sum += ptx::shuffle_xor(sum, lanes);
    return sum * (1.0f / Cfg::kDim);
  }

  static TE_DEVICE float rstd(const Values& x, float eps) {
    return ptx::reciprocal(sqrtf(mean(x, x) + eps));
  }

  template <class T>
  static TE_DEVICE Values gain(const Packed<T>& gamma) {
    return Cfg::kZeroCentered ? gamma.widened() + 1.0f : gamma.widened();
  }
};

// What both kernels take.
template <class Cfg>
struct RopeOperands {
  Extents extents;
  Strided<const typename Cfg::Input> source;
  Strided<typename Cfg::Input> target;
  Strided<const typename Cfg::Table> cos, sin;
  Strided<const typename Cfg::Weight> gamma;
  float eps;
};

}  // namespace te
