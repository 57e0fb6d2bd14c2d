// The TMA unit, which here is as slow as it may be: a load poisons its box at once and lands only
// when a thread waits for it, and a store reaches memory when its cluster ends.
#include <algorithm>
#include <cstring>

#include "emulator.h"

namespace emulator {
namespace {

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

struct Store {
  enum State { kOpen, kCommitted, kRead };

  Transfer transfer;
  int thread;
  State state;
  std::vector<u8> data;  // the box when the store began
};

std::vector<Store> stores;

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
  const Transfer transfer{matrix, row, col, launch->shared[this_block] + offset};
  transfer.for_each_run([](volatile u8* global, i64, i64 n) { u8(global[0] + global[n - 1]); });
  return transfer;
}

}  // namespace

void begin_tma() { stores.clear(); }

void end_tma() {
  for (const Store& store : stores) {
    become(store.thread);
    if (store.state != Store::kRead) fail("the block ended before a TMA store had read its box");
    store.transfer.for_each_run(
        [&](u8* global, i64 at, i64 n) { std::memcpy(global, &store.data[at], n); });
  }
}

}  // namespace emulator

namespace te::ptx {

using namespace emulator;

void tma_prefetch_map(const TensorMap* map) { decode(map); }

void tma_load(void* box, const TensorMap* map, int row, int col, u64* word) {
  const Transfer load = begin_transfer(map, row, col, box);
  const i64 bytes = load.matrix.box_bytes();
  require_reads_fenced(box, bytes);
  deliver(box, bytes, word, [=] {
    std::memset(box, 0, bytes);
    load.for_each_run([&](u8* global, i64 at, i64 n) { std::memcpy(load.box + at, global, n); });
    publish(box, bytes);
  });
  publish(box, bytes);
  require_fenced(word, sizeof(*word), "the mbarrier");
}

void tma_store(const TensorMap* map, int row, int col, const void* box) {
  if (row < 0 || col < 0) fail("a TMA store cannot start at (%d, %d)", row, col);
  const Transfer store = begin_transfer(map, row, col, box);
  stores.push_back(
      {store, this_thread, Store::kOpen, {store.box, store.box + store.matrix.box_bytes()}});
}

void tma_store_commit() {
  for (Store& store : stores) {
    if (store.thread == this_thread && store.state == Store::kOpen) store.state = Store::kCommitted;
  }
}

void tma_store_await_read() {
  for (Store& store : stores) {
    if (store.thread != this_thread || store.state != Store::kCommitted) continue;
    if (std::memcmp(store.transfer.box, store.data.data(), store.data.size())) {
      fail("a box changed before its TMA store had read it");
    }
    store.state = Store::kRead;
  }
}

}  // namespace te::ptx
