// In the backward pass a tile of keys meets the queries of every head in its group. With few heads
// of keys, those long walks would leave most SMs idle, so the group is cut into parts. The
// scheduler counts each part as a head of keys of its own. A part leaves its dk and dv in float32,
// and backward_finish.cu adds the parts in order.
#pragma once

#include "attention/heads.cuh"
#include "attention/query_sums.cuh"

namespace te {

template <class Cfg>
struct GroupSplit {
  static constexpr int kRun = 4;  // floats, which a lane moves at a time

  Heads<float> parts;  // a row has dk and then dv, in the order of a quad's registers
  int count;           // with 1 there are no parts

  TE_DEVICE int key_head(const Work& part) const { return part.head / count; }

  // 16 rows from `key` on.
  template <int kCols>
  TE_DEVICE void store(const Work& part, int key, int col, const Fragment<kCols>& sums,
                       float factor) const {
    each_run<kCols>(part, part.head, key, col, [&](float* run, int half, int first) {
      narrow<float>(Floats<kRun>::of([&](int i) {
        return sums.at(half, first + i) * factor;
      })).store(run);
    });
  }

  // `work` has a real head of keys.
  TE_DEVICE Fragment<kPieceCols> total(const Work& work, int key, int col) const {
    Fragment<kPieceCols> sum{};
    for (int head = work.head * count; head < (work.head + 1) * count; ++head) {
      each_run<kPieceCols>(work, head, key, col, [&](const float* run, int half, int first) {
        const auto more = Pack<float, kRun>::load(run);
        TE_UNROLL
        for (int i = 0; i < kRun; ++i) sum.at(half, first + i) += more[i];
      });
    }
    return sum;
  }

 private:
  // f(a run of this lane, the fragment's half, the run's first element in that half)
  template <int kCols, class F>
  TE_DEVICE void each_run(const Work& work, int head, int key, int col, F f) const {
    const Rows<float> rows = parts.rows(work.sequence, work.keys, head, key);
    TE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = Fragment<kCols>::row(half);
      if (row >= rows.count) return;
      float* const line = rows.first + row * rows.stride + col + lane_index() % 4 * kRun;
      TE_UNROLL
      for (int i = 0; i < Fragment<kCols>::kPerRow; i += kRun) f(line + 4 * i, half, i);
    }
  }
};

}  // namespace te
