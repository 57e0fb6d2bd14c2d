// Finds the centres of k and v: a vector that most tokens of a sequence and head share, or zeros.
//
// Such an offset cancels in the scores' gradient, but the roundings that it brings do not. Any
// vector may be subtracted, so the mean of the first 128 keys that are seen will do. It is taken
// only where it clearly helps. Otherwise no token's rounding depends on the tokens after it.
#include "attention/mask.cuh"
#include "attention_fp8/source.cuh"

namespace te {

template <class Cfg>
struct Fp8CentresArgs {
  Source<Cfg> k;
  Heads<typename Cfg::Element> v;
  Centres k_centres, v_centres;
  Schedule schedule;
  Window window;
};

// A block takes k or v of one sequence and head. Its quads load the tokens, and then a thread takes
// each channel. In float64 no square overflows.
template <class Cfg>
__global__ void __launch_bounds__(kCastThreads, 1)
    attention_fp8_centres(const __grid_constant__ Fp8CentresArgs<Cfg> args) {
  struct Shared {
    float tokens[kSide][kSide + 1];
    double gain_of_all[kSide], gain_of_first[kSide];
  };
  static_assert(sizeof(Shared) <= Cfg::kSharedBytes);
  auto& shared = *static_cast<Shared*>(ptx::shared_memory());
  ptx::grid_dependency_wait();
  ptx::launch_dependents();
  const bool of_values = blockIdx.x % 2;
  const int index = blockIdx.x / 2 / args.schedule.heads,
            head = blockIdx.x / 2 % args.schedule.heads;
  const Sequence sequence = Scheduler<Cfg, true>(args.schedule).sequence(index);
  const Tiles seen = Mask(args.window, sequence).keys_seen<1>(0, sequence.queries.length);
  const Span span{sequence.keys.start + seen.first, lesser(seen.count, kSide), 0};

  Token x{};
  if (span.length) {
    x = of_values
            ? load_token<Cfg::kValueDim, Cfg::kValuesAligned>(args.v.rows(index, span, head, 0))
            : args.k.load(index, span, head, 0);
  }
  TE_UNROLL
  for (int i = 0; i < kSide / 4; ++i) {
    // An infinity or a NaN counts as zero, so that it spoils only its own tile.
    shared.tokens[own_token()][own_channel(i)] = fabsf(x[i]) < kInfinity ? x[i] : 0;
  }
  ptx::sync_block();

  const int channel = threadIdx.x;
  double mean = 0;
  if (channel < kSide) {
    double square = 0;
    for (int token = 0; token < kSide; ++token) {
      const double value = shared.tokens[token][channel];
      mean += value;
      square += value * value;
    }
    mean /= greater(span.length, 1);
    square /= greater(span.length, 1);
    // A channel's mean must exceed its spread, which a few large tokens cannot bring about.
    if (2 * mean * mean <= square) mean = 0;
    // The centre must remove half of the tokens' squares. It must also shrink the first token,
    // which often takes most of the weight and lacks what the others share.
    shared.gain_of_all[channel] = 2 * mean * mean - square;
    shared.gain_of_first[channel] = mean * (2.0 * shared.tokens[0][channel] - mean);
  }
  ptx::sync_block();
  if (channel >= kSide) return;
  double of_all = 0, of_first = 0;
  for (int i = 0; i < kSide; ++i) {
    of_all += shared.gain_of_all[i];
    of_first += shared.gain_of_first[i];
  }
  Centre& centre = (of_values ? args.v_centres : args.k_centres).of(index, head);
  centre.channel[channel] = of_all > 0 && of_first > 0 ? float(mean) : 0;
}

}  // namespace te
