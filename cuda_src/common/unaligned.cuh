// Wide accesses at any address: move the aligned words around it, and shift in registers.
#pragma once

#include "common/ptx.cuh"

namespace te {

// What one aligned access of a pack P takes.
template <class P>
using Unit = Pack<u8, alignof(P)>;

// The pack that starts `offset` bytes into `front`, and so ends within `next`. Registers cannot be
// indexed at run time, so whole words move by one conditional step for each bit of the offset.
template <class P>
TE_DEVICE P shifted(const P& front, const Unit<P>& next, int offset) {
  constexpr int kWords = P::kWords + Unit<P>::kWords;
  u32 word[kWords];
  TE_UNROLL
  for (int i = 0; i < kWords; ++i)
    word[i] = i < P::kWords ? front.word[i] : next.word[i - P::kWords];
  TE_UNROLL
  for (int step = Unit<P>::kWords / 2; step > 0; step /= 2) {
    TE_UNROLL
    for (int i = 0; i + step < kWords; ++i) word[i] = offset & 4 * step ? word[i + step] : word[i];
  }
  P pack;
  TE_UNROLL
  for (int i = 0; i < P::kWords; ++i)
    pack.word[i] = ptx::funnel_shift(word[i], word[i + 1], 8 * offset);
  return pack;
}

// Loads a pack from any address in two steps, which read up to a unit too much on either side.
template <class P>
class Unaligned {
  const int offset_;
  const u8* const aligned_;

 public:
  TE_DEVICE explicit Unaligned(const void* address)
      : offset_(reinterpret_cast<u64>(address) % alignof(P)),
        aligned_(static_cast<const u8*>(address) - offset_) {}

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
