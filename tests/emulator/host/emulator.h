// What the parts of the emulator's library share.
#pragma once

#include <array>
#include <functional>
#include <vector>

#include "common/ptx_matrix.cuh"

namespace emulator {

using namespace te;

constexpr int kMaxFrames = 16;
constexpr int kMaxThreads = 1024;  // of a block
constexpr int kMaxCluster = 8;
constexpr int kWarpgroupSize = 4 * kWarpSize;

struct Mapping {
  u8* start;
  i64 bytes;
  i64 protection;
};

enum class Order : i64 { kForward, kReverse, kShuffled };

// Mirrored in launch.py.
struct Launch {
  void (*entry)(const void* args);
  const void* args;
  i64 blocks, threads, cluster;
  u8* shared[kMaxCluster];
  i64 shared_bytes;
  const Mapping* global;
  i64 mappings;
  Order order, grid_order;  // within a cluster, and of the clusters
  i64 poison;
  i64 milliseconds;  // of CPU time, after which the kernel is taken to hang

  // Written on failure.
  const void* address;     // of a bad access
  i64 frames[kMaxFrames];  // the call stack, as offsets into the kernel's library
  char message[512];
};

inline Launch* launch;

// ---- launch.cpp

// Ends the launch. Leaves by longjmp, so callers may hold nothing that has a destructor.
[[noreturn, gnu::format(printf, 1, 2)]] void fail(const char* format, ...);

// While it is closed, any access to global memory fails.
void set_global_memory_open(bool open);

// Fails unless the address is aligned.
void require_aligned(const void* global, int alignment, const char* what);

// ---- block.cpp

// The running thread's block, and the thread itself, counted within their cluster.
inline int this_block, this_thread;

void run_grid();

// Sets the indices to those of a thread of the cluster, to run it or to blame it.
void become(int thread);

// Suspends this thread until another wakes the same list.
using Waiters = std::vector<int>;
void wait(const char* where, Waiters& waiters);
void wake(Waiters& waiters);

// Threads that wait for each other.
struct Meeting {
  const char* where;
  Waiters waiters;

  // Joins, and says whether that makes `count`. The caller then suspends, even if it is the last
  // and has woken them all, so that the order of threads holds.
  bool join(const char* at, int count);
};
void suspend(const char* where);

// How many times this thread has called cluster_arrive, and cluster_wait.
int cluster_arrivals();
int cluster_waits();

// ---- warp.cpp

// Waits for the whole warp. The last lane to come calls `work`, with what each lane has brought.
using Lanes = std::array<void*, kWarpSize>;
void meet_warp(const char* where, void* brought = nullptr, void (*work)(const Lanes&) = nullptr);

// This thread's warp's meeting.
Meeting& warp_meeting();

// ---- values.cpp

// Adds as the atomic units do, which flush subnormals.
float atomic_sum(float a, float b);

// ---- shared.cpp

// Where the 128-byte swizzle puts an offset in shared memory.
constexpr i64 swizzle(i64 offset) { return offset ^ (offset >> 3 & 0x70); }

// A kernel reports its own accesses. A twin reports those that it makes for the thread.
void note_read(const void* pointer, i64 bytes);
void note_write(const void* pointer, i64 bytes);

// Where the bytes lie in this block's shared memory. Fails unless they do, and are aligned.
i64 shared_offset(const void* pointer, i64 bytes, int alignment, const char* what);

// Fails unless the TMA unit is sure to see the bytes as they are now.
void require_fenced(const void* pointer, i64 bytes, const char* what);

// Fails unless every thread that has read the box has called fence_async_proxy since.
void require_reads_fenced(const void* box, i64 bytes);

// Says that the TMA unit has itself written the bytes.
void publish(const void* pointer, i64 bytes);

// ---- mbarrier.cpp

// Poisons the target. `land` writes it as late as it can: when the barrier lacks only bytes, and
// a thread waits there.
void deliver(void* target, i64 bytes, const u64* barrier, std::function<void()> land);

// ---- Before and after each cluster

void begin_warps();
void begin_barriers();
void begin_registers();
void begin_matmuls();
void end_matmuls();
void begin_shared();
void begin_mbarriers();
void end_mbarriers();
void begin_copies();
void end_copies();
void begin_tma();
void end_tma();

}  // namespace emulator
