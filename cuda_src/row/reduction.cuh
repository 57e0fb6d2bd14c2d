// Combines a value from every thread of a row, and gives all of them the same result: by shuffles
// within a warp, shared memory within a block, and remote stores within a cluster. The order is
// fixed.
//
// An exchange between warps stalls the whole row, so a statistic of two dependent passes takes only
// one: each warp makes both passes over its own part, and the parts are reconciled afterwards.
#pragma once

#include "common/floats.cuh"
#include "common/ptx.cuh"

namespace te {

// Over each aligned group of kLanes lanes.
template <int kLanes, class Op>
TE_DEVICE float across_lanes(float value, Op op) {
  TE_UNROLL
  for (int lanes = kLanes / 2; lanes > 0; lanes /= 2) {
    value = op(value, ptx::shuffle_xor(value, lanes));
  }
  return value;
}

template <class Cfg>
class RowReduction {
  static constexpr int kMostValues = 3;
  static constexpr int kWarps = greater(Cfg::kLanes / kWarpSize, 1);  // of a row, in one block
  static constexpr int kShares = kWarps * Cfg::kCluster;
  static constexpr int kReaders = lesser(kShares, kWarpSize);
  static_assert(Cfg::kCluster == 1 || Cfg::kLanes >= kWarpSize);

 public:
  static constexpr bool kSpansWarps = kShares > 1;

  // One value from each warp of the row, dealt out to this warp's lanes.
  struct Shares {
    Floats<kShares / kReaders> own;
    float first;  // the same in every lane
  };
  template <int kCount>
  struct Gathered {
    Shares value[kCount];
  };

  // Successive reductions take turns at two buffers. No thread can be two reductions ahead of
  // another, so one barrier each is enough.
  struct Shared {
    u64 complete[2];
    float share[2][kShares > 1 ? Cfg::kRows : 1][kMostValues][kShares];
  };

  // Touches no global memory, so it can run while the grid ahead is finishing.
  TE_DEVICE explicit RowReduction(Shared& shared) : shared_(shared) {
#if TE_HAS_CLUSTERS
    if constexpr (Cfg::kCluster > 1) {
      if (threadIdx.x == 0) {
        for (u64& barrier : shared.complete) ptx::mbarrier_init(&barrier, 1);
      }
      ptx::cluster_arrive();
    }
#else
    static_assert(Cfg::kCluster == 1);
#endif
  }

  template <int kCount, class Op>
  static TE_DEVICE Floats<kCount> within_warp(const Floats<kCount>& v, Op op) {
    return v.of([&](int i) { return across_lanes<lesser(Cfg::kLanes, kWarpSize)>(v[i], op); });
  }

  template <class Op>
  static TE_DEVICE float within_warp(float value, Op op) {
    return within_warp(Floats<1>{value}, op)[0];
  }

  // Every warp's `v`. Every thread of the block, and of the cluster, must make the same calls of
  // this, and at least one.
  template <int kCount>
  TE_DEVICE Gathered<kCount> gather(const Floats<kCount>& v) {
    static_assert(kSpansWarps && kCount <= kMostValues);
    auto& share = shared_.share[turn_ % 2][threadIdx.x / Cfg::kLanes];
    exchange(v, share);
    ++turn_;
    Gathered<kCount> all;
    TE_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const auto dealt = [&](int k) { return share[i][k * kReaders + threadIdx.x % kReaders]; };
      all.value[i] = {Floats<kShares / kReaders>::of(dealt), share[i][0]};
    }
    return all;
  }

  // Combines what has been computed from the `own` of some Shares.
  template <class Op>
  static TE_DEVICE float across_warps(const Floats<kShares / kReaders>& own, Op op) {
    return across_lanes<kReaders>(own.fold(op), op);
  }

  // Over the whole row.
  template <int kCount, class Op>
  TE_DEVICE Floats<kCount> operator()(Floats<kCount> v, Op op) {
    v = within_warp(v, op);
    if constexpr (kSpansWarps) {
      const auto all = gather(v);
      v = v.of([&](int i) { return across_warps(all.value[i].own, op); });
    }
    return v;
  }

  template <class Op>
  TE_DEVICE float operator()(float value, Op op) {
    return (*this)(Floats<1>{value}, op)[0];
  }

 private:
  // Returns once `share` has the result of every warp of the row.
  template <int kCount>
  TE_DEVICE void exchange(const Floats<kCount>& v, float (&share)[kMostValues][kShares]) {
    const int lane = threadIdx.x % kWarpSize;
    const int own = blockIdx.x % Cfg::kCluster * kWarps + threadIdx.x / kWarpSize % kWarps;
    if constexpr (Cfg::kCluster == 1) {
      TE_UNROLL
      for (int i = 0; i < kCount; ++i) {
        if (lane == 0) share[i][own] = v[i];
      }
      ptx::sync_block();
    } else {
#if TE_HAS_CLUSTERS
      // A cluster barrier here would wait for the row's global stores; an mbarrier does not.
      u64* const complete = &shared_.complete[turn_ % 2];
      if (turn_ == 0) ptx::cluster_wait();
      if (threadIdx.x == 0) {
        ptx::mbarrier_arrive_expecting(complete, Cfg::kRows * kCount * kShares * sizeof(float));
      }
      TE_UNROLL
      for (int i = 0; i < kCount; ++i) {
        if (lane < Cfg::kCluster) ptx::cluster_send(&share[i][own], complete, lane, v[i]);
      }
      while (!ptx::mbarrier_try_wait(complete, turn_ / 2 % 2)) {
      }
#endif
    }
  }

  Shared& shared_;
  u32 turn_ = 0;
};

}  // namespace te
