"""What every run shares, in any framework: the model's size, the batches and the schedule."""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from te_rtc.cli.demo import text
from te_rtc.core.spec import HostArray

VOCABULARY = 256  # a token is a byte
STRETCH = 1024  # of every ten stretches of this many bytes, one is held out
PEAK_RATE = 1e-3  # for Adam
WARM_UP = 0.1  # of the steps


@dataclass(frozen=True)
class Size:
    width: int
    depth: int
    heads: int
    context: int
    batch: int
    steps: int
    held_out: int  # batches


FULL = Size(width=256, depth=4, heads=4, context=64, batch=32, steps=500, held_out=16)
LONG = Size(width=256, depth=4, heads=2, context=1024, batch=8, steps=500, held_out=4)
TINY = Size(width=32, depth=1, heads=2, context=16, batch=4, steps=12, held_out=2)


def rate(step: int, size: Size) -> float:
    """The learning rate: it rises from zero, then falls to zero."""
    progress = (step + 0.5) / size.steps
    return PEAK_RATE * min(progress / WARM_UP, (1 - progress) / (1 - WARM_UP))


def batches(size: Size) -> tuple[HostArray, HostArray]:
    """Training and held-out tokens of the Python language reference, [count, batch, context + 1].

    No byte of the text is in both.
    """
    tokens = np.frombuffer(text.read(None), np.uint8)
    held_out = np.arange(len(tokens)) // STRETCH % 10 == 9
    generator = np.random.default_rng(0)

    def cut(part: HostArray, count: int, stride: int) -> HostArray:
        windows = sliding_window_view(part, size.context + 1)[::stride]
        return text.batches(generator.permutation(windows), count, size.batch)

    return cut(tokens[~held_out], size.steps, 1), cut(tokens[held_out], size.held_out, size.context)
