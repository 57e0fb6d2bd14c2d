"""Run work in child processes, so that an abort, a GPU fault or a hang loses only one step.

A worker is a function of a `Steps`. When its process dies, it starts again in a new one, where
the steps that have failed are skipped.
"""

import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

T = TypeVar("T")
MAX_STARTS = 6  # of one worker: a start takes seconds, and so many deaths have one cause


@dataclass(frozen=True)
class Result:
    name: str
    value: Any


@dataclass(frozen=True)
class Failure:
    name: str
    reason: str


@dataclass
class Steps:
    """A worker's line to its parent, and what its earlier processes got done."""

    pipe: Connection
    failed: set[str]
    recorded: set[str]
    # Called after an exception. If it raises too, the process is spoilt and makes way for another.
    probe: Callable[[], object] | None = None

    def attempt(self, name: str, step: Callable[[], T], seconds: int = 30) -> T | None:
        """What `step` returns, or None if it fails or has failed before."""
        if name in self.failed:
            return None
        self.pipe.send(name)
        signal.alarm(seconds)  # with no handler, it ends even a process that hangs in C
        try:
            return step()
        except Exception as error:
            traceback.print_exc(limit=-4)
            self.failed.add(name)
            self.pipe.send(Failure(name, f"{type(error).__name__}: {error}".splitlines()[0][:200]))
            if self.probe:
                self.probe()
            return None
        finally:
            signal.alarm(0)
            self.pipe.send(None)

    def record(self, name: str, value: object) -> None:
        self.recorded.add(name)
        self.pipe.send(Result(name, value))


def _child(work: Callable[[Steps], None], steps: Steps) -> None:
    status = 0
    try:
        work(steps)
    except Exception:
        traceback.print_exc(limit=-4)
        status = 1
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)  # unloading torch and CUDA in order takes a second


@dataclass
class _Worker:
    name: str
    work: Callable[[Steps], None]
    failed: set[str] = field(default_factory=set)
    recorded: set[str] = field(default_factory=set)
    starts: int = 0

    def start(self) -> Connection:
        context = multiprocessing.get_context("spawn")
        receiver, sender = context.Pipe(duplex=False)
        steps = Steps(sender, self.failed, self.recorded)
        self.process = context.Process(target=_child, args=(self.work, steps))
        self.process.start()
        sender.close()
        self.starts += 1
        self.step: str | None = None
        self.known_failures = len(self.failed)
        return receiver


def isolated(
    workers: Mapping[str, Callable[[Steps], None]], seconds: float
) -> Iterator[Result | Failure]:
    """Run picklable `workers` side by side for at most `seconds`; yield what comes, as it comes."""
    deadline = time.monotonic() + seconds
    running = {w.start(): w for w in (_Worker(name, work) for name, work in workers.items())}
    try:
        while running and (left := deadline - time.monotonic()) > 0:
            ready: Sequence[Any] = wait(list(running), left)
            for pipe in ready:
                worker = running[pipe]
                try:
                    message = pipe.recv()
                except (EOFError, OSError):
                    del running[pipe]
                    yield from _ended(worker, running)
                    continue
                if isinstance(message, Result | Failure):
                    done = worker.recorded if isinstance(message, Result) else worker.failed
                    done.add(message.name)
                    yield message
                else:
                    worker.step = message
        for worker in running.values():
            yield Failure(worker.name, f"unfinished after {seconds:g} s")
    finally:
        for worker in running.values():
            worker.process.kill()
            worker.process.join()


def _ended(worker: _Worker, running: dict[Connection, _Worker]) -> Iterator[Failure]:
    """Start a worker that died again, if there is a step to blame and so to skip."""
    worker.process.join()
    status = worker.process.exitcode or 0
    if status == 0:
        return
    reason = signal.Signals(-status).name if status < 0 else f"exit status {status}"
    reason = "timed out" if status == -signal.SIGALRM else f"the process ended with {reason}"
    if worker.step is not None and worker.step not in worker.failed:
        worker.failed.add(worker.step)
        yield Failure(worker.step, reason)
    if len(worker.failed) > worker.known_failures and worker.starts < MAX_STARTS:
        running[worker.start()] = worker
    else:
        yield Failure(worker.name, reason)
