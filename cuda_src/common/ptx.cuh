// With ptx_matrix.cuh, every instruction that plain C++ cannot say. The tests run kernels on the
// CPU by putting host twins in these files' place, so each function is one instruction, with no
// logic.
#pragma once

#include "common/types.cuh"

namespace te::ptx {

// ---- Blocks and warps. Every thread of the block, or of the warp, must make the call.

// The block's dynamic shared memory.
TE_DEVICE void* shared_memory() {
  extern __shared__ __align__(1024) u8 memory[];
  return memory;
}

TE_DEVICE void sync_block() { __syncthreads(); }

TE_DEVICE void sync_warp() { __syncwarp(); }

// Barrier `id`, from 1 to 15, opens when `threads` have come, in whole warps. Only sync_threads
// waits for that.
TE_DEVICE void sync_threads(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}
TE_DEVICE void arrive_threads(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

TE_DEVICE bool warp_any(bool holds) { return __any_sync(0xffffffff, holds); }

// Lane 0's value. It also tells the compiler that all lanes agree.
TE_DEVICE int uniform(int value) { return __shfl_sync(0xffffffff, value, 0); }

TE_DEVICE u32 warp_max(u32 value) {
  asm volatile("redux.sync.max.u32 %0, %0, 0xffffffff;" : "+r"(value));
  return value;
}

// The value of the lane whose index differs from this one's by the bits of `lanes`.
TE_DEVICE float shuffle_xor(float value, int lanes) {
  return __shfl_xor_sync(0xffffffff, value, lanes);
}

// ---- Bits

// Byte i of the result is byte (selector >> 4i) & 7 of the pair {low, high}.
TE_DEVICE u32 permute_bytes(u32 low, u32 high, u32 selector) {
  return __byte_perm(low, high, selector);
}

// The low word of the pair {low, high} shifted right by bits % 32.
TE_DEVICE u32 funnel_shift(u32 low, u32 high, u32 bits) { return __funnelshift_r(low, high, bits); }

// The four words that start offset % 16 bytes into the four of `low`, which those of `high` follow.
// Registers cannot be indexed at run time, so whole words move by one choice for each bit of the
// offset. As one statement this compiles much faster than its C++ does.
TE_DEVICE void shift_vectors(u32* result, const u32* low, const u32* high, u32 offset) {
  asm("{ .reg .pred two, one; .reg .b32 a, b, c, d, e, f, t;"
      "and.b32 t, %12, 8; setp.ne.b32 two, t, 0;"
      "and.b32 t, %12, 4; setp.ne.b32 one, t, 0;"
      "selp.b32 a, %6, %4, two; selp.b32 b, %7, %5, two; selp.b32 c, %8, %6, two;"
      "selp.b32 d, %9, %7, two; selp.b32 e, %10, %8, two; selp.b32 f, %11, %9, two;"
      "selp.b32 a, b, a, one; selp.b32 b, c, b, one; selp.b32 c, d, c, one;"
      "selp.b32 d, e, d, one; selp.b32 e, f, e, one;"
      "shl.b32 t, %12, 3;"
      "shf.r.wrap.b32 %0, a, b, t; shf.r.wrap.b32 %1, b, c, t;"
      "shf.r.wrap.b32 %2, c, d, t; shf.r.wrap.b32 %3, d, e, t; }"
      : "=r"(result[0]), "=r"(result[1]), "=r"(result[2]), "=r"(result[3])
      : "r"(low[0]), "r"(low[1]), "r"(low[2]), "r"(low[3]), "r"(high[0]), "r"(high[1]),
        "r"(high[2]), "r"(high[3]), "r"(offset));
}

// The bits of `a` that are in `mask`, and the others of `b`. The compiler would move a mask that it
// could see across shifts, and so take more instructions.
TE_DEVICE u32 blend_bits(u32 mask, u32 a, u32 b) {
  asm("lop3.b32 %0, %0, %1, %2, 0xe4;" : "+r"(a) : "r"(b), "r"(mask));
  return a;
}

// From C++, a chain of these also adds the zero products of the operands' upper halves.
TE_DEVICE u64 multiply_wide(u32 a, u32 b) {
  u64 product;
  asm("mul.wide.u32 %0, %1, %2;" : "=l"(product) : "r"(a), "r"(b));
  return product;
}

// Unlike fmaxf, it gives NaN if either is.
TE_DEVICE float max_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// Clamps to [0, 1]. NaN gives 0.
TE_DEVICE float saturate(float x) {
  asm("cvt.sat.f32.f32 %0, %0;" : "+f"(x));
  return x;
}

// ---- Pairs of 16-bit floats, each half by itself. Subnormals are kept.

TE_DEVICE u32 abs_bf16x2(u32 a) {
  asm("abs.bf16x2 %0, %0;" : "+r"(a));
  return a;
}

// Like fmaxf, it skips a NaN.
TE_DEVICE u32 max_bf16x2(u32 a, u32 b) {
  asm("max.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

TE_DEVICE u32 max_or_nan_bf16x2(u32 a, u32 b) {
  asm("max.NaN.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

TE_DEVICE u32 fma_bf16x2(u32 a, u32 b, u32 c) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

#if TE_HAS_FP8_CONVERSION

// The smaller magnitude, with the sign of the product. Like fminf, it skips a NaN. It needs
// capability 8.6, which has no feature of its own in the table.
TE_DEVICE u32 min_magnitude_f16x2(u32 a, u32 b) {
  asm("min.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

#endif

// ---- Arithmetic. All flush subnormals to zero.

// Within 2 ulp.
TE_DEVICE float exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Within 2^-22, or that share of a result above 1.
TE_DEVICE float log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Within 1 ulp.
TE_DEVICE float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Within 2 ulp.
TE_DEVICE float square_root(float x) {
  asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// ---- Conversions, to nearest even. `low` lands in the low bits. A NaN becomes 0x7fff or 0x7f.

TE_DEVICE u32 to_f16x2(float low, float high) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

TE_DEVICE u32 to_bf16x2(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

TE_DEVICE float from_f16(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

#if TE_HAS_FP8_CONVERSION

// Overflow and infinity saturate to the largest finite value.
TE_DEVICE u16 to_e4m3x2(float low, float high) {
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}

TE_DEVICE u16 to_e5m2x2(float low, float high) {
  u16 pair;
  asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}

TE_DEVICE u32 e4m3x2_to_f16x2(u16 pair) {
  u32 wide;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(wide) : "h"(pair));
  return wide;
}

#endif

#if TE_HAS_E2M1_CONVERSION

// In the low byte. Overflow saturates, and NaN gives the largest positive value.
TE_DEVICE u32 to_e2m1x2(float low, float high) {
  u32 pair;
  asm("{ .reg .b8 t; cvt.rn.satfinite.e2m1x2.f32 t, %1, %2; cvt.u32.u8 %0, t; }"
      : "=r"(pair)
      : "f"(high), "f"(low));
  return pair;
}

#endif

#if TE_HAS_E8M0_CONVERSION

// The least power of two that is not below `value`, at most 2^127. NaN gives 0xff.
TE_DEVICE u8 to_e8m0_up(float value) {
  u16 pair;
  asm("cvt.rp.satfinite.ue8m0x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(value));
  return u8(pair);
}

#endif

// ---- Relaxed atomics on global memory. They return the old value.

TE_DEVICE int atomic_max(int* target, int value) { return atomicMax(target, value); }
TE_DEVICE u64 atomic_max(u64* target, u64 value) { return atomicMax(target, value); }
TE_DEVICE u64 atomic_add(u64* target, u64 value) { return atomicAdd(target, value); }

TE_DEVICE void reduce_add(float* target, float value) {
  asm volatile("red.global.add.f32 [%0], %1;" ::"l"(target), "f"(value) : "memory");
}

// ---- Flags between blocks. Whoever acquires a value sees what came before its release.

TE_DEVICE int load_acquire(const int* flag) {
  int value;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(flag) : "memory");
  return value;
}

TE_DEVICE void store_release(int* flag, int value) {
  asm volatile("st.release.gpu.global.s32 [%0], %1;" ::"l"(flag), "r"(value) : "memory");
}

// ---- Dependent launch. Without it, grids never overlap and these do nothing.

// Blocks until the grid ahead in the stream has ended and its writes are visible.
TE_DEVICE void grid_dependency_wait() {
#if TE_HAS_DEPENDENT_LAUNCH
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next grid take the SMs that this one frees, and wait there.
TE_DEVICE void launch_dependents() {
#if TE_HAS_DEPENDENT_LAUNCH
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// A global address, rounded down to a multiple of `bytes`, which is a power of two.
TE_DEVICE const void* align_down(const void* address, u64 bytes) {
  return __cvta_global_to_generic(__cvta_generic_to_global(address) & -bytes);
}

TE_DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// ---- A thread's own asynchronous copies from global to shared memory

// Starts to copy 16 aligned bytes, past L1.
TE_DEVICE void copy_async(void* to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from)
               : "memory");
}

// The same, but if not `wanted` it reads nothing and writes zeros.
TE_DEVICE void copy_async_or_zero(void* to, const void* from, bool wanted) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(wanted ? 16 : 0)
               : "memory");
}

// Closes a group of copies, which may be empty.
TE_DEVICE void copy_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Blocks until all but the newest kPending closed groups have landed, for this thread to read.
template <int kPending>
TE_DEVICE void copy_async_await() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

#if TE_HAS_TMA

// True in one lane, always the same. Unlike a test of the index, it tells the compiler that one
// thread issues what follows, and that the warp's uniform registers stay valid.
TE_DEVICE bool elect_one() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

// ---- mbarriers, in shared memory. A phase ends when its arrivals and its bytes are all in.

TE_DEVICE void mbarrier_init(u64* barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)),
               "r"(arrivals)
               : "memory");
}

TE_DEVICE void mbarrier_arrive(u64* barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier))
               : "memory");
}

// Arrives, and has the phase wait for `bytes` more from the TMA unit.
TE_DEVICE void mbarrier_arrive_expecting(u64* barrier, u32 bytes) {
  asm volatile(
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)),
      "r"(bytes)
      : "memory");
}

// Whether the phase of this parity has ended. May sleep for a while first.
TE_DEVICE bool mbarrier_try_wait(u64* barrier, u32 parity) {
  u32 ended;
  asm volatile(
      "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; "
      "}"
      : "=r"(ended)
      : "r"(shared_address(barrier)), "r"(parity)
      : "memory");
  return ended;
}

// ---- TMA. A box lies dense in shared memory, aligned to 128 bytes, or to 1024 if it is swizzled.

// Orders this thread's earlier reads and writes of shared memory before the TMA unit's later ones.
TE_DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// The same for global memory, in both directions.
TE_DEVICE void fence_async_proxy_global() {
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

TE_DEVICE void tma_prefetch_map(const TensorMap* map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
}

// Starts to load the box at (row, col), with zeros past the edges. All its bytes count on
// `barrier`.
TE_DEVICE void tma_load(void* box, const TensorMap* map, int row, int col, u64* barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3}], [%4];" ::"r"(shared_address(box)),
      "l"(map), "r"(col), "r"(row), "r"(shared_address(barrier))
      : "memory");
}

// The same for a map of five axes, the outermost first.
TE_DEVICE void tma_load_5d(void* box, const TensorMap* map, const int (&at)[5], u64* barrier) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5, %6}], [%7];" ::"r"(shared_address(box)),
      "l"(map), "r"(at[4]), "r"(at[3]), "r"(at[2]), "r"(at[1]), "r"(at[0]),
      "r"(shared_address(barrier))
      : "memory");
}

// The same for a run of whole, aligned vectors.
TE_DEVICE void tma_load_run(void* to, const void* from, u32 bytes, u64* barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(to)),
      "l"(from), "r"(bytes), "r"(shared_address(barrier))
      : "memory");
}

// Starts to add a run of whole, aligned vectors to global memory, atomically. It counts as a store.
TE_DEVICE void tma_add_run(float* to, const float* from, u32 bytes) {
  asm volatile(
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(to),
      "r"(shared_address(from)), "r"(bytes)
      : "memory");
}

// Starts to store the box at (row, col), clipped to the edges.
TE_DEVICE void tma_store(const TensorMap* map, int row, int col, const void* box) {
  asm volatile(
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];" ::"l"(map),
      "r"(col), "r"(row), "r"(shared_address(box))
      : "memory");
}

// Closes a group of this thread's stores.
TE_DEVICE void tma_store_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Blocks until all of this thread's closed groups have read their shared memory.
TE_DEVICE void tma_store_await_read() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

// Blocks until they have also reached global memory.
TE_DEVICE void tma_store_await() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

#endif

#if TE_HAS_CLUSTERS

// ---- Clusters. The blocks of one have consecutive indices, and run at the same time.

// The two halves of a barrier over every thread of the cluster. Of memory it orders only the
// mbarriers that were initialised before it.
TE_DEVICE void cluster_arrive() {
  asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed;" ::: "memory");
}
TE_DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// Starts to write `value` to the place of `slot` in the shared memory of the cluster's block
// `rank`. Its 4 bytes count on that block's `barrier`.
TE_DEVICE void cluster_send(float* slot, u64* barrier, u32 rank, float value) {
  asm volatile(
      "{ .reg .b32 to, signal;"
      " mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 signal, %1, %2;"
      " st.async.shared::cluster.mbarrier::complete_tx::bytes.f32 [to], %3, [signal]; }" ::"r"(
          shared_address(slot)),
      "r"(shared_address(barrier)), "r"(rank), "f"(value)
      : "memory");
}

#endif

}  // namespace te::ptx
