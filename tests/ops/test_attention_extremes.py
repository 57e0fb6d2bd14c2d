"""Attention where float32 runs out: masks written as numbers, huge scores and very long sums."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import te_rtc as te
from tests.ops.attention_cases import BIASED, CAUSAL, LOADED, PLAIN, UNALIGNED, Call
from tests.ops.attention_formula import assert_accurate, expectations, formula


def relative_error(actual, exact):
    return np.linalg.norm(actual.astype("float64") - exact) / np.linalg.norm(exact)


def assert_finite(results):
    for name, result in results.items():
        assert np.isfinite(result.astype("float32")).all(), name


@pytest.mark.parametrize("bias_type", ["post_scale", "pre_scale"])
@pytest.mark.parametrize(
    ("base", "lowest"),
    [(LOADED, np.float32), (LOADED, ml_dtypes.bfloat16), (BIASED, np.float16)],
    ids=["float32", "bfloat16 as float32", "float16"],
)
def test_the_lowest_float_hides_as_minus_infinity_does(base, lowest, bias_type, backend):
    """Left padding under a causal mask, so that the first rows see nothing."""
    call = Call(replace(base, queries=(64,), keys=(64,), bias_type=bias_type))
    call.values["bias"][..., :16] = -np.inf
    expected = expectations(call)
    call.values["bias"][..., :16] = ml_dtypes.finfo(lowest).min
    assert_accurate(call, call.run(backend), expected)


@pytest.mark.parametrize("term", [-1e4, -1e6, -1e9, 1e12, -1e20, -1e38])
def test_gradients_match_the_output_under_a_huge_bias_over_whole_rows(term, backend):
    """Whatever float32 leaves of the scores, both passes must use the same weights."""
    call = Call(replace(LOADED, causal=None, queries=(40,), keys=(64,), heads=(1, 1)))
    call.values["bias"][:, :, :20] = term
    call.values["v"][0, :, 0] = np.eye(64)  # so that o is the weights
    results = call.run(backend)
    assert_finite(results)
    weights, do = (x[0, :, 0].astype("float64") for x in (results["o"], call.values["do"]))
    assert abs(weights[:20].sum(-1).mean() - 1) < 0.1  # but for dropout
    assert relative_error(results["dv"][0, :, 0], weights.T @ do) < 0.006


@pytest.mark.parametrize("size", [50, 1e3, 3e4, 1e15])
@pytest.mark.parametrize("sign", [0, -1], ids=["mixed", "negative"])
def test_huge_scores(size, sign, backend):
    """Each key comes three times, in different tiles, so every row's greatest score is tied."""
    call = Call(replace(PLAIN, queries=(40,), keys=(300,), heads=(1, 1)))
    q, k = call.values["q"], call.values["k"]
    q[:], k[:] = (abs(q), -abs(k)) if sign else (q, k)
    q[:, :30], k[:] = q[:, :30] * size, np.tile(k[:, :100] * size, (1, 3, 1, 1))
    q[:, 30:] = q[:, 30:] / size  # ordinary rows, in the same warps
    results, exact = call.run(backend), formula(call, exact=True)
    assert_finite(results)
    np.testing.assert_allclose(results["lse"], exact["lse"], rtol=1e-5, atol=1e-5)
    for name in "o", "dv":
        assert relative_error(results[name], exact[name]) < 0.004, name


def test_huge_scores_under_a_mask_and_a_negative_scale(backend):
    call = Call(UNALIGNED)
    for name in "qk":
        call.values[name] *= 300
    results, exact = call.run(backend), formula(call, exact=True)
    assert_finite(results)
    for name in "o", "dv":
        assert relative_error(results[name], exact[name]) < 0.002, name


def test_what_the_release_saved_gives_finite_gradients_of_huge_scores(backend):
    call = Call(PLAIN)
    for name in "qk":
        call.values[name][:] = call.values[name] * 3e4
    inputs, options, do = call.placed(backend.put)
    o, saved = te.attention(*inputs, **options)
    grads = te.attention_bwd(do, *inputs, o, replace(saved, _arrays={}))
    assert_finite(call.fetched(backend, o, saved.lse, grads))


@pytest.mark.parametrize("garbage", [np.nan, np.inf])
@pytest.mark.parametrize("name", ["q", "k", "v", "bias"])
def test_a_visible_value_that_is_not_finite_gets_through(name, garbage, backend):
    call = Call(replace(BIASED, queries=(20,), keys=(20,)))
    call.values["bias"][..., 10:] = np.finfo("float16").min
    call.values[name][(0, 0, 5, 2) if name == "bias" else (0, 5, 0, 2)] = garbage
    results = call.run(backend)
    for result in "o", "dq", "dk":
        assert not np.isfinite(results[result]).all(), result


LONG = replace(CAUSAL, dtype=np.float16, heads=(1, 1))


@pytest.mark.slow("cpu-80", "reference-torch")
def test_long_sums_over_keys(backend):
    """A window keeps the work small. The small do would underflow in ds, and the mean of v would
    carry o's rounding into dq."""
    call = Call(replace(LONG, queries=(8,), keys=(1 << 17,), window=(4400, 0)))
    call.values["v"] += 8
    call.values["do"] /= 64
    call.values["k"][0, -4300] = call.values["q"][0, 0]  # a new maximum, after the first deposit
    results, exact = call.run(backend), formula(call, exact=True)
    np.testing.assert_allclose(results["lse"], exact["lse"], rtol=1e-5)
    assert relative_error(results["o"], exact["o"]) < 0.0005
    assert relative_error(results["dq"][:, 1:], exact["dq"][:, 1:]) < 0.001
    for name in "dk", "dv":
        assert relative_error(results[name], exact[name]) < 0.01, name  # they are subnormal


@pytest.mark.slow("cpu-90", "reference-torch")
def test_long_sums_over_queries(backend):
    """The second sequence has no queries, and only makes the keys' axis long."""
    call = Call(replace(LONG, causal=None, layout="thd", queries=(4400, 0), keys=(9, 1 << 17)))
    assert_accurate(call, call.run(backend))
