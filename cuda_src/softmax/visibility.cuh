// Which keys a query sees.
#pragma once

#include "row/row.cuh"

namespace te {

// Rows are [..., queries], and query i of a causal softmax sees the keys up to i + diagonal.
struct Causality {
  i64 queries, diagonal;
};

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

  // `v`, with `filler` at hidden keys and outside the row.
  TE_DEVICE typename R::Values hide(typename R::Place at, typename R::Values v,
                                    float filler) const {
    const auto visible = at.inside ? limit - at.col : 0;
    return v.of([&](int i) { return (Cfg::kCausal ? i < visible : at.inside) ? v[i] : filler; });
  }
};

}  // namespace te
