"""Our calls into the real cuBLASLt, with no GPU.

The binding loads only beside a driver, so each check runs in a process of its own with a stub for
one. Descriptors are real. The three calls that need a GPU are stood in for: they read the
descriptors back from the library, and multiply host memory by its column-major rules.
"""

import ctypes
import os
import subprocess
import sys
from collections import Counter
from contextlib import nullcontext
from dataclasses import replace
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from te_rtc.core.dtypes import bfloat16, e4m3, e5m2, e8m0, float16, float32
from te_rtc.core.errors import CudaError, SetupError
from te_rtc.core.gpu import ARCHITECTURES
from te_rtc.core.libraries import CublasFault
from te_rtc.core.matmul import BETA_OFFSET, Epilogue, Factor, Matmul
from te_rtc.core.pointer import Pointer
from te_rtc.runtime import algorithms, cache, cublaslt, driver, stopwatch
from te_rtc.runtime.devices import Context
from te_rtc.runtime.heuristic import ALGORITHM, config_of
from te_rtc.runtime.matmul_descriptors import set_attribute
from tests.emulator.matmul import (
    MXFP8,
    ROWS,
    SQUARES,
    Refused,
    gelu,
    run_matmul,
    scale_positions,
    view,
)

ROOT = Path(__file__).parents[2]
HOPPER = ARCHITECTURES[90]
STREAM = 0x7F00_0000_1230
FIRST, UNRUNNABLE = 0xA160, 0xA161  # the stand-in's algorithms count up from here
NAMES = (*"abcdx", "a_scale", "b_scale", "bias", "alpha", "workspace", "d_scale", "amax")
MODES = {MXFP8: "VEC32_UE8M0", ROWS: "VEC128_32F", SQUARES: "BLK128x128_32F"}
SLOTS = {name: slot for slot, name in enumerate(NAMES)}


def matmul(a, b, d, k_contiguous=(True, True), blocks=(None, None), **options):
    sides = zip("ab", (a, b), k_contiguous, (48, 64), blocks, (512, 0), strict=True)
    factors = [
        Factor(
            Pointer(name, 16),
            dtype,
            rowwise,
            pitch,
            16,
            Pointer(f"{name}_scale"),
            block,
            step,
            MODES.get(block),
        )
        if dtype.size == 1
        else Factor(
            Pointer(name, 8), dtype, rowwise, pitch, 8 if name == "a" else 4, batch_stride=step
        )
        for name, dtype, rowwise, pitch, block, step in sides
    ]
    return Matmul(8, 48, 32, *factors, Pointer("d"), d, Pointer("workspace", 16), 1024, **options)


BF16 = (bfloat16,) * 3
FP8_STEP = matmul(e4m3, e5m2, float32, bias=Pointer("bias"), fast_accumulation=True)
STEPS = [
    FP8_STEP,
    matmul(e5m2, e4m3, float32, accumulate=True),
    matmul(e4m3, e4m3, float32, accumulate=True, c=Pointer("c", 32)),
    matmul(*BF16, accumulate=True, c=Pointer("c"), bias=Pointer("bias")),
    matmul(e4m3, e4m3, float16, bias=Pointer("bias")),
    matmul(bfloat16, bfloat16, bfloat16, (True, False), alpha=Pointer("alpha")),
    matmul(float16, float16, float32, (False, True), bias=Pointer("bias")),
    matmul(float32, float32, float32, (False, False)),
    matmul(e4m3, e5m2, bfloat16, blocks=(ROWS, SQUARES), bias=Pointer("bias")),
    matmul(e4m3, e4m3, float32, blocks=(SQUARES, ROWS), accumulate=True),
    matmul(e4m3, e4m3, bfloat16, (False, True), (MXFP8, MXFP8)),
    matmul(e5m2, e4m3, e5m2, d_scale=Pointer("d_scale"), amax=Pointer("amax")),
    matmul(*BF16, batch=3, bias=Pointer("bias")),
    matmul(*BF16, epilogue=Epilogue.GELU, gelu_input=Pointer("x")),
    matmul(*BF16, epilogue=Epilogue.GELU, gelu_input=Pointer("x"), bias=Pointer("bias")),
    matmul(*BF16, epilogue=Epilogue.DGELU, gelu_input=Pointer("x")),
    matmul(*BF16, epilogue=Epilogue.DGELU, gelu_input=Pointer("x"), dbias=Pointer("bias")),
    matmul(*BF16, (False, False), epilogue=Epilogue.SUM_A, dbias=Pointer("bias")),
    matmul(*BF16, (False, False), epilogue=Epilogue.SUM_B, dbias=Pointer("bias")),
]


def buffers(step, seed):
    rng = np.random.default_rng(seed)
    bias = bfloat16 if step is FP8_STEP else step.dtype
    types = {"a": step.a.dtype, "b": step.b.dtype, "bias": bias} | dict.fromkeys("cdx", step.dtype)
    if step.a.block == MXFP8:
        types |= {"a_scale": e8m0, "b_scale": e8m0}
    arrays = {n: rng.integers(1, 8, 4096).astype(types.get(n, float32).numpy) for n in NAMES}
    arrays["alpha"][BETA_OFFSET // 4] = 0
    return arrays, {name: array.ctypes.data for name, array in arrays.items()}


@lru_cache
def context_on(ordinal):
    return Context(SimpleNamespace(ordinal=ordinal, name=f"card {ordinal}", hardware=HOPPER), None)


def forget():
    for cached in cublaslt.choice, cublaslt._session, algorithms._stored_keys:
        cached.cache_clear()


class StandIn:
    def __init__(self):
        from nvmath import CudaDataType
        from nvmath.bindings.cublas import ComputeType, Operation

        self.api = api = cublaslt.library().api
        self.compute, self.operations, self.searches, self.seen = ComputeType, Operation, 0, {}
        self.algorithms = []  # that have run
        self.types = {
            CudaDataType[f"CUDA_R_{name}"]: dtype
            for name, dtype in zip(
                ("32F", "16F", "16BF", "8F_E4M3", "8F_E5M2"),
                (float32, float16, bfloat16, e4m3, e5m2),
                strict=True,
            )
        }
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
        epilogue = self.api.Epilogue(self.read("matmul_desc", operation, "EPILOGUE")).name
        has_vector = "BIAS" in epilogue or "BGRAD" in epilogue
        assert bool(self.read("matmul_desc", operation, "BIAS_POINTER")) == has_vector
        for rank in range(limit):
            ctypes.c_uint64.from_address(results + 96 * rank).value = FIRST + rank
        ctypes.c_int.from_address(count).value = limit

    def matrix(self, address, layout, index):
        names = "TYPE", "ROWS", "COLS", "LD", "STRIDED_BATCH_OFFSET"
        code, rows, cols, ld, stride = (self.read("matrix_layout", layout, name) for name in names)
        dtype = self.types[code]
        return view(address + index * stride * dtype.size, dtype, cols, rows, ld).T

    def matmul(self, handle, operation, alpha, a, a_form, b, b_form, beta, c, c_form, d, *rest):
        d_form, algorithm, workspace, self.seen["workspace_bytes"], stream = rest
        self.algorithms.append(ctypes.c_uint64.from_address(algorithm).value)
        assert self.algorithms[-1] >= FIRST
        assert stream == STREAM
        if self.algorithms[-1] == UNRUNNABLE:
            raise self.api.cuBLASLtError(15)

        def get(name):
            return self.read("matmul_desc", operation, name)

        def scalar(address):
            return ctypes.c_float.from_address(address).value if address else 1

        def factor(name, x):
            """With k along its rows."""
            x = x.T if (get(f"TRANS{name}") == self.operations.T) == (name == "A") else x
            mode, scales = (
                self.api.MatmulMatrixScale(get(f"{name}_SCALE_MODE")),
                get(f"{name}_SCALE_POINTER"),
            )
            if block := {"VEC32_UE8M0": MXFP8, "VEC128_32F": ROWS, "BLK128x128_32F": SQUARES}.get(
                mode.name
            ):
                positions, count = scale_positions(block, *x.shape)
                stored = view(scales, e8m0 if block == MXFP8 else float32, 1, count, count)
                return x.astype(float) * stored[0, positions].astype(float)
            return x.astype(float) * scalar(scales)

        def vector(length):
            return view(get("BIAS_POINTER"), self.types[get("BIAS_DATA_TYPE")], length, 1, 1)

        forms, epilogue = (a_form, b_form, c_form, d_form), self.api.Epilogue(get("EPILOGUE")).name
        (batch,) = {self.read("matrix_layout", form, "BATCH_COUNT") for form in forms}
        assert self.types[self.read("matrix_layout", c_form, "TYPE")].size > 1
        for i in range(batch):
            x, y = factor("A", self.matrix(a, a_form, i)), factor("B", self.matrix(b, b_form, i))
            z, target = scalar(alpha) * x @ y.T, self.matrix(d, d_form, i)
            if scalar(beta):
                z += scalar(beta) * self.matrix(c, c_form, i).astype(float)
            if "BIAS" in epilogue:
                z += vector(len(z)).astype(float)
            if "GELU" in epilogue:
                aux = view(
                    get("EPILOGUE_AUX_POINTER"), bfloat16, *z.T.shape, get("EPILOGUE_AUX_LD")
                ).T
                if "DGELU" in epilogue:
                    z *= gelu(aux.astype(float))[1]
                else:
                    aux[...], z = z, gelu(z)[0]
            if (summed := {"DGELU_BGRAD": z, "BGRADA": x, "BGRADB": y}.get(epilogue)) is not None:
                vector(len(summed))[:, 0] = summed.sum(1)
            if get("AMAX_D_POINTER"):
                ctypes.c_float.from_address(get("AMAX_D_POINTER")).value = np.abs(z).max()
                z = np.minimum(z * scalar(get("D_SCALE_POINTER")), e5m2.max)
            target[...] = z.astype(np.float32)
        self.seen |= {name: get(name) for name in ("FAST_ACCUM", "COMPUTE_TYPE", "POINTER_MODE")}
        self.seen["workspace"] = workspace


def descriptors_mean_what_the_step_means():
    gpu = StandIn()
    for step in STEPS:
        run = cublaslt.bind(step, context_on(0), SLOTS)
        calls = [(buffers(step, seed), buffers(step, seed)) for seed in range(2)]
        for (ours, addresses), (twins, twin_addresses) in [*calls, calls[0]]:
            run([addresses[name] for name in NAMES], STREAM)
            run_matmul(step, twin_addresses, 100 if step.a.block == MXFP8 else 90)
            for name in NAMES:
                assert ours[name].tobytes() == twins[name].tobytes(), (name, step)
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
    kinds = ("matmul_desc", "matrix_layout")
    for name in (f"{kind}_{verb}" for kind in kinds for verb in ("create", "destroy")):
        real = getattr(gpu.api, name)
        setattr(gpu.api, name, lambda *args, n=name, f=real: calls.update([n]) or f(*args))
    bound = [cublaslt.bind(FP8_STEP, context_on(0), SLOTS) for _ in range(3)]
    assert gpu.searches == 1
    assert calls == {"matmul_desc_create": len(bound), "matrix_layout_create": 3}
    del bound
    forget()
    assert all(calls[f"{kind}_create"] == calls[f"{kind}_destroy"] > 0 for kind in kinds)


def failures_say_what_was_found():
    from nvmath.bindings import cublasLt as api

    with (
        mock.patch.object(api, "get_version", return_value=111103),
        pytest.raises(SetupError, match=r"found cuBLASLt 11.11.3 \(.*libcublasLt.*install"),
    ):
        cublaslt.bind(FP8_STEP, context_on(0), SLOTS)
    with pytest.raises(SetupError, match="did not start on GPU 0"):
        cublaslt.bind(FP8_STEP, context_on(0), SLOTS)
    real_search, real_matmul = api.matmul_algo_get_heuristic, api.matmul
    StandIn()
    api.create, api.matmul = lambda: 0, real_matmul  # the library itself rejects a null handle
    with pytest.raises(CudaError, match=r"failed on float8_e4m3fn x .* m=8 n=48 k=32"):
        cublaslt.bind(FP8_STEP, context_on(0), SLOTS)([256] * len(NAMES), 0)
    for search, message in (
        (real_search, "failed to choose"),
        (lambda *args: None, "has no algorithm"),
    ):
        api.matmul_algo_get_heuristic = search
        with pytest.raises(CudaError, match=message):
            cublaslt.bind(STEPS[1], context_on(0), SLOTS)


def the_fastest_algorithm_is_timed_once_and_kept():
    gpu, timings, spare = StandIn(), [], np.zeros(4096, np.float32)
    step = matmul(e5m2, e4m3, float32, accumulate=True)

    def milliseconds(enqueuers, stream):
        timings.append(len(enqueuers))
        for enqueue in enqueuers:
            enqueue(stream)
        return [
            1 if algorithm == FIRST + 3 else 2 for algorithm in gpu.algorithms[-len(enqueuers) :]
        ]

    def algorithm_of(run):
        (ours, addresses), (twins, twin_addresses) = buffers(step, 0), buffers(step, 0)
        run([addresses[name] for name in NAMES], STREAM)
        run_matmul(step, twin_addresses)
        np.testing.assert_array_equal(ours["d"], twins["d"])
        return gpu.algorithms[-1] - FIRST

    def bound_afresh(ordinal=0):
        forget()
        return cublaslt.bind(step, context_on(ordinal), SLOTS)

    stopwatch.milliseconds, driver.relaxed_capture = milliseconds, nullcontext
    stopwatch.spare_memory = lambda nbytes, stream: nullcontext(spare.ctypes.data)
    run, twin = cublaslt.bind(step, context_on(0), SLOTS), cublaslt.bind(step, context_on(0), SLOTS)
    assert algorithm_of(run) == 0
    with algorithms.gemm_algorithm("fastest"):
        stopwatch.is_capturing = lambda stream: True
        assert (algorithm_of(run), timings) == (0, [])
        stopwatch.is_capturing = lambda stream: False
        assert algorithm_of(run) == algorithm_of(run) == algorithm_of(bound_afresh()) == 3
        with algorithms.gemm_algorithm("first"):
            assert algorithm_of(run) == 0
    assert timings == [11], "of 12 candidates, one is refused"
    assert algorithm_of(run) == algorithm_of(twin) == algorithm_of(bound_afresh()) == 3

    assert algorithm_of(bound_afresh(ordinal=1)) == 0, "another card"
    newer = cublaslt.library()._replace(version=(99, 0, 0))
    with mock.patch.object(cublaslt, "library", return_value=newer):
        assert algorithm_of(bound_afresh()) == 0
    (entry,) = cache.Settings.now().folder.iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert algorithm_of(bound_afresh()) == 0


def a_faulty_split_is_never_run():
    gpu, proposals, ran, checks = StandIn(), [], [], []
    api, name = gpu.api, gpu.api.MatmulAlgoConfigAttribute

    def search(*args):
        limit, results, count = args[-3:]
        for rank, (algorithm, splits) in enumerate(proposals[:limit]):
            ctypes.c_int32.from_address(address := results + 96 * rank).value = algorithm
            for attribute, value in (name.SPLITK_NUM, splits), (name.STAGES_ID, 35):
                setter = api.matmul_algo_config_set_attribute
                set_attribute(setter, address, attribute, ctypes.c_int32(value))
        ctypes.c_int.from_address(count).value = len(proposals[:limit])

    def check(*args):
        if checks and checks.pop() == "refuse":
            raise api.cuBLASLtError(15)

    def record(*args):
        ran.append(config_of(api, ALGORITHM.from_address(args[12]))[:2])

    def chosen(*proposed, version=(13, 1, 0), pitch=64):
        proposals[:], step = proposed, replace(matmul(*BF16, (False, False)), k=3073)
        step = replace(step, a=replace(step.a, pitch=pitch))
        forget()
        found = cublaslt.library()._replace(version=version)
        with mock.patch.object(cublaslt, "library", return_value=found):
            cublaslt.bind(step, context_on(0), SLOTS)([256] * len(NAMES), STREAM)
        return ran[-1]

    api.matmul_algo_get_heuristic, api.matmul_algo_check, api.matmul = search, check, record
    assert chosen((66, 12)) == (66, 10)
    assert chosen((66, 5)) == (66, 5)
    assert chosen((21, 12)) == (21, 12)
    assert chosen((66, 12), version=(13, 8, 0)) == (66, 12)
    assert chosen((66, 1), (21, 1), pitch=1 << 30) == (21, 1)
    checks[:] = ["refuse"] * 2
    assert chosen((66, 12), (21, 4)) == (21, 4)

    stopwatch.is_capturing, driver.relaxed_capture = lambda stream: False, nullcontext
    stopwatch.milliseconds = lambda enqueuers, stream: [2, 1]
    with algorithms.gemm_algorithm("fastest"):
        with mock.patch.object(CublasFault.SPLIT_K, "since", (99,)):
            assert chosen((21, 1), (66, 12)) == (66, 12), "stored before the fault was known"
        assert chosen((21, 1)) == (66, 10)
        ran.clear()
        assert chosen((21, 1), (66, 12), version=(13, 2, 0)) == (66, 10)
        assert (66, 12) not in ran


def a_new_problem_does_not_look_at_the_disk():
    StandIn()
    cublaslt.bind(FP8_STEP, context_on(0), SLOTS)
    with mock.patch.object(cache.Settings, "now", side_effect=AssertionError):
        cublaslt.bind(replace(FP8_STEP, m=9), context_on(0), SLOTS)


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
        the_fastest_algorithm_is_timed_once_and_kept,
        a_faulty_split_is_never_run,
        a_new_problem_does_not_look_at_the_disk,
    ],
)
def test_beside_a_stub_driver(stub_driver, check, tmp_path):
    search = os.pathsep.join(filter(None, [str(stub_driver), os.environ.get("LD_LIBRARY_PATH")]))
    program = f"from tests.runtime.test_cublaslt import {check.__name__} as check; check()"
    environment = os.environ | {"LD_LIBRARY_PATH": search, "TE_RTC_CACHE_DIR": str(tmp_path)}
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
        (matmul(e4m3, e4m3, bfloat16, blocks=(SQUARES, SQUARES)), "no such scales"),
        (matmul(e4m3, e4m3, bfloat16, blocks=(MXFP8, MXFP8)), "no such scales"),
        (matmul(e4m3, e4m3, bfloat16, blocks=(ROWS, ROWS), fast_accumulation=True), "no fast"),
        (replace(matmul(e4m3, e4m3, bfloat16, blocks=(ROWS, ROWS)), m=5), "whole 8s"),
        (matmul(e4m3, e4m3, e4m3, blocks=(ROWS, ROWS)), "no FP8 result"),
        (matmul(e4m3, e4m3, e5m2), "types"),
        (matmul(*BF16, amax=Pointer("amax")), "only an FP8 result"),
        (matmul(*BF16, epilogue=Epilogue.SUM_A, dbias=Pointer("bias")), "k strided"),
    ],
)
def test_the_numpy_twin_refuses_what_the_library_would(step, rule):
    _arrays, addresses = buffers(step, 0)
    with pytest.raises(Refused, match=rule):
        run_matmul(step, addresses)
