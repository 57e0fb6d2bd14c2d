// A block's sixteen barriers. The first is sync_block's, and the others count whole warps.
#include "emulator.h"

namespace emulator {
namespace {

constexpr int kBarriers = 16;

struct NamedBarrier {
  int expected, arrived;  // threads
  Waiters waiters;
};

struct BlockBarriers {
  Meeting whole;
  NamedBarrier named[kBarriers];
} block_barriers[kMaxCluster];

void arrive_at(const char* where, int id, int threads, bool waits) {
  if (id < 1 || id >= kBarriers) fail("there is no barrier %d; use 1 to 15", id);
  if (threads < kWarpSize || threads > launch->threads || threads % kWarpSize) {
    fail("a barrier cannot count %d threads; use whole warps of the block", threads);
  }
  Meeting& warp = warp_meeting();
  if (warp.join(where, kWarpSize)) {
    NamedBarrier& barrier = block_barriers[this_block].named[id];
    if (barrier.arrived && barrier.expected != threads) {
      fail("barrier %d is counting to %d threads, not %d", id, barrier.expected, threads);
    }
    barrier.expected = threads;
    barrier.arrived = (barrier.arrived + kWarpSize) % threads;
    if (waits) {
      barrier.waiters.insert(barrier.waiters.end(), warp.waiters.begin(), warp.waiters.end());
      warp.waiters.clear();
    }
    wake(warp.waiters);
    if (barrier.arrived == 0) wake(barrier.waiters);
  }
  suspend(where);
}

}  // namespace

void begin_barriers() {
  for (int block = 0; block < launch->cluster; ++block) block_barriers[block] = {};
}

}  // namespace emulator

namespace te::ptx {

using namespace emulator;

void sync_block() {
  const char* where = "at sync_block";
  Meeting& meeting = block_barriers[this_block].whole;
  if (meeting.join(where, launch->threads)) wake(meeting.waiters);
  suspend(where);
}

void sync_threads(int id, int threads) { arrive_at("at sync_threads", id, threads, true); }

void arrive_threads(int id, int threads) { arrive_at("at arrive_threads", id, threads, false); }

}  // namespace te::ptx
