"""An array of any shape and strides, seen as a matrix."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from te_rtc.core.dtypes import DType
from te_rtc.core.errors import require_int
from te_rtc.core.plan import Argument, i64
from te_rtc.core.pointer import Pointer
from te_rtc.core.spec import VECTOR_BYTES, Buffer, Shape, common_align


class Axis(NamedTuple):
    extent: int
    stride: int  # in elements


def axes_argument(axes: tuple[Axis, ...], rank: int) -> Argument:
    """An Axes<rank> of cuda_src/common/axes.cuh."""
    padded = axes + (Axis(1, 0),) * (rank - len(axes))
    return (*(i64(max(1, a.extent)) for a in padded), *(i64(a.stride) for a in padded))


def split_at(flatten_axis: int, shape: Shape) -> int:
    """How many leading axes make the rows. A vector or a scalar is one row."""
    require_int("flatten_axis", flatten_axis)
    ndim = len(shape)
    if ndim < 2 and flatten_axis == -1:
        return 0
    if not 0 < abs(flatten_axis) < ndim:
        allowed = f"1 to {ndim - 1}, or -1 to {1 - ndim}" if ndim > 2 else "-1"
        raise ValueError(f"flatten_axis is {flatten_axis}; for shape {shape}, use {allowed}")
    return int(flatten_axis) % ndim


def _merged(shape: Shape, strides: Shape, idle_stride: int) -> tuple[Axis, ...]:
    """The fewest axes that address the same elements, innermost first."""
    axes: list[Axis] = []
    for extent, stride in zip(reversed(shape), reversed(strides), strict=True):
        if extent == 0:
            return (Axis(0, idle_stride),)
        if axes and stride == axes[-1].extent * axes[-1].stride:
            axes[-1] = Axis(axes[-1].extent * extent, axes[-1].stride)
        elif extent > 1:
            axes.append(Axis(extent, stride))
    return tuple(axes) or (Axis(1, idle_stride),)


def _extent(axes: tuple[Axis, ...]) -> int:
    return axes[0].extent if len(axes) == 1 else math.prod(axis.extent for axis in axes)


@dataclass(frozen=True)
class Matrix:
    pointer: Pointer
    dtype: DType
    row_axes: tuple[Axis, ...]
    col_axes: tuple[Axis, ...]
    buffer_align: int = VECTOR_BYTES

    @staticmethod
    def dense(name: str, dtype: DType, rows: int, cols: int, pitch: int | None = None) -> "Matrix":
        return Matrix(Pointer(name), dtype, (Axis(rows, pitch or cols),), (Axis(cols, 1),))

    @property
    def rows(self) -> int:
        return _extent(self.row_axes)

    @property
    def cols(self) -> int:
        return _extent(self.col_axes)

    @property
    def T(self) -> "Matrix":
        return Matrix(self.pointer, self.dtype, self.col_axes, self.row_axes, self.buffer_align)

    @property
    def has_contiguous_rows(self) -> bool:
        return len(self.col_axes) == 1 and self.col_axes[0].stride == 1

    @property
    def pitch(self) -> int | None:
        """Elements from row to row, if rows are contiguous and evenly spaced."""
        regular = self.has_contiguous_rows and len(self.row_axes) == 1
        return self.row_axes[0].stride if regular else None

    @property
    def align(self) -> int:
        """The alignment of the first element, in bytes, up to 16."""
        return common_align(self.buffer_align, self.pointer.offset)

    @property
    def row_align(self) -> int:
        """The alignment of both ends of every contiguous row, in bytes, up to 16."""
        lengths = self.cols, *(axis.stride for axis in self.row_axes)
        return common_align(self.align, *(length * self.dtype.size for length in lengths))

    def moved(self, elements: int) -> "Matrix":
        return replace(self, pointer=self.pointer + elements * self.dtype.size)

    def sliced(self, top: int, rows: int) -> "Matrix":
        """Some of the rows, which must be one axis."""
        ((_, stride),) = self.row_axes
        return replace(self, row_axes=(Axis(rows, stride),)).moved(top * stride)

    def side_by_side(self, count: int) -> tuple["Matrix", ...]:
        """The equal parts that the columns, which must be one axis, divide into."""
        if count == 1:
            return (self,)
        ((cols, stride),) = self.col_axes
        part = replace(self, col_axes=(Axis(cols // count, stride),))
        return tuple(part.moved(i * part.cols * stride) for i in range(count))

    def reshaped(self, cols: int) -> "Matrix":
        """A dense matrix, in rows of another length."""
        rows = self.rows * self.cols // cols
        return replace(self, row_axes=(Axis(rows, cols),), col_axes=(Axis(cols, 1),))


def as_matrix(buffer: Buffer, split: int | None = None) -> Matrix:
    """With shape[:split] as its rows and the rest as its columns: by default the last axis."""
    shape, strides = buffer.shape, buffer.strides
    split = max(len(shape) - 1, 0) if split is None else split
    rows = _merged(shape[:split], strides[:split], math.prod(shape[split:]))
    cols = _merged(shape[split:], strides[split:], 1)
    return Matrix(buffer.pointer, buffer.dtype, rows, cols, buffer.align)
