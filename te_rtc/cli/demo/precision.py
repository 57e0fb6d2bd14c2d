"""All that differs between BF16 and FP8 training: how the operands of the GEMMs are made."""

from typing import Any

from ml_dtypes import bfloat16

import te_rtc as te
from te_rtc.core.quantizers import Array

HISTORY = 16  # steps
MARGIN = 1  # leaves room for a tensor to double from one step to the next


class Bf16:
    def __init__(self, xp: Any, depth: int) -> None:
        self.xp = xp

    def cast(self, x: Array) -> Array:
        return x.astype(bfloat16, copy=False)

    def gelu(self, x: Array) -> Array:
        return te.activation(x, "gelu")

    def cast_dbias(self, dy: Array) -> Any:
        ones = self.cast(self.xp.ones((1, len(dy)), "float32"))
        return dy, te.gemm(ones, dy)[0]

    def gelu_bwd_dbias(self, dy: Array, x: Array) -> Any:
        return te.activation_bwd(dy, x, "gelu", dbias=True)

    def end_forward(self) -> None:
        pass

    def end_backward(self) -> None:
        pass


class Scales:
    """Delayed scaling for the tensors that a pass casts, told apart by the order they come in."""

    def __init__(self, xp: Any, dtype: str, tensors: int) -> None:
        self.xp, self.dtype = xp, dtype
        self.history = xp.zeros((HISTORY, tensors), "float32")
        self.scale = xp.ones(tensors, "float32")
        self.amaxes: list[Array] = []

    def next(self) -> te.Delayed:
        """Every tensor feeds two GEMMs, one along each axis, so it is cast to both layouts."""
        index = len(self.amaxes)
        return te.Delayed(self.scale[index : index + 1], dtype=self.dtype, layout="both")

    def record(self, q: te.Quantized) -> te.Quantized:
        self.amaxes.append(q.amax)
        return q

    def update(self) -> None:
        """The next pass's scales, for all tensors in one launch."""
        self.xp.concatenate(self.amaxes, out=self.history[0])
        self.amaxes.clear()
        self.history, self.scale = te.update_scale(
            self.history, self.scale, dtype=self.dtype, margin=MARGIN
        )


class Fp8:
    """E4M3 for weights and activations, four to a block; E5M2 for gradients, two to a block."""

    def __init__(self, xp: Any, depth: int) -> None:
        self.values = Scales(xp, "e4m3", 4 * depth)
        self.grads = Scales(xp, "e5m2", 2 * depth)

    def cast(self, x: Array) -> te.Quantized:
        return self.values.record(te.quantize(x, self.values.next()))

    def gelu(self, x: Array) -> te.Quantized:
        return self.values.record(te.activation(x, "gelu", quantize=self.values.next()))

    def cast_dbias(self, dy: Array) -> Any:
        q, dbias = te.quantize_dbias(dy, self.grads.next())
        return self.grads.record(q), dbias

    def gelu_bwd_dbias(self, dy: Array, x: Array) -> Any:
        q, dbias = te.activation_bwd(dy, x, "gelu", quantize=self.grads.next(), dbias=True)
        return self.grads.record(q), dbias

    def end_forward(self) -> None:
        self.values.update()

    def end_backward(self) -> None:
        self.grads.update()
