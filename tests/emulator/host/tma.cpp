// mbarriers and the TMA unit, which here is as slow as it may be: a load poisons its box at once
// and lands only when a thread waits for it, and a store reaches memory when its block ends.
#include <algorithm>
#include <cstring>
#include <map>
#include <vector>

#include "emulator.h"

namespace emulator {
namespace {

constexpr u32 kMaxCount = (1 << 20) - 1;  // of an mbarrier's arrivals, and of its bytes
constexpr u64 kBarrierMark = 0x6d62617272696572;

// A te::TensorMap as launch.py encodes it.
struct Matrix {
  u8* base;
  i64 rows, cols, pitch, box_rows, box_cols, element_bytes;

  i64 box_bytes() const { return box_rows * box_cols * element_bytes; }
};

struct Transfer {
  Matrix matrix;
  i64 row, col;
  u8* box;

  // Calls visit(global address, offset in the box, bytes) for each row's part within the matrix.
  void for_each_run(auto visit) const {
    const Matrix& m = matrix;
    const i64 first = std::max(col, 0ll), end = std::min(col + m.box_cols, m.cols);
    if (first >= end) return;
    for (i64 r = std::max(row, 0ll); r < std::min(row + m.box_rows, m.rows); ++r) {
      visit(m.base + r * m.pitch + first * m.element_bytes,
            ((r - row) * m.box_cols + first - col) * m.element_bytes,
            (end - first) * m.element_bytes);
    }
  }
};

struct Barrier {
  i64 arrivals, missing_arrivals, missing_bytes;
  u32 parity;  // of the phase under way
  std::vector<Transfer> loads;
};

struct Store {
  enum State { kOpen, kCommitted, kRead };

  Transfer transfer;
  u32 thread;
  State state;
  std::vector<u8> data;  // the box when the store began
};

std::map<const u64*, Barrier> barriers;
std::vector<Store> stores;
// Shared memory as the TMA unit is sure to see it: as it was at the last fence, by any thread.
std::vector<u8> fenced;

i64 shared_offset(const void* pointer, i64 bytes, int alignment, const char* what) {
  const i64 offset = static_cast<const u8*>(pointer) - launch->shared;
  if (offset < 0 || offset + bytes > launch->shared_bytes) {
    fail("%s of %lld bytes at %lld is outside the %lld bytes of shared memory", what, bytes, offset,
         launch->shared_bytes);
  }
  if (offset % alignment) fail("%s at %lld is not aligned to %d bytes", what, offset, alignment);
  return offset;
}

void require_fenced(const void* pointer, i64 bytes, const char* what) {
  if (std::memcmp(pointer, &fenced[ptx::shared_address(pointer)], bytes)) {
    fail("%s was written after the last fence_async_proxy", what);
  }
}

// Makes what the TMA unit has itself written to a box visible to it.
void publish(const Transfer& load) {
  std::memcpy(&fenced[ptx::shared_address(load.box)], load.box, load.matrix.box_bytes());
}

Barrier& barrier_at(const u64* word) {
  if (!barriers.contains(word)) fail("the mbarrier has not been initialized");
  if (*word != kBarrierMark) fail("the mbarrier has been overwritten");
  return barriers[word];
}

void advance(Barrier& barrier) {
  if (barrier.missing_arrivals == 0 && barrier.missing_bytes == 0) {
    barrier.missing_arrivals = barrier.arrivals;
    barrier.parity ^= 1;
  }
  wake(&barrier);
}

void land_one(Barrier& barrier) {
  const Transfer load = barrier.loads.front();
  barrier.loads.erase(barrier.loads.begin());
  std::memset(load.box, 0, load.matrix.box_bytes());
  load.for_each_run([&](u8* global, i64 at, i64 n) { std::memcpy(load.box + at, global, n); });
  publish(load);
  barrier.missing_bytes -= load.matrix.box_bytes();
  advance(barrier);
}

Matrix decode(const TensorMap* map) {
  Matrix matrix;
  std::memcpy(&matrix, map, sizeof(matrix));
  if (!matrix.base) fail("the tensor map is blank");
  return matrix;
}

Transfer begin_transfer(const TensorMap* map, int row, int col, const void* box) {
  const Matrix matrix = decode(map);
  const i64 offset = shared_offset(box, matrix.box_bytes(), 128, "a box");
  if (col * matrix.element_bytes % 16) fail("a box at column %d is not aligned to 16 bytes", col);
  require_fenced(box, matrix.box_bytes(), "the box");
  // Faults now, while the thread is known, if the global memory is out of reach.
  const Transfer transfer{matrix, row, col, launch->shared + offset};
  transfer.for_each_run([](volatile u8* global, i64, i64 n) { u8(global[0] + global[n - 1]); });
  return transfer;
}

}  // namespace

void begin_tma() {
  barriers.clear();
  stores.clear();
  fenced.assign(launch->shared, launch->shared + launch->shared_bytes);
}

void end_tma() {
  for (const auto& [word, barrier] : barriers) {
    if (!barrier.loads.empty()) fail("the block ended with a TMA load in flight");
  }
  for (const Store& store : stores) {
    threadIdx.x = store.thread;
    if (store.state != Store::kRead) fail("the block ended before a TMA store had read its box");
    store.transfer.for_each_run(
        [&](u8* global, i64 at, i64 n) { std::memcpy(global, &store.data[at], n); });
  }
}

}  // namespace emulator

namespace te::ptx {

using namespace emulator;

u32 shared_address(const void* pointer) { return shared_offset(pointer, 0, 1, "an object"); }

void mbarrier_init(u64* word, u32 arrivals) {
  shared_offset(word, sizeof(*word), sizeof(*word), "an mbarrier");
  if (arrivals < 1 || arrivals > kMaxCount) fail("an mbarrier cannot count %u arrivals", arrivals);
  if (!barriers.emplace(word, Barrier{arrivals, arrivals}).second) {
    fail("the mbarrier has been initialized before");
  }
  *word = kBarrierMark;
}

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
      wait("at an mbarrier that lacks arrivals", &barrier);
    } else if (barrier.loads.empty()) {
      wait("at an mbarrier whose bytes do not add up", &barrier);
    } else {
      land_one(barrier);
    }
  }
  return true;
}

void fence_async_proxy() { std::memcpy(fenced.data(), launch->shared, launch->shared_bytes); }

void tma_prefetch_map(const TensorMap* map) { decode(map); }

void tma_load(void* box, const TensorMap* map, int row, int col, u64* word, u64) {
  Barrier& barrier = barrier_at(word);
  require_fenced(word, sizeof(*word), "the mbarrier");
  barrier.loads.push_back(begin_transfer(map, row, col, box));
  std::memset(box, launch->poison, barrier.loads.back().matrix.box_bytes());
  publish(barrier.loads.back());
  wake(&barrier);
}

void tma_store(const TensorMap* map, int row, int col, const void* box) {
  if (row < 0 || col < 0) fail("a TMA store cannot start at (%d, %d)", row, col);
  const Transfer store = begin_transfer(map, row, col, box);
  stores.push_back(
      {store, threadIdx.x, Store::kOpen, {store.box, store.box + store.matrix.box_bytes()}});
}

void tma_store_commit() {
  for (Store& store : stores) {
    if (store.thread == threadIdx.x && store.state == Store::kOpen) store.state = Store::kCommitted;
  }
}

void tma_store_await_read() {
  for (Store& store : stores) {
    if (store.thread != threadIdx.x || store.state != Store::kCommitted) continue;
    if (std::memcmp(store.transfer.box, store.data.data(), store.data.size())) {
      fail("a box changed before its TMA store had read it");
    }
    store.state = Store::kRead;
  }
}

}  // namespace te::ptx
