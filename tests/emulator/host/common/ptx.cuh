// Takes the place of cuda_src/common/ptx.cuh, which says what each function does.
#pragma once

#include "common/types.cuh"

namespace te::ptx {

// ---- In block.cpp

void* shared_memory();
void sync_block();
u32 warp_max(u32 value);
void await_prior_grid();
inline void admit_next_grid() {}

// ---- In values.cpp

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

// ---- In tma.cpp

#if TE_HAS_TMA
u32 shared_address(const void* pointer);
void mbarrier_init(u64* barrier, u32 arrivals);
void mbarrier_arrive_expecting(u64* barrier, u32 bytes);
bool mbarrier_try_wait(u64* barrier, u32 parity);
void fence_async_proxy();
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
