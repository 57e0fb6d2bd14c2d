"""The activation between two grouped GEMMs, with a weight on each row, on sums in memory."""

from dataclasses import dataclass
from functools import reduce
from typing import Generic, NamedTuple

import numpy as np

from te_rtc.core.dtypes import DType, as_dtype, float32
from te_rtc.core.formats import QuantFormat, Scaling
from te_rtc.core.gpu import WARP, Gpu
from te_rtc.core.kernel import CudaType, Kernel
from te_rtc.core.plan import Argument, Launch, Plan, i32, i64
from te_rtc.core.record import T
from te_rtc.core.spec import Buffer, HostArray, Shape, Spec, ceil_div, pointer_to
from te_rtc.ops.activation.operators import ActivationBase
from te_rtc.ops.cast.sinks import Sinks
from te_rtc.ops.cast.stored import NO_CAST_ARGS, CastArgs, Stored
from te_rtc.ops.matrix import as_matrix
from te_rtc.ops.routing.rows import vector_for, weighed
from te_rtc.ops.scaling import Amax, amax_argument
from te_rtc.ops.tile import Values

_DOTS_THREADS, _DOTS_REGISTERS = 256, 64


class Rows(NamedTuple, Generic[T]):
    """What the activation reads. With `x`, the sums are dy and the values are the gradient at x."""

    sums: T
    x: T | None
    weights: T | None  # float32


@dataclass(frozen=True)
class DotsConfig:
    """Cfg of cuda_src/grouped/activation_dots.cu."""

    element: DType
    function: CudaType
    gradient: CudaType
    amax: bool
    vector: int
    threads: int
    min_blocks: int


@dataclass(frozen=True)
class RowActivation(ActivationBase):
    format: QuantFormat | None = None

    @property
    def halves(self) -> int:
        return len(self._functions)

    @property
    def measures(self) -> bool:
        """Whether the cast needs the amax of all the values."""
        return self.format is not None and self.format.policy is Scaling.CURRENT

    @property
    def cuda_types(self) -> tuple[CudaType, CudaType]:
        """The transforms of the function and of its gradient."""
        return CudaType(self._transform("Forward")), CudaType(self._transform("Backward"))

    @property
    def argument(self) -> Argument:
        return self._arguments

    def y_shape(self, x: Shape) -> Shape:
        return self._y_shape(x)

    def sinks(self, sums: Spec | HostArray, x: Spec | HostArray | None) -> Sinks:
        shape = self._y_shape(sums.shape) if x is None else x.shape
        return Sinks(self.format, shape, 1, as_dtype(sums.dtype))

    def reference(self, rows: Rows[HostArray]) -> tuple[Stored[HostArray], HostArray | None]:
        """The values, and with x each row's dot product of dy with the activation."""
        points = self._points(rows.sums if rows.x is None else rows.x)
        values, dots = reduce(np.multiply, (value for value, _ in points)), None
        if rows.x is not None:
            dy = rows.sums.astype(np.float64)
            dots = (dy * values).sum(-1).astype(np.float32)
            others = [value for value, _ in points[::-1]] if self.halves > 1 else [np.ones(())]
            pairs = zip(points, others, strict=True)
            values = np.concatenate([slope * dy * other for (_, slope), other in pairs], -1)
        if rows.weights is not None:
            values = values * rows.weights[:, None]
        return self.sinks(rows.sums, rows.x).reference(values, NO_CAST_ARGS), dots

    def plan(self, gpu: Gpu, rows: Rows[Buffer], out: Stored[Buffer], measured: bool) -> Plan:
        """Applies the activation in the tile kernel.

        If `measured`, out.amax already holds the amax.
        """
        sums, x, weights = rows
        if x is None:
            keeps_zero = any(f.at(np.zeros(()), self._options)[0] == 0 for f in self._functions)
            values = Values(
                self._halves(sums), self._transform("Forward"), 1, self.argument, keeps_zero
            )
        else:
            inputs = *self._halves(x), as_matrix(sums)
            values = Values(inputs, self._transform("Backward"), self.halves, self.argument)
        cast = CastArgs(known_amax=out.amax) if measured else NO_CAST_ARGS
        return self.sinks(sums, x).plan(gpu, weighed(values, pointer_to(weights)), cast, out)

    def plan_dots(self, gpu: Gpu, rows: Rows[Buffer], dots: Buffer, out: Stored[Buffer]) -> Plan:
        """Computes each row's dot product, from dense arrays.

        If the cast `measures`, the same kernel leaves the values' amax in out.amax.
        """
        (count, cols), warps = rows.sums.shape, _DOTS_THREADS // WARP
        shared_bytes = warps * float32.size
        resident = gpu.resident_blocks(_DOTS_THREADS, _DOTS_REGISTERS, shared_bytes)
        amax = Amax(out.amax.pointer, accumulate=False) if out.amax and self.measures else None
        config = DotsConfig(
            rows.sums.dtype, *self.cuda_types, bool(amax), vector_for(cols), _DOTS_THREADS, resident
        )
        pointers = map(pointer_to, (*rows, dots))
        members = *pointers, amax_argument(amax), i64(cols), i32(count), self.argument
        # One wave, since a block that publishes amax is slow to leave.
        blocks = max(1, min(ceil_div(count, warps), gpu.sms * resident))
        kernel = Kernel("grouped/activation_dots.cu", "activation_dots", config)
        return Plan((Launch(kernel, blocks, _DOTS_THREADS, members, shared_bytes),))
