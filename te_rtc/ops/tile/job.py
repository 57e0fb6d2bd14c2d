"""What one launch of the tile kernel is asked to compute."""

import math
from dataclasses import dataclass, replace

from te_rtc.core.dtypes import DType, float32
from te_rtc.core.formats import WHOLE_LINE, QuantFormat, ScaleGrid, Scaling
from te_rtc.core.plan import Argument, i32
from te_rtc.core.pointer import Pointer
from te_rtc.ops.matrix import Matrix
from te_rtc.ops.scaling import NO_TENSOR_SCALE, Amax, Measured, TensorScale

NO_OPTIONS = i32(0)


@dataclass(frozen=True)
class Values:
    """A matrix of float32 values that exists only in registers: a transform of the inputs."""

    inputs: tuple[Matrix, ...]  # of one shape and dtype
    transform: str = "Identity"  # a type with the interface of cuda_src/tile/transforms.cuh
    parts: int = 1  # results of each input's shape, which lie side by side
    options: Argument = NO_OPTIONS  # the transform's
    keeps_zero: bool = True  # whether zero inputs give zero, as they must past the edges
    positional: bool = False  # whether the transform asks where an element is
    row_index: Pointer | None = None  # int32: which row of the one input each row is, or -1

    @property
    def rows(self) -> int:
        return self.inputs[0].rows

    @property
    def part_cols(self) -> int:
        return self.inputs[0].cols

    @property
    def cols(self) -> int:
        return self.parts * self.part_cols


@dataclass(frozen=True)
class TileJob:
    """Targets have contiguous rows. One that is larger than the values is filled with zeros."""

    values: Values
    rowwise: Matrix | None = None
    colwise: Matrix | None = None
    format: QuantFormat | None = None  # None converts without scaling
    held: DType | None = None  # of dbias, and what block scaling first rounds values to
    tensor_scale: TensorScale = NO_TENSOR_SCALE
    rowwise_scales: ScaleGrid | None = None  # with no format, the scales that the transform reads
    colwise_scales: ScaleGrid | None = None
    amax: Amax | None = None
    dbias: Pointer | None = None
    noop: Pointer | None = None
    measured: Measured | None = None  # takes the place of `tensor_scale`

    @property
    def transposes(self) -> bool:
        """Whether `colwise` holds the transpose."""
        return self.format is None or self.format.transposes

    @property
    def recasts(self) -> bool:
        """Whether the launch only verifies an earlier one's scale, and casts if that was off."""
        return self.tensor_scale.window is not None or self.tensor_scale.guess is not None

    @property
    def policy(self) -> Scaling:
        if self.format is None:
            return Scaling.NONE
        if self.tensor_scale.guess:
            return Scaling.CORRECTION
        if self.measures:
            return Scaling.ROTATED_AMAX if self.format.rotates else Scaling.LINE_AMAX
        return Scaling.RECAST if self.recasts else self.format.policy

    @property
    def measures(self) -> bool:
        """Whether it is the first pass of a format that does its own measuring."""
        return bool(self.format and self.measured and not (self.rowwise or self.colwise))

    def measuring(self, measured: Measured) -> "TileJob":
        """The pass that fills `measured` for this cast."""
        assert self.format is not None
        first = TileJob(self.values, noop=self.noop, measured=measured)
        if self.format.has_amax:
            first = replace(first, amax=Amax(measured.amax[0], accumulate=self.format.rotates))
            if not self.format.rotates:
                return first
        values = replace(self.values, positional=True)
        return replace(first, values=values, format=self.format, held=self.held)

    @property
    def packing(self) -> int:
        return self.format.packing if self.format else 1

    @property
    def straddles_parts(self) -> bool:
        """Whether a block lies in two parts, and its scale is not measured beforehand."""
        values, grids = self.values, filter(None, (self.rowwise_scales, self.colwise_scales))
        widths = [grid.block[1] for grid in grids if grid.block[1] != WHOLE_LINE]
        if self.block and self.block[0] > 1:  # a square, whose scale a grid may hold for each line
            widths.append(self.block[1])
        return values.parts > 1 and any(values.part_cols % width for width in widths)

    @property
    def sees_past_edges(self) -> bool:
        """Whether any result depends on what a tile holds outside the values."""
        if self.amax or self.dbias or self.block or self.measures:
            return True
        return self.extent != (self.values.rows, self.values.part_cols)

    @property
    def swizzled(self) -> bool:
        return self.format is not None and self.format.swizzled

    @property
    def block(self) -> tuple[int, int] | None:
        return self.format.block if self.format else None

    @property
    def row_multiple(self) -> int:
        """The rows at whose multiples a cast can be divided, so that no scale is in two pieces."""
        grids = filter(None, (self.rowwise_scales, self.colwise_scales))
        return math.lcm(*(grid.row_multiple for grid in grids))

    def of_rows(self, top: int, values: Values) -> "TileJob":
        """This cast for `values`, which are the rows from `top` on. The last take the padding."""
        rows, colwise, measured = values.rows, self.colwise, self.measured
        scaled = None if top + rows == self.values.rows else rows
        if colwise and self.transposes:
            left = top // self.packing
            width = colwise.cols - left if scaled is None else rows // self.packing
            colwise = colwise.T.sliced(left, width).T
        elif colwise:
            colwise = colwise.sliced(top, rows)
        if measured and self.policy is Scaling.LINE:
            of_rows, of_cols = measured.amax
            measured = measured._replace(amax=(of_rows + top * float32.size, of_cols))
        return replace(
            self,
            values=values,
            rowwise=self.rowwise and self.rowwise.sliced(top, rows),
            colwise=colwise,
            measured=measured,
            rowwise_scales=self.rowwise_scales and self.rowwise_scales.sliced(top, scaled),
            colwise_scales=self.colwise_scales and self.colwise_scales.sliced(top, scaled),
        )

    @property
    def extent(self) -> tuple[int, int]:
        """The rows, and the columns of one part, that tiles must cover."""
        shapes = [(self.values.rows, self.values.cols)]
        if self.rowwise:
            shapes.append((self.rowwise.rows, self.rowwise.cols))
        if self.colwise and self.transposes:
            shapes.append((self.colwise.cols, self.colwise.rows))
        for grid in filter(None, (self.rowwise_scales, self.colwise_scales) if self.block else ()):
            rows, cols = (
                (n - 1) * size + 1 for n, size in zip(grid.shape, grid.block, strict=True)
            )
            shapes.append((rows, cols))
        rows, cols = map(max, zip(*shapes, strict=True))
        return rows, cols - (self.values.parts - 1) * self.values.part_cols
