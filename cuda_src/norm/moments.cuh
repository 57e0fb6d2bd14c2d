// A row's mean and variance. `x` is a function of the place, as Row::load gives.
#pragma once

#include "row/reduction.cuh"
#include "row/row.cuh"

namespace te {

struct Moments {
  float mean, variance;
};

// About zero, for RMSNorm.
template <class Cfg, class X>
TE_DEVICE Moments raw_moments(const Row<Cfg>& row, const X& x, RowReduction<Cfg>& reduce) {
  float squares = 0;
  row.each([&](auto at) {
    const auto v = widen(x(at));
    squares = dot(v, v, squares);
  });
  return {0, reduce(squares, Sum()) * (1.f / row.cols)};
}

// How many of the row's elements this warp has.
template <class Cfg>
TE_DEVICE float count_in_warp(const Row<Cfg>& row) {
  if constexpr (!RowReduction<Cfg>::kSpansWarps) {
    return row.cols;
  } else if constexpr (Row<Cfg>::kFull) {
    return kWarpSize * Cfg::kChunks * Cfg::kVector;
  } else {
    int chunks = 0;
    row.each([&](auto at) { chunks += at.in_width; });
    return RowReduction<Cfg>::within_warp(float(chunks), Sum()) * Cfg::kVector;
  }
}

// About the mean, for LayerNorm. Each warp centres its part on that part's own mean.
template <class Cfg, class X>
TE_DEVICE Moments central_moments(const Row<Cfg>& row, const X& x, RowReduction<Cfg>& reduce) {
  const float count = count_in_warp(row), divisor = fmaxf(count, 1), share = 1.f / row.cols;
  float mean = 0;
  row.each([&](auto at) { mean += widen(x(at)).fold(Sum()); });
  mean = reduce.within_warp(mean, Sum()) / divisor;

  // Centred values give the squares and, for float32, what rounding has left in the mean.
  constexpr bool kRefines = kSame<typename Cfg::Input, float>;
  Floats<1 + kRefines> sums{};
  const Unpacker unpack;
  row.each([&](auto at) {
    const auto centred = unpack(x(at)) - (at.in_width ? mean : 0);
    sums[0] = dot(centred, centred, sums[0]);
    if constexpr (kRefines) sums[1] += centred.fold(Sum());
  });
  sums = reduce.within_warp(sums, Sum());
  float squares = sums[0], rest = 0;
  if constexpr (kRefines) {
    rest = sums[1] / divisor;
    squares -= fminf(sums[1] * rest, squares);
  }
  if constexpr (!RowReduction<Cfg>::kSpansWarps) {
    return {mean + rest, squares * share};
  } else {
    // Chan's formula. Means are taken from the first, so that equal ones give exactly that one.
    const auto all = reduce.gather(Floats<3>{mean + rest, squares, count});
    const auto& [means, parts, counts] = all.value;
    const auto offsets = means.own - means.first;
    const float offset = reduce.across_warps(counts.own * offsets, Sum()) * share;
    const auto distances = offsets - offset;
    const auto spreads = multiply_add(counts.own * distances, distances, parts.own);
    return {means.first + offset, reduce.across_warps(spreads, Sum()) * share};
  }
}

}  // namespace te
