// The TMA unit, which here is as slow as it may be: a load poisons its box at once and lands only
// when a thread waits for it, and a store reaches memory when it is awaited or its cluster ends.
#include <algorithm>
#include <cstring>

#include "emulator.h"

namespace emulator {
namespace {

constexpr int kAxes = 5, kLast = kAxes - 1;
using Point = std::array<i64, kAxes>;

// A te::TensorMap as launch.py encodes it, with leading axes of one element to make five.
struct Tensor {
  u8* base;
  Point shape, pitches;
  int box[kAxes];
  int axes, swizzled;
};

struct Transfer {
  Tensor tensor;
  Point at;
  u8* box;

  i64 row_bytes() const { return tensor.box[kLast] * tensor.pitches[kLast]; }
  i64 rows() const { return i64{tensor.box[0]} * tensor.box[1] * tensor.box[2] * tensor.box[3]; }
  i64 bytes() const { return rows() * row_bytes(); }

  // The start of the tensor's row for a row of the box, or null if that is past an edge.
  u8* global_row(int row) const {
    u64 global = u64(tensor.base);  // the sum wraps round, as on the GPU
    for (int axis = kLast - 1; axis >= 0; row /= tensor.box[axis--]) {
      const i64 index = at[axis] + row % tensor.box[axis];
      if (index < 0 || index >= tensor.shape[axis]) return nullptr;
      global += u64(index) * tensor.pitches[axis];
    }
    return reinterpret_cast<u8*>(global);
  }

  // Calls visit(global address, offset in the box, bytes) for all that is within the tensor.
  void for_each_run(auto visit) const {
    const i64 size = tensor.pitches[kLast], left = at[kLast] * size;
    const i64 first = std::max(left, 0ll);
    const i64 end = std::min(left + row_bytes(), tensor.shape[kLast] * size);
    const i64 longest = tensor.swizzled ? kVectorBytes : row_bytes();
    for (int row = 0; row < rows(); ++row) {
      u8* global = global_row(row);
      for (i64 byte = first; global && byte < end; byte += longest) {
        const i64 offset = row * row_bytes() + byte - left;
        visit(global + byte, tensor.swizzled ? swizzle(offset) : offset,
              std::min(longest, end - byte));
      }
    }
  }
};

struct Store {
  Transfer transfer;
  bool adds;
  std::vector<u8> data;  // the box when the store began

  void land() const {
    transfer.for_each_run([&](u8* global, i64 at, i64 bytes) {
      if (!adds) return void(std::memcpy(global, &data[at], bytes));
      float* sums = reinterpret_cast<float*>(global);
      const float* terms = reinterpret_cast<const float*>(&data[at]);
      std::transform(sums, sums + bytes / sizeof(float), terms, sums, atomic_sum);
    });
  }
};

// A thread's stores that have not landed, oldest first.
struct Stores {
  std::vector<Store> all;
  size_t read, committed;  // how many of them
};

std::vector<Stores> stores;  // by thread

Tensor decode(const TensorMap* map) {
  Tensor tensor;
  std::memcpy(&tensor, map, sizeof(tensor));
  if (!tensor.axes) fail("the tensor map is blank");
  return tensor;
}

Transfer begin_transfer(const Tensor& tensor, const Point& at, const void* box, int alignment) {
  const Transfer transfer{tensor, at, static_cast<u8*>(const_cast<void*>(box))};
  shared_offset(box, transfer.bytes(), alignment, "a box");
  require_fenced(box, transfer.bytes(), "the box");
  // Faults now, while the thread is known, if the global memory is out of reach.
  transfer.for_each_run([](volatile u8* global, i64, i64 n) { u8(global[0] + global[n - 1]); });
  return transfer;
}

Transfer begin_box(const TensorMap* map, int axes, const Point& at, const void* box) {
  const Tensor tensor = decode(map);
  if (tensor.axes != axes) fail("the tensor map has %d axes, not %d", tensor.axes, axes);
  if (at[kLast] * tensor.pitches[kLast] % kVectorBytes) {
    fail("a box at column %lld is not aligned to 16 bytes", at[kLast]);
  }
  return begin_transfer(tensor, at, box, tensor.swizzled ? 1024 : 128);
}

// A run is the only box of a tensor of one row.
Transfer begin_run(const void* global, const void* shared, int bytes) {
  if (bytes <= 0 || bytes % kVectorBytes) fail("a run of %d bytes is not whole vectors", bytes);
  require_aligned(global, kVectorBytes, "run");
  u8* base = static_cast<u8*>(const_cast<void*>(global));
  const Tensor row{base, {1, 1, 1, 1, bytes}, {0, 0, 0, 0, 1}, {1, 1, 1, 1, bytes}};
  return begin_transfer(row, {}, shared, kVectorBytes);
}

void start_load(const Transfer& load, u64* word) {
  // For what lies past an edge, the GPU reads the tensor's base and drops the result.
  u8(+*static_cast<volatile u8*>(load.tensor.base));
  require_reads_fenced(load.box, load.bytes());
  deliver(load.box, load.bytes(), word, [=] {
    std::memset(load.box, 0, load.bytes());
    load.for_each_run([&](u8* global, i64 at, i64 n) { std::memcpy(load.box + at, global, n); });
    publish(load.box, load.bytes());
  });
  publish(load.box, load.bytes());
  require_fenced(word, sizeof(*word), "the mbarrier");
}

void start_store(const Transfer& store, bool adds) {
  stores[this_thread].all.push_back({store, adds, {store.box, store.box + store.bytes()}});
}

}  // namespace

void begin_tma() { stores.assign(launch->cluster * launch->threads, {}); }

void end_tma() {
  for (int thread = 0; thread < int(stores.size()); ++thread) {
    become(thread);
    const Stores& mine = stores[thread];
    if (mine.read < mine.all.size()) fail("the block ended before a TMA store had read its box");
    for (const Store& store : mine.all) store.land();
  }
}

}  // namespace emulator

namespace te::ptx {

using namespace emulator;

void tma_prefetch_map(const TensorMap* map) { decode(map); }

void tma_load(void* box, const TensorMap* map, int row, int col, u64* word) {
  start_load(begin_box(map, 2, {0, 0, 0, row, col}, box), word);
}

void tma_load_5d(void* box, const TensorMap* map, const int (&at)[5], u64* word) {
  start_load(begin_box(map, 5, {at[0], at[1], at[2], at[3], at[4]}, box), word);
}

void tma_load_run(void* to, const void* from, u32 bytes, u64* word) {
  start_load(begin_run(from, to, bytes), word);
}

void tma_add_run(float* to, const float* from, u32 bytes) {
  start_store(begin_run(to, from, bytes), true);
}

void tma_store(const TensorMap* map, int row, int col, const void* box) {
  if (row < 0 || col < 0) fail("a TMA store cannot start at (%d, %d)", row, col);
  start_store(begin_box(map, 2, {0, 0, 0, row, col}, box), false);
}

void tma_store_commit() { stores[this_thread].committed = stores[this_thread].all.size(); }

void tma_store_await_read() {
  for (Stores& mine = stores[this_thread]; mine.read < mine.committed; ++mine.read) {
    const Store& store = mine.all[mine.read];
    if (std::memcmp(store.transfer.box, store.data.data(), store.data.size())) {
      fail("a box changed before its TMA store had read it");
    }
  }
}

void tma_store_await() {
  tma_store_await_read();
  Stores& mine = stores[this_thread];
  for (size_t i = 0; i < mine.read; ++i) mine.all[i].land();
  mine.all.erase(mine.all.begin(), mine.all.begin() + mine.read);
  mine.read = mine.committed = 0;
}

}  // namespace te::ptx
