"""Picks how a job is cut and moved: a pure function of the GPU and the job."""

from dataclasses import dataclass, replace

from te_rtc.core import dtypes
from te_rtc.core.gpu import Feature, Gpu
from te_rtc.core.kernel import CudaType
from te_rtc.core.spec import VECTOR_BYTES
from te_rtc.ops.matrix import Matrix
from te_rtc.ops.scaling import Scaling
from te_rtc.ops.tile.config import PATCH_COLS, Load, Store, TileConfig
from te_rtc.ops.tile.job import TileJob

_TMA_MAX_EXTENT = 2**31 - 256  # coordinates are 32-bit, and the last tile overhangs
_TMA_MAX_PITCH = 2**40


@dataclass(frozen=True)
class Tuning:
    tile_rows: int = 128
    tile_cols: int = 128
    patch_rows: int = 8
    stages: int = 1  # of the TMA ring; 0 loads straight into registers
    store: Store = Store.TMA  # preferred for results that are not transposed
    strip_rows: int = 1  # the most that one block takes
    evict_first: bool = False
    registers: int = 128  # the most for each thread
    band: int = 1
    flatten: bool = True
    waves: int = 4


def choose(gpu: Gpu, job: TileJob) -> Tuning:
    tuning = Tuning()
    if job.block and job.block[1] == 128 and (job.colwise or job.block[0] == 128):
        return tuning
    if len(job.values.inputs) > 1:
        tuning = replace(tuning, tile_rows=64, patch_rows=4)
    return tuning


def configure(gpu: Gpu, job: TileJob, tuning: Tuning) -> TileConfig:
    """The tuning as far as the arrays' layout and the GPU's shared memory allow it."""
    values, recipe = job.values, job.recipe
    source, target = values.inputs[0].dtype, job.rowwise or job.colwise
    output = target.dtype if target else source
    if values.transform == "Identity" and output is source and not (job.amax or job.dbias):
        source = output = dtypes.BITS[source.size]
    block_rows, block_cols = job.block or (1, 1)
    colwise_store = Store.TRANSPOSED if job.transposes else _store(gpu, job, job.colwise, tuning)
    config = TileConfig(
        input=source,
        held=job.held if job.held and job.block else source,
        output=output,
        transform=CudaType(values.transform),
        mask_edges=not values.keeps_zero,
        load=_load(gpu, job, tuning),
        rank=max(len(axes) for m in values.inputs for axes in (m.row_axes, m.col_axes)),
        rowwise=_store(gpu, job, job.rowwise, tuning),
        colwise=colwise_store if job.colwise else Store.NONE,
        scaling=Scaling.of(recipe),
        block_rows=block_rows,
        block_cols=block_cols,
        swizzled=recipe is not None and recipe.scales == "swizzled",
        amax=job.amax is not None,
        dbias=job.dbias is not None,
        tile_rows=tuning.tile_rows,
        tile_cols=tuning.tile_cols,
        patch_rows=tuning.patch_rows,
        stages=tuning.stages,
        evict_first=tuning.evict_first,
    ).with_shared_bytes(len(values.inputs), values.parts)
    if config.shared_bytes > gpu.shared_bytes and tuning.stages > 0:
        return configure(gpu, job, replace(tuning, stages=tuning.stages - 1))
    resident = gpu.resident_blocks(config.threads, tuning.registers, config.shared_bytes)
    return replace(config, min_blocks=resident)


def _fits_tma(gpu: Gpu, matrix: Matrix) -> bool:
    return (
        gpu.has(Feature.TMA)
        and matrix.pitch is not None
        and matrix.row_align == VECTOR_BYTES
        and matrix.cols <= matrix.pitch < _TMA_MAX_PITCH // matrix.dtype.size
        and max(matrix.rows, matrix.cols) < _TMA_MAX_EXTENT
    )


def _is_whole_packs(matrix: Matrix) -> bool:
    pack_align = min(PATCH_COLS * matrix.dtype.size, VECTOR_BYTES)
    return matrix.cols % PATCH_COLS == 0 and matrix.row_align >= pack_align


def _load(gpu: Gpu, job: TileJob, tuning: Tuning) -> Load:
    inputs = job.values.inputs
    if not all(matrix.has_contiguous_rows for matrix in inputs):
        return Load.GATHERED
    only_padding = inputs[0].rows * inputs[0].cols == 0 and min(job.extent) > 0  # has no tensor map
    if tuning.stages and not only_padding and all(_fits_tma(gpu, matrix) for matrix in inputs):
        return Load.TMA
    return Load.ALIGNED if all(map(_is_whole_packs, inputs)) else Load.SHIFTED


def _store(gpu: Gpu, job: TileJob, target: Matrix | None, tuning: Tuning) -> Store:
    if target is None:
        return Store.NONE
    parts = target.side_by_side(job.values.parts)
    if tuning.store is Store.TMA and all(_fits_tma(gpu, part) for part in parts):
        return Store.TMA
    if tuning.store is not Store.STAGED and all(map(_is_whole_packs, parts)):
        return Store.DIRECT
    return Store.STAGED
