// Each block's shared memory, and what the TMA unit can see of it.
#include <cstring>

#include "emulator.h"

namespace emulator {
namespace {

// Shared memory as the TMA unit is sure to see it: as it was at the last fence, by any thread.
std::vector<u8> fenced[kMaxCluster];

struct Read {
  i64 begin, end;
};

// What each thread has read since its own last fence. A TMA load may overtake these reads.
std::vector<Read> unfenced[kMaxCluster * kMaxThreads];

void note_read(const u8* address, i64 bytes) {
  const i64 offset = address - launch->shared[this_block];
  if (u64(offset) >= u64(launch->shared_bytes)) return;
  unfenced[this_thread].push_back({offset, offset + bytes});
}

}  // namespace

void begin_shared() {
  for (int block = 0; block < launch->cluster; ++block) {
    std::memset(launch->shared[block], launch->poison, launch->shared_bytes);
    fenced[block].assign(launch->shared_bytes, launch->poison);
  }
  for (int i = 0; i < launch->cluster * launch->threads; ++i) unfenced[i].clear();
}

i64 shared_offset(const void* pointer, i64 bytes, int alignment, const char* what) {
  const i64 offset = static_cast<const u8*>(pointer) - launch->shared[this_block];
  if (offset < 0 || offset + bytes > launch->shared_bytes) {
    fail("%s of %lld bytes at %lld is outside the %lld bytes of shared memory", what, bytes, offset,
         launch->shared_bytes);
  }
  if (offset % alignment) fail("%s at %lld is not aligned to %d bytes", what, offset, alignment);
  return offset;
}

void require_fenced(const void* pointer, i64 bytes, const char* what) {
  if (std::memcmp(pointer, &fenced[this_block][ptx::shared_address(pointer)], bytes)) {
    fail("%s was written after the last fence_async_proxy", what);
  }
}

void require_reads_fenced(const void* box, i64 bytes) {
  const i64 begin = ptx::shared_address(box), end = begin + bytes;
  for (int thread = 0; thread < launch->threads; ++thread) {
    for (const Read& read : unfenced[this_block * launch->threads + thread]) {
      if (read.end <= begin || end <= read.begin) continue;
      fail("thread %d has read the box since its last fence_async_proxy", thread);
    }
  }
}

void publish(const void* pointer, i64 bytes) {
  std::memcpy(&fenced[this_block][ptx::shared_address(pointer)], pointer, bytes);
}

// What -fsanitize=kernel-address has a kernel call before each read.
extern "C" {
void __asan_load1_noabort(const u8* address) { note_read(address, 1); }
void __asan_load2_noabort(const u8* address) { note_read(address, 2); }
void __asan_load4_noabort(const u8* address) { note_read(address, 4); }
void __asan_load8_noabort(const u8* address) { note_read(address, 8); }
void __asan_load16_noabort(const u8* address) { note_read(address, 16); }
void __asan_loadN_noabort(const u8* address, i64 bytes) { note_read(address, bytes); }
}

}  // namespace emulator

namespace te::ptx {

using namespace emulator;

void* shared_memory() { return launch->shared[this_block]; }

u32 shared_address(const void* pointer) { return shared_offset(pointer, 0, 1, "an object"); }

void fence_async_proxy() {
  publish(shared_memory(), launch->shared_bytes);
  unfenced[this_thread].clear();
}

}  // namespace te::ptx
