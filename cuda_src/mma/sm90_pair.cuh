// A cluster of two blocks whose tiles have an operand in common. Each block loads half of it into
// both, so that L2 sends it once.
#pragma once

#include "mma/sm90_pipeline.cuh"

namespace te {

TE_DEVICE u32 pair_rank() { return blockIdx.x % 2; }

// A ring whose stages are filled by both blocks, and so are free once both have read them.
template <int kStages, Reader kReader>
class PairRing : public Ring<kStages, kReader> {
 public:
  TE_DEVICE void init(int fillers, int reading_warps) {
    this->init_counts(fillers, (this->kArrivalsOfWarp + 1) * reading_warps);
  }

  TE_DEVICE void release(u32 use) {
    u64* const empty = &this->empty_[this->stage(use)];
    if constexpr (kReader == Reader::kThread) ptx::mbarrier_arrive(empty);
    ptx::sync_warp();
    if (lane_index() < (kReader == Reader::kThread ? 1 : 2)) {
      ptx::cluster_mbarrier_arrive(empty, pair_rank() ^ 1 ^ lane_index());
    }
  }

  // A block must outlive the other's arrivals. `uses` is how many there have been.
  TE_DEVICE void await_releases(u32 uses) {
    TE_ROLLED
    for (int i = 0; i < kStages; ++i) this->await_empty(uses + i);
  }
};

// Hands numbers from the first block to the second, one at a time. One thread of each takes part.
class Relay {
 public:
  TE_DEVICE void init() {
    ptx::mbarrier_init(&sent_, 1);
    ptx::mbarrier_init(&taken_, 1);
  }

  // Gives both blocks what make() gives the first.
  template <class F>
  TE_DEVICE int pass(u32 use, F make) {
    if (pair_rank() == 0) {
      const int value = make();
      ptx::cluster_send(&slot_, &sent_, 1, bit_cast<float>(value));
      await_phase(taken_, use);
      return value;
    }
    ptx::mbarrier_arrive_expecting(&sent_, sizeof(slot_));
    await_phase(sent_, use);
    const int value = bit_cast<int>(slot_);
    ptx::cluster_mbarrier_arrive(&taken_, 0);
    return value;
  }

 private:
  u64 sent_, taken_;
  float slot_;
};

}  // namespace te
