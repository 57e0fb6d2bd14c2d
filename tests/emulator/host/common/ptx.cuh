// Takes the place of cuda_src/common/ptx.cuh, which says what each function does.
#pragma once

#include "common/types.cuh"

namespace te::ptx {

// ---- In block.cpp

void sync_block();
u32 warp_max(u32 value);
float shuffle_xor(float value, int lanes);
void await_prior_grid();
inline void admit_next_grid() {}

#if TE_HAS_CLUSTERS
void cluster_arrive();
void cluster_wait();
#endif

// ---- In values.cpp

inline u32 opaque(u32 word) { return word; }
u32 permute_bytes(u32 low, u32 high, u32 selector);
u32 funnel_shift(u32 low, u32 high, u32 bits);
float exp2(float x);
float reciprocal(float x);
u32 to_f16x2(float low, float high);
u32 to_bf16x2(float low, float high);
float from_f16(u16 bits);

#if TE_HAS_FP8_CONVERSION
u16 to_e4m3x2(float low, float high);
u16 to_e5m2x2(float low, float high);
u32 e4m3x2_to_f16x2(u16 pair);
#endif

#if TE_HAS_E8M0_CONVERSION
u8 to_e8m0_up(float value);
#endif

u32 atomic_max(u32* target, u32 value);
u64 atomic_max(u64* target, u64 value);
u64 atomic_add(u64* target, u64 value);

// ---- In shared.cpp

void* shared_memory();
u32 shared_address(const void* pointer);

#if TE_HAS_TMA
void fence_async_proxy();
#endif

// ---- In copies.cpp

void copy_async(void* to, const void* from);
void copy_async_commit();

template <int kPending>
void copy_async_await() {
  emulator::await_copies(kPending);
}

// ---- In mbarrier.cpp

#if TE_HAS_TMA
void mbarrier_init(u64* barrier, u32 arrivals);
void mbarrier_arrive_expecting(u64* barrier, u32 bytes);
bool mbarrier_try_wait(u64* barrier, u32 parity);
#endif

#if TE_HAS_CLUSTERS
void cluster_send(float* slot, u64* barrier, u32 rank, float value);
#endif

// ---- In tma.cpp

#if TE_HAS_TMA
void tma_prefetch_map(const TensorMap* map);
void tma_load(void* box, const TensorMap* map, int row, int col, u64* barrier, u64 policy);
void tma_store(const TensorMap* map, int row, int col, const void* box);
void tma_store_commit();
void tma_store_await_read();

template <bool kEvictFirst>
u64 l2_policy() {
  return kEvictFirst;
}
#endif

}  // namespace te::ptx
