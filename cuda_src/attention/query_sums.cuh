// The backward pass's scratch, for each tile of queries of each head: its statistics, and dq in
// float32, to which every tile of keys adds its share.
#pragma once

#include "attention/scheduler.cuh"
#include "mma/fragment.cuh"

namespace te {

template <int kQueries>
struct alignas(kVectorBytes) Statistics {
  float lse[kQueries];  // to base 2; infinite, so that all weights are 0, if the row sees nothing
  float delta[kQueries];
  float top[kQueries];  // what a large row's `lse` leaves out; 0 in other rows
  int any_large;
};

constexpr int kPieceCols = 64;

// 16 x 64 of dq in the order of a warp's registers, so that each access is to adjacent addresses.
// A lane moves kRun floats at a time.
template <int kRun>
struct alignas(kVectorBytes) Piece {
  float run[kPieceCols / 2 / kRun][kWarpSize][kRun];

  TE_DEVICE Fragment<kPieceCols> load() const {
    return {Floats<kPieceCols / 2>::of(
        [&](int v) { return Pack<float, kRun>::load(run[v / kRun][lane_index()])[v % kRun]; })};
  }

  TE_DEVICE void store(const Fragment<kPieceCols>& dq) {
    TE_UNROLL
    for (int r = 0; r < kPieceCols / 2 / kRun; ++r) {
      narrow<float>(Floats<kRun>::of([&](int i) {
        return dq[r * kRun + i];
      })).store(run[r][lane_index()]);
    }
  }
};

template <class Cfg>
struct QuerySums {
  static constexpr int kAcross = Cfg::kWidth / kPieceCols;
  static constexpr int kPieces = Cfg::kQueryTile / kFragmentRows * kAcross;  // of a tile

  Statistics<Cfg::kQueryTile>* statistics;
  Piece<Cfg::kRun>* pieces;
  int* shares;  // for a deterministic sum: how many have been added, at the index of a piece
  int slots;    // tiles of each head

  TE_DEVICE i64 index(const Sequence& sequence, int head, int tile) const {
    return i64{head} * slots + sequence.queries.slot + tile;
  }
};

// A deterministic sum takes its shares in the order of the keys. Work is drawn in that order too,
// so a block only ever waits for one that has started.
TE_DEVICE void await_rank(const int* shares, int rank) {
  while (ptx::load_acquire(shares) != rank) {
  }
}

}  // namespace te
