"""Attention against PyTorch in float64.

The cases vary a few bases, and only in ways that need no new kernel.
test_attention_sweep.py has the other combinations.
"""

from dataclasses import replace

import numpy as np
import pytest

import te_rtc as te
from tests.emulator import KernelError
from tests.ops.arrays import assert_same
from tests.ops.attention_cases import (
    BIASED,
    CAUSAL,
    FORMATS,
    LOADED,
    PACKED_KV,
    PACKED_QKV,
    PLAIN,
    SEPARATE,
    UNALIGNED,
    WIDE,
    WIDEST,
    Call,
    Case,
)
from tests.ops.attention_formula import assert_accurate, check, expectations, slopes

# Several tiles, of which the last is partial.
TILES = {"queries": (401,), "keys": (430,), "heads": (1, 1)}
RAGGED = {"queries": (200, 0, 1, 35, 9), "keys": (197, 12, 65, 3, 0), "layout": "thd"}
INT_MAX = 2**31 - 1


def cases(**named):
    return pytest.mark.parametrize("case", named.values(), ids=named)


@cases(
    plain=replace(PLAIN, **TILES),
    causal=replace(CAUSAL, **TILES),
    wide=replace(WIDE, **TILES),
    biased=replace(BIASED, **TILES),
    loaded=replace(LOADED, **TILES),
    unaligned=replace(UNALIGNED, **TILES),
    widest=replace(WIDEST, queries=(200,), keys=(170,)),
    whole_tiles=replace(PLAIN, queries=(384,), keys=(384,), heads=(1, 1)),
    one_query=replace(CAUSAL, queries=(1, 1), keys=(300, 300), heads=(4, 2)),
    one_key=replace(PLAIN, keys=(1, 1)),
    grouped=replace(WIDE, heads=(6, 2)),
    grouped_window=replace(WIDE, queries=(330,), keys=(400,), heads=(4, 2), window=(140, 0)),
    alibi_of_six_heads=replace(LOADED, heads=(6, 3), queries=(30,), keys=(45,)),
    zero_scale=replace(UNALIGNED, scale=0.0),
    large_scale=replace(PLAIN, scale=4.0),
)
def test_matches_float64(case, backend):
    check(backend, case)


@pytest.mark.parametrize("layout", FORMATS + SEPARATE + PACKED_KV + PACKED_QKV)
def test_layouts(layout, backend):
    check(backend, replace(CAUSAL, layout=layout, queries=(21, 9), keys=(13, 30), heads=(4, 2)))


@pytest.mark.parametrize(
    ("causal", "window"),
    [
        ("top_left", (-1, -1)),
        ("bottom_right", (-1, -1)),
        ("top_left", (100, 50)),
        ("bottom_right", (0, 0)),
        ("bottom_right", (129, -1)),
        (None, (30, 70)),
        (None, (-1, 5)),
        (None, (5, -1)),
        (None, (2**70, 2**28 - 1)),
    ],
    ids=str,
)
def test_masks(causal, window, backend):
    lengths = {"queries": (330, 90), "keys": (120, 400), "layout": "thd", "heads": (1, 1)}
    check(backend, Case(causal=causal, window=window, **lengths))


@pytest.mark.parametrize(
    ("causal", "queries", "keys", "seen"),
    [
        ("top_left", 2, 5, [1, 2]),
        ("bottom_right", 2, 5, [4, 5]),
        ("top_left", 5, 2, [1, 2, 2, 2, 2]),
        ("bottom_right", 5, 2, [0, 0, 0, 1, 2]),
    ],
)
def test_where_the_diagonal_lies(causal, queries, keys, seen, backend):
    q, k = (backend.put(np.zeros((1, n, 1, 64), PLAIN.dtype)) for n in (queries, keys))
    _, saved = te.attention(q, k, k, causal=causal)
    np.testing.assert_allclose(np.exp(backend.get(saved.lse)[0, 0]), seen, rtol=1e-5)


def test_the_formulas_slopes_are_the_papers():
    assert slopes(8).tolist() == [2.0**-n for n in range(1, 9)]
    assert slopes(6).tolist() == [2.0**-n for n in (2, 4, 6, 8, 1, 3)]


@pytest.mark.sweep
@pytest.mark.parametrize(
    "axes", ["bhqk", "hqk", "b1qk", "qk", "bh1k", "k", "bhq1", "q1", "h11", ""]
)
@pytest.mark.parametrize("bias_type", ["post_scale", "pre_scale"])
def test_bias_shapes(axes, bias_type, backend):
    check(backend, replace(BIASED, bias=axes, bias_type=bias_type, padding="tail"))


@pytest.mark.parametrize("excess", [-150, 0, 11])
def test_bias_of_ragged_sequences_may_have_any_extent(excess, backend):
    check(backend, replace(BIASED, **RAGGED, bias="hqk", bias_excess=excess))


def test_bias_of_minus_infinity_hides_keys(backend):
    call = Call(replace(BIASED, keys=(230, 230)))
    bias = call.values["bias"]
    bias[:, :, 5] = bias[:, :, 11, :200] = bias[0, 1] = bias[..., 3] = -np.inf
    results = call.run(backend)
    assert np.isneginf(results["lse"][:, 5]).all()
    assert_accurate(call, results)


@pytest.mark.parametrize("garbage", [np.nan, np.inf])
def test_bias_may_hold_anything_in_padding(garbage, backend):
    call = Call(replace(BIASED, padding="tail"))
    expected = expectations(call)
    real = call.queries.real[:, None, :, None] & call.keys.real[:, None, None, :]
    np.copyto(call.values["bias"], garbage, "unsafe", where=~real)
    assert_accurate(call, call.run(backend), expected)


@pytest.mark.parametrize("lead", [5.0, 6.0, 7.0])
def test_a_key_that_dominates_every_row(lead, backend):
    """An attention sink. The first key is met last, when the running maximum has long settled."""
    call = Call(replace(PLAIN, queries=(200,), keys=(300,), heads=(1, 1)))
    q, k = call.values["q"], call.values["k"]
    q[..., 0], k[..., 0], k[:, 0] = 8, 0, 0
    k[:, 0, :, 0] = lead
    assert_accurate(call, call.run(backend))


def test_dbias_can_be_left_out(backend):
    call = Call(BIASED)
    inputs, options, do = call.placed(backend.put)
    o, saved = te.attention(*inputs, **options)
    grads = te.attention_bwd(do, *inputs, o, saved, dbias=False)
    assert grads.dbias is None
    expected = [{n: x for n, x in each.items() if n != "dbias"} for each in expectations(call)]
    assert_accurate(call, call.fetched(backend, o, saved.lse, grads), expected)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "layout", ["bshd", "sbh3d", "thd", "th3d", "thd_bhsd_bhsd", "sbhd_thd_thd"]
)
@pytest.mark.parametrize("base", [CAUSAL, LOADED], ids=["causal", "loaded"])
def test_padding_and_gaps_may_hold_nan(base, layout, backend):
    check(backend, replace(base, **RAGGED | {"layout": layout}, padding="gaps", heads=(1, 1)))


@cases(
    plain=replace(PLAIN, **RAGGED, padding="gaps"),
    wide=replace(WIDE, **RAGGED, padding="gaps"),
    unaligned=replace(UNALIGNED, **RAGGED, padding="gaps"),
    many=replace(CAUSAL, queries=(2, 0, 5) * 25, keys=(3, 1, 4) * 25, layout="thd", heads=(1, 1)),
)
def test_ragged_batches(case, backend):
    check(backend, case)


def test_a_sequence_does_not_see_the_nan_of_its_neighbour(backend):
    call = Call(replace(CAUSAL, layout="thd", queries=(50, 20, 50), keys=(50, 20, 50)))
    expected = expectations(call)
    for x in call.values.values():
        x[0, 50:70] = np.nan
    results = call.run(backend)
    assert np.isnan(results["o"][0, 50:70].astype("float32")).all()
    for name, result in results.items():
        result[0, 50:70] = (
            expected[1][name][0, 50:70] if name != "lse" else expected[0][name][0, 50:70]
        )
    assert_accurate(call, results, expected)


def test_lengths_for_one_side_only(backend):
    call = Call(replace(CAUSAL, queries=(40, 40), layout="bshd_thd_thd"))
    assert call.arguments.keys() == {"cu_seqlens_kv"}
    assert_accurate(call, call.run(backend))


@pytest.mark.parametrize(
    ("layout", "lengths", "sums", "offsets"),
    [
        ("thd", (5, 0, 70), [-7, 5, 2, INT_MAX], None),
        ("thd", (0, 75, 0), [-INT_MAX - 1, -1, 10**9, 0], None),
        ("thd", (5, 0, 70), [0, 5, 5, 75], [-INT_MAX, INT_MAX, 5]),
        ("thd", (5, 0, 70), [0, 5, 5, 75], [0, 2, 5, -1]),
        ("bshd", (40, 40, 40), [0, 40, 80, INT_MAX], None),
        ("bshd", (40, 40, 40), [-3, 40, 80, 121], None),
    ],
)
def test_garbage_lengths_are_clamped(layout, lengths, sums, offsets, backend):
    call = Call(replace(CAUSAL, layout=layout, queries=lengths, keys=lengths))
    for side in ("q", "kv"):
        call.arguments[f"cu_seqlens_{side}"] = np.array(sums, "int32")
        if offsets:
            call.arguments[f"offsets_{side}"] = np.array(offsets, "int32")
    assert_accurate(call, call.run(backend))


def test_a_sequence_ends_with_its_buffer(backend):
    """Each last length overruns: the row of a padded batch, and then the ragged array."""
    call = Call(
        replace(CAUSAL, layout="bshd_thd_thd", queries=(9, 43), keys=(30, 20), padding="gaps")
    )
    queries, keys = call.queries, call.keys
    queries.spans[1], keys.spans[1] = np.s_[1, :], np.s_[0, keys.spans[1][1].start :]
    call.arguments["cu_seqlens_q"][-1] += 30
    call.arguments["cu_seqlens_kv"][-1] = INT_MAX
    assert_accurate(call, call.run(backend))


def test_offsets_may_come_in_any_order(backend):
    call = Call(replace(CAUSAL, layout="thd", queries=(40, 40), keys=(70, 70), padding="gaps"))
    for name, side in (("offsets_q", call.queries), ("offsets_kv", call.keys)):
        side.spans.reverse()
        call.arguments[name] = call.arguments[name][1::-1].copy()
    assert_accurate(call, call.run(backend))


@pytest.mark.parametrize("seed", range(4))
def test_random_lengths_and_offsets_stay_inside_the_arrays(seed, kernel_backend):
    """Sequences that overlap leave either one's results, so only the faults are of interest."""
    call, rng = (
        Call(replace(LOADED, layout="thd", keys=(53, 90, 0), queries=(70, 37, 0))),
        np.random.default_rng(seed),
    )
    pool = [-INT_MAX - 1, -1, 0, 1, 33, 64, 106, 107, 142, 143, 144, INT_MAX]
    for name in ("cu_seqlens_q", "cu_seqlens_kv", "offsets_q", "offsets_kv"):
        call.arguments[name] = rng.choice(pool, 4).astype("int32")
    try:
        results = call.run(kernel_backend)
    except KernelError as error:
        if "depends on the order of threads" not in str(error):
            raise
    else:
        assert np.isfinite(results["o"].astype("float32")).all()


@pytest.mark.parametrize("layout", ["bshd", "thd"])
@pytest.mark.parametrize(
    "empty",
    [
        {"queries": (), "keys": ()},
        {"queries": (0, 0)},
        {"keys": (0, 0)},
        {"queries": (0, 0), "keys": (0, 0)},
        {"heads": (0, 0)},
        {"heads": (0, 2)},
    ],
    ids=str,
)
def test_empty_inputs(empty, layout, backend):
    call = Call(replace(LOADED, layout=layout, bias="", **empty))
    results = call.run(backend)
    for name, like in ("o", "do"), ("dq", "q"), ("dk", "k"), ("dv", "v"), ("dbias", "bias"):
        assert results[name].shape == call.values[like].shape
        assert not results[name].any()
    assert np.isneginf(results["lse"]).all()


@pytest.mark.parametrize(
    "view", ["offset", "pitched", "stepped", "transposed", "swapped", "reversed"]
)
def test_any_strides(view, backend):
    check(backend, replace(UNALIGNED, view=view))


@pytest.mark.parametrize("view", ["pitched", "swapped", "reversed"])
def test_aligned_strides(view, backend):
    check(backend, replace(BIASED, view=view))


@pytest.mark.parametrize("view", ["offset", "stepped", "transposed"])
def test_unaligned_views_of_a_usual_head_size(view, main_loop):
    check(main_loop, replace(LOADED, view=view, layout="bshd_bsh2d"))


@pytest.mark.parametrize("axis", [0, 1, 2], ids=["batch", "tokens", "heads"])
def test_broadcast_inputs(axis, backend):
    call = Call(replace(BIASED, heads=(2, 2)))
    first = (slice(None),) * axis + (slice(1),)
    names = ("v", "do", "bias") if axis == 1 else ("k", "v", "do", "bias")
    for name in names:
        call.values[name] = np.broadcast_to(call.values[name][first], call.values[name].shape)
    q, k, v, do, bias = map(backend.put, map(call.values.get, ("q", "k", "v", "do", "bias")))
    o, saved = te.attention(q, k, v, bias=bias, causal=BIASED.causal)
    grads = te.attention_bwd(do, q, k, v, o, saved)
    assert_accurate(call, call.fetched(backend, o, saved.lse, grads))


def test_a_batch_gives_each_sequence_what_it_gets_alone(backend):
    call = Call(replace(WIDE, layout="thd"))
    together = call.run(backend)
    rows, cols = call.queries.spans[1], call.keys.spans[1]
    alone = Call(replace(WIDE, queries=WIDE.queries[1:], keys=WIDE.keys[1:]))
    for name, span in ("q", rows), ("k", cols), ("v", cols), ("do", rows):
        alone.values[name] = call.values[name][span][None]
    for name, result in alone.run(backend).items():
        assert_same(together[name][cols if name in ("dk", "dv") else rows], result[0])
