// Runs a grid cluster by cluster, with a fiber for each thread. Of the threads that can run, the
// first in the launch's order always does, so some get as far ahead as the barriers allow.
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cstdio>
#include <numeric>
#include <random>
#include <utility>

#include "emulator.h"

Index threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {
namespace {

constexpr int kStackBytes = 256 << 10;

// ucontext only gives a fiber its stack. The compiler's own jumps switch many times faster.
using Context = void* [5];

[[noreturn, gnu::noipa]] void jump(Context& to) { __builtin_longjmp(to, 1); }

// Returns when something jumps to `from`.
[[gnu::noipa]] void swap(Context& from, Context& to) {
  if (!__builtin_setjmp(from)) jump(to);
}

struct Thread {
  Context start, resume;
  int block;          // within the cluster
  int rank;           // its place in the order
  const char* where;  // what it waits at, or one of the two below
  int cluster_arrivals, cluster_waits;
};
constexpr char kNew[] = "not started";
constexpr char kExited[] = "exited";

// The ranks of the threads that can run.
class Ready {
 public:
  void add(int rank) {
    words_[rank / 64] |= 1ull << rank % 64;
    first_ = std::min(first_, rank / 64);
  }

  // The least, or -1.
  int take() {
    while (first_ < kWords && !words_[first_]) ++first_;
    if (first_ == kWords) return -1;
    const int rank = first_ * 64 + std::countr_zero(words_[first_]);
    words_[first_] &= words_[first_] - 1;
    return rank;
  }

 private:
  static constexpr int kWords = kMaxCluster * kMaxThreads / 64;
  u64 words_[kWords] = {};
  int first_ = 0;
};

struct Cluster {
  int first_block;
  int arrivals;  // at its barrier, in all phases
  Waiters waiters;
};

Thread threads[kMaxCluster * kMaxThreads];
bool waited_for_dependency[kMaxCluster];
Cluster cluster;
int fibers;
Context scheduler;

std::vector<int> cluster_order, block_order, thread_order, schedule;
Ready ready;
bool deadlocked;

int cluster_threads() { return launch->cluster * launch->threads; }

// Where a thread goes on from.
Context& enter(int index) {
  become(index);
  Thread& thread = threads[index];
  return std::exchange(thread.where, nullptr) == kNew ? thread.start : thread.resume;
}

Context& enter_next() {
  const int rank = ready.take();
  return rank < 0 ? scheduler : enter(schedule[rank]);
}

void fiber_main() {
  if (!__builtin_setjmp(threads[fibers].start)) jump(scheduler);
  launch->entry(launch->args);
  threads[this_thread].where = kExited;
  jump(enter_next());
}

void add_fiber() {
  void* stack = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (stack == MAP_FAILED) fail("no memory for a stack");
  mprotect(stack, getpagesize(), PROT_NONE);
  ucontext_t context;
  getcontext(&context);
  const size_t stagger = fibers % 64 * 320;  // or the stacks' tops share a few sets of the cache
  context.uc_stack = {.ss_sp = stack, .ss_size = kStackBytes - stagger};
  context.uc_link = nullptr;
  makecontext(&context, fiber_main, 0);
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
  ++fibers;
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

void arrange(std::vector<int>& order, int count, Order how, std::mt19937& random) {
  order.resize(count);
  std::iota(order.begin(), order.end(), 0);
  if (how == Order::kReverse) std::ranges::reverse(order);
  if (how == Order::kShuffled) std::ranges::shuffle(order, random);
}

void begin_cluster(int index, std::mt19937& random) {
  cluster = {.first_block = int(index * launch->cluster)};
  deadlocked = false;
  ready = {};
  schedule.clear();
  arrange(block_order, launch->cluster, launch->order, random);
  for (int block : block_order) {
    waited_for_dependency[block] = false;
    arrange(thread_order, launch->threads, launch->order, random);
    for (int thread : thread_order) schedule.push_back(block * launch->threads + thread);
  }
  for (int rank = 0; rank < cluster_threads(); ++rank) {
    Thread& thread = threads[schedule[rank]];
    thread.block = schedule[rank] / launch->threads;
    thread.rank = rank;
    thread.where = kNew;
    thread.cluster_arrivals = thread.cluster_waits = 0;
    ready.add(rank);
  }
  begin_warps();
  begin_barriers();
  begin_registers();
  begin_matmuls();
  begin_shared();
  begin_mbarriers();
  begin_copies();
  begin_tma();
}

void end_cluster() {
  for (int index : schedule) {
    deadlocked = threads[index].where != kExited;
    if (deadlocked) swap(scheduler, enter(index));  // it reports, and so names its source line
  }
  for (int block : block_order) {
    become(block * launch->threads);
    if (!waited_for_dependency[block]) fail("the block never called grid_dependency_wait");
  }
  end_matmuls();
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
  arrange(cluster_order, launch->blocks / launch->cluster, launch->grid_order, random);
  set_global_memory_open(false);  // for the first block only: it takes system calls
  for (int index : cluster_order) {
    begin_cluster(index, random);
    swap(scheduler, enter_next());
    end_cluster();
  }
}

void become(int thread) {
  this_thread = thread;
  this_block = threads[thread].block;
  threadIdx.x = thread - this_block * launch->threads;
  blockIdx.x = cluster.first_block + this_block;
}

void suspend(const char* where) {
  Thread& thread = threads[this_thread];
  thread.where = where;
  swap(thread.resume, enter_next());
  if (!deadlocked) return;
  thread.where = where;
  report_deadlock();
}

bool Meeting::join(const char* at, int count) {
  if (!waiters.empty() && at != where) fail("this thread is %s, but others are %s", at, where);
  where = at;
  waiters.push_back(this_thread);
  return int(waiters.size()) == count;
}

void wait(const char* where, Waiters& waiters) {
  waiters.push_back(this_thread);
  suspend(where);
}

void wake(Waiters& waiters) {
  for (int index : waiters) ready.add(threads[index].rank);
  waiters.clear();
}

int cluster_arrivals() { return threads[this_thread].cluster_arrivals; }
int cluster_waits() { return threads[this_thread].cluster_waits; }

}  // namespace emulator

namespace te::ptx {

using namespace emulator;

void grid_dependency_wait() {
  waited_for_dependency[this_block] = true;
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
