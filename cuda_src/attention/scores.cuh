// All that happens to q k^T before the softmax, and the dropout after it, for one query head.
#pragma once

#include "attention/bias.cuh"
#include "attention/dropout.cuh"
#include "attention/mask.cuh"
#include "attention/sinks.cuh"
#include "attention/softcap.cuh"

namespace te {

struct ScoreArgs {
  int heads, group;  // of queries: in all, and for each head of keys
  float scale;
  Window window;
  BiasArgs bias;
  DropoutArgs dropout;
  SoftcapArgs cap;
  SinkArgs sinks;
};

// A row's top follows its greatest score only once that has left it this many powers of two behind.
// So after the first tiles the output is seldom rescaled. The slack is small so that a key that
// dominates its row has the weight 1, which 16 bits hold exactly.
constexpr float kSlack = 3;

// A row is large if its top, as a base-2 logarithm, is at least this far from 0. Rounding
// its log-sum-exp to float32 would then show in the weights, so both passes `rebase` its scores.
constexpr float kLargeScore = 4096;

// A large row's log-sum-exp to base 2, before its two terms are added. Other rows have zeros.
struct alignas(8) LseTerms {
  float top, log_sum;

  TE_DEVICE float lse() const { return (top + log_sum) * (1 / kLog2E); }
};

// A bound that needs no shuffle: the greater of 0 and the thread's own scores in a row. As integers
// their bits give just that, and from Hopper on one instruction compares three.
template <int kCols>
TE_DEVICE float own_bound(const Fragment<kCols>& s, int half) {
  int bound = 0;
  TE_UNROLL
  for (int i = 0; i < s.kPerRow; ++i) bound = greater(bound, bit_cast<int>(s.at(half, i)));
  return bit_cast<float>(bound);
}

template <class Cfg>
class Scores {
  using Bias = typename Cfg::Bias;
  static constexpr bool kBiasedLate = Cfg::kBiased && !Cfg::kCapsBias;
  // Otherwise the scale is left to the multiply-add that comes before each exponential.
  static constexpr bool kScalesEarly = kBiasedLate || Cfg::kAlibi || !Cfg::kPositiveScale;

 public:
  // Whether only the mask comes between the cap and the exponential. `prepare` is then just the
  // mask, and may also come before the cap.
  static constexpr bool kHasShortCap = Cfg::kCapped && !Cfg::kBiased && !kScalesEarly;

  TE_DEVICE Scores(const ScoreArgs& args, const Mask& mask, int sequence, int head)
      : args_(args), mask_(mask), sequence_(sequence), head_(head) {}

  // Prepared scores times this positive factor are the base-2 logarithms of the weights.
  TE_DEVICE float factor() const { return kScalesEarly ? 1 : scale() * kLog2E; }

  TE_DEVICE const ShortCap& short_cap() const { return args_.cap.short_cap; }

  // Comes before `prepare`. Under a cap, it turns q k^T into scores as fractions of the cap.
  template <bool kRowsAreKeys, int kCols>
  TE_DEVICE void cap(Fragment<kCols>& s, Corner<kRowsAreKeys> at) const {
    if constexpr (Cfg::kCapped) {
      s = {s * args_.cap.scale};
      if constexpr (Cfg::kCapsBias)
        add_bias<Bias>(s, at, args_.bias, sequence_, head_, args_.cap.inverse);
      s.each([](float& v, int, int) { v = exact_tanh<Cfg::kCapsBias>(v); });
    }
  }

  // Scales, biases and masks. If `rare`, it ends by calling extra(), from within the mask's branch
  // so that other tiles pay for no second one.
  template <bool kRowsAreKeys, int kCols, class Extra = void (*)()>
  TE_DEVICE void prepare(Fragment<kCols>& s, Corner<kRowsAreKeys> at, bool rare = false,
                         Extra extra = {}) const {
    if constexpr (kScalesEarly) s = {s * (scale() * kLog2E)};
    if constexpr (kBiasedLate) add_bias<Bias>(s, at, args_.bias, sequence_, head_, kLog2E);
    if constexpr (Cfg::kAlibi) add_alibi(s, at, alibi_slope(head_, args_.heads), mask_.diagonal);
    if (mask_.shows_all<kCols>(at) & !rare) return;
    mask_.apply(s, at);
    if (rare) extra();
  }

  // A prepared score, counted from `top`. It is rounded first, as `top` was, so that the greatest
  // becomes exactly 0. The result is at most `most`, or NaN. Both bounds are base-2 logarithms.
  TE_DEVICE float rebase(float score, float top, float most = kInfinity) const {
    const float log = score * factor() - top;
    return (log > most ? most : log) * (kScalesEarly ? 1 : ptx::reciprocal(factor()));
  }

  // Calls visit(half, i, kept) for each of this thread's elements.
  template <int kCols, bool kRowsAreKeys, class F>
  TE_DEVICE void each_kept(Corner<kRowsAreKeys> at, F visit) const {
    if constexpr (Cfg::kDrops) {
      draw_dropout<kCols>(args_.dropout, sequence_ * args_.heads + head_, at, visit);
    } else {
      TE_UNROLL
      for (int v = 0; v < kCols / 2; ++v) visit(v / 2 % 2, v / 4 * 2 + v % 2, true);
    }
  }

  // What kept weights are multiplied by. It is applied to sums, not to each weight.
  static TE_DEVICE float gain(const ScoreArgs& args) { return Cfg::kDrops ? args.dropout.gain : 1; }
  TE_DEVICE float gain() const { return gain(args_); }

 private:
  TE_DEVICE float scale() const { return Cfg::kCapped ? args_.cap.limit : args_.scale; }

  const ScoreArgs& args_;
  const Mask& mask_;
  const int sequence_, head_;
};

}  // namespace te
