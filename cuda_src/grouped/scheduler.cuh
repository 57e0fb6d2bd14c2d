// Numbers the tiles of a grouped GEMM, straight from the caller's offsets.
//
// A group ends at the largest offset so far, clipped to the axis. So whatever the offsets hold, the
// groups lie in order within the arrays, and nothing else has to check.
#pragma once

#include "mma/fragment.cuh"

namespace te {

struct Schedule {
  const int* offsets;  // null for one group that has everything
  i64 offset_stride;
  int groups, m, n, k;  // b has Cfg::kHalves times n columns, and a tile the same ones of each half
  int band;             // tiles of rows that are worked on together: as many as L2 holds
};

struct Range {
  int begin, end;
};

// One tile of the result.
struct Work {
  int group;   // negative when no work is left
  Range rows;  // of a: the tile's first, and where its group or the matrix ends
  int col;
  Range k;  // {0, 0} if the tile is zeros
};

// Blocks read k in stages that start at multiples of kDepth, wherever a group begins. Lines then
// stay aligned in memory, and a stage has one block scale.
template <int kDepth>
TE_DEVICE int first_stage(Range k) {
  return u32(k.begin) / kDepth * kDepth;
}

// The part of the stage from `start` that lies in `k`.
template <int kDepth>
TE_DEVICE Range within_stage(Range k, int start) {
  return {greater(k.begin - start, 0), lesser(k.end - start, kDepth)};
}

// A warp walks through the groups, with one in each lane. Over m, the rows that follow the last
// group make one more, which has nothing to sum.
template <class Cfg>
class Scheduler {
  static constexpr int kCols = Cfg::kTileCols / Cfg::kHalves;

 public:
  TE_DEVICE explicit Scheduler(const Schedule& schedule)
      : s_(schedule), across_(ceil_div(s_.n, kCols)) {}

  // The whole warp asks, and never for a smaller number than before.
  TE_DEVICE Work work(int id) {
    while (id >= passed_) {
      if (next_ >= s_.groups + !Cfg::kOverK) return {.group = -1};
      advance();
    }
    const bool holds = u32(id - first_) < u32(tiles(own_));
    const auto from_holder = [&](int value) -> int { return ptx::warp_max(holds ? value : 0); };
    const int group = from_holder(next_ - kWarpSize + lane_index());
    const Range span{from_holder(own_.begin), from_holder(own_.end)};
    const Range rows = rows_of(span), k = Cfg::kOverK ? span : Range{0, s_.k};
    const bool sums = k.begin < k.end && group < s_.groups;

    // Down a band first, so that the blocks at work share few rows and few columns.
    const u32 within = id - from_holder(first_), top = within / (s_.band * across_) * s_.band;
    const u32 height = lesser<u32>(s_.band, down(rows) - top), rest = within - top * across_;
    return {group,
            {rows.begin + int(top + rest % height) * Cfg::kTileRows, rows.end},
            int(rest / height) * kCols,
            sums ? k : Range{}};
  }

  // How many tiles there are, once `work` has run out.
  TE_DEVICE int count() const { return passed_; }

 private:
  static TE_DEVICE int down(Range rows) { return ceil_div(rows.end - rows.begin, Cfg::kTileRows); }
  TE_DEVICE Range rows_of(Range span) const { return Cfg::kOverK ? Range{0, s_.m} : span; }

  TE_DEVICE int tiles(Range span) const {
    const bool real = next_ - kWarpSize + lane_index() < s_.groups + !Cfg::kOverK;
    return real ? down(rows_of(span)) * across_ : 0;
  }

  TE_DEVICE void advance() {
    const int group = next_ + lane_index(), extent = Cfg::kOverK ? s_.k : s_.m;
    const bool given = group < s_.groups && s_.offsets;
    const int offset = given ? s_.offsets[group * s_.offset_stride] : extent;
    const int end = lesser(offset, extent);
    next_ += kWarpSize;
    own_.begin = scan(end, reached_, [](int a, int b) { return greater(a, b); });
    own_.end = greater(own_.begin, end);
    first_ = scan(tiles(own_), passed_, [](int a, int b) { return a + b; });
  }

  // Combines the lanes' values after `carry`, which becomes the total. Gives what came before this
  // lane's.
  template <class Op>
  static TE_DEVICE int scan(int value, int& carry, Op op) {
    int before = carry;
    TE_UNROLL
    for (int bit = 1; bit < kWarpSize; bit *= 2) {
      const int other = bit_cast<int>(ptx::shuffle_xor(bit_cast<float>(value), bit));
      if (lane_index() & bit) before = op(before, other);
      value = op(value, other);
    }
    carry = op(carry, value);
    return before;
  }

  const Schedule& s_;
  const int across_;
  int next_ = 0, reached_ = 0, passed_ = 0;  // the groups, offsets and tiles seen so far
  Range own_;                                // this lane's group
  int first_;                                // and the number of its first tile
};

}  // namespace te
