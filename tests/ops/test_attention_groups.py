"""The backward pass with few heads of keys, whose long walks are cut into parts or start early."""

from dataclasses import replace

import pytest

import te_rtc as te
from te_rtc.core.gpu import ARCHITECTURES
from te_rtc.ops.attention.walks import Walks
from tests.ops.attention_cases import BIASED, FEW_KEY_HEADS, LOADED, WIDE, Call, Case
from tests.ops.attention_formula import check
from tests.tracing import abstract, calls_of, first_call

FEW = {"heads": (16, 2), "queries": (130,), "keys": (140,)}


def parts_of(case, sms=132):
    call = Call(case)
    inputs, options, do = call.placed(lambda array: array)
    o, saved = te.attention(*inputs, **options)
    backward = first_call(lambda: te.attention_bwd(do, *inputs, o, saved))
    parts = backward.plan(replace(ARCHITECTURES[90], sms=sms)).scratch.get("group_parts")
    return parts.shape[2] // case.heads[1] if parts else 1


CASES = {
    "dense": FEW_KEY_HEADS,
    "ragged": replace(
        WIDE, heads=(12, 1), queries=(70, 0, 200), keys=(130, 9, 5), layout="thd", padding="gaps"
    ),
    "narrow, with a bias": replace(BIASED, **FEW),
    "dropout and alibi": replace(LOADED, **FEW, padding="tail"),
}


@pytest.mark.min_capability(90)
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_matches_float64(case, kernel_backend):
    assert parts_of(case, sms=16) > 1
    check(kernel_backend.with_sms(16), case)


@pytest.mark.parametrize(
    ("heads", "batch", "parts"), [((8, 1), 1, 8), ((8, 1), 2, 4), ((8, 1), 8, 1), ((8, 8), 1, 1)]
)
def test_groups_are_cut_only_as_far_as_sms_are_idle(heads, batch, parts):
    case = Case(dims=(8, 8), heads=heads, queries=(256,) * batch, keys=(256,) * batch)
    assert parts_of(case, sms=16) == parts


@pytest.mark.parametrize("layout", ["bshd", "thd"])
def test_runs_of_tiles_leave_no_walk_out(layout, kernel_backend, monkeypatch):
    def in_runs(walks, _, parts=1, *, draws, in_order):
        return walks.schedule.argument(3 * parts, section=2, run=2, draws=draws)

    monkeypatch.setattr(Walks, "argument", in_runs)
    lengths = {"queries": (9, 3), "keys": (290, 131)}
    check(kernel_backend, replace(WIDE, **lengths, heads=(3, 3), causal=None, layout=layout))


@pytest.mark.parametrize(
    ("batch", "key_heads", "causal", "section", "run"),
    [
        (2, 8, "top_left", 16, 8),
        (2, 8, None, 1, 1),  # all walks are equally long
        (2, 32, "top_left", 4, 1),  # they are short
        (16, 8, "top_left", 1, 1),  # the tail is a small part of the whole
    ],
)
def test_long_walks_start_early_only_if_sms_would_wait(batch, key_heads, causal, section, run):
    q, k = (abstract("bfloat16", batch, 4096, heads, 128) for heads in (32, key_heads))
    calls = calls_of(lambda: te.attention_bwd(q, q, k, k, *te.attention(q, k, k, causal=causal)))
    _, main, _ = calls[-1].plan(ARCHITECTURES[90]).steps
    assert [scalar.value for scalar in main.args[2][-2:]] == [section, run]


@pytest.mark.parametrize(
    ("tokens", "dim", "causal", "deterministic", "section", "run"),
    [
        (16384, 64, "top_left", True, 16, 1),
        (32768, 64, "top_left", True, 32, 8),
        (16384, 64, "top_left", False, 2, 1),
        (16384, 64, None, True, 2, 1),  # walks end as far apart as they started
        (16384, 128, "top_left", True, 1, 1),  # each is two steps shorter than the last
        (8192, 64, "top_left", True, 16, 1),
        (4096, 64, "top_left", True, 16, 1),
        (4096, 64, "top_left", False, 8, 1),
        (1024, 64, "top_left", True, 32, 1),  # a section has heads enough
    ],
)
def test_walks_that_would_queue_take_more_heads(tokens, dim, causal, deterministic, section, run):
    q = abstract("bfloat16", 1, tokens, 32, dim)

    def both_passes():
        o, saved = te.attention(q, q, q, causal=causal)
        te.attention_bwd(q, q, q, q, o, saved, deterministic=deterministic)

    _, main, _ = calls_of(both_passes)[-1].plan(ARCHITECTURES[90]).steps
    assert [scalar.value for scalar in main.args[2][-2:]] == [section, run]
