// RoPE, after an RMSNorm of each head if kNormalizes. With kTranspose it is plain RoPE's gradient.
#include "rope/head.cuh"

namespace te {

template <class Cfg>
__global__ void __launch_bounds__(Cfg::kThreads, Cfg::kResident)
    rope(const __grid_constant__ RopeOperands<Cfg> args) {
  const Lane<Cfg> lane;
  const Team team(args.extents, (i64{blockIdx.x} * Cfg::kThreads + threadIdx.x) / Cfg::kLanes);
  ptx::grid_dependency_wait();
  ptx::launch_dependents();
  // Otherwise the compiler moves the first head's loads into its store's branch, behind the rest.
  if (!Cfg::kNormalizes && !Cfg::kSpreads && !team.exists) return;

  typename Lane<Cfg>::template Packed<typename Cfg::Input> heads[Cfg::kHeads];
  TE_UNROLL
  for (int i = 0; i < Cfg::kHeads; ++i) heads[i] = lane.load_head(args.source, team, i);
  const auto cos = lane.load_table(args.cos, team);
  const auto sin = lane.load_table(args.sin, team);
  typename Lane<Cfg>::template Packed<typename Cfg::Weight> gamma;
  if constexpr (Cfg::kNormalizes) gamma = lane.load(args.gamma.data, args.gamma.channel);

  auto* const target = args.target.first(team);
  TE_UNROLL
  for (int i = 0; i < Cfg::kHeads; ++i) {
    auto x = heads[i].widened();
    if constexpr (Cfg::kNormalizes) x = x * lane.rstd(x, args.eps) * lane.gain(gamma);
    const auto y = lane.template rotated<Cfg::kTranspose>(x, cos.widened(), sin.widened());
    if (team.has(i)) lane.store(target + i * args.target.apart(team), y);
  }
}

}  // namespace te
