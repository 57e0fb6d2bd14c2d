// Activations as transforms of the tile kernel (see tile/transforms.cuh for the interface).
#pragma once

#include "activation/functions.cuh"

namespace te {

template <int kIn, int kOut>
struct Activation {
  static constexpr int kInputs = kIn, kParts = kOut;
  using Options = ActivationOptions;
  Options options;

  template <class Args>
  TE_DEVICE void begin(const Args& args, i64, i64) {
    options = args.transform;
  }
};

// (x) -> (y)
template <class F>
struct Forward : Activation<1, 1> {
  TE_DEVICE void apply(const float* in, float* out, int, int) const {
    out[0] = F::at(in[0], options).value;
  }
};

// Whether a transform rises with x above zero, and is smaller than kDip in magnitude below it.
// Neighbouring 16-bit inputs are so far apart that rounding errors cannot change their order.
template <class Transform>
constexpr bool kRises = kSame<Transform, Forward<GeluErf>> || kSame<Transform, Forward<Gelu>> ||
                        kSame<Transform, Forward<Silu>>;
constexpr float kDip = 0.28f;  // SiLU reaches -0.2785, and GELU -0.17

// (x, dy) -> (dx)
template <class F>
struct Backward : Activation<2, 1> {
  TE_DEVICE void apply(const float* in, float* out, int, int) const {
    out[0] = in[1] * F::at(in[0], options).slope;
  }
};

// (a, b) -> (F(a) G(b))
template <class F, class G>
struct GatedForward : Activation<2, 1> {
  TE_DEVICE void apply(const float* in, float* out, int, int) const {
    out[0] = F::at(in[0], options).value * G::at(in[1], options).value;
  }
};

// (a, b, dy) -> (da, db)
template <class F, class G>
struct GatedBackward : Activation<3, 2> {
  TE_DEVICE void apply(const float* in, float* out, int, int) const {
    const Point f = F::at(in[0], options), g = G::at(in[1], options);
    out[0] = f.slope * in[2] * g.value;
    out[1] = in[2] * f.value * g.slope;
  }
};

}  // namespace te
