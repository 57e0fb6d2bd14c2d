// Rows in flight, for a block that cannot count on the SM's others to cover its loads. Each thread
// copies its own chunks to its own places in shared memory, kStages rows ahead, so the ring needs
// no barrier.
#pragma once

#include "row/row.cuh"

namespace te {

// With no stages, it is a plain load.
template <class Cfg, class T, int kStages = Cfg::kStages, int kRank = Cfg::kRank>
class RowRing {
  using R = Row<Cfg>;
  using Chunk = typename R::template Chunk<T>;
  using Source = Operand<T, kRank>;

 public:
  struct Slots {
    Chunk chunk[greater(kStages, 1)][greater(Cfg::kChunks, 1)][R::kThreads];
  };
  using Shared = Select<(kStages > 0), Slots, char>;

  TE_DEVICE RowRing(const Source& source, Shared& shared) : source_(source), shared_(shared) {}

  // Starts the copies. The caller commits them.
  TE_DEVICE void request(const R& row, int stage) const {
    if constexpr (kStages > 0) {
      static_assert(sizeof(Chunk) == kVectorBytes);
      const T* const line = source_.data + source_.rows.offset(row.index);
      row.each([&](auto at) {
        Chunk& slot = shared_.chunk[stage][at.chunk][threadIdx.x];
        if (at.inside) {
          ptx::copy_async(&slot, line + at.col);
        } else {
          slot = {};
        }
      });
    }
  }

  // A function of the place, once the caller has waited for this stage.
  TE_DEVICE auto read(const R& row, int stage) const {
    if constexpr (kStages > 0) {
      return [&slots = shared_.chunk[stage]](auto at) { return slots[at.chunk][threadIdx.x]; };
    } else {
      return row.load(source_);
    }
  }

 private:
  const Source& source_;
  Shared& shared_;
};

}  // namespace te
