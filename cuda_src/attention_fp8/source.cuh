// q or k as the caller gives it, and the QK-norm and RoPE that it has yet to go through.
#pragma once

#include "attention_fp8/tokens.cuh"

namespace te {

// RoPE's cos or sin. Its rows are those of the flat tokens, which may be packed sequences.
template <class T>
struct Table {
  const T* data;
  i64 batch_stride, token_stride, element_stride;
  int tokens;
};

template <class Cfg>
struct Source {
  Heads<typename Cfg::Element> heads;
  int tokens_of_sequence;  // 0 where sequences share one axis
  Table<typename Cfg::Angle> cos, sin;
  const typename Cfg::Weight* gamma;
  i64 gamma_stride;
  float eps;

  // This quad's token of those from `first` on, or zeros past the last. The span is not empty.
  TE_DEVICE Token load(int sequence, const Span& span, int head, int first) const {
    Token x = load_token<Cfg::kDim, Cfg::kAligned>(heads.rows(sequence, span, head, first));
    if constexpr (Cfg::kNormalizes) x = normalized(x);
    if constexpr (Cfg::kRotary > 0) {
      const int token = span.start + lesser(first + own_token(), span.length - 1);
      x = with_rope(x, i64{sequence} * tokens_of_sequence + token);
      if (first + own_token() >= span.length) x = {};  // a norm with no eps has made NaN of it
    }
    return x;
  }

  TE_DEVICE Token normalized(const Token& x) const {
    const Token gain = load_token<Cfg::kDim, false>(gamma, gamma_stride);
    const float mean = across_quad(dot(x, x, 0), Sum()) * (1.0f / Cfg::kDim);
    return x * ptx::reciprocal(sqrtf(mean + eps)) * (Cfg::kZeroCentered ? gain + 1.0f : gain);
  }

  // A lane holds both channels of each of its pairs, as half of kRotary is a multiple of 32.
  TE_DEVICE Token with_rope(const Token& x, i64 token) const {
    const auto row_of = [&](const auto& table) {
      const i64 batch = token / table.tokens, row = token - batch * table.tokens;
      return load_token<Cfg::kRotary, Cfg::kTablesAligned>(
          table.data + batch * table.batch_stride + row * table.token_stride, table.element_stride);
    };
    const Token c = row_of(cos), s = row_of(sin);
    constexpr int kApart = Cfg::kRotary / 8;
    return x.of([&](int i) {
      if (i >= 2 * kApart) return x[i];
      return fmaf(x[i], c[i], (i < kApart ? -x[i + kApart] : x[i - kApart]) * s[i]);
    });
  }
};

}  // namespace te
