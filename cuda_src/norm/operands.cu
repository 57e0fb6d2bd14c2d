// The tile kernel, with the transforms that do for cuDNN's norms what the native kernels fuse.
#include "tile/tile.cu"

namespace te {

// (x, residual) -> (x + residual)
struct Add : Identity {
  static constexpr int kInputs = 2;
  TE_DEVICE void apply(const float* in, float* out, int, int) const { out[0] = in[0] + in[1]; }
};

// (gamma) -> (gamma + 1)
struct AddOne : Identity {
  TE_DEVICE void apply(const float* in, float* out, int, int) const { out[0] = in[0] + 1; }
};

}  // namespace te
