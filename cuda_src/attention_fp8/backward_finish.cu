// After the backward pass: rotates the sums of dq back, scales them and puts them in their layout.
#include "attention/epilogue.cuh"
#include "attention_fp8/operands.cuh"
#include "attention_fp8/rotation.cuh"

namespace te {

template <class Cfg>
struct Fp8FinishArgs {
  Heads<typename Cfg::Element> dq;
  BackwardScratch scratch;
  Schedule schedule;
};

// A block takes a tile of queries, and a warp 16 of them.
template <class Cfg>
__global__ void __launch_bounds__(2 * kSide, 2)
    attention_fp8_backward_finish(const __grid_constant__ Fp8FinishArgs<Cfg> args) {
  ptx::grid_dependency_wait();
  ptx::launch_dependents();
  const Work work = Scheduler<Cfg, false>(args.schedule).work(blockIdx.x);
  if (work.tile < 0) return;
  const int warp = threadIdx.x / kWarpSize, query = work.tile * kSide + warp * kFragmentRows;
  const auto& shares = args.scratch.dq.of(work.queries, work.head, work.tile)->shares[warp / 4];
  const float scale = *args.scratch.dq_scales.of(work.queries, work.head, work.tile);
  Fragment<kSide> dq = joined(shares[0][warp % 4].load(), shares[1][warp % 4].load());
  rotate_back(dq);
  store_rows<Cfg::kDim>(args.dq.rows(work.sequence, work.queries, work.head, query), 0, dq,
                        {scale, scale});
}

}  // namespace te
