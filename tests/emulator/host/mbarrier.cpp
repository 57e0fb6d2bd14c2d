// mbarriers, and the writes that count on them: TMA loads, and sends within a cluster.
#include <cstring>
#include <map>

#include "emulator.h"

namespace emulator {
namespace {

constexpr u32 kMaxCount = (1 << 20) - 1;  // of an mbarrier's arrivals, and of its bytes
constexpr u64 kBarrierMark = 0x6d62617272696572;

struct Delivery {
  int sender;
  i64 bytes;
  std::function<void()> land;
};

struct Barrier {
  i64 arrivals, missing_arrivals;
  int cluster_phase;  // the cluster barrier that shows it to other blocks, counted from 1
  i64 missing_bytes;
  u32 parity;  // of the phase under way
  std::vector<Delivery> in_flight;
  Waiters waiters;
};

std::map<const u64*, Barrier> barriers;

Barrier& barrier_at(const u64* word) {
  if (!barriers.contains(word)) fail("the mbarrier has not been initialized");
  if (*word != kBarrierMark) fail("the mbarrier has been overwritten");
  return barriers[word];
}

void advance(Barrier& barrier) {
  if (barrier.missing_arrivals) return;
  if (barrier.missing_bytes == 0) {
    barrier.missing_arrivals = barrier.arrivals;
    barrier.parity ^= 1;
  }
  wake(barrier.waiters);
}

// The newest lands first, so that one meant for the next phase is counted in this one if it can be.
void land_one(Barrier& barrier) {
  barrier.in_flight.back().land();
  barrier.missing_bytes -= barrier.in_flight.back().bytes;
  barrier.in_flight.pop_back();
  advance(barrier);
}

// The same place in the shared memory of another block.
template <class T>
T* in_block(u32 block, T* pointer, const char* what) {
  return reinterpret_cast<T*>(launch->shared[block] +
                              shared_offset(pointer, sizeof(T), sizeof(T), what));
}

}  // namespace

void begin_mbarriers() { barriers.clear(); }

void end_mbarriers() {
  for (const auto& [word, barrier] : barriers) {
    if (barrier.in_flight.empty()) continue;
    become(barrier.in_flight.front().sender);
    fail("a block ended with this thread's TMA load or cluster_send in flight");
  }
}

void deliver(void* target, i64 bytes, const u64* word, std::function<void()> land) {
  Barrier& barrier = barrier_at(word);
  std::memset(target, launch->poison, bytes);
  barrier.in_flight.push_back({this_thread, bytes, std::move(land)});
  if (barrier.missing_arrivals == 0) wake(barrier.waiters);
}

}  // namespace emulator

namespace te::ptx {

using namespace emulator;

void mbarrier_init(u64* word, u32 arrivals) {
  shared_offset(word, sizeof(*word), sizeof(*word), "an mbarrier");
  if (arrivals < 1 || arrivals > kMaxCount) fail("an mbarrier cannot count %u arrivals", arrivals);
  if (barriers.contains(word)) fail("the mbarrier has been initialized before");
  barriers[word] = {arrivals, arrivals, cluster_arrivals() + 1};
  *word = kBarrierMark;
  note_write(word, sizeof(*word));
}

void mbarrier_arrive(u64* word) { mbarrier_arrive_expecting(word, 0); }

void mbarrier_arrive_expecting(u64* word, u32 bytes) {
  Barrier& barrier = barrier_at(word);
  if (barrier.missing_arrivals-- == 0) fail("more arrivals than the mbarrier's phase expects");
  barrier.missing_bytes += bytes;
  if (barrier.missing_bytes > kMaxCount) fail("an mbarrier cannot count %u more bytes", bytes);
  advance(barrier);
}

// Sleeps until the phase has ended, as the real one may.
bool mbarrier_try_wait(u64* word, u32 parity) {
  if (parity > 1) fail("the parity is %u; use 0 or 1", parity);
  for (Barrier& barrier = barrier_at(word); barrier.parity == parity;) {
    if (barrier.missing_arrivals) {
      wait("at an mbarrier that lacks arrivals", barrier.waiters);
    } else if (barrier.in_flight.empty()) {
      wait("at an mbarrier whose bytes do not add up", barrier.waiters);
    } else {
      land_one(barrier);
    }
  }
  return true;
}

void cluster_send(float* slot, u64* word, u32 rank, float value) {
  if (rank >= launch->cluster) fail("a cluster of %lld has no block %u", launch->cluster, rank);
  slot = in_block(rank, slot, "a slot");
  word = in_block(rank, word, "an mbarrier");
  if (cluster_waits() == 0 || cluster_waits() < barrier_at(word).cluster_phase) {
    fail("cluster_send before the cluster barrier that follows the mbarrier's initialization");
  }
  deliver(slot, sizeof(value), word, [=] { *slot = value; });
}

}  // namespace te::ptx
