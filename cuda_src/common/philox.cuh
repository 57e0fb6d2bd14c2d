// Random bits that depend on a key and a counter alone.
#pragma once

#include "common/ptx.cuh"

namespace te {

struct Draws {
  u32 word[4];
};

// Philox4x32-7 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3", 2011).
TE_DEVICE Draws philox(Draws counter, u32 key0, u32 key1) {
  TE_UNROLL
  for (u32 round = 0; round < 7; ++round) {
    const auto [c0, c1, c2, c3] = counter.word;
    const u64 first = ptx::multiply_wide(c0, 0xd2511f53);
    const u64 second = ptx::multiply_wide(c2, 0xcd9e8d57);
    counter = {u32(second >> 32) ^ c1 ^ (key0 + round * 0x9e3779b9), u32(second),
               u32(first >> 32) ^ c3 ^ (key1 + round * 0xbb67ae85), u32(first)};
  }
  return counter;
}

}  // namespace te
