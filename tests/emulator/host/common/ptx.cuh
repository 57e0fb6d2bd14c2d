// Takes the place of cuda_src/common/ptx.cuh, which says what each function does. The comment
// above a twin names the instructions that it stands for, and test_twins.py holds it to them.
#pragma once

#include "common/types.cuh"

namespace te::ptx {

// ---- In block.cpp

// griddepcontrol.wait
void grid_dependency_wait();
// griddepcontrol.launch_dependents
inline void launch_dependents() {}

#if TE_HAS_CLUSTERS
// fence.mbarrier_init.release.cluster barrier.cluster.arrive.relaxed
void cluster_arrive();
// barrier.cluster.wait
void cluster_wait();
#endif

// ---- In barriers.cpp

// __syncthreads
void sync_block();
// bar.sync
void sync_threads(int id, int threads);
// bar.arrive
void arrive_threads(int id, int threads);

// ---- In warp.cpp

// __syncwarp
void sync_warp();
// __any_sync
bool warp_any(bool holds);
// __shfl_sync
int uniform(int value);
// redux.sync.max.u32
u32 warp_max(u32 value);
// __shfl_xor_sync
float shuffle_xor(float value, int lanes);

#if TE_HAS_TMA
// elect.sync selp.u32
bool elect_one();
#endif

// ---- In values.cpp

// __byte_perm
u32 permute_bytes(u32 low, u32 high, u32 selector);
// __funnelshift_r
u32 funnel_shift(u32 low, u32 high, u32 bits);
// and.b32 setp.ne.b32 selp.b32 shl.b32 shf.r.wrap.b32
void shift_vectors(u32* result, const u32* low, const u32* high, u32 offset);
// __cvta_generic_to_global __cvta_global_to_generic
inline const void* align_down(const void* address, u64 bytes) {
  return reinterpret_cast<const void*>(reinterpret_cast<u64>(address) & -bytes);
}
// lop3.b32
u32 blend_bits(u32 mask, u32 a, u32 b);
// mul.wide.u32
inline u64 multiply_wide(u32 a, u32 b) { return u64{a} * b; }
// max.NaN.f32
float max_or_nan(float a, float b);
// cvt.sat.f32.f32
float saturate(float x);
// abs.bf16x2
u32 abs_bf16x2(u32 a);
// max.bf16x2
u32 max_bf16x2(u32 a, u32 b);
// max.NaN.bf16x2
u32 max_or_nan_bf16x2(u32 a, u32 b);
// fma.rn.bf16x2
u32 fma_bf16x2(u32 a, u32 b, u32 c);
// ex2.approx.ftz.f32
float exp2(float x);
// lg2.approx.ftz.f32
float log2(float x);
// rcp.approx.ftz.f32
float reciprocal(float x);
// sqrt.approx.ftz.f32
float square_root(float x);
// cvt.rn.f16x2.f32
u32 to_f16x2(float low, float high);
// cvt.rn.bf16x2.f32
u32 to_bf16x2(float low, float high);
// cvt.f32.f16
float from_f16(u16 bits);

#if TE_HAS_FP8_CONVERSION
// min.xorsign.abs.f16x2
u32 min_magnitude_f16x2(u32 a, u32 b);
// cvt.rn.satfinite.e4m3x2.f32
u16 to_e4m3x2(float low, float high);
// cvt.rn.satfinite.e5m2x2.f32
u16 to_e5m2x2(float low, float high);
// cvt.rn.f16x2.e4m3x2
u32 e4m3x2_to_f16x2(u16 pair);
#endif

#if TE_HAS_E2M1_CONVERSION
// cvt.rn.satfinite.e2m1x2.f32 cvt.u32.u8
u32 to_e2m1x2(float low, float high);
#endif

#if TE_HAS_E8M0_CONVERSION
// cvt.rp.satfinite.ue8m0x2.f32
u8 to_e8m0_up(float value);
#endif

// atomicMax
int atomic_max(int* target, int value);
// atomicMax
u64 atomic_max(u64* target, u64 value);
// atomicAdd
u64 atomic_add(u64* target, u64 value);
// red.global.add.f32
void reduce_add(float* target, float value);
// ld.acquire.gpu.global.s32
inline int load_acquire(const int* flag) { return *static_cast<const volatile int*>(flag); }
// st.release.gpu.global.s32
inline void store_release(int* flag, int value) { *static_cast<volatile int*>(flag) = value; }

// ---- In shared.cpp

void* shared_memory();
// __cvta_generic_to_shared
u32 shared_address(const void* pointer);

#if TE_HAS_TMA
// fence.proxy.async.shared::cta
void fence_async_proxy();
// fence.proxy.async.global
inline void fence_async_proxy_global() {}
#endif

// ---- In copies.cpp

// cp.async.cg.shared.global
void copy_async(void* to, const void* from);
// cp.async.cg.shared.global
void copy_async_or_zero(void* to, const void* from, bool wanted);
// cp.async.commit_group
void copy_async_commit();

// cp.async.wait_group
template <int kPending>
void copy_async_await() {
  emulator::await_copies(kPending);
}

// ---- In mbarrier.cpp

#if TE_HAS_TMA
// mbarrier.init.shared::cta.b64
void mbarrier_init(u64* barrier, u32 arrivals);
// mbarrier.arrive.shared::cta.b64
void mbarrier_arrive(u64* barrier);
// mbarrier.arrive.expect_tx.shared::cta.b64
void mbarrier_arrive_expecting(u64* barrier, u32 bytes);
// mbarrier.try_wait.parity.shared::cta.b64 selp.u32
bool mbarrier_try_wait(u64* barrier, u32 parity);
#endif

#if TE_HAS_CLUSTERS
// mapa.shared::cluster.u32 st.async.shared::cluster.mbarrier::complete_tx::bytes.f32
void cluster_send(float* slot, u64* barrier, u32 rank, float value);
#endif

// ---- In tma.cpp

#if TE_HAS_TMA
// prefetch.tensormap
void tma_prefetch_map(const TensorMap* map);
// cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes
void tma_load(void* box, const TensorMap* map, int row, int col, u64* barrier);
// cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes
void tma_load_5d(void* box, const TensorMap* map, const int (&at)[5], u64* barrier);
// cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes
void tma_load_run(void* to, const void* from, u32 bytes, u64* barrier);
// cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32
void tma_add_run(float* to, const float* from, u32 bytes);
// cp.async.bulk.tensor.2d.global.shared::cta.bulk_group
void tma_store(const TensorMap* map, int row, int col, const void* box);
// cp.async.bulk.commit_group
void tma_store_commit();
// cp.async.bulk.wait_group.read
void tma_store_await_read();
// cp.async.bulk.wait_group
void tma_store_await();
#endif

}  // namespace te::ptx
