// The gradients of QK-norm and RoPE. rstd is computed again from x, which must be read anyway.
//
// The grid is persistent. Each block leaves its share of dgamma as one row for sum_rows.
#include "rope/head.cuh"

namespace te {

template <class Cfg>
struct RopeNormBackwardArgs {
  RopeOperands<Cfg> rope;  // from dy to dx
  Strided<const typename Cfg::Input> x;
  float* partial;  // [blocks, kDim]
};

// A lane's share of one head.
template <class Cfg>
struct HeadInputs {
  typename Lane<Cfg>::template Packed<typename Cfg::Input> x, dy;
};

// This class and the next bring a lane the heads of its team.
//
//   start(team)      once, with the first team
//   begin(team)      before each team's heads
//   take(i, next)    head i of that team, which `next` will follow
//   finish()         before the block ends
template <class Cfg>
class LoadedHeads {
 public:
  TE_DEVICE LoadedHeads(const RopeNormBackwardArgs<Cfg>& args, void*) : args_(args) {}

  TE_DEVICE void start(const Team&) {}

  TE_DEVICE void begin(const Team& team) {
    const Lane<Cfg> lane;
    TE_UNROLL
    for (int i = 0; i < Cfg::kHeads; ++i) {
      heads_[i] = {lane.load_head(args_.x, team, i), lane.load_head(args_.rope.source, team, i)};
    }
  }

  TE_DEVICE HeadInputs<Cfg> take(int i, const Team&) const { return heads_[i]; }
  TE_DEVICE void finish() {}

 private:
  const RopeNormBackwardArgs<Cfg>& args_;
  HeadInputs<Cfg> heads_[Cfg::kHeads];
};

// An SM holds too few of this kernel's warps to hide their loads. So each head waits in the
// thread's own vectors of shared memory, which are refilled as soon as they are read.
template <class Cfg>
class PrefetchedHeads {
  using T = typename Cfg::Input;
  static constexpr int kPacks = Lane<Cfg>::kPacks;

 public:
  TE_DEVICE PrefetchedHeads(const RopeNormBackwardArgs<Cfg>& args, void* shared)
      : args_(args), own_(static_cast<VectorOf<T>*>(shared) + threadIdx.x) {}

  TE_DEVICE void start(const Team& team) {
    TE_UNROLL
    for (int i = 0; i < Cfg::kHeads; ++i) request(i, team);
  }

  TE_DEVICE void begin(const Team&) {}

  TE_DEVICE HeadInputs<Cfg> take(int i, const Team& next) {
    ptx::copy_async_await<Cfg::kHeads - 1>();
    HeadInputs<Cfg> head;
    TE_UNROLL
    for (int p = 0; p < kPacks; ++p) {
      head.x.pack[p] = *slot(2 * i, p);
      head.dy.pack[p] = *slot(2 * i + 1, p);
    }
    request(i, next);
    return head;
  }

  TE_DEVICE void finish() { ptx::copy_async_await<0>(); }

 private:
  TE_DEVICE VectorOf<T>* slot(int array, int p) const {
    return own_ + (array * kPacks + p) * Cfg::kThreads;
  }

  TE_DEVICE void request(int i, const Team& team) {
    const Lane<Cfg> lane;
    lane.copy_async(args_.x.at(team, i), [&](int p) { return slot(2 * i, p); });
    lane.copy_async(args_.rope.source.at(team, i), [&](int p) { return slot(2 * i + 1, p); });
    ptx::copy_async_commit();
  }

  const RopeNormBackwardArgs<Cfg>& args_;
  VectorOf<T>* const own_;
};

template <class Cfg>
__global__ void __launch_bounds__(Cfg::kThreads, Cfg::kResident)
    rope_norm_backward(const __grid_constant__ RopeNormBackwardArgs<Cfg> args) {
  constexpr int kTeams = Cfg::kThreads / Cfg::kLanes;
  const auto& rope = args.rope;
  const Lane<Cfg> lane;
  const int own = threadIdx.x / Cfg::kLanes;
  auto& sums = *static_cast<float (*)[kTeams][Cfg::kDim]>(ptx::shared_memory());
  Select<Cfg::kPrefetches, PrefetchedHeads<Cfg>, LoadedHeads<Cfg>> heads(args, &sums + 1);
  ptx::grid_dependency_wait();
  ptx::launch_dependents();

  const auto gamma = lane.load(rope.gamma.data, rope.gamma.channel);
  typename Lane<Cfg>::Values dgamma = {};
  i64 first = i64{blockIdx.x} * kTeams;
  Team next(rope.extents, first + own);
  heads.start(next);
  // Spread heads leave registers in which to request the tables a turn ahead.
  typename Lane<Cfg>::template Packed<typename Cfg::Table> next_cos, next_sin;
  const auto request_tables = [&] {
    next_cos = lane.load_table(rope.cos, next);
    next_sin = lane.load_table(rope.sin, next);
  };
  if constexpr (Cfg::kSpreads) request_tables();
#pragma unroll 1
  while (first < rope.extents.teams) {
    const Team team = next;
    heads.begin(team);
    if constexpr (!Cfg::kSpreads) request_tables();
    const auto cos = next_cos, sin = next_sin;
    first += i64{gridDim.x} * kTeams;
    next = Team(rope.extents, first + own);
    if constexpr (Cfg::kSpreads) request_tables();

    auto* const target = rope.target.first(team);
    TE_UNROLL
    for (int i = 0; i < Cfg::kHeads; ++i) {
      const HeadInputs<Cfg> head = heads.take(i, next);
      const auto x = head.x.widened();
      const float rstd = lane.rstd(x, rope.eps);
      const auto unit = x * rstd;
      const auto dz = lane.template rotated<true>(head.dy.widened(), cos.widened(), sin.widened());
      const auto dunit = dz * lane.gain(gamma);
      const auto dx = multiply_add(unit, -lane.mean(dunit, unit), dunit) * rstd;
      if (team.has(i)) {
        dgamma = multiply_add(dz, unit, dgamma);
        lane.store(target + i * rope.target.apart(team), dx);
      }
    }
  }

  heads.finish();
  lane.store(sums[own], dgamma);
  ptx::sync_block();
  for (int channel = threadIdx.x; channel < Cfg::kDim; channel += Cfg::kThreads) {
    float total = 0;
    for (int other = 0; other < kTeams; ++other) total += sums[other][channel];
    args.partial[i64{blockIdx.x} * Cfg::kDim + channel] = total;
  }
}

}  // namespace te
