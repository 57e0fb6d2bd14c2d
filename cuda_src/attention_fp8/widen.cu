// Undoes cast.cu's scales, rotation and layout, for the 16-bit kernels of GPUs without wgmma.
// v gets its centre back, and k stays centred.
#include "attention_fp8/tokens.cuh"

namespace te {

template <class Cfg>
struct Fp8WidenArgs {
  Heads<typename Cfg::Element> target;
  Heads<e4m3> rows;     // of q or k
  PerTile<Tile> tiles;  // of v
  PerTile<float> scales;
  Centres centres;  // of v
  Schedule schedule;
};

template <class Cfg>
__global__ void __launch_bounds__(kCastThreads, 2)
    attention_fp8_widen(const __grid_constant__ Fp8WidenArgs<Cfg> args) {
  ptx::grid_dependency_wait();
  ptx::launch_dependents();
  const Work work = Scheduler<Cfg, Cfg::kOfKeys>(args.schedule).work(blockIdx.x);
  if (work.tile < 0) return;
  const Span span = Cfg::kOfKeys ? work.keys : work.queries;
  const int first = work.tile * kSide;
  Token x;
  if constexpr (Cfg::kValues) {
    Tile& tile = *static_cast<Tile*>(ptx::shared_memory());
    if (threadIdx.x < kTransposers) {
      const Tile& source = *args.tiles.of(span, work.head, work.tile);
      transpose_tile<Order::kColumns, Order::kPlain>(tile, source, threadIdx.x);
    }
    ptx::sync_block();
    x = x.of([&](int i) {
      return widen(Pack<e4m3, kChunk>::load(
          byte_at(tile, own_token(), own_channel(i - i % kChunk))))[i % kChunk];
    });
  } else {
    x = load_token<kSide, true>(args.rows.rows(work.sequence, span, work.head, first));
    x = with_signs(hadamard(x), own_channel);
  }
  x = x * *args.scales.of(span, work.head, work.tile);
  if constexpr (Cfg::kValues) x = x + load_centre(args.centres.of(work.sequence, work.head));
  store_token<Cfg::kDim>(args.target.rows(work.sequence, span, work.head, first), x);
}

}  // namespace te
