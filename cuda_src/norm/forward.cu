// LayerNorm (kCenters) and RMSNorm. The row is read once and stays in registers, packed.
#include "norm/formula.cuh"
#include "norm/moments.cuh"
#include "row/ring.cuh"
#include "row/sink.cuh"

namespace te {

template <class Cfg>
struct NormForwardArgs {
  Operand<typename Cfg::Input, Cfg::kRank> x, residual;
  Operand<typename Cfg::Weight, 1> gamma, beta;
  typename Cfg::Input* summed;  // x + residual
  float *mean, *rstd;
  i64 rows, cols;
  float eps;
  typename RowSink<Cfg>::Args y;
};

// The row that is normalized: x, or its sum with the residual, rounded as it is stored.
template <class Cfg>
TE_DEVICE auto load_summed(const NormForwardArgs<Cfg>& args, const Row<Cfg>& row) {
  if constexpr (Cfg::kResidual) {
    const auto summed =
        row.keep([x = row.load(args.x), residual = row.load(args.residual)](auto at) {
          return narrow<typename Cfg::Input>(widen(x(at)) + widen(residual(at)));
        });
    row.store(args.summed, summed);
    return summed;
  } else {
    return row.load(args.x);
  }
}

template <class Cfg>
__global__ void __launch_bounds__(Row<Cfg>::kThreads, Cfg::kMinBlocks)
    norm_forward(const __grid_constant__ NormForwardArgs<Cfg> args) {
  using R = Row<Cfg>;
  using XRing = RowRing<Cfg, typename Cfg::Input>;
  // A cluster's barrier empties L1, from which other blocks read their weights. These would then
  // come from L2 for every row, and only after its reduction. So they stay in a ring of one stage.
  using WeightRing = RowRing<Cfg, typename Cfg::Weight, Cfg::kKeepsWeights, 1>;
  static_assert(Cfg::kStages == 0 || !Cfg::kResidual);
  struct Shared {
    typename WeightRing::Shared weights[1 + Cfg::kCenters];
    typename XRing::Shared x;
    typename RowReduction<Cfg>::Shared reduction;
    typename RowSink<Cfg>::Shared sink;
  };
  static_assert(sizeof(Shared) <= Cfg::kSharedBytes);
  auto& shared = *static_cast<Shared*>(ptx::shared_memory());
  RowReduction<Cfg> reduce(shared.reduction);
  ptx::grid_dependency_wait();
  ptx::launch_dependents();
  RowSink<Cfg> sink(args.y);

  i64 group = R::first_group();
  const XRing x_ring(args.x, shared.x);
  const auto request = [&](int turns, int stage) {
    x_ring.request(R(R::index_in(group + turns * R::group_step()), args.rows, args.cols), stage);
    ptx::copy_async_commit();
  };
  // The weights' copies join the first row's.
  const auto weights = [](const auto& vector, typename WeightRing::Shared& slots) {
    if constexpr (Cfg::kKeepsWeights) {
      const WeightRing ring(vector, slots);
      const R columns(0, 1, 0);
      ring.request(columns, 0);
      return ring.read(columns, 0);
    } else {
      return [&vector](auto at) { return R::weight(vector, at); };
    }
  };
  const auto gamma_at = weights(args.gamma, shared.weights[0]);
  const auto beta_at = Cfg::kCenters ? weights(args.beta, shared.weights[Cfg::kCenters]) : gamma_at;
  if constexpr (Cfg::kKeepsWeights && Cfg::kStages == 0) ptx::copy_async_commit();
  TE_UNROLL
  for (int stage = 0; stage < Cfg::kStages; ++stage) request(stage, stage);

  int stage = 0;
  do {
    const R row(R::index_in(group), args.rows, args.cols);
    const auto x = [&] {
      if constexpr (Cfg::kStages > 0) {
        ptx::copy_async_await<Cfg::kStages - 1>();
        const auto kept = row.keep(x_ring.read(row, stage));
        request(Cfg::kStages, stage);
        stage = stage + 1 == Cfg::kStages ? 0 : stage + 1;
        return kept;
      } else {
        return load_summed(args, row);
      }
    }();
    const Moments moments = [&] {
      if constexpr (Cfg::kCenters) {
        return central_moments(row, x, reduce);
      } else {
        return raw_moments(row, x, reduce);
      }
    }();
    const float mean = moments.mean, rstd = 1 / sqrtf(moments.variance + args.eps);
    if (row.leads) {
      if constexpr (Cfg::kCenters) args.mean[row.index] = mean;
      args.rstd[row.index] = rstd;
    }

    if constexpr (Cfg::kKeepsWeights && Cfg::kStages == 0) ptx::copy_async_await<0>();
    const Unpacker unpack;
    const auto y = [&](auto at) {
      const auto v = unpack(x(at)), gamma = unpack(gamma_at(at));
      const auto beta = Cfg::kCenters ? unpack(beta_at(at)) : gamma;
      const float factor = at.in_width ? rstd : 0;
      return v.of([&](int i) { return normalize<Cfg>(v[i], mean, factor, gamma[i], beta[i]); });
    };
    if constexpr (Cfg::kScaling == Scaling::kLine) {
      const auto held = row.keep([&](auto at) { return narrow<typename Cfg::Held>(y(at)); });
      sink.write_line(row, held, reduce);
    } else {
      sink.write(row, y);
    }
    group += R::group_step();
  } while (group * Cfg::kRows < args.rows);
  sink.finish(shared.sink);
}

}  // namespace te
