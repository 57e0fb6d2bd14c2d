"""Few queries against many keys, which several blocks share out."""

from dataclasses import replace

import numpy as np
import pytest

import te_rtc as te
from te_rtc.core.gpu import ARCHITECTURES
from tests.ops.attention_cases import CAUSAL, DECODING, LOADED, UNALIGNED, WIDE, WIDEST, Call
from tests.ops.attention_formula import check, expectations
from tests.tracing import first_call

FEW = {"queries": (3,), "keys": (2100,)}


def plan_of(case, capability=90):
    inputs, options, _ = Call(case).placed(lambda array: array)
    return first_call(lambda: te.attention(*inputs, **options)).plan(ARCHITECTURES[capability])


def assert_forward_is_accurate(call, backend):
    """The backward pass is slow to emulate with so many keys."""
    inputs, options, _ = call.placed(backend.with_sms(16).put)
    o, _, lse = te.attention(*inputs, **options, return_lse=True)
    o, lse = backend.get(o).astype("float64"), backend.get(lse)
    exact, plain = expectations(call)
    lse = lse[None] if call.case.layout == "thd" else lse.swapaxes(1, 2)
    np.testing.assert_allclose(lse, exact["lse"], rtol=1e-5, atol=2e-4)
    assert abs(o - exact["o"]).max() <= 2 * abs(plain["o"] - exact["o"]).max()


def cases(**named):
    return pytest.mark.parametrize("case", named.values(), ids=named)


@cases(
    dense=DECODING,
    two_consumers=replace(DECODING, queries=(70,), heads=(1, 1)),
    empty_parts=replace(
        DECODING, queries=(1, 2, 1), keys=(6200, 70, 0), layout="thd", heads=(1, 1)
    ),
)
def test_matches_float64(case, kernel_backend):
    assert "key_parts" in plan_of(case).scratch
    assert_forward_is_accurate(Call(case), kernel_backend)


@cases(
    plain=replace(CAUSAL, **FEW),
    wide=replace(WIDE, **FEW, causal="bottom_right", heads=(8, 2)),
    widest=replace(WIDEST, **FEW, causal=None),
    unaligned=replace(UNALIGNED, **FEW, causal=None),
    loaded=replace(LOADED, **FEW, padding="tail"),
    window=replace(CAUSAL, queries=(3,), keys=(9000,), window=(3000, 0)),
    long_sums=replace(CAUSAL, dtype=np.float16, queries=(3,), keys=(300_000,)),
)
def test_with_other_options(case, main_loop):
    assert "key_parts" in plan_of(case).scratch
    check(main_loop, case)


@pytest.mark.one_arch
def test_a_query_that_sees_nothing_in_any_part(kernel_backend):
    call = Call(replace(DECODING, queries=(1, 1), keys=(4200, 0), layout="thd", heads=(1, 1)))
    call.values["sinks"][:] = -np.inf
    assert_forward_is_accurate(call, kernel_backend)


@pytest.mark.one_arch
def test_a_large_row(kernel_backend):
    call = Call(replace(DECODING, softcap=1e5, scale=1000.0, heads=(1, 1)))
    assert_forward_is_accurate(call, kernel_backend)


@pytest.mark.parametrize("capability", [80, 90])
def test_the_parts_fill_the_gpu(capability):
    main, _ = plan_of(replace(CAUSAL, queries=(1,), keys=(32768,), heads=(8, 1)), capability).steps
    assert main.blocks > 0.9 * ARCHITECTURES[capability].sms


@cases(
    many_queries=replace(DECODING, queries=(129,)),
    few_keys=replace(DECODING, keys=(2047,)),
    many_heads=replace(DECODING, heads=(67, 1)),
    narrow_window=replace(DECODING, window=(128, 0)),
    top_left=replace(DECODING, causal="top_left"),
)
def test_other_calls_are_not_split(case):
    assert not plan_of(case).scratch
