"""Threads that compile kernels side by side. NVRTC runs without Python's lock.

It has a lock of its own, though. Of 8 threads in NVRTC 12.9 or 13.0, about 5 can run at a time, and
16 threads do no better. That is enough for a pass, whose longest kernel takes about a fifth of the
time of them all, so processes would gain little and would each have to load NVRTC.

Not a ThreadPoolExecutor: that cannot move a job to the front, keeps idle threads across a fork, and
finishes its whole queue before the interpreter may exit.
"""

import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import TypeAlias

from te_rtc.core.gpu import Gpu
from te_rtc.core.kernel import Kernel
from te_rtc.runtime.compiler import sources_of

Job: TypeAlias = tuple[Kernel, Gpu]

_MOST_WORKERS = 8


def local_rank() -> tuple[int, int]:
    """This process's rank on its machine, and the number of ranks there, as torchrun sets them."""
    rank, ranks = (os.environ.get(name, "") for name in ("LOCAL_RANK", "LOCAL_WORLD_SIZE"))
    return int(rank) if rank.isdecimal() else 0, max(int(ranks), 1) if ranks.isdecimal() else 1


def default_workers() -> int:
    return max(1, min(len(os.sched_getaffinity(0)) // local_rank()[1], _MOST_WORKERS))


def in_order(jobs: Iterable[Job]) -> list[Job]:
    """Sorts jobs for the pool, the slowest first.

    Each rank starts on a share of its own, and reaches the other ranks' slowest last, when they may
    be in the cache.
    """
    rank, ranks = local_rank()
    by_cost = sorted(jobs, key=_cost, reverse=True)
    return list(dict.fromkeys(by_cost[rank % ranks :: ranks] + by_cost[::-1]))


def _cost(job: Job) -> tuple[bool, int]:
    """Unrolled matmuls take the longest to compile. Otherwise a longer source is slower."""
    sources = sources_of(job[0].source)
    return any(name.endswith("_matmul.cuh") for name in sources), sum(map(len, sources.values()))


class Pool:
    """Runs jobs on threads that exist only while there is work.

    A dropped job's result is None, like a finished one's, so a caller that needs the kernel must
    still ask the compiler for it.
    """

    def __init__(
        self, work: Callable[[Kernel, Gpu], object], workers: Callable[[], int] = default_workers
    ) -> None:
        self._work, self._most_workers = work, workers
        self.reset()

    def reset(self) -> None:
        """Forgets every job and thread, as a forked child must."""
        self._changed = threading.Condition()
        self._queued: OrderedDict[Job, Future[None]] = OrderedDict()
        self._running: dict[Job, Future[None]] = {}
        self._workers: set[threading.Thread] = set()
        self._pauses = 0

    def start(self, jobs: Sequence[Job], *, urgent: bool) -> list[Future[None]]:
        """Urgent jobs go ahead of all that are queued. A job that is here already is shared."""
        with self._changed:
            futures = [self._running.get(j) or self._queued.setdefault(j, Future()) for j in jobs]
            for job in reversed(jobs) if urgent else ():
                if job in self._queued:
                    self._queued.move_to_end(job, last=False)
            self._add_workers()
        return futures

    def drop_queued(self) -> None:
        with self._changed:
            while self._queued:
                self._queued.popitem()[1].set_result(None)

    def join(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._workers and not self._running)

    def pause(self) -> None:
        """Waits until no worker is inside NVRTC, and holds the pool still until `resume`."""
        self._changed.acquire()
        self._pauses += 1
        self.join()

    def resume(self) -> None:
        self._pauses -= 1
        self._add_workers()
        self._changed.release()

    def _add_workers(self) -> None:
        if self._pauses:
            return
        wanted = min(self._most_workers(), len(self._running) + len(self._queued))
        with suppress(RuntimeError):  # the system or an exiting interpreter allows no more threads
            while len(self._workers) < wanted:
                # No daemon, since NVRTC must not be unloaded under a thread that is inside it.
                worker = threading.Thread(target=self._serve, name="te_rtc compile", daemon=False)
                worker.start()
                self._workers.add(worker)
        if not self._workers:
            self.drop_queued()

    def _serve(self) -> None:
        while job := self._take():
            error = None
            try:
                self._work(*job)
            except BaseException as raised:
                error = raised
            with self._changed:
                future = self._running.pop(job)
            if error:
                future.set_exception(error)
            else:
                future.set_result(None)

    def _take(self) -> Job | None:
        with self._changed:
            if not threading.main_thread().is_alive():  # the interpreter waits for us, to exit
                self.drop_queued()
            if self._queued and not self._pauses:
                job, future = self._queued.popitem(last=False)
                self._running[job] = future
                return job
            self._workers.discard(threading.current_thread())
            self._changed.notify_all()
            return None
