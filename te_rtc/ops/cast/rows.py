"""A plain cast whose only scales are those of its rows, which a row kernel makes in one pass."""

from dataclasses import dataclass

from te_rtc.core.dtypes import DType
from te_rtc.core.formats import Scaling
from te_rtc.core.gpu import Gpu
from te_rtc.core.plan import Argument, Plan, i64
from te_rtc.ops.row import RowConfig, RowJob, configure, operand
from te_rtc.ops.scaling import amax_argument, grid_argument, options_argument
from te_rtc.ops.tile import TileJob


@dataclass(frozen=True)
class CastRowsConfig(RowConfig):
    """Cfg of cuda_src/scaling/cast_rows.cu."""

    held: DType
    output: DType
    scaling: Scaling = Scaling.LINE
    amax: bool = False


def sink_argument(job: TileJob) -> Argument:
    """A RowSink::Args of cuda_src/row/sink.cuh, for the rowwise part of `job`."""
    return (
        job.rowwise.pointer if job.rowwise else None,
        job.tensor_scale.argument,
        grid_argument(job.rowwise_scales),
        options_argument(job.format),
        amax_argument(job.amax),
    )


def scales_only_rows(job: TileJob) -> bool:
    return job.policy is Scaling.LINE and not (job.colwise or job.dbias or job.amax)


def plan_rows(gpu: Gpu, job: TileJob) -> Plan | None:
    """The row kernel's launch for `job`, or None if it needs the tile kernel."""
    values, target = job.values, job.rowwise
    x = values.inputs[0]
    plain = values.transform == "Identity" and not values.row_index and x.dtype is job.held
    if not (plain and target and scales_only_rows(job) and x.has_contiguous_rows and x.cols):
        return None
    row_config, _ = configure(gpu, RowJob("cast", (x,), (target,)))
    config = CastRowsConfig(**vars(row_config), held=x.dtype, output=target.dtype)
    args = operand(x, config.rank), i64(x.rows), i64(x.cols), job.noop, sink_argument(job)
    return config.launch("scaling/cast_rows.cu", "cast_rows", config.groups(x.rows), args)
