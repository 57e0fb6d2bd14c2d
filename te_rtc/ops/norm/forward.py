"""y = gamma * (x - mean) * rstd + beta, stored plain or under any format."""

from dataclasses import dataclass, replace
from typing import Generic, NamedTuple, Self

import numpy as np

from te_rtc.core import dtypes
from te_rtc.core.dtypes import DType, as_dtype, float32
from te_rtc.core.errors import require_number
from te_rtc.core.formats import CurrentFormat, QuantFormat, Scaling
from te_rtc.core.gpu import Gpu
from te_rtc.core.operator import Operator
from te_rtc.core.plan import Plan, Zero, f32, i64
from te_rtc.core.record import T, inlined
from te_rtc.core.sharding import ShardingRule
from te_rtc.core.spec import (
    Buffer,
    HostArray,
    Shape,
    Spec,
    ceil_div,
    pointer_to,
    require_dtype,
    require_shape,
)
from te_rtc.ops.cast.rows import scales_only_rows, sink_argument
from te_rtc.ops.cast.sinks import Sinks
from te_rtc.ops.cast.stored import NO_CAST_ARGS, CastArgs, Stored, pruned_format
from te_rtc.ops.matrix import as_matrix
from te_rtc.ops.norm.shared import Norm, NormConfig, matrix_of, required
from te_rtc.ops.row import RowJob, configure, operand
from te_rtc.ops.tile import TileJob, Values, copy, plan_job


@dataclass(frozen=True)
class NormForwardConfig(NormConfig):
    """Cfg of cuda_src/norm/forward.cu."""

    held: DType
    output: DType
    stores: bool
    scaling: Scaling
    block_cols: int
    swizzled: bool
    amax: bool


class NormArgs(NamedTuple, Generic[T]):
    x: T
    gamma: T
    beta: T | None = None
    residual: T | None = None
    cast: CastArgs[T] = NO_CAST_ARGS
    # With cast.whole_amax, the results of the call that came before.
    rstd: T | None = None
    mean: T | None = None
    summed: T | None = None


class NormResults(NamedTuple, Generic[T]):
    y: Stored[T]
    rstd: T
    mean: T | None = None
    summed: T | None = None  # x + residual


@inlined
class Normalized(NamedTuple, Generic[T]):
    """All that y is made of, once the statistics are known."""

    x: T
    gamma: T
    beta: T | None
    rstd: T
    mean: T | None


@dataclass(frozen=True)
class NormForward(Norm, Operator[NormArgs, NormResults]):
    eps: float = 1e-5
    dtype: object = None  # of y before any quantization; None for x's
    format: QuantFormat | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("eps", self.eps, 0, float32.max)

    def sinks(self, shape: Shape, x_dtype: DType) -> Sinks:
        dtype = x_dtype if self.dtype is None else as_dtype(self.dtype, "dtype", dtypes.FLOATS)
        unrounded = self.format is not None and not self.format.norm_rounds
        return Sinks(self.format, shape, len(shape) - 1, float32 if unrounded else dtype)

    def outputs(self, args: NormArgs[Buffer]) -> NormResults[Spec]:
        x, statistic = args.x, self.check(args.x, args.gamma, args.residual)
        y = self.sinks(x.shape, x.dtype).outputs(args.cast)
        if self.centers:
            beta = required("beta", args.beta)
            require_dtype("beta", beta, (args.gamma.dtype,))
            require_shape("beta", beta, x.shape[-1:], f"x of shape {x.shape}")
        return NormResults(y, statistic, statistic if self.centers else None, args.residual)

    def reference(self, args: NormArgs[HostArray]) -> NormResults[HostArray]:
        summed = args.x
        if args.residual is not None:
            wide = summed.astype(np.float32) + args.residual.astype(np.float32)
            summed = wide.astype(summed.dtype)
        x = summed.astype(np.float64)
        mean = x.mean(-1) if self.centers else np.zeros(x.shape[:-1])
        centred = x - mean[..., None]
        rstd = (np.mean(centred * centred, -1) + np.float32(self.eps)) ** -0.5
        y = centred * rstd[..., None] * self.gain(args.gamma)
        if args.beta is not None:
            y += args.beta.astype(np.float64)
        sinks = self.sinks(x.shape, as_dtype(summed.dtype))
        stored = sinks.reference(y.astype(np.float32).astype(sinks.dtype.numpy), args.cast)
        return NormResults(
            stored, np.asarray(rstd, np.float32), np.asarray(mean, np.float32), summed
        )

    def plan(self, gpu: Gpu, args: NormArgs[Buffer], out: NormResults[Buffer]) -> Plan:
        sinks = self.sinks(args.x.shape, args.x.dtype)
        saved = Normalized(out.summed or args.x, args.gamma, args.beta, out.rstd, out.mean)
        job = sinks.job(self.values(saved, sinks.dtype), args.cast, out.y)
        cast = Plan() if args.cast.whole_amax else self._passes(gpu, args, out, sinks, job)
        return cast + sinks.recast(gpu, job, args.cast, out.y)

    def pruned(self, read: NormResults[bool]) -> Self:
        return replace(self, format=pruned_format(self.format, read.y))

    def sharding_rules(
        self, args: NormArgs[Buffer], out: NormResults[Buffer]
    ) -> list[ShardingRule]:
        rows = args.x, args.residual, out.mean, out.rstd, out.summed
        return self.sinks(args.x.shape, args.x.dtype).sharding_rules(out.y, rows, None)

    def _passes(
        self, gpu: Gpu, args: NormArgs[Buffer], out: NormResults[Buffer], sinks: Sinks, job: TileJob
    ) -> Plan:
        """One pass if each row can be finished alone. Else the tile kernel makes a second."""
        if job.rowwise and job.policy in (Scaling.NONE, Scaling.DELAYED):
            plan = self._row_pass(gpu, args, out, job)
            return plan + copy(gpu, job.rowwise, job.colwise, True) if job.colwise else plan
        if scales_only_rows(job):
            return self._row_pass(gpu, args, out, job)
        grid, scales, rows = job.rowwise_scales, out.y.scale_inv, self._row_job(args, job)
        in_row = grid and grid.block[0] == 1 and not (job.colwise or job.measured)
        if in_row and grid and scales and rows.vector > 1:
            padded = scales.size > job.values.rows * ceil_div(rows.cols, grid.block[1])
            clear = Plan((Zero(scales.pointer, scales.nbytes),) * padded)
            return clear + self._row_pass(gpu, args, out, job)
        first, second = TileJob(job.values, held=job.held), Plan()
        if (measure := sinks.measure(job)) and measure.format:
            second = plan_job(gpu, measure)
        elif measure:
            first = replace(first, format=CurrentFormat.of(), amax=measure.amax)
        return self._row_pass(gpu, args, out, first) + second + plan_job(gpu, job)

    def values(self, saved: Normalized[Buffer], held: DType) -> Values:
        """y as the tile kernel computes it."""
        x, gamma, beta, rstd, mean = saved
        flags = f"{self.centers}, {self.zero_centered_gamma}".lower()
        options = (
            pointer_to(mean),
            rstd.pointer,
            gamma.pointer,
            pointer_to(beta),
            i64(gamma.strides[0]),
            i64(beta.strides[0] if beta else 0),
        )
        transform = f"Normalize<{gamma.dtype.cuda}, {held.cuda}, {flags}>"
        return Values(
            (as_matrix(x),), transform, options=options, keeps_zero=False, positional=True
        )

    def _row_job(self, args: NormArgs[Buffer], job: TileJob) -> RowJob:
        inputs = tuple(as_matrix(wide) for wide in (args.x, args.residual) if wide)
        weights = [as_matrix(weight) for weight in (args.gamma, args.beta) if weight]
        others = (*weights, *filter(None, [job.rowwise]))
        least_width = job.block[1] if job.block and not job.measured else 1
        return RowJob("norm_forward", inputs, others, least_width, weights=len(weights))

    def _row_pass(
        self, gpu: Gpu, args: NormArgs[Buffer], out: NormResults[Buffer], job: TileJob
    ) -> Plan:
        """Saves the statistics, and does the rowwise part of `job`."""
        row_job = self._row_job(args, job)
        row_config, tuning = configure(gpu, row_job)
        x = row_job.inputs[0]
        config = NormForwardConfig(
            **vars(row_config),
            input=x.dtype,
            weight=args.gamma.dtype,
            centers=self.centers,
            zero_centered=self.zero_centered_gamma,
            residual=args.residual is not None,
            held=job.held or x.dtype,
            output=job.rowwise.dtype if job.rowwise else x.dtype,
            stores=job.rowwise is not None,
            scaling=job.policy,
            block_cols=row_job.least_width,
            swizzled=job.swizzled,
            amax=job.amax is not None,
        )
        groups, resident = config.groups(x.rows), self.resident_clusters(gpu, config)
        clusters = resident if self.sm_margin else max(resident, ceil_div(groups, tuning.turns))
        arguments = (
            *(operand(matrix_of(wide), config.rank) for wide in (args.x, args.residual)),
            *(operand(matrix_of(weight), 1) for weight in (args.gamma, args.beta)),
            pointer_to(out.summed),
            pointer_to(out.mean),
            out.rstd.pointer,
            i64(x.rows),
            i64(x.cols),
            f32(self.eps),
            sink_argument(job),
        )
        return config.launch("norm/forward.cu", "norm_forward", min(groups, clusters), arguments)
