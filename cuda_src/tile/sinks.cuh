// Sinks write a tile of results, clipped to the target's edges.
//
//   reclaim()                        before the barrier that precedes `stage`
//   stage(target, corner, patch)     takes this thread's patch
//   flush(target, corner)            after the barrier that follows `stage`
#pragma once

#include "common/unaligned.cuh"
#include "tile/geometry.cuh"

namespace te {

enum class Store {
  kNone,
  kDirect,      // from registers, to rows that start and end on pack boundaries
  kTma,         // through shared memory, which the TMA unit drains
  kStaged,      // through shared memory, to any address
  kTransposed,  // likewise, and transposed
};

struct Target {
  u8* data;
  i64 rows;
  i64 width, pitch;  // in bytes
};

template <class Cfg, Store kStore>
struct Sink;

template <class Cfg>
struct Sink<Cfg, Store::kNone> {
  using Output = Target;
  using Rows = Patch<typename Cfg::Output, Cfg::kPatchRows>;

  static TE_DEVICE void reclaim() {}
  TE_DEVICE void stage(const Target&, Corner, const Rows&) {}
  TE_DEVICE void flush(const Target&, Corner) const {}
};

template <class Cfg>
struct Sink<Cfg, Store::kDirect> : Sink<Cfg, Store::kNone> {
  using G = Geometry<Cfg>;
  using T = typename Cfg::Output;

  TE_DEVICE void stage(const Target& target, Corner corner,
                       const Patch<T, Cfg::kPatchRows>& patch) {
    const i64 row = corner.row + G::row(), byte = (corner.col + G::col()) * sizeof(T);
    const int rows = byte < target.width ? lesser<i64>(target.rows - row, Cfg::kPatchRows) : 0;
    u8* address = target.data + row * target.pitch + byte;
    TE_UNROLL
    for (int r = 0; r < Cfg::kPatchRows; ++r, address += target.pitch) {
      if (r < rows) patch.row[r].store(address);
    }
  }
};

// kRows rows of kWidth bytes in shared memory, which the whole block copies out.
template <int kRows, int kWidth, int kThreads, bool kSwizzled>
struct alignas(128) Box {
  static constexpr int kLanes = kWidth / kVectorBytes;  // threads to a row
  static constexpr int kRowsAtOnce = kThreads / kLanes;
  static_assert(kThreads % kLanes == 0 && kRows % kRowsAtOnce == 0);

  u8 bytes[kRows * kWidth];

  // Neighbouring threads write a transposed tile at rows kPatchCols apart, which share their banks.
  // The swizzle gives them different vectors of the 128 bytes that span all banks.
  static TE_DEVICE u32 offset(u32 row, u32 byte) {
    return (row * kWidth + byte) ^ (kSwizzled ? row / kPatchCols % 8 * kVectorBytes : 0);
  }

  TE_DEVICE Vector vector(int row, int byte) const {
    return Vector::load(bytes + offset(row, byte));
  }

  // The choice is made at run time since the alignment of a transpose follows the row count.
  TE_DEVICE void drain(const Target& target, i64 first_row, i64 first_byte) const {
    u8* const corner = target.data + first_row * target.pitch + first_byte;
    const int rows = lesser<i64>(target.rows - first_row, kRows);
    const int width = lesser<i64>(target.width - first_byte, kWidth);
    if ((reinterpret_cast<u64>(target.data) | target.pitch | target.width) % kVectorBytes == 0) {
      drain_aligned(corner, target.pitch, rows, width);
    } else if (width > 0) {
      drain_middles(corner, target.pitch, rows, width);
      drain_ends(corner, target.pitch, rows, width);
    }
  }

  TE_DEVICE void drain_aligned(u8* corner, i64 pitch, int rows, int width) const {
    const int top = threadIdx.x / kLanes, byte = threadIdx.x % kLanes * kVectorBytes;
    u8* address = corner + top * pitch + byte;
    TE_UNROLL
    for (int i = 0; i < kRows / kRowsAtOnce; ++i, address += kRowsAtOnce * pitch) {
      const int row = top + i * kRowsAtOnce;
      const Vector value = vector(row, byte);
      if (row < rows && byte < width) value.store(address);
    }
  }

  // The bytes of a row that fill aligned vectors of the target.
  struct Middle {
    int begin, end;
    TE_DEVICE Middle(const u8* line, int width)
        : begin(lesser<int>(-reinterpret_cast<u64>(line) % kVectorBytes, width)),
          end(width - u32(width - begin) % kVectorBytes) {}
  };

  TE_DEVICE void drain_middles(u8* corner, i64 pitch, int rows, int width) const {
    const int byte = threadIdx.x % kLanes * kVectorBytes, next = (byte + kVectorBytes) % kWidth;
    const int top = threadIdx.x / kLanes;
    u8* const first = corner + top * pitch;
    u8* line = first;
    TE_ROLLED
    for (int row = top; row < rows; row += kRowsAtOnce, line += kRowsAtOnce * pitch) {
      // Rows that lie a multiple of 16 apart are misaligned alike.
      const Middle middle(kRowsAtOnce % kVectorBytes == 0 ? first : line, width);
      const Vector value = shifted(vector(row, byte), vector(row, next), middle.begin);
      if (middle.begin + byte < middle.end) value.store(line + middle.begin + byte);
    }
  }

  // A lane to a byte, so that each end of a row is a single partial write. A thread's rows lie
  // a multiple of 16 apart, and so are all misaligned alike.
  TE_DEVICE void drain_ends(u8* corner, i64 pitch, int rows, int width) const {
    constexpr int kGroups = kThreads / kVectorBytes;
    constexpr int kStep = greater(kGroups, kVectorBytes);
    constexpr int kBatch = lesser(4, ceil_div(kRows, kStep));  // rows whose reads overlap
    const int lane = threadIdx.x % kVectorBytes;
#pragma unroll 1
    for (int top = threadIdx.x / kVectorBytes; top < kStep; top += kGroups) {
      u8* line = corner + top * pitch;
      const Middle middle(line, width);
      // The head and the tail of a whole row are 16 bytes together, and those of a clipped one
      // more.
#pragma unroll 1
      for (int i = lane; i < middle.begin + width - middle.end; i += kVectorBytes) {
        const int byte = i < middle.begin ? i : middle.end + i - middle.begin;
        u8* address = line + byte;
        TE_ROLLED
        for (int first = top; first < rows; first += kBatch * kStep) {
          TE_UNROLL
          for (int j = 0; j < kBatch; ++j, address += kStep * pitch) {
            const u8* const from = kSwizzled ? bytes + offset(first + j * kStep, byte)
                                             : bytes + offset(first, byte) + j * kStep * kWidth;
            if (j * kStep < rows - first) *address = *from;
          }
        }
      }
    }
  }
};

template <class Cfg>
struct Sink<Cfg, Store::kStaged> {
  using G = Geometry<Cfg>;
  using T = typename Cfg::Output;
  using Output = Target;
  Box<Cfg::kTileRows, Cfg::kTileCols * sizeof(T), G::kThreads, false> box;

  static TE_DEVICE void reclaim() {}

  template <class Destination>
  TE_DEVICE void stage(const Destination&, Corner, const Patch<T, Cfg::kPatchRows>& patch) {
    TE_UNROLL
    for (int r = 0; r < Cfg::kPatchRows; ++r) {
      patch.row[r].store(box.bytes + box.offset(G::row() + r, G::col() * sizeof(T)));
    }
  }

  TE_DEVICE void flush(const Target& target, Corner corner) const {
    box.drain(target, corner.row, corner.col * sizeof(T));
  }
};

#if TE_HAS_TMA

template <class Cfg>
struct Sink<Cfg, Store::kTma> : Sink<Cfg, Store::kStaged> {
  using Output = TensorMap;

  static TE_DEVICE void reclaim() {
    if (threadIdx.x == 0) ptx::tma_store_await_read();
  }

  TE_DEVICE void stage(const TensorMap& map, Corner corner,
                       const Patch<typename Cfg::Output, Cfg::kPatchRows>& patch) {
    Sink<Cfg, Store::kStaged>::stage(map, corner, patch);
    ptx::fence_async_proxy();
  }

  TE_DEVICE void flush(const TensorMap& map, Corner corner) const {
    if (threadIdx.x != 0) return;
    ptx::tma_store(&map, corner.row, corner.col, this->box.bytes);
    ptx::tma_store_commit();
  }
};

#endif

// Transposes a square of as many words as a word has elements.
template <int kSide>
TE_DEVICE void transpose_words(u32 (&word)[kSide]) {
  const auto exchange = [](u32& low, u32& high, u32 to_low, u32 to_high) {
    const u32 first = ptx::permute_bytes(low, high, to_low);
    high = ptx::permute_bytes(low, high, to_high);
    low = first;
  };
  TE_UNROLL
  for (int i = 0; i < kSide / 2; ++i) exchange(word[i], word[i + kSide / 2], 0x5410, 0x7632);
  if constexpr (kSide == 4) {
    exchange(word[0], word[1], 0x6240, 0x7351);
    exchange(word[2], word[3], 0x6240, 0x7351);
  }
}

// Patches are transposed in registers; shared memory only gathers their columns into long rows.
template <class Cfg>
struct Sink<Cfg, Store::kTransposed> {
  using G = Geometry<Cfg>;
  using T = typename Cfg::Output;
  using Output = Target;
  static constexpr int kRun = lesser<int>(Cfg::kPatchRows, kVectorBytes / sizeof(T));
  using Run = Pack<T, kRun>;  // as much of a column as one store takes
  static constexpr int kSide = Run::kPerWord;
  Box<Cfg::kTileCols, Cfg::kTileRows * sizeof(T), G::kThreads, true> box;

  static TE_DEVICE void reclaim() {}

  TE_DEVICE void stage(const Target&, Corner, const Patch<T, Cfg::kPatchRows>& patch) {
    TE_UNROLL
    for (int top = 0; top < Cfg::kPatchRows; top += kRun) {
      TE_UNROLL
      for (int left = 0; left < kPatchCols; left += kSide) stage_runs(patch, top, left);
    }
  }

  // The runs of the kSide columns that share a word.
  TE_DEVICE void stage_runs(const Patch<T, Cfg::kPatchRows>& patch, int top, int left) {
    u32 square[Run::kWords][kSide];
    TE_UNROLL
    for (int r = 0; r < kRun; ++r) {
      square[r / kSide][r % kSide] = patch.row[top + r].word[left / kSide];
    }
    TE_UNROLL
    for (auto& words : square) transpose_words(words);
    TE_UNROLL
    for (int c = 0; c < kSide; ++c) {
      Run run;
      TE_UNROLL
      for (int w = 0; w < Run::kWords; ++w) run.word[w] = square[w][c];
      run.store(box.bytes + box.offset(G::col() + left + c, (G::row() + top) * sizeof(T)));
    }
  }

  TE_DEVICE void flush(const Target& target, Corner corner) const {
    box.drain(target, corner.col, corner.row * sizeof(T));
  }
};

}  // namespace te
