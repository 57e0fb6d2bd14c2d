"""Which of cuBLASLt's algorithms runs a product: the heuristic's first, or the fastest timed."""

import ctypes
import hashlib
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Literal, TypeAlias

from te_rtc.core.errors import CudaError, require_choice
from te_rtc.runtime import cache, stopwatch

_CANDIDATES = 12
_MARGIN = 0.99  # so that noise does not unseat the first

Algorithm: TypeAlias = "ctypes.Array[ctypes.c_uint64]"  # a cublasLtMatmulAlgo_t
_ALGORITHM = ctypes.c_uint64 * 8

# The open gemm_algorithm blocks. Not for each thread: backward passes run on threads of their own.
requests: list[str] = []
_timing = threading.Lock()


@contextmanager
def gemm_algorithm(which: Literal["fastest", "first"]) -> Iterator[None]:
    """Chooses among cuBLASLt's algorithms for every product in the block, on any thread.

    "fastest" times the candidates for each problem that has no winner yet, and waits for the GPU
    to do so. Winners go to the disk cache, and are used from then on, by later processes too, with
    no request. A call that is being captured into a CUDA graph is not timed.

    "first" runs the heuristic's first choice, whatever the cache holds.
    """
    require_choice("which", which, ("fastest", "first"))
    requests.append(which)
    try:
        yield
    finally:
        del requests[max(i for i, request in enumerate(requests) if request == which)]


class Choice:
    """The algorithm of one problem on one card. `search` gives the heuristic's best few."""

    def __init__(self, identity: object, search: Callable[[int], list[bytes]]) -> None:
        self._key, self._search = hashlib.sha256(repr(identity).encode()).hexdigest(), search
        self.first = self.current = _ALGORITHM.from_buffer_copy(search(1)[0])
        if kept := cache.read(self._key, cache.ALGORITHM):
            self.current = _ALGORITHM.from_buffer_copy(kept)
        self.timed = bool(kept)

    def time(self, enqueue: Callable[[Algorithm, int], None], stream: int) -> None:
        """`enqueue` takes an algorithm and a stream, and must be harmless to repeat."""
        with _timing:
            if self.timed:
                return
            enqueue(self.first, stream)
            found = dict.fromkeys(self._search(_CANDIDATES))
            others = (_ALGORITHM.from_buffer_copy(x) for x in found if x != bytes(self.first))
            candidates = [self.first, *(x for x in others if _runs(partial(enqueue, x, stream)))]
            times = stopwatch.milliseconds([partial(enqueue, x) for x in candidates], stream)
            times[0] *= _MARGIN
            self.current, self.timed = candidates[times.index(min(times))], True
            cache.write_or_warn(self._key, cache.ALGORITHM, "gemm algorithm", bytes(self.current))


def _runs(enqueue: Callable[[], None]) -> bool:
    """The heuristic may offer an algorithm that the call itself then refuses."""
    try:
        enqueue()
    except CudaError:
        return False
    return True
