// q, k, v, o and their gradients in global memory. Every layout is a matter of strides.
#pragma once

#include "attention/scheduler.cuh"

namespace te {

constexpr int kChunk = 8;  // elements in a vector

// Some tokens of one head, a row each.
template <class T>
struct Rows {
  T* first;
  i64 stride, element_stride;
  int count;  // before the sequence ends

  // Zeros past the last row, and from column kDim on.
  template <int kDim, bool kAligned>
  TE_DEVICE Pack<T, kChunk> chunk(int row, int col) const {
    const T* const line = first + row * stride;
    Pack<T, kChunk> pack{};
    if (row >= count || col >= kDim) return pack;
    if constexpr (kAligned) return pack.load(line + col);
    TE_UNROLL
    for (int i = 0; i < kChunk; ++i) {
      if (col + i < kDim) pack.word[i / 2] |= u32(line[(col + i) * element_stride]) << i % 2 * 16;
    }
    return pack;
  }
};

template <class T>
struct Heads {
  T* data;
  i64 batch_stride;  // 0 where sequences share one axis
  i64 token_stride, head_stride, element_stride;

  // From the span's token `from` on.
  TE_DEVICE Rows<T> rows(int sequence, const Span& span, int head, int from) const {
    const i64 offset = sequence * batch_stride + head * head_stride;
    return {data + offset + (span.start + from) * token_stride, token_stride, element_stride,
            span.length - from};
  }
};

}  // namespace te
