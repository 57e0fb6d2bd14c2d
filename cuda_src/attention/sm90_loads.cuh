// What the producer of a Hopper kernel passes to its consumers: tiles of heads, and their Work.
#pragma once

#include "attention/scheduler.cuh"
#include "mma/shared_tile.cuh"

namespace te {

// An input as TMA sees it: [high, low, head, row, column]. The first two axes are the digits of an
// offset in bytes, which puts a sequence's end at the last row. So TMA's own bounds check turns
// whatever follows the sequence, even NaN, into zeros.
//
// The offset is mostly negative, and wraps round. The base could not lie before the array
// instead: TMA reads it in place of whatever is out of bounds, so it must be mapped memory.
struct HeadsMap {
  static constexpr int kHighShift = 34, kMapRows = 1 << 28;  // as in `map_argument`

  TensorMap map;
  i64 sequence_bytes;  // 0 where sequences share one axis
  i64 token_bytes;

  template <class T, int kRows, int kCols>
  TE_DEVICE void load(SharedTile<T, kRows, kCols>& tile, int sequence, const Span& span, int head,
                      int index, u64* barrier) const {
    const int first = kMapRows - span.length;
    const u64 offset = sequence * sequence_bytes + (span.start - first) * token_bytes;
    const int high = offset >> kHighShift, low = offset % (u64{1} << kHighShift) / kVectorBytes;
    TE_UNROLL
    for (int i = 0; i < tile.kPanels; ++i) {
      ptx::tma_load_5d(tile.panel[i], &map,
                       {high, low, head, first + index * kRows, i * tile.kPanelCols}, barrier);
    }
  }
};

// What the producer has left in shared memory, in a form that the compiler can keep once for the
// warp.
TE_DEVICE Work read_work(const Work& work) {
  const auto span = [](const Span& s) {
    return Span{ptx::uniform(s.start), ptx::uniform(s.length), ptx::uniform(s.slot)};
  };
  return {{span(work.queries), span(work.keys)},
          ptx::uniform(work.sequence),
          ptx::uniform(work.head),
          ptx::uniform(work.tile)};
}

}  // namespace te
