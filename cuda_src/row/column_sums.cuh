// Sums over all the rows that a cluster takes, left as one partial row for common/sum_rows.cu.
#pragma once

#include "row/row.cuh"

namespace te {

// The sums stay in registers. Those of a streamed row are kept in the partial row itself.
template <class Cfg>
class RowColumnSums {
  using R = Row<Cfg>;
  using Values = typename R::Values;
  using Cells = typename R::template Chunk<float>;
  static constexpr int kChunks = greater(Cfg::kChunks, 1);
  static_assert(!Cfg::kSkews && (!R::kStreams || Cfg::kRows == 1));

 public:
  struct Slots {
    Cells cells[kChunks][R::kThreads];
  };
  using Shared = Select<(Cfg::kRows > 1), Slots, char>;

  // `columns` is any live row.
  TE_DEVICE RowColumnSums(const R& columns, float* partial) : columns_(columns), partial_(partial) {
    if constexpr (R::kStreams) columns.store(partial, [](auto) { return Cells{}; });
  }

  // sums += a * b
  template <class B>
  TE_DEVICE void add(typename R::Place at, const Values& a, const B& b) {
    if constexpr (!R::kStreams) {
      sum_[at.chunk] = multiply_add(a, b, sum_[at.chunk]);
    } else if (at.inside) {
      narrow<float>(multiply_add(a, b, widen(Cells::load(partial_ + at.col))))
          .store(partial_ + at.col);
    }
  }

  // The block's first row of threads adds the others' sums to its own.
  TE_DEVICE void finish(Shared& shared) {
    if constexpr (Cfg::kRows > 1) {
      ptx::sync_block();  // `shared` had another use
      columns_.each(
          [&](auto at) { shared.cells[at.chunk][threadIdx.x] = narrow<float>(sum_[at.chunk]); });
      ptx::sync_block();
      if (R::slot() > 0) return;
#pragma unroll 1
      for (int other = threadIdx.x + Cfg::kLanes; other < R::kThreads; other += Cfg::kLanes) {
        columns_.each([&](auto at) {
          sum_[at.chunk] = sum_[at.chunk] + widen(shared.cells[at.chunk][other]);
        });
      }
    }
    if constexpr (!R::kStreams) {
      columns_.store(partial_, [&](auto at) { return narrow<float>(sum_[at.chunk]); });
    }
  }

 private:
  const R columns_;
  float* const partial_;
  Values sum_[kChunks]{};
};

}  // namespace te
