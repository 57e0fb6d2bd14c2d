// Matmuls by wgmma. Four warps start one together, for 64 rows, and it runs while they go on.
//
// The operands are both f16, both bf16, or each either kind of FP8. FP8 sums keep only about 14
// bits, so a long one is accurate only if it moves into a float32 sum every 128 terms or so.
#pragma once

#include "mma/shared_tile.cuh"

namespace te {

constexpr int kGroupThreads = 4 * kWarpSize;
constexpr int kGroupRows = 4 * kFragmentRows;

// An operand in shared memory, as the matrix descriptor of each step. The summed axis runs along
// the tile's rows, or with kDown down its columns.
template <class T, bool kDown, int kRows>
class Descriptors {
  static constexpr int kPanelBytes = kRows * kPanelRowBytes;
  static constexpr u64 kSwizzle128 = u64{1} << 62, kEightRows = u64{8 * kPanelRowBytes / 16} << 32;
  static_assert(sizeof(T) == 2 || !kDown, "wgmma sums FP8 only along rows");

 public:
  using Element = T;
  static constexpr bool kTranspose = kDown;

  TE_DEVICE explicit Descriptors(const T* corner)
      : low_(ptx::shared_address(corner) / 16 % (1 << 14) | kPanelBytes / 16 << 16) {
    ptx::pin(low_);  // or every step's descriptor would be hoisted out of the loop, and spill
  }

  TE_DEVICE u64 operator()(int step) const {
    const int k = step * kStep<T>, along = k * int{sizeof(T)};
    const int bytes =
        kDown ? k * kPanelRowBytes : along / kPanelRowBytes * kPanelBytes + along % kPanelRowBytes;
    return kSwizzle128 | kEightRows | (low_ + bytes / 16);
  }

  // Without its first `steps`, which with the rest lie in one panel.
  TE_DEVICE Descriptors skipping(int steps) const {
    Descriptors rest = *this;
    rest.low_ += steps * (kStep<T> * (kDown ? kPanelRowBytes : int{sizeof(T)}) / 16);
    return rest;
  }

 private:
  u32 low_;
};

// The rows of `tile` from `row`, summed along.
template <class T, int kRows, int kCols>
TE_DEVICE auto along(const SharedTile<T, kRows, kCols>& tile, int row = 0) {
  return Descriptors<T, false, kRows>(tile.panel[0] + row * tile.kPanelCols);
}

// The columns of `tile` from those of `panel`, summed down.
template <class T, int kRows, int kCols>
TE_DEVICE auto down(const SharedTile<T, kRows, kCols>& tile, int panel = 0) {
  return Descriptors<T, true, kRows>(tile.panel[panel]);
}

template <int kCols>
TE_DEVICE void pin(Fragment<kCols>& fragment) {
  TE_UNROLL
  for (int i = 0; i < kCols / 2; ++i) ptx::pin(fragment[i]);
}

template <class T, int kCols>
TE_DEVICE void pin(RegisterTile<T, kCols>& tile) {
  TE_UNROLL
  for (int i = 0; i < 4 * tile.kSteps; ++i) ptx::pin(tile.step[i / 4].word[i % 4]);
}

// Starts d = a b, over kDepth, plus d if kAdds. `a` is a RegisterTile, or like `b` has Descriptors.
template <int kDepth, bool kAdds, int kCols, class A, class B>
TE_DEVICE void start_matmul(Fragment<kCols>& d, A&& a, const B& b) {
  using Left = Unreferenced<A>;
  using TA = typename Left::Element;
  using TB = typename B::Element;
  static_assert(kSame<TA, TB> || (sizeof(TA) == 1 && sizeof(TB) == 1));
  constexpr bool kInRegisters = requires { a.step; };
  if constexpr (kAdds) pin(d);
  if constexpr (kInRegisters) pin(a);
  ptx::warpgroup_fence();
  TE_UNROLL
  for (int step = 0; step < ceil_div(kDepth, kStep<TB>); ++step) {
    const bool adds = kAdds || step > 0;
    if constexpr (sizeof(TB) == 1 && kInRegisters) {
      ptx::warpgroup_mma_fp8<TA, TB>(d, a.step[step], b(step), adds);
    } else if constexpr (sizeof(TB) == 1) {
      ptx::warpgroup_mma_fp8<TA, TB>(d, a(step), b(step), adds);
    } else if constexpr (kInRegisters) {
      ptx::warpgroup_mma<TB, B::kTranspose>(d, a.step[step], b(step), adds);
    } else {
      ptx::warpgroup_mma<TB, Left::kTranspose, B::kTranspose>(d, a(step), b(step), adds);
    }
  }
  ptx::warpgroup_commit();
}

// The same over 1 to kMost steps. The assembler would cut a loop of them into several groups.
template <int kMost, bool kAdds, int kCols, class A, class B>
TE_DEVICE void start_steps(int steps, Fragment<kCols>& d, const A& a, const B& b) {
  if (kMost == 1 || steps == kMost) {
    start_matmul<kMost * kStep<typename B::Element>, kAdds>(d, a, b);
  } else if constexpr (kMost > 1) {
    start_steps<kMost - 1, kAdds>(steps, d, a, b);
  }
}

// Waits for all but the newest kPending matmuls. `freed` are the registers of those that end.
template <int kPending, class... Registers>
TE_DEVICE void await_matmuls(Registers&... freed) {
  ptx::warpgroup_await<kPending>();
  (pin(freed), ...);
}

}  // namespace te
