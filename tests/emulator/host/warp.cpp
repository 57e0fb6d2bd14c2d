// Where the lanes of a warp meet, and the instructions that pass a word among them.
#include <algorithm>

#include "emulator.h"

namespace emulator {
namespace {

using Words = std::array<u32, kWarpSize>;

struct Warp {
  Meeting meeting;
  Lanes brought;
  Words gathered;  // at its last meeting
};

Warp warps[kMaxCluster][kMaxThreads / kWarpSize];

Warp& this_warp() { return warps[this_block][threadIdx.x / kWarpSize]; }

// Gives every lane of the warp the values of all.
const Words& gather(const char* where, u32 value) {
  meet_warp(where, &value, [](const Lanes& lanes) {
    std::ranges::transform(lanes, this_warp().gathered.begin(),
                           [](void* word) { return *static_cast<u32*>(word); });
  });
  return this_warp().gathered;
}

}  // namespace

void begin_warps() {
  for (int block = 0; block < launch->cluster; ++block) {
    for (Warp& warp : warps[block]) warp.meeting.waiters.clear();
  }
}

Meeting& warp_meeting() { return this_warp().meeting; }

void meet_warp(const char* where, void* brought, void (*work)(const Lanes&)) {
  Warp& warp = this_warp();
  warp.brought[threadIdx.x % kWarpSize] = brought;
  if (warp.meeting.join(where, kWarpSize)) {
    if (work) work(warp.brought);
    wake(warp.meeting.waiters);
  }
  suspend(where);
}

}  // namespace emulator

namespace te::ptx {

using namespace emulator;

void sync_warp() { meet_warp("at sync_warp"); }

bool warp_any(bool holds) { return std::ranges::max(gather("at warp_any", holds)); }

int uniform(int value) { return gather("at uniform", value)[0]; }

// The manual does not say which lane, so each order of threads has its own.
bool elect_one() {
  meet_warp("at elect_one");
  return threadIdx.x % kWarpSize == 13 * u32(launch->order);
}

u32 warp_max(u32 value) { return std::ranges::max(gather("at warp_max", value)); }

float shuffle_xor(float value, int lanes) {
  if (lanes < 0 || lanes >= kWarpSize) fail("a shuffle cannot reach across %d lanes", lanes);
  const Words& all = gather("at shuffle_xor", bit_cast<u32>(value));
  return bit_cast<float>(all[threadIdx.x % kWarpSize ^ lanes]);
}

}  // namespace te::ptx
