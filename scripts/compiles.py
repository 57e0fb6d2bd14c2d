"""Watch which kernels te_rtc loads onto a GPU, and what compiling them takes."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple
from unittest.mock import patch

from te_rtc.core.gpu import Gpu
from te_rtc.core.kernel import Kernel
from te_rtc.runtime import compiler, devices


class Load(NamedTuple):
    symbol: str
    compile_seconds: float | None  # None if it came from a cache


@contextmanager
def watch_loads() -> Iterator[list[Load]]:
    loads: list[Load] = []

    def compile_kernel(kernel: Kernel, gpu: Gpu) -> compiler.Binary:
        before, start = compiler.cache_stats().compiled, time.perf_counter()
        binary = compiler.compile_kernel(kernel, gpu)
        cold = compiler.cache_stats().compiled > before
        loads.append(Load(binary.symbol, time.perf_counter() - start if cold else None))
        return binary

    with patch.object(devices, "compile_kernel", compile_kernel):
        yield loads
