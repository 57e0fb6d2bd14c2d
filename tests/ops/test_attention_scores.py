"""Sinks and softcapping."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import te_rtc as te
from tests.backends import REFERENCES
from tests.ops.arrays import assert_same
from tests.ops.attention_cases import (
    BIASED,
    CAPPED,
    CAUSAL,
    LOADED,
    UNALIGNED,
    WIDE,
    WIDEST,
    Call,
    Case,
)
from tests.ops.attention_formula import assert_accurate, check, expectations

NUMPY = REFERENCES[0]
BOTH = {"softcap": 5.0, "sinks": np.float32}
INSIDE = replace(LOADED, bias_type="pre_scale", softcap=2.0, sinks=ml_dtypes.bfloat16)


def cases(**named):
    return pytest.mark.parametrize("case", named.values(), ids=named)


@cases(
    tiles=replace(CAPPED, queries=(201,), keys=(270,)),
    polynomial_only=replace(CAPPED, softcap=50.0),
    huge_cap=replace(CAPPED, softcap=1e20),
    saturated=replace(CAPPED, softcap=0.01),
    negative_scale=replace(CAPPED, scale=-0.3),
    only_the_sink_is_seen=replace(CAPPED, queries=(70, 9), keys=(20, 0), layout="thd"),
    padded_window=replace(CAPPED, padding="tail", window=(9, 0), heads=(4, 2)),
)
def test_matches_float64(case, backend):
    check(backend, case)


@cases(
    sinks=replace(CAUSAL, sinks=ml_dtypes.bfloat16),
    wide=replace(WIDE, **BOTH),
    widest=replace(WIDEST, softcap=5.0),
    unaligned=replace(UNALIGNED, **BOTH),
    bias_after_the_cap=replace(BIASED, **BOTH),
    bias_alibi_dropout=replace(LOADED, **BOTH),
    bias_inside_the_cap=INSIDE,
)
class TestWithOtherOptions:
    """Each has kernels of its own, which are slow to compile for the CPU."""

    def test_reference(self, case):
        check(NUMPY, case)

    def test_kernels(self, case, main_loop):
        check(main_loop, case)


def test_a_bias_inside_the_cap_still_hides(main_loop):
    assert_hides(main_loop)


def test_it_hides_in_the_reference_too():
    assert_hides(NUMPY)


def assert_hides(backend):
    call = Call(INSIDE)
    call.values["bias"][..., ::3] = call.values["bias"][:, :, 50] = -np.inf
    results = call.run(backend)
    assert not results["dv"][:, ::3].any()
    assert_accurate(call, results)


@pytest.mark.one_arch
def test_each_call_has_its_own_cap(backend):
    for softcap in None, 50.0, 5.0, None:
        case = replace(CAPPED if softcap else CAUSAL, softcap=softcap, scale=6.0)
        check(backend, replace(case, queries=(64,), keys=(64,)))  # scores reach 200


@pytest.mark.one_arch
def test_the_cap_is_exact_at_every_size(backend):
    """With one key and no other weight, lse is the capped score itself."""
    call = Call(replace(CAPPED, softcap=50.0, scale=1.0, queries=(256,), keys=(1,), causal=None))
    q, k = call.values["q"], call.values["k"]
    q[:], k[:], call.values["sinks"][:] = 0, 1, -np.inf
    q[0, :, :, 0] = np.geomspace(0.01, 1000, 256)[:, None] * [1, -1]
    exact = 50 * np.tanh(q[..., 0].astype("float64") / 50)
    np.testing.assert_allclose(call.run(backend)["lse"], exact, rtol=2e-6, atol=1e-6)


@pytest.mark.parametrize("softcap", [10.0, 20.0, 30.0, 50.0, 128.0, 1000.0])
@pytest.mark.one_arch
def test_keys_far_below_the_polynomials_reach(softcap, backend):
    """The polynomial is wrong for them, so it may serve only rows in which they do not count. Each
    of 8 heads has one key, in each tile of them, whose score steps down to the others'."""
    case = replace(CAPPED, softcap=softcap, scale=1.0, causal=None, heads=(8, 8), dlse=False)
    call = Call(replace(case, queries=(16,), keys=(256,)))
    q, k = call.values["q"], call.values["k"]
    q[:], k[:], call.values["sinks"][:] = 0, 0, -np.inf
    q[..., 0] = 1
    k[0, :, :, 0] = -softcap * np.geomspace(0.4, 40, 256)[:, None]
    k[0, ::64, :, 0] = softcap * np.linspace(0.25, -0.45, 8)
    scores = softcap * np.tanh(k[0, :, :, 0].astype("float64") / softcap)
    results = call.run(backend)
    exact = np.logaddexp.reduce(scores)
    np.testing.assert_allclose(results["lse"][0, 0], exact, rtol=2e-6, atol=4e-6)
    assert_accurate(call, results)


@pytest.mark.one_arch
def test_a_few_scores_beyond_the_polynomials_reach(backend):
    """They come in a row's first tile of keys and in its last."""
    call = Call(replace(CAPPED, softcap=50.0, causal=None, queries=(150,), keys=(400,)))
    q, k = call.values["q"], call.values["k"]
    for query, key, gain in (3, 5, 6), (70, 390, 3), (140, 200, 40), (141, 201, -40):
        k[0, key, 0] = gain * q[0, query, 0]
    assert_accurate(call, call.run(backend))


@pytest.mark.one_arch
def test_a_query_of_nan_does_not_hide_its_neighbours_large_score(backend):
    call = Call(replace(CAPPED, softcap=50.0, causal=None, queries=(2,), keys=(30,)))
    q, k = call.values["q"], call.values["k"]
    q[0, 0], k[0, 5, 0] = 0, 6 * q[0, 1, 0]
    clean = call.run(backend)["dq"][0, 1]
    q[0, 0] = np.nan
    with np.errstate(invalid="ignore"):
        dq = call.run(backend)["dq"][0, 1]
    np.testing.assert_allclose(dq.astype("float32"), clean.astype("float32"), atol=0.02)


@pytest.mark.one_arch
def test_huge_scores_keep_the_caps_slope(backend):
    """Two equal keys share each row, with a score whose slope is about 0.42."""
    case = replace(CAPPED, softcap=8192.0, scale=1.0, causal=None, queries=(20,), keys=(30,))
    call = Call(case)
    q, k = call.values["q"], call.values["k"]
    q[..., 0], k[..., 0] = 64, 0
    k[0, 7:9] = 0
    k[0, 7:9, :, 0] = 128
    exact = expectations(call)[0]["dk"]
    dk = call.run(backend)["dk"].astype("float64")
    assert np.linalg.norm(dk - exact) < 0.02 * np.linalg.norm(exact)


@pytest.mark.parametrize("sink", [-1e30, -200, 200, 1e5])
@pytest.mark.one_arch
def test_a_sink_far_from_the_scores(sink, backend):
    call = Call(replace(CAPPED, queries=(20,), keys=(30,)))
    call.values["sinks"][0] = sink
    assert_accurate(call, call.run(backend))


@pytest.mark.one_arch
def test_a_sink_of_minus_infinity_is_none(backend):
    call, plain = Call(CAPPED), Call(replace(CAPPED, sinks=None))
    call.values["sinks"][:], plain.values["dlse"] = -np.inf, call.values["dlse"]
    results = call.run(backend)
    assert_same(results.pop("dsinks"), np.zeros(2, "float32"))
    assert_accurate(plain, results, expectations(plain))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"softcap": 0}, ValueError, "softcap is 0"),
        ({"softcap": np.inf}, ValueError, "softcap is inf"),
        ({"softcap": "50"}, TypeError, "softcap is"),
        ({"softcap": 1e-9, "scale": 1e30}, ValueError, "scale / softcap"),
        ({"sinks": np.zeros(3, "float32")}, ValueError, r"sinks has shape \(3,\)"),
        ({"sinks": np.zeros(2, "float16")}, TypeError, "sinks"),
    ],
)
def test_bad_arguments_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        te.attention(*Call(CAUSAL).inputs(), **options)


@pytest.mark.slow("cpu-80", "reference-torch")
@pytest.mark.one_arch
def test_a_long_float16_sequence_keeps_the_polynomial_within_its_reach(backend):
    """Each query sees one key, whose score is half of the cap. Its weight must be 1."""
    lengths = {"queries": (128,), "keys": (1 << 19,), "window": (0, 0)}
    call = Call(Case(np.float16, (8, 8), (1, 1), scale=1.0, softcap=20.0, **lengths))
    q, k, do = (call.values[name] for name in ("q", "k", "do"))
    q[:], k[:] = 0, 0
    q[..., 0], k[..., 0] = 1, 10
    np.testing.assert_allclose(call.run(backend)["dv"][:, :128], do, rtol=1e-3)
