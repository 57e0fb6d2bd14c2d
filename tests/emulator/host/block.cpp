// Runs a grid block by block, with a fiber for each thread. Of the threads that can run, the first
// in the launch's order always does, so some get as far ahead of the rest as the barriers allow.
#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <numeric>
#include <queue>
#include <random>
#include <vector>

#include "emulator.h"

Index threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {
namespace {

constexpr int kMaxThreads = 1024;
constexpr int kStackBytes = 256 << 10;

// ucontext only gives a fiber its stack. Switches use _longjmp, which makes no system call.
struct Thread {
  jmp_buf start, resume;
  int rank;             // its place in the order
  const char* where;    // what it waits at, or one of the two below
  const void* awaited;  // null unless it waits
};
constexpr char kNew[] = "not started";
constexpr char kExited[] = "exited";

struct Meeting {
  int arrived;
  u32 running_max, max;
};

Thread threads[kMaxThreads];
int fibers;
jmp_buf scheduler;

std::vector<int> block_order, thread_order;
std::priority_queue<int, std::vector<int>, std::greater<>> ready;  // ranks
Meeting block_meeting, warp_meetings[kMaxThreads / kWarpSize];
bool awaited_prior_grid, deadlocked;

void fiber_main() {
  if (!_setjmp(threads[fibers].start)) _longjmp(scheduler, 1);
  launch->entry(launch->args);
  threads[threadIdx.x].where = kExited;
  _longjmp(scheduler, 1);
}

void add_fiber() {
  void* stack = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (stack == MAP_FAILED) fail("no memory for a stack");
  mprotect(stack, getpagesize(), PROT_NONE);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = stack, .ss_size = kStackBytes};
  context.uc_link = nullptr;
  makecontext(&context, fiber_main, 0);
  if (!_setjmp(scheduler)) setcontext(&context);
  ++fibers;
}

void switch_to(int index) {
  threadIdx.x = index;
  Thread& thread = threads[index];
  const bool is_new = thread.where == kNew;
  thread.where = nullptr;
  if (!_setjmp(scheduler)) _longjmp(is_new ? thread.start : thread.resume, 1);
}

[[noreturn]] void report_deadlock() {
  char text[400];
  int length = 0;
  const Thread *begin = threads, *end = threads + launch->threads;
  for (const Thread* thread = begin; thread != end; ++thread) {
    const auto alike = [&](const Thread& other) { return other.where == thread->where; };
    if (std::any_of(begin, thread, alike)) continue;
    length += snprintf(text + length, sizeof(text) - length, "%s%td %s", length ? ", " : "",
                       std::count_if(begin, end, alike), thread->where);
  }
  fail("deadlock: %s", text);
}

void suspend(const char* where) {
  Thread& thread = threads[threadIdx.x];
  thread.where = where;
  if (!_setjmp(thread.resume)) _longjmp(scheduler, 1);
  if (!deadlocked) return;
  threads[threadIdx.x].where = where;
  report_deadlock();
}

// Waits until `count` threads have come, and gives each the largest of their values.
u32 meet(const char* where, Meeting& meeting, int count, u32 value = 0) {
  meeting.running_max = std::max(meeting.running_max, value);
  threads[threadIdx.x].awaited = &meeting;
  if (++meeting.arrived == count) {
    meeting = {.max = meeting.running_max};
    wake(&meeting);
  }
  suspend(where);
  return meeting.max;
}

void arrange(std::vector<int>& order, int count, std::mt19937& random) {
  order.resize(count);
  std::iota(order.begin(), order.end(), 0);
  if (launch->order == Order::kReverse) std::ranges::reverse(order);
  if (launch->order == Order::kShuffled) std::ranges::shuffle(order, random);
}

void run_block() {
  std::memset(launch->shared, launch->poison, launch->shared_bytes);
  begin_tma();
  block_meeting = {};
  std::ranges::fill(warp_meetings, Meeting{});
  awaited_prior_grid = deadlocked = false;
  ready = {};
  for (int rank = 0; rank < launch->threads; ++rank) {
    Thread& thread = threads[thread_order[rank]];
    thread.rank = rank;
    thread.where = kNew;
    thread.awaited = nullptr;
    ready.push(rank);
  }

  while (!ready.empty()) {
    const int rank = ready.top();
    ready.pop();
    switch_to(thread_order[rank]);
  }

  for (int index : thread_order) {
    deadlocked = threads[index].where != kExited;
    if (deadlocked) switch_to(index);  // it makes the report, which so names its source line
  }
  if (!awaited_prior_grid) fail("the block never called await_prior_grid");
  end_tma();
}

}  // namespace

void run_grid() {
  while (fibers < launch->threads) add_fiber();
  gridDim.x = launch->blocks;
  blockDim.x = launch->threads;
  std::mt19937 random(launch->blocks);
  arrange(block_order, launch->blocks, random);
  set_global_memory_open(false);  // for the first block only: it takes system calls
  for (int block : block_order) {
    blockIdx.x = block;
    arrange(thread_order, launch->threads, random);
    run_block();
  }
}

void wait(const char* where, const void* object) {
  threads[threadIdx.x].awaited = object;
  suspend(where);
}

void wake(const void* object) {
  for (Thread* thread = threads; thread != threads + launch->threads; ++thread) {
    if (thread->awaited != object) continue;
    thread->awaited = nullptr;
    ready.push(thread->rank);
  }
}

}  // namespace emulator

namespace te::ptx {

using namespace emulator;

void* shared_memory() { return launch->shared; }

void sync_block() { meet("at sync_block", block_meeting, launch->threads); }

u32 warp_max(u32 value) {
  return meet("at warp_max", warp_meetings[threadIdx.x / kWarpSize], kWarpSize, value);
}

void await_prior_grid() {
  awaited_prior_grid = true;
  set_global_memory_open(true);
}

}  // namespace te::ptx
