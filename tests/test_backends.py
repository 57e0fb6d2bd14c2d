"""The backends keep the values and the layout of what they are given."""

import ml_dtypes
import numpy as np
import pytest

VIEWS = {
    "dense": lambda x: x,
    "offset": lambda x: x.reshape(-1)[1:],
    "transposed": lambda x: x.T,
    "every-other": lambda x: x[1:, 1::2],
    "broadcast": lambda x: np.broadcast_to(x[1], (3, 8)),
    "reversed": lambda x: x[::-1, 6:0:-2],
    "empty": lambda x: x[:0],
    "scalar": lambda x: x[1, 1, ...],
}
DTYPES = [np.float32, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu]


def layout(backend, array):
    """The address and the strides in bytes."""
    if backend.library == "torch":
        return array.data_ptr(), tuple(stride * array.element_size() for stride in array.stride())
    if backend.library == "cupy":
        array = getattr(array, "bytes", array)
        return array.data.ptr, array.strides
    array = getattr(array, "host", array)
    return array.ctypes.data, array.strides


@pytest.mark.parametrize("view", VIEWS)
def test_put_keeps_values_and_layout(backend, view):
    for dtype in DTYPES:
        base = np.arange(1, 33).reshape(4, 8).astype(dtype)
        x = VIEWS[view](base)
        there = backend.put(x)
        back = backend.get(there)
        assert (back.dtype, back.shape, back.tobytes()) == (x.dtype, x.shape, x.tobytes())
        kept = backend.keeps_negative_strides if view == "reversed" else backend.keeps_strides
        if kept and x.size:
            address, strides = layout(backend, there)
            assert strides == x.strides
            assert address != x.ctypes.data
            assert address % 16 == (x.ctypes.data - base.ctypes.data) % 16
