"""Replays the launches of a pass as one CUDA graph, once its addresses have begun to repeat.

A caching allocator hands out the same addresses step after step, so a graph for each set of
addresses serves nearly every pass of a steady training run. Any other pass launches directly.
"""

import threading
import weakref
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from te_rtc.core.bounded import BoundedDict
from te_rtc.core.errors import CudaError
from te_rtc.runtime import algorithms, devices, driver
from te_rtc.runtime.driver import LEGACY_STREAMS, check

Launcher: TypeAlias = Callable[[tuple[int, ...], int], None]  # of addresses and a stream

_LEAST_LAUNCHES = 2
_DIRECT_RUNS = 2  # before a capture, which costs about as much as ten of them
_RUNS_AFTER_REFUSAL = 200  # a driver that refuses one capture may well refuse them all


class Statistics(NamedTuple):
    replayed: int  # passes
    direct: int
    captured: int  # graphs


class _Graph:
    def __init__(self, executable: Any) -> None:
        self.executable = executable
        weakref.finalize(self, driver.api().cuGraphExecDestroy, executable).atexit = False


_graphs: BoundedDict[tuple[object, ...], _Graph] = BoundedDict(4096)
_runs: BoundedDict[int, int] = BoundedDict(16384)  # by the hash of a graph's key
_counts: Counter[str] = Counter()
_callers: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
_capturing = threading.Lock()


def statistics() -> Statistics:
    return Statistics(_counts["replayed"], _counts["direct"], _counts["captured"])


def replaying(launch: Launcher, launches: int, ordinal: int) -> Launcher:
    """Wraps `launch` so that repeated addresses replay a graph.

    Its launches must depend on nothing but its arguments.
    """
    if launches < _LEAST_LAUNCHES:
        return launch
    cuda, device = driver.api(), devices.get(ordinal)
    primary = int(device.primary.handle)
    current_context, is_capturing = cuda.cuCtxGetCurrent, cuda.cuStreamIsCapturing
    identity = object()  # not `launch`, which a graph would then keep alive

    def run(addresses: tuple[int, ...], stream: int) -> None:
        if int(current_context()[1]) != primary:
            with device.current() as context:  # autograd's thread may have had none so far
                return (run if context is device.primary else launch)(addresses, stream)
        if algorithms.requests or (stream not in LEGACY_STREAMS and is_capturing(stream)[1]):
            return launch(addresses, stream)
        key = identity, addresses, algorithms.Choice.changes
        graph = _graphs.get(key) or _captured_if_due(key, launch, addresses)
        if graph is None:
            _counts["direct"] += 1
            return launch(addresses, stream)
        _counts["replayed"] += 1
        check(cuda.cuGraphLaunch(graph.executable, stream))
        return None

    return run


def _captured_if_due(
    key: tuple[object, ...], launch: Launcher, addresses: tuple[int, ...]
) -> _Graph | None:
    runs = _runs.add(hash(key), _runs.get(hash(key), 0) + 1)
    if not _is_only_caller() or runs <= _DIRECT_RUNS:
        return None
    with _capturing, driver.relaxed_capture():
        graph = _capture(launch, addresses)
    _runs.add(hash(key), 0 if graph else -_RUNS_AFTER_REFUSAL)
    _counts["captured"] += graph is not None
    return graph and _graphs.add(key, graph)


def _is_only_caller() -> bool:
    """While any stream is being captured, no other thread may synchronize the whole device.

    So a program that runs passes from several threads gets no new graphs. Threads that Python did
    not start do not count: they run a backward pass while its caller waits.
    """
    thread = threading.current_thread()
    if not isinstance(thread, threading._DummyThread):
        _callers.add(thread)
    return len(_callers) < 2 or sum(each.is_alive() for each in list(_callers)) < 2


def _capture(launch: Launcher, addresses: tuple[int, ...]) -> _Graph | None:
    """The graph, or None if the driver refuses, as when memory is short.

    Direct launches then report any real error.
    """
    cuda = driver.api()
    stream = check(cuda.cuStreamCreate(int(cuda.CUstream_flags.CU_STREAM_NON_BLOCKING)))
    try:
        return _Graph(driver.captured(partial(launch, addresses), stream))
    except CudaError:
        return None
    finally:
        cuda.cuStreamDestroy(stream)
