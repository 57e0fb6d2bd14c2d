// Adds the rows of a small float32 matrix in a fixed order, and rounds each total once.
#include "common/convert.cuh"

namespace te {

template <class Cfg>
struct SumStripsArgs {
  const float* sums;
  typename Cfg::Output* total;
  i64 strips, cols;
};

// A block owns kCols columns, and kLanes threads share each.
template <class Cfg>
__global__ void __launch_bounds__(Cfg::kCols* Cfg::kLanes)
    sum_strips(const __grid_constant__ SumStripsArgs<Cfg> args) {
  constexpr int kBatch = 8;  // loads in flight
  auto& partial = *static_cast<float (*)[Cfg::kLanes][Cfg::kCols]>(ptx::shared_memory());
  const int c = threadIdx.x % Cfg::kCols, lane = threadIdx.x / Cfg::kCols;
  const i64 col = i64{blockIdx.x} * Cfg::kCols + c;
  const i64 strips = col < args.cols ? args.strips : 0;
  ptx::await_prior_grid();
  ptx::admit_next_grid();

  float total = 0;
  for (i64 first = lane; first < strips; first += kBatch * Cfg::kLanes) {
    float batch[kBatch];
    TE_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      const i64 strip = first + i * Cfg::kLanes;
      batch[i] = strip < strips ? args.sums[strip * args.cols + col] : 0;
    }
    TE_UNROLL
    for (const float sum : batch) total += sum;
  }
  partial[lane][c] = total;
  ptx::sync_block();
  if (lane > 0 || col >= args.cols) return;
  TE_UNROLL
  for (int other = 1; other < Cfg::kLanes; ++other) total += partial[other][c];
  args.total[col] = from_float<typename Cfg::Output>(total);
}

}  // namespace te
