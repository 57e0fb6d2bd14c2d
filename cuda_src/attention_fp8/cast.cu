// Casts q, k or v for FP8 attention. q and k take their QK-norm, RoPE and rotation on the way,
// all in float32, and keep their layout. v becomes transposed tiles. k and v lose their centres.
#include "attention_fp8/source.cuh"

namespace te {

template <class Cfg>
struct Fp8CastArgs {
  Source<Cfg> source;
  Heads<e4m3> rows;     // of q or k
  PerTile<Tile> tiles;  // of v
  PerTile<float> scales;
  Centres centres;  // of k or v
  Schedule schedule;
};

template <class Cfg>
__global__ void __launch_bounds__(kCastThreads, Cfg::kRotary > 0 ? 1 : 2)
    attention_fp8_cast(const __grid_constant__ Fp8CastArgs<Cfg> args) {
  struct Shared {
    Tile tile;
    BlockMax block_max;
  };
  auto& shared = *static_cast<Shared*>(ptx::shared_memory());
  ptx::grid_dependency_wait();
  ptx::launch_dependents();
  const Work work = Scheduler<Cfg, Cfg::kOfKeys>(args.schedule).work(blockIdx.x);
  if (work.tile < 0) return;
  const Span span = Cfg::kOfKeys ? work.keys : work.queries;
  const int first = work.tile * kSide;

  Token x = args.source.load(work.sequence, span, work.head, first);
  if constexpr (Cfg::kOfKeys) {
    const float sign = first + own_token() < span.length ? -1 : 0;  // padding stays zero
    x = multiply_add(load_centre(args.centres.of(work.sequence, work.head)), sign, x);
  }
  if constexpr (!Cfg::kValues) x = hadamard(with_signs(x, own_channel));

  const float scale = tile_scale(x, shared.block_max);
  if (threadIdx.x == 0) *args.scales.of(span, work.head, work.tile) = scale;
  x = x * (1 / scale);
  if constexpr (Cfg::kValues) {
    place_token(shared.tile, x);
    ptx::sync_block();
    if (threadIdx.x >= kTransposers) return;
    Tile& target = *args.tiles.of(span, work.head, work.tile);
    transpose_tile<Order::kPlain, Order::kColumns>(target, shared.tile, threadIdx.x);
  } else {
    store_token<kSide>(args.rows.rows(work.sequence, span, work.head, first), x);
  }
}

}  // namespace te
