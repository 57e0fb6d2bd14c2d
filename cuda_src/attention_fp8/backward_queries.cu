// Before the backward pass, for each tile of queries: casts do, lays out the operands, gathers the
// statistics and clears the sums of dq.
#include "attention_fp8/operands.cuh"
#include "attention_fp8/tokens.cuh"

namespace te {

template <class Cfg>
struct Fp8QueriesArgs {
  Heads<e4m3> q;
  Heads<typename Cfg::Element> o, d_o;
  Heads<float> lse, d_lse;  // d_lse's data may be null
  PerTile<float> q_scales, v_scales;
  Centres v_centres;
  BackwardScratch scratch;
  Schedule schedule;
  int group;
  float scale;
};

template <class Cfg>
__global__ void __launch_bounds__(kCastThreads, 2)
    attention_fp8_backward_queries(const __grid_constant__ Fp8QueriesArgs<Cfg> args) {
  struct Shared {
    Tile q, d_o;
    BlockMax of_do, of_v, of_bound;
  };
  auto& shared = *static_cast<Shared*>(ptx::shared_memory());
  ptx::grid_dependency_wait();
  ptx::launch_dependents();
  const Work work = Scheduler<Cfg, false>(args.schedule).work(blockIdx.x);
  if (work.tile < 0) return;
  const auto rows_of = [&](const auto& heads) {
    return heads.rows(work.sequence, work.queries, work.head, work.tile * kSide);
  };
  const auto own = [&](const auto& all) -> auto& {
    return *all.of(work.queries, work.head, work.tile);
  };
  const int row = own_token();

  Token d_o = load_token<Cfg::kValueDim, Cfg::kAligned>(rows_of(args.d_o));
  place_rows(shared.q, rows_of(args.q));
  const auto lses = rows_of(args.lse), d_lses = rows_of(args.d_lse);
  const float lse = row < lses.count ? lses.first[row * lses.stride] : -kInfinity;
  // A merge of two empty parts sends NaN back to rows that see nothing, so theirs is not read.
  const float d_lse = args.d_lse.data && lse != -kInfinity ? d_lses.first[row * d_lses.stride] : 0;
  float v_scale = 0;  // the greatest of the sequence, which also bounds o less its centre
  for (int tile = threadIdx.x; tile * kSide < work.keys.length; tile += kCastThreads) {
    v_scale = fmaxf(v_scale, *args.v_scales.of(work.keys, work.head / args.group, tile));
  }
  QueryGradient& dq = own(args.scratch.dq);
  TE_UNROLL
  for (int i = 0; i < int{sizeof(dq.shares)} / kVectorBytes; i += kCastThreads) {
    reinterpret_cast<Vector*>(dq.shares)[i + threadIdx.x] = {};
  }
  if (threadIdx.x == 0) Vector{}.store(dq.added);

  // delta is of the do that the matmuls see, so that its rounding cancels in dp - delta. Until the
  // end, all is in units of do's scale.
  const float do_scale = tile_scale(d_o, shared.of_do);
  d_o = place_token(shared.d_o, d_o * (1 / do_scale));
  const Centre& centre = args.v_centres.of(work.sequence, work.head / args.group);
  const float of_centre = dot(load_centre(centre), d_o, 0);  // which dp lacks, as v is centred
  const float norm = sqrtf(across_quad(dot(d_o, d_o, 0), Sum()));
  const Token o = load_token<Cfg::kValueDim, Cfg::kAligned>(rows_of(args.o));
  const float delta = across_quad(dot(o, d_o, 0) - of_centre, Sum()) - d_lse / do_scale;

  // |dp| is at most m = |do| |v|, and delta is its mean under p. So |ds| <= 2 m p (1 - p) <= m / 2,
  // and with this bound its code is at most 1.5 * 2^15, of the 1.75 * 2^15 that E5M2 holds.
  const float v_norm = sqrtf(Cfg::kValueDim) * Format<e4m3>::kMax * shared.of_v(v_scale);
  const float bound =
      fmaxf(shared.of_bound(norm * v_norm * (1.0f / 3) + fabsf(d_lse / do_scale)), 0x1p-60f);

  QueryStatistics& statistics = own(args.scratch.statistics);
  if (threadIdx.x % 4 == 0) {
    statistics.lse[place_of_column(row)] =
        lse == -kInfinity ? kInfinity : lse * kLog2E - kGradientLift;
    statistics.delta[place_of_column(row)] = lse == -kInfinity ? 0 : delta / bound;
  }
  if (threadIdx.x == 0) {
    const float q_scale = own(args.q_scales), unit = do_scale * (1.0f / (1 << kGradientLift));
    const float of_ds = unit * bound * args.scale;
    statistics.of_scores = q_scale * (args.scale * kLog2E);
    statistics.of_dp = 1 / bound;
    statistics.of_dv = unit;
    statistics.of_dk = of_ds * q_scale;
    own(args.scratch.dq_scales) = of_ds;
  }

  QueryTiles& tiles = own(args.scratch.queries);
  copy_tile<kCastThreads>(tiles.q, shared.q);
  copy_tile<kCastThreads>(tiles.d_o, shared.d_o);
  const bool of_q = threadIdx.x < kTransposers;
  transpose_tile<Order::kPlain, Order::kColumns>(of_q ? tiles.q_transposed : tiles.do_transposed,
                                                 of_q ? shared.q : shared.d_o,
                                                 threadIdx.x % kTransposers);
}

}  // namespace te
