// Which keys a query sees.
#pragma once

#include "row/row.cuh"

namespace te {

// Rows are [..., queries], and query i of a causal softmax sees the keys up to i + diagonal.
struct Causality {
  i64 queries, diagonal;
};

// Call it after a row's last load. The compiler would else move each conditional load down to its
// first use, under the same condition, and their latencies would add up rather than overlap.
TE_DEVICE void keep_loads_together() { ptx::sync_warp(); }

// A row's visible keys are those before `limit`. Chunks past it are never loaded.
template <class Cfg>
struct Visibility {
  using R = Row<Cfg>;
  typename R::Col limit;

  TE_DEVICE Visibility(const R& row, const Causality& causality) : limit(row.cols) {
    if constexpr (Cfg::kCausal) {
      limit = lesser<i64>(limit,
                          greater<i64>(row.index % causality.queries + causality.diagonal + 1, 0));
    }
  }

  template <class T, int kRank>
  TE_DEVICE auto load(const R& row, const Operand<T, kRank>& operand) const {
    return row.keep(row.template reader<!Cfg::kCausal>(operand, limit));
  }

  // Whether any key of the chunk is visible. Whole warps mostly agree, so a branch skips the work.
  // With vectors it asks `inside`, which only the run can tell: were the answer known at compile
  // time, the assembler would put the work among the loads.
  TE_DEVICE bool sees(typename R::Place at) const {
    return (Cfg::kVector > 1 ? at.inside : at.in_width) && (!Cfg::kCausal || at.col < limit);
  }

  // A seen chunk, with `filler` at its hidden keys. Only the one on the diagonal has any.
  TE_DEVICE typename R::Values trim(typename R::Place at, typename R::Values v,
                                    float filler) const {
    if (!Cfg::kCausal || at.col + Cfg::kVector <= limit) return v;
    return v.of([&](int i) { return at.col + i < limit ? v[i] : filler; });
  }
};

}  // namespace te
