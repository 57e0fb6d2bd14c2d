// Sources bring each thread its patch of every input, with zeros past the matrix's edges.
//
//   request(args, tile)      at most kStages tiles ahead, once every thread has released its place
//   await(args, tile, top)   after which row(input, r) gives that tile's patch, from its row `top`
//   release(tile)            when this thread has read it
//
// Only RegisterSource can give a patch in several batches of kBatchRows. For the others `top` is 0.
#pragma once

#include "common/axes.cuh"
#include "common/unaligned.cuh"
#include "tile/geometry.cuh"

namespace te {

enum class Load {
  kTma,       // whole tiles, through a ring in shared memory
  kAligned,   // rows that start and end on pack boundaries
  kShifted,   // contiguous rows at any address
  kGathered,  // any strides
  kIndexed,   // aligned rows, each from where an index says
};

// Loads straight into registers. The SM's other blocks hide the wait.
template <class Cfg, int kInputs>
class RegisterSource {
  using G = Geometry<Cfg>;
  using T = typename Cfg::Input;
  using Row = Pack<T, kPatchCols>;
  using Rows = Patch<T, Cfg::kBatchRows>;

 public:
  struct Input {
    const T* data;
    Axes<Cfg::kRank> rows, cols;
    int rows_in_order;  // evenly spaced upwards, at least two packs apart
  };
  struct Shared {};

  template <class Args>
  TE_DEVICE RegisterSource(const Args&, Shared&, const Strip<Cfg>& strip) : strip_(strip) {}

  template <class Args>
  TE_DEVICE void request(const Args&, int) {}

  template <class Args>
  TE_DEVICE void await(const Args& args, int tile, int top) {
    const Corner corner = strip_.corner(tile);
    const i64 row = corner.row + G::row() + top, col = corner.col + G::col();
    // How much of the matrix lies from the patch on; either may be negative.
    const int cols = lesser<i64>(args.cols - col, 2 * kPatchCols);
    const int rows = cols > 0 ? lesser<i64>(args.rows - row, Cfg::kBatchRows) : 0;
    // A shifted load reads up to a pack too much on either side, which must be the array's memory.
    bool mid_matrix = row > 0 && row + Cfg::kBatchRows < args.rows;
    for (const Input& input : args.inputs) mid_matrix &= input.rows_in_order;
    const bool mid_row = col > 0 && cols == 2 * kPatchCols;
    if (Cfg::kLoad == Load::kShifted && rows == Cfg::kBatchRows && (mid_matrix || mid_row)) {
      return load_shifted(args.inputs, row, col, cols);
    }
    if constexpr (Cfg::kLoad == Load::kAligned) {
      TE_UNROLL
      for (int i = 0; i < kInputs; ++i) patch_[i] = load_aligned(args.inputs[i], row, col, rows);
    } else {
      // The inputs share one copy of the gather: each enters at the end, and the rest move up.
      TE_UNROLL
      for (Rows& patch : patch_) patch = {};
      TE_ROLLED
      for (const Input& input : args.inputs) {
        TE_UNROLL
        for (int i = 1; i < kInputs; ++i) patch_[i - 1] = patch_[i];
        patch_[kInputs - 1] = gather(input, row, col, rows, cols);
      }
    }
  }

  TE_DEVICE Row row(int input, int r) const { return patch_[input].row[r]; }
  TE_DEVICE void release(int) {}

 private:
  static TE_DEVICE Rows load_aligned(const Input& input, i64 row, i64 col, int rows) {
    Rows patch{};
    TE_UNROLL
    for (int r = 0; r < Cfg::kBatchRows; ++r) {
      const T* address = input.data + input.rows.offset(row + r) + col;
      if (r < rows) patch.row[r] = Row::load(address);
    }
    return patch;
  }

  // The aligned front of every pack is requested first. What each still lacks is the front of its
  // neighbour's, and so is in L1 by then.
  TE_DEVICE void load_shifted(const Input (&inputs)[kInputs], i64 row, i64 col, int cols) {
    const auto each_row = [&](auto f) {
      TE_UNROLL
      for (int i = 0; i < kInputs; ++i) {
        const Axes<Cfg::kRank>& rows = inputs[i].rows;
        const T* line = inputs[i].data + rows.offset(row) + col;
        TE_UNROLL
        for (int r = 0; r < Cfg::kBatchRows; ++r) {
          f(patch_[i].row[r], Unaligned<Row>(line));
          line +=
              Cfg::kRank == 1 ? rows.stride[0] : rows.offset(row + r + 1) - rows.offset(row + r);
        }
      }
    };
    each_row([](Row& pack, Unaligned<Row> at) { pack = at.front(); });
    u32 low_bits = 0;
    TE_UNROLL
    for (const Input& input : inputs) {
      low_bits |= reinterpret_cast<u64>(input.data);
      TE_UNROLL
      for (const i64 stride : input.rows.stride) low_bits |= stride * sizeof(T);
    }
    // The branch also keeps the assembler from waiting for some fronts before it requests the rest.
    if (low_bits % alignof(Row))
      each_row([](Row& pack, Unaligned<Row> at) { pack = at.complete(pack); });
    if (cols >= kPatchCols) return;
    Row ones;
    TE_UNROLL
    for (u32& word : ones.word) word = ~0u;
    const Row mask = keep_first(ones, cols);
    TE_UNROLL
    for (Rows& patch : patch_) {
      TE_UNROLL
      for (Row& pack : patch.row) {
        TE_UNROLL
        for (int w = 0; w < Row::kWords; ++w) pack.word[w] &= mask.word[w];
      }
    }
  }

  // One column at a time. Unrolled further, this would be most of the compile time.
  static TE_DEVICE Rows gather(const Input& input, i64 row, i64 col, int rows, int cols) {
    Rows patch{};
    if (rows <= 0) return patch;
    const T* line[Cfg::kBatchRows];
    TE_UNROLL
    for (int r = 0; r < Cfg::kBatchRows; ++r) line[r] = input.data + input.rows.offset(row + r);
#pragma unroll 1
    for (int c = 0; c < kPatchCols; ++c) {
      const i64 offset = input.cols.offset(col + c);
      TE_UNROLL
      for (int r = 0; r < Cfg::kBatchRows; ++r) {
        shift_in(patch.row[r], r < rows && c < cols ? line[r][offset] : T{});
      }
    }
    return patch;
  }

  const Strip<Cfg> strip_;
  Rows patch_[kInputs];
};

// Like RegisterSource, for one input whose rows are padded with zeros to whole packs.
template <class Cfg>
class IndexedSource {
  using G = Geometry<Cfg>;
  using T = typename Cfg::Input;
  using Row = Pack<T, kPatchCols>;

 public:
  struct Input {
    const T* data;
    i64 pitch;
    const int* index;  // negative for a row of zeros
  };
  struct Shared {};

  template <class Args>
  TE_DEVICE IndexedSource(const Args&, Shared&, const Strip<Cfg>& strip) : strip_(strip) {}

  template <class Args>
  TE_DEVICE void request(const Args&, int) {}

  template <class Args>
  TE_DEVICE void await(const Args& args, int tile, int) {
    const Input& input = args.inputs[0];
    const Corner corner = strip_.corner(tile);
    const i64 row = corner.row + G::row(), col = corner.col + G::col();
    const int rows = col < args.cols ? lesser<i64>(args.rows - row, Cfg::kPatchRows) : 0;
    int from[Cfg::kPatchRows];
    TE_UNROLL
    for (int r = 0; r < Cfg::kPatchRows; ++r) from[r] = r < rows ? input.index[row + r] : -1;
    patch_ = {};
    TE_UNROLL
    for (int r = 0; r < Cfg::kPatchRows; ++r) {
      if (from[r] >= 0) patch_.row[r] = Row::load(input.data + from[r] * input.pitch + col);
    }
  }

  TE_DEVICE Row row(int, int r) const { return patch_.row[r]; }
  TE_DEVICE void release(int) {}

 private:
  const Strip<Cfg> strip_;
  Patch<T, Cfg::kPatchRows> patch_;
};

template <class Cfg, int kInputs>
class TmaSource;

#if TE_HAS_TMA

// Thread 0 keeps kStages tiles in flight. An mbarrier says when a stage is full; the kernel's own
// block barrier says when it is free again.
template <class Cfg, int kInputs>
class TmaSource {
  using G = Geometry<Cfg>;
  using Row = Pack<typename Cfg::Input, kPatchCols>;

 public:
  using Input = TensorMap;
  struct alignas(128) Shared {
    Row stage[Cfg::kStages][kInputs][Cfg::kTileRows][G::kAcross];
    u64 full[Cfg::kStages];
  };

  // Touches no global memory, so it can run while the grid ahead is finishing.
  template <class Args>
  TE_DEVICE TmaSource(const Args& args, Shared& shared, const Strip<Cfg>& strip)
      : shared_(shared), strip_(strip) {
    if (threadIdx.x == 0 && strip.tiles > 0) {
      for (const TensorMap& map : args.inputs) ptx::tma_prefetch_map(&map);
      for (u64& barrier : shared.full) ptx::mbarrier_init(&barrier, 1);
      ptx::fence_async_proxy();
    }
    ptx::sync_block();
  }

  template <class Args>
  TE_DEVICE void request(const Args& args, int tile) {
    if (threadIdx.x != 0 || tile >= strip_.tiles) return;
    const u32 stage = u32(tile) % Cfg::kStages;
    const Corner corner = strip_.corner(tile);
    ptx::mbarrier_arrive_expecting(&shared_.full[stage], sizeof(shared_.stage[0]));
    TE_UNROLL
    for (int i = 0; i < kInputs; ++i) {
      ptx::tma_load(shared_.stage[stage][i], &args.inputs[i], corner.row, corner.col,
                    &shared_.full[stage]);
    }
  }

  template <class Args>
  TE_DEVICE void await(const Args&, u32 tile, int) {
    stage_ = tile % Cfg::kStages;
    while (!ptx::mbarrier_try_wait(&shared_.full[stage_], tile / Cfg::kStages % 2)) {
    }
  }

  TE_DEVICE Row row(int input, int r) const {
    return shared_.stage[stage_][input][G::row() + r][G::across()];
  }

  // A block barrier alone is not enough: reads can still be queued behind global stores when it
  // opens, and the refill would overtake them.
  TE_DEVICE void release(int tile) {
    if (tile + Cfg::kStages < strip_.tiles) ptx::fence_async_proxy();
  }

 private:
  Shared& shared_;
  const Strip<Cfg> strip_;
  u32 stage_;
};

#endif

template <class Cfg, int kInputs>
using SourceFor =
    Select<Cfg::kLoad == Load::kTma, TmaSource<Cfg, kInputs>,
           Select<Cfg::kLoad == Load::kIndexed, IndexedSource<Cfg>, RegisterSource<Cfg, kInputs>>>;

}  // namespace te
