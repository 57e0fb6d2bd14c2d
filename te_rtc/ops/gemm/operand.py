"""An argument of gemm: which of its axes are summed over, kept, or count a batch."""

import math
from dataclasses import dataclass, replace

import numpy as np

from te_rtc.core import dtypes
from te_rtc.core.dtypes import DType
from te_rtc.core.formats import GemmMode, QuantFormat, ScaleGrid, ScaleLayout
from te_rtc.core.gpu import Gpu
from te_rtc.core.limits import require_width
from te_rtc.core.plan import Plan
from te_rtc.core.spec import Buffer, HostArray, Shape, Spec, require_dtype
from te_rtc.ops.cast.inverse_scales import InverseScales
from te_rtc.ops.cast.packed import Packed
from te_rtc.ops.gemm.records import OperandArgs
from te_rtc.ops.matrix import Matrix, as_matrix, split_at
from te_rtc.ops.tile import TileJob, Values, plan_job


@dataclass(frozen=True)
class Operand:
    """Axes are numbered as the array is stored, which for a colwise copy may be transposed."""

    name: str  # "a" or "b"
    data: Buffer
    scales: InverseScales | None
    split: int  # how many leading axes are the rows of the stored matrix
    row_axes: Shape  # those that were rows before any transposition
    kept_axes: Shape
    summed_axes: Shape
    batch_axes: Shape = ()
    stored_mode: GemmMode | None = None
    packed: Packed | None = None  # `data` then stands for its values, which no array has
    amax: Buffer | None = None  # that gives the tensor's scale of NVFP4, also once it is widened

    @staticmethod
    def of(
        name: str,
        args: OperandArgs[Buffer],
        fmt: QuantFormat | None,
        flatten_axis: int,
        sums_columns: bool,
    ) -> "Operand":
        data, colwise = args.stored, args.data is None
        packed = None
        if fmt and args.amax and args.scale_inv:
            packed = Packed.of(data, args.scale_inv, args.amax, fmt, flatten_axis, colwise)
            data = Buffer(packed.shape, dtypes.e2m1, name=data.name)
            flatten_axis = 1 if colwise else flatten_axis  # its rows are merged into one axis
        shape = data.shape
        if not shape:
            raise ValueError(f"{data.name} has shape (); use an array with at least one axis")
        axes, split = tuple(range(len(shape))), split_at(flatten_axis, shape)
        rows, cols = axes[:split], axes[split:]
        if colwise and (fmt is None or fmt.transposes):
            split = len(cols)
            cols, rows = axes[:split], axes[split:]
        scales = None
        if args.scale_inv:
            scales = InverseScales.of(args.scale_inv, fmt, shape, split, colwise)
        kept, summed = (rows, cols) if sums_columns else (cols, rows)
        mode = fmt.gemm_mode if fmt else None
        return Operand(name, data, scales, split, rows, kept, summed, (), mode, packed, args.amax)

    def summing_a_vector(self) -> "Operand":
        return replace(self, kept_axes=(), summed_axes=(0,)) if len(self.shape) == 1 else self

    def as_batch(self) -> "Operand":
        """All but the last of the rows' axes count matrices."""
        batch = self.row_axes[:-1]
        kept, summed = (
            tuple(axis for axis in axes if axis not in batch)
            for axes in (self.kept_axes, self.summed_axes)
        )
        return replace(self, kept_axes=kept, summed_axes=summed, batch_axes=batch)

    @property
    def shape(self) -> Shape:
        return self.data.shape

    @property
    def batch(self) -> Shape:
        return _pick(self.shape, self.batch_axes)

    @property
    def kept(self) -> Shape:
        return _pick(self.shape, self.kept_axes)

    @property
    def summed(self) -> Shape:
        return _pick(self.shape, self.summed_axes)

    @property
    def k_last(self) -> bool:
        """Whether k runs along the rows of the stored matrix."""
        if self.summed_axes:
            return self.summed_axes[0] >= self.split
        return self.kept_axes[0] < self.split

    @property
    def block(self) -> tuple[int, int] | None:
        """The kept and the summed values under one scale, if there are many scales."""
        if self.scales is None or self.scales.layout is None:
            return None
        rows, cols = self.scales.layout.block
        return (rows, cols) if self.k_last else (cols, rows)

    @property
    def mode(self) -> GemmMode | None:
        """How cuBLASLt takes its block scales, if it has any and they run along k."""
        mode = self.stored_mode
        return mode if mode and mode.block == self.block else None

    @property
    def rotated(self) -> bool:
        return self.packed is not None and self.packed.rotated

    def with_row_scales(self, mode: GemmMode) -> "Operand":
        """The operand with its single scale repeated for each kept line, as `mode` expects."""
        assert self.scales is not None
        block = mode.block if self.k_last else mode.block[::-1]
        layout = ScaleLayout(*self._stored_shape, block, dtypes.float32, "logical", (1, 1))
        repeated = replace(self.scales.buffer, shape=layout.spec.shape, strided=(0, 0))
        return replace(self, scales=InverseScales(repeated, layout), stored_mode=mode)

    def check(self) -> None:
        allowed = dtypes.FP8 if self.scales else dtypes.FLOATS + dtypes.FP8
        if not self.packed:
            require_dtype(self.data.name, self.data, allowed)
        for role, extents in ("kept", self.kept), ("summed", self.summed), ("batch", self.batch):
            require_width(f"the size of {self.name}'s {role} axes", math.prod(extents))
        if self.scales:
            self.scales.check(self.shape)

    def values(self, args: OperandArgs[HostArray]) -> HostArray:
        """The scaled float64 matrices [*batch, kept, summed]."""
        if self.packed and args.scale_inv is not None and args.amax is not None:
            stored = self.packed.values(args.stored, args.scale_inv, args.amax).astype(np.float64)
        else:
            stored = args.stored.astype(np.float64).reshape(self._stored_shape)
            if self.scales and args.scale_inv is not None:
                stored *= self.scales.factors(args.scale_inv)
        axes = self.batch_axes + self.kept_axes + self.summed_axes
        matrices = stored.reshape(self.shape).transpose(axes)
        return matrices.reshape(*self.batch, math.prod(self.kept), math.prod(self.summed))

    @property
    def _stored_shape(self) -> tuple[int, int]:
        return math.prod(self.shape[: self.split]), math.prod(self.shape[self.split :])

    def matrix(self, batch: Shape = ()) -> Matrix:
        """[kept, summed]. With `batch`, to which it broadcasts, one such matrix under another."""
        data, axes = self.data, self.kept_axes + self.summed_axes
        stored = data.strides
        steps = [stored[axis] * (self.shape[axis] > 1) for axis in self.batch_axes]
        strides = ([0] * len(batch) + steps)[len(steps) :]
        shape = batch + self.kept + self.summed
        view = Spec(shape, data.dtype, (*strides, *_pick(stored, axes)), data.align)
        return as_matrix(Buffer.named(data.name, view), len(batch + self.kept))

    def grid(self) -> ScaleGrid:
        """The scales of `matrix`, which must not be one of a batch."""
        assert self.scales is not None
        grid = self.scales.grid()
        return grid if self.k_last else grid.T

    def widened(self, gpu: Gpu, dtype: DType) -> tuple["Operand", Plan]:
        """The scaled values in the plan's scratch, laid out as the data is."""
        assert self.scales is not None
        if self.packed:
            wide, plan = self.packed.unpacked(gpu, f"gemm.wide_{self.name}", dtype)
            return replace(self, data=wide, scales=None, packed=None, amax=None), plan
        wide = Buffer(self.shape, dtype, name=f"gemm.wide_{self.name}")
        job = self.scales.job(as_matrix(self.data, self.split), self.scales.grid())
        job = replace(job, rowwise=Matrix.dense(wide.name, dtype, *self._stored_shape))
        scratch = Plan(scratch={wide.name: Spec(wide.shape, dtype)})
        return replace(self, data=wide, scales=None), scratch + plan_job(gpu, job)

    def unpacked(self, gpu: Gpu, dtype: DType, unrotated: bool) -> tuple["Operand", Plan]:
        """As `widened`, but leaves the tensor's scale to the GEMM's alpha.

        The values are then exact, unless a rotation is undone.
        """
        assert self.packed is not None
        name = f"gemm.wide_{self.name}"
        wide, plan = self.packed.unpacked(gpu, name, dtype, scaled=False, unrotated=unrotated)
        return replace(self, data=wide, scales=None, packed=None), plan

    def plan_sum(self, gpu: Gpu, total: Buffer) -> Plan:
        """Sums the scaled values over k."""
        if self.packed:
            wide, plan = self.widened(gpu, dtypes.float32)
            return plan + wide.plan_sum(gpu, total)
        rows = self.matrix().T
        job = self.scales.job(rows, self.grid().T) if self.scales else TileJob(Values((rows,)))
        return plan_job(gpu, replace(job, dbias=total.pointer, held=total.dtype))


def _pick(values: Shape, axes: Shape) -> Shape:
    return tuple([values[axis] for axis in axes])
