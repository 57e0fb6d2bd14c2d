"""Picks who holds a row: a pure function of the GPU, the width, the dtypes and the alignment."""

from dataclasses import dataclass, replace

from te_rtc.core.gpu import Feature, Gpu
from te_rtc.core.spec import VECTOR_BYTES, ceil_div
from te_rtc.ops.row.config import RowConfig, RowJob

_WARP = 32
_MOST_THREADS = 1024
_MOST_CLUSTER = 8  # the largest that every GPU with clusters takes
_SMALL_MEMBERS = 256  # bytes of shared memory


@dataclass(frozen=True)
class Tuning:
    elements: int = 32  # the most of a row that one thread holds
    threads: int = 256  # to a block, if rows are short enough to share it
    most_lanes: int = 512  # threads of one block on a row, before a cluster takes it
    registers: int = 64  # the most for each thread
    stages: int = 0  # rows in flight through shared memory
    bypass_l1: bool = True
    turns: int = 1  # groups of rows that one block takes


def choose(gpu: Gpu, job: RowJob) -> Tuning:
    if job.kernel == "norm_backward":
        tuning = Tuning(threads=512, registers=128, stages=3)
    elif job.kernel == "norm_forward" and len(job.inputs) == 1:
        tuning = Tuning(elements=64)
    else:
        tuning = Tuning()
    if job.vector == 1:
        return replace(tuning, elements=16)
    if job.vector == 4:
        return replace(tuning, elements=tuning.elements // 2)
    return tuning


def _power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


def configure(gpu: Gpu, job: RowJob) -> tuple[RowConfig, Tuning]:
    tuning, vector = choose(gpu, job), job.vector
    # A softmax's width is a sequence length: its kernels serve a whole range of them.
    fixed_width = job.kernel.startswith("norm")
    # The columns of a backward norm's threads must stay the same from row to row.
    skews = vector == 1 and job.kernel != "norm_backward" and job.cols > 8 * _WARP
    span = ceil_div(job.cols + skews * (_WARP - 1), vector)  # in chunks

    holders = _power_of_two(max(ceil_div(span * vector, tuning.elements), 1))
    # Up to 128 bytes of a row, threads go side by side: that is what makes an access whole lines.
    holders = max(holders, min(_power_of_two(span), 64 // vector, _WARP), job.least_width // vector)
    cluster = 1
    if gpu.has(Feature.CLUSTERS):
        cluster = min(max(holders // tuning.most_lanes, 1), _MOST_CLUSTER)
    lanes, chunks = holders // cluster, ceil_div(span, holders)
    if not fixed_width:
        chunks = _power_of_two(chunks)
    if lanes > min(_MOST_THREADS, 65536 // tuning.registers):
        cluster, lanes, chunks = 1, min(_MOST_THREADS, 65536 // tuning.registers), 0
    rows = max(tuning.threads // lanes, 1) if chunks else 1
    threads = lanes * rows

    shares = max(lanes // _WARP, 1) * cluster
    shared = _SMALL_MEMBERS + 2 * 2 * 4 * shares * (rows if shares > 1 else 1)
    stage_bytes = len(job.inputs) * chunks * threads * VECTOR_BYTES
    whole_vectors = all(vector * matrix.dtype.size == VECTOR_BYTES for matrix in job.inputs)
    stages = 0
    if whole_vectors and chunks:
        stages = min(tuning.stages, (gpu.shared_bytes - shared) // stage_bytes)
    sums_bytes = chunks * threads * vector * 4 * (job.kernel == "norm_backward" and rows > 1)
    shared += max(stages * stage_bytes, sums_bytes)
    config = RowConfig(
        cols=job.cols * fixed_width,
        vector=vector,
        lanes=lanes,
        chunks=chunks,
        rows=rows,
        cluster=cluster,
        rank=max(len(matrix.row_axes) for matrix in job.inputs),
        skews=skews,
        bypass_l1=tuning.bypass_l1,
        stages=stages,
        min_blocks=gpu.resident_blocks(threads, tuning.registers, shared),
        shared_bytes=shared,
    )
    return config, tuning
