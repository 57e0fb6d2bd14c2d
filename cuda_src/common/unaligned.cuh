// Wide accesses at any address: move the aligned words around it, and shift in registers.
#pragma once

#include "common/ptx.cuh"

namespace te {

// A pack P that lies somewhere within aligned units, which hold one unit more than P.
template <class P>
struct Window {
  static constexpr int kUnitBytes = alignof(P);
  static constexpr int kUnits = sizeof(P) / kUnitBytes + 1;
  using Unit = Pack<u8, kUnitBytes>;

  Unit unit[kUnits];

  static TE_DEVICE int misalignment(const void* address) {
    return reinterpret_cast<u64>(address) % kUnitBytes;
  }

  // Reads up to kUnitBytes on either side of the pack at `address`.
  static TE_DEVICE Window around(const void* address) {
    const u8* first = static_cast<const u8*>(address) - misalignment(address);
    Window window;
    TE_UNROLL
    for (int i = 0; i < kUnits; ++i) window.unit[i] = Unit::load(first + i * kUnitBytes);
    return window;
  }

  // The pack that starts `offset` < kUnitBytes bytes in. Registers cannot be indexed at run time,
  // so whole words move by one conditional step for each bit of the offset.
  TE_DEVICE P extract(int offset) const {
    constexpr int kWords = kUnits * Unit::kWords;
    u32 word[kWords];
    TE_UNROLL
    for (int i = 0; i < kWords; ++i) word[i] = unit[i / Unit::kWords].word[i % Unit::kWords];
    TE_UNROLL
    for (int step = Unit::kWords / 2; step > 0; step /= 2) {
      TE_UNROLL
      for (int i = 0; i + step < kWords; ++i)
        word[i] = offset & 4 * step ? word[i + step] : word[i];
    }
    P pack;
    TE_UNROLL
    for (int i = 0; i < P::kWords; ++i) {
      pack.word[i] = ptx::funnel_shift(word[i], word[i + 1], 8 * offset);
    }
    return pack;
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
