// Multiplies given matrices with the tensor cores, in each way that they can be fed.
#include "common/ptx_matrix.cuh"

namespace te {

// Calls visit(sum, row, column) for this lane's part of its warp's 16 rows.
template <int kCount, class F>
TE_DEVICE void for_each_sum(Floats<kCount>& d, F visit) {
  const int lane = threadIdx.x % kWarpSize;
  TE_UNROLL
  for (int i = 0; i < kCount; ++i) {
    visit(d[i], lane / 4 + i / 2 % 2 * 8, i / 4 * 8 + lane % 4 * 2 + i % 2);
  }
}

struct WarpArgs {
  const u16* x;  // [2, 16, 16]: a and b
  float* y;      // [2, 16, 16]: a b^T and a b, each plus the index of its element
};

template <class Cfg>
__global__ void probe_warp(const __grid_constant__ WarpArgs args) {
  using T = typename Cfg::Element;
  const int lane = threadIdx.x;
  T* staged = static_cast<T*>(ptx::shared_memory());
  ptx::grid_dependency_wait();
  for (int i = lane; i < 512; i += kWarpSize) staged[i] = T(args.x[i]);
  ptx::sync_warp();

  const T* row = staged + lane % 16 * 16 + lane / 16 * 8;
  const auto a = ptx::load_blocks<false>(row);
  const auto b = ptx::load_blocks<false>(row + 256), turned = ptx::load_blocks<true>(row + 256);
  Floats<8> d;
  for_each_sum(d, [](float& sum, int r, int c) { sum = r * 16 + c; });
  Floats<8> e = d;
  TE_UNROLL
  for (int half = 0; half < 2; ++half) {
    ptx::warp_mma(&d[4 * half], a, b.word[half], b.word[half + 2]);
    ptx::warp_mma(&e[4 * half], a, turned.word[2 * half], turned.word[2 * half + 1]);
  }
  for_each_sum(d, [&](float sum, int r, int c) { args.y[r * 16 + c] = sum; });
  for_each_sum(e, [&](float sum, int r, int c) { args.y[256 + r * 16 + c] = sum; });
}

#if TE_HAS_WARPGROUP_MMA

constexpr int kSide = 64, kTiles = 5, kTileBytes = kSide * kSide * 2;

struct WarpgroupArgs {
  TensorMap x;  // its rows from `at` on make the tiles: a, then the four of b
  float* y;     // [warpgroup, form of a, form of b, 64, n]
  int at[5];
};

// Of the 16 places along the summed axis that `step` takes, in swizzled tiles.
template <bool kTranspose>
TE_DEVICE u64 describe(const void* tile, int step) {
  const u64 start = ptx::shared_address(tile) + step * (kTranspose ? 16 * 128 : 32);
  return start / 16 | u64{kTileBytes / 16} << 16 | u64{1024 / 16} << 32 | 1ull << 62;
}

// y = a b, plus y if `accumulate`. mma(d, step, accumulate) starts a quarter of it.
template <int kCols, class F>
TE_DEVICE void multiply(float* y, bool accumulate, F mma) {
  Floats<kCols / 2> d;
  y += threadIdx.x / kWarpSize % 4 * 16 * kCols;
  for_each_sum(d, [&](float& sum, int r, int c) { sum = y[r * kCols + c]; });
  const auto pin = [](float& sum, int, int) { ptx::pin(sum); };
  for_each_sum(d, pin);
  ptx::warpgroup_fence();
  TE_UNROLL
  for (int step = 0; step < 4; ++step) mma(d, step, accumulate || step > 0);
  ptx::warpgroup_commit();
  ptx::warpgroup_await<0>();
  for_each_sum(d, pin);
  for_each_sum(d, [&](float sum, int r, int c) { y[r * kCols + c] = sum; });
}

// With `a` as it lies, transposed, and from registers.
template <class T, int kCols, bool kTransposeB>
TE_DEVICE void multiply_each_way(float* y, bool accumulate, const T* a, Pack<T, 8> (&held)[4],
                                 const T* b) {
  const auto of_b = [=](int step) { return describe<kTransposeB>(b, step); };
  multiply<kCols>(y, accumulate, [&](auto& d, int step, bool adds) {
    ptx::warpgroup_mma<T, false, kTransposeB>(d, describe<false>(a, step), of_b(step), adds);
  });
  multiply<kCols>(y + 2 * kSide * kCols, accumulate, [&](auto& d, int step, bool adds) {
    ptx::warpgroup_mma<T, true, kTransposeB>(d, describe<true>(a, step), of_b(step), adds);
  });
  multiply<kCols>(y + 4 * kSide * kCols, accumulate, [&](auto& d, int step, bool adds) {
    ptx::warpgroup_mma<T, kTransposeB>(d, held[step], of_b(step), adds);
  });
  TE_UNROLL
  for (int i = 0; i < 16; ++i) ptx::pin(held[i / 4].word[i % 4]);
}

// One warpgroup loads, and two multiply. The second accumulates, and reads its own copy of `a`.
template <class Cfg>
__global__ void __launch_bounds__(384, 1)
    probe_warpgroup(const __grid_constant__ WarpgroupArgs args) {
  using T = typename Cfg::Element;
  struct Shared {
    T tiles[kTiles][kSide * kSide], copy[kSide * kSide];
    u64 full;
  };
  Shared& shared = *static_cast<Shared*>(ptx::shared_memory());
  const int group = ptx::uniform(threadIdx.x / 128);
  if (threadIdx.x == 0) ptx::mbarrier_init(&shared.full, 1);
  ptx::fence_async_proxy();
  ptx::sync_block();
  ptx::grid_dependency_wait();

  if (group == 0) {
    ptx::yield_registers<40>();
    if (threadIdx.x != 0) return;
    ptx::mbarrier_arrive_expecting(&shared.full, kTiles * kTileBytes);
    for (int i = 0; i < kTiles; ++i) {
      const int at[5] = {args.at[0], args.at[1], args.at[2], args.at[3] + i * kSide, args.at[4]};
      ptx::tma_load_5d(shared.tiles[i], &args.x, at, &shared.full);
    }
    return;
  }

  ptx::claim_registers<232>();
  while (!ptx::mbarrier_try_wait(&shared.full, 0)) continue;
  const int lane = threadIdx.x % kWarpSize, row = threadIdx.x / kWarpSize % 4 * 16 + lane % 16;
  Pack<T, 8> held[4];
  TE_UNROLL
  for (int step = 0; step < 4; ++step) {
    const int at = row * kSide + ((2 * step + lane / 16) ^ (row % 8)) * 8;
    held[step] = ptx::load_blocks<false>(&shared.tiles[0][at]);
    if (group == 2 && step % 2) {
      ptx::store_blocks<true>(&shared.copy[at], ptx::load_blocks<true>(&shared.tiles[0][at]));
    } else if (group == 2) {
      ptx::store_blocks(&shared.copy[at], held[step]);
    }
  }
  ptx::fence_async_proxy();
  ptx::sync_threads(group, 128);

  constexpr int kCols = Cfg::kCols;
  const T* a = group == 2 ? shared.copy : shared.tiles[0];
  float* y = args.y + (group - 1) * 6 * kSide * kCols;
  multiply_each_way<T, kCols, false>(y, group == 2, a, held, shared.tiles[1]);
  multiply_each_way<T, kCols, true>(y + kSide * kCols, group == 2, a, held, shared.tiles[1]);
}

#endif

}  // namespace te
