"""Small calls that together reach every kernel, and every source, scaling and sink of the tile
kernel. The architecture matrix compiles them, and the sanitizer runs them.

Each takes `put`, which moves a NumPy array to the backend.
"""

import ml_dtypes
import numpy as np

import te_rtc as te
from tests.ops.arrays import VIEWS, normal, scalar

E4M3 = ml_dtypes.float8_e4m3fn
ALIGNED, RAGGED = (304, 288), (131, 203)  # neither is whole tiles


def _delayed(put, **options):
    return te.Delayed(put(scalar(3)), **options)


def _cast(quantizer, shape, view="dense", dtype=ml_dtypes.bfloat16):
    def sample(put):
        how = quantizer(put) if callable(quantizer) else quantizer
        return te.quantize(put(VIEWS[view](normal(*shape, dtype=dtype))), how)

    return sample


def _round_trip(how, shape):
    return lambda put: te.dequantize(te.quantize(put(normal(*shape)), how), dtype="bfloat16")


def _backward(name, how, rows, cols):
    def sample(put):
        dy, x = put(normal(rows, cols)), put(normal(rows, cols * (1 + ("glu" in name))))
        return te.activation_bwd(dy, x, name, quantize=how, dbias=True)

    return sample


def _both(put):
    return _delayed(put, layout="both")


def _update_scale(put):
    state = put(np.abs(normal(300, 11, dtype="float32"))), put(np.ones(11, "float32"))
    return te.update_scale(*state, out=state)


def _widened_gemm(put):
    a = te.quantize(put(normal(50, 72)), te.Current(dtype="e5m2"))
    return te.gemm(a, a, trans_b=True)


SAMPLES = {
    "quantize": _cast(_delayed, ALIGNED),
    "quantize long strips": _cast(_both, (200_000, 16)),
    "quantize ragged": _cast(_both, RAGGED),
    "quantize float32 offset": _cast(_both, ALIGNED, "offset", np.float32),
    "quantize float16 stepped": _cast(_both, RAGGED, "stepped", np.float16),
    "quantize empty": _cast(_both, (0, 288)),
    "current and back": _round_trip(te.Current(dtype="e5m2"), ALIGNED),
    "current colwise and back": _round_trip(te.Current(layout="colwise"), RAGGED),
    "mxfp8 and back": _round_trip(te.MXFP8(layout="both", scales="swizzled"), ALIGNED),
    "mxfp8 colwise and back": _round_trip(te.MXFP8(layout="colwise"), RAGGED),
    "block 1x128 and back": _round_trip(te.Block(layout="both"), ALIGNED),
    "block 128x128": _cast(te.Block((128, 128), layout="both", scales="padded"), RAGGED),
    "dbias": lambda put: te.quantize_dbias(put(normal(*ALIGNED)), _both(put)),
    "transpose 1": lambda put: te.transpose(put(normal(*ALIGNED, dtype=E4M3))),
    "transpose 4": lambda put: te.transpose(put(normal(*RAGGED, dtype="float32"))),
    "update_scale": _update_scale,
    "gelu": lambda put: te.activation(put(normal(*ALIGNED)), "gelu"),
    "swiglu": lambda put: te.activation(put(normal(*ALIGNED)), "swiglu", quantize=_delayed(put)),
    "gelu backward": _backward("gelu", te.Current(layout="both"), *ALIGNED),
    "swiglu backward": _backward("swiglu", te.MXFP8(layout="both"), *ALIGNED),
    "clamped_swiglu backward": _backward("clamped_swiglu", te.Current(layout="both"), *RAGGED),
    "widened gemm": _widened_gemm,
}
