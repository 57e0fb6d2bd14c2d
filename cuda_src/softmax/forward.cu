// y = exp(z - max z) / sum, where z = scale x. The row is read once, and its exponentials stay in
// registers.
#include "row/reduction.cuh"
#include "softmax/visibility.cuh"

namespace te {

constexpr float kMasked = -10000;  // Transformer Engine's stand-in for a masked z

template <class Cfg>
struct SoftmaxForwardArgs {
  Operand<typename Cfg::Input, Cfg::kRank> x;
  Operand<u8, Cfg::kMaskRank> mask;
  typename Cfg::Input* y;
  i64 rows, cols;
  Causality causality;
  i64 heads;  // that share a mask
  float scale;
};

// Takes the same query of all heads together, so that its mask is read from memory once.
template <class Cfg>
TE_DEVICE i64 row_in_turn(const SoftmaxForwardArgs<Cfg>& args, i64 turn) {
  if (!Cfg::kMasked || args.heads == 1) return turn;
  const i64 queries = args.causality.queries, query = turn / args.heads, batch = query / queries;
  return (batch * args.heads + turn % args.heads) * queries + query % queries;
}

template <class Cfg>
__global__ void __launch_bounds__(Row<Cfg>::kThreads, Cfg::kMinBlocks)
    softmax_forward(const __grid_constant__ SoftmaxForwardArgs<Cfg> args) {
  using R = Row<Cfg>;
  using Shared = typename RowReduction<Cfg>::Shared;
  static_assert(sizeof(Shared) <= Cfg::kSharedBytes);
  RowReduction<Cfg> reduce(*static_cast<Shared*>(ptx::shared_memory()));
  ptx::await_prior_grid();
  ptx::admit_next_grid();

  const float minus_infinity = bit_cast<float>(0xff800000);
  const R row(row_in_turn(args, R::index_in(R::first_group())), args.rows, args.cols);
  const Visibility<Cfg> keys(row, args.causality);
  const auto x = row.keep(row.reader(args.x, keys.limit));
  const auto mask = row.keep(row.reader(args.mask, Cfg::kMasked ? keys.limit : 0));
  const auto z = row.keep([&](auto at) {
    const auto scaled = widen(x(at)) * args.scale;
    const auto bytes = mask(at);
    const auto masked =
        scaled.of([&](int i) { return Cfg::kMasked && bytes[i] == 1 ? kMasked : scaled[i]; });
    return keys.hide(at, masked, minus_infinity);
  });

  float top = minus_infinity;
  row.each([&](auto at) { top = fmaxf(top, z(at).fold(Max())); });
  top = reduce(top, Max());
  const bool blind = keys.limit == 0 || (Cfg::kMasked && top == kMasked);  // the row is zeros
  if (blind) top = 0;

  const auto exponential = row.keep([&](auto at) {
    const auto exponent = (z(at) - top) * kLog2E;
    return exponent.of([&](int i) { return ptx::exp2(exponent[i]); });
  });
  float sum = 0;
  row.each([&](auto at) { sum += exponential(at).fold(Sum()); });
  sum = reduce(sum, Sum());

  const float factor = blind ? 0 : 1 / sum;
  row.store(args.y, [&](auto at) {
    const auto y = exponential(at) * factor;  // NaN at hidden keys too, if the row has one
    return narrow<typename Cfg::Input>(Cfg::kCausal ? keys.hide(at, y, 0) : y);
  });
}

}  // namespace te
