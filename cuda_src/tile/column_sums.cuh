// The column sums of one strip, in a fixed order. common/sum_rows.cu adds up the strips.
#pragma once

#include "common/convert.cuh"
#include "tile/geometry.cuh"

namespace te {

template <class Cfg, int kParts>
class ColumnSums {
  using G = Geometry<Cfg>;

 public:
  struct alignas(kVectorBytes) Shared {
    float sum[kParts][G::kDown][Cfg::kTileCols];
  };

  TE_DEVICE void add(int part, const Floats<kPatchCols>& v) { sum_[part] = sum_[part] + v; }

  // A block barrier goes between these two.
  TE_DEVICE void offer(Shared& shared) const {
    TE_UNROLL
    for (int part = 0; part < kParts; ++part) {
      narrow<float>(sum_[part]).store(&shared.sum[part][G::down()][G::col()]);
    }
  }

  // `sums` is [strips, kParts, cols].
  static TE_DEVICE void publish(const Shared& shared, float* sums, i64 cols,
                                const Strip<Cfg>& strip) {
    for (u32 i = threadIdx.x; i < kParts * Cfg::kTileCols; i += G::kThreads) {
      const int part = i / Cfg::kTileCols, c = i % Cfg::kTileCols;
      float total = 0;
      TE_UNROLL
      for (int down = 0; down < G::kDown; ++down) total += shared.sum[part][down][c];
      const i64 col = strip.first.col + c;
      const i64 line = i64{strip.index} * kParts + part;
      if (col < cols && strip.tiles > 0) sums[line * cols + col] = total;
    }
  }

 private:
  Floats<kPatchCols> sum_[kParts]{};
};

}  // namespace te
