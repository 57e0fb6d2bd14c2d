"""te.gemm against float64 products."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import te_rtc as te
from te_rtc.core import dtypes
from te_rtc.core.gpu import ARCHITECTURES
from te_rtc.core.matmul import Matmul
from te_rtc.core.spec import Spec
from te_rtc.ops.gemm import Gemm
from tests.ops.products import (
    BF16,
    E4M3,
    E5M2,
    F16,
    F32,
    TRANSPOSITIONS,
    assert_rounded,
    integers,
    quantized,
    wide,
)


@pytest.mark.parametrize(("trans_a", "trans_b"), TRANSPOSITIONS)
@pytest.mark.parametrize("layout", ["rowwise", "colwise", "both"])
def test_fp8_takes_every_transposition_from_either_copy(backend, trans_a, trans_b, layout):
    a, b, bias = integers(50, 48, dtype=E4M3), integers(48, 40, dtype=E4M3), integers(40)
    qa = quantized(backend, a.T.copy() if trans_a else a, 0.5, layout)
    qb = quantized(backend, b.T.copy() if trans_b else b, 8.0, layout)
    d = te.gemm(qa, qb, trans_a=trans_a, trans_b=trans_b, bias=backend.put(bias))
    assert_rounded(backend, d, 4 * wide(a) @ wide(b) + wide(bias))


@pytest.mark.parametrize(
    ("a_type", "b_type", "default"),
    [
        (E4M3, E4M3, BF16),
        (E4M3, E5M2, BF16),
        (E5M2, E4M3, BF16),
        (E5M2, E5M2, BF16),
        (E4M3, BF16, BF16),
        (F16, E5M2, F16),
        (F32, E4M3, F32),
        (BF16, BF16, BF16),
        (F16, F16, F16),
        (F32, F32, F32),
        (BF16, F16, F32),
    ],
)
def test_every_combination_of_types(backend, a_type, b_type, default):
    a, b = integers(40, 64, dtype=a_type), integers(48, 64, dtype=b_type)
    qa = quantized(backend, a, 0.25) if a.itemsize == 1 else backend.put(a)
    qb = quantized(backend, b, 2.0) if b.itemsize == 1 else backend.put(b)
    exact = wide(a) @ wide(b).T * (0.25 if a.itemsize == 1 else 1) * (2 if b.itemsize == 1 else 1)
    assert_rounded(backend, te.gemm(qa, qb, trans_b=True), exact, default)
    for dtype in (BF16, F16, F32):
        for bias in (integers(48, dtype=BF16), integers(48, dtype=F32)):
            d = te.gemm(qa, qb, trans_b=True, bias=backend.put(bias), dtype=dtype)
            assert_rounded(backend, d, exact + wide(bias), dtype)


@pytest.mark.parametrize("n", [32, 37], ids=["direct", "padded"])
def test_a_float32_result_keeps_all_of_its_bias(backend, n):
    a, b = integers(5, 32, dtype=E4M3), integers(n, 32, dtype=E4M3)
    bias = (1 + np.arange(n) / 4096).astype(F32)
    d = te.gemm(backend.put(a), backend.put(b), trans_b=True, bias=backend.put(bias), dtype="fp32")
    assert_rounded(backend, d, wide(a) @ wide(b).T + bias, F32)


def lay_out(x, how):
    """The same matrix with other strides, among values that would spoil a sum."""
    rows, cols = x.shape
    pitch = (cols + 31) // 16 * 16
    room = np.full((2 * rows + 2, 2 * pitch), np.nan, x.dtype)
    view = {
        "dense": x.copy(),
        "transposed": x.copy(order="F"),
        "pitched": room[:rows, :cols],
        "shifted": room.ravel()[1 : 1 + x.size].reshape(x.shape),
        "alternate": room[: 2 * rows : 2, : 2 * cols : 2],
        "reversed": room[:rows, :cols][::-1],
    }[how]
    view[...] = x
    return view


SIZES = st.sampled_from([1, 2, 7, 16, 32, 33, 50, 64, 136])
LAYOUTS = st.sampled_from(["dense", "transposed", "pitched", "shifted", "alternate", "reversed"])


@pytest.mark.parametrize("dtype", [E4M3, BF16])
@given(
    sizes=st.tuples(SIZES, SIZES, SIZES),
    layouts=st.tuples(LAYOUTS, LAYOUTS, st.none() | LAYOUTS),
    trans=st.sampled_from(TRANSPOSITIONS),
    split=st.booleans(),
)
def test_any_size_and_strides(kernel_backend, dtype, sizes, layouts, trans, split):
    (m, n, k), put = sizes, kernel_backend.put
    a, b = integers(m, k, dtype=dtype), integers(k, n, dtype=dtype, seed=1)
    bias = integers(1, n, seed=2)
    d = te.gemm(
        put(lay_out(a.T if trans[0] else a, layouts[0])),
        put(lay_out(b.T if trans[1] else b, layouts[1])),
        trans_a=trans[0],
        trans_b=trans[1],
        bias=put(lay_out(bias, layouts[2])[0]) if layouts[2] else None,
        split_accumulator=split,
    )
    assert_rounded(kernel_backend, d, wide(a) @ wide(b) + (wide(bias) if layouts[2] else 0))


@pytest.mark.parametrize("dtype", [E4M3, BF16, F32])
@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 1), (1, 37, 35), (37, 1, 35), (37, 35, 1)])
def test_sides_of_one(backend, dtype, m, n, k):
    result = F32 if dtype is F32 else BF16
    a, b, bias = integers(m, k, dtype=dtype), integers(k, n, dtype=dtype), integers(n, dtype=result)
    d = te.gemm(backend.put(a), backend.put(b), bias=backend.put(bias))
    assert_rounded(backend, d, wide(a) @ wide(b) + wide(bias), result)


def test_an_operand_with_stride_zero(backend):
    dy, w = np.broadcast_to(integers(1, 48), (40, 48)), integers(48, 32)
    assert_rounded(backend, te.gemm(backend.put(dy), backend.put(w)), wide(dy) @ wide(w))


def test_scales_may_be_elements_of_one_array(backend):
    a, b = integers(8, 32, dtype=E4M3), integers(16, 32, dtype=E4M3)
    scales = np.array([np.nan, 0.5, np.nan, 8], F32)
    qa = te.Quantized(backend.put(a), backend.put(scales[1:2]))
    qb = te.Quantized(backend.put(b), backend.put(scales[3, ...]))
    assert_rounded(backend, te.gemm(qa, qb, trans_b=True), 4 * wide(a) @ wide(b).T)


@pytest.mark.parametrize(("m", "n", "k"), [(0, 16, 16), (16, 0, 16), (5, 7, 0), (0, 0, 0)])
@pytest.mark.parametrize("dtype", [E4M3, BF16])
def test_empty_sides(backend, dtype, m, n, k):
    a, b = backend.put(integers(m, k, dtype=dtype)), backend.put(integers(k, n, dtype=dtype))
    bias = integers(n, dtype=F32)
    assert_rounded(backend, te.gemm(a, b), np.zeros((m, n)))
    assert_rounded(backend, te.gemm(a, b, bias=backend.put(bias)), np.zeros((m, n)) + bias)


@pytest.mark.parametrize("leading", [(), (50,), (2, 3, 7)], ids=["vector", "matrix", "4-d"])
@pytest.mark.parametrize("fp8", [False, True], ids=["bf16", "fp8"])
def test_the_three_products_of_a_linear_layer(backend, leading, fp8):
    def operand(values, dtype):
        return quantized(backend, values.astype(dtype), 1, "both") if fp8 else backend.put(values)

    x, w, dy = integers(*leading, 48), integers(40, 48), integers(*leading, 40)
    qx, qw, qdy = operand(x, E4M3), operand(w, E4M3), operand(dy, E5M2)
    assert_rounded(backend, te.gemm(qx, qw, trans_b=True), wide(x) @ wide(w).T)
    assert_rounded(backend, te.gemm(qdy, qw), wide(dy) @ wide(w))
    dw = np.tensordot(wide(dy), wide(x), [range(len(leading))] * 2)
    assert_rounded(backend, te.gemm(qdy, qx, trans_a=True, dtype="float32"), dw, F32)


@pytest.mark.parametrize("layout", ["rowwise", "colwise"])
def test_flatten_axis_says_which_axes_are_summed(backend, layout):
    x, w = integers(2, 5, 4, 8, dtype=E4M3), integers(4, 8, 3, 2, 8, dtype=E4M3)
    bias = integers(3, 2, 8)
    qx, qw = quantized(backend, x, 1, layout, -2), quantized(backend, w, 1, layout, 2)
    d = te.gemm(qx, qw, bias=backend.put(bias))
    assert_rounded(backend, d, np.tensordot(wide(x), wide(w), 2) + wide(bias))


@pytest.mark.parametrize("layout", [None, "rowwise", "colwise"])
def test_a_vector_is_summed_over_as_in_numpy(backend, layout):
    def operand(x):
        return quantized(backend, x.astype(E4M3), 1, layout) if layout else backend.put(x)

    v, m, stack = integers(48), integers(40, 48), integers(2, 5, 48)
    for a, b in (m, v), (stack, v), (v, v), (v, m.T), (m[:, :1], v[:1]):
        assert_rounded(backend, te.gemm(operand(a), operand(b)), np.asarray(wide(a) @ wide(b)))
    for a, b in (m.T, v), (v, m.T):
        assert_rounded(backend, te.gemm(operand(a), operand(b), trans_a=True), wide(m) @ wide(v))
    d = te.gemm(operand(m), operand(v), bias=backend.put(np.array(2, BF16)))
    assert_rounded(backend, d, wide(m) @ wide(v) + 2)


@pytest.mark.parametrize(("own", "factor"), [(None, 0.5), (np.array([4], F32), 4)])
def test_a_colwise_copy_has_one_meaning(backend, own, factor):
    x, put = integers(32, 16, dtype=E4M3), backend.put
    q = te.Quantized(None, put(np.array([0.5], F32)), put(x.T.copy()), put(own))
    assert_rounded(backend, te.gemm(q, put(np.eye(16, dtype=BF16))), factor * wide(x))
    assert_rounded(backend, te.dequantize(q), factor * wide(x), F32)


def test_a_nan_spoils_only_its_row(backend):
    a, b = integers(9, 20, dtype=E4M3), integers(11, 20, dtype=E4M3)
    a[4, 19] = np.nan
    d = te.gemm(backend.put(a), backend.put(b), trans_b=True)
    assert_rounded(backend, d, wide(a) @ wide(b).T)


# Errors are relative to the result's root mean square. FP8 tensor cores keep about 13 bits of a
# partial sum, and TF32 10 bits of an operand.
@pytest.mark.parametrize(
    ("dtype", "split", "error"),
    [(E4M3, True, 5e-4), (E4M3, False, 4e-3), (BF16, True, 1e-5), (F32, True, 1.5e-3)],
)
def test_accuracy_on_normal_values(backend, dtype, split, error):
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal((rows, 1024)).astype(dtype) for rows in (96, 80))
    exact, operands = wide(a) @ wide(b).T, (backend.put(a), backend.put(b))
    if dtype is E4M3:
        exact *= float(F32(0.3)) * float(F32(1e-5))
        operands = quantized(backend, a, 0.3), quantized(backend, b, 1e-5)
    d = backend.get(te.gemm(*operands, trans_b=True, dtype="float32", split_accumulator=split))
    assert np.linalg.norm(d - exact) < error * np.linalg.norm(exact)


def test_takes_what_quantize_makes(backend):
    x, w = integers(2, 25, 48), integers(40, 48)
    how = te.Delayed(backend.put(np.array([16], F32)), layout="both")
    qx, qw = te.quantize(backend.put(x), how), te.quantize(backend.put(w), how)
    assert_rounded(backend, te.gemm(qx, qw, trans_b=True), wide(x) @ wide(w).T)
    gram = np.tensordot(wide(x), wide(x), [(0, 1), (0, 1)])
    assert_rounded(backend, te.gemm(qx, qx, trans_a=True), gram)


def steps(a, b, capability=90, **options):
    return Gemm(**options).plan(ARCHITECTURES[capability], {"a": a, "b": b}).steps


@pytest.mark.parametrize(
    ("a", "b", "options"),
    [
        (Spec((50, 4096), dtypes.e4m3), Spec((712, 4096), dtypes.e5m2), {"trans_b": True}),
        (Spec((50, 64), dtypes.e4m3, (192, 1)), Spec((64, 64), dtypes.e4m3, (1, 64)), {}),
        (Spec((5743, 896), dtypes.bfloat16), Spec((5743, 712), dtypes.bfloat16), {"trans_a": True}),
        (Spec((1, 768), dtypes.float16, align=2), Spec((768, 50257), dtypes.float16), {}),
    ],
    ids=["fp8", "strided", "odd-tokens", "thin"],
)
def test_operands_that_fit_are_not_copied(a, b, options):
    (step,) = steps(a, b, **options)
    assert (step.a.pointer.buffer, step.b.pointer.buffer, step.d.buffer) == ("a", "b", "d")


def test_the_k_contiguous_copy_is_the_one_read():
    a, b = integers(32, 16, dtype=E4M3), integers(32, 48, dtype=E4M3)
    one = np.ones(1, F32)
    qa, qb = (te.Quantized(np.zeros_like(x), one, x.T.copy(), one) for x in (a, b))
    assert_array_equal(wide(te.gemm(qa, qb, trans_a=True)), wide(a).T @ wide(b))


def test_large_odd_products_are_padded_for_the_fast_kernels():
    planned = steps(Spec((1001, 1003), dtypes.bfloat16), Spec((1003, 1005), dtypes.bfloat16))
    (step,) = (each for each in planned if isinstance(each, Matmul))
    assert (step.m, step.n, step.k) == (1001, 1008, 1008)
    assert (step.a.pitch, step.b.pitch) == (1008, 1008)


@pytest.mark.parametrize("capability", ARCHITECTURES)
def test_fp8_tensor_cores_are_used_where_they_exist(capability):
    x = Spec((64, 64), dtypes.e4m3)
    step = steps(x, x, capability, trans_b=True, split_accumulator=False)[-1]
    expected = (dtypes.e4m3, True) if capability >= 89 else (dtypes.bfloat16, False)
    assert (step.a.dtype, step.fast_accumulation) == expected


@pytest.mark.parametrize(
    ("how", "fast", "needs"),
    [
        (te.Current(), {89, 90, 100, 120}, "8.9 or later"),
        (te.Block(), {90}, "exactly 9.0"),
        (te.MXFP8(), {100, 120}, "10.0 or later"),
        (te.Current(dtype="e5m2"), set(), "one E4M3"),
    ],
)
def test_support_can_be_asked_first(how, fast, needs):
    q = te.quantize(integers(64, 128), how)
    for capability in ARCHITECTURES:
        path, reason = te.gemm_support(q, q, trans_b=True, capability=capability)
        assert (path, reason) == ("fp8", None) if capability in fast else needs in reason
        assert (path == "wide") == (capability not in fast)
    assert te.gemm_support(q, q, trans_b=True) == ("reference", None)
    assert te.gemm_support(q, q).path is None


X, X8, ONE = integers(4, 4), integers(4, 4, dtype=E4M3), np.ones(1, F32)


@pytest.mark.parametrize(
    ("a", "b", "options", "error", "message"),
    [
        (X, integers(5, 4), {}, ValueError, r"op\(a\) are \(4,\) but .* op\(b\) are \(5,\)"),
        (integers(2, 3, 4), integers(3, 2, 4), {"trans_a": True}, ValueError, "must match"),
        (integers(2, 3, 4), integers(3, 3, 4), {"trans_b": True}, ValueError, "must broadcast"),
        (integers(4, 4, 16), integers(4, 4, 8), {}, ValueError, "must match"),
        (integers(4, 16), integers(4, 4, 8, dtype=E4M3), {}, ValueError, "must match"),
        (integers(4, 1), integers(4), {}, ValueError, "must match"),
        (np.ones((), F32), X, {}, ValueError, "a has shape"),
        (X, X.astype(np.int32), {}, TypeError, "dtype of b is int32"),
        (X, X, {"dtype": "e4m3"}, TypeError, "dtype is e4m3"),
        (X, X, {"trans_a": 1}, TypeError, "trans_a"),
        (X, X, {"split_accumulator": None}, TypeError, "split_accumulator"),
        (X, X, {"bias": integers(5)}, ValueError, r"bias has shape \(5,\)"),
        (X, X, {"bias": X8[0]}, TypeError, "dtype of bias"),
        (te.Quantized(), X, {}, ValueError, "a has neither"),
        (te.Quantized(X8), X, {}, ValueError, "a has no scale_inv"),
        (te.Quantized(X, ONE), X, {}, TypeError, "dtype of a is bfloat16"),
        (X, te.Quantized(X8, np.ones(4, F32)), {}, ValueError, "b.scale_inv has shape"),
        (X, te.Quantized(X8, ONE, flatten_axis=2), {}, ValueError, "flatten_axis is 2"),
        (
            te.Quantized(X8, ONE, how=te.MXFP8()),
            X,
            {},
            TypeError,
            "dtype of a.scale_inv is float32",
        ),
        (
            X,
            te.Quantized(X8, ONE, how=te.Block()),
            {},
            ValueError,
            r"b.scale_inv .* needs \(1, 4\)",
        ),
    ],
)
def test_bad_arguments(a, b, options, error, message):
    with pytest.raises(error, match=message):
        te.gemm(a, b, **options)


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    if not module.cuda.is_available():
        pytest.skip("PyTorch is not built for CUDA")
    return module


def on_gpu(torch, *shape, seed=0):
    return torch.from_numpy(integers(*shape, dtype=F32, seed=seed)).cuda()


@pytest.mark.gpu
def test_threads_on_their_own_streams_keep_their_own_scales(torch):
    a, b = on_gpu(torch, 72, 208), on_gpu(torch, 88, 208)
    a8, b8 = a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn)
    exact, start = (a.double() @ b.double().T).float(), Barrier(8, timeout=60)
    scales = [torch.full((1,), 2.0**i, device="cuda") for i in range(8)]
    torch.cuda.synchronize()

    def work(scale):
        start.wait()
        with torch.cuda.stream(torch.cuda.Stream()):
            qa = te.Quantized(a8, scale)
            results = [te.gemm(qa, b8, trans_b=True, dtype="float32") for _ in range(50)]
            return all(torch.equal(d, exact * scale) for d in results)

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, scales))


@pytest.mark.gpu
def test_runs_in_order_on_a_side_stream(torch):
    a, b = on_gpu(torch, 64, 64).bfloat16(), on_gpu(torch, 64, 32).bfloat16()
    late = torch.zeros_like(a)
    te.gemm(late, b)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        late.copy_(a)
        assert torch.equal(te.gemm(late, b), (a.double() @ b.double()).bfloat16())


@pytest.mark.gpu
@pytest.mark.parametrize("warm", [False, True], ids=["cold", "warm"])
@pytest.mark.parametrize("fp8", ["float8_e4m3fn", "float8_e5m2"], ids=["native", "widened"])
def test_a_graph_replays_with_new_data_and_scales(torch, warm, fp8):
    fp8, m = getattr(torch, fp8), 171 + warm  # no other test has these shapes
    a, b, bias = on_gpu(torch, m, 90), on_gpu(torch, 90, 43), on_gpu(torch, 43)
    qa, b8 = te.Quantized(a.to(fp8), torch.ones(1, device="cuda")), b.to(fp8)
    if warm:
        te.gemm(qa, b8, bias=bias)
    graph = torch.cuda.CUDAGraph()
    # In the global mode, JAX's polling thread would invalidate the capture.
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        d = te.gemm(qa, b8, bias=bias)
    for step in (1, 2):
        a = on_gpu(torch, m, 90, seed=step)
        qa.data.copy_(a.to(fp8))
        qa.scale_inv.fill_(2**step)
        graph.replay()
        assert torch.equal(d, (2**step * a.double() @ b.double() + bias).bfloat16())


@pytest.mark.gpu
@pytest.mark.parametrize("captured", [False, True], ids=["eager", "graph"])
@pytest.mark.parametrize("late", ["a", "b", "bias"])
@pytest.mark.parametrize(
    ("m", "n", "k", "how"),
    [(16, 16, 32, te.Current()), (4096, 2048, 4096, te.Current()), (1024, 1024, 1024, te.Block())],
    ids=["tiny", "large", "block"],
)
def test_waits_for_the_kernel_before_it(torch, m, n, k, how, late, captured):
    """Our kernels let the next one start early, so cuBLASLt must wait before it reads a scale or
    a bias. Nothing here needs a copy, which would come between the two."""
    generator, count = torch.Generator("cuda").manual_seed(0), 12
    shapes = {"a": (m, k), "b": (n, k), "bias": (n,)}

    def normal(shape):
        return torch.randn(shape, generator=generator, device="cuda", dtype=torch.bfloat16)

    def produce(name, x):
        return te.activation(x, "relu") if name == "bias" else te.quantize(x, how)

    early = {name: produce(name, normal(shape)) for name, shape in shapes.items()}
    if late != "bias":
        del early["bias"]
    values = torch.stack([normal(shapes[late]) * 10.0 ** (i - 3) for i in range(count)])
    inputs = values.clone()

    def chain(between=lambda: None):
        results = []
        for x in inputs:
            arguments = early | {late: produce(late, x)}
            between()
            results.append(te.gemm(**arguments, trans_b=True))
            between()
        return results

    expected = torch.stack(chain(torch.cuda.synchronize)).view(torch.int16)
    assert not any(torch.equal(expected[i], expected[i - 1]) for i in range(count))
    if captured:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            results = chain()
    backed_up = []
    for shift in range(1, 6):  # so that what a round leaves in memory is wrong for the next
        inputs.copy_(values.roll(shift, 0))
        awake = torch.cuda.Event()
        torch.cuda._sleep(200_000_000)
        awake.record()
        if captured:
            graph.replay()
        else:
            results = chain()
        backed_up.append(not awake.query())
        assert torch.equal(torch.stack(results).view(torch.int16), expected.roll(shift, 0))
    assert any(backed_up)
