// How two consumers' shares of a tile of dq reach its sum: each warp leaves its piece in shared
// memory, and TMA adds it from there.
//
// A deterministic sum also has to wait for its turn, wait for the addition to land, and pass the
// turn on. Each of those is a round trip to L2, so a consumer leaves them to a warp that does
// nothing else, its adder. The turn then also moves on within a step, which a causal mask needs:
// a head's tiles of keys are drawn about a step apart, and each would wait longer than the last.
#pragma once

#include "attention/query_sums.cuh"
#include "mma/sm90_pipeline.cuh"

namespace te {

constexpr int kGroupWarps = kGroupThreads / kWarpSize;

template <class Cfg>
class Shares {
  using Sums = QuerySums<Cfg>;
  static_assert(Sums::kPieces == 2 * kGroupWarps);

 public:
  // Of the tile. A consumer has 64 x 64 of it, and each of its warps 16 rows.
  static TE_DEVICE int piece(int group, int warp_of_group) {
    return (group / Sums::kAcross * kGroupWarps + warp_of_group) * Sums::kAcross +
           group % Sums::kAcross;
  }

  // In any order. The warp must call ptx::tma_store_await_read() before it ends.
  TE_DEVICE void add(int warp, const Fragment<kPieceCols>& dq, const Sums& sums, i64 piece) {
    ptx::tma_store_await_read();
    ptx::sync_warp();
    store(warp, dq);
    ptx::sync_warp();
    if (!ptx::elect_one()) return;
    start_adding(warp, sums.pieces[piece]);
    ptx::tma_store_commit();
  }

  // For a deterministic sum: a consumer's side of the ring.
  TE_DEVICE void hand_over(Ring<1>& ring, u32 use, int warp, const Fragment<kPieceCols>& dq) {
    ring.await_empty(use);
    store(warp, dq);
    ring.fill(use);
  }

  // Its adder's side. One counter orders all the consumer's pieces of the tile `index`.
  TE_DEVICE void add_in_turn(Ring<1>& ring, u32 use, int group, const Sums& sums, i64 index,
                             int rank) {
    const i64 first = index * Sums::kPieces + piece(group, 0);
    int* const counter = sums.shares + first;
    if (ptx::elect_one()) {
      await_rank(counter, rank);
      ptx::fence_async_proxy_global();
      ring.await_full(use);
      TE_UNROLL
      for (int w = 0; w < kGroupWarps; ++w) {
        start_adding(group * kGroupWarps + w, (sums.pieces + first)[w * Sums::kAcross]);
      }
      ptx::tma_store_commit();
      ptx::tma_store_await_read();
    }
    ring.release(use);
    if (ptx::elect_one()) {
      ptx::tma_store_await();
      ptx::fence_async_proxy_global();
      ptx::store_release(counter, rank + 1);
    }
  }

 private:
  TE_DEVICE void store(int warp, const Fragment<kPieceCols>& dq) {
    buffers_[warp].store(dq);
    ptx::fence_async_proxy();
  }

  TE_DEVICE void start_adding(int warp, Piece<Cfg::kRun>& sum) const {
    ptx::tma_add_run(sum.run[0][0], buffers_[warp].run[0][0], sizeof(sum));
  }

  Piece<Cfg::kRun> buffers_[Sums::kPieces];
};

}  // namespace te
