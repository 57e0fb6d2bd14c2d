// How threads share the heads of RoPE, and the arithmetic on one head.
//
// A team of kLanes adjacent lanes takes kHeads heads of one token, so it loads the token's cos and
// sin once. Each lane holds both channels of its pairs, so only QK-norm's sums cross lanes.
//
// With kSpreads, a lane instead holds one pack of a head, all of whose channels turn. One access of
// a team is then the whole head and not half of it, and the halves meet by shuffles.
#pragma once

#include "common/convert.cuh"

namespace te {

// The tokens of a call are two axes, as batch and sequence in either order.
struct Extents {
  i64 teams, teams_per_token, inner, heads;
};

// A team's work. The teams of a token take its heads in turn, so a warp's accesses are adjacent.
// Past the end, it gives the last token or its first head, so that no load waits behind a branch.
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

  TE_DEVICE bool reaches(int i) const { return i == 0 || first < heads - i * step; }
  TE_DEVICE bool has(int i) const { return exists && reaches(i); }
};

// An array with its strides, which are 0 along the axes that it lacks.
template <class T>
struct Strided {
  T* data;
  i64 outer, inner, head, channel;

  TE_DEVICE T* at(const Team& team) const { return data + team.outer * outer + team.inner * inner; }
  TE_DEVICE T* first(const Team& team) const { return at(team) + team.first * head; }
  TE_DEVICE i64 apart(const Team& team) const { return team.step * head; }
  TE_DEVICE T* at(const Team& team, int i) const {
    return first(team) + (team.reaches(i) ? i * apart(team) : 0);
  }
};

// One lane's share of a head: kSlots slots, each of two packs of kWidth channels. The first slots
// of a head have a pack from each half of the channels that turn, and the others have the rest.
template <class Cfg>
class Lane {
 public:
  static constexpr int kPacks = Cfg::kSpreads ? 1 : 2 * Cfg::kSlots;

 private:
  static constexpr int kWidth = Cfg::kWidth;
  static constexpr int kTurning = Cfg::kRotary / 2 / kWidth;
  static constexpr int kCopied = ceil_div(Cfg::kDim - Cfg::kRotary, 2 * kWidth);
  static constexpr bool kAllTurn = Cfg::kSpreads || kTurning == Cfg::kLanes * Cfg::kSlots;
  static constexpr bool kPairsWithinPacks = Cfg::kInterleaved && kWidth > 1;

  const int lane_ = threadIdx.x % Cfg::kLanes;

  TE_DEVICE int slot(int pack) const { return pack / 2 * Cfg::kLanes + lane_; }
  TE_DEVICE bool turns(int pack) const { return kAllTurn || slot(pack) < kTurning; }

  TE_DEVICE int channel(int pack) const {
    if (Cfg::kSpreads) return lane_ * kWidth;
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
    // Given an address that is counted in channels, NVRTC may store a pack word by word.
    using Unit = Select<kWidth == 1, T, Pack<T, kWidth>>;
    static_assert(sizeof(Unit) == kWidth * sizeof(T));
    TE_UNROLL
    for (int p = 0; p < kPacks; ++p) {
      const auto part = Floats<kWidth>::of([&](int i) { return v[p * kWidth + i]; });
      if (holds(p)) narrow<T>(part).store(reinterpret_cast<Unit*>(head) + channel(p) / kWidth);
    }
  }

  // x * cos + R(x) * sin, or its transpose x * cos - R(x * sin). With kSpreads, every lane of the
  // warp must make the call.
  template <bool kTranspose>
  TE_DEVICE Values rotated(const Values& x, const Values& cos, const Values& sin) const {
    return Values::of([&](int i) {
      if constexpr (Cfg::kSpreads && !kPairsWithinPacks) {
        constexpr int kHalf = Cfg::kLanes / 2;
        const float signed_sin = lane_ < kHalf ? -sin[i] : sin[i];
        const float cross = kTranspose ? ptx::shuffle_xor(x[i] * signed_sin, kHalf)
                                       : ptx::shuffle_xor(x[i], kHalf) * signed_sin;
        return fmaf(x[i], cos[i], cross);
      } else {
        constexpr int kApart = kPairsWithinPacks ? 1 : kWidth;
        const int other = i ^ kApart;
        const float cross = x[other] * sin[kTranspose ? other : i];
        const bool adds = (other < i) != kTranspose;
        return turns(i / kWidth) ? fmaf(x[i], cos[i], adds ? cross : -cross) : x[i];
      }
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
