// After the backward pass: scales the sums of dq, rounds them and puts them in their layout. Where
// groups of heads were split, further blocks add up dk and dv.
#include "attention/epilogue.cuh"
#include "attention/group_split.cuh"
#include "attention/long_sums.cuh"

namespace te {

template <class Cfg>
struct BackwardFinishArgs {
  Heads<typename Cfg::Element> dq, dk, dv;
  QuerySums<Cfg> sums;
  GroupSplit<Cfg> split;
  Schedule by_queries, by_keys;
  int query_blocks;
  float scale;
};

// A block takes a tile of queries, and a warp a piece.
template <class Cfg>
TE_DEVICE void finish_queries(const BackwardFinishArgs<Cfg>& args, int block, int warp) {
  using Sums = QuerySums<Cfg>;
  const Work work = Scheduler<Cfg, false>(args.by_queries).work(block);
  if (work.tile < 0) return;
  const int query = work.tile * Cfg::kQueryTile + warp / Sums::kAcross * kFragmentRows;
  const i64 index = args.sums.index(work, work.head, work.tile) * Sums::kPieces + warp;
  const float scale = args.scale * unlift<Cfg>(work);
  store_rows<Cfg::kDim>(args.dq.rows(work.sequence, work.queries, work.head, query),
                        warp % Sums::kAcross * kPieceCols, args.sums.pieces[index].load(),
                        {scale, scale});
}

// A block takes 64 columns of a tile of dk or of dv, and a warp a piece.
template <class Cfg>
TE_DEVICE void finish_keys(const BackwardFinishArgs<Cfg>& args, int block, int warp) {
  constexpr int kAcross = QuerySums<Cfg>::kAcross;
  static_assert(Cfg::kKeyTile == QuerySums<Cfg>::kPieces * kFragmentRows);
  const Work work = Scheduler<Cfg, true>(args.by_keys).work(block / (2 * kAcross));
  if (work.tile < 0) return;
  const int across = block % (2 * kAcross), col = across % kAcross * kPieceCols;
  const int key = work.tile * Cfg::kKeyTile + warp * kFragmentRows;
  const auto total = args.split.total(work, key, across * kPieceCols);
  const auto rows = [&](auto& of) { return of.rows(work.sequence, work.keys, work.head, key); };
  if (across < kAcross) {
    store_rows<Cfg::kDim>(rows(args.dk), col, total, {1, 1});
  } else {
    store_rows<Cfg::kValueDim>(rows(args.dv), col, total, {1, 1});
  }
}

template <class Cfg>
__global__ void __launch_bounds__(QuerySums<Cfg>::kPieces* kWarpSize)
    attention_backward_finish(const __grid_constant__ BackwardFinishArgs<Cfg> args) {
  ptx::grid_dependency_wait();
  ptx::launch_dependents();
  const int block = blockIdx.x, warp = threadIdx.x / kWarpSize;
  if (block < args.query_blocks) {
    finish_queries(args, block, warp);
  } else if constexpr (Cfg::kSplitsGroups) {
    finish_keys(args, block - args.query_blocks, warp);
  }
}

}  // namespace te
