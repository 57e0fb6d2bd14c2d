// How Hopper's kernels are fed. One thread, the producer, draws work and has TMA fill rings of
// tiles; the warpgroups after its own, the consumers, take them in the same order.
#pragma once

#include "attention/sm90_product.cuh"

namespace te {

// Who releases a stage. Tiles that only wgmma reads take one arrival for each warp. Where threads
// read for themselves each one arrives, which is an order that racecheck can follow.
enum class Reader { kWarp, kThread };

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

  TE_DEVICE void await_empty(u32 use) { await(empty_[stage(use)], ~(use / kStages)); }
  TE_DEVICE void await_full(u32 use) { await(full_[stage(use)], use / kStages); }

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
  static TE_DEVICE void await(u64& barrier, u32 phase) {
    while (!ptx::mbarrier_try_wait(&barrier, phase % 2)) {
    }
  }

  static TE_DEVICE void arrive(u64& barrier) {
    ptx::sync_warp();
    if (lane_index() == 0) ptx::mbarrier_arrive(&barrier);
  }

  u64 full_[kStages], empty_[kStages];
};

// An input as TMA sees it: [batch, heads, end, row, column], where `end` and `row` both step over
// tokens, from a base that is `tokens` rows early. A sequence is addressed as the last rows before
// its end, so TMA's own bounds check turns whatever follows it, even NaN, into zeros.
struct HeadsMap {
  TensorMap map;
  int tokens;
  int batched;  // 0 where sequences share one axis

  template <class T, int kRows, int kCols>
  TE_DEVICE void load(Tile<T, kRows, kCols>& tile, int sequence, const Span& span, int head,
                      int index, u64* barrier) const {
    const int end = span.start + span.length, row = tokens - span.length + index * kRows;
    TE_UNROLL
    for (int i = 0; i < tile.kPanels; ++i) {
      ptx::tma_load_5d(tile.panel[i], &map, {sequence * batched, head, end, row, i * kPanelCols},
                       barrier);
    }
  }
};

// Runs init() on the producer, and then produce() there and consume(group) on the consumers, who
// get the registers that the producer's warpgroup does not need.
template <class Cfg, class Init, class Produce, class Consume>
TE_DEVICE void specialize(Init init, Produce produce, Consume consume) {
  constexpr int kConsumers = Cfg::kThreads / kGroupThreads - 1;
  constexpr int kPool = 512 / (kConsumers + 1) / 8 * 8 * (kConsumers + 1);  // for each lane
  if (threadIdx.x == 0) {
    init();
    ptx::fence_async_proxy();
  }
  ptx::sync_block();
  ptx::await_prior_grid();
  ptx::admit_next_grid();
  const int group = ptx::uniform(threadIdx.x / kGroupThreads);
  if (group == 0) {
    ptx::yield_registers<kPool - kConsumers * Cfg::kRegisters>();
    if (ptx::uniform(threadIdx.x) == 0 && ptx::elect_one()) produce();
  } else {
    ptx::claim_registers<Cfg::kRegisters>();
    consume(group - 1);
  }
}

// What the producer has left in shared memory, in a form that the compiler can keep once for the
// warp.
TE_DEVICE Work read_work(const Work& work) {
  const auto span = [](const Span& s) {
    return Span{ptx::uniform(s.start), ptx::uniform(s.length), ptx::uniform(s.slot)};
  };
  return {{span(work.queries), span(work.keys)},
          ptx::uniform(work.sequence),
          ptx::uniform(work.head),
          ptx::uniform(work.tile)};
}

}  // namespace te
