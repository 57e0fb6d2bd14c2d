// Both passes work with the log-sum-exp of centred keys. The caller's also has scale q . centre.
// This adds that term after the forward pass. With kGradient, it adds the term's gradient to dq
// after the backward pass.
#include "attention_fp8/tokens.cuh"

namespace te {

// With kGradient, q and lse stand for their gradients.
template <class Cfg>
struct Fp8LseArgs {
  Heads<typename Cfg::Element> q;  // from before the cast, whose rounding the centre would magnify
  Heads<float> centred, lse;
  Centres k_centres;
  Schedule schedule;
  int group;
  float scale;
};

template <class Cfg>
__global__ void __launch_bounds__(kCastThreads, 2)
    attention_fp8_lse(const __grid_constant__ Fp8LseArgs<Cfg> args) {
  ptx::grid_dependency_wait();
  ptx::launch_dependents();
  const Work work = Scheduler<Cfg, false>(args.schedule).work(blockIdx.x);
  if (work.tile < 0) return;
  const auto rows_of = [&](const auto& heads) {
    return heads.rows(work.sequence, work.queries, work.head, work.tile * kSide);
  };
  const Token q = load_token<Cfg::kDim, Cfg::kAligned>(rows_of(args.q));
  const Token centre = load_centre(args.k_centres.of(work.sequence, work.head / args.group));
  const float product = Cfg::kGradient ? 0 : across_quad(dot(q, centre, 0), Sum());
  const auto centred = rows_of(args.centred), lses = rows_of(args.lse);
  const int row = own_token();
  if (row >= lses.count) return;
  const float own = centred.first[row * centred.stride];
  float& lse = lses.first[row * lses.stride];
  if constexpr (Cfg::kGradient) {
    if (own == -kInfinity) return;
    store_token<Cfg::kDim>(rows_of(args.q), multiply_add(centre, args.scale * lse, q));
  } else if (threadIdx.x % 4 == 0) {
    lse = own == -kInfinity ? own : fmaf(product, args.scale, own);
  }
}

}  // namespace te
