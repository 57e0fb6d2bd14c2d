"""Picks the tiles: a pure function of the GPU, the head sizes and the options, not of a length."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, TypeAlias

from te_rtc.core.gpu import Gpu
from te_rtc.core.spec import round_up

KernelName: TypeAlias = Literal["forward", "backward", "sm90_forward", "sm90_backward", "dbias"]

WARP = 32
_PANEL = 64  # columns
_SMALL_MEMBERS = 256  # bytes of shared memory


@dataclass(frozen=True)
class Job:
    """What decides the tiles."""

    kernel: KernelName
    dim: int
    value_dim: int
    aligned: bool
    plain: bool  # no bias and no dropout
    capped: bool = False

    @property
    def crowded(self) -> bool:
        """Whether anything but the tiles wants many registers."""
        return not (self.aligned and self.plain)


@dataclass(frozen=True)
class Tuning:
    query_tile: int
    key_tile: int
    warps: int  # that compute
    stages: int = 1  # of the tiles that a block walks over
    outer_stages: int = 1  # on Hopper: of q in the forward pass, of ds in the backward pass
    registers: int = 255
    takes_turns: bool = False
    keeps_queries: bool = False


def slices(job: Job) -> int:
    """Into how many the columns of dk and dv are cut, so that they fit in registers."""
    padded = round_up(job.dim, _PANEL) + round_up(job.value_dim, _PANEL)
    return 2 if job.kernel in ("backward", "dbias") and padded > 256 else 1


def widths(job: Job) -> tuple[int, int]:
    """The two head sizes, padded."""
    if job.kernel == "sm90_backward":
        width = round_up(max(job.dim, job.value_dim), _PANEL)
        return width, width
    multiple = 32 if job.kernel == "forward" else _PANEL * slices(job)
    return round_up(job.dim, multiple), round_up(job.value_dim, multiple)


def statistics_bytes(query_tile: int) -> int:
    """Of Statistics in query_sums.cuh."""
    return 12 * query_tile + 16


def shared_bytes(job: Job, t: Tuning) -> int:
    q_row, v_row = (2 * round_up(width, _PANEL) for width in widths(job))
    keys, queries = t.key_tile * (q_row + v_row), t.query_tile * (q_row + v_row)
    ds, statistics = t.key_tile * 2 * round_up(t.query_tile, _PANEL), statistics_bytes(t.query_tile)
    if job.kernel.endswith("forward"):
        tiles = t.outer_stages * t.query_tile * q_row + t.stages * keys
    elif job.kernel == "dbias":
        tiles = max(keys + queries, 4 * t.query_tile * (t.key_tile + 4))
    else:
        shares = 2 * t.query_tile * q_row * (job.kernel == "sm90_backward")
        tiles = keys + t.stages * (queries + statistics) + t.outer_stages * ds + shares
    return tiles + _SMALL_MEMBERS


def choose(gpu: Gpu, job: Job) -> Tuning:
    """The first candidate that fits. Their order is from scripts/tuning/attention.py on an H100."""
    width = max(widths(job))
    if job.kernel.startswith("sm90"):
        candidates = (_sm90_forward if job.kernel == "sm90_forward" else _sm90_backward)(job, width)
    else:
        # The largest tiles spill on Blackwell, and in a backward pass with a cap. A block then
        # walks over half as much at a time.
        spills = gpu.capability >= 100 or (job.capped and job.kernel == "backward")
        step = (128 if width <= 64 else 64) // (2 if spills else 1)
        candidates = (_forward if job.kernel == "forward" else _backward)(job, width, step)
    return next(t for t in candidates if shared_bytes(job, t) <= gpu.shared_bytes)


def _forward(job: Job, width: int, step: int) -> Iterator[Tuning]:
    if width <= 128 and not job.crowded:
        yield Tuning(128, step, warps=4)
    yield Tuning(64, 64, warps=4)


def _backward(job: Job, width: int, step: int) -> Iterator[Tuning]:
    if width <= 128 and not job.crowded:
        yield Tuning(step, 64, warps=4)  # two blocks share an SM, and hide each other's loads
    for query_tile in (32, 16) if job.crowded else (64, 32, 16):
        for key_tile, stages in ((128, 2), (128, 1), (64, 2), (64, 1)):
            if not (job.capped and query_tile == key_tile == 64):  # which would spill
                yield Tuning(query_tile, key_tile, key_tile // 16, stages)


def _sm90_forward(job: Job, width: int) -> Iterator[Tuning]:
    if width == 64 and not job.crowded:
        turns = not job.capped
        yield Tuning(192, 128, 12, stages=4, outer_stages=2, registers=160, takes_turns=turns)
    if width == 128 and not job.crowded:
        yield Tuning(128, 128, 8, stages=2, outer_stages=2, registers=240, keeps_queries=True)
    for key_tile in (64,) if job.crowded or job.value_dim > 128 else (128, 64):
        for outer in (2, 1):
            yield Tuning(128, key_tile, 8, 2, outer, registers=240, takes_turns=True)


def _sm90_backward(job: Job, width: int) -> Iterator[Tuning]:
    yield Tuning(128 * 64 // width, 128, 8, stages=2, outer_stages=2, registers=240)
