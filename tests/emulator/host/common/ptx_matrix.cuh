// Takes the place of cuda_src/common/ptx_matrix.cuh, in the manner of ptx.cuh. The templates only
// pass their arguments on to the emulator's library.
#pragma once

#include "common/floats.cuh"
#include "common/ptx.cuh"

namespace emulator {

enum class Element { kF16, kBf16, kE4m3, kE5m2 };

template <class T>
constexpr Element kElement = te::kSame<T, te::f16>    ? Element::kF16
                             : te::kSame<T, te::bf16> ? Element::kBf16
                             : te::kSame<T, te::e4m3> ? Element::kE4m3
                                                      : Element::kE5m2;

// What all threads of a warpgroup must say alike of a matmul.
struct MatmulForm {
  Element a_type, b_type;
  int n;
  te::u64 a, b;  // descriptors; that of an `a` in registers is 0
  bool transpose_a, transpose_b, accumulate;

  bool operator==(const MatmulForm&) const = default;
};

// ---- In warp_matrix.cpp

void load_blocks(te::u32* words, const void* row, bool transpose);
void store_blocks(void* row, const te::u32* words, bool transpose);
void warp_mma(Element a_type, Element b_type, float* d, const te::u32* a, te::u32 b0, te::u32 b1);

// ---- In registers.cpp

void yield_registers(int count);
void claim_registers(int count);

// ---- In wgmma.cpp

void fence_matmuls();
void start_matmul(const MatmulForm& form, float* d, const te::u32* a);
void commit_matmuls();
void await_matmuls(int pending_groups);

}  // namespace emulator

namespace te::ptx {

// ldmatrix.sync.aligned.m8n8.x4 .trans .shared.b16
template <bool kTranspose, class T>
VectorOf<T> load_blocks(const T* row) {
  VectorOf<T> r;
  emulator::load_blocks(r.word, row, kTranspose);
  return r;
}

// mma.sync.aligned.m16n8k16.row.col.f32. .f32
template <class T>
void warp_mma(float* d, const Pack<T, 8>& a, u32 b0, u32 b1) {
  emulator::warp_mma(emulator::kElement<T>, emulator::kElement<T>, d, a.word, b0, b1);
}

// mma.sync.aligned.m16n8k32.row.col.f32. e4m3.e4m3.f32 e4m3.e5m2.f32 e5m2.e4m3.f32 e5m2.e5m2.f32
template <class A, class B>
void warp_mma_fp8(float* d, const Pack<A, 16>& a, u32 b0, u32 b1) {
  static_assert(TE_HAS_FP8_GEMM || sizeof(A) == 0, "this GPU has no FP8 tensor cores");
  emulator::warp_mma(emulator::kElement<A>, emulator::kElement<B>, d, a.word, b0, b1);
}

#if TE_HAS_WARPGROUP_MMA

// stmatrix.sync.aligned.m8n8.x4 .trans .shared.b16
template <bool kTranspose = false, class T>
void store_blocks(T* row, const VectorOf<T>& r) {
  emulator::store_blocks(row, r.word, kTranspose);
}

// setmaxnreg.dec.sync.aligned.u32
template <int kCount>
void yield_registers() {
  emulator::yield_registers(kCount);
}

// setmaxnreg.inc.sync.aligned.u32
template <int kCount>
void claim_registers() {
  emulator::claim_registers(kCount);
}

// wgmma.fence.sync.aligned
inline void warpgroup_fence() { emulator::fence_matmuls(); }

// wgmma.commit_group.sync.aligned
inline void warpgroup_commit() { emulator::commit_matmuls(); }

// wgmma.wait_group.sync.aligned
template <int kPending>
void warpgroup_await() {
  emulator::await_matmuls(kPending);
}

inline void pin(float&) {}
inline void pin(u32&) {}

// setp.ne.b32 wgmma.mma_async.sync.aligned.m64n k16.f32.f16.f16 k16.f32.bf16.bf16
template <class T, bool kTransposeA, bool kTransposeB, int kCount>
void warpgroup_mma(Floats<kCount>& d, u64 a, u64 b, bool accumulate) {
  constexpr auto kType = emulator::kElement<T>;
  emulator::start_matmul({kType, kType, 2 * kCount, a, b, kTransposeA, kTransposeB, accumulate},
                         d.value, nullptr);
}

template <class T, bool kTransposeB, int kCount>
void warpgroup_mma(Floats<kCount>& d, const Pack<T, 8>& a, u64 b, bool accumulate) {
  constexpr auto kType = emulator::kElement<T>;
  emulator::start_matmul({kType, kType, 2 * kCount, 0, b, false, kTransposeB, accumulate}, d.value,
                         a.word);
}

// setp.ne.b32 wgmma.mma_async.sync.aligned.m64n
template <class A, class B, int kCount>
void warpgroup_mma_fp8(Floats<kCount>& d, u64 a, u64 b, bool accumulate) {
  using emulator::kElement;
  emulator::start_matmul({kElement<A>, kElement<B>, 2 * kCount, a, b, false, false, accumulate},
                         d.value, nullptr);
}

// k32.f32.e4m3.e4m3 k32.f32.e4m3.e5m2 k32.f32.e5m2.e4m3 k32.f32.e5m2.e5m2
template <class A, class B, int kCount>
void warpgroup_mma_fp8(Floats<kCount>& d, const Pack<A, 16>& a, u64 b, bool accumulate) {
  using emulator::kElement;
  emulator::start_matmul({kElement<A>, kElement<B>, 2 * kCount, 0, b, false, false, accumulate},
                         d.value, a.word);
}

#endif

}  // namespace te::ptx
