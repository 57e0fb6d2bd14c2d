"""What follows the matmul in te.gemm: accumulation, GELU, bias gradients and FP8 results.

A test with `route` runs once as GemmFeature has it, and once with no epilogue in cuBLASLt. If
only its `native` case fails on a GPU, the table's entry is wrong for that GPU.
"""

from functools import partial

import numpy as np
import pytest

import te_rtc as te
from te_rtc.core import dtypes
from te_rtc.core.gpu import ARCHITECTURES, GemmFeature
from te_rtc.core.matmul import Epilogue
from te_rtc.interop import dispatch
from te_rtc.ops.gemm import gemm_plus
from tests.backends import REFERENCES
from tests.emulator.matmul import gelu
from tests.ops.arrays import assert_close, assert_parts, assert_same, normal, offset, parts, scalar
from tests.ops.gemm_operands import (
    BF16,
    E4M3,
    E5M2,
    F16,
    F32,
    assert_rounded,
    assert_rounded_sum,
    in_blocks,
    integers,
    moved,
    planned,
    wide,
)
from tests.tracing import first_call

M, N, K = 56, 48, 160


@pytest.fixture(params=["native", "composed"])
def route(request, monkeypatch):
    if request.param == "composed":
        for feature in GemmFeature.EPILOGUES, GemmFeature.FP8_RESULT:
            monkeypatch.setattr(feature, "capabilities", range(0))
        monkeypatch.setattr(dispatch, "prepared", {})


def operand(kind, rows, cols, seed=0):
    if kind == "block":
        return in_blocks(te.Block(), rows, cols, seed=seed)
    if kind in ("e4m3", "e5m2"):
        data = integers(rows, cols, dtype=E4M3 if kind == "e4m3" else E5M2, seed=seed)
        return te.Quantized(data, scalar(0.25))
    return (integers(rows, cols, seed=seed) / 4).astype(kind)


def gemm_case(backend, kind, n=N, k=K):
    """te.gemm's operands for trans_b=True, and their exact product."""
    a, b = operand(kind, M, k), operand(kind, n, k, seed=1)
    return (moved(backend, a), moved(backend, b)), wide(a) @ wide(b).T


@pytest.mark.parametrize("kind", ["bfloat16", "e4m3", "e5m2", "block"])
@pytest.mark.parametrize("dtype", [BF16, F32])
def test_accumulate_adds_to_out(backend, kind, dtype):
    if not backend.mutable:
        pytest.skip("JAX arrays cannot be written to")
    (operands, exact), before = gemm_case(backend, kind), integers(M, N, dtype=dtype)
    out = backend.put(before)
    assert te.gemm(*operands, trans_b=True, out=out, accumulate=True) is out
    assert_rounded_sum(backend, out, exact, wide(before), dtype)
    te.gemm(*operands, trans_b=True, out=out)
    assert_rounded(backend, out, exact, dtype)


@pytest.mark.parametrize(
    ("n", "k", "shift"),
    [(N, K, 0), (37, K, 0), (N, K, 1), (N, 0, 0)],
    ids=["plain", "padded", "unaligned", "no-k"],
)
def test_accumulate_with_a_bias(kernel_backend, n, k, shift):
    operands, exact = gemm_case(kernel_backend, "e4m3", n, k)
    before, bias = integers(M, n, dtype=F32), (1 + np.arange(n) / 1024).astype(F32)
    out = kernel_backend.put(offset(before, shift))
    te.gemm(*operands, trans_b=True, bias=kernel_backend.put(bias), out=out, accumulate=True)
    assert_rounded(kernel_backend, out, before + exact + bias, F32)


@pytest.mark.parametrize("bias", [False, True], ids=["plain", "bias"])
@pytest.mark.parametrize(
    ("kind", "dtype"), [("e4m3", BF16), ("e4m3", F32), ("block", BF16), ("float16", F16)]
)
def test_a_residual_is_added_and_left_as_it_was(backend, kind, dtype, bias):
    (operands, exact), before = gemm_case(backend, kind), integers(M, N, dtype=dtype)
    residual, bias = backend.put(before), integers(N, dtype=dtype) if bias else None
    d = gemm_plus(residual, *operands, trans_b=True, bias=backend.put(bias))
    if bias is None:
        assert_rounded_sum(backend, d, exact, wide(before), dtype)
    else:  # any of the partial sums may be rounded
        exact = exact + wide(before) + wide(bias)
        assert_close(backend.get(d), exact, atol=2**-7 * np.abs(exact).max())
    assert_same(backend.get(residual), before)


@pytest.mark.parametrize(
    ("n", "k", "view", "is_read_by_cublaslt"),
    [
        (N, K, np.asarray, True),
        (37, K, np.asarray, False),
        (N, K, offset, False),
        (N, K, np.asfortranarray, False),
        (N, 0, np.asarray, False),
        (0, K, np.asarray, False),
    ],
    ids=["plain", "padded", "unaligned", "transposed", "no-k", "empty"],
)
def test_a_kernel_adds_the_residual_that_cublaslt_cannot(
    kernel_backend, n, k, view, is_read_by_cublaslt
):
    before = view(integers(M, n, dtype=F32))
    operands, exact = gemm_case(kernel_backend, "e4m3", n, k)
    add = partial(gemm_plus, kernel_backend.put(before), *operands, trans_b=True)
    matmuls = first_call(add).plan(ARCHITECTURES[90]).matmuls
    assert any(step.c for step in matmuls) == is_read_by_cublaslt
    assert_rounded(kernel_backend, add(), before + exact, F32)


@pytest.mark.parametrize("view", [np.asarray, offset, np.asfortranarray])
def test_one_kernel_adds_a_residual_and_a_bias_that_cublaslt_would_round(kernel_backend, view):
    """Float32 weights under autocast have such a bias."""
    before, bias = view(integers(M, N, dtype=F32)), integers(N, dtype=F32) + F32(2**-9)
    (operands, exact), put = gemm_case(kernel_backend, "e4m3"), kernel_backend.put
    add = partial(gemm_plus, put(before), *operands, trans_b=True, bias=put(bias))
    assert len(first_call(add).plan(ARCHITECTURES[90]).kernels) == 1
    assert_rounded(kernel_backend, add(), before + exact + bias, F32)


def check_gelu(backend, kind, dtype, n=N, bias=True):
    operands, exact = gemm_case(backend, kind, n)
    bias = integers(n, dtype=dtype) if bias else None
    d, x = te.gemm(*operands, trans_b=True, bias=backend.put(bias), gelu=True)
    exact += 0 if bias is None else wide(bias)
    assert_rounded(backend, x, exact, dtype)
    # cuBLASLt's tanh is approximate, and its input is not rounded first.
    assert_close(backend.get(d), gelu(exact)[0], atol=4e-3, rtol=4e-3)


@pytest.mark.parametrize("bias", [False, True], ids=["plain", "bias"])
def test_gelu(backend, route, bias):
    check_gelu(backend, "bfloat16", BF16, bias=bias)


@pytest.mark.parametrize(
    ("kind", "dtype", "n"), [("float16", F16, N), ("e4m3", BF16, 37), ("block", BF16, N)]
)
def test_gelu_of_other_operands(kernel_backend, kind, dtype, n):
    check_gelu(kernel_backend, kind, dtype, n)


def check_dgelu(backend, kind, dbias, n=N):
    (operands, exact), x = gemm_case(backend, kind, n), normal(M, n)
    found = te.gemm(*operands, trans_b=True, gelu_input=backend.put(x), dbias=dbias)
    expected = exact * gelu(wide(x))[1]
    error = 6e-3 * np.abs(exact).max()  # the product may be rounded first, and tanh approximate
    assert_close(backend.get(found.d if dbias else found), expected, atol=error)
    if dbias:
        assert_close(backend.get(found.dbias), expected.sum(0), atol=error * M**0.5)


@pytest.mark.parametrize("dbias", [None, "d"])
def test_dgelu(backend, route, dbias):
    check_dgelu(backend, "bfloat16", dbias)


@pytest.mark.parametrize(("kind", "n"), [("e4m3", 37), ("block", N)])
def test_dgelu_of_fp8_operands(kernel_backend, kind, n):
    check_dgelu(kernel_backend, kind, "d", n)


def check_dbias(backend, dy, x, side, dtype=BF16):
    operands = [moved(backend, dy), moved(backend, x)][:: 1 if side == "a" else -1]
    dw, dbias = te.gemm(*operands, trans_a=True, dbias=side, dtype=dtype)
    exact = wide(dy).T @ wide(x)
    assert_rounded(backend, dw, exact if side == "a" else exact.T, dtype)
    assert_rounded(backend, dbias, wide(dy).sum(0), dtype)


@pytest.mark.parametrize("side", ["a", "b"])
def test_dbias_beside_the_weight_gradient(backend, route, side):
    check_dbias(backend, integers(K, M), integers(K, N), side)


@pytest.mark.parametrize(
    "dy",
    [
        integers(0, M),
        operand("e5m2", K, M),
        in_blocks(te.Block(), K, M, layout="colwise"),
        in_blocks(te.MXFP8(scales="swizzled"), K, M, layout="colwise"),
    ],
    ids=["no-tokens", "one-scale", "block", "mxfp8"],
)
def test_dbias_sums_the_scaled_values(kernel_backend, dy):
    check_dbias(kernel_backend, dy, integers(len(wide(dy)), N), "a", F32)


def on_host(exact, how):
    """The parts that te.quantize makes of the exact product."""
    return parts(REFERENCES[0], te.quantize(exact.astype(F32), how))


@pytest.mark.parametrize("bias", [False, True], ids=["plain", "bias"])
def test_fp8_result_with_a_given_scale(backend, route, bias):
    operands, exact = gemm_case(backend, "e4m3")
    bias, scale = integers(N) if bias else None, scalar(48)
    exact += 0 if bias is None else wide(bias)
    assert np.abs(exact).max() * scale > 448, "some values must saturate"
    how = te.Delayed(backend.put(scale))
    q = te.gemm(*operands, trans_b=True, bias=backend.put(bias), quantize=how)
    assert_parts(backend, q, on_host(exact, te.Delayed(scale)))


@pytest.mark.parametrize("before", [1.0, 1000.0])
def test_out_raises_its_amax(kernel_backend, route, before):
    (operands, exact), put = gemm_case(kernel_backend, "e4m3"), kernel_backend.put
    out = te.Quantized(put(np.zeros((M, N), E4M3)), put(scalar(0)), amax=put(scalar(before)))
    assert te.gemm(*operands, trans_b=True, quantize=te.Delayed(put(scalar(4))), out=out) is out
    amax = scalar(max(before, np.abs(exact).max()))
    assert_parts(kernel_backend, out, on_host(exact, te.Delayed(scalar(4))) | {"amax": amax})


@pytest.mark.parametrize(
    ("kind", "how", "n"),
    [
        ("bfloat16", te.Current(layout="both"), N),
        ("e4m3", te.Current(dtype="e5m2"), 37),
        ("block", te.Block(layout="both"), N),
        ("e4m3", te.MXFP8(), N),
    ],
    ids=["current-both", "current-ragged", "block", "mxfp8"],
)
def test_any_quantizer_may_cast_the_result(kernel_backend, kind, how, n):
    operands, exact = gemm_case(kernel_backend, kind, n)
    q = te.gemm(*operands, trans_b=True, quantize=how)
    held = exact if isinstance(how, te.Current) else exact.astype(BF16)
    assert_parts(kernel_backend, q, on_host(held, how))


def test_gelu_and_its_gradient_feed_the_cast_as_the_activations_do(kernel_backend):
    backend, how = kernel_backend, te.Current(layout="both")
    operands, _ = gemm_case(backend, "e4m3")
    plain = te.gemm(*operands, trans_b=True)
    q, x = te.gemm(*operands, trans_b=True, gelu=True, quantize=how)
    assert_parts(backend, q, parts(backend, te.activation(plain, "gelu", quantize=how)))
    q, dbias = te.gemm(*operands, trans_b=True, gelu_input=x, dbias="d", quantize=how)
    expected = te.activation_bwd(plain, x, "gelu", quantize=how, dbias=True)
    assert_parts(backend, q, parts(backend, expected.dx))
    assert_rounded(backend, dbias, wide(backend.get(expected.dbias)))


def test_empty_gemms_have_zero_sums(kernel_backend):
    a, b, x = (kernel_backend.put(integers(*shape)) for shape in [(0, K), (K, N), (0, N)])
    d, dbias = te.gemm(a, b, gelu_input=x, dbias="d")
    assert d.shape == (0, N)
    assert_rounded(kernel_backend, dbias, np.zeros(N))
    assert kernel_backend.get(te.gemm(a, b, quantize=te.Current()).amax) == 0


A, B, D = integers(K, M), integers(K, N), integers(M, N)


@pytest.mark.parametrize(
    ("options", "epilogue"),
    [
        ({"gelu": True, "bias": D[0]}, Epilogue.GELU),
        ({"gelu_input": D}, Epilogue.DGELU),
        ({"gelu_input": D, "dbias": "d"}, Epilogue.DGELU),
        ({"dbias": "a"}, Epilogue.SUM_A),
        ({"dbias": "b"}, Epilogue.SUM_B),
        ({"out": D, "accumulate": True}, Epilogue.NONE),
    ],
)
def test_16_bit_epilogues_are_one_step(options, epilogue):
    steps, step = planned(90, A, B, trans_a=True, **options)
    assert (steps, step.epilogue) == ((step,), epilogue)


@pytest.mark.parametrize(
    ("kinds", "dtype", "written"),
    [
        (("e4m3", "e4m3"), "e4m3", dtypes.e4m3),
        (("e5m2", "e4m3"), "e5m2", dtypes.e5m2),
        (("e4m3", "e4m3"), "e5m2", dtypes.float32),
        (("block", "block"), "e4m3", dtypes.float32),
    ],
)
def test_cublaslt_writes_the_fp8_results_that_it_can(kinds, dtype, written):
    a, b = (operand(kind, N, K) for kind in kinds)
    how = te.Delayed(scalar(1), dtype=dtype)
    assert planned(90, a, b, trans_b=True, quantize=how)[1].dtype is written


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"accumulate": True}, ValueError, "out is None"),
        ({"accumulate": 1}, TypeError, "accumulate is 1"),
        ({"accumulate": True, "quantize": te.Current()}, ValueError, "plain GEMM"),
        ({"accumulate": True, "out": D, "gelu": True}, ValueError, "plain GEMM"),
        ({"out": D, "dtype": "float32"}, TypeError, "dtype of out's d is bfloat16"),
        ({"out": D.astype(E4M3)}, TypeError, "dtype of out is float8"),
        ({"out": D[1:]}, ValueError, r"out's d has shape \(55, 48\)"),
        ({"out": B[:M]}, ValueError, "overlaps b"),
        ({"out": te.Quantized()}, TypeError, "quantize is None"),
        ({"out": D, "quantize": te.Current()}, TypeError, "use a te.Quantized"),
        ({"quantize": "e4m3"}, TypeError, "quantize is 'e4m3'"),
        ({"gelu": True, "gelu_input": D}, ValueError, "forward pass"),
        ({"gelu": True, "dbias": "a"}, ValueError, "forward pass"),
        ({"gelu_input": D[1:]}, ValueError, "gelu_input has shape"),
        ({"gelu_input": D, "dtype": "float16"}, TypeError, "dtype of gelu_input is bfloat16"),
        ({"dbias": True}, ValueError, "dbias is True; use one of None, 'a', 'b', 'd'"),
        ({"dbias": "d"}, ValueError, "needs gelu_input"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        te.gemm(A, B, trans_a=True, **options)


def test_shapes_that_an_epilogue_cannot_take():
    with pytest.raises(ValueError, match="not for batches"):
        te.gemm(A[None], B[None], trans_a=True, batched=True, dbias="a")
    with pytest.raises(ValueError, match="make them one axis"):
        te.gemm(A, B[:, 0], trans_a=True, quantize=te.Current())
