"""Runs Matmul steps on cuBLASLt, which is loaded when the first one is planned."""

import ctypes
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cache, lru_cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple

from te_rtc.core import dtypes
from te_rtc.core.errors import CudaError, SetupError
from te_rtc.core.gpu import Gpu
from te_rtc.core.libraries import MIN_CUBLASLT, Version, dotted
from te_rtc.core.matmul import BETA_OFFSET, WORKSPACE_ALIGN, Matmul, Problem
from te_rtc.core.pointer import Pointer
from te_rtc.runtime import bindings, driver, stopwatch
from te_rtc.runtime.algorithms import Choice, requests
from te_rtc.runtime.arguments import POINTER_BYTES
from te_rtc.runtime.heuristic import Algorithm, Heuristic
from te_rtc.runtime.matmul_descriptors import operation_pointers

if TYPE_CHECKING:
    from te_rtc.runtime.devices import Context

_MOST_PROBLEMS = 32768  # whose descriptors and algorithms are kept: some dozen to a token count
_WHEELS = {12: "nvidia-cublas-cu12", 13: "nvidia-cublas"}
_INSTALL = "install te-rtc[cu12] or te-rtc[cu13], whichever suits your PyTorch or JAX"

_ZERO, _ONE = ctypes.c_float(0), ctypes.c_float(1)


class Library(NamedTuple):
    api: Any  # the module nvmath.bindings.cublasLt
    version: Version
    path: str

    def __str__(self) -> str:
        return f"cuBLASLt {dotted(self.version)} ({self.path})"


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
    if found.version < MIN_CUBLASLT:
        raise SetupError(f"found {found}, but gemm needs {dotted(MIN_CUBLASLT)}; {_INSTALL}")
    return found


def loaded_version() -> Version | None:
    """The library's version, or None if nothing has loaded it yet."""
    return library().version if library.cache_info().currsize else None


def likely_version() -> Version | None:
    """The loaded library's, else the installed wheel's, else None. Needs no driver."""
    return loaded_version() or _wheel_version()


@cache
def _wheel_version() -> Version | None:
    from importlib import metadata  # slow to import, and seldom needed

    with suppress(SetupError, KeyError, metadata.PackageNotFoundError):
        numbers = metadata.version(_WHEELS[bindings.major_version()]).split(".")[:3]
        return tuple(map(int, numbers))
    return None


@cache
def _session(context: "Context") -> tuple[int, Gpu]:
    """A handle, which threads and streams may share, and the hardware with this library."""
    found = library()
    try:
        return int(found.api.create()), replace(context.device.hardware, cublaslt=found.version)
    except found.api.cuBLASLtError as error:
        raise SetupError(
            f"{found} did not start on GPU {context.device.ordinal}: {error}; "
            f"if it is for a newer CUDA than the driver, {_INSTALL}"
        ) from error


@lru_cache(maxsize=_MOST_PROBLEMS)
def choice(problem: Problem, context: "Context") -> Choice | None:
    """The problem's algorithm, or None if the library has no sound one.

    The context must be current.
    """
    found = library()
    try:
        heuristic = Heuristic(found.api, *_session(context), problem)
        first = heuristic.first()
        return None if first is None else Choice(heuristic, first, context.device.name)
    except found.api.cuBLASLtError as error:
        raise CudaError(f"{found} failed to choose an algorithm for {problem}: {error}") from error


def refusal(problem: Problem) -> CudaError:
    return CudaError(f"{library()} has no algorithm for {problem}")


def bind(
    step: Matmul, context: "Context", slots: Mapping[str, int]
) -> Callable[[list[int], int], None]:
    """A function of (addresses, stream) that enqueues `step`, for one thread at a time.

    A buffer's address is addresses[slots[its name]]. The context must be current.
    """
    problem = step.problem
    if (chosen := choice(problem, context)) is None:
        raise refusal(problem)
    if step.warning:
        warnings.warn(step.warning, RuntimeWarning, stacklevel=1)
    api, (handle, _) = library().api, _session(context)
    matmul, set_attribute = api.matmul, api.matmul_desc_set_attribute
    operation, layouts = chosen.heuristic.take_operation(), chosen.heuristic.layouts

    def locate(pointer: Pointer) -> tuple[int, int]:
        return slots[pointer.buffer], pointer.offset

    a_slot, a_offset = locate(step.a.pointer)
    b_slot, b_offset = locate(step.b.pointer)
    d_slot, d_offset = locate(step.d)
    c_at = locate(step.c) if step.c else None
    workspace_slot, workspace_offset = locate(step.workspace + (WORKSPACE_ALIGN - 1))
    alpha_at = locate(step.alpha) if step.alpha else None
    on_host = ctypes.addressof(_ONE), ctypes.addressof(_ONE if step.accumulate else _ZERO)
    has_c, workspace_bytes = step.dtype not in dtypes.FP8, step.workspace_bytes
    # Each cell holds the address that the descriptor was last given.
    cells = [
        (attribute, *locate(pointer), cell := ctypes.c_uint64(), ctypes.addressof(cell))
        for attribute, pointer in operation_pointers(api, step).items()
    ]

    def enqueue(addresses: list[int], d: int, algorithm: Algorithm, stream: int) -> None:
        if alpha_at:
            alpha = addresses[alpha_at[0]] + alpha_at[1]
            beta = alpha + BETA_OFFSET
        else:
            alpha, beta = on_host
        c = addresses[c_at[0]] + c_at[1] if c_at else d
        try:
            matmul(
                handle,
                operation.handle,
                alpha,
                addresses[b_slot] + b_offset,
                layouts.b,
                addresses[a_slot] + a_offset,
                layouts.a,
                beta,
                c if has_c else 0,
                layouts.c,
                d,
                layouts.d,
                ctypes.addressof(algorithm),
                (addresses[workspace_slot] + workspace_offset) & -WORKSPACE_ALIGN,
                workspace_bytes,
                stream,
            )
        except api.cuBLASLtError as error:
            raise CudaError(f"{library()} failed on {problem}: {error}") from error

    def requested(addresses: list[int], d: int, stream: int) -> Algorithm:
        """Timing uses the call's own data. Only a d that is added to would be spoilt by it."""
        request = requests[-1:]  # another thread may be ending it
        if request == ["fastest"] and not chosen.timed and not stopwatch.is_capturing(stream):
            with driver.relaxed_capture(), ExitStack() as stack:
                if step.accumulate and not step.c:
                    nbytes = step.batch * step.m * problem.d_pitch * step.dtype.size
                    d = stack.enter_context(stopwatch.spare_memory(nbytes, stream))
                chosen.time(partial(enqueue, addresses, d), stream)
        return chosen.first if request == ["first"] else chosen.current

    def run(addresses: list[int], stream: int) -> None:
        for attribute, slot, offset, cell, cell_address in cells:
            address = addresses[slot] + offset
            if address != cell.value:
                cell.value = address
                set_attribute(operation.handle, attribute, cell_address, POINTER_BYTES)
        d = addresses[d_slot] + d_offset
        algorithm = requested(addresses, d, stream) if requests else chosen.current
        enqueue(addresses, d, algorithm, stream)

    return run
