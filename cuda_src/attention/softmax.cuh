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

  // Turns q k^T into weights. `rescale` must follow, before their matmul with v is added.
  template <int kCols>
  TE_DEVICE void weigh(Fragment<kCols>& s, const Scores<Cfg>& scores, Corner<false> at) {
    if constexpr (Scores<Cfg>::kHasShortCap) {
      Quintic log = scores.short_cap().log;
      Floats<2> origin;
      scores.prepare(s, at);
      if (follow_uncapped(s, scores.short_cap())) {
        origin = top_;
      } else {
        scores.cap(s, at);
        scores.prepare(s, at);
        origin = follow(s, scores);
        log = Quintic::line(scores.factor());
      }
      exponentiate(s, origin, [&](float v) { return log.ratio(v); });
    } else {
      scores.cap(s, at);
      scores.prepare(s, at);
      const float factor = scores.factor();
      exponentiate(s, follow(s, scores), [&](float) { return factor; });
    }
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

  // The head's sink counts as a key that comes after all others, so no tile pays for it.
  TE_DEVICE void add_sink(Output& o, const ScoreArgs& args, const KeySplit<Cfg>& split,
                          const Work& work) {
    if constexpr (Cfg::kSinks) {
      if (!split.is_first(work)) return;
      const float sink = args.sinks.of<typename Cfg::Sink>(work.head);
      TE_UNROLL
      for (int half = 0; half < 2; ++half) {
        raise(half, sink);
        sum_[half] += lane_index() % 4 ? 0 : ptx::exp2(sink - top_[half] + kLift);
      }
      o.each([&](float& v, int half, int) { v *= decay_[half]; });
    }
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
  TE_DEVICE void raise(int half, float log) {
    const float top = fmaxf(top_[half], log);
    decay_[half] = ptx::exp2(top_[half] - top);
    top_[half] = top;
    sum_[half] *= decay_[half];
  }

  // Lets the tops follow prepared scores, and gives the logarithms that the weights count from.
  template <int kCols>
  TE_DEVICE Floats<2> follow(Fragment<kCols>& s, const Scores<Cfg>& scores) {
    const float factor = scores.factor();
    rose_ =
        ptx::warp_any(may_rise(own_bound(s, 0), 0, factor) | may_rise(own_bound(s, 1), 1, factor));
    Floats<2> origin = top_;
    if (rose_) {
      TE_UNROLL
      for (int half = 0; half < 2; ++half) {
        raise(half, peak_of(s, half) * factor);
        origin[half] = top_[half];
      }
      if (ptx::warp_any(is_large(0) | is_large(1))) {
        s.each([&](float& v, int half, int) {
          if (is_large(half)) v = scores.rebase(v, top_[half]);
        });
        origin = origin.of([&](int half) { return is_large(half) ? 0 : top_[half]; });
      }
    }
    return origin;
  }

  // The same for masked q k^T, as a cap keeps the scores' order and only shrinks them. It leaves
  // the tops as they are, and says false, if the short cap cannot serve this tile.
  template <int kCols>
  TE_DEVICE bool follow_uncapped(const Fragment<kCols>& s, const ShortCap& cap) {
    const Floats<2> bound{own_bound(s, 0), own_bound(s, 1)};
    const bool far = (bound[0] > cap.reach) | (bound[1] > cap.reach);
    const auto moves = [&](int half) {
      return may_rise(bound[half], half, cap.log.first) | (top_[half] < cap.floor);
    };
    rose_ = ptx::warp_any(far | moves(0) | moves(1));
    if (!rose_) return true;
    if (ptx::warp_any(far)) return false;
    const auto log = bound.of([&](int half) {
      const float peak = peak_of(s, half);
      return fmaxf(top_[half], peak * cap.log.ratio(peak));
    });
    if (ptx::warp_any(fminf(log[0], log[1]) < cap.floor)) return false;
    raise(0, log[0]);
    raise(1, log[1]);
    return true;
  }

  // A score v times factor(v) is the base-2 logarithm of its weight.
  template <int kCols, class F>
  TE_DEVICE void exponentiate(Fragment<kCols>& s, Floats<2> origin, F factor) {
    if constexpr (kLift > 0) origin = origin - kLift;
    s.each([&](float& v, int half, int) { v = ptx::exp2(fmaf(v, factor(v), -origin[half])); });
    sum_ = sum_.of([&](int half) { return sum_[half] + fold_row(s, half, Sum()); });
  }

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

  // Whether a score up to `bound` could move the top. In a large row it also holds of each score
  // within 2^-29 of the top in weight, so all that count are rebased.
  TE_DEVICE bool may_rise(float bound, int half, float factor) const {
    return fmaf(bound, factor, -kSlack) > top_[half] * (1 - 32 / kLargeScore);
  }

  template <int kCols>
  static TE_DEVICE float peak_of(const Fragment<kCols>& s, int half) {
    return across_quad(fold_row(s, half, Max()), Max());
  }

  // Finite, so that a hidden score has the weight 0 even when it comes first.
  Floats<2> top_{-Format<float>::kMax, -Format<float>::kMax};
  Floats<2> sum_{}, decay_;
  Floats<2> banked_top_ = top_, banked_sum_{};  // as of the last deposit
  bool rose_;                                   // whether `decay_` applies
};

}  // namespace te
