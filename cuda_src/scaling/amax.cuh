// The largest magnitude that a grid sees, skipping NaN. Non-negative floats order as their bits do,
// so past the thread it is an integer maximum.
#pragma once

#include "common/convert.cuh"

namespace te {

struct AmaxArgs {
  int* result;   // signed, so that it can be raised from a negative start
  u64* counter;  // null to raise `result`; else it is overwritten. Zero before and after.
};

// The counter holds the maximum so far above a count of finished blocks, so the last block learns
// the result from its own increment, with no fence. Raising the maximum wipes the count, and the
// block that did so adds back what it wiped. That is rare, so most blocks wait for one round trip.
TE_DEVICE void publish_amax(const AmaxArgs& args, u32 bits) {
  if (args.counter == nullptr) {
    ptx::atomic_max(args.result, bits);
    return;
  }
  const u64 offer = u64{bits} << 32;
  const u64 seen = ptx::atomic_max(args.counter, offer);
  u64 counter = ptx::atomic_add(args.counter, 1) + 1;
  if (const u32 wiped = offer > seen ? u32(seen) : 0) {
    counter = ptx::atomic_add(args.counter, wiped) + wiped;
  }
  if (u32(counter) == gridDim.x) {
    *args.result = counter >> 32;
    *args.counter = 0;
  }
}

template <int kThreads>
class Amax {
 public:
  struct Shared {
    u32 warp[kThreads / kWarpSize];
  };

  template <int kCount>
  TE_DEVICE void add(const Floats<kCount>& v) {
    amax_ = MaxMagnitude()(amax_, v.fold(MaxMagnitude()));
  }

  template <int kCount>
  TE_DEVICE void add(const Pack<bf16, kCount>& x) {
    u32 pair = 0;
    TE_UNROLL
    for (const u32 word : x.word) pair = ptx::max_bf16x2(pair, ptx::abs_bf16x2(word));
    add(widen(Pack<bf16, 2>{pair}));
  }

  // As if each value had been rounded to T, since rounding keeps the order of magnitudes.
  template <class T>
  TE_DEVICE void round_to() {
    amax_ = rounded_to<T>(amax_);
  }

  // Every thread of every block calls these two, with a block barrier between them.
  TE_DEVICE void offer(Shared& shared) const {
    const u32 bits = ptx::warp_max(bit_cast<u32>(amax_));
    if (threadIdx.x % kWarpSize == 0) shared.warp[threadIdx.x / kWarpSize] = bits;
  }

  static TE_DEVICE void publish(const Shared& shared, const AmaxArgs& args) {
    if (threadIdx.x != kThreads - 1) return;  // the first threads have other things to finish
    u32 bits = 0;
    TE_UNROLL
    for (const u32 other : shared.warp) bits = greater(bits, other);
    publish_amax(args, bits);
  }

 private:
  float amax_ = 0;
};

}  // namespace te
