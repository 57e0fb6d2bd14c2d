// The softmax of 16 queries, taken one tile of keys at a time.
#pragma once

#include "attention/epilogue.cuh"
#include "attention/scores.cuh"

namespace te {

template <class T>
struct ForwardResults {
  Heads<T> o;
  Heads<float> lse;
};

template <class Cfg>
class OnlineSoftmax {
  // Weights are relative to `top_`, which follows a row's maximum only once that has left it this
  // many powers of two behind. So after the first tiles the output is seldom rescaled. The slack is
  // small so that a key that dominates its row has the weight 1, which 16 bits hold exactly.
  static constexpr float kSlack = 3;

 public:
  // Turns q k^T into weights. `rescale` must follow, before their product with v is added.
  template <int kCols>
  TE_DEVICE void weigh(Fragment<kCols>& s, const Scores<Cfg>& scores, Corner<false> at) {
    scores.prepare(s, at);
    const float factor = scores.factor();
    rose_ = ptx::warp_any(may_rise(s, 0, factor) | may_rise(s, 1, factor));
    if (rose_) {
      TE_UNROLL
      for (int half = 0; half < 2; ++half) {
        const float top = fmaxf(top_[half], across_quad(fold_row(s, half, Max()), Max()) * factor);
        decay_[half] = ptx::exp2(top_[half] - top);
        top_[half] = top;
        sum_[half] *= decay_[half];
      }
    }
    s.each([&](float& v, int half, int) { v = ptx::exp2(fmaf(v, factor, -top_[half])); });
    sum_ = sum_.of([&](int half) { return sum_[half] + fold_row(s, half, Sum()); });
    scores.template each_kept<kCols>(at, [&](int half, int i, bool kept) {
      if (!kept) s.at(half, i) = 0;
    });
  }

  template <int kCols>
  TE_DEVICE void rescale(Fragment<kCols>& o) const {
    if (rose_) o.each([&](float& v, int half, int) { v *= decay_[half]; });
  }

  // A row that has seen nothing gets zeros, and a log-sum-exp of -infinity.
  template <class T, int kCols>
  TE_DEVICE void finish(const Fragment<kCols>& o, float gain, const ForwardResults<T>& results,
                        const Work& work, int query) const {
    const auto lse = results.lse.rows(work.sequence, work.queries, work.head, query);
    const auto sum = sum_.of([&](int half) { return across_quad(sum_[half], Sum()); });
    const auto factor =
        sum.of([&](int h) { return sum[h] == 0 ? 0 : gain * ptx::reciprocal(sum[h]); });
    // A quad's first two lanes take a row each.
    if (const int lane = lane_index() % 4, row = o.row(lane); lane < 2 && row < lse.count) {
      const float log = (lane ? top_[1] : top_[0]) + ptx::log2(lane ? sum[1] : sum[0]);
      lse.first[row * lse.stride] = log * (1 / kLog2E);
    }
    const auto rows = results.o.rows(work.sequence, work.queries, work.head, query);
    store_rows<Cfg::kValueDim>(rows, 0, o, factor);
  }

 private:
  // A bound that needs no shuffle: the greater of 0 and the thread's own scores. As integers their
  // bits give just that, and from Hopper on one instruction compares three.
  template <int kCols>
  TE_DEVICE bool may_rise(const Fragment<kCols>& s, int half, float factor) const {
    int bound = 0;
    TE_UNROLL
    for (int i = 0; i < s.kPerRow; ++i) bound = greater(bound, bit_cast<int>(s.at(half, i)));
    return bit_cast<float>(bound) * factor > top_[half] + kSlack;
  }

  // Over this thread's part of a row, in two chains so that neither waits for its own results.
  template <int kCols, class Op>
  static TE_DEVICE float fold_row(const Fragment<kCols>& s, int half, Op op) {
    Floats<2> chain{s.at(half, 0), s.at(half, 1)};
    TE_UNROLL
    for (int i = 2; i < s.kPerRow; ++i) chain[i % 2] = op(chain[i % 2], s.at(half, i));
    return chain.fold(op);
  }

  // Finite, so that a hidden score has the weight 0 even when it comes first.
  Floats<2> top_{-Format<float>::kMax, -Format<float>::kMax};
  Floats<2> sum_{}, decay_;
  bool rose_;  // whether `decay_` applies
};

}  // namespace te
