"""Runs Matmul steps on cuBLASLt, which is loaded when the first one is bound.

cuBLASLt is column-major, so it sees a row-major d = a @ b.T as d.T = b @ a.T: its A is our b, its B
is our a, and its m is our n.
"""

import ctypes
import weakref
from collections.abc import Callable, Mapping
from functools import cache, lru_cache
from typing import Any, NamedTuple

from te_rtc.core import dtypes
from te_rtc.core.errors import CudaError, SetupError
from te_rtc.core.matmul import BETA_OFFSET, WORKSPACE_ALIGN, Factor, Matmul, bias_dtype
from te_rtc.core.pointer import Pointer
from te_rtc.core.spec import VECTOR_BYTES

MIN_VERSION = (12, 2, 0)  # FP8 on both Ada and Hopper
_INSTALL = "install te-rtc[cu12] or te-rtc[cu13], whichever suits the driver"

# cudaDataType_t, cublasComputeType_t and cublasOperation_t, which the cuBLASLt binding lacks.
_DATA_TYPES = {
    dtypes.float32: 0,
    dtypes.float16: 2,
    dtypes.bfloat16: 14,
    dtypes.e4m3: 28,
    dtypes.e5m2: 29,
}
_COMPUTE_32F, _COMPUTE_32F_FAST_TF32 = 68, 77
_OP_N, _OP_T = 0, 1

_ZERO, _ONE = ctypes.c_float(0), ctypes.c_float(1)


class Library(NamedTuple):
    api: Any  # the module nvmath.bindings.cublasLt
    version: tuple[int, int, int]
    path: str

    def __str__(self) -> str:
        return f"cuBLASLt {_dotted(self.version)} ({self.path})"


def _dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


@cache
def library() -> Library:
    """The libcublasLt that a framework has already loaded, else the installed one."""
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib
        from nvmath.bindings import cublasLt

        path = load_nvidia_dynamic_lib("cublasLt").abs_path  # the binding finds the same one
        number = cublasLt.get_version()
    except Exception as error:  # the binding's own errors have no narrower base
        raise SetupError(f"gemm needs cuBLASLt, which did not load: {error}; {_INSTALL}") from error
    found = Library(cublasLt, (number // 10000, number // 100 % 100, number % 100), path)
    if found.version < MIN_VERSION:
        raise SetupError(f"found {found}, but gemm needs {_dotted(MIN_VERSION)}; {_INSTALL}")
    return found


@cache
def _handle(ordinal: int) -> int:
    """Made in the current context and kept for good. Threads and streams may share a handle."""
    found = library()
    try:
        return int(found.api.create())
    except found.api.cuBLASLtError as error:
        raise SetupError(
            f"{found} did not start on GPU {ordinal}: {error}; "
            f"if it is for a newer CUDA than the driver, {_INSTALL}"
        ) from error


def _set(setter: Callable[..., None], target: int, attribute: int, value: Any) -> None:
    setter(target, attribute, ctypes.addressof(value), ctypes.sizeof(value))


def _describe(step: Matmul) -> str:
    return f"{step.a.dtype} x {step.b.dtype} -> {step.dtype}, m={step.m} n={step.n} k={step.k}"


class _Problem:
    """cuBLASLt's descriptors of one step. They are freed with this object."""

    def __init__(self, step: Matmul) -> None:
        self.api = api = library().api
        compute = _COMPUTE_32F_FAST_TF32 if step.a.dtype is dtypes.float32 else _COMPUTE_32F
        self.operation = self._own(
            api.matmul_desc_create(compute, _DATA_TYPES[dtypes.float32]), api.matmul_desc_destroy
        )
        self.a = self._factor(step.a, step.m, step.k)
        self.b = self._factor(step.b, step.n, step.k)
        self.d = self._layout(step.dtype, step.n, step.m, step.n)

        name = api.MatmulDescAttribute
        self.set(name.TRANSA, ctypes.c_int32(_OP_T if step.b.k_contiguous else _OP_N))
        self.set(name.TRANSB, ctypes.c_int32(_OP_N if step.a.k_contiguous else _OP_T))
        if step.fast_accumulation:
            self.set(name.FAST_ACCUM, ctypes.c_int8(1))
        if step.alpha:
            self.set(name.POINTER_MODE, ctypes.c_int32(api.PointerMode.DEVICE))
        if step.bias:
            bias_type = _DATA_TYPES[bias_dtype(step.a.dtype, step.dtype)]
            self.set(name.EPILOGUE, ctypes.c_uint32(api.Epilogue.BIAS))
            self.set(name.BIAS_DATA_TYPE, ctypes.c_int32(bias_type))

        pointers = (
            (name.A_SCALE_POINTER, step.b.scale),
            (name.B_SCALE_POINTER, step.a.scale),
            (name.BIAS_POINTER, step.bias),
        )
        # The addresses that go into the descriptor rather than into the call.
        self.pointers = {int(attribute): pointer for attribute, pointer in pointers if pointer}

    def set(self, attribute: int, value: Any) -> None:
        _set(self.api.matmul_desc_set_attribute, self.operation, attribute, value)

    def _own(self, descriptor: int, destroy: Callable[[int], None]) -> int:
        weakref.finalize(self, destroy, descriptor).atexit = False  # exit handlers may yet run us
        return descriptor

    def _layout(self, dtype: dtypes.DType, contiguous: int, strided: int, pitch: int) -> int:
        layout = self.api.matrix_layout_create(_DATA_TYPES[dtype], contiguous, strided, pitch)
        return self._own(layout, self.api.matrix_layout_destroy)

    def _factor(self, factor: Factor, rows: int, k: int) -> int:
        contiguous, strided = (k, rows) if factor.k_contiguous else (rows, k)
        return self._layout(factor.dtype, contiguous, strided, factor.pitch)


@lru_cache(maxsize=4096)
def _algorithm(step: Matmul, ordinal: int) -> Any:
    """The heuristic's first choice: a result struct, which begins with the algorithm."""
    problem = _Problem(step)
    api = problem.api
    for attribute in problem.pointers:
        problem.set(attribute, ctypes.c_void_p(VECTOR_BYTES))  # only its alignment is read
    name = api.MatmulPreferenceAttribute
    wishes = {
        name.MAX_WORKSPACE_BYTES: ctypes.c_uint64(step.workspace_bytes),
        # The other schemes would round the parts of a split sum to the result's type.
        name.REDUCTION_SCHEME_MASK: ctypes.c_uint32(api.ReductionScheme.COMPUTE_TYPE),
        name.MIN_ALIGNMENT_A_BYTES: ctypes.c_uint32(step.b.align),
        name.MIN_ALIGNMENT_B_BYTES: ctypes.c_uint32(step.a.align),
        name.MIN_ALIGNMENT_C_BYTES: ctypes.c_uint32(VECTOR_BYTES),
        name.MIN_ALIGNMENT_D_BYTES: ctypes.c_uint32(VECTOR_BYTES),
    }
    result, count = api.MatmulHeuristicResult(), ctypes.c_int(0)
    preference = api.matmul_preference_create()
    try:
        for attribute, value in wishes.items():
            _set(api.matmul_preference_set_attribute, preference, attribute, value)
        layouts = problem.b, problem.a, problem.d, problem.d
        answer = result.ptr, ctypes.addressof(count)
        api.matmul_algo_get_heuristic(
            _handle(ordinal), problem.operation, *layouts, preference, 1, *answer
        )
    except api.cuBLASLtError as error:
        raise CudaError(f"{library()} refused {_describe(step)}: {error}") from error
    finally:
        api.matmul_preference_destroy(preference)
    if not count.value:
        raise CudaError(f"{library()} has no algorithm for {_describe(step)}")
    return result


def bind(step: Matmul, ordinal: int, slots: Mapping[str, int]) -> Callable[[list[int], int], None]:
    """A function of (addresses, stream) that enqueues `step`, for one thread at a time.

    A buffer's address is addresses[slots[its name]]. The GPU's context must be current.
    """
    problem, algorithm, handle = _Problem(step), _algorithm(step, ordinal), _handle(ordinal)
    api, algorithm_address = problem.api, algorithm.ptr
    matmul, set_attribute = api.matmul, api.matmul_desc_set_attribute

    def locate(pointer: Pointer) -> tuple[int, int]:
        return slots[pointer.buffer], pointer.offset

    a_slot, a_offset = locate(step.a.pointer)
    b_slot, b_offset = locate(step.b.pointer)
    d_slot, d_offset = locate(step.d)
    workspace_slot, workspace_offset = locate(step.workspace + (WORKSPACE_ALIGN - 1))
    alpha_at = locate(step.alpha) if step.alpha else None
    on_host = ctypes.addressof(_ONE), ctypes.addressof(_ONE if step.accumulate else _ZERO)
    # Each cell holds the address that the descriptor was last given.
    cells = [(name, *locate(at), ctypes.c_void_p()) for name, at in problem.pointers.items()]

    def run(addresses: list[int], stream: int, _keep_alive: object = algorithm) -> None:
        for attribute, slot, offset, cell in cells:
            address = addresses[slot] + offset
            if address != cell.value:
                cell.value = address
                _set(set_attribute, problem.operation, attribute, cell)
        if alpha_at:
            alpha = addresses[alpha_at[0]] + alpha_at[1]
            beta = alpha + BETA_OFFSET
        else:
            alpha, beta = on_host
        d = addresses[d_slot] + d_offset
        try:
            matmul(
                handle,
                problem.operation,
                alpha,
                addresses[b_slot] + b_offset,
                problem.b,
                addresses[a_slot] + a_offset,
                problem.a,
                beta,
                d,
                problem.d,
                d,
                problem.d,
                algorithm_address,
                (addresses[workspace_slot] + workspace_offset) & -WORKSPACE_ALIGN,
                step.workspace_bytes,
                stream,
            )
        except api.cuBLASLtError as error:
            raise CudaError(f"{library()} failed on {_describe(step)}: {error}") from error

    return run
