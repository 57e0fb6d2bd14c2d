"""A linear layer's GEMM that adds a residual, which cuBLASLt reads in its epilogue."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Generic, NamedTuple

from te_rtc.core.gpu import Gpu
from te_rtc.core.operator import Operator
from te_rtc.core.plan import Plan
from te_rtc.core.quantizers import Array, Quantized
from te_rtc.core.record import T
from te_rtc.core.spec import VECTOR_BYTES, Buffer, HostArray, Spec, require_shape
from te_rtc.interop.dispatch import call
from te_rtc.ops.cast.stored import NO_CAST_ARGS
from te_rtc.ops.gemm.fallback import first_sound_plan
from te_rtc.ops.gemm.function import operand_args
from te_rtc.ops.gemm.operator import Gemm
from te_rtc.ops.gemm.plan import PlainGemm
from te_rtc.ops.gemm.records import GemmArgs, OperandArgs
from te_rtc.ops.gemm.staging import Stage
from te_rtc.ops.matrix import as_matrix
from te_rtc.ops.tile import TileJob, Values, plan_job


def gemm_plus(
    residual: Array,
    a: Array | Quantized,
    b: Array | Quantized,
    *,
    trans_b: bool = False,
    bias: Array = None,
    split_accumulator: bool = True,
) -> Array:
    """residual + a @ op(b) + bias, as a new array of the residual's shape and dtype."""
    a_args, a_axis, a_format = operand_args("a", a, True)
    b_args, b_axis, b_format = operand_args("b", b, trans_b)
    options = False, trans_b, None, split_accumulator, a_axis, b_axis, a_format, b_format
    gemm = Gemm(*options, accumulate=True)
    return call(GemmPlus, (gemm,), GemmPlusArgs(a_args, b_args, bias, residual)).d


class GemmPlusArgs(NamedTuple, Generic[T]):
    a: OperandArgs[T]
    b: OperandArgs[T]
    bias: T | None
    residual: T


class GemmPlusResults(NamedTuple, Generic[T]):
    d: T


@dataclass(frozen=True)
class GemmPlus(Operator[GemmPlusArgs, GemmPlusResults]):
    gemm: Gemm  # which accumulates

    def outputs(self, args: GemmPlusArgs[Buffer]) -> GemmPlusResults[Spec]:
        shape = self.gemm.plain(_onto_residual(args)).shape
        self.gemm.outputs(_onto_residual(args))
        require_shape("residual", args.residual, shape, "this GEMM")
        return GemmPlusResults(Spec(shape, args.residual.dtype))

    def reference(self, args: GemmPlusArgs[HostArray]) -> GemmPlusResults[HostArray]:
        d = self.gemm.reference(_onto_residual(args)).d
        assert d is not None
        return GemmPlusResults(d)

    def plan(self, gpu: Gpu, args: GemmPlusArgs[Buffer], out: GemmPlusResults[Buffer]) -> Plan:
        plain = self.gemm.plain(_onto_residual(args))
        return first_sound_plan(gpu, partial(_plan, plain, args.residual, out.d))[1]


def _onto_residual(args: GemmPlusArgs[T]) -> GemmArgs[T]:
    return GemmArgs(args.a, args.b, args.bias, None, args.residual, NO_CAST_ARGS)


def _plan(plain: PlainGemm, residual: Buffer, out: Buffer, gpu: Gpu) -> Plan:
    """Where cuBLASLt cannot read the residual as it lies, or write the result, a kernel adds it."""
    c, d = as_matrix(residual, plain.split), as_matrix(out, plain.split)
    plan = plain.plan(gpu, d)
    step = plain.only_step_on(d, plan)
    if step and not residual.strided and residual.align == VECTOR_BYTES:
        return Plan((*plan.steps[:-1], replace(step, c=c.pointer)), plan.scratch)
    if plain.bias:  # one kernel adds both, if the GEMM can then add to its result in place
        unbiased, stage = replace(plain, bias=None), Stage(gpu)
        if unbiased.only_step_on(d, plan := unbiased.plan(gpu, d)):
            stage.add_bias(c, plain.bias, d)
            return stage.plan + plan
    product = replace(plain, accumulate=False).plan(gpu, d)
    return product + plan_job(gpu, TileJob(Values((d, c), "Add"), d)) if out.size else product
