// How Hopper's kernels are fed. One thread, the producer, draws work and has TMA fill rings of
// tiles; the warpgroups after its own, the consumers, take them in the same order.
#pragma once

#include "mma/sm90_matmul.cuh"

namespace te {

// Who releases a stage. Tiles that only wgmma reads take one arrival for each warp. Where threads
// read for themselves each one arrives, which is an order that racecheck can follow.
enum class Reader { kWarp, kThread };

TE_DEVICE void await_phase(u64& barrier, u32 phase) {
  while (!ptx::mbarrier_try_wait(&barrier, phase % 2)) {
  }
}

// The barriers of a ring. Both sides count its uses, and use n is of the stage n % kStages.
template <int kStages, Reader kReader = Reader::kWarp>
class Ring {
 public:
  static TE_DEVICE int stage(u32 use) { return use % kStages; }

  // A filler is a whole warp, or the producer.
  TE_DEVICE void init(int fillers, int reading_warps) {
    const int readers = reading_warps * (kReader == Reader::kThread ? kWarpSize : 1);
    for (u64& barrier : full_) ptx::mbarrier_init(&barrier, fillers);
    for (u64& barrier : empty_) ptx::mbarrier_init(&barrier, readers);
  }

  TE_DEVICE void await_empty(u32 use) { await_phase(empty_[stage(use)], ~(use / kStages)); }
  TE_DEVICE void await_full(u32 use) { await_phase(full_[stage(use)], use / kStages); }

  // The producer's arrival. Gives the barrier on which its loads are to count.
  TE_DEVICE u64* expect(u32 use, u32 bytes) {
    ptx::mbarrier_arrive_expecting(&full_[stage(use)], bytes);
    return &full_[stage(use)];
  }

  TE_DEVICE void fill(u32 use) { arrive(full_[stage(use)]); }
  TE_DEVICE void release(u32 use) {
    kReader == Reader::kThread ? ptx::mbarrier_arrive(&empty_[stage(use)])
                               : arrive(empty_[stage(use)]);
  }

 private:
  static TE_DEVICE void arrive(u64& barrier) {
    ptx::sync_warp();
    if (lane_index() == 0) ptx::mbarrier_arrive(&barrier);
  }

  u64 full_[kStages], empty_[kStages];
};

// Says of each use of a ring's stages that one more warp has done its part. Every lane arrives.
template <int kStages>
class Signal {
 public:
  TE_DEVICE void init() {
    for (u64& barrier : barriers_) ptx::mbarrier_init(&barrier, kWarpSize);
  }

  TE_DEVICE void arrive(u32 use) { ptx::mbarrier_arrive(&barriers_[use % kStages]); }
  TE_DEVICE void await(u32 use) { await_phase(barriers_[use % kStages], use / kStages); }

 private:
  u64 barriers_[kStages];
};

// Goes round the consumers, so that one starts its matmuls as the others work on their sums.
// It takes the named barriers 1 to kConsumers.
template <int kConsumers, bool kEnforced>
class Turn {
 public:
  TE_DEVICE explicit Turn(int group) : group_(group) {
    if (group == kConsumers - 1) pass();
  }
  TE_DEVICE ~Turn() {
    if (group_ == 0) await();
  }

  TE_DEVICE void await() const {
    if constexpr (kEnforced) ptx::sync_threads(1 + group_, 2 * kGroupThreads);
  }
  TE_DEVICE void pass() const {
    const int next = group_ + 1 == kConsumers ? 0 : group_ + 1;
    if constexpr (kEnforced) ptx::arrive_threads(1 + next, 2 * kGroupThreads);
  }

 private:
  const int group_;
};

// Runs init() on one thread, and then support() on the first warpgroup and consume(group) on the
// consumers, who get the registers that the first does not need. Cfg has the block's kThreads, and
// each consumer thread's kRegisters.
template <class Cfg, class Init, class Support, class Consume>
TE_DEVICE void specialize_warpgroups(Init init, Support support, Consume consume) {
  constexpr int kConsumers = Cfg::kThreads / kGroupThreads - 1;
  constexpr int kPool = 512 / (kConsumers + 1) / 8 * 8 * (kConsumers + 1);  // for each lane
  if (threadIdx.x == 0) {
    init();
    ptx::fence_async_proxy();
  }
  ptx::sync_block();
  ptx::grid_dependency_wait();
  ptx::launch_dependents();
  const int group = ptx::uniform(threadIdx.x / kGroupThreads);
  if (group == 0) {
    ptx::yield_registers<kPool - kConsumers * Cfg::kRegisters>();
    support();
  } else {
    ptx::claim_registers<Cfg::kRegisters>();
    consume(group - 1);
  }
}

// The same, where only the producer has work in the first warpgroup.
template <class Cfg, class Init, class Produce, class Consume>
TE_DEVICE void specialize(Init init, Produce produce, Consume consume) {
  const auto support = [&] {
    if (ptx::uniform(threadIdx.x) == 0 && ptx::elect_one()) produce();
  };
  specialize_warpgroups<Cfg>(init, support, consume);
}

}  // namespace te
