"""The CUDA driver: start-up, error checks and capture modes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from te_rtc.core.errors import CudaError, SetupError
from te_rtc.runtime import bindings

LEGACY_STREAMS = (0, 1)  # they cannot be captured


@cache
def api() -> Any:
    """cuda.bindings.driver, initialised."""
    cuda = bindings.load("driver")
    try:
        (status,) = cuda.cuInit(0)
    except RuntimeError as error:
        raise SetupError(
            "found no NVIDIA driver (libcuda); install one for CUDA 12 or later"
        ) from error
    if status:
        raise SetupError(
            f"the NVIDIA driver does not start ({status.name}); check nvidia-smi and "
            "CUDA_VISIBLE_DEVICES, and do not fork after CUDA has started"
        )
    return cuda


def check(result: tuple[Any, ...]) -> Any:
    """The value of a driver call, which returns (status, value) or (status,)."""
    if result[0]:
        _, text = bindings.load("driver").cuGetErrorString(result[0])
        raise CudaError(f"the CUDA driver reports {result[0].name}: {(text or b'').decode()}")
    return result[-1]


@contextmanager
def relaxed_capture() -> Iterator[None]:
    """Lets this thread load code and allocate while a stream is being captured into a graph."""
    cuda = api()
    relaxed = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    previous = check(cuda.cuThreadExchangeStreamCaptureMode(relaxed))
    try:
        yield
    finally:
        cuda.cuThreadExchangeStreamCaptureMode(previous)


def captured(enqueue: Callable[[int], object], stream: Any) -> Any:
    """An executable graph of what `enqueue` puts on `stream`. The caller destroys it."""
    cuda, graph = api(), None
    relaxed = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    check(cuda.cuStreamBeginCapture(stream, relaxed))
    try:
        try:
            enqueue(int(stream))
        finally:
            graph = check(cuda.cuStreamEndCapture(stream))
        return check(cuda.cuGraphInstantiate(graph, 0))
    finally:
        if graph is not None:
            cuda.cuGraphDestroy(graph)
