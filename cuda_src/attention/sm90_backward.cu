// Attention's gradients on Hopper. A block stays on its SM and takes tile after tile of 128 keys
// past the queries that see them. Each of two consumers keeps dk and dv of 64 keys in registers.
//
// dq needs the ds of both, so it is computed a step late, half by each. The consumers so never wait
// for each other, and one's matmuls run while the other works on its scores.
#include "attention/gradient.cuh"
#include "attention/group_split.cuh"
#include "attention/sm90_loads.cuh"
#include "attention/sm90_shares.cuh"

namespace te {

template <class Cfg>
struct Sm90BackwardArgs {
  HeadsMap q, k, v, d_o;
  BackwardResults<Cfg> results;
  Schedule schedule;
  ScoreArgs scores;  // whose group is that of a part
  GroupSplit<Cfg> split;
};

// A block's shared memory, and what its roles do with it.
template <class Cfg, class T = typename Cfg::Element>
class Sm90Backward {
  using Args = Sm90BackwardArgs<Cfg>;
  using Sums = QuerySums<Cfg>;
  static constexpr int kQueries = Cfg::kQueryTile, kKeys = Cfg::kKeyTile, kWarps = 8;
  static constexpr int kAdders = Cfg::kDeterministic ? 2 : 0;  // warps, one for each consumer
  static_assert(kKeys == 2 * kGroupRows && Sums::kPieces == kWarps);

 public:
  TE_DEVICE void init() {
    key_ring_.init(1, kWarps + kAdders);
    query_ring_.init(1, kWarps);
    ds_ring_.init(kWarps, kWarps);
    for (int group = 0; group < kAdders; ++group) share_rings_[group].init(kGroupWarps, 1);
  }

  // The warps of the first warpgroup.
  TE_DEVICE void support(const Args& args) {
    const int thread = ptx::uniform(threadIdx.x);
    if (const int warp = thread / kWarpSize; warp > 0 && warp <= kAdders) {
      add_in_order(args, warp - 1);
    } else if (thread == 0 && ptx::elect_one()) {
      produce(args);
    }
  }

  TE_DEVICE void produce(const Args& args) {
    const Sums& sums = args.results.queries;
    for (u32 key_use = 0, use = 0;; ++key_use) {
      const Work work = Scheduler<Cfg, true>(args.schedule).next();
      key_ring_.await_empty(key_use);
      work_ = work;
      u64* const arrived = key_ring_.expect(key_use, work.tile < 0 ? 0 : sizeof(k_) + sizeof(v_));
      if (work.tile < 0) return;
      const int key_head = args.split.key_head(work);
      args.k.load(k_, work.sequence, work.keys, key_head, work.tile, arrived);
      args.v.load(v_, work.sequence, work.keys, key_head, work.tile, arrived);

      const Tiles tiles = Visit<Cfg>::tiles(Mask(args.scores.window, work), work);
      Visit<Cfg> visit{work.head * args.scores.group, tiles.last()};
      for (const u32 end = use + tiles.count * args.scores.group; use != end; ++use) {
        const int stage = query_ring_.stage(use);
        query_ring_.await_empty(use);
        u64* const full =
            query_ring_.expect(use, sizeof(q_[0]) + sizeof(do_[0]) + sizeof(statistics_[0]));
        args.q.load(q_[stage], work.sequence, work.queries, visit.head, visit.tile, full);
        args.d_o.load(do_[stage], work.sequence, work.queries, visit.head, visit.tile, full);
        ptx::tma_load_run(statistics_ + stage,
                          sums.statistics + sums.index(work, visit.head, visit.tile),
                          sizeof(statistics_[0]), full);
        visit = visit.next(work, args.scores.group);
      }
    }
  }

  // Follows a consumer through its visits, and adds each of its shares when the turn has come.
  TE_DEVICE void add_in_order(const Args& args, int group) {
    const Sums& sums = args.results.queries;
    for (u32 key_use = 0, use = 0;; ++key_use) {
      key_ring_.await_full(key_use);
      const Work work = read_work(work_);
      if (work.tile < 0) return;
      key_ring_.release(key_use);
      const Mask mask(args.scores.window, work);
      const Tiles tiles = Visit<Cfg>::tiles(mask, work);
      Visit<Cfg> visit{work.head * args.scores.group, tiles.last()};
      for (const u32 end = use + tiles.count * args.scores.group; use != end; ++use) {
        shares_.add_in_turn(share_rings_[group], use, group, sums,
                            sums.index(work, visit.head, visit.tile), visit.rank(mask, work));
        visit = visit.next(work, args.scores.group);
      }
    }
  }

  TE_DEVICE void consume(const Args& args, int group) {
    const Sums& sums = args.results.queries;
    const int warp = ptx::uniform(threadIdx.x / kWarpSize - 4);
    // This consumer's 64 x 64 of dq.
    const int dq_down = group / Sums::kAcross, dq_across = group % Sums::kAcross;
    const int piece = shares_.piece(group, warp % kGroupWarps);

    for (u32 key_use = 0, use = 0;; ++key_use) {
      key_ring_.await_full(key_use);
      const Work work = read_work(work_);
      if (work.tile < 0) return;
      const int key = work.tile * kKeys + warp * kFragmentRows;
      const Mask mask(args.scores.window, work);
      const Tiles tiles = Visit<Cfg>::tiles(mask, work);

      Fragment<Cfg::kWidth> dk{};
      Fragment<Cfg::kValueWidth> dv{};
      Bank<Cfg, Cfg::kWidth> dk_bank;
      Bank<Cfg, Cfg::kValueWidth> dv_bank;
      RegisterTile<T, kQueries> p, ds;
      const auto find_gradient = [&](Visit<Cfg> visit) {
        const int stage = query_ring_.stage(use);
        const Scores<Cfg> scores(args.scores, mask, work.sequence, visit.head);
        const Corner<true> at{visit.tile * kQueries, key};
        Fragment<kQueries> s, dp;
        query_ring_.await_full(use);
        const bool any_large = statistics_[stage].any_large;
        start_matmul<Cfg::kDim, false>(s, along(k_, group * kGroupRows), along(q_[stage]));
        start_matmul<Cfg::kValueDim, false>(dp, along(v_, group * kGroupRows), along(do_[stage]));
        await_matmuls<1>(s);
        score_gradient<Cfg::kCapped>(s, dp, statistics_[stage], any_large, scores, at,
                                     [&] { await_matmuls<0>(dp); });
        p = to_operand<T>(s);
        ds = to_operand<T>(dp);
        ds_ring_.await_empty(use);
        ds_[ds_ring_.stage(use)].store(warp * kFragmentRows, ds);
        ptx::fence_async_proxy();
        ds_ring_.fill(use);
      };
      const auto start_keys = [&] {
        start_matmul<kQueries, true>(dv, p, down(do_[query_ring_.stage(use)]));
        start_matmul<kQueries, true>(dk, ds, down(q_[query_ring_.stage(use)]));
      };
      const auto end_keys = [&] {
        await_matmuls<0>(dv, dk, p, ds);
        query_ring_.release(use++);
      };
      const auto start_queries = [&](Fragment<kPieceCols>& dq) {
        ds_ring_.await_full(use - 1);
        start_matmul<kKeys, false>(dq, down(ds_[ds_ring_.stage(use - 1)], dq_down),
                                   down(k_, dq_across));
      };
      const auto end_queries = [&](const Fragment<kPieceCols>& dq, Visit<Cfg> visit) {
        ds_ring_.release(use - 1);
        if constexpr (Cfg::kDeterministic) {
          shares_.hand_over(share_rings_[group], use - 1, warp, dq);
        } else {
          const i64 first = sums.index(work, visit.head, visit.tile) * Sums::kPieces;
          shares_.add(warp, dq, sums, first + piece);
        }
      };

      if (tiles.count) {
        Visit<Cfg> last{work.head * args.scores.group, tiles.last()};
        find_gradient(last);
        start_keys();
        end_keys();
        for (int left = tiles.count * args.scores.group - 1; left > 0; --left) {
          const Visit<Cfg> visit = last.next(work, args.scores.group);
          find_gradient(visit);
          Fragment<kPieceCols> dq;
          start_queries(dq);
          start_keys();
          await_matmuls<2>(dq);
          end_queries(dq, last);
          end_keys();
          if (time_to_bank<Cfg, kQueries>(left - 1)) dk_bank.deposit(dk), dv_bank.deposit(dv);
          last = visit;
        }
        Fragment<kPieceCols> dq;
        start_queries(dq);
        await_matmuls<0>(dq);
        key_ring_.release(key_use);
        end_queries(dq, last);
      } else {
        key_ring_.release(key_use);
      }
      dk_bank.withdraw(dk);
      dv_bank.withdraw(dv);
      if (args.split.count == 1) {
        store_key_gradients(args.results, args.scores, work, key, 0, dk, dv);
      } else {
        const KeyFactors factors = key_factors<Cfg>(args.scores, work);
        args.split.store(work, key, 0, dk, factors.dk);
        args.split.store(work, key, Cfg::kWidth, dv, factors.dv);
      }
      if constexpr (!Cfg::kDeterministic) ptx::tma_store_await_read();
    }
  }

 private:
  SharedTile<T, kKeys, Cfg::kWidth> k_;
  SharedTile<T, kKeys, Cfg::kValueWidth> v_;
  SharedTile<T, kQueries, Cfg::kWidth> q_[Cfg::kStages];
  SharedTile<T, kQueries, Cfg::kValueWidth> do_[Cfg::kStages];
  SharedTile<T, kKeys, kQueries> ds_[Cfg::kOuterStages];
  Shares<Cfg> shares_;
  Statistics<kQueries> statistics_[Cfg::kStages];
  Ring<1, Reader::kThread> key_ring_;
  Ring<Cfg::kStages, Reader::kThread> query_ring_;
  Ring<Cfg::kOuterStages> ds_ring_;
  Work work_;               // comes with k and v
  Ring<1> share_rings_[2];  // from each consumer to its adder
};

template <class Cfg>
__global__ void __launch_bounds__(Cfg::kThreads, 1)
    attention_sm90_backward(const __grid_constant__ Sm90BackwardArgs<Cfg> args) {
  static_assert(sizeof(Sm90Backward<Cfg>) <= Cfg::kSharedBytes);
  auto& block = *static_cast<Sm90Backward<Cfg>*>(ptx::shared_memory());
  specialize_warpgroups<Cfg>([&] { block.init(); }, [&] { block.support(args); },
                             [&](int group) { block.consume(args, group); });
}

}  // namespace te
