"""The launches of a grouped GEMM."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple

from te_rtc.core import dtypes
from te_rtc.core.dtypes import DType
from te_rtc.core.gpu import Feature, Gpu
from te_rtc.core.kernel import Kernel
from te_rtc.core.plan import COUNTER, Argument, Launch, Plan, TensorMap, Zero, i32, i64
from te_rtc.core.spec import VECTOR_BYTES, Buffer, ceil_div, common_align, pointer_to
from te_rtc.ops.gemm.plan import promote
from te_rtc.ops.grouped import tuning
from te_rtc.ops.grouped.factor import Factor
from te_rtc.ops.grouped.staging import PANEL_BYTES, staged
from te_rtc.ops.grouped.tuning import WARP_ROWS, Job, Tuning

_MOST_TMA_ROWS = 1 << 31


class Store(Enum):
    """As in cuda_src/grouped/sink.cuh."""

    TMA = auto()
    VECTORS = auto()
    ELEMENTS = auto()


@dataclass(frozen=True)
class GroupedConfig:
    a: DType
    b: DType
    result: DType
    over_k: bool
    a_down: bool
    b_down: bool
    scaled: bool  # whether either operand has any scale
    block_scales: bool
    column_scales: bool  # whether b's differ within 128 columns
    promotes: bool  # whether each stage's sums are added to the total by the CUDA cores
    activates: bool
    halves: int  # of b's columns, from each of which a tile takes the same ones
    store: Store
    tile_rows: int
    tile_cols: int
    stages: int
    sink_panels: int
    registers: int
    threads: int
    min_blocks: int
    shared_bytes: int


@dataclass(frozen=True)
class Problem:
    a: Factor
    b: Factor
    offsets: Buffer | None  # None for a dense GEMM, which is one group over m

    @property
    def groups(self) -> int:
        return self.offsets.shape[0] if self.offsets else 1

    @property
    def over_k(self) -> bool:
        return self.offsets is not None and not self.b.operand.batch_axes

    @property
    def shape(self) -> tuple[int, ...]:
        matrix = self.a.lines, self.b.lines
        return (self.groups, *matrix) if self.over_k else matrix


class Epilogue(NamedTuple):
    """An activation that takes the sums in place of the result, on Hopper, with groups over m."""

    halves: int
    configured: Callable[..., GroupedConfig]  # takes the fields of a GroupedConfig
    argument: Argument


def plan_grouped(
    gpu: Gpu, problem: Problem, d: Buffer, split_accumulator: bool, epilogue: Epilogue | None = None
) -> Plan:
    if d.size == 0:
        return Plan()
    if problem.a.k == 0 or problem.groups == 0:
        return Plan((Zero(d.pointer, d.nbytes),))
    (a, a_widening), (b, b_widening) = (
        x.dequantized(gpu) if x.needs_dequantizing else (x, Plan()) for x in (problem.a, problem.b)
    )
    a_dtype, b_dtype = _multiplied_as(gpu, a.dtype, b.dtype)
    fp8, over_k = a_dtype in dtypes.FP8, problem.over_k
    # TMA cannot start a box at any element of a row, as a group of a's rows would need.
    left, a_copy = staged(gpu, a.operand, a_dtype, may_be_down=over_k and not fp8)
    right, b_copy = staged(gpu, b.operand, b_dtype, may_be_down=not fp8)
    if problem.offsets is None:
        right = replace(right, groups=1)

    hopper, blocks = gpu.has(Feature.WARPGROUP_MMA), bool(a.operand.block or b.operand.block)
    promotes = blocks or (fp8 and split_accumulator)
    k, activates = None if over_k else a.k, epilogue is not None
    job = Job(hopper, a_dtype, b.lines, k, promotes, blocks, b.has_line_scales, activates)
    t = tuning.choose(gpu, job)
    threads, shared_bytes = tuning.threads(job, t), tuning.shared_bytes(job, t)
    store = _store(hopper, d, over_k)
    halves, configured, result = epilogue or (1, GroupedConfig, _result_argument(d, store))
    config = configured(
        a_dtype,
        b_dtype,
        d.dtype,
        over_k,
        left.down,
        right.down,
        scaled=blocks or bool(a.scale or b.scale),
        block_scales=blocks,
        column_scales=job.column_scales,
        promotes=promotes,
        activates=activates,
        halves=halves,
        store=store,
        tile_rows=t.tile_rows,
        tile_cols=t.tile_cols,
        stages=t.stages,
        sink_panels=t.sink_panels,
        registers=t.registers,
        threads=threads,
        min_blocks=gpu.resident_blocks(threads, t.registers, shared_bytes),
        shared_bytes=shared_bytes,
    )

    tiles, schedule = _most_tiles(problem, t), _schedule_argument(problem, t, halves)
    common = a.scales_argument(), b.scales_argument(), schedule
    if hopper:
        maps = left.tensor_map(t.tile_rows), right.tensor_map(t.tile_cols // halves)
        kernel = Kernel("grouped/sm90_gemm.cu", "grouped_sm90_gemm", config)
        args: tuple[Argument, ...] = result, *maps, *common, COUNTER
        launch = Launch(kernel, min(tiles, gpu.sms), threads, args, shared_bytes)
    else:
        kernel = Kernel("grouped/gemm.cu", "grouped_gemm", config)
        args = result, left.argument(), right.argument(), *common
        launch = Launch(kernel, tiles, threads, args, shared_bytes)
    return a_widening + b_widening + a_copy + b_copy + Plan((launch,))


def _multiplied_as(gpu: Gpu, a: DType, b: DType) -> tuple[DType, DType]:
    """Either 16-bit type holds every FP8 value."""
    wide = promote(a, b) or (None if gpu.has(Feature.FP8_GEMM) else dtypes.bfloat16)
    return wide or a, wide or b


def _store(hopper: bool, d: Buffer, over_k: bool) -> Store:
    if common_align(d.align, d.shape[-1] * d.dtype.size) < VECTOR_BYTES:
        return Store.ELEMENTS
    too_tall = over_k and d.shape[0] * d.shape[1] >= _MOST_TMA_ROWS
    return Store.TMA if hopper and not too_tall else Store.VECTORS


def _result_argument(d: Buffer, store: Store) -> Argument:
    cols, size = d.shape[-1], d.dtype.size
    shape = (d.size // cols, cols) if store is Store.TMA else (0, 0)
    box = WARP_ROWS, PANEL_BYTES // size
    return TensorMap(d.pointer, d.dtype, shape, (cols * size,), box, swizzled=True), d.pointer


def _schedule_argument(problem: Problem, t: Tuning, halves: int) -> Argument:
    offsets, sizes = problem.offsets, (problem.a.lines, problem.b.lines // halves, problem.a.k)
    stride = i64(offsets.strides[0] if offsets else 0)
    return pointer_to(offsets), stride, *map(i32, (problem.groups, *sizes, t.band))


def _most_tiles(problem: Problem, t: Tuning) -> int:
    """Whatever the offsets are. Over m, each group's end may cut one tile in two."""
    m, groups = problem.a.lines, problem.groups
    down = ceil_div(m, t.tile_rows)
    across = ceil_div(problem.b.lines, t.tile_cols)
    return across * (groups * down if problem.over_k else min(down + groups, m))
