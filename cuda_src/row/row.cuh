// One thread's share of a row. Norms and softmaxes are written as passes over it, and Cfg decides
// who holds the row:
//
//   kLanes < 32     several rows to a warp
//   kLanes >= 32    a warp, or several; a block has kRows rows
//   kCluster > 1    each block of a cluster has one stretch of the row
//   kChunks == 0    no one: the row is streamed, and each pass reads it again
//
// A thread has chunks of kVector adjacent elements, kLanes chunks apart.
#pragma once

#include "common/axes.cuh"
#include "common/convert.cuh"

namespace te {

// A matrix whose columns are contiguous, unless Cfg::kStrided.
template <class T, int kRank>
struct Operand {
  const T* data;
  Axes<kRank> rows;
  i64 col_stride;
};

template <class Cfg>
class Row {
 public:
  static constexpr int kVector = Cfg::kVector;
  static constexpr int kThreads = Cfg::kLanes * Cfg::kRows;
  static constexpr int kStep = Cfg::kLanes * kVector;
  static constexpr bool kStreams = Cfg::kChunks == 0;
  // Whether every chunk of every thread is within the width.
  static constexpr bool kFull =
      !kStreams && !Cfg::kSkews && Cfg::kCluster * Cfg::kChunks * kStep == Cfg::kLeastCols;
  static_assert(!Cfg::kSkews || kStep >= kWarpSize);
  static_assert(kThreads % kWarpSize == 0 && (!kStreams || Cfg::kCluster == 1));

  using Values = Floats<kVector>;
  using Col = Select<kStreams, i64, int>;
  template <class T>
  using Chunk = Pack<T, kVector>;

  // Where a chunk is. All threads visit as many, so that passes may shuffle; those past the row's
  // ends load zeros and store nothing.
  struct Place {
    int chunk;
    Col col;
    bool in_width;
    bool inside;  // and in a live row
  };

  // Clusters take groups of kRows rows in turn.
  static TE_DEVICE i64 first_group() { return blockIdx.x / Cfg::kCluster; }
  static TE_DEVICE i64 group_step() { return gridDim.x / Cfg::kCluster; }
  static TE_DEVICE int slot() { return Cfg::kRows == 1 ? 0 : threadIdx.x / Cfg::kLanes; }
  static TE_DEVICE i64 index_in(i64 group) { return group * Cfg::kRows + slot(); }

  // Row `index` of a rows x cols matrix; past the last one, nothing is inside.
  TE_DEVICE Row(i64 index, i64 rows, i64 cols)
      : index(index), cols(Cfg::kCols ? Cfg::kCols : cols), live(index < rows) {
    const int rank = blockIdx.x % Cfg::kCluster, lane = threadIdx.x % Cfg::kLanes;
    first_ = rank * Cfg::kChunks * kStep + lane * kVector;
    leads = live && first_ == 0;
    // Starting early makes each warp's stores to a dense matrix whole sectors.
    if constexpr (Cfg::kSkews) first_ -= u32(index) * u32(this->cols) % kWarpSize;
  }

  const i64 index;
  const Col cols;
  const bool live;
  bool leads;  // the one thread that writes the row's scalars

  template <class F>
  TE_DEVICE void each(F f) const {
    if constexpr (kStreams) {
#pragma unroll 4
      for (i64 start = 0; start < cols + Cfg::kSkews * kWarpSize; start += kStep) {
        f(place(0, start + first_));
      }
    } else {
      TE_UNROLL
      for (int chunk = 0; chunk < Cfg::kChunks; ++chunk) f(place(chunk, first_ + chunk * kStep));
    }
  }

  // A function of the place that gives what `f` does: from registers, where f has been evaluated
  // once for every chunk, or in a streamed row by calling it again.
  template <class F>
  TE_DEVICE auto keep(F f) const {
    if constexpr (kStreams) {
      return f;
    } else {
      Kept<decltype(f(Place{}))> kept;
      each([&](Place at) { kept.chunk[at.chunk] = f(at); });
      return kept;
    }
  }

  // A function of the place that loads this row of `operand`: all, or what is before `limit`.
  template <bool kWhole, class T, int kRank>
  TE_DEVICE auto reader(const Operand<T, kRank>& operand, Col limit) const {
    const T* const line = operand.data + operand.rows.offset(index);
    const i64 stride = Cfg::kStrided ? operand.col_stride : 1;
    return [=](Place at) {
      const bool wanted = at.inside && (kWhole || at.col < limit);
      return wanted ? Chunk<T>::load(line + at.col * stride) : Chunk<T>{};
    };
  }

  // Issues all of the row's loads at once, and keeps them packed.
  template <class T, int kRank>
  TE_DEVICE auto load(const Operand<T, kRank>& operand) const {
    return keep(reader<true>(operand, cols));
  }

  // A chunk of a vector that every row uses.
  template <class T>
  static TE_DEVICE Chunk<T> weight(const Operand<T, 1>& vector, Place at) {
    const i64 stride = Cfg::kStrided ? vector.col_stride : 1;
    return at.in_width ? Chunk<T>::load(vector.data + at.col * stride) : Chunk<T>{};
  }

  // Writes this row of a dense matrix.
  template <class T, class F>
  TE_DEVICE void store(T* matrix, F chunks) const {
    T* const line = matrix + index * cols;
    each([&](Place at) {
      const Chunk<T> chunk = chunks(at);
      if (at.inside) chunk.store(line + at.col);
    });
  }

 private:
  template <class T>
  struct Kept {
    T chunk[greater(Cfg::kChunks, 1)];
    TE_DEVICE T operator()(Place at) const { return chunk[at.chunk]; }
  };

  TE_DEVICE Place place(int chunk, Col col) const {
    // Most chunks are known to be within any width that this kernel serves.
    const int last_rank_chunk = (Cfg::kCluster - 1) * Cfg::kChunks + chunk;
    const bool early = !kStreams && (last_rank_chunk + 1) * kStep <= Cfg::kLeastCols;
    const bool in_width = (!Cfg::kSkews || chunk > 0 || col >= 0) && (early || col < cols);
    return {chunk, col, in_width, in_width && live};
  }

  int first_;
};

// Widens kept chunks for a later pass. Left to itself the assembler would hold the floats of the
// first pass, in twice the registers. So each pass sees the words through a zero of its own, which
// the assembler cannot tell is zero: `unpack = {}` begins a pass, also for lambdas that refer to
// it. All lanes must construct it together.
class Unpacker {
  u32 zero_ = bit_cast<u32>(ptx::shuffle_xor(bit_cast<float>(threadIdx.y), 1));

 public:
  template <class T, int kCount>
  TE_DEVICE Floats<kCount> operator()(Pack<T, kCount> chunk) const {
    if constexpr (kSame<T, bf16> && kCount > 1) {  // here the zero costs no instruction
      const u32 shift = zero_ + 0x10000, mask = zero_ + 0xffff0000;
      return Floats<kCount>::of([&](int i) {
        return bit_cast<float>(i % 2 ? chunk.word[i / 2] & mask : chunk.word[i / 2] * shift);
      });
    } else {
      TE_UNROLL
      for (u32& word : chunk.word) word ^= sizeof(T) < 4 && kCount > 1 ? zero_ : 0;
      return widen(chunk);
    }
  }
};

}  // namespace te
