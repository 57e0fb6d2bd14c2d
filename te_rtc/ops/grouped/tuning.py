"""Picks the tiles: a pure function of the GPU, the types and the weights' shape, not of the tokens.

The choices for FP8 with one scale come from scripts/tuning/grouped.py on an H200, and the others
from counting bytes and registers.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto

from te_rtc.core.dtypes import DType
from te_rtc.core.gpu import WARP, Gpu
from te_rtc.ops.grouped.factor import SCALE_BLOCK
from te_rtc.ops.grouped.staging import PANEL_BYTES

WARP_ROWS = 16
_SINK_PANEL_BYTES = WARP_ROWS * PANEL_BYTES
_SMALL_MEMBERS = 512  # bytes of shared memory
_WIDE = 4096  # columns of a weight's gradient, from which wider tiles are faster
_FEW_STAGES = 8  # of k, up to which the epilogue counts for more than one more stage in flight


@dataclass(frozen=True)
class Job:
    """What decides the tiles."""

    hopper: bool
    element: DType  # a's
    n: int
    k: int | None  # None with groups over k
    promotes: bool
    block_scales: bool
    column_scales: bool
    activates: bool  # whether the epilogue is cuda_src/grouped/activation_sink.cuh


@dataclass(frozen=True)
class Tuning:
    tile_rows: int
    tile_cols: int
    stages: int
    sink_panels: int  # of each warp, through which its results leave
    registers: int  # of each thread that multiplies
    band: int = 16  # as in cuda_src/grouped/scheduler.cuh


class Fusion(Enum):
    """What a GEMM's epilogue does with an activation's values, which their cast decides."""

    PLAIN = auto()  # stores them, as there is no cast
    BLOCKS = auto()  # casts them
    BEFORE_CAST = auto()  # stores them for the tile kernel to cast


def fuses(fusion: Fusion, backward: bool) -> bool:
    """Wherever that moves fewer bytes, which docs/experts.md counts."""
    return backward or fusion is not Fusion.BEFORE_CAST


def threads(job: Job, t: Tuning) -> int:
    if job.hopper:
        return (4 + t.tile_rows // WARP_ROWS) * WARP
    return t.tile_rows // 32 * (t.tile_cols // 64) * WARP


def shared_bytes(job: Job, t: Tuning) -> int:
    stages = t.stages * (t.tile_rows + t.tile_cols) * PANEL_BYTES
    if not job.hopper:  # its sinks take the stages' place
        return max(stages, threads(job, t) // WARP * t.sink_panels * _SINK_PANEL_BYTES)
    sinks = t.tile_rows // WARP_ROWS * t.sink_panels * _SINK_PANEL_BYTES
    scales = t.tile_rows + t.tile_cols // (1 if job.column_scales else SCALE_BLOCK)
    return stages + sinks + job.block_scales * t.stages * 4 * scales + _SMALL_MEMBERS


def choose(gpu: Gpu, job: Job) -> Tuning:
    """The first candidate that fits."""
    candidates = _sm90(job) if job.hopper else _portable(job)
    return next(t for t in candidates if shared_bytes(job, t) <= gpu.shared_bytes)


def _portable(job: Job) -> Iterator[Tuning]:
    yield Tuning(128, 128, stages=3, sink_panels=1, registers=255 if job.promotes else 128)


def _sm90(job: Job) -> Iterator[Tuning]:
    if job.activates:  # its results leave from registers
        yield Tuning(128, 256, stages=4, sink_panels=1, registers=232)
    if job.n <= 128:
        yield Tuning(128, 128, stages=5, sink_panels=2, registers=232)
    if job.promotes and not job.block_scales:
        if job.k is None and job.n >= _WIDE:
            yield Tuning(128, 256, stages=4, sink_panels=2, registers=232)
        # While one consumer adds its sums, two others keep the tensor cores busy.
        yield Tuning(192, 128, stages=4, sink_panels=2, registers=152)
    if job.k is not None and job.k * job.element.size > _FEW_STAGES * PANEL_BYTES:
        yield Tuning(128, 256, stages=4, sink_panels=2, registers=232)
    # A whole tile of 16-bit results waits in shared memory, so no consumer waits for a store.
    yield Tuning(128, 256, stages=3, sink_panels=4, registers=232)
