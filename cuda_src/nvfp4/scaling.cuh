// NVFP4 as scaling policies of the tile kernel. They store their own results.
//
// The tile's values stop in shared memory, from where one thread takes a whole block, along a row
// or down a column. So the Hadamard transform and a block's maximum need no shuffle, neighbouring
// lanes write neighbouring bytes of either copy, and the long arithmetic is in loops that are small
// enough for the instruction cache.
#pragma once

#include "common/ptx_matrix.cuh"
#include "nvfp4/rounding.cuh"
#include "scaling/measured.cuh"
#include "tile/block_scaling.cuh"
#include "tile/sinks.cuh"

namespace te::nvfp4 {

// A line is a row of a copy, as it is stored. Four lanes share one, and take its blocks in turn.
template <class Cfg, bool kColwise>
struct Lines {
  static constexpr int kLanes = 4;
  static constexpr int kCount = kColwise ? Cfg::kTileCols : Cfg::kTileRows;
  static constexpr int kAtOnce = Geometry<Cfg>::kThreads / kLanes;
  static constexpr int kBlocks = (kColwise ? Cfg::kTileRows : Cfg::kTileCols) / kBlock;
  static constexpr int kTurns = kBlocks / kLanes;
  static_assert(kCount % kAtOnce == 0 && kAtOnce % kBlock == 0 && kBlocks % kLanes == 0);

  // This thread's line among those that are taken at once, and its block of that line.
  static TE_DEVICE u32 line() { return threadIdx.x / kLanes; }
  static TE_DEVICE u32 block(int turn) { return threadIdx.x % kLanes + turn * kLanes; }
};

template <class Cfg>
class SharedTile {
  using G = Geometry<Cfg>;
  using T = typename Cfg::Held;
  // The padding gives other banks to two neighbouring rows in each of four bands of 16.
  static constexpr int kPerVector = kVectorBytes / sizeof(T), kPitch = Cfg::kTileCols + kPerVector;
  static constexpr int kBandPitch = kBlock * kPitch + 32 / sizeof(T);

  alignas(kVectorBytes) T values_[Cfg::kTileRows / kBlock * kBandPitch];

  TE_DEVICE const T* band(u32 index) const { return values_ + index * kBandPitch; }

 public:
  TE_DEVICE void put(const Patch<T, Cfg::kPatchRows>& patch) {
    T* const corner =
        values_ + G::row() / kBlock * kBandPitch + G::row() % kBlock * kPitch + G::col();
    TE_UNROLL
    for (int r = 0; r < Cfg::kPatchRows; ++r) patch.row[r].store(corner + r * kPitch);
  }

  // This thread's block of the lines from `first` on. Every lane must make the call.
  template <bool kColwise>
  TE_DEVICE Block<T> take(u32 first, int turn) const {
    using L = Lines<Cfg, kColwise>;
    Block<T> x;
    if constexpr (!kColwise) {
      const T* const own =
          band(L::line() / kBlock) + L::line() % kBlock * kPitch + L::block(0) * kBlock;
      x = Block<T>::load(own + first / kBlock * kBandPitch + turn * L::kLanes * kBlock);
    } else if constexpr (sizeof(T) == 4) {
      const T* const top = band(L::block(turn)) + first + L::line();
      x = narrow<T>(Values::of([&](int r) { return top[r * kPitch]; }));
    } else {
      // Each 8 x 8 matrix has two rows of each of four bands, so its transpose gives a lane a pair.
      const u32 lane = threadIdx.x % kWarpSize, row = lane / 8 * 2 + lane % 2;
      const T* const top = band(turn * L::kLanes + lane % 8 / 2) + first + L::line() / 8 * 8;
      TE_UNROLL
      for (int half = 0; half < 2; ++half) {
        const VectorOf<T> pairs = ptx::load_blocks<true>(top + (8 * half + row) * kPitch);
        TE_UNROLL
        for (int w = 0; w < pairs.kWords; ++w) x.word[half * pairs.kWords + w] = pairs.word[w];
      }
    }
    return x;
  }
};

// The pass before a cast with the Hadamard transform. It measures the rotated columns, while the
// kernel's own amax is that of the values.
template <class Cfg, int kParts>
class RotatedAmax : public HoldsRounded<Cfg> {
  using Largest = Amax<Geometry<Cfg>::kThreads>;

 public:
  using Tensor = MeasuredArgs;
  struct Shared {
    SharedTile<Cfg> tile[kParts];
    typename Largest::Shared largest;
  };

  template <class Args>
  TE_DEVICE RotatedAmax(const Args&, Shared& shared) : shared_(shared) {}

  TE_DEVICE void offer(int part, const typename HoldsRounded<Cfg>::Held& patch) {
    shared_.tile[part].put(patch);
  }

  template <class Args>
  TE_DEVICE void settle(const Args& args, Corner) {
    Largest largest;
    TE_ROLLED
    for (const SharedTile<Cfg>& tile : shared_.tile) {
      using L = Lines<Cfg, true>;
      TE_ROLLED
      for (u32 first = 0; first < L::kCount; first += L::kAtOnce) {
        TE_UNROLL
        for (int turn = 0; turn < L::kTurns; ++turn) {
          largest.add(rotated_peaks(tile.template take<true>(first, turn)));
        }
      }
    }
    largest.template round_to<Rotated>();
    largest.offer(shared_.largest);
    ptx::sync_block();
    Largest::publish(shared_.largest, {reinterpret_cast<int*>(args.tensor_scale.amax[1]), nullptr});
  }

 private:
  Shared& shared_;
};

// Stores a thread's blocks of one copy of one part of a tile, going down its lines.
template <class Cfg, int kParts, bool kColwise>
class Writer {
  using L = Lines<Cfg, kColwise>;

 public:
  template <class Args>
  TE_DEVICE Writer(const Args& args, Corner corner, int part)
      : grid_(kColwise ? args.colwise_scales : args.rowwise_scales) {
    const Target& target = (kColwise ? args.colwise : args.rowwise)[part];
    const i64 left = corner.col + part * args.cols;  // in the whole result
    first_line_ = (kColwise ? left : corner.row) + L::line();
    first_block_ = u64(kColwise ? corner.row : left) / kBlock + L::block(0);
    pitch_ = target.pitch;
    codes_ = target.data + ((kColwise ? corner.col : corner.row) + L::line()) * pitch_ +
             u64(kColwise ? corner.row : corner.col) / 2 + L::block(0) * sizeof(Codes);
    scale_ = &grid_.at<e4m3, Cfg::kSwizzled, !kColwise>(kColwise ? first_block_ : first_line_,
                                                        kColwise ? first_line_ : first_block_);
    aligned_ = reinterpret_cast<u64>(target.data) % sizeof(Codes) == 0;
    // How much of the tile has values, and how much has scales: the grid's padding gets zeros.
    const i64 rows = args.rows - corner.row, cols = args.cols - corner.col;
    whole_ = aligned_ && rows >= Cfg::kTileRows && cols >= Cfg::kTileCols;
    values_ = {rows, cols};
    scales_ = {grid_.rows * (kColwise ? kBlock : 1) - corner.row,
               part == kParts - 1 ? grid_.cols * (kColwise ? 1 : kBlock) - left : cols};
  }

  // In the whole copy, modulo 2^32.
  TE_DEVICE u32 line(u32 first) const { return u32(first_line_) + first; }
  TE_DEVICE u32 block(int turn) const { return u32(first_block_) + turn * L::kLanes; }

  // `first` starts at zero, and rises by kAtOnce from call to call.
  TE_DEVICE void store(u32 first, const Codes (&codes)[L::kTurns],
                       const Scale<e4m3> (&scales)[L::kTurns]) {
    constexpr int kTurnBytes = L::kLanes * sizeof(Codes);
    const i64 turn_scales = grid_.four_blocks<Cfg::kSwizzled, !kColwise>();
    if (whole_) {
      TE_UNROLL
      for (int turn = 0; turn < L::kTurns; ++turn) {
        codes[turn].store(codes_ + turn * kTurnBytes);
        scale_[turn * turn_scales] = scales[turn].inverse;
      }
    } else {
      TE_UNROLL
      for (int turn = 0; turn < L::kTurns; ++turn) {
        const bool has_values = values_.has(first, turn);
        if (has_values) store_anywhere(codes[turn], codes_ + turn * kTurnBytes);
        if (scales_.has(first, turn)) {
          scale_[turn * turn_scales] = has_values ? scales[turn].inverse : e4m3{};
        }
      }
    }
    codes_ += L::kAtOnce * pitch_;
    // Only the columns of a later part can start within an atom of the swizzle, and so leave it.
    const u32 from = kColwise && kParts > 1 ? line(first) : 0;
    scale_ += grid_.lines_on<Cfg::kSwizzled, !kColwise, L::kAtOnce>(from);
  }

 private:
  struct Extent {
    i64 rows, cols;  // from the tile's corner

    TE_DEVICE bool has(u32 first, int turn) const {
      return first + L::line() < (kColwise ? cols : rows) &&
             L::block(turn) * kBlock < (kColwise ? rows : cols);
    }
  };

  // Only a caller's own `out` can be misaligned.
  TE_DEVICE void store_anywhere(const Codes& codes, u8* to) const {
    if (aligned_) return codes.store(to);
    u64 bytes = bit_cast<u64>(codes);
    TE_ROLLED
    for (int i = 0; i < int(sizeof(Codes)); ++i, bytes >>= 8) to[i] = bytes;
  }

  const ScaleGrid& grid_;
  u8* codes_;
  e4m3* scale_;
  i64 pitch_;
  u64 first_line_, first_block_;
  bool aligned_, whole_;
  Extent values_, scales_;
};

template <class Cfg, int kParts>
class Cast : public HoldsRounded<Cfg> {
  using G = Geometry<Cfg>;
  using T = typename Cfg::Held;
  static constexpr bool kSquare = Cfg::kBlockRows > 1;

 public:
  using Tensor = MeasuredArgs;
  struct Shared {
    SharedTile<Cfg> tile[kParts];
    alignas(8) float patch_amax[kParts][G::kDown][G::kAcross];  // for square blocks
  };

  template <class Args>
  TE_DEVICE Cast(const Args& args, Shared& shared) : shared_(shared) {
    if (blockIdx.x == 0 && threadIdx.x < 2) {
      begin(args, {});
      if (float* kept = args.tensor_scale.kept[threadIdx.x]) *kept = amax(threadIdx.x);
    }
  }

  // Nothing uses these until the tile's own loads are done, so that the two waits overlap.
  template <class Args>
  TE_DEVICE void begin(const Args& args, Corner) {
    measured_ = *args.tensor_scale.amax[0];
    if constexpr (Cfg::kRotates) rotated_ = *args.tensor_scale.amax[1];
  }

  TE_DEVICE void offer(int part, const typename HoldsRounded<Cfg>::Held& patch) {
    shared_.tile[part].put(patch);
    if constexpr (kSquare) {
      shared_.patch_amax[part][G::down()][G::across()] =
          largest(bit_cast<Pack<T, Cfg::kPatchRows * kPatchCols>>(patch));
    }
  }

  template <class Args>
  TE_DEVICE void settle(const Args& args, Corner corner) const {
    const TensorScale rows(amax(false)), cols = Cfg::kRotates ? TensorScale(amax(true)) : rows;
    TE_ROLLED
    for (int part = 0; part < kParts; ++part) {
      if constexpr (Cfg::kScalesRows) cast<false>(args, corner, part, rows);
      if constexpr (Cfg::kScalesCols) cast<true>(args, corner, part, cols);
    }
  }

 private:
  // The amax that was measured may be of values that were not yet rounded.
  TE_DEVICE float amax(bool colwise) const {
    return Cfg::kRotates && colwise ? rotated_ : rounded_to<T>(measured_);
  }

  struct Square {
    float amax;
    Scale<e4m3> scale;

    // Every lane must make the call.
    TE_DEVICE Square of_lane(u32 lane) const {
      const int apart = lane ^ threadIdx.x % kWarpSize;
      const float inverse = ptx::shuffle_xor(bit_cast<float>(u32(scale.inverse)), apart);
      return {ptx::shuffle_xor(amax, apart),
              {ptx::shuffle_xor(scale.factor, apart), e4m3(bit_cast<u32>(inverse))}};
    }
  };

  // The lines that a warp takes at once lie in one band of squares. Each lane works out the scale
  // of one of the squares that its warp will meet, in the order in which it meets them.
  template <bool kColwise>
  TE_DEVICE Square own_square(int part, const TensorScale& tensor) const {
    using L = Lines<Cfg, kColwise>;
    constexpr int kSquares = L::kCount / L::kAtOnce * L::kBlocks;
    static_assert(kWarpSize % kSquares == 0);
    const u32 index = threadIdx.x % kSquares, block = index % L::kBlocks;
    const u32 band = (index / L::kBlocks * L::kAtOnce + L::line()) / kBlock;
    const float amax = square_amax(part, kColwise ? block : band, kColwise ? band : block);
    return {amax, tensor.of_block(amax)};
  }

  // One copy of one part of the tile.
  template <bool kColwise, class Args>
  TE_DEVICE void cast(const Args& args, Corner corner, int part, const TensorScale& tensor) const {
    using L = Lines<Cfg, kColwise>;
    constexpr bool kRotates = kColwise && Cfg::kRotates;
    Writer<Cfg, kParts, kColwise> writer(args, corner, part);
    Square own;
    if constexpr (kSquare) own = own_square<kColwise>(part, tensor);
    TE_ROLLED
    for (u32 first = 0; first < L::kCount; first += L::kAtOnce) {
      Block<Select<kRotates, Rotated, T>> x[L::kTurns];
      float amax[L::kTurns];
      Scale<e4m3> scales[L::kTurns];
      TE_UNROLL
      for (int turn = 0; turn < L::kTurns; ++turn) {
        const Block<T> taken = shared_.tile[part].template take<kColwise>(first, turn);
        if constexpr (kRotates) {
          x[turn] = rotate(taken);
        } else {
          x[turn] = taken;
        }
        if constexpr (kSquare) {
          const Square square = own.of_lane(first / L::kAtOnce * L::kBlocks + L::block(turn));
          amax[turn] = square.amax;
          scales[turn] = square.scale;
        } else {
          amax[turn] = largest(x[turn]);
          scales[turn] = tensor.of_block(amax[turn]);
        }
      }
      Codes codes[L::kTurns];
      TE_UNROLL
      for (int turn = 0; turn < L::kTurns; ++turn) {
        if constexpr (Cfg::kStochastic) {
          codes[turn] =
              round_stochastically(x[turn], scales[turn].factor, writer.line(first),
                                   writer.block(turn), tensor.scale, args.tensor_scale.seed);
        } else {
          codes[turn] = round_to_nearest(x[turn], scales[turn].factor, amax[turn]);
        }
      }
      writer.store(first, codes, scales);
    }
  }

  // Of the square that is so many squares from the tile's top and left.
  TE_DEVICE float square_amax(int part, u32 down, u32 across) const {
    constexpr int kDown = kBlock / Cfg::kPatchRows, kAcross = kBlock / kPatchCols;
    return largest(Floats<kDown * kAcross>::of([&](int i) {
      return shared_.patch_amax[part][down * kDown + i / kAcross][across * kAcross + i % kAcross];
    }));
  }

  Shared& shared_;
  float measured_, rotated_;
};

}  // namespace te::nvfp4
