"""Hands the kernels their operands: in place where they fit, else through a copy in scratch.

Rows must be whole, aligned vectors, and FP8 must have k along them. One pass that makes them so
costs far less than a main loop that reads narrow elements for every tile.
"""

import math
from dataclasses import dataclass, replace

from te_rtc.core.dtypes import DType
from te_rtc.core.gpu import Gpu
from te_rtc.core.plan import Argument, Plan, TensorMap, i64
from te_rtc.core.pointer import Pointer
from te_rtc.core.spec import VECTOR_BYTES, Spec, common_align, round_up
from te_rtc.ops.gemm.operand import Operand
from te_rtc.ops.matrix import Matrix
from te_rtc.ops.tile import copy

PANEL_BYTES = 128  # of a row in shared memory, which is also a stage's share of k


@dataclass(frozen=True)
class Matrices:
    """What a kernel reads of an operand. Strides are in elements."""

    pointer: Pointer
    dtype: DType
    down: bool  # whether k runs down the columns
    groups: int | None  # None for one matrix that all groups share
    rows: int
    cols: int
    group_stride: int
    pitch: int

    def argument(self) -> Argument:
        """A Matrices of cuda_src/grouped/gemm.cu."""
        return self.pointer, i64(self.group_stride if self.groups else 0), i64(self.pitch)

    def tensor_map(self, lines: int) -> TensorMap:
        """A map whose box has this many lines.

        The groups get an axis of their own, so that TMA clips a box at its group's edges.
        """
        size = self.dtype.size
        panel, pitch = PANEL_BYTES // size, self.pitch * size
        shape, box = (self.rows, self.cols), (panel if self.down else lines, panel)
        if self.groups is None:
            return TensorMap(self.pointer, self.dtype, shape, (pitch,), box, swizzled=True)
        pitches = *[self.group_stride * size] * 3, pitch
        shape_5d, box_5d = (1, 1, self.groups, *shape), (1, 1, 1, *box)
        return TensorMap(self.pointer, self.dtype, shape_5d, pitches, box_5d, swizzled=True)


def staged(gpu: Gpu, operand: Operand, dtype: DType, may_be_down: bool) -> tuple[Matrices, Plan]:
    """The operand's values as `dtype`, with k the way that it lies in memory if that is allowed."""
    strides = operand.data.strides
    lies_down = strides[operand.kept_axes[0]] == 1 != strides[operand.summed_axes[0]]
    down = lies_down and may_be_down
    if down:
        operand = _turned(operand)
    if operand.data.dtype is dtype and (matrices := _in_place(operand, down)):
        return matrices, Plan()

    name, count = f"grouped.{operand.name}", math.prod(operand.batch)
    rows, cols = operand.kept[0], round_up(operand.summed[0], VECTOR_BYTES // dtype.size)
    if lies_down and not down and cols == operand.summed[0]:  # one transposition serves all groups
        source, strides = _turned(operand).matrix(operand.batch).T, (cols, count * cols)
        target = Matrix.dense(name, dtype, rows, count * cols)
    else:
        source, strides = operand.matrix(operand.batch), (rows * cols, cols)
        target = Matrix.dense(name, dtype, count * rows, cols)
    plan = Plan(scratch={name: Spec((target.rows, target.cols), dtype)}) + copy(gpu, source, target)
    groups = count if operand.batch else None
    return Matrices(target.pointer, dtype, down, groups, rows, cols, *strides), plan


def _turned(operand: Operand) -> Operand:
    return replace(operand, kept_axes=operand.summed_axes, summed_axes=operand.kept_axes)


def _in_place(operand: Operand, down: bool) -> Matrices | None:
    """The operand where it lies, with its kept axis as the rows.

    None if TMA cannot read it there.
    """
    data, (rows,), (cols,) = operand.data, operand.kept, operand.summed

    def stride(axes: tuple[int, ...]) -> int:
        return data.strides[axes[0]] if axes and data.shape[axes[0]] > 1 else cols

    pitch = stride(operand.kept_axes)
    group_stride = stride(operand.batch_axes)
    align = common_align(data.align, *(n * data.dtype.size for n in (cols, pitch, group_stride)))
    if data.strides[operand.summed_axes[0]] != 1 or align < VECTOR_BYTES:
        return None
    if pitch < cols or group_stride < cols:
        return None
    groups = operand.batch[0] if operand.batch else None
    return Matrices(data.pointer, data.dtype, down, groups, rows, cols, group_stride, pitch)
