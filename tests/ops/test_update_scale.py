import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import te_rtc as te
from tests.ops.arrays import assert_same, normal, views
from tests.ops.formulas import FLT_MAX


def expected(history, scale, dtype="e4m3", margin=0, algo="max", skip_unused=False):
    history, scale = history.copy(), scale.copy()
    target = {"e4m3": 448, "e5m2": 57344}[dtype] * 2.0**-margin
    for tensor, (now, *past) in enumerate(history.T.tolist()):
        if skip_unused and now == 0:
            continue
        amax = max([0, *(a for a in (now, *past) if not math.isnan(a))]) if algo == "max" else now
        history[:, tensor] = [0, *[*past, now][1:]]
        if 0 < amax < math.inf:
            scale[tensor] = min(target / amax, FLT_MAX)
    return history, scale


options = st.fixed_dictionaries(
    {
        "dtype": st.sampled_from(["e4m3", "e5m2"]),
        "margin": st.integers(-1, 3),
        "algo": st.sampled_from(["max", "most_recent"]),
        "skip_unused": st.booleans(),
    }
)
steps, tensors = st.sampled_from([1, 2, 3, 33, 257, 1024]), st.sampled_from([1, 5, 8, 19])


def state(steps, tensors):
    history = np.abs(normal(steps, tensors, dtype="float32"))
    history[0, 1::3] = 0
    return history, np.abs(normal(tensors, dtype="float32", seed=1))


@given(steps=steps, tensors=tensors, view=views, options=options)
def test_matches_the_rule(backend, steps, tensors, view, options):
    history, scale = state(steps, tensors)
    result = te.update_scale(backend.put(view(history)), backend.put(scale), **options)
    for got, want in zip(result, expected(history, scale, **options), strict=True):
        assert_same(backend.get(got), want)


@given(steps=steps, tensors=tensors, options=options)
def test_in_place(kernel_backend, steps, tensors, options):
    history, scale = state(steps, tensors)
    held = kernel_backend.put(history), kernel_backend.put(scale)
    te.update_scale(*held, out=held, **options)
    for got, want in zip(held, expected(history, scale, **options), strict=True):
        assert_same(kernel_backend.get(got), want)


@pytest.mark.parametrize("algo", ["max", "most_recent"])
def test_scales_stay_finite_and_positive(backend, algo):
    history, scale = np.float32([[1e-37, 0, np.inf, np.nan], [0] * 4]), np.float32([2, 3, 4, 5])
    result = te.update_scale(backend.put(history), backend.put(scale), algo=algo)
    assert backend.get(result.scale).tolist() == [FLT_MAX, 3, 4, 5]


def test_one_tensor_needs_no_second_axis(backend):
    history, scale = te.update_scale(
        backend.put(np.float32([1, 7, 2])), backend.put(np.float32([9]))
    )
    assert backend.get(history).tolist() == [0, 2, 1]
    assert backend.get(scale).tolist() == [64]
