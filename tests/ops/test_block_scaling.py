"""te.MXFP8 and te.Block, to the bit."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import te_rtc as te
from tests.ops import formulas
from tests.ops.arrays import (
    assert_close,
    assert_parts,
    every_value,
    extents,
    hostile,
    normal,
    views,
)
from tests.ops.formulas import BF16, FLOATS


def padded(array, *multiples):
    return np.pad(array, [(0, -n % m) for n, m in zip(array.shape, multiples, strict=True)])


def expected_mxfp8(x, how):
    values, result = formulas.tensor(x), {}
    for prefix, skipped, block in (("", "colwise", (1, 32)), ("colwise_", "rowwise", (32, 1))):
        if how.layout != skipped:
            data, scales = formulas.mxfp8(values, block, how.dtype)
            if how.scales != "logical":
                scales = padded(scales, *((4, 128) if prefix else (128, 4)))
            if how.scales == "swizzled":
                scales = formulas.swizzle(scales.T if prefix else scales).reshape(scales.shape)
            result |= {f"{prefix}data": data, f"{prefix}scale_inv": scales}
    return result


def expected_block(x, how):
    options = {"epsilon": how.epsilon, "power_of_two": how.power_of_two}
    cap, result = float(ml_dtypes.finfo(x.dtype).max), {}
    for prefix, skipped, matrix in (("", "colwise", x), ("colwise_", "rowwise", x.T)):
        if how.layout != skipped:
            values = formulas.tensor(matrix)
            data, scales = formulas.block_scaled(values, how.shape, how.dtype, cap=cap, **options)
            scales = scales.T if how.shape == (1, 128) else scales
            scales = padded(scales, 1, 4) if how.scales == "padded" else scales
            result |= {f"{prefix}data": data, f"{prefix}scale_inv": scales}
    return result


def expected(x, how):
    return (expected_mxfp8 if isinstance(how, te.MXFP8) else expected_block)(x, how)


def check(backend, x, how, view=lambda x: x):
    assert_parts(backend, te.quantize(backend.put(view(x)), how), expected(x, how))


@pytest.mark.every_arch
@pytest.mark.parametrize("fp8", ["e4m3", "e5m2"])
def test_mxfp8_of_every_bfloat16_amax(backend, fp8):
    values = every_value(BF16).reshape(-1, 1)[:32768]
    x = np.zeros((1024, 32, 32), BF16)
    x[:, np.arange(32), np.arange(32)] = values.reshape(1024, 32)  # one to each row and column
    x = x.reshape(32, 32, 32, 32).swapaxes(1, 2).reshape(1024, 1024)
    check(backend, x, te.MXFP8(dtype=fp8, layout="both"))


def test_mxfp8_scale_rounds_up(backend):
    tiny = 448 * 2.0**-127
    x = np.float32([[1], [448], [449], [0], [np.inf], [np.nan], [tiny], [tiny * 1.01]])
    scales = backend.get(te.quantize(backend.put(x), te.MXFP8()).scale_inv)
    assert scales.dtype == ml_dtypes.float8_e8m0fnu
    assert scales.view("uint8").ravel().tolist() == [119, 127, 128, 0, 254, 0, 0, 1]


HOSTILE = {
    "mxfp8": te.MXFP8(layout="both"),
    "1x128": te.Block(layout="both", power_of_two=False),
    "1x128-pow2": te.Block(layout="both"),
    "128x128": te.Block((128, 128), dtype="e5m2", layout="both", power_of_two=False),
    "128x128-pow2": te.Block((128, 128), dtype="e5m2", layout="both", epsilon=1e-3),
}


@pytest.mark.parametrize("how", HOSTILE.values(), ids=HOSTILE)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_zero_subnormal_inf_and_nan_blocks(backend, dtype, how):
    check(backend, hostile(400, 528, dtype), how)


@pytest.mark.parametrize("how", HOSTILE.values(), ids=HOSTILE)
def test_long_strips_and_ragged_edges(kernel_backend, how):
    check(kernel_backend, hostile(2100, 144), how)
    check(kernel_backend, hostile(1101, 203), how)


@pytest.mark.parametrize("kind", [te.MXFP8, te.Block], ids=["mxfp8", "1x128"])
@settings(max_examples=15)
@given(rows=extents, cols=extents, view=views, layout=st.sampled_from(["rowwise", "both"]))
def test_any_shape_and_layout(backend, kind, rows, cols, view, layout):
    check(backend, normal(rows, cols), kind(layout=layout), view)


ONE_COPY = {
    "mxfp8-rowwise": te.MXFP8(),
    "mxfp8-colwise": te.MXFP8(layout="colwise"),
    "1x128-colwise": te.Block(layout="colwise"),
    "128x128-rowwise": te.Block((128, 128)),
    "128x128-colwise": te.Block((128, 128), layout="colwise"),
}


@pytest.mark.parametrize("how", ONE_COPY.values(), ids=ONE_COPY)
def test_one_copy(backend, how):
    check(backend, normal(304, 160), how)


FOR_CUBLAS = {
    "mxfp8-padded": te.MXFP8(layout="both", scales="padded"),
    "mxfp8-swizzled": te.MXFP8(layout="both", scales="swizzled"),
    "mxfp8-swizzled-rowwise": te.MXFP8(scales="swizzled"),
    "1x128": te.Block(layout="both", scales="padded"),
    "128x128": te.Block((128, 128), layout="both", scales="padded"),
}


@pytest.mark.parametrize("how", FOR_CUBLAS.values(), ids=FOR_CUBLAS)
def test_padded_and_swizzled_scales(backend, how):
    for shape in ((256, 256), (1, 16), (131, 304), (0, 32), (32, 0)):
        check(backend, normal(*shape), how)


@pytest.mark.parametrize("name", ["mxfp8", "1x128"])
def test_dbias_and_flatten_axis(backend, name):
    dy, how = normal(3, 50, 2, 72), HOSTILE[name]
    q, dbias = te.quantize_dbias(backend.put(dy), how, flatten_axis=2)
    want = expected(dy.reshape(150, 144), how)
    want["data"] = want["data"].reshape(dy.shape)
    want["colwise_data"] = want["colwise_data"].reshape(
        dy.shape if name == "mxfp8" else (2, 72, 3, 50)
    )
    assert_parts(backend, q, want)
    assert_close(backend.get(dbias), dy.astype("float64").sum((0, 1)), atol=1e-4)
