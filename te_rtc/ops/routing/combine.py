"""The sum over each token's experts, and the gradient of its weights.

That of its rows is `gather` with the same weights, `by_row`.
"""

from dataclasses import dataclass
from typing import Generic, NamedTuple

import numpy as np

from te_rtc.core import dtypes
from te_rtc.core.dtypes import DType, float32
from te_rtc.core.formats import numerics
from te_rtc.core.gpu import WARP, Gpu
from te_rtc.core.kernel import Kernel
from te_rtc.core.operator import Operator
from te_rtc.core.plan import Launch, Plan, i32, i64
from te_rtc.core.quantizers import Array
from te_rtc.core.record import T
from te_rtc.core.spec import Buffer, HostArray, Spec, ceil_div, require_dtype
from te_rtc.interop.dispatch import call
from te_rtc.ops.gemm.staging import Stage
from te_rtc.ops.glue import Result
from te_rtc.ops.routing.rows import dense, picked, vector_for
from te_rtc.ops.routing.sort import Routing
from te_rtc.ops.scaling import Amax, amax_argument

_BYTES_IN_FLIGHT = 16  # for each element of a thread's vector
_REGISTERS = 64


class WeightGradients(NamedTuple, Generic[T]):
    dweights: T
    amax: T  # of the rows' gradient


def combine(x: Array, routing: Routing, dtype: DType, weights: Array | None = None) -> Array:
    """Each token's sum over its slots of their rows of x, times their `weights` if there are any.

    It is summed in float32, in the order of the slots. A slot with no expert is left out.
    """
    return call(Combine, (dtype,), CombineArgs(x, routing.rows, weights)).y


def weight_gradients(dy: Array, x: Array, routing: Routing, weights: Array) -> WeightGradients:
    """The gradient of `combine`'s weights, given dy for its result.

    A slot with no expert gets zero.
    """
    return call(WeightGradient, (), WeightGradientArgs(dy, x, routing.rows, weights))


def _routed(weights: HostArray, rows: HostArray) -> HostArray:
    return np.where(rows < 0, np.float32(0), weights.astype(np.float32))


class CombineArgs(NamedTuple, Generic[T]):
    x: T
    rows: T
    weights: T | None


@dataclass(frozen=True)
class CombineConfig:
    """Cfg of cuda_src/routing/combine.cu."""

    input: DType
    weight: DType
    output: DType
    vector: int
    batch: int
    threads: int = 128


@dataclass(frozen=True)
class Combine(Operator[CombineArgs, Result]):
    dtype: DType

    def outputs(self, args: CombineArgs[Buffer]) -> Result[Spec]:
        for x in filter(None, (args.x, args.weights)):
            require_dtype(x.name, x, dtypes.FLOATS)
        return Result(Spec((*args.rows.shape[:-1], args.x.shape[-1]), self.dtype))

    def reference(self, args: CombineArgs[HostArray]) -> Result[HostArray]:
        terms = picked(args.x.astype(np.float64), args.rows)
        if args.weights is not None:
            terms *= _routed(args.weights, args.rows)[..., None]
        return Result(terms.sum(-2).astype(np.float32).astype(self.dtype.numpy))

    def plan(self, gpu: Gpu, args: CombineArgs[Buffer], out: Result[Buffer]) -> Plan:
        (x, rows, weights), stage = args, Stage(gpu)
        if out.y.size == 0:
            return Plan()
        cols, top_k = x.shape[-1], rows.shape[-1]
        batch = max(1, min(top_k, _BYTES_IN_FLIGHT // x.dtype.size))
        weight = weights.dtype if weights else float32
        config = CombineConfig(x.dtype, weight, self.dtype, vector_for(cols), int(batch))
        across = ceil_div(cols, config.threads * config.vector)
        pointers = dense(stage, x), rows.pointer, dense(stage, weights), out.y.pointer
        members = *pointers, i64(cols), i32(top_k), i32(across)
        kernel, blocks = (
            Kernel("routing/combine.cu", "combine", config),
            out.y.size // cols * across,
        )
        return stage.plan + Plan((Launch(kernel, blocks, config.threads, members),))


class WeightGradientArgs(NamedTuple, Generic[T]):
    dy: T
    x: T
    rows: T
    weights: T


@dataclass(frozen=True)
class WeightGradientConfig:
    """Cfg of cuda_src/routing/weight_gradients.cu."""

    gradient: DType
    input: DType
    weight: DType
    vector: int
    batch: int
    threads: int
    min_blocks: int


@dataclass(frozen=True)
class WeightGradient(Operator[WeightGradientArgs, WeightGradients]):
    def outputs(self, args: WeightGradientArgs[Buffer]) -> WeightGradients[Spec]:
        for x in args.dy, args.x, args.weights:
            require_dtype(x.name, x, dtypes.FLOATS)
        return WeightGradients(args.weights, Spec((1,), float32))

    def reference(self, args: WeightGradientArgs[HostArray]) -> WeightGradients[HostArray]:
        dy, x, rows, weights = args
        wide = dy.astype(np.float32)[..., None, :]
        dots = np.where(rows < 0, 0, (picked(x.astype(np.float64), rows) * wide).sum(-1))
        amax = numerics.amax(wide * _routed(weights, rows)[..., None])
        return WeightGradients(dots.astype(np.float32).astype(weights.dtype), np.reshape(amax, 1))

    def plan(
        self, gpu: Gpu, args: WeightGradientArgs[Buffer], out: WeightGradients[Buffer]
    ) -> Plan:
        (dy, x, rows, weights), stage = args, Stage(gpu)
        cols, threads = x.shape[-1], 256
        warps, batch = threads // WARP, _BYTES_IN_FLIGHT // (x.dtype.size + dy.dtype.size)
        shared_bytes = warps * float32.size
        resident = gpu.resident_blocks(threads, _REGISTERS, shared_bytes)
        types = dy.dtype, x.dtype, weights.dtype
        config = WeightGradientConfig(*types, vector_for(cols), batch, threads, resident)
        members = (
            *(dense(stage, dy), dense(stage, x), rows.pointer, dense(stage, weights)),
            out.dweights.pointer,
            amax_argument(Amax(out.amax.pointer, accumulate=False)),
            *(i64(cols), i32(rows.size), i32(rows.shape[-1])),
        )
        # One wave, since a block that publishes amax is slow to leave.
        blocks = max(1, min(ceil_div(rows.size, warps), gpu.sms * resident))
        kernel = Kernel("routing/weight_gradients.cu", "weight_gradients", config)
        return stage.plan + Plan((Launch(kernel, blocks, threads, members, shared_bytes),))
