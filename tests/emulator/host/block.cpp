// Runs a grid cluster by cluster, with a fiber for each thread. Of the threads that can run, the
// first in the launch's order always does, so some get as far ahead as the barriers allow.
#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <numeric>
#include <queue>
#include <random>

#include "emulator.h"

Index threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {
namespace {

constexpr int kStackBytes = 256 << 10;

// ucontext only gives a fiber its stack. Switches use _longjmp, which makes no system call.
struct Thread {
  jmp_buf start, resume;
  int rank;           // its place in the order
  const char* where;  // what it waits at, or one of the two below
  int cluster_arrivals, cluster_waits;
};
constexpr char kNew[] = "not started";
constexpr char kExited[] = "exited";

using Lanes = std::array<u32, kWarpSize>;

struct Meeting {
  int arrived;
  Waiters waiters;
  Lanes offered, values;  // of a warp's meeting under way, and of its last one
};

struct Block {
  Meeting sync, maxima[kMaxThreads / kWarpSize], shuffles[kMaxThreads / kWarpSize];
  bool awaited_prior_grid;
};

struct Cluster {
  int first_block;
  int arrivals;  // at its barrier, in all phases
  Waiters waiters;
};

Thread threads[kMaxCluster * kMaxThreads];
Block blocks[kMaxCluster];
Cluster cluster;
int fibers;
jmp_buf scheduler;

std::vector<int> cluster_order, block_order, thread_order, schedule;
std::priority_queue<int, std::vector<int>, std::greater<>> ready;  // ranks
bool deadlocked;

int cluster_threads() { return launch->cluster * launch->threads; }

void fiber_main() {
  if (!_setjmp(threads[fibers].start)) _longjmp(scheduler, 1);
  launch->entry(launch->args);
  threads[this_thread].where = kExited;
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
  become(index);
  Thread& thread = threads[index];
  const bool is_new = thread.where == kNew;
  thread.where = nullptr;
  if (!_setjmp(scheduler)) _longjmp(is_new ? thread.start : thread.resume, 1);
}

[[noreturn]] void report_deadlock() {
  char text[400];
  int length = 0;
  const Thread *begin = threads, *end = threads + cluster_threads();
  for (const Thread* thread = begin; thread != end; ++thread) {
    const auto alike = [&](const Thread& other) { return other.where == thread->where; };
    if (std::any_of(begin, thread, alike)) continue;
    length += snprintf(text + length, sizeof(text) - length, "%s%td %s", length ? ", " : "",
                       std::count_if(begin, end, alike), thread->where);
  }
  fail("deadlock: %s", text);
}

void suspend(const char* where) {
  Thread& thread = threads[this_thread];
  thread.where = where;
  if (!_setjmp(thread.resume)) _longjmp(scheduler, 1);
  if (!deadlocked) return;
  threads[this_thread].where = where;
  report_deadlock();
}

// Waits until `count` threads have come. The last one waits too, so that the order holds.
void meet(const char* where, Meeting& meeting, int count) {
  meeting.waiters.push_back(this_thread);
  if (++meeting.arrived == count) {
    meeting.arrived = 0;
    meeting.values = meeting.offered;
    wake(meeting.waiters);
  }
  suspend(where);
}

// Gives every lane of the warp the values of all.
const Lanes& gather(const char* where, Meeting* meetings, u32 value) {
  Meeting& meeting = meetings[threadIdx.x / kWarpSize];
  meeting.offered[threadIdx.x % kWarpSize] = value;
  meet(where, meeting, kWarpSize);
  return meeting.values;
}

void arrange(std::vector<int>& order, int count, std::mt19937& random) {
  order.resize(count);
  std::iota(order.begin(), order.end(), 0);
  if (launch->order == Order::kReverse) std::ranges::reverse(order);
  if (launch->order == Order::kShuffled) std::ranges::shuffle(order, random);
}

void begin_cluster(int index, std::mt19937& random) {
  cluster = {.first_block = int(index * launch->cluster)};
  deadlocked = false;
  ready = {};
  schedule.clear();
  arrange(block_order, launch->cluster, random);
  for (int block : block_order) {
    blocks[block] = {};
    arrange(thread_order, launch->threads, random);
    for (int thread : thread_order) schedule.push_back(block * launch->threads + thread);
  }
  for (int rank = 0; rank < cluster_threads(); ++rank) {
    Thread& thread = threads[schedule[rank]];
    thread.rank = rank;
    thread.where = kNew;
    thread.cluster_arrivals = thread.cluster_waits = 0;
    ready.push(rank);
  }
  begin_shared();
  begin_mbarriers();
  begin_copies();
  begin_tma();
}

void end_cluster() {
  for (int index : schedule) {
    deadlocked = threads[index].where != kExited;
    if (deadlocked) switch_to(index);  // it makes the report, which so names its source line
  }
  for (int block : block_order) {
    become(block * launch->threads);
    if (!blocks[block].awaited_prior_grid) fail("the block never called await_prior_grid");
  }
  end_mbarriers();
  end_copies();
  end_tma();
}

}  // namespace

void run_grid() {
  while (fibers < cluster_threads()) add_fiber();
  gridDim.x = launch->blocks;
  blockDim.x = launch->threads;
  std::mt19937 random(launch->blocks);
  arrange(cluster_order, launch->blocks / launch->cluster, random);
  set_global_memory_open(false);  // for the first block only: it takes system calls
  for (int index : cluster_order) {
    begin_cluster(index, random);
    while (!ready.empty()) {
      const int rank = ready.top();
      ready.pop();
      switch_to(schedule[rank]);
    }
    end_cluster();
  }
}

void become(int thread) {
  this_thread = thread;
  this_block = thread / launch->threads;
  threadIdx.x = thread % launch->threads;
  blockIdx.x = cluster.first_block + this_block;
}

void wait(const char* where, Waiters& waiters) {
  waiters.push_back(this_thread);
  suspend(where);
}

void wake(Waiters& waiters) {
  for (int index : waiters) ready.push(threads[index].rank);
  waiters.clear();
}

int cluster_arrivals() { return threads[this_thread].cluster_arrivals; }
int cluster_waits() { return threads[this_thread].cluster_waits; }

}  // namespace emulator

namespace te::ptx {

using namespace emulator;

void sync_block() { meet("at sync_block", blocks[this_block].sync, launch->threads); }

u32 warp_max(u32 value) {
  return std::ranges::max(gather("at warp_max", blocks[this_block].maxima, value));
}

float shuffle_xor(float value, int lanes) {
  if (lanes < 0 || lanes >= kWarpSize) fail("a shuffle cannot reach across %d lanes", lanes);
  const Lanes& all = gather("at shuffle_xor", blocks[this_block].shuffles, bit_cast<u32>(value));
  return bit_cast<float>(all[threadIdx.x % kWarpSize ^ lanes]);
}

void await_prior_grid() {
  blocks[this_block].awaited_prior_grid = true;
  set_global_memory_open(true);
}

void cluster_arrive() {
  Thread& thread = threads[this_thread];
  if (thread.cluster_arrivals++ != thread.cluster_waits) fail("cluster_arrive twice, with no wait");
  if (++cluster.arrivals % cluster_threads() == 0) wake(cluster.waiters);
}

void cluster_wait() {
  Thread& thread = threads[this_thread];
  if (++thread.cluster_waits != thread.cluster_arrivals) fail("cluster_wait with no arrival");
  if (cluster.arrivals < thread.cluster_waits * cluster_threads()) {
    wait("at cluster_wait", cluster.waiters);
  }
}

}  // namespace te::ptx
