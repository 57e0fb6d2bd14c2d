// The pool through which a block's warpgroups pass registers. Each thread is taken to start with
// as many as one block to an SM allows.
#include <algorithm>

#include "emulator.h"

namespace emulator {
namespace {

constexpr int kSmRegisters = 1 << 16;
constexpr int kLeastRegisters = 24, kMostRegisters = 256, kRegisterStep = 8;

struct Pool {
  int spare;  // for each thread of one warpgroup
  Waiters claimants;
  struct Holder {
    int count;
    Meeting meeting;
  } holders[kMaxThreads / kWarpgroupSize];
} pools[kMaxCluster];

void set_registers(const char* where, int count, bool claims) {
  if (count < kLeastRegisters || count > kMostRegisters || count % kRegisterStep) {
    fail("a thread cannot have %d registers; use a multiple of 8 from 24 to 256", count);
  }
  Pool& pool = pools[this_block];
  Pool::Holder& holder = pool.holders[threadIdx.x / kWarpgroupSize];
  const int more = count - holder.count;
  if (claims ? more < 0 : more > 0) {
    fail("a thread with %d registers cannot %s to have %d", holder.count,
         claims ? "claim" : "yield", count);
  }
  if (holder.meeting.join(where, kWarpgroupSize)) {
    while (pool.spare < more) wait("at a pool with too few registers", pool.claimants);
    pool.spare -= more;
    holder.count = count;
    wake(pool.claimants);
    wake(holder.meeting.waiters);
  }
  suspend(where);
}

}  // namespace

void begin_registers() {
  const int share = kSmRegisters / launch->threads / kRegisterStep * kRegisterStep;
  for (int block = 0; block < launch->cluster; ++block) {
    pools[block] = {};
    for (Pool::Holder& holder : pools[block].holders)
      holder.count = std::min(share, kMostRegisters);
  }
}

void yield_registers(int count) { set_registers("at yield_registers", count, false); }

void claim_registers(int count) { set_registers("at claim_registers", count, true); }

}  // namespace emulator
