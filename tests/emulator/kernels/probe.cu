// Applies each function of the PTX layer to given values, and writes down what it returns.
#include "common/ptx.cuh"

namespace te {

struct ValuesArgs {
  const u32 *a, *b, *c;  // [count], which is the number of threads
  u32* results;          // [functions, count], in the order of test_twins.py
  u64* words;            // [count], scratch
  u64* totals;           // [3], zero on entry
  int count;
};

template <class Cfg>
__global__ void probe_values(const __grid_constant__ ValuesArgs args) {
  ptx::grid_dependency_wait();
  const int i = blockIdx.x * Cfg::kThreads + threadIdx.x;
  const u32 a = args.a[i], b = args.b[i], c = args.c[i];
  const float x = bit_cast<float>(a), y = bit_cast<float>(b), z = bit_cast<float>(c);
  u32* next = args.results + i;
  const auto put = [&](u32 bits) {
    *next = bits;
    next += args.count;
  };
  const auto put_float = [&](float value) { put(bit_cast<u32>(value)); };

  put(ptx::warp_max(b));
  put_float(ptx::shuffle_xor(x, i / kWarpSize % kWarpSize));
  put(ptx::warp_any(c % 64 == 0));
  put(ptx::uniform(b));
  put(ptx::permute_bytes(a, b, c));
  put(ptx::funnel_shift(a, b, c));
  const u32 words[8] = {a, b, c, ~a, ~b, ~c, a + b, b + c};
  u32 moved[4];
  ptx::shift_vectors(moved, words, words + 4, i);
  for (const u32 word : moved) put(word);
  put(ptx::blend_bits(c, a, b));
  put(ptx::multiply_wide(b, c) >> 16);
  put_float(ptx::exp2(x));
  put_float(ptx::log2(x));
  put_float(ptx::reciprocal(x));
  put_float(ptx::square_root(x));
  put_float(fmaxf(x, y));
  put_float(fminf(x, y));
  put_float(ptx::max_or_nan(x, y));
  put_float(ptx::saturate(x) + 0);  // the manual leaves the sign of a zero open
  put(ptx::max_or_nan_bf16x2(ptx::abs_bf16x2(a), b));  // a NaN's magnitude is any NaN
  put(ptx::max_bf16x2(a, b));
  put(ptx::fma_bf16x2(a, b, c));
  put_float(fabsf(x));
  put_float(sqrtf(x));
  put_float(fmaf(z, z, -(z * z)));
  put(ptx::to_f16x2(x, y));
  put(ptx::to_bf16x2(x, y));
  put_float(ptx::from_f16(u16(a)));

  // Each atomic on a word of this thread's own: what it returns, then what it leaves.
  u64* word = args.words + i;
  const u64 ab = u64{a} << 32 | b, bc = u64{b} << 32 | c;
  *word = ab;
  put(ptx::atomic_max(word, bc) >> 32);
  put(ptx::atomic_add(word, bc) >> 32);
  put(ptx::atomic_add(word, 0) >> 32);
  *next = a;
  const u32 old = ptx::atomic_max(reinterpret_cast<int*>(next), b);
  next += args.count;
  put(old);
  *next = a;
  ptx::reduce_add(reinterpret_cast<float*>(next), y);
  next += args.count;

  // And on words that all threads share.
  ptx::atomic_max(reinterpret_cast<int*>(args.totals), c);
  ptx::atomic_max(args.totals + 1, bc);
  ptx::atomic_add(args.totals + 2, bc);

#if TE_HAS_FP8_CONVERSION
  put(ptx::min_magnitude_f16x2(a, b & 0xbfffbfff));  // b is kept finite
  put(ptx::to_e4m3x2(x, y));
  put(ptx::to_e5m2x2(x, y));
  put(ptx::e4m3x2_to_f16x2(u16(a)));
#endif
#if TE_HAS_TMA
  const bool once = ptx::elect_one(), again = ptx::elect_one();
  float elected = once || again;
  for (int lanes = 1; lanes < kWarpSize; lanes *= 2) elected += ptx::shuffle_xor(elected, lanes);
  put(u32(elected));
#endif
#if TE_HAS_E2M1_CONVERSION
  put(ptx::to_e2m1x2(x, y));
#endif
#if TE_HAS_E8M0_CONVERSION
  put(ptx::to_e8m0_up(fabsf(x)));
#endif
}

struct RowsArgs {
  const u32* x;
  u32* y;
};

// y = x, of [3, kThreads, 4], with each row's vectors in reverse order. The last row's odd vectors
// are left out, and read as zeros.
template <class Cfg>
__global__ void probe_copies(const __grid_constant__ RowsArgs args) {
  u32* staged = static_cast<u32*>(ptx::shared_memory());
  const auto at = [](int row, int thread) { return (row * Cfg::kThreads + thread) * 4; };
  const auto put = [&](int row) {
    ptx::sync_block();
    Vector::load(staged + at(row, Cfg::kThreads - 1 - threadIdx.x))
        .store(args.y + at(row, threadIdx.x));
  };
  ptx::grid_dependency_wait();
  for (int row = 0; row < 3; ++row) {
    const int i = at(row, threadIdx.x);
    if (row < 2) ptx::copy_async(staged + i, args.x + i);
    if (row == 2) ptx::copy_async_or_zero(staged + i, args.x + i, threadIdx.x % 2 == 0);
    if (row > 0) ptx::copy_async_commit();
  }
  ptx::copy_async_commit();  // the groups are rows 0 and 1, row 2, and nothing
  ptx::copy_async_await<2>();
  put(0);
  put(1);
  ptx::copy_async_await<1>();
  put(2);
}

struct RelayArgs {
  const u32* x;  // [blocks, 32]
  u32* y;        // the running sums of its rows, each reversed
  u64* tickets;  // zero on entry, as is the next
  int* rows_done;
};

// Each block draws a row. Its first warp hands that to the second, which waits for the row before.
template <class Cfg>
__global__ void probe_relay(const __grid_constant__ RelayArgs args) {
  u32* staged = static_cast<u32*>(ptx::shared_memory());
  const int lane = threadIdx.x % kWarpSize;
  ptx::grid_dependency_wait();
  if (threadIdx.x < kWarpSize) {
    if (lane == 7) staged[kWarpSize] = ptx::atomic_add(args.tickets, 1);
    ptx::sync_warp();
    staged[lane] = args.x[staged[kWarpSize] * kWarpSize + lane];
    ptx::arrive_threads(15, 2 * kWarpSize);
    return;
  }
  ptx::sync_threads(15, 2 * kWarpSize);
  const int row = staged[kWarpSize], at = row * kWarpSize + lane;
  while (ptx::load_acquire(args.rows_done) < row) continue;
  args.y[at] = staged[kWarpSize - 1 - lane] + (row ? args.y[at - kWarpSize] : 0);
  ptx::sync_threads(1, kWarpSize);
  if (lane == 0) ptx::store_release(args.rows_done, row + 1);
}

#if TE_HAS_CLUSTERS

// Each block sends x[block, rank] to the block of that rank, and writes what it receives to
// y[block, sender's rank]. One warp to a block.
template <class Cfg>
__global__ void probe_cluster(const __grid_constant__ RowsArgs args) {
  u64* barrier = static_cast<u64*>(ptx::shared_memory());
  float* slots = reinterpret_cast<float*>(barrier + 1);
  const u32 rank = blockIdx.x % Cfg::kCluster, at = blockIdx.x * Cfg::kCluster + threadIdx.x;
  if (threadIdx.x == 0) ptx::mbarrier_init(barrier, 1);
  ptx::cluster_arrive();
  ptx::grid_dependency_wait();
  ptx::cluster_wait();
  if (threadIdx.x >= Cfg::kCluster) return;

  ptx::cluster_send(slots + rank, barrier, threadIdx.x, bit_cast<float>(args.x[at]));
  // After the sends, so that some bytes are in before they are expected.
  if (threadIdx.x == 0) ptx::mbarrier_arrive_expecting(barrier, Cfg::kCluster * sizeof(float));
  while (!ptx::mbarrier_try_wait(barrier, 0)) continue;
  args.y[at] = bit_cast<u32>(slots[threadIdx.x]);
}

#endif

#if TE_HAS_TMA

struct RunsArgs {
  const float* x;  // [2, kThreads]
  float* y;        // [2, kThreads], zero on entry: the sum of the rows, and a copy of that
};

// One thread loads each row and adds it to y, once all threads have let go of the row before.
template <class Cfg>
__global__ void probe_runs(const __grid_constant__ RunsArgs args) {
  constexpr int kBytes = Cfg::kThreads * sizeof(float);
  u64 *full = static_cast<u64*>(ptx::shared_memory()), *empty = full + 1;
  float* run = reinterpret_cast<float*>(full + 2);
  const bool leader = threadIdx.x == 0;
  if (leader) {
    ptx::mbarrier_init(full, 1);
    ptx::mbarrier_init(empty, Cfg::kThreads);
  }
  ptx::fence_async_proxy();
  ptx::sync_block();
  ptx::grid_dependency_wait();

  for (int row = 0; row < 2; ++row) {
    if (leader) {
      while (!ptx::mbarrier_try_wait(empty, row ^ 1)) continue;
      ptx::mbarrier_arrive_expecting(full, kBytes);
      for (int at = 0; at < Cfg::kThreads; at += Cfg::kThreads / 2) {
        ptx::tma_load_run(run + at, args.x + row * Cfg::kThreads + at, kBytes / 2, full);
      }
    }
    while (!ptx::mbarrier_try_wait(full, row)) continue;
    if (leader) {
      ptx::tma_add_run(args.y, run, kBytes);
      ptx::tma_store_commit();
      ptx::tma_store_await();
      ptx::fence_async_proxy_global();
    }
    ptx::mbarrier_arrive(empty);
  }
  ptx::sync_block();
  args.y[Cfg::kThreads + threadIdx.x] = args.y[threadIdx.x];
}

struct BoxArgs {
  TensorMap from, to;
  u8* seen;  // the box, as it lay in shared memory
  int load_row, load_col, store_row, store_col;
  int bytes;
};

template <class Cfg>
__global__ void probe_tma(const __grid_constant__ BoxArgs args) {
  u64* barrier = static_cast<u64*>(ptx::shared_memory());
  u8* box = static_cast<u8*>(ptx::shared_memory()) + 128;
  ptx::grid_dependency_wait();
  ptx::launch_dependents();
  for (int i = threadIdx.x; i < args.bytes; i += Cfg::kThreads) box[i] = 0xa5;
  if (threadIdx.x == 0) ptx::mbarrier_init(barrier, 1);
  ptx::fence_async_proxy();
  ptx::sync_block();

  if (threadIdx.x == 0) {
    ptx::tma_prefetch_map(&args.from);
    ptx::mbarrier_arrive_expecting(barrier, args.bytes);
    ptx::tma_load(box, &args.from, args.load_row, args.load_col, barrier);
  }
  while (!ptx::mbarrier_try_wait(barrier, 0)) continue;
  for (int i = threadIdx.x; i < args.bytes; i += Cfg::kThreads) {
    args.seen[i] = box[i];
    box[i] = ~box[i];
  }
  ptx::fence_async_proxy();
  ptx::sync_block();

  if (threadIdx.x == 0) {
    ptx::tma_store(&args.to, args.store_row, args.store_col, box);
    ptx::tma_store_commit();
    ptx::tma_store_await_read();
  }
}

#endif

}  // namespace te
