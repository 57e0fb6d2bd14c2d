// The softmax of 16 queries, taken one tile of keys at a time.
#pragma once

#include "attention/epilogue.cuh"
#include "attention/key_split.cuh"
#include "attention/long_sums.cuh"
#include "attention/results.cuh"

namespace te {

template <class Cfg>
class OnlineSoftmax {
  static constexpr float kLift = kWeightLift<Cfg>;  // weights are also relative to `top_`

 public:
  using Output = Fragment<Cfg::kValueWidth>;
  using OutputBank = Bank<Cfg, Cfg::kValueWidth>;

  // The head's sink counts as a key that came before all others, so no tile pays for it.
  TE_DEVICE void start(const ScoreArgs& args, const KeySplit<Cfg>& split, const Work& work) {
    if constexpr (Cfg::kSinks) {
      if (!split.is_first(work)) return;
      const float sink = args.sinks.of<typename Cfg::Sink>(work.head), top = fmaxf(sink, top_[0]);
      const float weight = lane_index() % 4 ? 0 : ptx::exp2(sink - top + kLift);
      top_ = {top, top};
      sum_ = {weight, weight};
    }
  }

  // Turns q k^T into weights. `rescale` must follow, before their matmul with v is added.
  template <int kCols>
  TE_DEVICE void weigh(Fragment<kCols>& s, const Scores<Cfg>& scores, Corner<false> at) {
    scores.cap(s, at);
    scores.prepare(s, at);
    const float factor = scores.factor();
    rose_ = ptx::warp_any(may_rise(s, 0, factor) | may_rise(s, 1, factor));
    Floats<2> origin = top_;
    if (rose_) {
      TE_UNROLL
      for (int half = 0; half < 2; ++half) {
        const float top = fmaxf(top_[half], across_quad(fold_row(s, half, Max()), Max()) * factor);
        decay_[half] = ptx::exp2(top_[half] - top);
        origin[half] = top_[half] = top;
        sum_[half] *= decay_[half];
      }
      if (ptx::warp_any(is_large(0) | is_large(1))) {
        s.each([&](float& v, int half, int) {
          if (is_large(half)) v = scores.rebase(v, top_[half]);
        });
        origin = origin.of([&](int half) { return is_large(half) ? 0 : top_[half]; });
      }
    }
    if constexpr (kLift > 0) origin = origin - kLift;
    s.each([&](float& v, int half, int) { v = ptx::exp2(fmaf(v, factor, -origin[half])); });
    sum_ = sum_.of([&](int half) { return sum_[half] + fold_row(s, half, Sum()); });
    scores.template each_kept<kCols>(at, [&](int half, int i, bool kept) {
      if (!kept) s.at(half, i) = 0;
    });
  }

  TE_DEVICE void rescale(Output& o) const {
    if (rose_) o.each([&](float& v, int half, int) { v *= decay_[half]; });
  }

  // After `rescale`.
  TE_DEVICE void deposit(Output& o, OutputBank& bank) {
    bank.deposit(o, banked_decay());
    banked_sum_ = whole_sum();
    banked_top_ = top_;
    sum_ = {};
  }

  // A row that has seen nothing gets zeros, and a log-sum-exp of -infinity.
  template <class T>
  TE_DEVICE void finish(Output& o, const OutputBank& bank, float gain,
                        const ForwardResults<T>& results, const KeySplit<Cfg>& split,
                        const Work& work, int query) const {
    bank.withdraw(o, banked_decay());
    if constexpr (Cfg::kSplitsKeys) {
      store_part(o, split.parts.rows(work.sequence, work.queries, work.head, query));
    } else {
      store_whole(o, gain, results, work, query);
    }
  }

 private:
  TE_DEVICE void store_part(const Output& o, const Rows<float>& rows) const {
    TE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const float sum = across_quad(whole_sum()[half], Sum());
      if (o.row(half) >= rows.count) continue;
      float* const line = rows.first + o.row(half) * rows.stride;
      TE_UNROLL
      for (int i = 0; i < o.kPerRow; i += 2) {
        narrow<float>(Floats<2>{o.at(half, i), o.at(half, i + 1)}).store(line + o.col(i));
      }
      if (o.col(0) == 0)
        narrow<float>(Floats<2>{top_[half], sum}).store(line + KeySplit<Cfg>::kTop);
    }
  }

  template <class T>
  TE_DEVICE void store_whole(Output& o, float gain, const ForwardResults<T>& results,
                             const Work& work, int query) const {
    const auto lse = results.lse.rows(work.sequence, work.queries, work.head, query);
    const auto sum = sum_.of([&](int half) { return across_quad(whole_sum()[half], Sum()); });
    const auto factor =
        sum.of([&](int h) { return sum[h] == 0 ? 0 : gain * ptx::reciprocal(sum[h]); });
    // A quad's first two lanes take a row each.
    const int lane = lane_index() % 4, row = o.row(lane);
    if (Cfg::kSaves && lane < 2 && row < lse.count) {
      const float own = lane ? sum[1] : sum[0];
      const LseTerms terms{lane ? top_[1] : top_[0], ptx::log2(own) - kLift};
      results.store_lse(lse.first + row * lse.stride, terms, own);
    }
    auto rows = results.o.rows(work.sequence, work.queries, work.head, query);
    store_rows<Cfg::kValueDim>(rows, 0, o, factor);
    if constexpr (Cfg::kSaves && Cfg::kLongSums) {
      o.each([&](float& v, int half, int) {
        v *= factor[half];
        v -= rounded_to<T>(v);
      });
      rows.first = results.o_low + (rows.first - results.o.data);
      store_rows<Cfg::kValueDim>(rows, 0, o, {1, 1});
    }
  }

  TE_DEVICE bool is_large(int half) const { return fabsf(top_[half]) >= kLargeScore; }

  TE_DEVICE Floats<2> banked_decay() const {
    return top_.of([&](int half) { return ptx::exp2(banked_top_[half] - top_[half]); });
  }

  TE_DEVICE Floats<2> whole_sum() const {
    return Cfg::kLongSums ? multiply_add(banked_sum_, banked_decay(), sum_) : sum_;
  }

  // A bound that needs no shuffle: the greater of 0 and the thread's own scores. As integers their
  // bits give just that, and from Hopper on one instruction compares three. In a large row it
  // also holds of each score within 2^-29 of the top in weight, so all that count are rebased.
  template <int kCols>
  TE_DEVICE bool may_rise(const Fragment<kCols>& s, int half, float factor) const {
    int bound = 0;
    TE_UNROLL
    for (int i = 0; i < s.kPerRow; ++i) bound = greater(bound, bit_cast<int>(s.at(half, i)));
    return fmaf(bit_cast<float>(bound), factor, -kSlack) > top_[half] * (1 - 32 / kLargeScore);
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
  Floats<2> banked_top_ = top_, banked_sum_{};  // as of the last deposit
  bool rose_;                                   // whether `decay_` applies
};

}  // namespace te
