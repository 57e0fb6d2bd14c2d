"""Holds results to those of the reference, which tests/ops holds to independent formulas."""

from dataclasses import replace

import ml_dtypes
import numpy as np

import te_rtc as te
from tests.calls.call import arrays_in, mapped
from tests.ops.arrays import assert_same


def assert_right(backend, call, results):
    actual, expected = mapped(backend.get, results), call(call.arguments)
    assert type(actual) is type(expected)
    layouts = ([(a.shape, a.dtype) for a in arrays_in(each)] for each in (actual, expected))
    assert next(layouts) == next(layouts)
    if not isinstance(expected, tuple):
        actual, expected = (actual,), (expected,)
    for ours, wanted in zip(actual, expected, strict=True):
        exact = call.error == 0 or (call.name == "quantize_dbias" and wanted is expected[0])
        if isinstance(wanted, te.Quantized) and not exact:
            _assert_near_cast(call, ours, wanted)
            continue
        for one, other in zip(arrays_in(ours), arrays_in(wanted), strict=True):
            if exact or other.dtype.kind in "iu":
                assert_same(one, other)
            else:
                _assert_near(call, one, other, _step(other.dtype))


def _step(dtype):
    """A value within the error of a rounding boundary may land on either side."""
    return float(ml_dtypes.finfo(dtype).eps)


def _assert_near(call, actual, expected, rtol, floor=0.0):
    least = float(ml_dtypes.finfo(expected.dtype).smallest_subnormal)
    expected = expected.astype("float64")
    largest = abs(expected[np.isfinite(expected)]).max(initial=0)
    atol = call.error * max(largest, call.terms) + floor * largest + least
    np.testing.assert_allclose(actual.astype("float64"), expected, rtol, atol, equal_nan=False)


def _assert_near_cast(call, actual, expected):
    """A fused cast's input differs in its last bits, so its bytes may differ by one step."""
    wide = _step(ml_dtypes.bfloat16)
    if expected.amax is not None:
        _assert_near(call, actual.amax, expected.amax, wide)
    for kept, dropped in ("data", "colwise_data"), ("colwise_data", "data"):
        if (data := getattr(expected, kept)) is not None:
            values = (te.dequantize(replace(q, **{dropped: None})) for q in (actual, expected))
            floor = 2**-15
            if isinstance(expected.how, te.Delayed):  # whose subnormals do not follow the values
                call = replace(call, terms=max(call.terms, 2**-9 / call.error))
            _assert_near(call, *values, _step(data.dtype) + 2 * wide, floor)
