"""The backward pass with few heads of keys, whose groups Hopper cuts into parts."""

from dataclasses import replace

import pytest

import te_rtc as te
from te_rtc.core.gpu import ARCHITECTURES
from tests.ops.attention_cases import BIASED, FEW_KEY_HEADS, LOADED, WIDE, Call, Case
from tests.ops.attention_formula import check
from tests.tracing import first_call

pytestmark = pytest.mark.min_capability(90)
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
