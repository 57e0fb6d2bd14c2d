"""Our calls into the real cuBLASLt, with no GPU.

The binding loads only beside a driver, so each check runs in a process of its own with a stub for
one. Descriptors are real. The three calls that need a GPU are stood in for: they read the
descriptors back from the library, and multiply host memory by its column-major rules.
"""

import ctypes
import gc
import os
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from te_rtc.core.dtypes import bfloat16, e4m3, e5m2, float16, float32
from te_rtc.core.errors import CudaError, SetupError
from te_rtc.core.matmul import BETA_OFFSET, Factor, Matmul
from te_rtc.core.pointer import Pointer
from te_rtc.runtime import cublaslt, devices
from tests.emulator.matmul import Refused, run_matmul, view

ROOT = Path(__file__).parents[2]
STREAM = 0x7F00_0000_1230
NAMES = ("a", "b", "d", "a_scale", "b_scale", "bias", "alpha", "workspace")
SLOTS = {name: slot for slot, name in enumerate(NAMES)}


def matmul(a, b, d, k_contiguous=(True, True), **options):
    sides = zip("ab", (a, b), k_contiguous, (48, 64), strict=True)
    factors = [
        Factor(Pointer(name, 16), dtype, rowwise, pitch, 16, Pointer(f"{name}_scale"))
        if dtype.size == 1
        else Factor(Pointer(name, 8), dtype, rowwise, pitch, 8 if name == "a" else 4)
        for name, dtype, rowwise, pitch in sides
    ]
    return Matmul(5, 24, 32, *factors, Pointer("d"), d, Pointer("workspace", 16), 1024, **options)


FP8_STEP = matmul(e4m3, e5m2, float32, bias=Pointer("bias"), fast_accumulation=True)
STEPS = [
    FP8_STEP,
    matmul(e5m2, e4m3, float32, accumulate=True),
    matmul(e4m3, e4m3, float16, bias=Pointer("bias")),
    matmul(bfloat16, bfloat16, bfloat16, (True, False), alpha=Pointer("alpha")),
    matmul(float16, float16, float32, (False, True), bias=Pointer("bias")),
    matmul(float32, float32, float32, (False, False)),
]


def buffers(step, seed):
    rng = np.random.default_rng(seed)
    bias = bfloat16 if step is FP8_STEP else step.dtype
    types = {"a": step.a.dtype, "b": step.b.dtype, "d": step.dtype, "bias": bias}
    arrays = {n: rng.integers(1, 8, 4096).astype(types.get(n, float32).numpy) for n in NAMES}
    arrays["alpha"][BETA_OFFSET // 4] = 0
    return arrays, {name: array.ctypes.data for name, array in arrays.items()}


class StandIn:
    def __init__(self):
        from nvmath import CudaDataType
        from nvmath.bindings.cublas import ComputeType, Operation

        self.api = api = cublaslt.library().api
        self.compute, self.operations, self.searches, self.seen = ComputeType, Operation, 0, {}
        self.types = {
            CudaDataType[f"CUDA_R_{name}"]: dtype
            for name, dtype in zip(
                ("32F", "16F", "16BF", "8F_E4M3", "8F_E5M2"),
                (float32, float16, bfloat16, e4m3, e5m2),
                strict=True,
            )
        }
        devices.get = lambda ordinal: SimpleNamespace(name=f"card {ordinal}", hardware=None)
        api.create, api.matmul_algo_get_heuristic, api.matmul = lambda: 1, self.search, self.matmul

    def read(self, kind, descriptor, name):
        attribute = getattr(self.api, f"{kind.title().replace('_', '')}Attribute")[name]
        value = np.zeros(1, getattr(self.api, f"get_{kind}_attribute_dtype")(attribute))
        written = ctypes.c_size_t()
        getattr(self.api, f"{kind}_get_attribute")(
            descriptor, attribute, value.ctypes.data, value.nbytes, ctypes.addressof(written)
        )
        return value.item()

    def search(self, handle, operation, a, b, c, d, preference, limit, results, count):
        self.searches += 1
        for name in ("MAX_WORKSPACE_BYTES", "MIN_ALIGNMENT_A_BYTES", "MIN_ALIGNMENT_B_BYTES"):
            self.seen[name] = self.read("matmul_preference", preference, name)
        has_bias = self.read("matmul_desc", operation, "EPILOGUE") == self.api.Epilogue.BIAS
        assert bool(self.read("matmul_desc", operation, "BIAS_POINTER")) == has_bias
        ctypes.c_uint64.from_address(results).value = 0xA160
        ctypes.c_int.from_address(count).value = limit

    def matrix(self, address, layout):
        code, rows, cols, ld = (
            self.read("matrix_layout", layout, name) for name in ("TYPE", "ROWS", "COLS", "LD")
        )
        return view(address, self.types[code], cols, rows, ld).T

    def matmul(self, handle, operation, alpha, a, a_form, b, b_form, beta, c, c_form, d, *rest):
        d_form, algorithm, workspace, self.seen["workspace_bytes"], stream = rest
        assert (ctypes.c_uint64.from_address(algorithm).value, stream) == (0xA160, STREAM)

        def get(name):
            return self.read("matmul_desc", operation, name)

        def scalar(address):
            return ctypes.c_float.from_address(address).value if address else 1

        def factor(name, address, layout):
            x = self.matrix(address, layout).astype(float) * scalar(get(f"{name}_SCALE_POINTER"))
            return {self.operations.N: x, self.operations.T: x.T}[get(f"TRANS{name}")]

        result = scalar(alpha) * factor("A", a, a_form) @ factor("B", b, b_form)
        result += scalar(beta) * self.matrix(c, c_form).astype(float)
        if get("EPILOGUE") == self.api.Epilogue.BIAS:
            dtype = self.types[get("BIAS_DATA_TYPE")]
            result += view(get("BIAS_POINTER"), dtype, len(result), 1, 1).astype(float)
        self.matrix(d, d_form)[...] = result
        self.seen |= {name: get(name) for name in ("FAST_ACCUM", "COMPUTE_TYPE", "POINTER_MODE")}
        self.seen["workspace"] = workspace


def descriptors_mean_what_the_step_means():
    gpu = StandIn()
    for step in STEPS:
        run = cublaslt.bind(step, 0, SLOTS)
        calls = [(buffers(step, seed), buffers(step, seed)) for seed in range(2)]
        for (ours, addresses), (twins, twin_addresses) in [*calls, calls[0]]:
            run([addresses[name] for name in NAMES], STREAM)
            run_matmul(step, twin_addresses)
            np.testing.assert_array_equal(ours["d"], twins["d"])
        expected = {
            "MAX_WORKSPACE_BYTES": 1024,
            "MIN_ALIGNMENT_A_BYTES": step.b.align,
            "MIN_ALIGNMENT_B_BYTES": step.a.align,
            "FAST_ACCUM": step.fast_accumulation,
            "COMPUTE_TYPE": gpu.compute[f"COMPUTE_32F{'_FAST_TF32' * (step.a.dtype is float32)}"],
            "POINTER_MODE": gpu.api.PointerMode["DEVICE" if step.alpha else "HOST"],
            "workspace": -(-(addresses["workspace"] + 16) // 256) * 256,
            "workspace_bytes": 1024,
        }
        assert gpu.seen == expected, gpu.seen.items() ^ expected.items()


def searches_are_shared_and_descriptors_freed():
    gpu, calls = StandIn(), Counter()
    kinds = ("matmul_desc", "matrix_layout", "matmul_preference")
    for name in (f"{kind}_{verb}" for kind in kinds for verb in ("create", "destroy")):
        real = getattr(gpu.api, name)
        setattr(gpu.api, name, lambda *args, n=name, f=real: calls.update([n]) or f(*args))
    bound = [cublaslt.bind(FP8_STEP, 0, SLOTS) for _ in range(3)]
    assert gpu.searches == 1
    assert calls["matmul_desc_create"] - calls["matmul_desc_destroy"] == len(bound)
    del bound
    gc.collect()
    assert all(calls[f"{kind}_create"] == calls[f"{kind}_destroy"] > 0 for kind in kinds)


def failures_say_what_was_found():
    from nvmath.bindings import cublasLt as api

    with (
        mock.patch.object(api, "get_version", return_value=111103),
        pytest.raises(SetupError, match=r"found cuBLASLt 11.11.3 \(.*libcublasLt.*install"),
    ):
        cublaslt.bind(FP8_STEP, 0, SLOTS)
    with pytest.raises(SetupError, match="did not start on GPU 0"):
        cublaslt.bind(FP8_STEP, 0, SLOTS)
    real_search, real_matmul = api.matmul_algo_get_heuristic, api.matmul
    StandIn()
    api.create, api.matmul = lambda: 0, real_matmul  # the library itself rejects a null handle
    with pytest.raises(CudaError, match=r"failed on float8_e4m3fn x .* m=5 n=24 k=32"):
        cublaslt.bind(FP8_STEP, 0, SLOTS)([256] * len(NAMES), 0)
    for search, message in ((real_search, "refused"), (lambda *args: None, "has no algorithm")):
        api.matmul_algo_get_heuristic = search
        with pytest.raises(CudaError, match=message):
            cublaslt.bind(STEPS[1], 0, SLOTS)


@pytest.fixture(scope="module")
def stub_driver(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    source = 'extern "C" int cuDriverGetVersion(int* version) { *version = 13000; return 0; }'
    command = ["g++", "-shared", "-fPIC", "-xc++", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(command, input=source, text=True, check=True)
    return folder


@pytest.mark.skipif(not find_spec("nvmath"), reason="nvmath is not installed")
@pytest.mark.parametrize(
    "check",
    [
        descriptors_mean_what_the_step_means,
        searches_are_shared_and_descriptors_freed,
        failures_say_what_was_found,
    ],
)
def test_beside_a_stub_driver(stub_driver, check):
    search = os.pathsep.join(filter(None, [str(stub_driver), os.environ.get("LD_LIBRARY_PATH")]))
    program = f"from tests.runtime.test_cublaslt import {check.__name__} as check; check()"
    environment = os.environ | {"LD_LIBRARY_PATH": search}
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def test_a_missing_binding_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "nvmath.bindings", None)
    with pytest.raises(SetupError, match=r"nvmath.*install te-rtc\[cu12\]"):
        cublaslt.library.__wrapped__()


@pytest.mark.parametrize(
    ("step", "rule"),
    [
        (matmul(e5m2, e5m2, bfloat16), "types"),
        (matmul(float32, float32, bfloat16), "types"),
        (matmul(e4m3, e4m3, bfloat16, (True, False)), "TN"),
        (replace(FP8_STEP, k=24), "sizes must be aligned"),
        (replace(FP8_STEP, k=64), "too short"),
        (replace(FP8_STEP, bias=Pointer("bias", 2)), "misaligned"),
    ],
)
def test_the_numpy_twin_refuses_what_the_library_would(step, rule):
    _arrays, addresses = buffers(step, 0)
    with pytest.raises(Refused, match=rule):
        run_matmul(step, addresses)
