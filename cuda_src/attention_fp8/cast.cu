// Casts q, k or v for FP8 attention. q and k take their QK-norm, RoPE and rotation on the way,
// all in float32, and keep their layout. v becomes transposed tiles.
#include "attention_fp8/tokens.cuh"

namespace te {

// RoPE's cos or sin. Its rows are those of the flat tokens, which may be packed sequences.
template <class T>
struct Table {
  const T* data;
  i64 batch_stride, token_stride, element_stride;
  int tokens;
};

template <class Cfg>
struct Fp8CastArgs {
  Heads<typename Cfg::Element> source;
  Heads<e4m3> rows;     // of q or k
  PerTile<Tile> tiles;  // of v
  PerTile<float> scales;
  Schedule schedule;
  int tokens_of_sequence;  // 0 where sequences share one axis
  Table<typename Cfg::Angle> cos, sin;
  const typename Cfg::Weight* gamma;
  i64 gamma_stride;
  float eps;
};

template <class Cfg>
TE_DEVICE Token normalized(const Token& x, const Fp8CastArgs<Cfg>& args) {
  const Token gamma = load_token<Cfg::kDim, false>(args.gamma, args.gamma_stride);
  const float mean = across_quad(dot(x, x, 0), Sum()) * (1.0f / Cfg::kDim);
  return x * ptx::reciprocal(sqrtf(mean + args.eps)) * (Cfg::kZeroCentered ? gamma + 1.0f : gamma);
}

// A lane holds both channels of each of its pairs, as half of kRotary is a multiple of 32.
template <class Cfg>
TE_DEVICE Token with_rope(const Token& x, const Fp8CastArgs<Cfg>& args, i64 token) {
  const auto load = [&](const auto& table) {
    const i64 batch = token / table.tokens, row = token - batch * table.tokens;
    return load_token<Cfg::kRotary, Cfg::kTablesAligned>(
        table.data + batch * table.batch_stride + row * table.token_stride, table.element_stride);
  };
  const Token cos = load(args.cos), sin = load(args.sin);
  constexpr int kApart = Cfg::kRotary / 8;
  return x.of([&](int i) {
    if (i >= 2 * kApart) return x[i];
    return fmaf(x[i], cos[i], (i < kApart ? -x[i + kApart] : x[i - kApart]) * sin[i]);
  });
}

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

  Token x =
      load_token<Cfg::kDim, Cfg::kAligned>(args.source.rows(work.sequence, span, work.head, first));
  if constexpr (Cfg::kNormalizes) x = normalized(x, args);
  if constexpr (Cfg::kRotary > 0) {
    const int token = span.start + lesser(first + own_token(), span.length - 1);
    x = with_rope(x, args, i64{work.sequence} * args.tokens_of_sequence + token);
    if (first + own_token() >= span.length) x = {};  // a norm with no eps has made NaN of it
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
