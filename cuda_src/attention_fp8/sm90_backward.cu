// FP8 attention's gradients on Hopper. A block stays on its SM and takes tile after tile of keys
// past the queries that see them, 64 in a step. Each of two consumers keeps dk and dv of 64 keys.
//
// The tensor cores keep only 14 bits of an FP8 sum, so each matmul starts from zero and its result
// is added in float32, with its scale. The registers of s and dp hold those results in turn: one is
// added while the next is computed. dq needs the ds of both consumers, so it comes a step late.
#include "attention/epilogue.cuh"
#include "attention/mask.cuh"
#include "attention/sm90_loads.cuh"
#include "attention_fp8/operands.cuh"
#include "attention_fp8/rotation.cuh"
#include "attention_fp8/softmax.cuh"
#include "mma/sm90_pipeline.cuh"

namespace te {

template <class Cfg>
struct Fp8BackwardArgs {
  BackwardScratch scratch;
  PerTile<float> k_scales, v_scales;
  Heads<typename Cfg::Element> dk, dv;
  Schedule schedule;
  Window window;
  int group;  // heads of queries for each head of keys
};

// A block's shared memory, and what its roles do with it.
template <class Cfg>
class Fp8Backward {
  using Args = Fp8BackwardArgs<Cfg>;
  static constexpr int kQueries = kSide / 2, kConsumers = 2, kWarps = 8, kStages = 2;
  using Sums = Fragment<kQueries>;
  using Operand = RegisterTile<e5m2, kQueries>;

 public:
  TE_DEVICE void init() {
    key_ring_.init(1, kWarps + kConsumers);
    query_ring_.init(1, kWarps);
    ds_ring_.init(kWarps, kWarps);
    for (auto& ring : share_rings_) ring.init(kWarps / kConsumers, 1);
  }

  // The warps of the first warpgroup: the producer's, and an adder for each consumer.
  TE_DEVICE void support(const Args& args) {
    const int thread = ptx::uniform(threadIdx.x);
    if (const int warp = thread / kWarpSize; warp > 0 && warp <= kConsumers) {
      add_shares(args, warp - 1);
    } else if (thread == 0 && ptx::elect_one()) {
      produce(args);
    }
  }

  TE_DEVICE void produce(const Args& args) {
    const BackwardScratch& scratch = args.scratch;
    for (u32 key_use = 0, use = 0;; ++key_use) {
      // The pin keeps the scheduler's terms inside the loop. They would spill if they were hoisted.
      Schedule schedule = args.schedule;
      u32 sequences = schedule.sequences;
      ptx::pin(sequences);
      schedule.sequences = sequences;
      const Work work = Scheduler<Cfg, true>(schedule).next();
      key_ring_.await_empty(key_use);
      work_ = work;
      u64* const arrived = key_ring_.expect(key_use, work.tile < 0 ? 0 : sizeof(keys_));
      if (work.tile < 0) return;
      ptx::tma_load_run(&keys_, scratch.keys.of(work.keys, work.head, work.tile), sizeof(keys_),
                        arrived);

      for (Walk walk(args, work); walk.left; walk.advance(args), ++use) {
        const int stage = query_ring_.stage(use);
        query_ring_.await_empty(use);
        u64* const full = query_ring_.expect(use, sizeof(QueryTiles) + sizeof(QueryStatistics));
        ptx::tma_load_run(queries_ + stage, scratch.queries.data + walk.index(args),
                          sizeof(QueryTiles), full);
        ptx::tma_load_run(statistics_ + stage, scratch.statistics.data + walk.index(args),
                          sizeof(QueryStatistics), full);
      }
    }
  }

  // Follows a consumer through its steps, and has TMA add each of its shares of dq. A deterministic
  // sum takes them in the order of the keys.
  TE_DEVICE void add_shares(const Args& args, int group) {
    Ring<1>& ring = share_rings_[group];
    for (u32 key_use = 0, step = 0;; ++key_use) {
      key_ring_.await_full(key_use);
      const Work work = read_work(work_);
      if (work.tile < 0) return;
      key_ring_.release(key_use);
      const Mask mask(args.window, work);
      for (Walk walk(args, work); walk.left; ++step) {
        QueryGradient& dq = args.scratch.dq.data[walk.index(args)];
        int* const added = &dq.added[step % 2][group];
        const int rank = work.tile - mask.keys_seen<kSide>(walk.tile * kSide, kSide).first;
        if (ptx::elect_one()) {
          if constexpr (Cfg::kDeterministic) {
            await_rank(added, rank);
            ptx::fence_async_proxy_global();
          }
          ring.await_full(step);
          ptx::tma_add_run(dq.shares[step % 2][group][0].run[0][0], shares_[group][0].run[0][0],
                           sizeof(Share));
          ptx::tma_store_commit();
          ptx::tma_store_await_read();
        }
        ring.release(step);
        if (Cfg::kDeterministic && ptx::elect_one()) {
          ptx::tma_store_await();
          ptx::fence_async_proxy_global();
          ptx::store_release(added, rank + 1);
        }
        if (step % 2) walk.advance(args);
      }
    }
  }

  TE_DEVICE void consume(const Args& args) {
    const int warp = ptx::uniform(threadIdx.x / kWarpSize - 4);
    // Steps 2 n and 2 n + 1 are the halves of the queries of use n.
    u32 step = 0;
    for (bool key_use = false;; key_use = !key_use) {  // a ring of one stage needs only its parity
      key_ring_.await_full(key_use);
      const Work work = read_work(work_);
      if (work.tile < 0) return;
      Keys keys{warp, work.tile * kSide + warp * kFragmentRows, Mask(args.window, work),
                *args.k_scales.of(work.keys, work.head, work.tile),
                *args.v_scales.of(work.keys, work.head, work.tile)};
      Walk walk(args, work);
      if (walk.left) {
        query_ring_.await_full(step / 2);
        take_step<false>(keys, step++, walk.tile);
        for (int left = 2 * walk.left - 1; left > 0; --left) {
          if (step % 2 == 0) {
            walk.advance(args);
            query_ring_.await_full(step / 2);
          }
          take_step<true>(keys, step++, walk.tile);
        }
        Sums dq;
        start_dq(dq, keys, step - 1);
        await_matmuls<0>(dq);
        share_dq(dq, keys, step - 1);
      }
      const Work done = read_work(work_);  // again, as the steps have no registers to keep it in
      key_ring_.release(key_use);
      const auto rows_of = [&](const auto& heads) {
        return heads.rows(done.sequence, done.keys, done.head, keys.first);
      };
      store_rows<Cfg::kValueDim>(rows_of(args.dv), 0, joined(keys.dv[0], keys.dv[1]), {1, 1});
      Fragment<kSide> dk = joined(keys.dk[0], keys.dk[1]);
      rotate_back(dk);
      store_rows<Cfg::kDim>(rows_of(args.dk), 0, dk, {1, 1});
    }
  }

 private:
  // The tiles of queries that a tile of keys meets, from the last to the first, and each in every
  // head of the group. So the tiles of keys before it reach each one no later than it does.
  struct Walk {
    int tile, left, head = 0, start;

    TE_DEVICE Walk(const Args& args, const Work& work) {
      const Tiles tiles = Mask(args.window, work).queries_seeing<kSide>(work.tile * kSide, kSide);
      tile = tiles.last();
      left = tiles.count * args.group;
      start = work.head * args.group * args.scratch.dq.slots + work.queries.slot;
    }

    TE_DEVICE int index(const Args& args) const {
      return start + head * args.scratch.dq.slots + tile;
    }

    TE_DEVICE void advance(const Args& args) {
      --left;
      if (++head == args.group) head = 0, --tile;
    }
  };

  // A warp's 16 keys, and their gradients by halves of the channels.
  struct Keys {
    int warp, first;
    Mask mask;
    float k_scale, v_scale;
    Sums dk[2]{}, dv[2]{};

    TE_DEVICE int group() const { return u32(warp) / 4; }
  };

  // With kHasLate it also computes the last step's share of dq.
  template <bool kHasLate>
  TE_DEVICE void take_step(Keys& keys, u32 step, int tile) {
    const int half = step % 2, first = half * kQueries, stage = query_ring_.stage(step / 2);
    const QueryTiles& queries = queries_[stage];
    const QueryStatistics& statistics = statistics_[stage];
    const int own = first + lane_index() % 4 * 4;
    Sums x, y;
    start_matmul<kSide, false>(x, along(keys_.k, keys.group() * kGroupRows),
                               along(queries.q, first));
    start_matmul<kSide, false>(y, along(keys_.v, keys.group() * kGroupRows),
                               along(queries.d_o, first));
    const float of_scores = score_factor(statistics.of_scores, keys.k_scale);
    const float of_dp = statistics.of_dp * keys.v_scale;
    const float of_dv = statistics.of_dv, of_dk = statistics.of_dk;
    const Corner<true> at{tile * kSide + first, keys.first};
    await_matmuls<1>(x);
    if (!keys.mask.template shows_all<kQueries>(at)) keys.mask.apply(x, at);
    x.each([&](float& s, int, int i) {
      s = ptx::exp2(fmaf(s, of_scores, -of_column(statistics.lse + own, i)));
    });
    await_matmuls<0>(y);
    y.each([&](float& dp, int row, int i) {
      dp = x.at(row, i) * fmaf(dp, of_dp, -of_column(statistics.delta + own, i));
    });
    Operand p = to_interleaved_operand<e5m2>(x), ds = to_interleaved_operand<e5m2>(y);

    const auto side = [&](const Tile& transposed, int which) {
      return along(transposed, which * kPieceCols).skipping(half * Operand::kSteps);
    };
    start_matmul<kQueries, false>(x, p, side(queries.do_transposed, 0));
    start_matmul<kQueries, false>(y, p, side(queries.do_transposed, 1));
    share_ds(ds, step, keys.warp);
    await_matmuls<1>(x);
    add(keys.dv[0], x, of_dv);
    start_matmul<kQueries, false>(x, ds, side(queries.q_transposed, 0));
    await_matmuls<1>(y, p);
    add(keys.dv[1], y, of_dv);
    if constexpr (kHasLate) start_dq(y, keys, step - 1);
    await_matmuls<kHasLate>(x);
    add(keys.dk[0], x, of_dk);
    start_matmul<kQueries, false>(x, ds, side(queries.q_transposed, 1));
    if constexpr (kHasLate) {
      await_matmuls<1>(y);
      share_dq(y, keys, step - 1);
    }
    await_matmuls<0>(x, ds);
    if (half) query_ring_.release(step / 2);
    add(keys.dk[1], x, of_dk);
  }

  static TE_DEVICE void add(Sums& sum, const Sums& part, float scale) {
    sum = {multiply_add(part, scale, sum)};
    pin(sum);
  }

  static TE_DEVICE float of_column(const float* values, int i) {
    return Pack<float, 4>::load(values + i / 4 * 16)[i % 4];
  }

  // dq sums over keys, which are a fragment's rows. stmatrix transposes only pairs of bytes, so
  // each pair is of a thread's two keys, and the keys arrive in Order::kRows.
  TE_DEVICE void share_ds(const Operand& ds, u32 step, int warp) {
    ds_ring_.await_empty(step);
    TE_UNROLL
    for (int s = 0; s < ds.kSteps; ++s) {
      VectorOf<e5m2> pairs;
      TE_UNROLL
      for (int block = 0; block < 4; ++block) {
        const u32* const rows = ds.step[s].word + block / 2 * 2;
        pairs.word[block] = ptx::permute_bytes(rows[0], rows[1], block % 2 ? 0x7362 : 0x5140);
      }
      ptx::store_blocks<true>(ds_[ds_ring_.stage(step)].at(s * kStep<e5m2>, 0, lane_index(), warp),
                              pairs);
    }
    ptx::fence_async_proxy();
    ds_ring_.fill(step);
  }

  // Each consumer has half of the channels.
  TE_DEVICE void start_dq(Sums& dq, const Keys& keys, u32 step) {
    ds_ring_.await_full(step);
    start_matmul<kSide, false>(dq, along(ds_[ds_ring_.stage(step)]),
                               along(keys_.k_transposed, keys.group() * kPieceCols));
  }

  TE_DEVICE void share_dq(const Sums& dq, const Keys& keys, u32 step) {
    Ring<1>& ring = share_rings_[keys.group()];
    ds_ring_.release(step);
    ring.await_empty(step);
    shares_[keys.group()][keys.warp % 4].store({dq * keys.k_scale});
    ptx::fence_async_proxy();
    ring.fill(step);
  }

  KeyTiles keys_;
  QueryTiles queries_[kStages];
  SharedTile<e5m2, kQueries, kSide> ds_[2];
  Share shares_[kConsumers];
  QueryStatistics statistics_[kStages];
  Ring<1, Reader::kThread> key_ring_;
  Ring<kStages, Reader::kThread> query_ring_;
  Ring<2> ds_ring_;
  Ring<1> share_rings_[kConsumers];  // from each consumer to its adder
  Work work_;                        // comes with the keys
};

template <class Cfg>
__global__ void __launch_bounds__(Cfg::kThreads, 1)
    attention_fp8_sm90_backward(const __grid_constant__ Fp8BackwardArgs<Cfg> args) {
  static_assert(sizeof(Fp8Backward<Cfg>) <= Cfg::kSharedBytes);
  auto& block = *static_cast<Fp8Backward<Cfg>*>(ptx::shared_memory());
  specialize_warpgroups<Cfg>([&] { block.init(); }, [&] { block.support(args); },
                             [&](int) { block.consume(args); });
}

}  // namespace te
