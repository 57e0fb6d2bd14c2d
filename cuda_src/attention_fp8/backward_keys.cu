// Before the backward pass, for each tile of keys: lays out the operands. The forward pass has
// saved k and the transpose of v, and this pass also needs the other form of each.
#include "attention_fp8/operands.cuh"
#include "attention_fp8/tokens.cuh"

namespace te {

struct Fp8KeysArgs {
  Heads<e4m3> k;
  PerTile<Tile> v;
  PerTile<KeyTiles> keys;
  Schedule schedule;
};

template <class Cfg>
__global__ void __launch_bounds__(kCastThreads, 3)
    attention_fp8_backward_keys(const __grid_constant__ Fp8KeysArgs args) {
  auto& [k, v_transposed] = *static_cast<Tile(*)[2]>(ptx::shared_memory());
  ptx::grid_dependency_wait();
  ptx::launch_dependents();
  const Work work = Scheduler<Cfg, true>(args.schedule).work(blockIdx.x);
  if (work.tile < 0) return;
  place_rows(k, args.k.rows(work.sequence, work.keys, work.head, work.tile * kSide));
  copy_tile<kCastThreads>(v_transposed, *args.v.of(work.keys, work.head, work.tile));
  ptx::sync_block();

  KeyTiles& tiles = *args.keys.of(work.keys, work.head, work.tile);
  copy_tile<kCastThreads>(tiles.k, k);
  const int thread = threadIdx.x % kTransposers;
  if (threadIdx.x < kTransposers) {
    transpose_tile<Order::kPlain, Order::kRows>(tiles.k_transposed, k, thread);
  } else {
    transpose_tile<Order::kColumns, Order::kPlain>(tiles.v, v_transposed, thread);
  }
}

}  // namespace te
