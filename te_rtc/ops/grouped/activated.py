"""A grouped GEMM over m, and then an activation or its gradient, with a row's weight and a cast.

The values are those of the two calls in a row, whether the GEMM's epilogue takes part or not.
With no offsets, b is one matrix and the GEMM is dense.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic, NamedTuple

from te_rtc.core.dtypes import float32
from te_rtc.core.formats import Quantizer, format_of
from te_rtc.core.gpu import Gpu
from te_rtc.core.operator import Operator
from te_rtc.core.plan import Plan
from te_rtc.core.quantizers import Array, Quantized
from te_rtc.core.record import T
from te_rtc.core.spec import Buffer, HostArray, Spec, require_dtype, require_shape
from te_rtc.interop.dispatch import call
from te_rtc.ops.cast.stored import NO_CAST_ARGS, Stored, pruned_format, values_of
from te_rtc.ops.gemm.staging import Stage
from te_rtc.ops.grouped import tuning
from te_rtc.ops.grouped.activation import RowActivation, Rows
from te_rtc.ops.grouped.epilogue import fusion_for, plan_fused
from te_rtc.ops.grouped.function import grouped_call
from te_rtc.ops.grouped.operator import GroupedArgs, GroupedGemm
from te_rtc.ops.grouped.plan import plan_grouped
from te_rtc.ops.routing.rows import dense


def grouped_activation(
    a: Array | Quantized,
    b: Array | Quantized,
    offsets: Array | None,
    activation: RowActivation,
    how: Quantizer | None,
    weights: Array | None = None,
    keeps_x: bool = True,
    **options: Any,
) -> tuple[Array, Array | None]:
    """f(x) times its rows' `weights`, and x, which is `grouped_gemm(a, b, offsets, **options)`."""
    gemm, operands = grouped_call(a, b, offsets, **options)
    settings = GroupedGemm(*gemm), _casting(activation, how), keeps_x, False
    found = call(GroupedActivation, settings, ActivatedArgs(operands, None, weights))
    return values_of(found.values, how, -1, None), found.sums


def grouped_activation_bwd(
    a: Array | Quantized,
    b: Array | Quantized,
    offsets: Array | None,
    x: Array,
    activation: RowActivation,
    how: Quantizer | None,
    weights: Array | None = None,
    dweights: bool = False,
    **options: Any,
) -> tuple[Array, Array | None]:
    """The gradients of `grouped_activation` for x and the weights, where the GEMM gives dy."""
    gemm, operands = grouped_call(a, b, offsets, **options)
    settings = GroupedGemm(*gemm), _casting(activation, how), False, dweights
    found = call(GroupedActivation, settings, ActivatedArgs(operands, x, weights))
    return values_of(found.values, how, -1, None), found.dweights


def _casting(activation: RowActivation, how: Quantizer | None) -> RowActivation:
    return replace(activation, format=format_of("how", how) if how else None)


class ActivatedArgs(NamedTuple, Generic[T]):
    gemm: GroupedArgs[T]
    x: T | None  # for the gradient
    weights: T | None


class ActivatedResults(NamedTuple, Generic[T]):
    values: Stored[T]
    sums: T | None
    dweights: T | None


@dataclass(frozen=True)
class GroupedActivation(Operator[ActivatedArgs, ActivatedResults]):
    gemm: GroupedGemm
    activation: RowActivation
    keeps_sums: bool
    dweights: bool

    def outputs(self, args: ActivatedArgs[Buffer]) -> ActivatedResults[Spec]:
        sums, fmt = self.gemm.outputs(args.gemm).d, self.activation.format
        if sums.ndim != 2:
            raise ValueError("b is one matrix; use one for each group, or give no offsets")
        if fmt and fmt.takes_scale:
            raise ValueError("how takes a scale; use te.Current(), te.Block() or te.MXFP8()")
        if args.x:
            require_dtype("x", args.x, (sums.dtype,))
            shape = sums.shape[0], self.activation.halves * sums.shape[1]
            require_shape("x", args.x, shape, f"the gradient of {self.activation.name}")
        if args.weights:
            require_dtype("weights", args.weights, (float32,))
            require_shape("weights", args.weights, sums.shape[:1], "a")
        elif self.dweights:
            raise ValueError("dweights is True, but there are no weights; give one for each row")
        values = self.activation.sinks(sums, args.x).outputs(NO_CAST_ARGS)
        dweights = args.weights if self.dweights else None
        return ActivatedResults(values, sums if self.keeps_sums else None, dweights)

    def reference(self, args: ActivatedArgs[HostArray]) -> ActivatedResults[HostArray]:
        sums = self.gemm.reference(args.gemm).d
        values, dots = self.activation.reference(Rows(sums, args.x, args.weights))
        return ActivatedResults(
            values, sums if self.keeps_sums else None, dots if self.dweights else None
        )

    def plan(self, gpu: Gpu, args: ActivatedArgs[Buffer], out: ActivatedResults[Buffer]) -> Plan:
        activation, problem, stage = self.activation, self.gemm.problem(args.gemm), Stage(gpu)
        sums = out.sums or Buffer.named("grouped.sums", self.gemm.outputs(args.gemm).d)
        rows = Rows(sums, _dense(stage, args.x), _dense(stage, args.weights))
        plan_gemm = partial(plan_grouped, gpu, problem, sums, self.gemm.split_accumulator)

        fusion = fusion_for(gpu, problem, activation, rows)
        if fusion and tuning.fuses(fusion, backward=args.x is not None):
            plan = plan_fused(
                gpu, plan_gemm, fusion, activation, rows, self.keeps_sums, out.values, out.dweights
            )
            return stage.plan + plan
        plan = stage.plan + Plan(scratch={} if out.sums else {sums.name: sums}) + plan_gemm()
        if out.dweights:
            plan += activation.plan_dots(gpu, rows, out.dweights, out.values)
        return plan + activation.plan(gpu, rows, out.values, self.dweights and activation.measures)

    def pruned(self, read: ActivatedResults[bool]) -> "GroupedActivation":
        fmt = pruned_format(self.activation.format, read.values)
        activation = replace(self.activation, format=fmt)
        return GroupedActivation(self.gemm, activation, bool(read.sums), bool(read.dweights))


def _dense(stage: Stage, x: Buffer | None) -> Buffer | None:
    pointer = dense(stage, x)
    return Buffer(x.shape, x.dtype, name=pointer.buffer) if x and pointer else None
