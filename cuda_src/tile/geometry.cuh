// How the work is cut. A block walks down a strip of tiles; each of its threads holds one patch of
// the current tile in registers. A patch is kPatchRows x 8, so that its rows are wide accesses, and
// so are its columns once it is transposed.
#pragma once

#include "common/types.cuh"

namespace te {

constexpr int kPatchCols = 8;
constexpr int kMostPatchRows = 16;  // sizes per-row state; what a patch does not use is dropped

template <class Cfg>
struct Geometry {
  static constexpr int kAcross = Cfg::kTileCols / kPatchCols;  // patches in a tile's width
  static constexpr int kDown = Cfg::kTileRows / Cfg::kPatchRows;
  static constexpr int kThreads = kAcross * kDown;
  static_assert(kThreads % kWarpSize == 0 && Cfg::kPatchRows % 4 == 0 &&
                Cfg::kPatchRows <= kMostPatchRows);

  // This thread's patch, counted in patches and in elements from the tile's corner.
  static TE_DEVICE int across() { return threadIdx.x % kAcross; }
  static TE_DEVICE int down() { return threadIdx.x / kAcross; }
  static TE_DEVICE int row() { return down() * Cfg::kPatchRows; }
  static TE_DEVICE int col() { return across() * kPatchCols; }
};

template <class T, int kRows>
struct Patch {
  Pack<T, kPatchCols> row[kRows];
};

// The first element of a tile.
struct Corner {
  i64 row, col;
};

// Blocks in flight take neighbouring strips, along whichever axis the plan names.
struct Schedule {
  i64 tiles_down;
  u32 strip_tiles;
  u32 run;         // strips along that axis
  int down_first;  // which suits a transposed result, as across suits the input
  int backwards;   // start from the end, which is likelier to be in L2, and leave the start there
};

template <class Cfg>
struct Strip {
  u32 index;  // from the top
  int tiles;
  Corner first;

  TE_DEVICE explicit Strip(const Schedule& schedule) {
    const u32 block = schedule.backwards ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
    const u32 along = block % schedule.run, over = block / schedule.run;
    index = schedule.down_first ? along : over;
    const i64 first_tile = i64{index} * schedule.strip_tiles;
    tiles = lesser<i64>(schedule.strip_tiles, schedule.tiles_down - first_tile);
    first = {first_tile * Cfg::kTileRows, i64{schedule.down_first ? over : along} * Cfg::kTileCols};
  }

  TE_DEVICE Corner corner(int tile) const {
    return {first.row + i64{tile} * Cfg::kTileRows, first.col};
  }
};

}  // namespace te
