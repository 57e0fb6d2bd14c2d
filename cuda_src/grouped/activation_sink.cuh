// An epilogue that takes a gated activation, or its gradient, of a warp's 16 rows of sums.
//
//   forward   the sums are x, whose halves a and b share the tile; the values are w F(a) G(b)
//   backward  the sums are dy, and x is read; the values are w da and w db
//
// w is the row's weight. The sums are first rounded as a plain GEMM would store them, and the
// arithmetic is the tile kernel's own, so the values are those of the two kernels in a row.
//
// The rounded sums pass through shared memory, which turns a lane's pairs of columns into whole
// vectors. Every access to global memory then fills its sectors, and a quad has one block of a row.
#pragma once

#include "activation/transforms.cuh"
#include "grouped/scales.cuh"
#include "mma/shared_tile.cuh"
#include "scaling/rules.cuh"
#include "scaling/scale_grid.cuh"

namespace te {

// What becomes of the values: 16 bits, or FP8 with a scale for each 1 x 128 block.
enum class Emit { kPlain, kBlocks };

template <class Cfg>
class ActivationSink {
  using T = typename Cfg::Result;
  using Output = typename Cfg::Output;
  using Transform = Select<Cfg::kBackward, typename Cfg::Gradient, typename Cfg::Function>;
  static constexpr int kParts = Transform::kParts, kQuad = 4, kPerVector = kVectorBytes / sizeof(T);
  static constexpr int kPanelCols = kPanelRowBytes / sizeof(T);
  static constexpr int kVectors = kScaleBlock / kPerVector / kQuad;
  static_assert(sizeof(T) == 2 && Cfg::kHalves == (Cfg::kBackward ? 1 : 2));

  // A lane's share of one block of one row.
  struct Line {
    VectorOf<T> vector[kVectors];
  };

  // The lines of a and b.
  struct Halves {
    Line half[2];
  };

 public:
  // All are dense. The schedule's n is the width of a half, and a multiple of 128.
  struct Args {
    T* sums;     // if Cfg::kKeepsSums
    const T* x;  // backward
    Output* values;
    ScaleGrid scales;
    ScaleOptions scale_options;
    float* dots;           // if Cfg::kDots, [n / 128, m]: each block's sum of dy F(a) G(b)
    const float* weights;  // null stands for ones
    ActivationOptions activation;
  };

  // Gives what takes the warp's sums. The weights are on their way while those are made.
  TE_DEVICE auto open(const Args& args, const Schedule& shape, const Work& work, int row) {
    const Range rows{work.rows.begin + row + lane_index() / kQuad, work.rows.end};
    const auto weights = Floats<2>::of([&](int half) {
      const int own = rows.begin + 8 * half;
      return args.weights && own < rows.end ? args.weights[own] : 1;
    });
    return [this, &args, &shape, &work, row, weights](const Fragment<Cfg::kTileCols>& sums) {
      if (work.rows.begin + row < work.rows.end) put(args, shape, work, row, weights, sums);
    };
  }

  TE_DEVICE void await_free() {}

 private:
  // Odd rows take the two halves of a panel in the other order, which spreads the banks.
  static TE_DEVICE int col_of(int vector) {
    const int place = lane_index() % kQuad + (vector % 2 ^ lane_index() / kQuad % 2) * kQuad;
    return vector / 2 * kPanelCols + place * kPerVector;
  }

  // A step is one block of the lane's upper or lower row. x is read a step ahead.
  TE_DEVICE void put(const Args& args, const Schedule& shape, const Work& work, int top,
                     Floats<2> weights, const Fragment<Cfg::kTileCols>& sums) {
    constexpr int kSteps = 2 * Cfg::kTileCols / Cfg::kHalves / kScaleBlock;
    const int first_row = work.rows.begin + top + lane_index() / kQuad;
    const auto place = [&](int step) {
      const int row = first_row + step % 2 * 8, col = work.col + step / 2 * kScaleBlock;
      return Place{row, col, row < work.rows.end && col < shape.n};
    };
    Halves next = read_x(args, shape, place(0));
    Line lines[Cfg::kTileCols / kScaleBlock][2];
    round(lines, sums);
    TE_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      const Line& own = lines[step / 2][step % 2];
      const Halves x = Cfg::kBackward ? next : Halves{own, lines[Cfg::kHalves - 1][step % 2]};
      if (step + 1 < kSteps) next = read_x(args, shape, place(step + 1));
      if constexpr (Cfg::kKeepsSums) {
        TE_UNROLL
        for (int half = 0; half < Cfg::kHalves; ++half) {
          const Line& line = Cfg::kBackward ? own : x.half[half];
          store<Cfg::kHalves>(args.sums, shape, place(step), half,
                              [&](int v) { return line.vector[v]; });
        }
      }
      activate(args, shape, place(step), x, own, weights[step % 2]);
    }
  }

  template <int kBlocks>
  TE_DEVICE void round(Line (&lines)[kBlocks][2], const Fragment<Cfg::kTileCols>& sums) {
    TE_UNROLL
    for (int col = 0; col < Cfg::kTileCols; col += kPanelCols) {
      auto& panel = panels_[col / kPanelCols % Cfg::kSinkPanels];
      panel.store(0, to_operand<T>(columns<kPanelCols>(sums, col)));
      ptx::sync_warp();
      TE_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int half = i / 2, v = i % 2;
        lines[col / kScaleBlock][half].vector[col / kPanelCols % 2 * 2 + v] =
            VectorOf<T>::load(panel.at(0, 0, sums.row(half), col_of(v) / kPerVector));
      }
      ptx::sync_warp();
    }
  }

  // Of a line. Lanes outside the result compute too, for the shuffles, and touch no memory.
  struct Place {
    int row, col;
    bool inside;

    // In a matrix of kCount halves.
    template <int kCount>
    TE_DEVICE i64 offset(const Schedule& shape, int half) const {
      return (i64{row} * kCount + half) * shape.n + col;
    }
  };

  static TE_DEVICE Halves read_x(const Args& args, const Schedule& shape, Place place) {
    Halves x{};
    if (Cfg::kBackward && place.inside) {
      TE_UNROLL
      for (int i = 0; i < 2 * kVectors; ++i) {
        const int v = i / 2, half = i % 2;
        const T* const line = args.x + place.template offset<2>(shape, half);
        x.half[half].vector[v] = VectorOf<T>::load(line + col_of(v));
      }
    }
    return x;
  }

  // pack(v) gives the line's vector v.
  template <int kCount, class Element, class F>
  static TE_DEVICE void store(Element* matrix, const Schedule& shape, Place place, int half,
                              F pack) {
    Element* const line = matrix + place.template offset<kCount>(shape, half);
    TE_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      if (const auto value = pack(v); place.inside) value.store(line + col_of(v));
    }
  }

  static TE_DEVICE void activate(const Args& args, const Schedule& shape, Place place,
                                 const Halves& x, const Line& dy, float weight) {
    const Transform transform{{args.activation}};
    const typename Cfg::Function function{{args.activation}};
    Line held[kParts];
    float amax[kParts] = {}, dot = 0;
    TE_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const auto a = widen(x.half[0].vector[v]), b = widen(x.half[1].vector[v]);
      const auto gradient = widen(dy.vector[v]);
      Floats<kPerVector> values[kParts];
      TE_UNROLL
      for (int c = 0; c < kPerVector; ++c) {
        const float in[] = {a[c], b[c], gradient[c]};
        float out[kParts], y;
        transform.apply(in, out, 0, 0);
        function.apply(in, &y, 0, 0);
        dot = fmaf(y, gradient[c], dot);
        TE_UNROLL
        for (int part = 0; part < kParts; ++part) values[part][c] = out[part] * weight;
      }
      TE_UNROLL
      for (int part = 0; part < kParts; ++part) {
        held[part].vector[v] = narrow<T>(values[part]);
        amax[part] = fmaxf(amax[part], values[part].fold(MaxMagnitude()));
      }
    }
    if constexpr (Cfg::kDots) {
      dot = across_quad(dot, Sum());
      const i64 index = i64{place.col / kScaleBlock} * shape.m + place.row;
      if (place.inside && lane_index() % kQuad == 0) args.dots[index] = dot;
    }
    TE_UNROLL
    for (int part = 0; part < kParts; ++part) {
      if constexpr (Cfg::kEmit == Emit::kBlocks) {
        cast(args, shape, place, part, held[part], across_quad(amax[part], Max()));
      } else {
        store<kParts>(args.values, shape, place, part, [&](int v) { return held[part].vector[v]; });
      }
    }
  }

  // As in the tile kernel, a block is scaled from values that were rounded to T. Rounding keeps
  // their order, so their amax is the rounded amax.
  static TE_DEVICE void cast(const Args& args, const Schedule& shape, Place place, int part,
                             const Line& line, float amax) {
    const float rounded = rounded_to<T>(amax);
    const auto scale = block_scale<Output, Scaling::kBlock, T>(rounded, args.scale_options);
    store<kParts>(args.values, shape, place, part,
                  [&](int v) { return narrow<Output>(widen(line.vector[v]) * scale.factor); });
    if (place.inside && lane_index() % kQuad == 0) {
      const u32 block = (u32(part) * shape.n + place.col) / kScaleBlock;
      args.scales.template at<float, false, true>(place.row, block) = scale.inverse;
    }
  }

  SharedTile<T, kFragmentRows, kPanelCols> panels_[Cfg::kSinkPanels];
};

}  // namespace te
