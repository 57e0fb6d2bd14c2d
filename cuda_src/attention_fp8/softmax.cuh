// The softmax of 16 queries in FP8, one tile of keys at a time.
//
// Each row of each tile has a scale of its own, which puts its greatest weight at 256. So a key
// that dominates its row, as a first token does, pushes no other tile's weights out of E4M3's
// range. The tensor cores sum one tile from zero, and that sum joins the output in float32, with
// its scale.
#pragma once

#include "attention_fp8/tiles.cuh"

namespace te {

// What turns the sums of codes into base-2 logits. It is never 0, so hidden scores stay hidden.
TE_DEVICE float score_factor(float of_queries, float of_keys) {
  return ptx::max_or_nan(of_queries * of_keys, 0x1p-120f);
}

class BlockSoftmax {
  static constexpr float kLift = 8;   // weights are held times 2^kLift
  static constexpr float kSlack = 8;  // powers of two by which a tile's peak may pass `top_`
  static constexpr float kLowest = -Format<float>::kMax;

 public:
  using Sums = Fragment<kSide>;

  // Finds the peaks of a tile's masked scores. It may come before the last tile's `add`.
  TE_DEVICE void measure(const Sums& s, float factor, Sums& o) {
    peak_ = peak_.of([&](int half) {
      return fmaxf(across_quad(fold_row(s, half, Max()), Max()) * factor, kLowest);
    });
    if (!ptx::warp_any((peak_[0] > top_[0] + kSlack) | (peak_[1] > top_[1] + kSlack))) return;
    const auto top = top_.of([&](int half) { return fmaxf(top_[half], peak_[half]); });
    const auto decay = top.of([&](int half) { return ptx::exp2(top_[half] - top[half]); });
    o.each([&](float& v, int half, int) { v *= decay[half]; });
    sum_ = sum_ * decay;
    gain_ = gain_ * decay;
    top_ = top;
  }

  // Turns the scores that were measured into weights, whose matmul with v is the next to be added.
  TE_DEVICE void weigh(Sums& s, float factor) {
    const auto origin = peak_ - kLift;
    s.each([&](float& v, int half, int) { v = ptx::exp2(fmaf(v, factor, -origin[half])); });
    sum_ =
        sum_.of([&](int half) { return fmaf(fold_row(s, half, Sum()), share(half), sum_[half]); });
  }

  // After `weigh`, and after the last tile's `add`.
  TE_DEVICE void expect(float value_scale) {
    gain_ = gain_.of([&](int half) { return share(half) * value_scale; });
  }

  TE_DEVICE void add(Sums& o, const Sums& part) const {
    o.each([&](float& v, int half, int i) { v = fmaf(part.at(half, i), gain_[half], v); });
  }

  // Of each row: what normalizes its output, and its log-sum-exp. They are 0 and -infinity if it
  // has seen nothing.
  struct Totals {
    Floats<2> factor, lse;
  };

  TE_DEVICE Totals totals() const {
    const auto sum = sum_.of([&](int half) { return across_quad(sum_[half], Sum()); });
    return {sum.of([&](int h) { return sum[h] == 0 ? 0 : ptx::reciprocal(sum[h]); }),
            sum.of([&](int h) { return (ptx::log2(sum[h]) - kLift + top_[h]) * (1 / kLog2E); })};
  }

 private:
  TE_DEVICE float share(int half) const { return ptx::exp2(peak_[half] - top_[half]); }

  Floats<2> top_{kLowest, kLowest};  // the base-2 logarithm of the unit of `sum_` and the output
  Floats<2> sum_{};
  Floats<2> peak_;    // of the tile that was measured
  Floats<2> gain_{};  // of the tile whose matmul with v is yet to be added
};

}  // namespace te
