// The tensor cores' instructions, with sums in float32. T is f16 or bf16 in a matmul. See ptx.cuh.
//
// In registers, a warp holds a matrix of 16 rows as 8 x 8 blocks, down first and then across. Of
// each block, lane 4g + t has row g and the columns 2t and 2t + 1: two floats, or one word of T.
// A block of FP8 has 16 columns, and the lane's word has those from 4t to 4t + 3.
#pragma once

#include "common/floats.cuh"
#include "common/ptx.cuh"

namespace te::ptx {

// ---- A warp. Every lane must make the call.

// Four blocks from shared memory. Lanes 8i to 8i + 7 point at the rows of block i.
template <bool kTranspose, class T>
TE_DEVICE VectorOf<T> load_blocks(const T* row) {
  VectorOf<T> r;
#define TE_LOAD_BLOCKS(trans)                                                              \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" trans ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(r.word[0]), "=r"(r.word[1]), "=r"(r.word[2]), "=r"(r.word[3])        \
               : "r"(shared_address(row))                                                  \
               : "memory")
  if constexpr (kTranspose) {
    TE_LOAD_BLOCKS(".trans");
  } else {
    TE_LOAD_BLOCKS("");
  }
  return r;
}

// d[16 x 8] += a[16 x 16] b. The words of b are two blocks across its transpose, [8 x 16].
template <class T>
TE_DEVICE void warp_mma(float* d, const Pack<T, 8>& a, u32 b0, u32 b1) {
#define TE_WARP_MMA(type)                                                \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type             \
      ".f32"                                                             \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                   \
      : "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]), "r"(b0), "r"(b1))
  if constexpr (kSame<T, f16>) {
    TE_WARP_MMA("f16");
  } else {
    TE_WARP_MMA("bf16");
  }
}

// The same over 32 values of FP8, each of A and B either kind. It needs TE_HAS_FP8_GEMM.
template <class A, class B>
TE_DEVICE void warp_mma_fp8(float* d, const Pack<A, 16>& a, u32 b0, u32 b1) {
#define TE_WARP_MMA_FP8(types)                                           \
  asm("mma.sync.aligned.m16n8k32.row.col.f32." types                     \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                   \
      : "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]), "r"(b0), "r"(b1))
  if constexpr (kSame<A, e4m3> && kSame<B, e4m3>) {
    TE_WARP_MMA_FP8("e4m3.e4m3.f32");
  } else if constexpr (kSame<A, e4m3>) {
    TE_WARP_MMA_FP8("e4m3.e5m2.f32");
  } else if constexpr (kSame<B, e4m3>) {
    TE_WARP_MMA_FP8("e5m2.e4m3.f32");
  } else {
    TE_WARP_MMA_FP8("e5m2.e5m2.f32");
  }
}

#if TE_HAS_WARPGROUP_MMA

// The reverse of load_blocks.
template <bool kTranspose = false, class T>
TE_DEVICE void store_blocks(T* row, const VectorOf<T>& r) {
#define TE_STORE_BLOCKS(trans)                                                   \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" trans                             \
               ".shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)), \
               "r"(r.word[0]), "r"(r.word[1]), "r"(r.word[2]), "r"(r.word[3])    \
               : "memory")
  if constexpr (kTranspose) {
    TE_STORE_BLOCKS(".trans");
  } else {
    TE_STORE_BLOCKS("");
  }
}

// ---- A warpgroup: four warps, from a multiple of four. Every thread must make the call.

// Each thread gives registers to the block's pool, or waits to take them from it, to have kCount.
template <int kCount>
TE_DEVICE void yield_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}
template <int kCount>
TE_DEVICE void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

// Orders earlier uses of registers before the matmuls that follow.
TE_DEVICE void warpgroup_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

// Closes a group of matmuls.
TE_DEVICE void warpgroup_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Blocks until all but the newest kPending closed groups have ended.
template <int kPending>
TE_DEVICE void warpgroup_await() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// No instruction. Keeps the compiler from moving uses of the register across a fence or a wait.
TE_DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
TE_DEVICE void pin(u32& value) { asm volatile("" : "+r"(value)::"memory"); }

// Starts d[64 x n] = a[64 x 16] b[16 x n], plus d if `accumulate`. Each warp has 16 rows of d, and
// of an `a` in registers. An operand in shared memory is a matrix descriptor, of rows that run
// along the summed axis, or with kTranspose across it. The FP8 form sums over 32, takes
// e4m3 or e5m2 for each of A and B, and cannot transpose.
//
// An instruction lists every register, so there is an overload for each n.
// clang-format off
#define TE_D8(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
                 "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define TE_D32(i) TE_D8(i), TE_D8(i + 8), TE_D8(i + 16), TE_D8(i + 24)
#define TE_SUMS_64 TE_D32(0)
#define TE_SUMS_128 TE_SUMS_64, TE_D32(32)
#define TE_SUMS_192 TE_SUMS_128, TE_D32(64)
#define TE_SUMS_256 TE_SUMS_192, TE_D32(96)

#define TE_TEN(i) ",%" #i "0,%" #i "1,%" #i "2,%" #i "3,%" #i "4" \
                  ",%" #i "5,%" #i "6,%" #i "7,%" #i "8,%" #i "9"
#define TE_30 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9" TE_TEN(1) TE_TEN(2)
#define TE_60 TE_30 TE_TEN(3) TE_TEN(4) TE_TEN(5)
#define TE_90 TE_60 TE_TEN(6) TE_TEN(7) TE_TEN(8)
#define TE_NAMES_64 TE_30 ",%30,%31"
#define TE_NAMES_128 TE_60 ",%60,%61,%62,%63"
#define TE_NAMES_192 TE_90 ",%90,%91,%92,%93,%94,%95"
#define TE_NAMES_256 TE_90 TE_TEN(9) TE_TEN(10) TE_TEN(11) ",%120,%121,%122,%123,%124,%125,%126,%127"

#define TE_WGMMA_OF(type, n, accumulate, operands, ...)                                          \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #accumulate ", 0;"                             \
               " wgmma.mma_async.sync.aligned.m64n" #n type                                      \
               " {" TE_NAMES_##n "}, " operands "; }" : TE_SUMS_##n : __VA_ARGS__)
#define TE_WGMMA(...)                                                                            \
  if constexpr (kSame<T, f16>) TE_WGMMA_OF("k16.f32.f16.f16", __VA_ARGS__);                      \
  else TE_WGMMA_OF("k16.f32.bf16.bf16", __VA_ARGS__)
#define TE_WGMMA_FP8(...)                                                                        \
  if constexpr (kSame<A, e4m3> && kSame<B, e4m3>) TE_WGMMA_OF("k32.f32.e4m3.e4m3", __VA_ARGS__); \
  else if constexpr (kSame<A, e4m3>) TE_WGMMA_OF("k32.f32.e4m3.e5m2", __VA_ARGS__);              \
  else if constexpr (kSame<B, e4m3>) TE_WGMMA_OF("k32.f32.e5m2.e4m3", __VA_ARGS__);              \
  else TE_WGMMA_OF("k32.f32.e5m2.e5m2", __VA_ARGS__)

// i0 to i6 are the numbers of the operands that follow d.
#define TE_WARPGROUP_MMA(n, i0, i1, i2, i3, i4, i5, i6)                                          \
  template <class T, bool kTransposeA, bool kTransposeB>                                         \
  TE_DEVICE void warpgroup_mma(Floats<n / 2>& d, u64 a, u64 b, bool accumulate) {                \
    TE_WGMMA(n, i0, "%" #i1 ", %" #i2 ", p, 1, 1, %" #i3 ", %" #i4,                              \
             "r"(int{accumulate}), "l"(a), "l"(b), "n"(int{kTransposeA}), "n"(int{kTransposeB})); \
  }                                                                                              \
  template <class T, bool kTransposeB>                                                           \
  TE_DEVICE void warpgroup_mma(Floats<n / 2>& d, const Pack<T, 8>& a, u64 b, bool accumulate) {  \
    TE_WGMMA(n, i0, "{%" #i1 ",%" #i2 ",%" #i3 ",%" #i4 "}, %" #i5 ", p, 1, 1, %" #i6,           \
             "r"(int{accumulate}), "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]),               \
             "r"(a.word[3]), "l"(b), "n"(int{kTransposeB}));                                     \
  }                                                                                              \
  template <class A, class B>                                                                    \
  TE_DEVICE void warpgroup_mma_fp8(Floats<n / 2>& d, u64 a, u64 b, bool accumulate) {            \
    TE_WGMMA_FP8(n, i0, "%" #i1 ", %" #i2 ", p, 1, 1", "r"(int{accumulate}), "l"(a), "l"(b));    \
  }                                                                                              \
  template <class A, class B>                                                                    \
  TE_DEVICE void warpgroup_mma_fp8(Floats<n / 2>& d, const Pack<A, 16>& a, u64 b,                \
                                   bool accumulate) {                                            \
    TE_WGMMA_FP8(n, i0, "{%" #i1 ",%" #i2 ",%" #i3 ",%" #i4 "}, %" #i5 ", p, 1, 1",              \
                 "r"(int{accumulate}), "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]),           \
                 "r"(a.word[3]), "l"(b));                                                        \
  }

TE_WARPGROUP_MMA(64, 32, 33, 34, 35, 36, 37, 38)
TE_WARPGROUP_MMA(128, 64, 65, 66, 67, 68, 69, 70)
TE_WARPGROUP_MMA(192, 96, 97, 98, 99, 100, 101, 102)
TE_WARPGROUP_MMA(256, 128, 129, 130, 131, 132, 133, 134)
// clang-format on

#endif

}  // namespace te::ptx
