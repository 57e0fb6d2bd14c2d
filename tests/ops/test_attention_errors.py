"""Bad arguments to attention raise by name, and te.attention_support reports the same."""

import re
from dataclasses import replace

import numpy as np
import pytest

import te_rtc as te
from te_rtc.ops.attention.problem import MAX_TOKENS
from tests.ops.arguments import E4M3, array, place
from tests.ops.formulas import BF16

pytestmark = pytest.mark.every_kind


def half(*shape):
    return array(*shape, dtype=BF16)


def ints(*shape):
    return array(*shape, dtype="int32")


Q, KV = half(2, 5, 4, 64), half(2, 7, 2, 64)
VALID = {"q": Q, "k": KV, "v": KV, "window": (1, 0)}
RAGGED = {
    "q": half(10, 4, 64),
    "k": half(14, 2, 64),
    "v": half(14, 2, 64),
    "layout": "thd",
    "cu_seqlens_q": ints(3),
    "cu_seqlens_kv": ints(3),
}


def bad_values(name, error, *values, message="is"):
    return [({name: value}, error, f"^{name}.* {message}") for value in values]


BAD = [
    *bad_values("q", TypeError, None, 1.0),
    *bad_values("k", TypeError, None, [1.0]),
    *bad_values("v", TypeError, None),
    ({"q": array(2, 5, 4, 64)}, TypeError, "dtype of q is float32; use one of float16, bfloat16"),
    ({"q": array(2, 5, 4, 64, dtype=E4M3)}, TypeError, "dtype of q is float8"),
    ({"k": array(2, 7, 2, 64, dtype="float16")}, TypeError, "of k is float16; use one of bfloat16"),
    ({"v": array(2, 7, 2, 64, dtype="float16")}, TypeError, "dtype of v is float16"),
    ({"q": half(5, 4, 64)}, ValueError, r"^q has shape .* \[batch, tokens, heads, dim\]"),
    ({"q": half(2, 5, 4, 257)}, ValueError, "^q has head size 257; use one from 1 to 256"),
    ({"q": half(2, 5, 4, 0)}, ValueError, "^q has head size 0"),
    ({"v": half(2, 7, 2, 257)}, ValueError, "^v has head size 257"),
    ({"k": half(2, 7, 2, 32)}, ValueError, "^k has head size 32; use q's, 64"),
    *bad_values("v", ValueError, half(2, 6, 2, 64), half(2, 7, 4, 64), message="k needs"),
    ({"q": half(2, 5, 3, 64)}, ValueError, "^k has 2 heads; use a number that divides q's 3"),
    ({"k": half(2, 7, 0, 64), "v": half(2, 7, 0, 64)}, ValueError, "^k has 0 heads"),
    ({"q": half(3, 5, 4, 64)}, ValueError, "^k has 2 sequences; use as many as q has, 3"),
    *bad_values("layout", ValueError, "BSHD", "bshd_bshd_sbhd", "bshd_t2hd", None, ["thd"]),
    ({"layout": "bs3hd"}, ValueError, "^k is given, but layout 'bs3hd' packs it in q"),
    ({"layout": "bshd_bs2hd"}, ValueError, "^v is given, but layout 'bshd_bs2hd' packs it in k"),
    (
        {"layout": "bshd_bs2hd", "k": half(2, 7, 3, 2, 64), "v": None},
        ValueError,
        r"^k has shape .* \[batch, tokens, 2, heads, dim\]",
    ),
    *bad_values("scale", ValueError, np.nan, np.inf, 1e39),
    *bad_values("scale", TypeError, "1", True, array(1)),
    *bad_values("causal", ValueError, True, "causal"),
    *bad_values("window", TypeError, None, 5, (1,), (1, 0, 0), (1.0, 0), (True, 0), (1, None)),
    *bad_values("window", ValueError, (-2, 0), (1, -2)),
    *bad_values("bias_type", ValueError, "alibi", None),
    *bad_values("alibi", TypeError, 0, None),
    *bad_values(
        "bias",
        ValueError,
        *(half(5), half(7, 5), half(2, 5, 7), half(3, 1, 1, 1), half(1, 2, 4, 5, 7)),
        message=r"here \(2, 4, 5, 7\)",
    ),
    ({"bias": array(7, dtype="float16")}, TypeError, "of bias is float16; use one of bfloat16, "),
    ({"bias": array(7, dtype="bool")}, TypeError, "dtype of bias is bool"),
    *bad_values("dropout", ValueError, 1, 1.0, -0.1, np.nan),
    *bad_values("dropout", TypeError, None, False),
    ({"dropout": 0.1}, TypeError, r"^rng_state is None; dropout needs int64 \[2\]"),
    *bad_values("rng_state", ValueError, ints(2), ints(2, 2), message=r"use int64 \[2\]"),
    *bad_values("rng_state", TypeError, array(4), 7, (1, 2)),
    *bad_values("cu_seqlens_q", ValueError, ints(2), ints(4), ints(1, 3), message="has shape"),
    *bad_values("cu_seqlens_kv", TypeError, [0, 7, 14]),
    ({"cu_seqlens_kv": array(3)}, TypeError, "dtype of cu_seqlens_kv is float32; use one of int32"),
    ({"offsets_q": ints(2)}, ValueError, "^offsets_q is given, but q is not ragged"),
    (RAGGED | {"cu_seqlens_q": None}, TypeError, "^cu_seqlens_q is None; a ragged q needs"),
    (RAGGED | {"cu_seqlens_kv": None}, TypeError, "^cu_seqlens_kv is None; a ragged k needs"),
    (RAGGED | {"cu_seqlens_q": ints(0)}, ValueError, "^cu_seqlens_q has shape"),
    (RAGGED | {"cu_seqlens_kv": ints(4)}, ValueError, "^cu_seqlens_kv has 3 sequences; use as"),
    (RAGGED | {"offsets_kv": ints(4)}, ValueError, r"^offsets_kv .* needs \(2,\) or \(3,\)"),
    (RAGGED | {"offsets_q": array(2)}, TypeError, "dtype of offsets_q is float32"),
    (RAGGED | {"bias": half(3, 1, 9, 9)}, ValueError, r"^bias .* here \(2, 4, any, any\)"),
]


def placed(backend, arguments):
    return {name: place(backend, value) for name, value in arguments.items()}


def test_bad_forward_argument(backend):
    te.attention(**placed(backend, VALID))
    for changes, error, message in BAD:
        print(changes)  # the last one printed is the one that failed
        arguments = placed(backend, VALID | changes)
        with pytest.raises(error, match=message) as raised:
            te.attention(**arguments)
        assert te.attention_support(**arguments) == (None, None, str(raised.value))


def test_bad_backward_argument(backend):
    inputs = placed(backend, {"q": Q, "k": KV, "v": KV})
    o, saved = te.attention(**inputs, causal="top_left")
    valid = {"do": o, **inputs, "o": o, "saved": saved}
    te.attention_bwd(**valid)
    for changes, error, message in [
        *bad_values("do", ValueError, half(2, 5, 4, 32), half(2, 4, 5, 64), message="has shape"),
        *bad_values("o", ValueError, half(2, 6, 4, 64), message="has shape"),
        ({"do": array(2, 5, 4, 64)}, TypeError, "dtype of do is float32; use one of bfloat16"),
        ({"o": array(2, 5, 4, 64)}, TypeError, "dtype of o is float32"),
        *bad_values("do", TypeError, None),
        *bad_values("k", TypeError, None),
        *bad_values("saved", TypeError, None, saved.lse, (o, saved)),
        (dict.fromkeys(("do", "q", "o"), half(2, 6, 4, 64)), ValueError, "^saved.lse has shape"),
        *bad_values("deterministic", TypeError, 0, None),
        *bad_values("dbias", TypeError, 1, None),
    ]:
        print(changes)
        with pytest.raises(error, match=message):
            te.attention_bwd(**valid | placed(backend, changes))


def spread(*shape):
    return np.broadcast_to(np.zeros((), BF16), shape)


@pytest.mark.parametrize("name", ["cu_seqlens_q", "offsets_kv", "rng_state"])
def test_small_arrays_must_be_contiguous(name):
    x, sums = spread(9, 1, 8), np.zeros(4, "int32")
    options = {"cu_seqlens_q": sums, "cu_seqlens_kv": sums, name: np.zeros(8, "int32")[::2]}
    with pytest.raises(ValueError, match=f"^{name} has strides .* use a contiguous array"):
        te.attention(x, x, x, layout="thd", **options)


def test_lse_must_be_contiguous():
    x = spread(2, 3, 4, 8)
    o, saved = te.attention(x, x, x)
    with pytest.raises(ValueError, match=r"^saved\.lse has strides"):
        te.attention_bwd(o, x, x, x, o, replace(saved, lse=np.asfortranarray(saved.lse)))


def test_the_limits_on_tokens():
    most, more, batch = (
        spread(*s, 1, 8) for s in ((1, MAX_TOKENS), (1, MAX_TOKENS + 1), (8, MAX_TOKENS))
    )
    assert te.attention_support(most, most, most).reason is None
    assert re.match(
        f"k has shape .* at most {MAX_TOKENS}", te.attention_support(most, more, more).reason
    )
    assert te.attention_support(batch, batch, batch).reason is None
    reason = te.attention_support(batch, batch, batch, cu_seqlens_q=np.zeros(9, "int32")).reason
    assert reason == f"q has {2**31} tokens; with lengths, use at most {2**31 - 1}"


@pytest.mark.parametrize(("queries", "keys", "name"), [(2**28, 1, "q"), (1, 2**28, "k")])
def test_the_limit_on_tiles(queries, keys, name):
    def reason(heads):
        q, k = (spread(1, tokens, heads, 8) for tokens in (queries, keys))
        return te.attention_support(q, k, k).reason

    assert reason(31) is None
    assert re.match(f"{name} has heads .* = {2**29 + 32}; split .* at most {2**29}", reason(32))
