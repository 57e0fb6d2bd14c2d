"""Times a few alternatives on the GPU, with the host's launch cost left out."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from te_rtc.runtime import driver
from te_rtc.runtime.driver import check

_CALLS = 4  # in one graph
_ROUNDS = 7


def is_capturing(stream: int) -> bool:
    return bool(check(driver.api().cuStreamIsCapturing(stream)))


@contextmanager
def spare_memory(nbytes: int, stream: int) -> Iterator[int]:
    """The address of zeros for work on `stream`, which is waited for before they are freed."""
    cuda = driver.api()
    memory = check(cuda.cuMemAlloc(nbytes))
    try:
        check(cuda.cuMemsetD8Async(memory, 0, nbytes, stream))
        yield int(memory)
    finally:
        cuda.cuStreamSynchronize(stream)
        cuda.cuMemFree(memory)


def milliseconds(enqueuers: Sequence[Callable[[int], object]], stream: int) -> list[float]:
    """The median time of what each one enqueues on the stream that it is given. Waits for `stream`.

    They take turns, back and forth, so that clocks and heat treat them alike.
    """
    cuda = driver.api()
    with ExitStack() as stack:

        def own(handle: Any, destroy: Callable[[Any], object]) -> Any:
            stack.callback(destroy, handle)
            return handle

        def mark() -> Any:
            event = own(check(cuda.cuEventCreate(0)), cuda.cuEventDestroy)
            check(cuda.cuEventRecord(event, stream))
            return event

        flags = int(cuda.CUstream_flags.CU_STREAM_NON_BLOCKING)
        recorder = own(check(cuda.cuStreamCreate(flags)), cuda.cuStreamDestroy)
        graphs = [own(_record(each, recorder), cuda.cuGraphExecDestroy) for each in enqueuers]
        spans: list[list[tuple[Any, Any]]] = [[] for _ in graphs]
        for turn in range(1 + _ROUNDS):  # the first uploads the graphs
            for graph, marks in list(zip(graphs, spans, strict=True))[:: (-1) ** turn]:
                start = mark()
                check(cuda.cuGraphLaunch(graph, stream))
                marks.append((start, mark()))
        check(cuda.cuStreamSynchronize(stream))
        return [
            statistics.median(check(cuda.cuEventElapsedTime(*span)) for span in marks[1:]) / _CALLS
            for marks in spans
        ]


def _record(enqueue: Callable[[int], object], stream: Any) -> Any:
    """An executable graph of _CALLS calls."""
    return driver.captured(lambda handle: [enqueue(handle) for _ in range(_CALLS)], stream)
