// The backward pass's work on scores, for 16 keys by a tile of queries:
//
//   p = exp(s - lse)      ds = p (dp - delta)
//
// where dp = do v^T, and delta is the sum of do o, less the gradient of lse.
#pragma once

#include "attention/epilogue.cuh"
#include "attention/long_sums.cuh"
#include "attention/query_sums.cuh"
#include "attention/scores.cuh"

namespace te {

template <class Cfg, class T = typename Cfg::Element>
struct BackwardResults {
  Heads<T> dk, dv;
  QuerySums<Cfg> queries;
};

// A thread's columns come in adjacent pairs.
TE_DEVICE float of_column(const float* values, int i) {
  return Pack<float, 2>::load(values + Fragment<16>::col(i - i % 2))[i % 2];
}

// Prepares capped scores, and rebases those of large rows. It first calls visit(half, i, is_large)
// for each element, if there are any such rows.
template <class Cfg, int kCols, class F>
TE_DEVICE void prepare_scores(Fragment<kCols>& s, const Statistics<kCols>& statistics,
                              bool any_large, const Scores<Cfg>& scores, Corner<true> at, F visit) {
  scores.prepare(s, at, any_large, [&] {
    // The bound keeps weights finite even if the forward pass rounded its scores another way.
    s.each([&](float& v, int half, int i) {
      const float top = of_column(statistics.top, i);
      visit(half, i, top != 0);
      if (top != 0) v = scores.rebase(v, top, kSlack);
    });
  });
}

// Of a prepared score in the thread's column i, before dropout.
template <int kCols>
TE_DEVICE float weight_of(float score, float factor, const Statistics<kCols>& statistics, int i) {
  return ptx::exp2(fmaf(score, factor, -of_column(statistics.lse, i)));
}

// Turns dp into ds, and applies dropout to p.
template <class Cfg, int kCols>
TE_DEVICE void differentiate(Fragment<kCols>& p, Fragment<kCols>& dp, const float* delta,
                             const Scores<Cfg>& scores, Corner<true> at) {
  scores.template each_kept<kCols>(at, [&](int half, int i, bool kept) {
    float &weight = p.at(half, i), &gradient = dp.at(half, i);
    gradient = weight * fmaf(kept ? gradient : 0, scores.gain(), -of_column(delta, i));
    if (!kept) weight = 0;
  });
}

// No score that counts is above its row's lse, which mostly spares a look at the scores.
template <int kCols>
TE_DEVICE bool takes_short_cap(const Fragment<kCols>& s, const Statistics<kCols>& statistics,
                               bool any_large, const ShortCap& cap) {
  constexpr int kOwn = ceil_div(kCols, kWarpSize);
  const auto lse = Pack<float, kOwn>::load(statistics.lse + lane_index() * kOwn % kCols);
  bool low = any_large, high = false;
  TE_UNROLL
  for (int i = 0; i < kOwn; ++i) low |= lse[i]<cap.floor, high |= lse[i]> cap.ceiling;
  if (!ptx::warp_any(low | high)) return true;
  // One query's NaN must not hide another's score.
  const bool near = (own_bound(s, 0) <= cap.reach) & (own_bound(s, 1) <= cap.reach);
  return !ptx::warp_any(low | !near);
}

// From k q^T in s to the weights, and to ds in dp. `get_dp` puts v do^T there, and is called as
// late as can be. `any_large` is the statistics', read ahead of time. Without kThroughCap, ds is
// the gradient of the capped scores.
template <bool kThroughCap, class Cfg, int kCols, class F>
TE_DEVICE void score_gradient(Fragment<kCols>& s, Fragment<kCols>& dp,
                              const Statistics<kCols>& statistics, bool any_large,
                              const Scores<Cfg>& scores, Corner<true> at, F get_dp) {
  if (Scores<Cfg>::kHasShortCap && takes_short_cap(s, statistics, any_large, scores.short_cap())) {
    s.each([&](float& v, int, int) { v *= scores.short_cap().fraction.ratio(v); });
  } else {
    scores.cap(s, at);
  }
  if constexpr (!kThroughCap) {
    prepare_scores(s, statistics, any_large, scores, at, [](int, int, bool) {});
    const float factor = scores.factor();
    s.each([&](float& v, int, int i) { v = weight_of(v, factor, statistics, i); });
    get_dp();
    differentiate(s, dp, statistics.delta, scores, at);
  } else {
    // No registers are left for tanh's slope, so it goes into dp before tanh is lost. Where only
    // the mask follows the cap, that can wait for the exponentials, and run between them.
    constexpr bool kSlopeWaits = Scores<Cfg>::kHasShortCap;
    get_dp();
    u32 dropped[2]{};
    static_assert(Fragment<kCols>::kPerRow <= 32);
    scores.template each_kept<kCols>(at, [&](int half, int i, bool kept) {
      float& gradient = dp.at(half, i);
      gradient = fmaf(kept ? gradient : 0, scores.gain(), -of_column(statistics.delta, i));
      if constexpr (!kSlopeWaits) gradient *= tanh_slope(s.at(half, i));
      dropped[half] |= u32(!kept) << i;
    });
    // Rebasing loses tanh too. It leaves each score that counts so near 0 that its slope is 1.
    prepare_scores(s, statistics, any_large, scores, at, [&](int half, int i, bool is_large) {
      if constexpr (kSlopeWaits) dp.at(half, i) *= is_large ? tanh_slope(s.at(half, i)) : 1;
    });
    const float factor = scores.factor();
    s.each([&](float& v, int half, int i) {
      const float weight = weight_of(v, factor, statistics, i);
      dp.at(half, i) *= weight;
      if constexpr (kSlopeWaits) dp.at(half, i) *= tanh_slope(v);
      v = dropped[half] >> i & 1 ? 0 : weight;
    });
  }
}

// The order in which a tile of keys meets queries: from the last tile to the first, so that the
// tiles of keys before it reach each one no later than it does.
//
// Under a causal mask those have more tiles to meet, and would fall behind with each head of the
// group. So all heads meet a tile before the next. Neighbouring tiles of keys then find each
// other's queries in L2, and a deterministic sum does not wait for them.
template <class Cfg>
struct Visit {
  int head, tile;

  static TE_DEVICE Tiles tiles(const Mask& mask, const Work& work) {
    return mask.queries_seeing<Cfg::kQueryTile>(work.tile * Cfg::kKeyTile, Cfg::kKeyTile);
  }

  TE_DEVICE Visit next(const Work& work, int group) const {
    const int first = work.head * group;
    return head + 1 < first + group ? Visit{head + 1, tile} : Visit{first, tile - 1};
  }

  // How many tiles of keys add to these queries' gradient before this one.
  TE_DEVICE int rank(const Mask& mask, const Work& work) const {
    return work.tile - mask.keys_seen<Cfg::kKeyTile>(tile * Cfg::kQueryTile, Cfg::kQueryTile).first;
  }
};

// What the sums have yet to be multiplied by.
struct KeyFactors {
  float dk, dv;
};

template <class Cfg>
TE_DEVICE KeyFactors key_factors(const ScoreArgs& args, const Work& work) {
  return {args.scale * unlift<Cfg>(work), Scores<Cfg>::gain(args) * unlift<Cfg>(work)};
}

// Writes 16 rows of dk and dv, from the columns of `slice` on.
template <class Cfg, int kCols, int kValueCols>
TE_DEVICE void store_key_gradients(const BackwardResults<Cfg>& results, const ScoreArgs& args,
                                   const Work& work, int key, int slice, const Fragment<kCols>& dk,
                                   const Fragment<kValueCols>& dv) {
  const KeyFactors factors = key_factors<Cfg>(args, work);
  store_rows<Cfg::kDim>(results.dk.rows(work.sequence, work.keys, work.head, key), slice * kCols,
                        dk, {factors.dk, factors.dk});
  store_rows<Cfg::kValueDim>(results.dv.rows(work.sequence, work.keys, work.head, key),
                             slice * kValueCols, dv, {factors.dv, factors.dv});
}

}  // namespace te
