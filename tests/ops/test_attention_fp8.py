"""FP8 attention: its cast, bit for bit, and its passes against float64."""

from dataclasses import replace
from functools import cache

import ml_dtypes
import numpy as np
import pytest

import te_rtc as te
from te_rtc.ops.attention_fp8.function import FusedRope, cast_attention
from te_rtc.ops.attention_fp8.records import Rope
from te_rtc.ops.rope.operators import RopeForward
from tests.backends import emulated
from tests.emulator.machine import summed_in_any_order
from tests.ops.arrays import assert_same
from tests.ops.attention_cases import Call, Case
from tests.ops.attention_formula import formula
from tests.ops.attention_fp8_cases import WHOLE, cast, launch

E4M3, BF16 = ml_dtypes.float8_e4m3fn, ml_dtypes.bfloat16

# All but the last share their kernels, each of which is slow to compile for the CPU.
CASES = {
    "unmasked": WHOLE,
    "causal": replace(WHOLE, queries=(260, 260), keys=(260, 260), causal="top_left", dlse=True),
    "ragged": replace(
        WHOLE,
        layout="thd",
        padding="gaps",
        queries=(140, 0, 200, 9),
        keys=(270, 20, 50, 0),
        causal="bottom_right",
        window=(100, 0),
        deterministic=True,
        dlse=True,
    ),
    "packed": replace(WHOLE, layout="sbh3d", padding="tail", queries=(129, 5), keys=(129, 5)),
    "narrow": Case(np.float16, (36, 19), scale=0.2, view="offset", layout="bhsd"),
}
LONG = {
    "long": replace(WHOLE, heads=(4, 2), queries=(2100,), keys=(2100,), causal="top_left"),
    "many": replace(WHOLE, heads=(16, 4), queries=(640,) * 5, keys=(777,) * 5),
    "small_heads": replace(WHOLE, dims=(64, 64), layout="bshd_bs2hd", queries=(1024,)),
}


def run(call, backend):
    with summed_in_any_order(*[] if call.case.deterministic else ["dq"]):
        return call.fetched(backend, *launch(call, backend.put))


class _Host:
    put = get = staticmethod(lambda x: x)


@cache
def prepared(case):
    call = Call(case)
    return call, run(call, _Host), formula(call, exact=True)


def error(actual, expected):
    actual, expected = (np.asarray(x, "float64") for x in (actual, expected))
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def slope(actual, expected):
    actual, expected = (np.asarray(x, "float64").ravel() for x in (actual, expected))
    return actual @ expected / (expected @ expected)


def check(backend, case):
    """E4M3 rounds by 2.7% in the mean, and E5M2 by 5.3%. The reference rounds only q, k and v."""
    call, reference, exact = prepared(case)
    results = run(call, backend)
    rounds_more = backend.capability == 90 and backend.runs_kernels
    lse = results.pop("lse")
    np.testing.assert_allclose(lse, reference["lse"], atol=0.02)
    for name, result in results.items():
        limit = (0.03 if name == "o" else 0.07) if rounds_more else 0.01
        assert result.dtype == case.dtype
        assert error(result, reference[name]) < limit, name
        assert abs(slope(result, reference[name]) - 1) < 0.01, name
        assert error(result, exact[name]) < limit + 0.07, name
    idle = ~call.queries.real[..., None] | np.isneginf(lse)
    for name, where in ("o", idle), ("dq", idle), ("dk", ~call.keys.real), ("dv", ~call.keys.real):
        assert not results[name][where].any(), f"{name} is not zero where nothing is seen"


@pytest.mark.one_arch
@pytest.mark.parametrize("name", ["unmasked", "causal", "ragged", "packed"])
def test_both_passes(kernel_backend, name):
    check(kernel_backend, CASES[name])


def test_other_gpus_cast_alike_and_widen():
    case = replace(CASES["ragged"], dims=(64, 64), dlse=False, deterministic=False)
    check(emulated(80), case)
    assert_cast_as_the_reference(emulated(80), case)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*CASES, *LONG])
def test_more_shapes_and_the_widened_path(main_loop, name):
    check(main_loop, (CASES | LONG)[name])


@pytest.mark.parametrize("name", CASES)
def test_the_reference_is_attention_within_the_rounding_of_q_k_and_v(name):
    _, reference, exact = prepared(CASES[name])
    for key in "o", "dq", "dk", "dv":
        assert 0.01 < error(reference[key], exact[key]) < 0.07, key


def assert_cast_as_the_reference(backend, case):
    call = prepared(case)[0]
    actual, expected = (cast(call, put)[0].heads for put in (backend.put, _Host.put))
    for x, y in zip(actual, expected, strict=True):
        assert_same(backend.get(x), y)


@pytest.mark.one_arch
@pytest.mark.parametrize("name", ["causal", "ragged"])
def test_the_cast_gives_the_references_bytes(kernel_backend, name):
    assert_cast_as_the_reference(kernel_backend, CASES[name])


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, "float32")


@pytest.mark.one_arch
@pytest.mark.parametrize(("layout", "rotary"), [("bshd", 128), ("thd", 64)])
def test_the_cast_takes_qk_norm_and_rope(kernel_backend, layout, rotary):
    q, k = normal(2, 70, 2, 128).astype(BF16), normal(2, 70, 1, 128, seed=1).astype(BF16)
    angles = np.tile(normal(2, 70, rotary // 2), 2)
    tables, gamma = (np.cos(angles), np.sin(angles)), normal(128).astype(BF16)
    norm = {"eps": 0.1, "zero_centered_gamma": True}
    lengths = {}
    if layout == "thd":
        lengths = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_kv"), np.array([0, 9, 140], "int32"))

    def codes(backend, q, k, rope):
        q, k = (x.reshape(-1, *x.shape[2:]) if lengths else x for x in (q, k))
        given = {name: backend.put(x) for name, x in lengths.items()}
        heads = cast_attention(
            *map(backend.put, (q, k, k)), layout=layout, rope=rope, **given
        ).heads
        return [backend.get(x).astype("float32") for x in heads[:2]]

    rope = FusedRope(Rope(*map(kernel_backend.put, (*tables, gamma))), RopeForward(**norm))
    apart = te.rope(q, *tables, gamma=gamma, **norm), te.rope(k, *tables)
    on_host = rope._replace(arrays=Rope(*tables, gamma))
    results = codes(kernel_backend, q, k, rope), codes(_Host, q, k, on_host)
    for fused, reference, unfused in zip(*results, codes(_Host, *apart, None), strict=True):
        assert (fused != reference).mean() < 1e-3
        assert error(fused, unfused) < 0.02  # which rounds to 16 bits on the way


def attend(backend, q, k, v, do=None, **options):
    """o, and with `do` the gradients too."""
    attention = cast_attention(*(backend.put(x.astype(BF16)) for x in (q, k, v)), **options)
    results = attention.forward()
    with summed_in_any_order("dq"):
        grads = () if do is None else attention.backward(backend.put(do.astype(BF16)), results)
    return [backend.get(x).astype("float32") for x in (results.o, *grads)]


def softmax_times(q, k, v, cast=lambda x: x):
    """In float64, for [tokens, dim]. `cast` rounds each operand of the two matmuls."""
    q, k, v = (cast(x.astype(BF16).astype("float64")) for x in (q, k, v))
    scores = q @ k.T / np.sqrt(q.shape[-1])
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return cast(weights) @ v / weights.sum(-1, keepdims=True)


def per_tensor(x):
    scale = abs(x).max() / 448
    return (x / scale).astype(E4M3).astype("float64") * scale


@pytest.mark.one_arch
def test_outliers_cost_far_less_than_under_plain_casts(kernel_backend):
    """FlashAttention-3's inputs: normal, and one in a thousand has ten times that added."""
    rng, heads = np.random.default_rng(0), 8 if kernel_backend.on_gpu else 2
    shape = 3, 1, 2048, heads, 128
    q, k, v = rng.normal(size=shape) + rng.normal(0, 10, shape) * (rng.random(shape) < 1e-3)
    q = q[:, : 2048 if kernel_backend.on_gpu else 512]
    (o,) = attend(kernel_backend, q, k, v)
    exact, plain = (
        np.stack([softmax_times(*(x[0, :, h] for x in (q, k, v)), how) for h in range(heads)], 1)
        for how in (lambda x: x, per_tensor)
    )
    assert error(o[0], exact) <= 0.6 * error(plain, exact)


@pytest.mark.one_arch
def test_a_dominant_key_leaves_the_other_tiles_their_weights(kernel_backend):
    """Beside it they would all round to 0 in E4M3. Its own value is 0, so o is only theirs."""
    q, k, v = np.ones((1, 16, 1, 128)), np.zeros((1, 384, 1, 128)), np.ones((1, 384, 1, 128))
    k[:, 0], v[:, :128] = 1.5, 0
    (o,), (expected,) = attend(kernel_backend, q, k, v), attend(_Host, q, k, v)
    assert 0 < expected.max() < 1e-4
    np.testing.assert_allclose(o, expected, rtol=0.05)


@pytest.mark.one_arch
def test_results_follow_the_inputs_magnitudes_exactly(kernel_backend):
    inputs = [normal(1, 130, 1, 128, seed=seed) for seed in range(4)]
    factors = 2.0**20, 2.0**-20, 2.0**-25, 2.0**30
    scaled = attend(kernel_backend, *map(np.multiply, inputs, factors))
    expected = 2.0**-25, 2.0**-15, 2.0**25, 2.0**30
    for x, y, factor in zip(scaled, attend(kernel_backend, *inputs), expected, strict=True):
        assert error(x, y * factor) < 1e-3  # dq's sums are in any order


@pytest.mark.one_arch
def test_later_tokens_do_not_change_how_earlier_ones_round(kernel_backend):
    x = normal(1, 100, 1, 128)
    louder = np.concatenate((x[:, :50], 3 * x[:, 50:]), 1)
    (o,), (other,) = (attend(kernel_backend, y, y, y, causal="top_left") for y in (x, louder))
    assert error(other[:, :50], o[:, :50]) < 1e-3  # but for codes that become subnormal


@pytest.mark.one_arch
@pytest.mark.parametrize("where", range(4), ids=["q", "k", "v", "do"])
def test_an_infinity_is_not_clipped_in_silence(kernel_backend, where):
    inputs = [normal(1, 20, 1, 128, seed=seed) for seed in range(4)]
    inputs[where][0, 3, 0, 5] = np.inf
    with np.errstate(invalid="ignore"):
        o, dq, dk, _ = attend(kernel_backend, *inputs)
    assert not np.isfinite(dq).all()
    assert not np.isfinite(dk).all()
    assert np.isfinite(o).all() == (where == 3)


@pytest.mark.one_arch
@pytest.mark.parametrize(("queries", "keys"), [(0, 5), (5, 0), (5, 5)])
def test_no_tokens_or_all_zeros_give_zeros(kernel_backend, queries, keys):
    q, k = np.zeros((1, queries, 1, 128)), np.zeros((1, keys, 1, 128))
    for result, like in zip(attend(kernel_backend, q, k, k, q), (q, q, k, k), strict=True):
        np.testing.assert_array_equal(result, like)


@pytest.mark.gpu
def test_a_deterministic_pass_gives_the_same_bits(main_loop):
    call = Call(replace(LONG["long"], deterministic=True))
    first, second = (run(call, main_loop) for _ in range(2))
    for name, result in first.items():
        assert_same(result, second[name])


@pytest.mark.gpu
def test_long_sums_of_one_sign_do_not_drift(main_loop):
    """Left in the tensor cores, 4096 such terms would lose 7%."""
    q, ones = np.zeros((1, 16384, 1, 128)), np.ones((1, 16384, 1, 128))
    o, _, _, dv = attend(main_loop, q, q, 1.75 * ones, 1.75 * ones)
    np.testing.assert_allclose(o, 1.75, rtol=0.01)
    np.testing.assert_allclose(dv, 1.75, rtol=0.01)
