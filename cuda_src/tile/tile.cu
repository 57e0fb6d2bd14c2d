// The tile kernel: every cast, transpose and activation is one instance of it.
//
//   source -> transform -+-> scaling -+-> rowwise sink
//                        |            +-> colwise sink
//                        +-> amax, column sums
//
// Cfg picks each stage, and a stage that is not asked for compiles to nothing. Each input is read
// once. te_rtc/ops/tile builds the configuration and the arguments.
#include "activation/transforms.cuh"
#include "gemm/row_scales.cuh"
#include "norm/transform.cuh"
#include "routing/weigh_rows.cuh"
#include "tile/column_sums.cuh"
#include "tile/dropout.cuh"
#include "tile/scaling.cuh"
#include "tile/sinks.cuh"
#include "tile/sources.cuh"
#include "tile/transforms.cuh"

namespace te {

template <class Cfg>
struct Tile {
  using G = Geometry<Cfg>;
  using Transform = typename Cfg::Transform;
  static constexpr int kInputs = Transform::kInputs, kParts = Transform::kParts;
  static constexpr bool kRowwise = Cfg::kRowwise != Store::kNone;
  static constexpr bool kColwise = Cfg::kColwise != Store::kNone;

  using Source = SourceFor<Cfg, kInputs>;
  using Scaler = ScalingFor<Cfg, kParts, kRowwise, kColwise>;
  using RowSink = Sink<Cfg, Cfg::kRowwise>;
  using ColSink = Sink<Cfg, Cfg::kColwise>;
  using Sums = ColumnSums<Cfg, kParts>;

  // Whether rows are held just as they came; then they may be of any type, and keep their NaN bits.
  static constexpr bool kHoldsInput = kSame<Transform, Identity> && !Scaler::kHoldsScaled &&
                                      kSame<typename Scaler::Element, typename Cfg::Input>;
  // Whether the only result is an amax that a patch's largest input can stand for.
  static constexpr bool kSkims = kRises<Transform> && sizeof(typename Cfg::Input) == 2 &&
                                 Cfg::kLoad == Load::kTma && Cfg::kScaling == Scaling::kNone &&
                                 !kRowwise && !kColwise && !Cfg::kDbias;
  // Whether amax is taken of pairs of the input, which then need not be widened.
  static constexpr bool kInPairs =
      Cfg::kAmax && kHoldsInput && kSame<typename Cfg::Input, bf16> && !Cfg::kDbias;
  static constexpr bool kNeedsValues =
      !kSkims && !kInPairs && (!kHoldsInput || Cfg::kAmax || Cfg::kDbias);
  static constexpr bool kStages = Cfg::kRowwise > Store::kDirect || Cfg::kColwise > Store::kDirect;

  struct Args {
    typename Source::Input inputs[kInputs];
    typename RowSink::Output rowwise[kParts];
    typename ColSink::Output colwise[kParts];
    i64 rows, cols;  // of each input
    Schedule schedule;
    const float* noop;
    typename Scaler::Tensor tensor_scale;
    ScaleGrid rowwise_scales, colwise_scales;
    ScaleOptions scale_options;
    AmaxArgs amax;
    float* column_sums;
    typename Transform::Options transform;
  };

  struct Shared {
    union {
      typename Source::Shared source;
      Select<Cfg::kDbias, typename Sums::Shared, char> sums;  // once the strip has been read
    };
    RowSink rowwise[kParts];
    ColSink colwise[kParts];
    typename Scaler::Shared scaler;
    typename Amax<G::kThreads>::Shared amax;
  };
  static_assert(sizeof(Shared) <= Cfg::kSharedBytes);
  static_assert(Cfg::kBatchRows == Cfg::kPatchRows || Cfg::kLoad == Load::kShifted);

  // Row r of this thread's patch, whose first element is at (row, col), through the transform.
  static TE_DEVICE void evaluate(const Args& args, const Source& source, const Transform& transform,
                                 i64 row, i64 col, int r, Floats<kPatchCols> (&v)[kParts]) {
    Floats<kPatchCols> x[kInputs];
    TE_UNROLL
    for (int i = 0; i < kInputs; ++i) x[i] = widen(source.row(i, r));
    TE_UNROLL
    for (int c = 0; c < kPatchCols; ++c) {
      float in[kInputs], out[kParts];
      TE_UNROLL
      for (int i = 0; i < kInputs; ++i) in[i] = x[i][c];
      transform.apply(in, out, r, c);
      // Past the edges the inputs are zero, which is enough if the transform keeps them so.
      const bool outside = Cfg::kMaskEdges && (row + r >= args.rows || col + c >= args.cols);
      TE_UNROLL
      for (int part = 0; part < kParts; ++part) v[part][c] = outside ? 0 : out[part];
    }
  }

  // Takes the patch's amax from its largest input. The others are evaluated only if the warp has no
  // value that is beyond the reach of negative inputs. They are then read from the ring again.
  static TE_DEVICE void skim(const Args& args, const Source& source, const Transform& transform,
                             i64 row, i64 col, Amax<G::kThreads>& amax) {
    float largest = 0;
    TE_UNROLL
    for (int r = 0; r < Cfg::kPatchRows; ++r) {
      largest = fmaxf(largest, widen(source.row(0, r)).fold(Max()));
    }
    Floats<1> value;
    transform.apply(&largest, &value[0], 0, 0);
    amax.add(value);
    if (ptx::warp_any(value[0] >= kDip)) return;
    TE_ROLLED
    for (int r = 0; r < Cfg::kPatchRows; ++r) {
      Floats<kPatchCols> v[kParts];
      evaluate(args, source, transform, row, col, r, v);
      amax.add(v[0]);
    }
  }
};

template <class Cfg>
__global__ void __launch_bounds__(Geometry<Cfg>::kThreads, Cfg::kMinBlocks)
    tile(const __grid_constant__ typename Tile<Cfg>::Args args) {
  using K = Tile<Cfg>;
  using G = Geometry<Cfg>;
  auto& shared = *static_cast<typename K::Shared*>(ptx::shared_memory());
  const Strip<Cfg> strip(args.schedule);
  typename K::Source source(args, shared.source, strip);

  ptx::grid_dependency_wait();
  ptx::launch_dependents();
  if (args.noop != nullptr && *args.noop == 1) return;
  if constexpr (Cfg::kScaling == Scaling::kRecast) {
    if (!begin_recast(args.tensor_scale, args.scale_options)) return;
  } else if constexpr (Cfg::kScaling == Scaling::kCorrection) {
    if (*args.tensor_scale.scale == *args.tensor_scale.amax) return;
  }

  for (int t = 0; t < Cfg::kStages; ++t) source.request(args, t);
  typename K::Scaler scaler(args, shared.scaler);
  typename K::Transform transform;
  typename K::Sums sums;
  Amax<G::kThreads> amax;

#pragma unroll 1
  for (int t = 0; t < strip.tiles; ++t) {
    const Corner corner = strip.corner(t);
    typename K::Scaler::Held held[K::kParts] = {};
    TE_ROLLED
    for (int top = 0; top < Cfg::kPatchRows; top += Cfg::kBatchRows) {
      const i64 row = corner.row + G::row() + top, col = corner.col + G::col();
      transform.begin(args, row, col);
      if (top == 0) scaler.begin(args, corner);
      source.await(args, t, top);

      if constexpr (K::kSkims) K::skim(args, source, transform, row, col, amax);
      // Registers cannot be indexed at run time, so a batch enters at the end and the rest move up.
      constexpr int kEarlier = Cfg::kPatchRows - Cfg::kBatchRows;
      TE_UNROLL
      for (int r = 0; r < kEarlier; ++r) {
        TE_UNROLL
        for (auto& patch : held) patch.row[r] = patch.row[r + Cfg::kBatchRows];
      }
      TE_UNROLL
      for (int r = 0; r < Cfg::kBatchRows; ++r) {
        if constexpr (K::kHoldsInput) held[0].row[kEarlier + r] = source.row(0, r);
        if constexpr (K::kNeedsValues) {
          Floats<kPatchCols> v[K::kParts];
          K::evaluate(args, source, transform, row, col, r, v);
          TE_UNROLL
          for (int part = 0; part < K::kParts; ++part) {
            if constexpr (Cfg::kAmax) amax.add(v[part]);
            if constexpr (Cfg::kDbias) sums.add(part, v[part]);
            if constexpr (!K::kHoldsInput) held[part].row[kEarlier + r] = scaler.hold(v[part]);
          }
        }
      }
    }
    if constexpr (K::kInPairs)
      amax.add(bit_cast<Pack<bf16, Cfg::kPatchRows * kPatchCols>>(held[0]));
    TE_UNROLL
    for (int part = 0; part < K::kParts; ++part) scaler.offer(part, held[part]);
    source.release(t);
    K::RowSink::reclaim();
    K::ColSink::reclaim();
    ptx::sync_block();  // this tile's inputs and the last one's results have left shared memory

    source.request(args, t + Cfg::kStages);
    scaler.settle(args, corner);
    TE_UNROLL
    for (int part = 0; part < K::kParts; ++part) {
      if constexpr (K::kRowwise) {
        shared.rowwise[part].stage(args.rowwise[part], corner, scaler.rowwise(part, held[part]));
      }
      if constexpr (K::kColwise) {
        shared.colwise[part].stage(args.colwise[part], corner, scaler.colwise(part, held[part]));
      }
    }
    if constexpr (K::kStages || Cfg::kBlockCols > 1) ptx::sync_block();
#pragma unroll 1
    for (int part = 0; part < K::kParts; ++part) {
      shared.rowwise[part].flush(args.rowwise[part], corner);
      shared.colwise[part].flush(args.colwise[part], corner);
    }
  }

  if constexpr (Cfg::kDbias) sums.offer(shared.sums);
  if constexpr (Cfg::kAmax) {
    amax.template round_to<typename K::Scaler::Measured>();
    amax.offer(shared.amax);
  }
  if constexpr (Cfg::kDbias || Cfg::kAmax) ptx::sync_block();
  if constexpr (Cfg::kDbias) sums.publish(shared.sums, args.column_sums, args.cols, strip);
  if constexpr (Cfg::kAmax) amax.publish(shared.amax, args.amax);
  K::RowSink::reclaim();  // shared memory must outlive the stores that read it
  K::ColSink::reclaim();
}

}  // namespace te
