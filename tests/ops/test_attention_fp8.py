"""FP8 attention: its cast, bit for bit, and its passes against float64."""

from dataclasses import replace
from functools import cache
from itertools import product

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
def prepared(case, offset=0):
    """Each sequence and head of k and of v gets an offset of its own, of that many spreads."""
    call, rng = Call(case), np.random.default_rng(1)
    for x, span in product((call.values["k"], call.values["v"]), call.keys.spans):
        x[span] += (offset * rng.choice((-1, 1), x.shape[2:])).astype(x.dtype)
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


def check_offsets(backend, case, offset):
    """Uncentred, an offset of 20 on k gives errors of 40% and more, and one on v 60% in dq.

    What is left of the latter is BF16's rounding of o, which the backward pass reads.
    """
    call, _, exact = prepared(case, offset)
    results = run(call, backend)
    np.testing.assert_allclose(results.pop("lse"), exact["lse"], atol=0.2)
    for name, result in results.items():
        assert error(result, exact[name]) < {"o": 0.01, "dq": 0.13}.get(name, 0.1), name
    idle = ~call.queries.real[..., None] | np.isneginf(exact["lse"])
    assert not results["o"][idle].any()
    assert not results["dq"][idle].any()


# Without a gradient of lse, dq has no term as large as the offset, behind which errors could hide.
OFFSET_CASES = {
    "causal": (replace(CASES["causal"], heads=(4, 2), dlse=False), 3),
    "unmasked": (WHOLE, 20),
    "ragged": (CASES["ragged"], 20),
    "packed": (replace(CASES["packed"], dlse=True), 20),
}


@pytest.mark.one_arch
@pytest.mark.parametrize("name", OFFSET_CASES)
def test_offsets_on_k_and_v_cost_no_accuracy(kernel_backend, name):
    check_offsets(kernel_backend, *OFFSET_CASES[name])


@pytest.mark.parametrize("name", OFFSET_CASES)
def test_nor_do_they_in_the_reference(name):
    check_offsets(_Host, *OFFSET_CASES[name])


@pytest.mark.parametrize("dlse", [False, True])
def test_nor_on_other_gpus(dlse):
    case = replace(CASES["ragged"], dims=(64, 64), dlse=dlse, deterministic=False)
    check_offsets(emulated(80), case, 20)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["narrow", *LONG])
def test_nor_in_more_shapes(main_loop, name):
    check_offsets(main_loop, (CASES | LONG)[name], 20)


def assert_cast_as_the_reference(backend, case):
    for offset in 0, 3:
        call = prepared(case, offset)[0]
        actual, expected = (cast(call, put)[0].heads for put in (backend.put, _Host.put))
        assert expected.k_centres.any() == expected.v_centres.any() == bool(offset)
        for x, y in zip(actual, expected, strict=True):
            assert_same(backend.get(x), y)


@pytest.mark.one_arch
@pytest.mark.parametrize("name", ["causal", "ragged"])
def test_the_cast_gives_the_references_bytes(kernel_backend, name):
    assert_cast_as_the_reference(kernel_backend, CASES[name])


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, "float32")


@pytest.mark.one_arch
@pytest.mark.parametrize(
    ("layout", "rotary", "offset"), [("bshd", 128, 0), ("thd", 64, 0), ("thd", 64, 2)]
)
def test_the_cast_takes_qk_norm_and_rope(kernel_backend, layout, rotary, offset):
    """With an offset the angles are close to 1, so that a turned offset is left to be removed."""
    q, k = normal(2, 70, 2, 128).astype(BF16), (normal(2, 70, 1, 128, seed=1) + offset).astype(BF16)
    angles = np.tile(normal(2, 70, rotary // 2), 2)
    angles = 1 + angles / 20 if offset else angles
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
        assert backend.get(heads.k_centres).any() == bool(offset)
        return [backend.get(x).astype("float32") for x in heads[:2]]

    rope = FusedRope(Rope(*map(kernel_backend.put, (*tables, gamma))), RopeForward(**norm))
    apart = te.rope(q, *tables, gamma=gamma, **norm), te.rope(k, *tables)
    on_host = rope._replace(arrays=Rope(*tables, gamma))
    results = codes(kernel_backend, q, k, rope), codes(_Host, q, k, on_host)
    for fused, reference, unfused in zip(*results, codes(_Host, *apart, None), strict=True):
        assert (fused != reference).mean() < 1e-3
        assert error(fused, unfused) < 0.02 * (1 + offset / 2)  # which rounds to 16 bits on the way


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
def test_a_centre_does_not_depend_on_later_tiles(kernel_backend):
    x = normal(1, 200, 1, 128) + 5
    louder = np.concatenate((x[:, :128], 3 * x[:, 128:]), 1)
    (o,), (other,) = (attend(kernel_backend, y, y, y, causal="top_left") for y in (x, louder))
    assert_same(other[:, :128], o[:, :128])


@pytest.mark.one_arch
@pytest.mark.parametrize("kind", ["normal", "small offset", "outliers", "sink"])
def test_no_centre_is_taken_unless_it_clearly_helps(kernel_backend, kind):
    x = normal(1, 130, 1, 128)
    if kind == "small offset":
        x[..., :8] += 2
    elif kind == "outliers":
        x[:, :20] += 1000
    elif kind == "sink":
        x[:, 1:] += 5
    for backend in kernel_backend, _Host:
        heads = cast_attention(*[backend.put(x.astype(BF16))] * 3).heads
        assert not backend.get(heads.k_centres).any()
        assert not backend.get(heads.v_centres).any()


@pytest.mark.one_arch
def test_keys_that_no_query_sees_give_no_centre(kernel_backend):
    q, k, v = (normal(1, tokens, 1, 128, seed=n) for n, tokens in enumerate((20, 300, 300)))
    options = {"causal": "bottom_right", "window": (100, 0)}
    (expected,) = attend(kernel_backend, q, k, v, **options)
    k[:, :128] = v[:, :128] = 1000
    assert_same(attend(kernel_backend, q, k, v, **options)[0], expected)


@pytest.mark.one_arch
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_centre_carries_no_nan_to_other_tiles(kernel_backend, bad):
    q, k, v = (normal(1, 300, 1, 128, seed=seed) + 20 * (seed > 0) for seed in range(3))
    expected = softmax_times(q[0, -1:, 0], k[0, -41:, 0], v[0, -41:, 0])
    k[0, 3, 0, 5] = v[0, 4, 0, 6] = bad
    with np.errstate(invalid="ignore"):
        (o,) = attend(kernel_backend, q, k, v, causal="top_left", window=(40, 0))
    assert np.isnan(o[:, 4:44]).all()
    assert np.isfinite(o[:, 256:]).all()
    assert error(o[0, -1] - 20, expected - 20) < 0.3  # most of which is BF16's rounding of o


def check_large_scores(backend, dim, score):
    """The first tile's queries give that score to one key, and a far lower one to the other."""
    q, v, do = (normal(1, tokens, 1, dim, seed=n) for n, tokens in enumerate((130, 2, 130)))
    k = np.zeros_like(v)
    k[0, :, 0, 0] = 1, 0.5 if score > 0 else 2
    k[0, :, 0, 1] = 2, -2  # so that no centre is taken
    q[:, :128] = 0
    q[:, :128, :, 0] = score * dim**0.5 * np.linspace(1, 1.1, 128)[:, None]
    with np.errstate(invalid="ignore"):
        o, *grads = attend(backend, q, k, v, do)
    assert error(o[0, 128:, 0], softmax_times(q[0, 128:, 0], k[0, :, 0], v[0, :, 0])) < 0.1
    if abs(score) > 2**17:
        assert all(np.isnan(x[:, :128]).all() for x in (o, *grads))
    else:
        assert error(o[:, :128], v[:, :1].repeat(128, 1)) < 0.04
        assert error(grads[2].sum(1), do.sum(1)) < 0.05


LARGE_SCORES = [1e5, -1e5, 2e5, 1e7, -1e10, 1e30]


@pytest.mark.one_arch
@pytest.mark.parametrize("score", LARGE_SCORES)
def test_large_scores_are_right_or_nan(kernel_backend, score):
    check_large_scores(kernel_backend, 128, score)


@pytest.mark.parametrize("score", LARGE_SCORES)
def test_so_they_are_in_the_reference_and_on_other_gpus(score):
    for backend in _Host, emulated(80):
        check_large_scores(backend, 64, score)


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
    v = 1.75 * ones
    v[:, 0] = 0  # so that no centre is taken
    o, _, _, dv = attend(main_loop, q, q, v, 1.75 * ones)
    np.testing.assert_allclose(o, 1.75, rtol=0.01)
    np.testing.assert_allclose(dv, 1.75, rtol=0.01)
