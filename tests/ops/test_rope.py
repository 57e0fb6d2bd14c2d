"""RoPE's kernels against its reference. tests/torch/test_rope.py holds that to transformers."""

import re
from dataclasses import replace

import numpy as np
import pytest

import te_rtc as te
from te_rtc.core.gpu import ARCHITECTURES
from te_rtc.runtime.compiler import compile_kernel
from tests.calls import assert_right
from tests.calls.call import Call
from tests.ops.arrays import assert_same, normal
from tests.ops.formulas import BF16
from tests.tracing import abstract, kernels_of

F32 = np.float32
# The head size, the channels that turn, the dtypes of x and of the tables, and `interleaved`.
FORMS = {
    "vectors": (128, 128, BF16, BF16, False),
    "spread": (64, 64, BF16, F32, False),
    "spread and interleaved": (64, 64, np.float16, np.float16, True),
    "spread float32": (32, 32, F32, BF16, False),
    "partial vectors": (128, 64, BF16, BF16, False),
    "partial with idle lanes": (88, 48, np.float16, F32, True),
    "vectors with idle lanes": (72, 32, BF16, F32, False),
    "odd, several slots": (71, 22, BF16, BF16, True),
    "float32 in short accesses": (20, 12, F32, BF16, False),
}


def both_passes(x, cos, sin, **options):
    arguments = {"cos": cos, "sin": sin, **options}
    dy = {"dy": normal(*x.shape, dtype=x.dtype, seed=9), "x": x if "gamma" in options else None}
    return Call("rope", {"x": x, **arguments}), Call("rope_bwd", dy | arguments)


def check(backend, calls):
    for call in calls:
        assert_right(backend, call, call(call.on(backend)))


def tables(*shape, dtype=BF16):
    """The two channels of a pair differ, which tells the transpose from the opposite angle."""
    return normal(*shape, dtype=dtype, seed=1), normal(*shape, dtype=dtype, seed=2)


@pytest.mark.parametrize("normalizes", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_values_and_gradients(backend, form, normalizes):
    dim, rotary, dtype, table, interleaved = FORMS[form]
    norm = {"gamma": normal(dim, dtype=table, seed=3), "zero_centered_gamma": interleaved}
    x, angles = normal(2, 7, 5, dim, dtype=dtype), tables(2, 7, rotary, dtype=table)
    check(backend, both_passes(x, *angles, interleaved=interleaved, **norm if normalizes else {}))


@pytest.mark.parametrize("layout", ["bshd", "sbhd", "bhsd", "thd"])
def test_every_layout_turns_a_token_by_its_own_row(backend, layout):
    x, (cos, sin) = normal(3, 7, 5, 128), tables(3, 7, 128)
    expected = te.rope(x, cos, sin)
    if layout == "thd":
        x, cos, sin, expected = (a.reshape(21, *a.shape[2:]) for a in (x, cos, sin, expected))
    else:
        x, expected = (a.transpose([*map("bshd".index, layout)]) for a in (x, expected))
    y = te.rope(*map(backend.put, (x, cos, sin)), layout=layout)
    assert_same(backend.get(y), expected)  # BF16 products are exact in float32


@pytest.mark.parametrize("dim", [64, 128])
def test_q_and_k_are_read_in_place_from_a_packed_gemm_result(backend, dim):
    qkv, gamma = normal(2, 9, 19 + 2 + 2, dim), normal(dim, seed=3)
    for part in qkv[:, :, :19], qkv[:, :, 19:21]:
        check(backend, both_passes(part, *tables(1, 9, dim), gamma=gamma))


def test_a_packed_gemm_result_takes_the_one_vector_kernel_at_any_token_count():
    def calls():
        for tokens in 1, 7, 4096:
            k, table = abstract(BF16, 2, tokens, 48, 128).narrow(2, 32, 8), (1, tokens, 128)
            cos = k.trace.array(BF16, *table)
            te.rope(k, cos, cos)

    ((kernel, _),) = kernels_of(calls, [ARCHITECTURES[90]])
    assert kernel.config.width == 8


@pytest.mark.parametrize("dim", [64, 128])
def test_the_kernels_of_common_heads_spill_nothing_and_store_vectors(dim):
    x, table, gamma = abstract(BF16, 2, 99, 32, dim), abstract(BF16, 99, dim), abstract(BF16, dim)

    def calls():
        te.rope(x, table, table)
        te.rope(x, table, table, gamma=gamma)
        te.rope_bwd(x, table, table, x=x, gamma=gamma)

    for kernel, gpu in kernels_of(calls, [ARCHITECTURES[90]]):
        assert set(re.findall(r"(\d+) bytes spill", compile_kernel(kernel, gpu).log)) == {"0"}
        ptx = compile_kernel(kernel, replace(gpu, forced=True)).image
        assert not re.search(rb"st\.global\.[ub]32\s+\[\S+\+12\]", ptx)


@pytest.mark.parametrize("rotary", [64, 128])
def test_dgamma_of_more_work_than_one_grid_with_no_eps(backend, rotary):
    x, gamma = normal(1, 2200, 5, 128), normal(128, seed=3)
    check(backend, both_passes(x, *tables(2200, rotary), gamma=gamma, eps=0)[1:])


def test_no_tokens_give_a_dgamma_of_zeros(backend):
    check(backend, both_passes(normal(2, 0, 5, 128), *tables(0, 128), gamma=normal(128)))


def test_channels_that_do_not_turn_are_copied_even_beside_infinities(backend):
    x = normal(1, 3, 2, 88, dtype=np.float16)
    x[..., 48::3] = np.inf
    arrays = [*map(backend.put, (x, *tables(3, 48, dtype=F32)))]
    for function in te.rope, te.rope_bwd:
        assert_same(backend.get(function(*arrays, interleaved=True))[..., 48:], x[..., 48:])


@pytest.mark.gpu
def test_past_two_to_the_31_elements():
    torch = pytest.importorskip("torch")
    x = torch.randn(1, 1, 32, 128, device="cuda", dtype=torch.bfloat16)
    cos, sin = torch.randn(2, 2**19 + 3, 128, device="cuda", dtype=torch.bfloat16)
    y = te.rope(x.expand(1, len(cos), 32, 128), cos, sin)
    assert torch.equal(y[:, -1:], te.rope(x, cos[-1:], sin[-1:]))


X, TABLE = normal(2, 3, 4, 8), normal(3, 8)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"layout": "hd"}, ValueError, "^layout is 'hd'"),
        ({"layout": "thd"}, ValueError, "needs 3 axes"),
        ({"layout": "bhsd"}, ValueError, r"^cos has shape \(3, 8\);.* or \(4, r\)"),
        ({"interleaved": 1}, TypeError, "^interleaved is 1"),
        ({"cos": normal(3, 3, 8)}, ValueError, r"needs \(2 or 1, 3, r\)"),
        ({"cos": normal(3, 7)}, ValueError, "^cos has 7 channels"),
        ({"cos": normal(3, 10)}, ValueError, "^cos has 10 channels"),
        ({"sin": normal(3, 4)}, ValueError, "^sin has shape"),
        ({"sin": TABLE.astype(F32)}, TypeError, "sin"),
        ({"gamma": normal(32)}, ValueError, "^gamma has shape"),
        ({"eps": 1e-5}, ValueError, "^eps is given without gamma"),
        ({"zero_centered_gamma": True}, ValueError, "^zero_centered_gamma is given without"),
        ({"gamma": normal(8)}, ValueError, "^gamma is given without x"),
        ({"x": X}, ValueError, "^x is given without gamma"),
        ({"gamma": normal(8), "x": X[:1]}, ValueError, "^x has shape"),
        ({"dy": normal(2, 3, 1, 1026)}, ValueError, "use at most 1024"),
    ],
)
def test_bad_arguments_are_refused(changes, error, message):
    with pytest.raises(error, match=message):
        te.rope_bwd(**{"dy": X, "cos": TABLE, "sin": TABLE} | changes)
