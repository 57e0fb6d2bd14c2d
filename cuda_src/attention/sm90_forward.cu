// Attention on Hopper. A block stays on its SM and takes tile after tile of queries, 64 rows to
// each consumer. The softmax is hidden behind the matmuls twice over: a consumer weighs one tile
// of keys while the last one's matmul with v runs, and consumers take turns at the tensor cores.
#include "attention/sm90_loads.cuh"
#include "attention/softmax.cuh"
#include "mma/sm90_pipeline.cuh"

namespace te {

template <class Cfg>
struct Sm90ForwardArgs {
  HeadsMap q, k, v;
  ForwardResults<typename Cfg::Element> results;
  Schedule schedule;
  ScoreArgs scores;
  KeySplit<Cfg> split;
};

// A block's shared memory, and what its two roles do with it.
template <class Cfg, class T = typename Cfg::Element>
class Sm90Forward {
  using Args = Sm90ForwardArgs<Cfg>;
  static constexpr int kKeys = Cfg::kKeyTile, kConsumers = Cfg::kQueryTile / kGroupRows;
  // With narrow heads, the assembler moves the exponentials below the wait for the next k. That
  // would part them from the short cap, which is to run between them.
  static constexpr bool kAwaitsEarly = Scores<Cfg>::kHasShortCap && Cfg::kValueWidth == 64;

 public:
  TE_DEVICE void init() {
    q_ring_.init(1, 4 * kConsumers);
    k_ring_.init(1, 4 * kConsumers);
    v_ring_.init(1, 4 * kConsumers);
  }

  TE_DEVICE void produce(const Args& args) {
    for (u32 q_use = 0, use = 0;; ++q_use) {
      const Work work = Scheduler<Cfg, false>(args.schedule).next();
      q_ring_.await_empty(q_use);
      work_[q_ring_.stage(q_use)] = work;
      u64* const arrived = q_ring_.expect(q_use, work.tile < 0 ? 0 : sizeof(q_[0]));
      if (work.tile < 0) return;
      args.q.load(q_[q_ring_.stage(q_use)], work.sequence, work.queries, args.split.head(work),
                  work.tile, arrived);

      const Tiles tiles = tiles_of(args, Mask(args.scores.window, work), work);
      const int head = args.split.head(work) / args.scores.group;
      const auto load = [&](const HeadsMap& map, auto& ring, auto& stages, u32 use, int tile) {
        ring.await_empty(use);
        auto& target = stages[ring.stage(use)];
        map.load(target, work.sequence, work.keys, head, tile, ring.expect(use, sizeof(target)));
      };
      // k is needed a step before v.
      for (int i = 0; i <= tiles.count; ++i) {
        if (i < tiles.count) load(args.k, k_ring_, k_, use + i, tiles.last() - i);
        if (i > 0) load(args.v, v_ring_, v_, use + i - 1, tiles.last() - i + 1);
      }
      use += tiles.count;
    }
  }

  TE_DEVICE void consume(const Args& args, int group) {
    const Turn<kConsumers, Cfg::kTakesTurns> turn(group);
    const int row = ptx::uniform(threadIdx.x / kWarpSize - 4) * kFragmentRows;
    for (u32 q_use = 0, use = 0;; ++q_use) {
      q_ring_.await_full(q_use);
      const Work work = read_work(work_[q_ring_.stage(q_use)]);
      if (work.tile < 0) return;
      const int query = work.tile * Cfg::kQueryTile + row;
      const Mask mask(args.scores.window, work);
      const Scores<Cfg> scores(args.scores, mask, work.sequence, args.split.head(work));
      // Of the block's tiles, this consumer works only on those that its own queries see.
      const Tiles tiles = tiles_of(args, mask, work);
      const int first_query = work.tile * Cfg::kQueryTile + group * kGroupRows;
      Tiles own = first_query < work.queries.length ? mask.keys_seen<kKeys>(first_query, kGroupRows)
                                                    : Tiles{};
      if constexpr (Cfg::kSplitsKeys) own = own.within(tiles);
      const u32 end = use + tiles.count;
      const auto skip_to = [&](u32 stop) {
        for (; use != stop; ++use) {
          k_ring_.await_full(use);
          turn.await();
          turn.pass();
          k_ring_.release(use);
          v_ring_.await_full(use);
          v_ring_.release(use);
        }
      };

      auto q = take_queries(q_use, group, row);
      Fragment<Cfg::kValueWidth> o{};
      Bank<Cfg, Cfg::kValueWidth> bank;
      Fragment<kKeys> s;
      RegisterTile<T, kKeys> p;
      OnlineSoftmax<Cfg> softmax;
      const auto start_scores = [&] {
        turn.await();
        start_matmul<Cfg::kDim, false>(s, q, along(k_[k_ring_.stage(use)]));
      };
      const auto start_values = [&](u32 use) {
        v_ring_.await_full(use);
        start_matmul<kKeys, true>(o, p, down(v_[v_ring_.stage(use)]));
      };
      // The wait for the next k comes last. Its branch also keeps the assembler from hoisting the
      // wait for a running matmul above the softmax.
      const auto weigh = [&](int tile) {
        k_ring_.release(use++);
        if (kAwaitsEarly && tile > own.first) k_ring_.await_full(use);
        softmax.weigh(s, scores, {query, tile * kKeys});
        pin(s);
        if (!kAwaitsEarly && tile > own.first) k_ring_.await_full(use);
      };

      if (own.count) {
        skip_to(use + tiles.last() - own.last());
        k_ring_.await_full(use);
        start_scores();
        turn.pass();
        await_matmuls<0>(s);
        weigh(own.last());
        p = to_operand<T>(s);
        for (int tile = own.last() - 1; tile >= own.first; --tile) {
          start_scores();
          start_values(use - 1);
          turn.pass();
          await_matmuls<1>(s);
          weigh(tile);
          await_matmuls<0>(o, p);
          v_ring_.release(use - 2);
          softmax.rescale(o);
          p = to_operand<T>(s);
          if (time_to_bank<Cfg, kKeys>(tile - own.first)) softmax.deposit(o, bank);
        }
      }
      if constexpr (!Cfg::kKeepsQueries) q_ring_.release(q_use);
      if (own.count) {
        start_values(use - 1);
        await_matmuls<0>(o, p);
        v_ring_.release(use - 1);
      }
      skip_to(end);
      softmax.add_sink(o, args.scores, args.split, work);
      softmax.finish(o, bank, scores.gain(), args.results, args.split, work, query);
    }
  }

 private:
  static TE_DEVICE Tiles tiles_of(const Args& args, const Mask& mask, const Work& work) {
    return args.split.share(mask.keys_seen<kKeys>(work.tile * Cfg::kQueryTile, Cfg::kQueryTile),
                            work);
  }

  // In registers, they spare shared memory a read for each tile, and free their stage at once.
  TE_DEVICE auto take_queries(u32 use, int group, int row) {
    const auto& tile = q_[q_ring_.stage(use)];
    if constexpr (Cfg::kKeepsQueries) {
      const auto rows = tile.template load<ceil_div(Cfg::kDim, kStep<T>) * kStep<T>>(row);
      ptx::fence_async_proxy();
      q_ring_.release(use);
      return rows;
    } else {
      return along(tile, group * kGroupRows);
    }
  }

  SharedTile<T, Cfg::kQueryTile, Cfg::kWidth> q_[Cfg::kOuterStages];
  SharedTile<T, kKeys, Cfg::kWidth> k_[Cfg::kStages];
  SharedTile<T, kKeys, Cfg::kValueWidth> v_[Cfg::kStages];
  Ring<Cfg::kOuterStages, Reader::kThread> q_ring_;
  Ring<Cfg::kStages> k_ring_, v_ring_;
  Work work_[Cfg::kOuterStages];  // comes with q
};

template <class Cfg>
__global__ void __launch_bounds__(Cfg::kThreads, 1)
    attention_sm90_forward(const __grid_constant__ Sm90ForwardArgs<Cfg> args) {
  static_assert(sizeof(Sm90Forward<Cfg>) <= Cfg::kSharedBytes);
  auto& block = *static_cast<Sm90Forward<Cfg>*>(ptx::shared_memory());
  specialize<Cfg>([&] { block.init(); },
                  [&] {
                    if constexpr (Cfg::kSaves && Cfg::kDrops) save_state(args.scores.dropout);
                    block.produce(args);
                  },
                  [&](int group) { block.consume(args, group); });
}

}  // namespace te
