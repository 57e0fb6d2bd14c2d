"""The norms on cuDNN, with the checks, results and references of the native ones.

cuDNN's graph takes dense arrays. It forms gamma + 1, normalizes, and casts to FP8 by a given scale.
The tile kernel does the rest, in passes of its own: it packs operands, adds the residual, and makes
every other cast.
"""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from te_rtc.core.cudnn_norm import CudnnNorm, NormProblem
from te_rtc.core.dtypes import FP8, DType, float32, uint8
from te_rtc.core.gpu import Feature, Gpu
from te_rtc.core.plan import Plan, Zero
from te_rtc.core.spec import VECTOR_BYTES, Buffer, HostArray, Shape, ceil_div, round_up
from te_rtc.ops.cast.sinks import Sinks
from te_rtc.ops.cast.stored import CastArgs, Stored
from te_rtc.ops.matrix import as_matrix
from te_rtc.ops.norm.backward import NormBackward, NormBackwardArgs, NormGradients
from te_rtc.ops.norm.forward import NormArgs, NormForward, NormResults
from te_rtc.ops.norm.shared import Norm
from te_rtc.ops.tile import TileJob, Values, copy, plan_job

_REGISTER_FILE_BYTES = 256 << 10  # of an SM


def _workspace_bytes(gpu: Gpu, rows: int, cols: int, backward: bool) -> int:
    """What cuDNN may use. A plan cannot ask it, so this is sized from 9.19's needs on Hopper.

    Its blocks exchange a few statistics for each piece of a row. Backward, each also leaves float32
    sums for dgamma and dbeta, which it held in registers. An engine that wants more is passed over.
    """
    statistics = 64 * rows * ceil_div(cols, 4096)
    sums = min(8 * round_up(rows, 32) * cols, gpu.sms * _REGISTER_FILE_BYTES) * backward
    return (64 << 10) + statistics + sums


class _Builder:
    """The plan round one cuDNN step. An operand is read or written in place where it can be."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu, self.plan = gpu, Plan()
        self.operands: dict[str, Buffer] = {}  # by cuDNN's names for them

    def scratch(self, role: str, shape: Shape, dtype: DType) -> Buffer:
        buffer = Buffer(shape, dtype, name=f"cudnn_{role}")
        self.plan += Plan(scratch={buffer.name: buffer})
        return buffer

    def store(self, target: Buffer, transform: str, *sources: Buffer) -> None:
        values = Values(tuple(map(as_matrix, sources)), transform)
        self.plan += plan_job(self.gpu, TileJob(values, as_matrix(target)))

    def read(self, *sources: Buffer | None) -> None:
        for source in filter(None, sources):
            self.operands[source.name] = source
            if source.strided or source.align < VECTOR_BYTES:
                self.operands[source.name] = self.scratch(source.name, source.shape, source.dtype)
                self.store(self.operands[source.name], "Identity", source)


class _OnCudnn(Norm):
    rounds_gain: ClassVar[bool] = False  # gamma + 1, to gamma's type

    def gain(self, gamma: HostArray) -> HostArray:
        exact = super().gain(gamma)
        return exact.astype(gamma.dtype).astype(np.float64) if self.rounds_gain else exact

    def _sms(self, gpu: Gpu) -> int | None:
        return self.usable_sms(gpu) if self.sm_margin else None

    def _step(self, builder: _Builder, sms: int | None, eps: float = 0) -> Plan:
        operands = builder.operands
        backward, x = "dy" in operands, operands["x"]
        rows, cols = math.prod(x.shape[:-1]), x.shape[-1]
        types = x.dtype, operands["gamma"].dtype, operands["dy" if backward else "y"].dtype
        nbytes = _workspace_bytes(builder.gpu, rows, cols, backward)
        gain = operands["gamma"].dtype if self.rounds_gain else float32
        options = sms, nbytes, gain if self.zero_centered_gamma else None
        problem = NormProblem(self.centers, backward, rows, cols, *types, *options)
        pointers = tuple((role, buffer.pointer) for role, buffer in operands.items())
        workspace = Buffer((nbytes,), uint8, name="cudnn_workspace")
        return Plan(
            (CudnnNorm(problem, pointers, workspace.pointer, eps),), {workspace.name: workspace}
        )


@dataclass(frozen=True)
class CudnnNormForward(NormForward, _OnCudnn):
    def plan(self, gpu: Gpu, args: NormArgs[Buffer], out: NormResults[Buffer]) -> Plan:
        x, sms, builder = args.x, self._sms(gpu), _Builder(gpu)
        sinks = self.sinks(x.shape, x.dtype)
        if x.size and (fp8 := self._fp8_in_graph(gpu, args.cast)):
            y = out.y.data
            if y is None or y.align < VECTOR_BYTES:
                y = builder.scratch("y", x.shape, fp8)
            largest = builder.operands["amax"] = builder.scratch("amax", (1,), float32)
            builder.plan += Plan((Zero(largest.pointer, largest.nbytes),))
            builder.read(args.cast.scale)
            self._normalize(builder, args, out, y, sms)
            _finish_cast(builder, sinks, args.cast, out.y)
            return builder.plan
        y = out.y.data
        if self.format or y is None:
            y = builder.scratch("y", x.shape, sinks.dtype)
        if x.size:
            self._normalize(builder, args, out, y, sms)
        if self.format:
            builder.plan += sinks.plan(gpu, Values((as_matrix(y),)), args.cast, out.y)
        return builder.plan

    def _fp8_in_graph(self, gpu: Gpu, cast: CastArgs[Buffer]) -> DType | None:
        """The type that the graph casts to, if any.

        cuDNN has no FP8 without the GPU's instructions. A scale that is verified needs y kept, to
        cast it again.
        """
        fmt = self.format
        if not (fmt and cast.scale and gpu.has(Feature.FP8_CONVERSION)):
            return None
        return fmt.dtype if fmt.dtype in FP8 and not fmt.window else None

    def _normalize(
        self,
        builder: _Builder,
        args: NormArgs[Buffer],
        out: NormResults[Buffer],
        y: Buffer,
        sms: int | None,
    ) -> None:
        if args.residual and out.summed:
            builder.store(out.summed, "Add", args.x, args.residual)
            builder.operands["x"] = out.summed
        else:
            builder.read(args.x)
        builder.read(args.gamma, args.beta)
        builder.operands |= {"y": y, "rstd": out.rstd} | ({"mean": out.mean} if out.mean else {})
        builder.plan += self._step(builder, sms, self.eps)


def _finish_cast(
    builder: _Builder, sinks: Sinks, cast: CastArgs[Buffer], out: Stored[Buffer]
) -> None:
    """Fills in every part of the result from the graph's rowwise bytes and its amax."""
    gpu, y, largest = builder.gpu, builder.operands["y"], builder.operands["amax"]
    job = sinks.job(Values((as_matrix(largest),)), cast, out)
    if job.rowwise and y is not out.data:
        builder.plan += copy(gpu, as_matrix(y), job.rowwise)
    if job.colwise:
        builder.plan += copy(gpu, as_matrix(y), job.colwise, transposed=True)
    # Casting the largest value alone leaves scale_inv and amax as casting them all would.
    byte = as_matrix(builder.scratch("largest", largest.shape, y.dtype))
    builder.plan += plan_job(gpu, replace(job, rowwise=byte, colwise=None))


@dataclass(frozen=True)
class CudnnNormBackward(NormBackward, _OnCudnn):
    def plan(self, gpu: Gpu, args: NormBackwardArgs[Buffer], out: NormGradients[Buffer]) -> Plan:
        x, sms, builder = args.x, self._sms(gpu), _Builder(gpu)
        sums = [total for total in (out.dgamma, out.dbeta) if total]
        if not x.size:
            return Plan(tuple(Zero(total.pointer, total.nbytes) for total in sums))
        builder.read(args.dy, x, args.gamma, args.mean, args.rstd)
        builder.operands |= {total.name: total for total in sums}
        dx = builder.scratch("dx", x.shape, x.dtype) if args.residual else out.dx
        builder.operands["dx"] = dx
        builder.plan += self._step(builder, sms)
        if args.residual:
            builder.store(out.dx, "Add", dx, args.residual)
        return builder.plan


class RoundedGainForward(CudnnNormForward):
    rounds_gain = True


class RoundedGainBackward(CudnnNormBackward):
    rounds_gain = True
