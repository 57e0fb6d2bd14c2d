// Wide accesses at any address: move the aligned words around it, and shift in registers.
#pragma once

#include "common/ptx.cuh"

namespace te {

// What one aligned access of a pack P takes.
template <class P>
using Unit = Pack<u8, alignof(P)>;

// The pack that starts `offset` bytes into `front`, and so ends within `next`. Only as many bits of
// the offset count as a unit needs.
template <class P>
TE_DEVICE P shifted(const P& front, const Unit<P>& next, int offset) {
  P pack;
  if constexpr (P::kWords == 2) {
    const bool skips = offset & 4;
    const u32 first = skips ? front.word[1] : front.word[0];
    const u32 second = skips ? next.word[0] : front.word[1];
    const u32 third = skips ? next.word[1] : next.word[0];
    pack = {ptx::funnel_shift(first, second, 8 * offset),
            ptx::funnel_shift(second, third, 8 * offset)};
  } else if constexpr (P::kWords == 4) {
    ptx::shift_vectors(pack.word, front.word, next.word, offset);
  } else {
    static_assert(P::kWords == 8);
    ptx::shift_vectors(pack.word, front.word, front.word + 4, offset);
    ptx::shift_vectors(pack.word + 4, front.word + 4, next.word, offset);
  }
  return pack;
}

// Loads a pack from any address in two steps, which read up to a unit too much on either side.
template <class P>
class Unaligned {
  const int offset_;  // the low bits of the address
  const u8* const aligned_;

 public:
  TE_DEVICE explicit Unaligned(const void* address)
      : offset_(reinterpret_cast<u64>(address)),
        aligned_(static_cast<const u8*>(ptx::align_down(address, alignof(P)))) {}

  TE_DEVICE P front() const { return P::load(aligned_); }
  TE_DEVICE P complete(const P& front) const {
    return shifted(front, Unit<P>::load(aligned_ + sizeof(P)), offset_);
  }
};

// The pack with zeros from element `count` on.
template <class T, int kCount>
TE_DEVICE Pack<T, kCount> keep_first(Pack<T, kCount> pack, int count) {
  TE_UNROLL
  for (int i = 0; i < pack.kWords; ++i) {
    const int bits = (count - i * pack.kPerWord) * 8 * int{sizeof(T)};
    pack.word[i] &= bits >= 32 ? ~0u : bits > 0 ? (1u << bits) - 1 : 0;
  }
  return pack;
}

// Drops the pack's first element and appends `value`, so that a rolled loop can fill a pack.
template <class T, int kCount>
TE_DEVICE void shift_in(Pack<T, kCount>& pack, T value) {
  TE_UNROLL
  for (int i = 0; i < pack.kWords; ++i) {
    const u32 next =
        i + 1 < pack.kWords ? pack.word[i + 1] : bit_cast<typename Pack<T, kCount>::Bits>(value);
    pack.word[i] = sizeof(T) == 4 ? next : ptx::funnel_shift(pack.word[i], next, 8 * sizeof(T));
  }
}

}  // namespace te
