"""Tells whoever waits for kernels why, once that has taken long enough to notice."""

import logging
import sys
import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import FIRST_EXCEPTION, Future
from concurrent.futures import wait as wait_for
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from threading import Lock

from te_rtc.runtime.cache import Settings
from te_rtc.runtime.pool import local_rank

_PATIENCE_SECONDS = 1.5  # over all of a process's waits, since a first step has several
_TICK_SECONDS = 0.1

_logger = logging.getLogger("te_rtc")


@dataclass
class _Audience:
    waited: float = 0
    is_told: bool = False  # by the lines, which a process prints once
    screen: Lock = field(default_factory=Lock)


_audience = _Audience()


def wait(futures: Collection[Future[None]]) -> None:
    """Waits for the compiles, and shows progress if they are slow.

    Raises the first error of any.
    """
    start, done = time.perf_counter(), 0

    def tick() -> int:
        finished, _ = wait_for(futures, _TICK_SECONDS, FIRST_EXCEPTION)
        for future in finished:
            future.result()
        return len(finished)

    while done < len(futures):
        done = tick()
        if done < len(futures) and _is_due(start) and _audience.screen.acquire(blocking=False):
            try:
                with _bar(len(futures)) if _can_draw() else _lines(len(futures), start) as show:
                    while done < len(futures):
                        show(done)
                        done = tick()
            finally:
                _audience.screen.release()
    _audience.waited += time.perf_counter() - start


def _is_due(start: float) -> bool:
    if _audience.waited + time.perf_counter() - start < _PATIENCE_SECONDS:
        return False
    # A warning is the least that Python prints where logging is not set up.
    return local_rank()[0] == 0 and _logger.isEnabledFor(logging.WARNING)


def _can_draw() -> bool:
    """Whether stderr is a terminal with no live display of rich's, which would break up a bar."""
    is_terminal = getattr(sys.stderr, "isatty", bool)()
    return is_terminal and not hasattr(sys.stderr, "rich_proxied_file")


def _without_tqdm() -> AbstractContextManager[object]:
    """Takes tqdm's bars off the screen for the block, and then draws them again."""
    tqdm = getattr(sys.modules.get("tqdm"), "tqdm", None)
    return tqdm.external_write_mode(sys.stderr, nolock=True) if tqdm else nullcontext()


@contextmanager
def _bar(total: int) -> Iterator[Callable[[int], None]]:
    from rich.console import Console  # slow to import, and a warm cache never needs it
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn

    progress = Progress(
        SpinnerColumn(),
        "te_rtc is compiling kernels for its cache",
        BarColumn(),
        MofNCompleteColumn(),
        console=Console(stderr=True),
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    task = progress.add_task("", total=total)
    with _without_tqdm(), progress:
        yield lambda done: progress.update(task, completed=done, refresh=True)


@contextmanager
def _lines(total: int, start: float) -> Iterator[Callable[[int], None]]:
    is_first, _audience.is_told = not _audience.is_told, True
    if is_first:
        text = "te_rtc is compiling kernels at their first use, %d now. Later runs find them in %s."
        _say(text, total, Settings.now().folder)
    yield lambda _: None
    if is_first:
        _say("te_rtc compiled those in %.1f s.", time.perf_counter() - start)


def _say(message: str, *args: object) -> None:
    with _without_tqdm():
        _logger.warning(message, *args)
