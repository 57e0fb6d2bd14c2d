"""What follows a GEMM: GELU or its gradient, a cast to FP8, and a bias's gradient.

Each is planned as the GEMM and then the tile kernel. Where the GEMM turns out to be one
plain Matmul and the GPU offers it, that step takes the work over.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from te_rtc.core import dtypes
from te_rtc.core.dtypes import DType
from te_rtc.core.formats import QuantFormat
from te_rtc.core.gpu import GemmFeature, Gpu
from te_rtc.core.matmul import Epilogue, Matmul
from te_rtc.core.plan import Plan, Zero, f32
from te_rtc.core.pointer import Pointer
from te_rtc.core.record import T
from te_rtc.core.spec import VECTOR_BYTES, Buffer, HostArray, Spec, pointer_to
from te_rtc.ops.activation.functions import GELU, Options
from te_rtc.ops.cast.sinks import Sinks
from te_rtc.ops.cast.stored import CastArgs, Stored
from te_rtc.ops.gemm.operand import Operand
from te_rtc.ops.gemm.plan import THIN, PlainGemm
from te_rtc.ops.gemm.records import GemmArgs, GemmResults
from te_rtc.ops.gemm.staging import Stage
from te_rtc.ops.matrix import Matrix, as_matrix
from te_rtc.ops.tile import Values, plan_job

_GELU_OPTIONS = tuple(map(f32, Options()))


@dataclass(frozen=True)
class FusedGemm:
    plain: PlainGemm
    dtype: DType
    gelu: bool
    gelu_input: Buffer | None  # for the gradient of GELU
    dbias: str | None
    format: QuantFormat | None

    @property
    def _sinks(self) -> Sinks:
        shape, split = self.plain.shape, self.plain.split
        return Sinks(self.format, shape, split, self.dtype, self.dbias == "d")

    def sunk(self, out: GemmResults[Buffer]) -> Stored[Buffer]:
        """The results that are the finished values, or follow from them."""
        stored = out.stored._replace(dbias=None) if self.summed else out.stored
        return stored if self.format else stored._replace(data=out.d)

    @property
    def summed(self) -> Operand | None:
        """The operand whose sum over k is dbias."""
        return {"a": self.plain.a, "b": self.plain.b}.get(self.dbias or "")

    @property
    def needs_whole_sums(self) -> bool:
        """Whether the result is more than the sums, which could be added up piece by piece."""
        return bool(self.gelu or self.format or self.gelu_input)

    @property
    def _held(self) -> DType:
        """What the sums are rounded to. A cast with one scale reads unrounded values."""
        cast_next = self.format and not (self.format.block or self.gelu or self.gelu_input)
        return dtypes.float32 if cast_next else self.dtype

    def outputs(self, cast: CastArgs[Buffer]) -> GemmResults[Spec]:
        dbias = Spec(self.summed.kept, self.dtype) if self.summed else None
        gelu_input = Spec(self.plain.shape, self.dtype) if self.gelu else None
        return self._results(self._sinks.outputs(cast), dbias, gelu_input)

    def _results(self, sunk: Stored[T], dbias: T | None, gelu_input: T | None) -> GemmResults[T]:
        if dbias is not None:
            sunk = sunk._replace(dbias=dbias)
        if self.format:
            return GemmResults(None, sunk, gelu_input)
        return GemmResults(sunk.data, Stored(dbias=sunk.dbias), gelu_input)

    def reference(self, exact: HostArray, args: GemmArgs[HostArray]) -> GemmResults[HostArray]:
        values = z = exact.astype(self._held.numpy)
        if self.gelu:
            values, _ = GELU.at(z.astype(np.float64), Options())
        elif args.gelu_input is not None:
            _, slope = GELU.at(args.gelu_input.astype(np.float64), Options())
            values = z.astype(np.float64) * slope
        dbias = None
        if operand := self.summed:
            total = operand.values(args.a if operand is self.plain.a else args.b).sum(-1)
            dbias = total.reshape(operand.kept).astype(self.dtype.numpy)
        sunk = self._sinks.reference(values, args.cast)
        return self._results(sunk, dbias, z if self.gelu else None)

    def plan(self, gpu: Gpu, cast: CastArgs[Buffer], out: GemmResults[Buffer]) -> Plan:
        dbias = out.stored.dbias
        if out.d and not self.needs_whole_sums:
            plan = self.plain.plan(gpu, self._matrix(out.d))
            if dbias and (fused := self._summing_in_cublaslt(gpu, plan, out.d, dbias)):
                return fused
        else:
            z = out.gelu_input or Buffer(self.plain.shape, self._held, name="gemm.z")
            plan = self.plain.plan(gpu, self._matrix(z))
            plan = (
                self._gelu_in_cublaslt(gpu, plan, z, out)
                or self._cast_in_cublaslt(gpu, plan, z, cast, out)
                or plan + self._in_tile_kernel(gpu, z, cast, out)
            )
        if self.summed and dbias:
            plan += self.summed.plan_sum(gpu, dbias)
        return plan

    def _matrix(self, buffer: Buffer) -> Matrix:
        return as_matrix(buffer, self.plain.split)

    def _in_tile_kernel(
        self, gpu: Gpu, z: Buffer, cast: CastArgs[Buffer], out: GemmResults[Buffer]
    ) -> Plan:
        sums = self._matrix(z)
        if self.gelu:
            values = Values((sums,), f"Forward<{GELU.cuda}>", options=_GELU_OPTIONS)
        elif self.gelu_input:
            inputs = self._matrix(self.gelu_input), sums
            values = Values(inputs, f"Backward<{GELU.cuda}>", options=_GELU_OPTIONS)
        else:
            values = Values((sums,))
        scratch = Plan(scratch={} if self.gelu else {z.name: Spec(z.shape, z.dtype)})
        return scratch + self._sinks.plan(gpu, values, cast, self.sunk(out))

    def _summing_in_cublaslt(self, gpu: Gpu, plan: Plan, d: Buffer, dbias: Buffer) -> Plan | None:
        step = _lone_matmul(plan, d.pointer)
        if not (step and _is_16_bit(step)) or step.bias:
            return None
        # cuBLASLt sums only an operand in which k is strided, as it is in dy.T @ x.
        if step.a.k_contiguous or step.b.k_contiguous or not gpu.offers(GemmFeature.EPILOGUES):
            return None
        epilogue = Epilogue.SUM_A if self.dbias == "a" else Epilogue.SUM_B
        return _ending_in(plan, epilogue=epilogue, dbias=dbias.pointer)

    def _gelu_in_cublaslt(
        self, gpu: Gpu, plan: Plan, z: Buffer, out: GemmResults[Buffer]
    ) -> Plan | None:
        step = _lone_matmul(plan, z.pointer)
        if not (out.d and step and _is_16_bit(step)):
            return None
        d, x = self._matrix(out.d), self._matrix(self.gelu_input or z)
        if x.pitch != x.cols or min(x.row_align, d.row_align) < VECTOR_BYTES:
            return None
        if not gpu.offers(GemmFeature.EPILOGUES) or (step.bias and not self.gelu):
            return None
        epilogue = Epilogue.GELU if self.gelu else Epilogue.DGELU
        dbias = pointer_to(self.sunk(out).dbias)
        return _ending_in(plan, d=d.pointer, epilogue=epilogue, gelu_input=x.pointer, dbias=dbias)

    def _cast_in_cublaslt(
        self, gpu: Gpu, plan: Plan, z: Buffer, cast: CastArgs[Buffer], out: GemmResults[Buffer]
    ) -> Plan | None:
        step, fmt = _lone_matmul(plan, z.pointer), self.format
        if not (step and fmt and cast.scale and gpu.offers(GemmFeature.FP8_RESULT)):
            return None
        if self.gelu or self.gelu_input or fmt.colwise or fmt.window:
            return None
        types = {step.a.dtype, step.b.dtype}
        if step.a.block or not types <= {*dtypes.FP8} or fmt.dtype not in types:
            return None
        stage = Stage(gpu)
        largest = stage.scratch("amax", dtypes.float32, 1, 1)
        job = self._sinks.job(Values((largest,)), cast, self.sunk(out))
        if job.rowwise is None or job.rowwise.row_align < VECTOR_BYTES:
            return None
        fp8 = {"d": job.rowwise.pointer, "dtype": fmt.dtype, "amax": largest.pointer}
        plan = _ending_in(plan, d_scale=stage.row(cast.scale, dtypes.float32, 1), **fp8)
        # Casting the largest value alone leaves scale_inv and amax as casting them all would.
        job = replace(job, rowwise=stage.scratch("largest", fmt.dtype, 1, 1))
        clear = Plan((Zero(largest.pointer, dtypes.float32.size),))
        return clear + stage.plan + plan + plan_job(gpu, job)


def _lone_matmul(plan: Plan, target: Pointer) -> Matmul | None:
    """The last step, if it writes `target` from two matrices and at most a bias."""
    step = plan.steps[-1] if plan.steps else None
    if not isinstance(step, Matmul) or step.d != target:
        return None
    return None if step.accumulate or step.alpha or step.batch > 1 else step


def _is_16_bit(step: Matmul) -> bool:
    """Whether the GEMM is in 16 bits and not thin.

    It is then aligned throughout, as cuBLASLt's kernels with epilogues need.
    """
    thin = min(step.m, step.n, step.k) < THIN
    return step.a.dtype is step.dtype and step.dtype.size == 2 and not thin


def _ending_in(plan: Plan, **changes: Any) -> Plan:
    *steps, last = plan.steps
    return Plan((*steps, replace(last, **changes)), plan.scratch)
