// Where the scale of each block lies in memory.
#pragma once

#include "common/types.cuh"

namespace te {

// The scales of a matrix, indexed by (block row, block column). Extents include any padding.
struct ScaleGrid {
  void* data;
  i64 rows, cols;
  i64 row_stride, col_stride;  // with the swizzle, the first is the blocks in a line

  // cuBLASLt's order for MXFP8 has atoms of 128 lines by 4 blocks, where a line is the row or
  // column along which blocks run. Within an atom, lines 32 apart are adjacent.
  static TE_DEVICE i64 swizzle(u64 line, u64 block, u64 blocks) {
    const u64 atom = line / 128 * (blocks / 4) + block / 4;
    return atom * 512 + line % 32 * 16 + line % 128 / 32 * 4 + block % 4;
  }

  template <class T, bool kSwizzled, bool kLinesAreRows>
  TE_DEVICE T& at(i64 row, i64 col) const {
    const i64 index = !kSwizzled      ? row * row_stride + col * col_stride
                      : kLinesAreRows ? swizzle(row, col, row_stride)
                                      : swizzle(col, row, row_stride);
    return static_cast<T*>(data)[index];
  }

  // From the scale of any block to that of the fourth after it in its line.
  template <bool kSwizzled, bool kLinesAreRows>
  TE_DEVICE i64 four_blocks() const {
    return kSwizzled ? 512 : 4 * (kLinesAreRows ? col_stride : row_stride);
  }

  // From the scale of a block in `line` to that of the same block kLines further on.
  template <bool kSwizzled, bool kLinesAreRows, int kLines>
  TE_DEVICE i64 lines_on(u32 line) const {
    static_assert(kLines == 32 || kLines == 64);
    if constexpr (!kSwizzled) return kLines * (kLinesAreRows ? row_stride : col_stride);
    return kLines / 8 + (line % 128 + kLines < 128 ? 0 : row_stride * 128 - 16);
  }
};

}  // namespace te
