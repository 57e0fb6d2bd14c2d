// What the parts of the emulator's library share.
#pragma once

#include "common/ptx.cuh"

namespace emulator {

using namespace te;

constexpr int kMaxFrames = 16;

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
  i64 blocks, threads;
  u8* shared;
  i64 shared_bytes;
  const Mapping* global;
  i64 mappings;
  Order order;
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

// ---- block.cpp

void run_grid();

// Suspends this thread until another calls wake(object).
void wait(const char* where, const void* object);
void wake(const void* object);

// ---- tma.cpp

void begin_tma();
void end_tma();

}  // namespace emulator
