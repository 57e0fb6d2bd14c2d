// From an index to an offset in a strided array.
#pragma once

#include "common/types.cuh"

namespace te {

// Several axes of an array that together make a matrix's rows, or its columns. Innermost first.
template <int kRank>
struct Axes {
  i64 extent[kRank];
  i64 stride[kRank];

  TE_DEVICE i64 offset(i64 index) const {
    i64 sum = 0;
    TE_UNROLL
    for (int axis = 0; axis < kRank - 1; ++axis) {
      sum += index % extent[axis] * stride[axis];
      index /= extent[axis];
    }
    return sum + index * stride[kRank - 1];
  }
};

}  // namespace te
