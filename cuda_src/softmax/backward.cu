// dx = scale y (dy - sum of dy y). Hidden keys are not read, and get zero.
#include "row/reduction.cuh"
#include "softmax/visibility.cuh"

namespace te {

template <class Cfg>
struct SoftmaxBackwardArgs {
  Operand<typename Cfg::Input, Cfg::kRank> dy, y;
  typename Cfg::Input* dx;
  i64 rows, cols;
  Causality causality;
  float scale;
};

template <class Cfg>
__global__ void __launch_bounds__(Row<Cfg>::kThreads, Cfg::kMinBlocks)
    softmax_backward(const __grid_constant__ SoftmaxBackwardArgs<Cfg> args) {
  using R = Row<Cfg>;
  using Shared = typename RowReduction<Cfg>::Shared;
  static_assert(sizeof(Shared) <= Cfg::kSharedBytes);
  RowReduction<Cfg> reduce(*static_cast<Shared*>(ptx::shared_memory()));
  ptx::await_prior_grid();
  ptx::admit_next_grid();

  const R row(R::index_in(R::first_group()), args.rows, args.cols);
  const Visibility<Cfg> keys(row, args.causality);
  const auto dy = row.keep(row.reader(args.dy, keys.limit));
  const auto y = row.keep(row.reader(args.y, keys.limit));
  const auto visible = [&](auto at, auto v) { return Cfg::kCausal ? keys.hide(at, v, 0) : v; };

  float sum = 0;
  row.each([&](auto at) { sum += visible(at, widen(dy(at)) * widen(y(at))).fold(Sum()); });
  sum = reduce(sum, Sum());
  const Unpacker unpack;
  row.store(args.dx, [&](auto at) {
    const auto dx = (unpack(dy(at)) - sum) * unpack(y(at)) * args.scale;
    return narrow<typename Cfg::Input>(visible(at, dx));
  });
}

}  // namespace te
