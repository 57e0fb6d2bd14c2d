"""Fills the cache ahead of binding: a pass's kernels at once, and then the next pass's."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress

from te_rtc.core.errors import SetupError
from te_rtc.core.gpu import Gpu
from te_rtc.core.kernel import Kernel
from te_rtc.runtime import cache, compiler, progress
from te_rtc.runtime.pool import Job, Pool, in_order

_pool = Pool(compiler.compile_kernel)
# A child would inherit NVRTC's locks and ours, without the threads that could release them.
os.register_at_fork(before=_pool.pause, after_in_parent=_pool.resume, after_in_child=_pool.reset)


def compile_missing(
    kernels: Iterable[Kernel], gpu: Gpu, upcoming: Callable[[], Iterable[Kernel]] = tuple
) -> None:
    """Waits for `kernels`, but not for the `upcoming` ones, whose errors are left to their use.

    `upcoming` is called only after a miss, so a warm cache does not pay for planning them.
    """
    missing = _missing(kernels, gpu)
    if not missing or not cache.Settings.now().compiles:  # binding raises for the first miss
        return
    try:
        futures = _pool.start(missing, urgent=True)
        _pool.start(_missing(upcoming(), gpu), urgent=False)
        progress.wait(futures)
    except BaseException:  # Ctrl-C too
        _pool.drop_queued()
        raise


def start_missing(kernels: Iterable[Kernel], gpu: Gpu) -> None:
    """Compiles in the background what is likely to be needed. Errors are left to its use."""
    with suppress(SetupError):
        if cache.Settings.now().compiles:
            _pool.start(_missing(kernels, gpu), urgent=False)


def finish() -> None:
    """Waits for what compiles in the background, as one who counts or times compiles must."""
    _pool.join()


def _missing(kernels: Iterable[Kernel], gpu: Gpu) -> list[Job]:
    return in_order((k, gpu) for k in dict.fromkeys(kernels) if not compiler.is_cached(k, gpu))
