"""Picks who holds a row: a pure function of the GPU, the width, the dtypes and the alignment."""

from dataclasses import dataclass, replace
from functools import partial

from te_rtc.core.gpu import WARP, Feature, Gpu
from te_rtc.core.spec import VECTOR_BYTES, ceil_div
from te_rtc.ops.matrix import Matrix
from te_rtc.ops.row.config import RowConfig, RowJob

_MOST_CLUSTER = 8  # the largest that every GPU with clusters takes
_SMALL_MEMBERS = 256  # bytes of shared memory
_SHARE_BYTES = 2 * 3 * 4  # for each warp in RowReduction: two buffers of three floats


@dataclass(frozen=True)
class Tuning:
    elements: int = 32  # the most of a row that one thread holds
    threads: int = 128  # to a block, if rows are short enough to share it
    most_lanes: int = 256  # threads of one block on a row, before a cluster takes it
    registers: int = 64  # the most for each thread
    stages: int = 0  # rows in flight through shared memory
    keeps_weights: bool = False  # in shared memory, for all the rows of a block
    turns: int = 1  # groups of rows that one block takes


def choose(gpu: Gpu, job: RowJob) -> Tuning:
    """The winners of scripts/tuning on an H100 and an H200, for 16-bit rows."""
    narrow, hopper = job.cols <= 2048, gpu.capability == 90
    if job.kernel == "norm_backward":
        threads, stages = (256, 2) if narrow else (128, 3)
        tuning = Tuning(16, threads, most_lanes=512, registers=128, stages=stages)
    elif job.kernel == "softmax_backward" or len(job.inputs) > 1:
        tuning = Tuning(16 if job.cols <= 65536 else 32)
    elif job.kernel == "softmax_forward":
        tuning = Tuning()
        # A causal row loads half as much, and a cluster waits longer: it takes more rows in flight
        # to fill the bus. Past 48 elements the kernel keeps them packed.
        if hopper and not job.others and job.cols > (8192 if job.causal else 16384):
            tuning = Tuning(64)
        elif hopper and job.causal and job.cols > 4096:
            tuning = Tuning(registers=48)
        elif hopper and job.vector == 8 and 4096 < job.cols <= 6144:
            tuning = Tuning(48)  # twice the threads would each have too little to load
    elif job.cols > 20480:
        tuning = Tuning(40, turns=2)  # a cluster is slow to start
        if hopper and job.weights:  # 13% less time for a LayerNorm of 65536 columns
            tuning = replace(tuning, stages=1, keeps_weights=True)
    elif any(matrix.dtype.size == 1 for matrix in job.others):
        # An FP8 result leaves the least time for each element, and has an amax to publish.
        registers = 80 if gpu.capability < 100 else 128
        if hopper and job.least_width == 1:
            registers = 64  # for a fourth row on each SM. Block scales would spill.
        tuning = Tuning(32, 512) if narrow else Tuning(64, 256, registers=registers)
    elif 100 <= gpu.capability < 120 and not narrow:
        tuning = Tuning(64, registers=128)  # as many bytes in flight as below, which spills here
    else:
        tuning = Tuning(40, most_lanes=512)  # 40, so that widths like 5120 fill their threads
    if job.vector == 4:
        return replace(tuning, elements=max(16, tuning.elements // 2))
    if job.vector == 1:
        return replace(
            tuning, elements=min(40, tuning.elements), registers=max(tuning.registers, 80)
        )
    return tuning


def _power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


def _bucket(chunks: int, step: int, skew: int) -> tuple[int, int]:
    """Rounds up to a power of two or three quarters of one, and gives a width below all in it."""
    top = _power_of_two(chunks)
    middle = 3 * top // 4 if top >= 4 else top // 2
    high, low = (middle, top // 2) if chunks <= middle else (top, middle)
    return high, max(low * step - skew, 0)


def configure(gpu: Gpu, job: RowJob) -> tuple[RowConfig, Tuning]:
    tuning, vector = choose(gpu, job), job.vector
    # A softmax's width is a sequence length: its kernels serve a whole range of them.
    fixed_width = job.kernel.startswith("norm")
    # The columns of a backward norm's threads must stay the same from row to row.
    skews = vector == 1 and job.kernel != "norm_backward" and job.cols > 8 * WARP
    span = ceil_div(job.cols + skews * (WARP - 1), vector)  # in chunks

    holders = _power_of_two(max(ceil_div(span * vector, tuning.elements), 1))
    # Up to 128 bytes of a row, threads go side by side: that is what makes an access whole lines.
    holders = max(holders, min(_power_of_two(span), 64 // vector, WARP), job.least_width // vector)
    cluster = 1
    if gpu.has(Feature.CLUSTERS):
        cluster = min(max(holders // tuning.most_lanes, 1), _MOST_CLUSTER)
    lanes, chunks = holders // cluster, ceil_div(span, holders)
    least_cols = job.cols
    if not fixed_width:
        chunks, least_cols = _bucket(chunks, holders * vector, WARP * skews)
    most_threads = 1024 if tuning.registers <= 64 else 512
    if lanes > most_threads:
        cluster, lanes, chunks = 1, most_threads, 0
    rows = max(tuning.threads // lanes, 1) if chunks else 1
    threads = lanes * rows

    shares = max(lanes // WARP, 1) * cluster
    shared = _SMALL_MEMBERS + _SHARE_BYTES * shares * (rows if shares > 1 else 1)
    row_bytes = chunks * threads * VECTOR_BYTES

    def can_stage(matrices: tuple[Matrix, ...]) -> bool:
        return chunks > 0 and all(vector * m.dtype.size == VECTOR_BYTES for m in matrices)

    def fits(more: int) -> bool:
        """Only the backward norm gives up resident blocks for room in shared memory."""
        resident = partial(gpu.resident_blocks, threads, tuning.registers)
        crowds = job.kernel != "norm_backward" and resident(shared + more) < resident(shared)
        return shared + more <= gpu.shared_bytes and not crowds

    weights, weight_bytes = job.others[: job.weights], job.weights * row_bytes
    keeps_weights = tuning.keeps_weights and can_stage(weights) and fits(weight_bytes)
    shared += keeps_weights * weight_bytes
    stage_bytes = len(job.inputs) * row_bytes
    stages = tuning.stages if can_stage(job.inputs) else 0
    while stages and not fits(stages * stage_bytes):
        stages -= 1
    sums_bytes = chunks * threads * vector * 4 * (job.kernel == "norm_backward" and rows > 1)
    shared += max(stages * stage_bytes, sums_bytes)
    config = RowConfig(
        cols=job.cols * fixed_width,
        least_cols=least_cols if chunks else 0,
        vector=vector,
        lanes=lanes,
        chunks=chunks,
        rows=rows,
        cluster=cluster,
        rank=max(len(matrix.row_axes) for matrix in job.inputs),
        skews=skews,
        strided=not all(matrix.has_contiguous_rows for matrix in job.inputs + job.others),
        keeps_weights=keeps_weights,
        stages=stages,
        min_blocks=gpu.resident_blocks(threads, tuning.registers, shared),
        shared_bytes=shared,
    )
    return config, tuning
