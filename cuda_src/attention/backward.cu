// Attention's gradients on any GPU. A block takes a tile of keys past the queries that see it. Each
// warp keeps dk and dv of its own 16 keys in registers; ds goes through shared memory, for a share
// of dq over all the block's keys.
//
// Where dk and dv of a wide head would not fit in registers, kSlices blocks each take some columns.
#include "attention/warp_gradient.cuh"

namespace te {

template <class Cfg>
struct BackwardArgs {
  BackwardInputs<typename Cfg::Element> in;
  BackwardResults<Cfg> results;
  Schedule schedule;
  ScoreArgs scores;
};

template <class Cfg>
TE_DEVICE void add_share(const QuerySums<Cfg>& sums, i64 piece, const Fragment<kPieceCols>& dq,
                         int rank) {
  if constexpr (Cfg::kDeterministic) {
    if (lane_index() == 0) await_rank(sums.shares + piece, rank);
    ptx::sync_warp();
  }
  TE_UNROLL
  for (int v = 0; v < kPieceCols / 2; ++v) {
    ptx::reduce_add(sums.pieces[piece].run[v][lane_index()], dq[v]);
  }
  if constexpr (Cfg::kDeterministic) {
    ptx::sync_warp();
    if (lane_index() == 0) ptx::store_release(sums.shares + piece, rank + 1);
  }
}

template <class Cfg, class T = typename Cfg::Element>
__global__ void __launch_bounds__(Cfg::kThreads, Cfg::kMinBlocks)
    attention_backward(const __grid_constant__ BackwardArgs<Cfg> args) {
  using Sums = QuerySums<Cfg>;
  constexpr int kQueries = Cfg::kQueryTile, kKeys = Cfg::kKeyTile, kStages = Cfg::kStages;
  constexpr int kCols = Cfg::kWidth / Cfg::kSlices, kValueCols = Cfg::kValueWidth / Cfg::kSlices;
  static_assert(kStages <= 2 && Cfg::kRun == 1);
  struct Shared {
    KeyTiles<Cfg> keys;
    QueryTiles<Cfg> queries[kStages];
    SharedTile<T, kKeys, kQueries> ds;
    Statistics<kQueries> statistics[kStages];
    Work work;  // read at each use: the sums leave no registers for it
    int slice;
  };
  static_assert(sizeof(Statistics<kQueries>) <= Cfg::kThreads * kVectorBytes);
  static_assert(sizeof(Shared) <= Cfg::kSharedBytes);
  auto& shared = *static_cast<Shared*>(ptx::shared_memory());
  ptx::grid_dependency_wait();
  ptx::launch_dependents();

  if (threadIdx.x == 0) {
    const Scheduler<Cfg, true> scheduler(args.schedule);
    const u32 id = Cfg::kDeterministic ? scheduler.draw(gridDim.x) : blockIdx.x;
    shared.work = scheduler.work(id / Cfg::kSlices);
    shared.slice = id % Cfg::kSlices;
  }
  ptx::sync_block();
  const Work& work = shared.work;
  if (work.tile < 0) return;
  const int slice = Cfg::kSlices > 1 ? shared.slice : 0, warp = threadIdx.x / kWarpSize;
  const Sums& sums = args.results.queries;
  const auto mask = [&] { return Mask(args.scores.window, work); };
  const Tiles tiles = Visit<Cfg>::tiles(mask(), work);
  const auto request = [&](Visit<Cfg> visit, int stage) {
    shared.queries[stage].request(args.in, work.sequence, work.queries, visit.head,
                                  visit.tile * kQueries);
    if (threadIdx.x >= sizeof(Statistics<kQueries>) / kVectorBytes) return;
    const void* const from = sums.statistics + sums.index(work, visit.head, visit.tile);
    ptx::copy_async(reinterpret_cast<Vector*>(shared.statistics + stage) + threadIdx.x,
                    static_cast<const Vector*>(from) + threadIdx.x);
  };

  Visit<Cfg> visit{work.head * args.scores.group, tiles.last()};
  const int visits = tiles.count * args.scores.group;
  if (visits) {
    shared.keys.request(args.in, work.sequence, work.keys, work.head, work.tile * kKeys);
    request(visit, 0);
  }
  Fragment<kCols> dk[1]{};
  Fragment<kValueCols> dv[1]{};
  Bank<Cfg, kCols> dk_bank;
  Bank<Cfg, kValueCols> dv_bank;
  for (int left = visits, stage = 0; left > 0; --left) {
    const Visit<Cfg> next = visit.next(work, args.scores.group);
    await_tiles();
    if (kStages == 2 && left > 1) request(next, 1 - stage);
    const auto& queries = shared.queries[stage];
    const WarpGradient<Cfg> gradient(shared.keys, queries, shared.statistics[stage],
                                     {args.scores, mask(), work.sequence, visit.head},
                                     visit.tile * kQueries, work.tile * kKeys);
    const auto p = to_operand<T>(gradient.p[0]), ds = to_operand<T>(gradient.ds[0]);
    shared.ds.store(warp * kFragmentRows, ds);
    warp_matmul<kQueries, false>(dv, registers_of(&p), queries.d_o, slice * kValueCols);
    warp_matmul<kQueries, false>(dk, registers_of(&ds), queries.q, slice * kCols);

    ptx::sync_block();
    if (kStages == 1 && left > 1) request(next, 0);
    constexpr int kAcross = kCols / kPieceCols;
    for (int own = warp; own < Sums::kPieces / Cfg::kSlices; own += Cfg::kThreads / kWarpSize) {
      const int down = own / kAcross, across = slice * kAcross + own % kAcross;
      Fragment<kPieceCols> dq[1]{};
      warp_matmul<kKeys, false>(dq, columns_of(shared.ds, down * kFragmentRows), shared.keys.k,
                                across * kPieceCols);
      const i64 first = sums.index(work, visit.head, visit.tile) * Sums::kPieces;
      add_share(sums, first + down * Sums::kAcross + across, dq[0], visit.rank(mask(), work));
    }
    if (time_to_bank<Cfg, kQueries>(left - 1)) dk_bank.deposit(dk[0]), dv_bank.deposit(dv[0]);
    visit = next;
    stage = kStages - 1 - stage;
  }
  const int key = work.tile * kKeys + warp * kFragmentRows;
  dk_bank.withdraw(dk[0]);
  dv_bank.withdraw(dv[0]);
  store_key_gradients(args.results, args.scores, work, key, slice, dk[0], dv[0]);
}

}  // namespace te
