// Products by wgmma. Four warps start one together, for 64 rows, and it runs while they go on.
#pragma once

#include "attention/tile.cuh"

namespace te {

constexpr int kGroupThreads = 4 * kWarpSize;
constexpr int kGroupRows = 4 * kFragmentRows;

// A factor in shared memory, as the matrix descriptor of each step. The summed axis runs along the
// tile's rows, or with kDown down its columns.
template <bool kDown, int kRows>
class Described {
  static constexpr int kRowBytes = 2 * kPanelCols, kPanelBytes = kRows * kRowBytes;
  static constexpr u64 kSwizzle128 = u64{1} << 62, kEightRows = u64{8 * kRowBytes / 16} << 32;

 public:
  static constexpr bool kTranspose = kDown;

  TE_DEVICE explicit Described(const void* corner)
      : low_(ptx::shared_address(corner) / 16 % (1 << 14) | kPanelBytes / 16 << 16) {
    ptx::pin(low_);  // or every step's descriptor would be hoisted out of the loop, and spill
  }

  TE_DEVICE u64 operator()(int step) const {
    const int k = step * kStep;
    const int bytes = kDown ? k * kRowBytes : k / kPanelCols * kPanelBytes + k % kPanelCols * 2;
    return kSwizzle128 | kEightRows | (low_ + bytes / 16);
  }

 private:
  u32 low_;
};

// The rows of `tile` from `row`, summed along.
template <class T, int kRows, int kCols>
TE_DEVICE auto along(const Tile<T, kRows, kCols>& tile, int row = 0) {
  return Described<false, kRows>(tile.panel[0] + row * kPanelCols);
}

// The columns of `tile` from those of `panel`, summed down.
template <class T, int kRows, int kCols>
TE_DEVICE auto down(const Tile<T, kRows, kCols>& tile, int panel = 0) {
  return Described<true, kRows>(tile.panel[panel]);
}

template <int kCols>
TE_DEVICE void pin(Fragment<kCols>& fragment) {
  TE_UNROLL
  for (float& value : fragment.value) ptx::pin(value);
}

template <class T, int kCols>
TE_DEVICE void pin(Factor<T, kCols>& factor) {
  TE_UNROLL
  for (int i = 0; i < kCols / 4; ++i) ptx::pin(factor.step[i / 4].word[i % 4]);
}

// Starts d = a b, over kDepth, plus d if kAdds. `a` is a Factor, or like `b` a Described.
template <class T, int kDepth, bool kAdds, int kCols, class A, class B>
TE_DEVICE void start_product(Fragment<kCols>& d, A&& a, const B& b) {
  constexpr bool kInRegisters = requires { a.step; };
  if constexpr (kAdds) pin(d);
  if constexpr (kInRegisters) pin(a);
  ptx::warpgroup_fence();
  TE_UNROLL
  for (int step = 0; step < ceil_div(kDepth, kStep); ++step) {
    if constexpr (kInRegisters) {
      ptx::warpgroup_mma<T, B::kTranspose>(d, a.step[step], b(step), kAdds || step > 0);
    } else {
      constexpr bool kTransposeA = decltype(Described(a))::kTranspose;
      ptx::warpgroup_mma<T, kTransposeA, B::kTranspose>(d, a(step), b(step), kAdds || step > 0);
    }
  }
  ptx::warpgroup_commit();
}

// Waits for all but the newest kPending products. `freed` are the registers of those that end.
template <int kPending, class... Registers>
TE_DEVICE void await_products(Registers&... freed) {
  ptx::warpgroup_await<kPending>();
  (pin(freed), ...);
}

}  // namespace te
