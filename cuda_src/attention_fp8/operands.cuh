// The backward pass's scratch: all that its main loop reads of a tile of queries or of keys.
//
// The weights p and the scores' gradient ds are cast to E5M2, whose range needs no scale from the
// data: p is held times 2^15, and ds times 2^15 / bound, with a bound for each tile of queries.
#pragma once

#include "attention/query_sums.cuh"
#include "attention_fp8/tiles.cuh"

namespace te {

constexpr int kGradientLift = 15;

struct QueryTiles {
  Tile q, d_o, q_transposed, do_transposed;
};

struct KeyTiles {
  Tile k, v, k_transposed;
};

// The arrays are in Order::kColumns, so that a thread reads whole vectors.
struct alignas(kVectorBytes) QueryStatistics {
  float lse[kSide];    // to base 2, less the lift; infinite if the row sees nothing
  float delta[kSide];  // over the bound
  // What the sums of codes are multiplied by, besides the scale of k or of v.
  float of_scores, of_dp, of_dv, of_dk;
};

// 64 queries by 64 channels of dq: a piece for each warp of a consumer.
using Share = Piece<4>[4];

// dq in float32, to which every tile of keys adds its shares.
struct QueryGradient {
  Share shares[2][2];  // by halves of the queries, and of the channels
  int added[2][2];     // for a deterministic sum: how many tiles of keys have added to each
};

TE_DEVICE Fragment<kSide> joined(const Fragment<kSide / 2>& left,
                                 const Fragment<kSide / 2>& right) {
  constexpr int kHalf = kSide / 4;
  return {Floats<2 * kHalf>::of([&](int i) { return i < kHalf ? left[i] : right[i - kHalf]; })};
}

struct BackwardScratch {
  PerTile<QueryTiles> queries;
  PerTile<QueryStatistics> statistics;
  PerTile<QueryGradient> dq;
  PerTile<float> dq_scales;
  PerTile<KeyTiles> keys;
};

}  // namespace te
