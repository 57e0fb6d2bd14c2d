// copy_async, as slow as it may be: it poisons its target at once, and lands only when awaited.
#include <cstring>

#include "emulator.h"

namespace emulator {
namespace {

struct Copy {
  void* to;
  const void* from;
  int group;
};

struct Copies {
  std::vector<Copy> in_flight;
  int closed_groups;
};

std::vector<Copies> copies;  // by thread

}  // namespace

void begin_copies() { copies.assign(launch->cluster * launch->threads, {}); }

void end_copies() {
  for (int thread = 0; thread < int(copies.size()); ++thread) {
    if (copies[thread].in_flight.empty()) continue;
    become(thread);
    fail("the thread ended with a copy_async in flight");
  }
}

void await_copies(int pending_groups) {
  Copies& mine = copies[this_thread];
  std::erase_if(mine.in_flight, [&](const Copy& copy) {
    if (copy.group >= mine.closed_groups - pending_groups) return false;
    std::memcpy(copy.to, copy.from, kVectorBytes);
    note_write(copy.to, kVectorBytes);
    return true;
  });
}

}  // namespace emulator

namespace te::ptx {

using namespace emulator;

void copy_async(void* to, const void* from) { copy_async_or_zero(to, from, true); }

void copy_async_or_zero(void* to, const void* from, bool wanted) {
  static constexpr Vector kZeros{};
  shared_offset(to, kVectorBytes, kVectorBytes, "the target of a copy");
  require_aligned(from, kVectorBytes, "source of a copy");
  if (!wanted) from = &kZeros;
  u8(*static_cast<const volatile u8*>(from) + 0);  // faults now, while the line is known
  std::memset(to, launch->poison, kVectorBytes);
  Copies& mine = copies[this_thread];
  mine.in_flight.push_back({to, from, mine.closed_groups});
}

void copy_async_commit() { ++copies[this_thread].closed_groups; }

}  // namespace te::ptx
