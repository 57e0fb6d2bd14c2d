// Each block's shared memory, and what the TMA unit can see of it.
#include <cstring>

#include "emulator.h"

namespace emulator {
namespace {

// Shared memory as the TMA unit is sure to see it: as it was at the last fence, by any thread.
std::vector<u8> fenced[kMaxCluster];

}  // namespace

void begin_shared() {
  for (int block = 0; block < launch->cluster; ++block) {
    std::memset(launch->shared[block], launch->poison, launch->shared_bytes);
    fenced[block].assign(launch->shared_bytes, launch->poison);
  }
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

void publish(const void* pointer, i64 bytes) {
  std::memcpy(&fenced[this_block][ptx::shared_address(pointer)], pointer, bytes);
}

}  // namespace emulator

namespace te::ptx {

using namespace emulator;

void* shared_memory() { return launch->shared[this_block]; }

u32 shared_address(const void* pointer) { return shared_offset(pointer, 0, 1, "an object"); }

void fence_async_proxy() { publish(shared_memory(), launch->shared_bytes); }

}  // namespace te::ptx
