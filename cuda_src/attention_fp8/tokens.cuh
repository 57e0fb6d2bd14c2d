// What the kernels that cast share. A block takes a tile, and each of its quads a token.
#pragma once

#include "attention/heads.cuh"
#include "attention_fp8/rotation.cuh"

namespace te {

constexpr int kCastThreads = 4 * kSide;
constexpr int kChunks = kSide / 4 / kChunk;  // of a lane

TE_DEVICE int own_token() { return threadIdx.x / 4; }
TE_DEVICE int own_channel(int i) { return i / kChunk * 32 + threadIdx.x % 4 * kChunk + i % kChunk; }

// Zeros from channel kDim on, and if `first` is null. With kAligned, a token is whole chunks.
template <int kDim, bool kAligned, class T>
TE_DEVICE Token load_token(const T* first, i64 stride) {
  Token x{};
  TE_UNROLL
  for (int c = 0; c < kChunks; ++c) {
    const int channel = own_channel(c * kChunk);
    Pack<T, kChunk> pack{};
    if (kAligned && first && channel < kDim) pack = pack.load(first + channel);
    const auto values = widen(pack);
    TE_UNROLL
    for (int i = 0; i < kChunk; ++i) {
      const bool alone = !kAligned && first && channel + i < kDim;
      x[c * kChunk + i] =
          alone ? widen(Pack<T, 1>::load(first + (channel + i) * stride))[0] : values[i];
    }
  }
  return x;
}

// This quad's token, or zeros past the last.
template <int kDim, bool kAligned, class T>
TE_DEVICE Token load_token(const Rows<T>& rows) {
  const T* const first =
      own_token() < rows.count ? rows.first + own_token() * rows.stride : nullptr;
  return load_token<kDim, kAligned>(first, rows.element_stride);
}

TE_DEVICE Token load_centre(const Centre& centre) {
  const float* const own = centre.channel + own_channel(0);
  Token x;
  TE_UNROLL
  for (int c = 0; c < kChunks; ++c) {
    const auto values = widen(Pack<float, kChunk>::load(own + 32 * c));
    TE_UNROLL
    for (int i = 0; i < kChunk; ++i) x[c * kChunk + i] = values[i];
  }
  return x;
}

// `rows` are dense.
template <int kDim, class T>
TE_DEVICE void store_token(const Rows<T>& rows, const Token& x) {
  if (own_token() >= rows.count) return;
  TE_UNROLL
  for (int c = 0; c < kChunks; ++c) {
    const int channel = own_channel(c * kChunk);
    const auto pack = narrow<T>(Floats<kChunk>::of([&](int i) { return x[c * kChunk + i]; }));
    T* const first = rows.first + own_token() * rows.stride + channel;
    if constexpr (kDim % kChunk == 0) {
      if (channel < kDim) pack.store(first);
    } else {
      TE_UNROLL
      for (int i = 0; i < kChunk; ++i) {
        if (channel + i < kDim) first[i] = pack[i];
      }
    }
  }
}

// Casts the token into its row of `tile`, and gives the values that it has there.
TE_DEVICE Token place_token(Tile& tile, const Token& x) {
  const auto codes = narrow<e4m3>(x);
  TE_UNROLL
  for (int c = 0; c < kChunks; ++c) {
    const Pack<e4m3, kChunk> pack{{codes.word[2 * c], codes.word[2 * c + 1]}};
    pack.store(byte_at(tile, own_token(), own_channel(c * kChunk)));
  }
  return widen(codes);
}

// Copies rows of 128 bytes, with zeros past the last.
TE_DEVICE void place_rows(Tile& tile, const Rows<e4m3>& rows) {
  const int row = own_token();
  TE_UNROLL
  for (int half = 0; half < 2; ++half) {
    const int vector = threadIdx.x % 4 + 4 * half;
    const e4m3* const from = rows.first + row * rows.stride + vector * kVectorBytes;
    (row < rows.count ? Vector::load(from) : Vector{}).store(tile.at(0, 0, row, vector));
  }
}

// The greatest magnitude among the block's threads, or NaN. It serves once, and is a barrier.
struct BlockMax {
  u32 of_warp[kCastThreads / kWarpSize];

  TE_DEVICE float operator()(float value) {
    const u32 most = ptx::warp_max(bit_cast<u32>(fabsf(value)));
    if (lane_index() == 0) of_warp[threadIdx.x / kWarpSize] = most;
    ptx::sync_block();
    return bit_cast<float>(ptx::warp_max(of_warp[lane_index() % (kCastThreads / kWarpSize)]));
  }
};

// What the tile's codes are multiplied by. It is a power of two, so that a token rounds alike
// whatever tokens follow it, which a causal model could otherwise learn from. Products of two
// scales never underflow. An infinity or a NaN in the tile gives NaN.
TE_DEVICE float tile_scale(const Token& x, BlockMax& block_max) {
  const auto larger = [](float a, float b) { return ptx::max_or_nan(fabsf(a), fabsf(b)); };
  const u32 amax = bit_cast<u32>(block_max(x.fold(larger)));
  if (amax >= bit_cast<u32>(kInfinity)) return bit_cast<float>(kFloatNan);
  constexpr int kFractionOfMax = 0x600000;  // 448 is 1.75 * 2^8
  const int exponent = (int(amax) - kFractionOfMax + (1 << 23) - 1 >> 23) - 8;
  return bit_cast<float>(greater(exponent, 127 - 60) << 23);
}

}  // namespace te
