// Before the backward pass: gathers each query's statistics, and clears the sums of dq.
#include "attention/heads.cuh"
#include "attention/query_sums.cuh"

namespace te {

template <class Cfg, class T = typename Cfg::Element>
struct BackwardStartArgs {
  Heads<T> o, d_o;
  Heads<float> lse;
  QuerySums<Cfg> sums;
  Schedule schedule;
};

// A block takes a tile of queries, and a quad a row.
template <class Cfg>
__global__ void __launch_bounds__(4 * Cfg::kQueryTile)
    attention_backward_start(const __grid_constant__ BackwardStartArgs<Cfg> args) {
  using Sums = QuerySums<Cfg>;
  ptx::await_prior_grid();
  ptx::admit_next_grid();
  const Work work = Scheduler<Cfg, false>(args.schedule).work(blockIdx.x);
  if (work.tile < 0) return;
  const auto rows_of = [&](const auto& heads) {
    return heads.rows(work.sequence, work.queries, work.head, work.tile * Cfg::kQueryTile);
  };
  const auto o = rows_of(args.o), d_o = rows_of(args.d_o);
  const auto lse = rows_of(args.lse);
  const int row = threadIdx.x / 4, own = threadIdx.x % 4 * kChunk;

  const float saved = row < lse.count ? lse.first[row * lse.stride] : -kInfinity;
  float delta = 0;
  TE_UNROLL
  for (int col = 0; col < Cfg::kValueDim; col += 4 * kChunk) {
    delta = dot(widen(o.template chunk<Cfg::kValueDim, Cfg::kAligned>(row, col + own)),
                widen(d_o.template chunk<Cfg::kValueDim, Cfg::kAligned>(row, col + own)), delta);
  }
  delta = across_quad(delta, Sum());

  const i64 index = args.sums.index(work, work.head, work.tile);
  if (own == 0) {
    args.sums.statistics[index].lse[row] = saved == -kInfinity ? kInfinity : saved * kLog2E;
    args.sums.statistics[index].delta[row] = delta;
  }
  auto* const vectors = reinterpret_cast<Vector*>(args.sums.pieces + index * Sums::kPieces);
  TE_UNROLL
  for (int i = 0; i < Cfg::kWidth / 16; ++i) vectors[i * 4 * Cfg::kQueryTile + threadIdx.x] = {};
  if (args.sums.shares && threadIdx.x < Sums::kPieces) {
    args.sums.shares[index * Sums::kPieces + threadIdx.x] = 0;
  }
}

}  // namespace te
