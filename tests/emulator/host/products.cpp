// A warpgroup's products, as slow as they may be. A product poisons its sums when it starts, and is
// computed when a thread first awaits it. Each thread gets its sums at its own wait. Warps wait for
// each other only so far as a product cannot end before all have started it.
#include <algorithm>
#include <deque>
#include <memory>

#include "operand.h"

namespace emulator {
namespace {

constexpr int kGroupRows = 4 * kWarpRows;

struct Product {
  ProductForm form;
  int group;
  Operand a, b;
  std::shared_ptr<float[]> sums;  // [64, n], shared by a chain of products on one accumulator
  int started, retired;           // by how many threads
  bool computed;

  struct Registers {
    float* d;
    const u32* a;
    u32 a_at_start[4];
  } registers[kWarpgroupSize];
};

// How far a thread has come, in products since its block began.
struct Progress {
  int started, retired;
  int closed_groups;
  bool fenced;
};

struct Warpgroup {
  std::deque<Product> products;  // those that some thread has yet to retire
  int first;                     // the number of the first of them
  Progress progress[kWarpgroupSize];
  Waiters waiters;

  Product& product(int number) { return products[number - first]; }
};

Warpgroup warpgroups[kMaxCluster][kMaxThreads / kWarpgroupSize];

Warpgroup& this_warpgroup() { return warpgroups[this_block][threadIdx.x / kWarpgroupSize]; }
int member() { return threadIdx.x % kWarpgroupSize; }
Progress& progress() { return this_warpgroup().progress[member()]; }

// This thread's warp's rows of the sums.
float* warp_sums(const Product& product) {
  return &product.sums[member() / kWarpSize * kWarpRows * product.form.n];
}

// The newest product that this thread has in flight on any of these registers.
const Product* product_on(const float* d, int n) {
  for (int number = progress().started; number-- > progress().retired;) {
    const Product& product = this_warpgroup().product(number);
    const float* other = product.registers[member()].d;
    if (other == d && product.form.n == n) return &product;
    if (other < d + n / 2 && d < other + product.form.n / 2) {
      fail("products of different shapes are in flight on the same sums");
    }
  }
  return nullptr;
}

void require_poison(const float* d, int n) {
  const u8* bytes = reinterpret_cast<const u8*>(d);
  if (bytes[0] != launch->poison || std::memcmp(bytes, bytes + 1, n / 2 * sizeof(float) - 1)) {
    fail("the sums were written before their product had ended");
  }
}

// What the first thread to start a product does for all.
void open_product(const ProductForm& form, bool a_is_shared, const Product* earlier) {
  if (form.n % 8 || form.n > 256) fail("a product cannot have %d columns", form.n);
  Product& product = this_warpgroup().products.emplace_back(form, progress().closed_groups);
  if (a_is_shared) product.a = Operand(form.a, form.transpose_a, kGroupRows);
  product.b = Operand(form.b, form.transpose_b, form.n);
  product.sums = earlier ? earlier->sums : std::make_shared<float[]>(kGroupRows * form.n);
}

void compute(Product& product) {
  static float a[kGroupRows * kDepth], b[kDepth * 256];
  const float* values = values_of(product.form.is_f16);
  const int n = product.form.n;
  if (product.registers[0].a) {
    for (int i = 0; i < kWarpgroupSize; ++i) {
      place_words(a + i / kWarpSize * kWarpRows * kDepth, i % kWarpSize,
                  product.registers[i].a_at_start, values);
    }
  } else {
    product.a.read(a, kDepth, 1, values);
  }
  product.b.read(b, 1, n, values);
  if (!product.form.accumulate) std::fill_n(product.sums.get(), kGroupRows * n, 0.f);
  add_product(product.sums.get(), a, b, kGroupRows, n);
  product.computed = true;
}

// Ends this thread's oldest product.
void retire(Product& product) {
  const Product::Registers& mine = product.registers[member()];
  if (mine.a && std::memcmp(mine.a, mine.a_at_start, sizeof(mine.a_at_start))) {
    fail("an operand in registers changed before its product had ended");
  }
  ++progress().retired;
  if (!product_on(mine.d, product.form.n)) {
    require_poison(mine.d, product.form.n);
    take_sums(warp_sums(product), product.form.n, member() % kWarpSize, mine.d);
  }
  if (++product.retired < kWarpgroupSize) return;
  this_warpgroup().products.pop_front();
  ++this_warpgroup().first;
}

}  // namespace

void begin_products() {
  for (int block = 0; block < launch->cluster; ++block) {
    for (int i = 0; i * kWarpgroupSize < launch->threads; ++i) warpgroups[block][i] = {};
  }
}

void end_products() {
  for (int thread = 0; thread < launch->cluster * launch->threads; ++thread) {
    become(thread);
    if (progress().retired < progress().started) fail("the thread ended with a product in flight");
  }
}

void fence_products() {
  meet_warp("at warpgroup_fence");
  progress().fenced = true;
}

void start_product(const ProductForm& form, float* d, const u32* a) {
  Warpgroup& group = this_warpgroup();
  Progress& mine = progress();
  if (!mine.fenced) fail("no warpgroup_fence before the first product of a group");
  const Product* earlier = product_on(d, form.n);
  if (mine.started == group.first + int(group.products.size())) open_product(form, !a, earlier);
  Product& product = group.product(mine.started++);
  if (product.form != form || product.group != mine.closed_groups) {
    fail("the threads of a warpgroup disagree about a product");
  }
  Product::Registers& registers = product.registers[member()] = {d, a};
  if (a) std::memcpy(registers.a_at_start, a, sizeof(registers.a_at_start));
  if (!earlier) {
    place_sums(warp_sums(product), form.n, member() % kWarpSize, d);
    std::memset(d, launch->poison, form.n / 2 * sizeof(float));
  }
  if (++product.started == kWarpgroupSize) wake(group.waiters);
}

void commit_products() {
  ++progress().closed_groups;
  progress().fenced = false;
}

void await_products(int pending_groups) {
  meet_warp("at warpgroup_await");
  Warpgroup& group = this_warpgroup();
  for (const Progress& mine = progress(); mine.retired < mine.started;) {
    Product& product = group.product(mine.retired);
    if (product.group >= mine.closed_groups - pending_groups) return;
    while (product.started < kWarpgroupSize) {
      wait("at a product that part of the warpgroup has not started", group.waiters);
    }
    if (!product.computed) compute(product);
    retire(product);
  }
}

}  // namespace emulator
