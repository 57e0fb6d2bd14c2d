// FP8 attention on Hopper. A block stays on its SM and takes tile after tile of queries, 64 rows to
// each of two consumers.
//
// In FP8 a tile's exponentials take as long as its two matmuls, so the consumers alternate. One
// starts both matmuls, and finds the peaks of the first's scores while the second runs. The other
// meanwhile takes exponentials, and between them casts the weights and adds up the output.
#include "attention/epilogue.cuh"
#include "attention/mask.cuh"
#include "attention/sm90_loads.cuh"
#include "attention_fp8/softmax.cuh"
#include "mma/sm90_pipeline.cuh"

namespace te {

template <class Cfg>
struct Fp8ForwardArgs {
  HeadsMap q, k;
  PerTile<Tile> v;
  PerTile<float> q_scales, k_scales, v_scales;
  Centres v_centres;
  Heads<typename Cfg::Element> o;
  Heads<float> lse;
  Schedule schedule;
  Window window;
  int group;  // heads of queries for each head of keys
  float scale;
};

// A block's shared memory, and what its two roles do with it.
template <class Cfg>
class Fp8Forward {
  using Args = Fp8ForwardArgs<Cfg>;
  static constexpr int kConsumers = kSide / kGroupRows, kQueryStages = 2, kStages = 4;

 public:
  TE_DEVICE void init() {
    query_ring_.init(1, 4 * kConsumers);
    key_ring_.init(1, 4 * kConsumers);
  }

  TE_DEVICE void produce(const Args& args) {
    for (u32 q_use = 0, use = 0;; ++q_use) {
      const Work work = Scheduler<Cfg, false>(args.schedule).next();
      query_ring_.await_empty(q_use);
      work_[query_ring_.stage(q_use)] = work;
      u64* const arrived =
          query_ring_.expect(q_use, work.tile < 0 ? 0 : sizeof(Tile) + sizeof(Centre));
      if (work.tile < 0) return;
      args.q.load(q_[query_ring_.stage(q_use)], work.sequence, work.queries, work.head, work.tile,
                  arrived);
      const int head = work.head / args.group;
      ptx::tma_load_run(v_centres_ + query_ring_.stage(q_use),
                        &args.v_centres.of(work.sequence, head), sizeof(Centre), arrived);

      const Tiles tiles = Mask(args.window, work).keys_seen<kSide>(work.tile * kSide, kSide);
      for (int tile = tiles.last(); tile >= tiles.first; --tile, ++use) {
        key_ring_.await_empty(use);
        u64* const full = key_ring_.expect(use, 2 * sizeof(Tile));
        args.k.load(k_[key_ring_.stage(use)], work.sequence, work.keys, head, tile, full);
        ptx::tma_load_run(v_ + key_ring_.stage(use), args.v.of(work.keys, head, tile), sizeof(Tile),
                          full);
      }
    }
  }

  TE_DEVICE void consume(const Args& args, int group) {
    const Turn<kConsumers, true> turn(group);
    const int row = ptx::uniform(threadIdx.x / kWarpSize - 4) * kFragmentRows;
    for (u32 q_use = 0, use = 0;; ++q_use) {
      query_ring_.await_full(q_use);
      const Work work = read_work(work_[query_ring_.stage(q_use)]);
      if (work.tile < 0) return;
      const int query = work.tile * kSide + row;
      const Mask mask(args.window, work);
      const Tiles tiles = mask.keys_seen<kSide>(work.tile * kSide, kSide);
      const int head = ptx::uniform(work.head / args.group);
      const float q_factor =
          *args.q_scales.of(work.queries, work.head, work.tile) * (args.scale * kLog2E);

      Fragment<kSide> o{}, s, part;
      RegisterTile<e4m3, kSide> p;
      BlockSoftmax softmax;
      float k_scale, v_scale, factor;
      const auto start_scores = [&](int tile) {
        k_scale = *args.k_scales.of(work.keys, head, tile);
        v_scale = *args.v_scales.of(work.keys, head, tile);
        key_ring_.await_full(use);
        turn.await();
        start_matmul<kSide, false>(s, along(q_[query_ring_.stage(q_use)], group * kGroupRows),
                                   along(k_[key_ring_.stage(use)]));
      };
      const auto start_values = [&] {
        start_matmul<kSide, false>(part, p, along(v_[key_ring_.stage(use - 1)]));
      };
      const auto measure = [&](int tile) {
        const Corner<false> at{query, tile * kSide};
        if (!mask.shows_all<kSide>(at)) mask.apply(s, at);
        factor = score_factor(q_factor, k_scale);
        softmax.measure(s, factor, o);
      };
      const auto end_values = [&] {
        await_matmuls<0>(part, p);
        key_ring_.release(use - 1);
        softmax.add(o, part);
      };
      const auto cast_weights = [&] {
        p = to_interleaved_operand<e4m3>(s);
        softmax.expect(v_scale);
        ++use;
      };

      if (tiles.count) {
        start_scores(tiles.last());
        turn.pass();
        await_matmuls<0>(s);
        measure(tiles.last());
        softmax.weigh(s, factor);
        cast_weights();
        for (int tile = tiles.last() - 1; tile >= tiles.first; --tile) {
          start_scores(tile);
          start_values();
          turn.pass();
          await_matmuls<1>(s);
          measure(tile);
          end_values();
          softmax.weigh(s, factor);
          cast_weights();
        }
        start_values();
        end_values();
      }

      const auto totals = softmax.totals();
      const Centre& centre = v_centres_[query_ring_.stage(q_use)];
      o.each([&](float& v, int half, int i) {
        const auto pair = Pack<float, 2>::load(centre.channel + o.col(i - i % 2));
        v = fmaf(v, totals.factor[half], pair[i % 2]);
      });
      ptx::fence_async_proxy();
      query_ring_.release(q_use);
      // The mask says whether a row sees any key, as huge scores can lose all their weights.
      const auto validity = totals.lse.of([&](int half) {
        if (!mask.keys_seen<1>(query + o.row(half), 1).count) return 0.0f;
        return fabsf(totals.lse[half]) < kLseLimit ? 1.0f : bit_cast<float>(kFloatNan);
      });
      const auto lse = validity.of([&](int half) {
        return validity[half] == 0 ? -kInfinity : totals.lse[half] * validity[half];
      });
      store_rows<Cfg::kValueDim>(args.o.rows(work.sequence, work.queries, work.head, query), 0, o,
                                 validity);
      // A quad's first two lanes take a row each.
      const auto rows = args.lse.rows(work.sequence, work.queries, work.head, query);
      const int lane = lane_index() % 4;
      if (lane < 2 && o.row(lane) < rows.count) {
        rows.first[o.row(lane) * rows.stride] = lane ? lse[1] : lse[0];
      }
    }
  }

 private:
  Tile q_[kQueryStages], k_[kStages], v_[kStages];
  Centre v_centres_[kQueryStages];  // comes with q
  Ring<kQueryStages, Reader::kThread> query_ring_;
  Ring<kStages> key_ring_;
  Work work_[kQueryStages];  // comes with q
};

template <class Cfg>
__global__ void __launch_bounds__(Cfg::kThreads, 1)
    attention_fp8_sm90_forward(const __grid_constant__ Fp8ForwardArgs<Cfg> args) {
  static_assert(sizeof(Fp8Forward<Cfg>) <= Cfg::kSharedBytes);
  auto& block = *static_cast<Fp8Forward<Cfg>*>(ptx::shared_memory());
  specialize<Cfg>([&] { block.init(); }, [&] { block.produce(args); },
                  [&](int group) { block.consume(args, group); });
}

}  // namespace te
