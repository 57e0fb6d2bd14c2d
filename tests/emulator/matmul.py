"""A Matmul step in NumPy, on host addresses. It refuses what cuBLASLt's manual rules out."""

import ctypes

import numpy as np

from te_rtc.core.dtypes import FP8, bfloat16, e4m3, e5m2, float16, float32
from te_rtc.core.matmul import BETA_OFFSET

# (a, b, d) -> bias
TYPES = {
    (bfloat16, bfloat16, bfloat16): bfloat16,
    (bfloat16, bfloat16, float32): float32,
    (float16, float16, float16): float16,
    (float16, float16, float32): float32,
    (float32, float32, float32): float32,
    **{
        (*pair, result): bias
        for pair in ((e4m3, e4m3), (e4m3, e5m2), (e5m2, e4m3))
        for result, bias in ((bfloat16, bfloat16), (float16, float16), (float32, bfloat16))
    },
}


class Refused(AssertionError):
    """cuBLASLt would not run this step."""


def view(address, dtype, rows, cols, pitch):
    """The row-major matrix at a host address."""
    memory = (ctypes.c_char * (((rows - 1) * pitch + cols) * dtype.size)).from_address(address)
    return np.ndarray((rows, cols), dtype.numpy, memory, strides=(pitch * dtype.size, dtype.size))


def _tf32(values):
    """Tensor cores may simply drop the 13 low bits."""
    return (values.view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32)


def run_matmul(step, addresses):
    def require(condition, rule):
        if not condition:
            raise Refused(f"{rule}: {step}")

    def at(pointer, dtype, rows=1, cols=1, pitch=None, align=16):
        address = addresses[pointer.buffer] + pointer.offset
        require(address % max(align, dtype.size) == 0, f"{pointer} is misaligned")
        return view(address, dtype, rows, cols, pitch or cols)

    def load(factor, rows):
        shape = (rows, step.k) if factor.k_contiguous else (step.k, rows)
        require(factor.pitch >= shape[1], "a leading dimension is too short")
        if fp8:
            require(factor.k_contiguous, "FP8 must be TN")
            require(factor.pitch % 16 == factor.align % 16 == 0, "FP8 rows must be aligned")
        else:
            require(factor.scale is None, "only FP8 takes scales")
        stored = at(factor.pointer, factor.dtype, *shape, factor.pitch, factor.align)
        values = (_tf32(stored) if factor.dtype is float32 else stored).astype(np.float64)
        if factor.scale:
            values *= at(factor.scale, float32).item()
        return values if factor.k_contiguous else values.T

    types, fp8 = (step.a.dtype, step.b.dtype, step.dtype), step.a.dtype in FP8
    require(types in TYPES, "no kernel has these types")
    require(min(step.m, step.n, step.k) > 0, "a size is zero")
    if fp8:
        require(step.k % 16 == step.n * step.dtype.size % 16 == 0, "FP8 sizes must be aligned")
    else:
        require(not step.fast_accumulation, "only FP8 has fast accumulation")

    alpha, beta = 1.0, float(step.accumulate)
    if step.alpha:
        require(not step.accumulate, "beta is in device memory too")
        alpha, beta = (at(step.alpha + offset, float32).item() for offset in (0, BETA_OFFSET))
    d = at(step.d, step.dtype, step.m, step.n)
    with np.errstate(all="ignore"):
        result = alpha * (load(step.a, step.m) @ load(step.b, step.n).T)
        if beta:
            result += beta * d.astype(np.float64)
        if step.bias:
            result += at(step.bias, TYPES[types], 1, step.n).astype(np.float64)
        d[...] = result.astype(np.float32).astype(step.dtype.numpy)
