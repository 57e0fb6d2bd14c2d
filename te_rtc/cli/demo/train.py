"""One timed training run, from a fixed seed and on fixed batches."""

import time
from collections.abc import Callable
from dataclasses import replace
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from te_rtc.cli.demo import text
from te_rtc.cli.demo.model import Model, Size
from te_rtc.cli.demo.precision import Bf16, Fp8
from te_rtc.core.spec import ceil_div

GPU_SIZES = [Size(16, width, depth=3, batch=4096, steps=160) for width in (4096, 2048, 1024, 512)]
HOST_SIZE = Size(window=4, width=64, depth=2, batch=256, steps=100)

PEAK_RATE = 0.4
WARM_UP = 0.15  # of the steps
PASSES = 2.5  # over the text, at most: with more, the model learns it by heart
HELD_OUT_BATCHES = 32  # at most


class Result(NamedTuple):
    loss: float  # on held-out text, in nats a byte
    seconds: float


def gpu_size(free_bytes: int) -> Size:
    """The widest model that fits: Adam, casts and activations come to under 24 bytes a weight."""
    fitting = (size for size in GPU_SIZES if 24 * size.weights + 2**30 <= free_bytes)
    return next(fitting, GPU_SIZES[-1])


def fit_to_text(size: Size, corpus: bytes) -> Size:
    """A short text gets smaller batches."""
    batch = int(PASSES * len(corpus) / size.steps) // 16 * 16
    return replace(size, batch=min(size.batch, batch))


def rate(progress: float) -> float:
    """Rises from zero, then falls to zero, as `progress` goes from 0 to 1."""
    return PEAK_RATE * min(progress / WARM_UP, (1 - progress) / (1 - WARM_UP))


def train(
    xp: Any, size: Size, precision: type[Bf16 | Fp8], corpus: bytes, on_step: Callable[[], None]
) -> Result:
    def clock() -> float:
        if xp is not np:
            xp.cuda.runtime.deviceSynchronize()
        return time.perf_counter()

    examples, held_out = text.split(corpus, size.window)
    batches = xp.asarray(text.batches(examples, size.steps, size.batch))
    model = Model(xp, size, precision)
    for batch in batches[:3]:  # untimed, with no learning: compiles, and finds the first scales
        model.step(batch, rate=0)

    start = clock()
    for step, batch in enumerate(batches):
        model.step(batch, rate((step + 0.5) / size.steps))
        on_step()
    seconds = clock() - start

    count = min(HELD_OUT_BATCHES, ceil_div(len(held_out), size.batch))
    tests = xp.asarray(text.batches(held_out, count, size.batch))
    return Result(fmean(map(model.loss, tests)), seconds)
