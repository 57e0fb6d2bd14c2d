// After the 16-bit forward kernel of a GPU without wgmma: makes NaN of the rows past kLseLimit.
#include "attention_fp8/tokens.cuh"

namespace te {

template <class Cfg>
struct Fp8LargeRowsArgs {
  Heads<typename Cfg::Element> o;
  Heads<float> lse;
  Schedule schedule;
};

// A block takes a tile of queries, and a thread a row.
template <class Cfg>
__global__ void __launch_bounds__(kSide)
    attention_fp8_large_rows(const __grid_constant__ Fp8LargeRowsArgs<Cfg> args) {
  ptx::grid_dependency_wait();
  ptx::launch_dependents();
  const Work work = Scheduler<Cfg, false>(args.schedule).work(blockIdx.x);
  const int query = work.tile * kSide + threadIdx.x;
  if (work.tile < 0 || query >= work.queries.length) return;
  float& lse = *args.lse.rows(work.sequence, work.queries, work.head, query).first;
  if (lse == -kInfinity || fabsf(lse) < kLseLimit) return;
  lse = bit_cast<float>(kFloatNan);
  const auto nan = narrow<typename Cfg::Element>(Floats<2>{lse, lse})[0];
  auto* const o = args.o.rows(work.sequence, work.queries, work.head, query).first;
  for (int i = 0; i < Cfg::kValueDim; ++i) o[i] = nan;
}

}  // namespace te
