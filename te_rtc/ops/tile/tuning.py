"""Picks how a job is cut and moved: a pure function of the GPU and the job."""

from dataclasses import dataclass, replace

from te_rtc.core import dtypes
from te_rtc.core.formats import WHOLE_LINE, Scaling
from te_rtc.core.gpu import Feature, Gpu
from te_rtc.core.kernel import CudaType
from te_rtc.core.spec import VECTOR_BYTES
from te_rtc.ops.matrix import Matrix
from te_rtc.ops.tile.config import PATCH_COLS, Load, Store, TileConfig
from te_rtc.ops.tile.job import TileJob

_TMA_MAX_EXTENT = 2**31 - 256  # coordinates are 32-bit, and the last tile overhangs
_TMA_MAX_PITCH = 2**40
_BATCH_ROWS = {2: 4, 3: 2}  # by the number of inputs; the faster of 2 and 4 on an H200
_SHARED_FOR_SIX_TILES = 217 << 10  # of NVFP4


@dataclass(frozen=True)
class Tuning:
    tile_rows: int
    tile_cols: int
    patch_rows: int
    stages: int = 1  # of the TMA ring; 0 loads straight into registers
    store: Store = Store.DIRECT  # preferred for results that are not transposed
    strip_rows: int = 0  # the most that one block takes, if more than a tile
    registers: int = 128  # the most for each thread
    down_first: bool = False


def choose(gpu: Gpu, job: TileJob) -> Tuning:
    """The winners of scripts/tuning on an H200, for 16-bit inputs.

    One tile to a block beats long strips by 2 to 7%: the hardware's scheduler then sweeps memory
    in order. Strips remain where a block has set-up to amortise, or a sum to carry.
    """
    inputs = job.values.inputs
    transposed = job.colwise is not None and job.transposes
    if job.packing > 1:
        return _for_nvfp4(gpu, job)
    if not all(matrix.has_contiguous_rows and _is_whole_packs(matrix) for matrix in inputs):
        # Each run of an unaligned result has two partial sectors: make the runs long.
        tuning = Tuning(256, 64, 8) if transposed else Tuning(64, 128, 8)
    elif job.measures:  # square, for the fewest atomics
        tuning = Tuning(128 if len(inputs) == 1 else 64, 128, 8)
    elif len(inputs) > 1:
        tuning = _for_several_inputs(job, transposed)
    elif transposed:
        tuning = _for_transposed(job)
    else:
        tuning = _for_rowwise(job)
    return _fitted(gpu, job, tuning)


def _for_nvfp4(gpu: Gpu, job: TileJob) -> Tuning:
    """Arithmetic is the limit, and each copy is written in runs of whole sectors.

    The values stop in shared memory anyway, where a ring would leave room for fewer blocks. Only
    squares, which take the least arithmetic, gain from one. The tiles of plain casts were timed on
    an H200, and the others were chosen by counting instructions.
    """
    first, *others = job.values.inputs
    if others or first.dtype.size != 2 or job.held is dtypes.float32:
        return Tuning(64, 128, 4, stages=0)
    if job.values.transform != "Identity":
        return Tuning(128, 128, 8, stages=0)
    # Tall patches halve the threads that repeat a tile's set-up, so an SM must hold more tiles.
    plain = first.has_contiguous_rows and _is_whole_packs(first) and not job.dbias
    tall = plain and gpu.shared_bytes >= _SHARED_FOR_SIX_TILES
    if tall and job.measures:
        return Tuning(128, 128, 8, stages=0, registers=64)
    if tall and job.block and job.block[0] > 1 and gpu.has(Feature.TMA):
        return Tuning(128, 128, 8, stages=1, strip_rows=512, registers=80)
    return Tuning(128, 128, 16 if tall else 8, stages=0, registers=80)


def _for_several_inputs(job: TileJob, transposed: bool) -> Tuning:
    if job.dbias:
        return Tuning(32, 128, 4, stages=3)
    if not (job.rowwise or job.colwise):  # as many bytes in flight as one input's amax has
        return Tuning(32, 256, 8, strip_rows=64, registers=80)
    return (
        Tuning(32, 128, 4, store=Store.TMA) if transposed else Tuning(32, 256, 8, store=Store.TMA)
    )


def _for_transposed(job: TileJob) -> Tuning:
    """Short runs cost more to write than to read, by 4% on a transpose of bytes."""
    if job.values.inputs[0].dtype.size == 1 and job.rowwise is None:
        return Tuning(64, 256, 8, down_first=True)
    return Tuning(256, 64, 16, store=Store.TMA if job.dbias else Store.DIRECT)


def _for_rowwise(job: TileJob) -> Tuning:
    if job.colwise:
        return Tuning(32, 256, 8)
    if job.rowwise is None and not job.dbias:  # amax alone
        return Tuning(256, 64, 16, strip_rows=512, registers=48)
    if job.values.inputs[0].dtype.size == 1:
        return Tuning(16, 256, 4, stages=0)
    if job.policy is Scaling.LINE:  # not measured
        return Tuning(64, 128, 8)
    if job.block:
        return Tuning(16, 256, 4, stages=2)
    if job.values.transform == "Identity":
        return Tuning(128, 128, 16)  # large, since a block that publishes amax is slow to leave
    return Tuning(128, 64, 8, stages=2, store=Store.TMA, strip_rows=256)  # hides the arithmetic


def _fitted(gpu: Gpu, job: TileJob, tuning: Tuning) -> Tuning:
    """Makes the tile whole scaling blocks, and the patch fit in registers."""
    rows, cols, patch_rows = tuning.tile_rows, tuning.tile_cols, tuning.patch_rows
    inputs = job.values.inputs
    widest = max(matrix.dtype.size for matrix in (*inputs, job.rowwise or job.colwise or inputs[0]))
    if widest == 4 and patch_rows > 4:
        rows, patch_rows = rows // 2, patch_rows // 2
    if job.block and WHOLE_LINE in job.block:
        patch_rows = min(patch_rows, 8)
    elif job.block:
        blocks = [grid.block for grid in (job.rowwise_scales, job.colwise_scales) if grid]
        tallest, widest_block = map(max, zip(*blocks, strict=True))
        rows, cols, patch_rows = max(rows, tallest), max(cols, widest_block), min(patch_rows, 8)
        if tallest == 128:
            rows, cols, patch_rows = 128, 128, 8
            tuning = Tuning(rows, cols, patch_rows, strip_rows=256)
    return replace(tuning, tile_rows=rows, tile_cols=cols, patch_rows=patch_rows)


def configure(gpu: Gpu, job: TileJob, tuning: Tuning) -> TileConfig:
    """The tuning as far as the arrays' layout and the GPU's shared memory allow it."""
    values = job.values
    source, target = values.inputs[0].dtype, job.rowwise or job.colwise
    output = target.dtype if target else source
    computes = job.amax or job.dbias or job.measures
    if values.transform == "Identity" and output is source and not computes:
        source = output = dtypes.BITS[source.size]
    block_rows, block_cols = job.block or (1, 1)
    colwise_store = Store.TRANSPOSED if job.transposes else _store(gpu, job, job.colwise, tuning)
    stores = _store(gpu, job, job.rowwise, tuning), colwise_store
    if job.packing > 1:  # its policy stores the results
        stores = Store.NONE, Store.NONE
    fmt, lines = job.format, block_cols == WHOLE_LINE
    load = _load(gpu, job, tuning)
    # A shifted row takes twice its registers while it is in flight. Several inputs therefore come
    # in batches, which also halves the code that there is to compile.
    batch_rows = _BATCH_ROWS.get(len(values.inputs)) if load is Load.SHIFTED else None
    config = TileConfig(
        input=source,
        held=job.held if job.held and job.block else source,
        output=output,
        transform=CudaType(values.transform),
        mask_edges=not values.keeps_zero and job.sees_past_edges,
        load=load,
        rank=max(len(axes) for m in values.inputs for axes in (m.row_axes, m.col_axes)),
        rowwise=stores[0] if job.rowwise else Store.NONE,
        colwise=stores[1] if job.colwise else Store.NONE,
        scaling=job.policy,
        block_rows=block_rows,
        block_cols=tuning.tile_cols if lines else block_cols,
        swizzled=job.swizzled,
        amax=job.amax is not None,
        dbias=job.dbias is not None,
        tile_rows=tuning.tile_rows,
        tile_cols=tuning.tile_cols,
        patch_rows=tuning.patch_rows,
        batch_rows=batch_rows or tuning.patch_rows,
        stages=tuning.stages,
        scales_rows=bool(job.measured and fmt and fmt.rowwise),
        scales_cols=bool(job.measured and fmt and fmt.colwise),
        rotates=bool(fmt and fmt.rotates),
        stochastic=bool(fmt and fmt.rounding_seed is not None and not job.measures),
    ).with_shared_bytes(len(values.inputs), values.parts)
    if config.shared_bytes > gpu.shared_bytes:
        if tuning.stages > 0:
            return configure(gpu, job, replace(tuning, stages=tuning.stages - 1))
        # Only tall tiles of wide results come here, so no scaling block is cut.
        return configure(gpu, job, replace(tuning, tile_rows=tuning.tile_rows // 2))
    registers = tuning.registers
    # Patches wait in registers, as do the values of blocks, but for NVFP4's.
    if config.load is not Load.TMA and job.packing == 1:
        words = config.patch_rows * PATCH_COLS * source.size // 4
        words *= len(values.inputs) + values.parts * (job.block is not None)
        if words > 32:
            registers = 128 if words <= 96 else 255
    if job.recasts:  # it seldom runs, and is best off with few blocks to start
        registers = 255
    resident = gpu.resident_blocks(config.threads, registers, config.shared_bytes)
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
    if job.values.row_index:
        return Load.INDEXED
    if not all(matrix.has_contiguous_rows for matrix in inputs):
        return Load.GATHERED
    if tuning.stages and all(_fits_tma(gpu, matrix) for matrix in inputs):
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
