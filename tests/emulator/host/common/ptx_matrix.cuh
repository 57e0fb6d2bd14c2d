// Takes the place of cuda_src/common/ptx_matrix.cuh, in the manner of ptx.cuh. The templates only
// pass their arguments on to the emulator's library.
#pragma once

#include "common/floats.cuh"
#include "common/ptx.cuh"

namespace emulator {

// What all threads of a warpgroup must say alike of a product.
struct ProductForm {
  bool is_f16;
  int n;
  te::u64 a, b;  // descriptors; that of an `a` in registers is 0
  bool transpose_a, transpose_b, accumulate;

  bool operator==(const ProductForm&) const = default;
};

// ---- In warp_matrix.cpp

void load_blocks(te::u32* words, const void* row, bool transpose);
void store_blocks(void* row, const te::u32* words);
void warp_mma(bool is_f16, float* d, const te::u32* a, te::u32 b0, te::u32 b1);

// ---- In registers.cpp

void yield_registers(int count);
void claim_registers(int count);

// ---- In products.cpp

void fence_products();
void start_product(const ProductForm& form, float* d, const te::u32* a);
void commit_products();
void await_products(int pending_groups);

}  // namespace emulator

namespace te::ptx {

// ldmatrix.sync.aligned.m8n8.x4 .trans .shared.b16
template <bool kTranspose, class T>
Pack<T, 8> load_blocks(const T* row) {
  Pack<T, 8> r;
  emulator::load_blocks(r.word, row, kTranspose);
  return r;
}

// mma.sync.aligned.m16n8k16.row.col.f32. .f32
template <class T>
void warp_mma(float* d, const Pack<T, 8>& a, u32 b0, u32 b1) {
  emulator::warp_mma(kSame<T, f16>, d, a.word, b0, b1);
}

#if TE_HAS_WARPGROUP_MMA

// stmatrix.sync.aligned.m8n8.x4.shared.b16
template <class T>
void store_blocks(T* row, const Pack<T, 8>& r) {
  emulator::store_blocks(row, r.word);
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
inline void warpgroup_fence() { emulator::fence_products(); }

// wgmma.commit_group.sync.aligned
inline void warpgroup_commit() { emulator::commit_products(); }

// wgmma.wait_group.sync.aligned
template <int kPending>
void warpgroup_await() {
  emulator::await_products(kPending);
}

inline void pin(float&) {}
inline void pin(u32&) {}

// setp.ne.b32 wgmma.mma_async.sync.aligned.m64n k16.f32.
template <class T, bool kTransposeA, bool kTransposeB, int kCount>
void warpgroup_mma(Floats<kCount>& d, u64 a, u64 b, bool accumulate) {
  emulator::start_product({kSame<T, f16>, 2 * kCount, a, b, kTransposeA, kTransposeB, accumulate},
                          d.value, nullptr);
}

template <class T, bool kTransposeB, int kCount>
void warpgroup_mma(Floats<kCount>& d, const Pack<T, 8>& a, u64 b, bool accumulate) {
  emulator::start_product({kSame<T, f16>, 2 * kCount, 0, b, false, kTransposeB, accumulate},
                          d.value, a.word);
}

#endif

}  // namespace te::ptx
