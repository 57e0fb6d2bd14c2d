// After the backward pass: adds to dq the gradient of the term that lse.cu adds.
#include "attention_fp8/tokens.cuh"

namespace te {

template <class Cfg>
struct Fp8LseGradientArgs {
  Heads<typename Cfg::Element> dq;
  Heads<float> centred, d_lse;
  Centres k_centres;
  Schedule schedule;
  int group;
  float scale;
};

template <class Cfg>
__global__ void __launch_bounds__(kCastThreads, 2)
    attention_fp8_lse_gradient(const __grid_constant__ Fp8LseGradientArgs<Cfg> args) {
  ptx::grid_dependency_wait();
  ptx::launch_dependents();
  const Work work = Scheduler<Cfg, false>(args.schedule).work(blockIdx.x);
  if (work.tile < 0) return;
  const auto rows_of = [&](const auto& heads) {
    return heads.rows(work.sequence, work.queries, work.head, work.tile * kSide);
  };
  const auto centred = rows_of(args.centred), d_lse = rows_of(args.d_lse);
  const int row = own_token();
  if (row >= centred.count || centred.first[row * centred.stride] == -kInfinity) return;
  const Token centre = load_centre(args.k_centres.of(work.sequence, work.head / args.group));
  const Token dq = load_token<Cfg::kDim, Cfg::kAligned>(rows_of(args.dq));
  const float factor = args.scale * d_lse.first[row * d_lse.stride];
  store_token<Cfg::kDim>(rows_of(args.dq), multiply_add(centre, factor, dq));
}

}  // namespace te
