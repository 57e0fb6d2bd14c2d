import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings

import te_rtc as te
from tests.ops.arrays import assert_same, extents, views


def random_bits(*shape, dtype):
    size = np.dtype(dtype).itemsize
    return np.random.default_rng(0).integers(0, 256**size, shape, f"u{size}").view(dtype)


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.bfloat16, np.int32])
@settings(max_examples=15)
@given(rows=extents, cols=extents, view=views)
def test_every_bit_arrives(backend, dtype, rows, cols, view):
    x = random_bits(rows, cols, dtype=dtype)
    xt = backend.get(te.transpose(backend.put(view(x))))
    assert xt.dtype == dtype
    assert_same(xt, x.T)


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32"])
def test_long_strips(kernel_backend, dtype):
    x = random_bits(2112, 272, dtype=dtype)
    assert_same(kernel_backend.get(te.transpose(kernel_backend.put(x))), x.T)


@pytest.mark.parametrize("shape", [(3, 5, 16), (3, 0, 16)], ids=str)
def test_flatten_axis(backend, shape):
    x = random_bits(*shape, dtype="uint8")
    assert_same(backend.get(te.transpose(backend.put(x))), x.transpose(2, 0, 1))
    assert_same(backend.get(te.transpose(backend.put(x), flatten_axis=1)), x.transpose(1, 2, 0))


def test_wider_types_are_refused():
    with pytest.raises(TypeError, match="dtype of x is int64; use one of "):
        te.transpose(np.zeros((2, 3), "int64"))
