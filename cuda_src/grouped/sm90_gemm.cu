// A grouped GEMM on Hopper. A block stays on its SM and takes tile after tile. Each consumer
// warpgroup multiplies 64 rows of a tile, and the first warpgroup's warps work ahead of them:
//
//   the scheduler  draws tiles from a counter, and looks them up in the offsets
//   the loader     has TMA fill the stages, so the next tile's are full when an epilogue ends
//   two finishers  add what TMA cannot: a stage's block scales, and zeros beside a group's edge
//
// Over m, a tile may reach into the next group, whose rows are multiplied and not stored. Over k,
// the first and last stage hold other groups' values, and TMA cannot cut within 16 bytes. Consumers
// skip the steps that lie outside the group, and a finisher clears the rest of the two that its
// edges cross. It does so in both operands, as zero times NaN is NaN.
#include "grouped/activation_sink.cuh"
#include "grouped/operand.cuh"
#include "grouped/scales.cuh"
#include "grouped/sink.cuh"
#include "mma/sm90_pipeline.cuh"

namespace te {

template <class Cfg>
using SinkFor = Select<Cfg::kActivates, ActivationSink<Cfg>, Sink<Cfg>>;

template <class Cfg>
struct Sm90GroupedArgs {
  typename SinkFor<Cfg>::Args result;
  TensorMap a, b;  // with groups over m, b has five axes, of which the third counts groups
  Scales a_scales, b_scales;
  Schedule schedule;
  u64* counter;
};

// A block's shared memory, and what each role does with it.
template <class Cfg>
class Sm90Grouped {
  using Args = Sm90GroupedArgs<Cfg>;
  static constexpr int kRows = Cfg::kTileRows, kCols = Cfg::kTileCols, kStages = Cfg::kStages;
  static constexpr int kDepth = kStageDepth<typename Cfg::A>, kStepDepth = kStep<typename Cfg::A>;
  static constexpr int kSteps = kDepth / kStepDepth, kConsumerWarps = kRows / kFragmentRows;
  static constexpr int kFinishers = Cfg::kOverK || Cfg::kBlockScales ? 2 : 0;
  static constexpr int kPart = kScaleBlock;  // the columns that are promoted at a time
  static constexpr int kColsPerScale = Cfg::kColumnScales ? 1 : kScaleBlock;
  static_assert(kRows % kGroupRows == 0 && (kCols == kPart || kCols == 2 * kPart) && kStages > 1);
  static_assert(kCols >= Cfg::kHalves * kPart);

  struct Task : Work {
    float scale;
  };

  // A consumer's share of a stage.
  struct Operands {
    Descriptors<typename Cfg::A, Cfg::kADown, Cfg::kADown ? kDepth : kRows> a;
    Descriptors<typename Cfg::B, Cfg::kBDown, Cfg::kBDown ? kDepth : kCols> b[2];  // for each part
  };

  struct alignas(8) StageScales {
    float rows[Cfg::kBlockScales ? kRows : 2], cols[kCols / kColsPerScale];
  };

 public:
  TE_DEVICE void init(const Args& args) {
    ptx::tma_prefetch_map(&args.a);
    ptx::tma_prefetch_map(&args.b);
    task_ring_.init(1, 1 + kFinishers + kConsumerWarps);
    ring_.init(1, kConsumerWarps);
    finished_.init();
  }

  TE_DEVICE void support(const Args& args, int warp) {
    if (warp == 0) {
      load(args);
    } else if (warp == 1) {
      schedule(args);
    } else if constexpr (kFinishers > 0) {
      finish(args, warp - 2);
    }
  }

  TE_DEVICE void consume(const Args& args) {
    const int warp = ptx::uniform(threadIdx.x / kWarpSize - 4);
    u32 use = 0;
    each_task([&](const Task& task) {
      if (task.rows.begin + warp / 4 * kGroupRows >= task.rows.end) {
        each_stage(task, use, [&](int) {
          await_stage(use);
          ring_.release(use);
        });
        return;
      }
      const auto put = sinks_[warp].open(args.result, args.schedule, task, warp * kFragmentRows);
      Fragment<kCols> sums;
      if (task.k.end == 0) {
        sums = {};
      } else {
        sum(sums, task, use, warp);
      }
      put(sums);
    });
    sinks_[warp].await_free();
  }

 private:
  // ---- What all roles share

  template <class F>
  TE_DEVICE void each_task(F f) {
    for (u32 turn = 0;; ++turn) {
      task_ring_.await_full(turn);
      const Task& shared = tasks_[task_ring_.stage(turn)];
      const auto range = [](Range r) { return Range{ptx::uniform(r.begin), ptx::uniform(r.end)}; };
      const Task task{{ptx::uniform(shared.group), range(shared.rows), ptx::uniform(shared.col),
                       range(shared.k)},
                      shared.scale};
      task_ring_.release(turn);
      if (task.group < 0) return;
      f(task);
    }
  }

  // f(the stage's first k), as `use` counts on.
  template <class F>
  static TE_DEVICE void each_stage(const Work& work, u32& use, F f) {
    TE_ROLLED
    for (int k = first_stage<kDepth>(work.k); k < work.k.end; k += kDepth, ++use) f(k);
  }

  // Which of b's columns a tile has at `col`.
  static TE_DEVICE int column_of_b(const Args& args, const Work& work, int col) {
    constexpr u32 kHalf = kCols / Cfg::kHalves;
    return work.col + (Cfg::kHalves == 1 ? col : col / kHalf * args.schedule.n + col % kHalf);
  }

  // ---- The scheduler

  // A block's first tile has its own number, and every tile leads to one draw. So the number of
  // draws is known, and the last leaves the counter at zero.
  TE_DEVICE void schedule(const Args& args) {
    Scheduler<Cfg> scheduler(args.schedule);
    for (u32 turn = 0;; ++turn) {
      task_ring_.await_empty(turn);
      const bool draws = turn > 0 && lane_index() == 0;
      const int id =
          ptx::uniform(draws ? gridDim.x + ptx::atomic_add(args.counter, 1) : blockIdx.x);
      const Work work = scheduler.work(id);
      if (lane_index() == 0) {
        tasks_[task_ring_.stage(turn)] = {work,
                                          tile_scale<Cfg>(args.a_scales, args.b_scales, work)};
      }
      task_ring_.fill(turn);
      if (work.group >= 0) continue;
      if (draws && id == gridDim.x + scheduler.count() - 1) *args.counter = 0;
      return;
    }
  }

  // ---- The loader

  TE_DEVICE void load(const Args& args) {
    u32 use = 0;
    each_task([&](const Task& task) {
      each_stage(task, use, [&](int k) {
        ring_.await_empty(use);
        if (!ptx::elect_one()) return;
        u64* const full = ring_.expect(use, sizeof(a_[0]) + sizeof(b_[0]));
        const auto row = [&](int i) { return task.rows.begin + i; };
        const auto col = [&](int i) { return column_of_b(args, task, i); };
        request<Cfg::kADown, kRows, false>(a_[ring_.stage(use)], args.a, 0, row, k, full);
        request<Cfg::kBDown, kCols / Cfg::kHalves, !Cfg::kOverK>(b_[ring_.stage(use)], args.b,
                                                                 task.group, col, k, full);
      });
    });
  }

  // line(i) says where the tile's line i is in the matrix. Runs of kRun lines lie together there.
  template <bool kDown, int kRun, bool kGrouped, class Tile, class Line>
  static TE_DEVICE void request(Tile& tile, const TensorMap& map, int group, Line line, int k,
                                u64* full) {
    constexpr int kLines = sizeof(Tile) / kPanelRowBytes, kBox = kDown ? Tile::kPanelCols : kRun;
    TE_UNROLL
    for (int i = 0; i < kLines; i += kBox) {
      void* const box = kDown ? tile.panel[i / kBox] : tile.panel[0] + i * Tile::kPanelCols;
      const int row = kDown ? k : line(i), col = kDown ? line(i) : k;
      if constexpr (kGrouped) {
        ptx::tma_load_5d(box, &map, {0, 0, group, row, col}, full);
      } else {
        ptx::tma_load(box, &map, row, col, full);
      }
    }
  }

  // ---- The finishers, which take stages in turn so that one's reads of scales hide the other's

  TE_DEVICE void finish(const Args& args, int finisher) {
    u32 use = 0;
    each_task([&](const Task& task) {
      each_stage(task, use, [&](int k) {
        if (use % 2 != finisher) return;
        if constexpr (Cfg::kBlockScales) {
          fetch_scales(args, task, k, use);
        } else {
          ring_.await_empty(use);  // or the wait below might take an earlier use for this one
        }
        ring_.await_full(use);
        if constexpr (Cfg::kOverK) clear_edges(ring_.stage(use), within_stage<kDepth>(task.k, k));
        finished_.arrive(use);
      });
    });
  }

  TE_DEVICE void fetch_scales(const Args& args, const Work& work, int k, u32 use) {
    constexpr int kScales = kCols / kColsPerScale, kEach = ceil_div(kScales, kWarpSize);
    const int lane = lane_index();
    const auto rows = Floats<kRows / kWarpSize>::of([&](int i) {
      return args.a_scales.at(work.group, work.rows.begin + i * kWarpSize + lane, k);
    });
    const auto cols = Floats<kEach>::of([&](int i) {
      const int col = (i * kWarpSize + lane) % kScales * kColsPerScale;
      return args.b_scales.at(work.group, column_of_b(args, work, col), k);
    });
    ring_.await_empty(use);
    StageScales& scales = scales_[ring_.stage(use)];
    TE_UNROLL
    for (int i = 0; i < kRows / kWarpSize; ++i) scales.rows[i * kWarpSize + lane] = rows[i];
    TE_UNROLL
    for (int i = 0; i < kEach; ++i) {
      if (lane < kScales) scales.cols[i * kWarpSize + lane] = cols[i];
    }
  }

  TE_DEVICE void clear_edges(int stage, Range own) {
    const Range steps = steps_of(own);
    TE_ROLLED
    for (int side = 0; side < 2; ++side) {
      const Range others = side ? Range{own.end, steps.end * kStepDepth}
                                : Range{steps.begin * kStepDepth, own.begin};
      if (others.begin == others.end) continue;
      clear<Cfg::kADown>(a_[stage], others);
      clear<Cfg::kBDown>(b_[stage], others);
      ptx::fence_async_proxy();
    }
  }

  static TE_DEVICE Range steps_of(Range own) {
    return {int(u32(own.begin) / kStepDepth), int(u32(own.end + kStepDepth - 1) / kStepDepth)};
  }

  // ---- The consumers

  TE_DEVICE void await_stage(u32 use) { kFinishers ? finished_.await(use) : ring_.await_full(use); }

  template <bool kDown, class Tile>
  static TE_DEVICE auto lines_from(const Tile& tile, int line) {
    if constexpr (kDown) {
      return down(tile, line / Tile::kPanelCols);
    } else {
      return along(tile, line);
    }
  }

  TE_DEVICE Operands describe(u32 use, int warp, int first_step) const {
    const int stage = ring_.stage(use);
    const auto b = [&](int col) {
      return lines_from<Cfg::kBDown>(b_[stage], col).skipping(first_step);
    };
    return {lines_from<Cfg::kADown>(a_[stage], warp / 4 * kGroupRows).skipping(first_step),
            {b(0), b(kCols - kPart)}};
  }

  // The first stage has code of its own, so that the sums need no clearing, and so has a last one
  // that is cut short. A stage is described while the one before it is multiplied, which keeps
  // that arithmetic out of the gap between their matmuls.
  TE_DEVICE void sum(Fragment<kCols>& sums, const Task& task, u32& use, int warp) {
    const int start = first_stage<kDepth>(task.k);
    const Range first =
        Cfg::kOverK ? steps_of(within_stage<kDepth>(task.k, start)) : Range{0, kSteps};
    Operands next = describe(use, warp, first.begin);
    const auto describe_next = [&] { next = describe(use + 1, warp, 0); };
    int left = task.k.end - start;
    const auto move_on = [&] {
      ++use;
      if ((left -= kDepth) > 0) await_stage(use);
    };
    await_stage(use);
    add_stage<true>(sums, next, first.end - first.begin, task, use, warp, describe_next);
    TE_ROLLED
    for (move_on(); left > (Cfg::kOverK ? kDepth - kStepDepth : 0); move_on()) {
      add_stage<false>(sums, next, kSteps, task, use, warp, describe_next);
    }
    if (Cfg::kOverK && left > 0) {
      add_stage<false>(sums, next, lesser(ceil_div(left, kStepDepth), kSteps - 1), task, use++,
                       warp, [] {});
    }
    if constexpr (!Cfg::kPromotes) {
      await_matmuls<0>(sums);
      ring_.release(use - 1);
      if constexpr (Cfg::kScaled) sums.each([&](float& sum, int, int) { sum *= task.scale; });
    }
  }

  // Without promotion the tensor cores keep the sums, and each stage's matmul is queued behind the
  // last one's.
  template <bool kFirst, class F>
    requires(!Cfg::kPromotes)
  TE_DEVICE void add_stage(Fragment<kCols>& sums, Operands stage, int steps, const Task&, u32 use,
                           int, F meanwhile) {
    start_steps<kSteps, !kFirst>(steps, sums, stage.a, stage.b[0]);
    meanwhile();
    if constexpr (!kFirst) {
      await_matmuls<1>();
      ring_.release(use - 1);
    }
  }

  // With it, a stage's sums are scaled and added in float32. There are registers for one part of
  // them at a time, and while a consumer adds its part, the other's matmul keeps the tensor cores
  // busy.
  template <bool kFirst, class F>
    requires(Cfg::kPromotes)
  TE_DEVICE void add_stage(Fragment<kCols>& sums, Operands stage, int steps, const Task& task,
                           u32 use, int warp, F meanwhile) {
    const StageScales& scales = scales_[ring_.stage(use)];
    if constexpr (kFirst) sums = {};
    TE_UNROLL
    for (int col = 0; col < kCols; col += kPart) {
      const bool is_last = col + kPart == kCols;
      Fragment<kPart> partial;
      start_steps<kSteps, false>(steps, partial, stage.a, stage.b[col / kPart]);
      const auto rows = Floats<2>::of([&](int half) {
        if constexpr (!Cfg::kBlockScales) return task.scale;
        const float own = scales.rows[warp * kFragmentRows + partial.row(half)];
        return Cfg::kColumnScales ? own : own * scales.cols[col / kScaleBlock];
      });
      if (is_last) meanwhile();
      await_matmuls<0>(partial);
      if (is_last && !Cfg::kColumnScales) ring_.release(use);
      promote(sums, col, partial, rows, [&](int c) {
        return Cfg::kColumnScales ? widen(Pack<float, 2>::load(scales.cols + c)) : Floats<2>{1, 1};
      });
      // Unpinned, the additions may sink below the next matmul, which then needs other registers.
      TE_UNROLL
      for (int i = 0; i < kPart / 2; ++i) ptx::pin(sums[col / 2 + i]);
      if (is_last && Cfg::kColumnScales) ring_.release(use);
    }
  }

  OperandTile<typename Cfg::A, kRows, Cfg::kADown> a_[kStages];
  OperandTile<typename Cfg::B, kCols, Cfg::kBDown> b_[kStages];
  SinkFor<Cfg> sinks_[kConsumerWarps];
  StageScales scales_[kStages];
  Ring<kStages, Cfg::kBlockScales ? Reader::kThread : Reader::kWarp> ring_;
  Signal<kStages> finished_;
  Ring<2, Reader::kThread> task_ring_;
  Task tasks_[2];
};

template <class Cfg>
__global__ void __launch_bounds__(Cfg::kThreads, 1)
    grouped_sm90_gemm(const __grid_constant__ Sm90GroupedArgs<Cfg> args) {
  static_assert(sizeof(Sm90Grouped<Cfg>) <= Cfg::kSharedBytes);
  auto& block = *static_cast<Sm90Grouped<Cfg>*>(ptx::shared_memory());
  specialize_warpgroups<Cfg>([&] { block.init(args); },
                             [&] { block.support(args, ptx::uniform(threadIdx.x / kWarpSize)); },
                             [&](int) { block.consume(args); });
}

}  // namespace te
