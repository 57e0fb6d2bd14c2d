import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings

import te_rtc as te
from tests.ops import formulas
from tests.ops.arrays import assert_same, every_value, extents, normal, parts, scalar, views
from tests.ops.formulas import BF16, FLOATS

E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2


@pytest.mark.every_arch
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("fp8", [E4M3, E5M2], ids=["e4m3", "e5m2"])
def test_every_code(backend, fp8, dtype):
    data = every_value(fp8)
    for inverse in (1, 1.7):
        q = te.Quantized(backend.put(data), backend.put(scalar(inverse)))
        x = backend.get(te.dequantize(q, dtype=dtype))
        with np.errstate(over="ignore", invalid="ignore"):
            want = (data.astype("float32") * np.float32(inverse)).astype(dtype)
        assert x.dtype == dtype
        np.testing.assert_array_equal(x.astype("float32"), want.astype("float32"))


@settings(max_examples=15)
@given(rows=extents, cols=extents, view=views)
def test_any_shape_and_either_copy(backend, rows, cols, view):
    data, inverse = normal(rows, cols, dtype=E4M3), backend.put(scalar(0.3))
    want = (data.astype("float32") * np.float32(0.3)).astype(BF16)
    rowwise = te.Quantized(backend.put(view(data)), inverse)
    colwise = te.Quantized(colwise_data=backend.put(view(data.T.copy())), colwise_scale_inv=inverse)
    for q in (rowwise, colwise):
        assert_same(backend.get(te.dequantize(q, dtype="bfloat16")), want)


@pytest.mark.parametrize("shape", [(3, 5, 16), (3, 0, 16)], ids=str)
def test_a_colwise_copy_returns_in_the_original_shape(backend, shape):
    x = backend.put(normal(*shape))
    rowwise, colwise = (
        backend.get(te.dequantize(te.quantize(x, te.Current(layout=layout), flatten_axis=1)))
        for layout in ("rowwise", "colwise")
    )
    assert rowwise.shape == shape
    assert_same(colwise, rowwise)


def test_extreme_mxfp8_scales(backend):
    scales = np.uint8([[0], [254], [255]])
    q = te.Quantized(backend.put(np.ones((3, 32), E4M3)), backend.put(scales), how=te.MXFP8())
    want = np.float32([[2.0**-127], [2.0**127], [np.nan]]).repeat(32, 1)
    np.testing.assert_array_equal(backend.get(te.dequantize(q)), want)


@pytest.mark.parametrize("layout", ["rowwise", "colwise"])
@pytest.mark.parametrize("block", [(1, 32), (1, 128), (128, 128)], ids=str)
def test_blocks_in_every_scale_order(backend, block, layout):
    micro, colwise = block == (1, 32), layout == "colwise"

    def quantizer(scales):
        if micro:
            return te.MXFP8(layout=layout, scales=scales)
        return te.Block(block, layout=layout, scales=scales, power_of_two=False)

    for shape in ((144, 304), (128, 256)):
        x = (normal(*shape) * 2.0 ** np.add.outer(*map(np.arange, shape)).__mod__(23)).astype(BF16)
        data, scales = parts(backend, te.quantize(backend.put(x), quantizer("logical"))).values()
        data, scales = formulas.tensor(data), formulas.tensor(scales)
        stored_block = block[::-1] if micro and colwise else block
        grid = scales.T if block == (1, 128) else scales
        want = (data * formulas.per_element(grid, stored_block, data)).numpy()
        want = want.T if colwise and not micro else want
        for order in ("logical", "padded", "swizzled")[: 2 + micro]:
            q = te.quantize(backend.put(x), quantizer(order))
            assert_same(backend.get(te.dequantize(q)), want)
