// The operands of FP8 attention: tiles of 128 tokens of one head, padded to 128 channels, each with
// one scale. wgmma cannot transpose FP8, so the casts also write the transposes that it needs.
// Those lie in global memory just as they will in shared memory, and arrive by one plain copy.
#pragma once

#include "attention/scheduler.cuh"
#include "mma/shared_tile.cuh"

namespace te {

constexpr int kSide = 128;

using Tile = SharedTile<e4m3, kSide, kSide>;

// One T for each tile of queries, or of keys, of each head.
template <class T>
struct PerTile {
  T* data;
  int slots;  // tiles of each head

  TE_DEVICE T* of(const Span& span, int head, int tile = 0) const {
    return data + (i64{head} * slots + span.slot + tile);
  }
};

// What the cast subtracts from all the keys, or values, of one sequence and head. See centres.cu.
struct alignas(kVectorBytes) Centre {
  float channel[kSide];
};

struct Centres {
  Centre* data;
  int sequences;

  TE_DEVICE Centre& of(int sequence, int head) const {
    return data[i64{head} * sequences + sequence];
  }
};

// From this magnitude of a row's log-sum-exp on, its rounding to float32 would move the weights by
// a percent and more. Such rows become NaN.
constexpr float kLseLimit = 0x1p17f;

// The order of every 16 tokens along a transposed tile's rows. A matmul sums over them, so they
// take whatever order costs its other operand no shuffle.
enum class Order {
  kPlain,
  kColumns,  // of a fragment's columns, after to_interleaved_operand
  kRows,     // of a fragment's rows, after a transposing store of pairs of bytes
};

template <Order kOrder>
TE_DEVICE constexpr int token_at(int place) {
  const int i = place % 16, first = place - i;
  if (kOrder == Order::kColumns) return first + i / 4 * 2 + i % 2 + i / 2 % 2 * 8;
  return kOrder == Order::kRows ? first + i / 2 + i % 2 * 8 : place;
}

// The inverse of token_at<Order::kColumns>.
TE_DEVICE constexpr int place_of_column(int token) {
  const int i = token % 16;
  return token - i + i % 8 / 2 * 4 + i % 2 + i / 8 * 2;
}

TE_DEVICE e4m3* byte_at(const Tile& tile, int row, int col) {
  return tile.at(0, 0, row, col / kVectorBytes) + col % kVectorBytes;
}

// Every thread of the block calls it.
template <int kThreads>
TE_DEVICE void copy_tile(Tile& to, const Tile& from) {
  TE_UNROLL
  for (int i = 0; i < kSide * kSide; i += kThreads * kVectorBytes) {
    const int own = i + threadIdx.x * kVectorBytes;
    Vector::load(from.panel[0] + own).store(to.panel[0] + own);
  }
}

constexpr int kTransposers = 256;

// kFrom and kTo are the orders along the two tiles' rows. Each of kTransposers threads turns 16
// rows of one word into four vectors, and neighbours' vectors make whole sectors.
template <Order kFrom, Order kTo>
TE_DEVICE void transpose_tile(Tile& to, const Tile& from, int thread) {
  const int vector = thread / 64 * 2 + thread % 2, col = thread / 2 % 32 * 4;
  Vector lines[4];
  TE_UNROLL
  for (int w = 0; w < 4; ++w) {
    const auto word = [&](int i) {
      return Pack<e4m3, 4>::load(byte_at(from, 16 * vector + token_at<kTo>(4 * w + i), col))
          .word[0];
    };
    TE_UNROLL
    for (int pair = 0; pair < 2; ++pair) {
      const u32 zip = pair ? 0x7362 : 0x5140;
      const u32 front = ptx::permute_bytes(word(0), word(1), zip);
      const u32 back = ptx::permute_bytes(word(2), word(3), zip);
      lines[2 * pair].word[w] = ptx::permute_bytes(front, back, 0x5410);
      lines[2 * pair + 1].word[w] = ptx::permute_bytes(front, back, 0x7632);
    }
  }
  TE_UNROLL
  for (int i = 0; i < 4; ++i) lines[i].store(to.at(0, 0, token_at<kFrom>(col + i), vector));
}

}  // namespace te
