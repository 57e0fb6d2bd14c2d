"""What holds for every kind, and the host kinds of NumPy and PyTorch."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import te_rtc as te
from tests import backends
from tests.interop.cases import (
    FP8,
    Producer,
    assert_quantized,
    assert_same,
    copy,
    normal,
    patterns,
    run_python,
)


def test_results_are_of_the_callers_kind(backend):
    x, how = normal(50, 96), te.Current(layout="both")
    given = backend.put(x)
    assert_quantized(backend, te.quantize(given, how), x, how)
    assert_same(backend.get(given), x)


@pytest.mark.parametrize("dtype", [*FP8, "bfloat16"])
def test_narrow_types_come_in_and_go_out(backend, dtype):
    assert_same(backend.get(te.transpose(backend.put(patterns(dtype)))), patterns(dtype).T)


def test_warm_call_notices_a_new_layout(backend):
    flat = normal(2 * 32 * 32)
    square = flat[: 32 * 32].reshape(32, 32)
    for x in square, flat[1 : 32 * 32 + 1].reshape(32, 32), square.T, flat[::2].reshape(32, 32):
        assert_quantized(backend, te.quantize(backend.put(x), te.Current()), x)


def test_complex_is_refused(backend):
    with pytest.raises(TypeError, match="complex64"):
        te.quantize(backend.put(np.ones((4, 4), np.complex64)), te.Current())


def test_eight_new_threads_at_once(gpu_backend):
    inputs = [normal(777, 1040, seed=seed) for seed in range(8)]
    start = threading.Barrier(len(inputs))

    def work(x):
        start.wait(60)
        return [te.quantize(x, te.Current()) for _ in range(20)]

    with ThreadPoolExecutor(len(inputs)) as pool:
        results = list(pool.map(work, [gpu_backend.put(x) for x in inputs]))
    for x, calls in zip(inputs, results, strict=True):
        assert_quantized(gpu_backend, calls[-1], x)
        assert {gpu_backend.get(q.amax).item() for q in calls} == {float(abs(x).max())}


def test_host_and_gpu_arrays_do_not_mix(gpu_backend):
    x, scale = normal(8, 16), np.ones(1, np.float32)
    with pytest.raises(ValueError, match=r"in host memory .* one device"):
        te.quantize(gpu_backend.put(x), te.Delayed(scale))
    with pytest.raises(ValueError, match=r"on GPU 0 .* one device"):
        te.quantize(x, te.Delayed(gpu_backend.put(scale)))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [backends.REFERENCES[:2], pytest.param(*backends.GPUS[:2], marks=pytest.mark.gpu)],
    ids=repr,
)
def test_frameworks_do_not_mix_and_out_is_untouched(ours, theirs):
    pytest.importorskip("torch")
    out = te.quantize(ours.put(normal(8, 16)), te.Current())
    with pytest.raises(TypeError, match="use one kind in a call"):
        te.quantize(theirs.put(normal(8, 16, seed=1)), te.Current(), out=out)
    assert_quantized(ours, out, normal(8, 16))


def test_foreign_host_array_gives_numpy_results():
    x = normal(8, 16, dtype=np.float32)
    assert_quantized(backends.REFERENCES[0], te.quantize(Producer(x), te.Current()), x)


def test_numpy_result_shares_nothing_with_its_input():
    x = normal(4, 4)
    assert not np.shares_memory(copy(x), x)


def test_numpy_out_that_turns_read_only_is_refused():
    y = np.zeros(4, np.float32)
    copy(np.ones(4, np.float32), y=y)
    y.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        copy(np.zeros(4, np.float32), y=y)
    assert y.all()


def test_other_byte_order_is_refused():
    with pytest.raises(TypeError, match="dtype of x is >f4"):
        copy(np.ones(4, ">f4"))


def test_torch_parameters_and_out():
    torch = pytest.importorskip("torch")
    x = torch.nn.Parameter(torch.arange(6, dtype=torch.bfloat16))
    y = torch.zeros(8, dtype=torch.bfloat16)
    copy(x, y=y[1:7])
    assert y.tolist() == [0, 0, 1, 2, 3, 4, 5, 0]


def test_torch_tensors_without_plain_memory_are_refused():
    torch = pytest.importorskip("torch")
    with pytest.raises(ValueError, match="x is on meta"):
        copy(torch.ones(4, device="meta"))
    with pytest.raises(TypeError, match="sparse_coo"):
        copy(torch.eye(4).to_sparse())


def test_import_loads_nothing_and_the_api_no_framework_and_no_driver():
    run_python("""
import sys
import te_rtc
assert "numpy" not in sys.modules
assert set(te_rtc.__all__) <= set(dir(te_rtc)) and not hasattr(te_rtc, "absent")
from te_rtc import *
Current(epsilon=1), Fp8Array
slow = {"cupy", "torch", "jax", "cuda.bindings.driver", "nvmath", "ml_dtypes"}
assert not slow & sys.modules.keys(), slow & sys.modules.keys()
te_rtc.gemm = print
assert not hasattr(te_rtc, "absent") and te_rtc.gemm is print
""")


@pytest.mark.gpu
def test_child_of_a_fork_after_import_runs_kernels():
    run_python("""
import os
import te_rtc as te
if child := os.fork():
    raise SystemExit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
from tests.backends import Cupy
from tests.interop.cases import assert_quantized, normal
backend, x = Cupy("child", on_gpu=True), normal(32, 32)
assert_quantized(backend, te.quantize(backend.put(x), te.Current()), x)
""")
