// Attention on any GPU. A block takes a tile of queries past the keys that it sees, and each warp
// keeps the output of its own rows in registers. v arrives while q k^T is computed, and the next k
// while the weights are applied.
#include "attention/loads.cuh"
#include "attention/softmax.cuh"
#include "mma/warp_matmul.cuh"

namespace te {

template <class Cfg, class T = typename Cfg::Element>
struct ForwardArgs {
  Heads<T> q, k, v;
  ForwardResults<T> results;
  Schedule schedule;
  ScoreArgs scores;
  KeySplit<Cfg> split;
};

template <class Cfg, class T = typename Cfg::Element>
__global__ void __launch_bounds__(Cfg::kThreads, Cfg::kMinBlocks)
    attention_forward(const __grid_constant__ ForwardArgs<Cfg> args) {
  constexpr int kKeys = Cfg::kKeyTile, kWarpRows = Cfg::kQueryTile / (Cfg::kThreads / kWarpSize);
  constexpr int kFragments = kWarpRows / kFragmentRows;
  struct Shared {
    SharedTile<T, Cfg::kQueryTile, Cfg::kWidth> q;
    SharedTile<T, kKeys, Cfg::kWidth> k;
    SharedTile<T, kKeys, Cfg::kValueWidth> v;
    Work work;  // read at each use: the sums leave no registers for it
    int key_head;
  };
  static_assert(sizeof(Shared) <= Cfg::kSharedBytes);
  auto& shared = *static_cast<Shared*>(ptx::shared_memory());
  ptx::grid_dependency_wait();
  ptx::launch_dependents();

  if (threadIdx.x == 0) {
    if constexpr (Cfg::kSaves && Cfg::kDrops) save_state(args.scores.dropout);
    shared.work = Scheduler<Cfg, false>(args.schedule).work(blockIdx.x);
    if (shared.work.tile >= 0) shared.key_head = args.split.head(shared.work) / args.scores.group;
  }
  ptx::sync_block();
  const Work& work = shared.work;
  if (work.tile < 0) return;
  const int query = work.tile * Cfg::kQueryTile, row = threadIdx.x / kWarpSize * kWarpRows;
  const Tiles tiles = args.split.share(
      Mask(args.scores.window, work).keys_seen<kKeys>(query, Cfg::kQueryTile), work);
  const auto keys_of = [&](const Heads<T>& heads, int tile) {
    return heads.rows(work.sequence, work.keys, shared.key_head, tile * kKeys);
  };

  if (tiles.count) {
    request_tile<Cfg::kDim, Cfg>(
        shared.q, args.q.rows(work.sequence, work.queries, args.split.head(work), query));
    request_tile<Cfg::kDim, Cfg>(shared.k, keys_of(args.k, tiles.last()));
  }
  Fragment<Cfg::kValueWidth> o[kFragments]{};
  Bank<Cfg, Cfg::kValueWidth> banks[kFragments];
  OnlineSoftmax<Cfg> softmax[kFragments];
  for (int tile = tiles.last(); tile >= tiles.first; --tile) {
    await_tiles();
    request_tile<Cfg::kValueDim, Cfg>(shared.v, keys_of(args.v, tile));
    Fragment<kKeys> s[kFragments]{};
    warp_matmul<Cfg::kDim, true>(s, rows_of(shared.q, row), shared.k);

    await_tiles();
    if (tile > tiles.first) request_tile<Cfg::kDim, Cfg>(shared.k, keys_of(args.k, tile - 1));
    const Mask mask(args.scores.window, work);
    const Scores<Cfg> scores(args.scores, mask, work.sequence, args.split.head(work));
    RegisterTile<T, kKeys> p[kFragments];
    TE_UNROLL
    for (int m = 0; m < kFragments; ++m) {
      softmax[m].weigh(s[m], scores, {query + row + m * kFragmentRows, tile * kKeys});
      softmax[m].rescale(o[m]);
      p[m] = to_operand<T>(s[m]);
    }
    warp_matmul<kKeys, false>(o, registers_of(p), shared.v);
    if (time_to_bank<Cfg, kKeys>(tile - tiles.first)) {
      TE_UNROLL
      for (int m = 0; m < kFragments; ++m) softmax[m].deposit(o[m], banks[m]);
    }
  }
  TE_UNROLL
  for (int m = 0; m < kFragments; ++m) {
    softmax[m].add_sink(o[m], args.scores, args.split, work);
    softmax[m].finish(o[m], banks[m], Scores<Cfg>::gain(args.scores), args.results, args.split,
                      work, query + row + m * kFragmentRows);
  }
}

}  // namespace te
