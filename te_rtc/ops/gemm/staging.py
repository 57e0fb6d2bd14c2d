"""Hands cuBLASLt its arguments: in place where they fit, else through a copy in scratch."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from te_rtc.core import dtypes
from te_rtc.core.dtypes import DType
from te_rtc.core.formats import GemmMode
from te_rtc.core.gpu import GemmFeature, Gpu
from te_rtc.core.kernel import Kernel
from te_rtc.core.matmul import BETA_OFFSET, Factor
from te_rtc.core.plan import Launch, Plan, f32
from te_rtc.core.pointer import Pointer
from te_rtc.core.spec import VECTOR_BYTES, Buffer, Shape, Spec, common_align, pointer_to, round_up
from te_rtc.ops.gemm.operand import Operand
from te_rtc.ops.matrix import Axis, Matrix, as_matrix
from te_rtc.ops.tile import TileJob, Values, copy, plan_job


@dataclass(frozen=True)
class AlphaConfig:
    """Cfg of cuda_src/gemm/alpha.cu."""

    a_is_amax: bool
    b_is_amax: bool


class Form(NamedTuple):
    """What cuBLASLt is to multiply in an operand's place, beside the length of k."""

    dtype: DType
    rows: int
    mode: GemmMode | None
    align: int  # of both ends of each stored line, in bytes


class Stage:
    """Collects the steps and the scratch around a Matmul."""

    def __init__(self, gpu: Gpu, batch: Shape = ()) -> None:
        self.gpu, self.batch = gpu, batch
        self.plan = Plan()

    def scratch(self, name: str, dtype: DType, rows: int, cols: int) -> Matrix:
        self.plan += Plan(scratch={f"gemm.{name}": Spec((rows, cols), dtype)})
        return Matrix.dense(f"gemm.{name}", dtype, rows, cols)

    def copy(self, source: Matrix, target: Matrix) -> None:
        self.plan += copy(self.gpu, source, target)

    def dense(self, name: str, source: Matrix, dtype: DType, rows: int, cols: int) -> Matrix:
        """`source` as an aligned dense matrix of this type, cut or padded with zeros."""
        fits = (source.dtype, source.rows, source.cols) == (dtype, rows, cols)
        packed = source.pitch == cols or (rows == 1 and source.has_contiguous_rows)
        if fits and packed and source.align == VECTOR_BYTES:
            return source
        target = self.scratch(name, dtype, rows, cols)
        self.copy(source, target)
        return target

    def row(self, buffer: Buffer, dtype: DType, cols: int) -> Pointer:
        """An argument as an aligned vector of this type and length."""
        dense = buffer.strided is None and buffer.align == VECTOR_BYTES
        if dense and (buffer.dtype, buffer.size) == (dtype, cols):
            return buffer.pointer
        return self.dense(buffer.name, as_matrix(buffer, 0), dtype, 1, cols).pointer

    def add_bias(self, source: Matrix, bias: Buffer, target: Matrix) -> None:
        row = self.row(bias, target.dtype, target.cols)
        biases = Matrix(row, target.dtype, (Axis(target.rows, 0),), target.col_axes)
        self.plan += plan_job(self.gpu, TileJob(Values((source, biases), "Add"), target))

    def in_place(self, operand: Operand, form: Form, k: int) -> Factor | None:
        factor = self.gpu.offers(GemmFeature.IN_PLACE) and self._as_stored(operand, form, k)
        return factor if factor and self._may_read(factor, form, k) else None

    def _may_read(self, factor: Factor, form: Form, k: int) -> bool:
        if math.prod(self.batch) == 1 or self.gpu.offers(GemmFeature.OVERLAPPING_BATCHES):
            return True
        return factor.batch_stride >= factor.span(form.rows, k)

    def _as_stored(self, operand: Operand, form: Form, k: int) -> Factor | None:
        matrix, stride = operand.matrix(), self._batch_stride(operand)
        if (matrix.dtype, matrix.rows, matrix.cols) != (form.dtype, form.rows, k) or stride is None:
            return None
        strided_k = form.mode and form.mode.strided_k
        either_way = form.dtype not in dtypes.FP8 or (strided_k and self.gpu.offers(strided_k))
        align = common_align(matrix.align, stride * form.dtype.size)
        for k_contiguous in (True, False) if either_way else (True,):
            stored = matrix if k_contiguous else matrix.T
            pitch = stored.cols if stored.rows == 1 and stored.has_contiguous_rows else stored.pitch
            length = stored.cols * form.dtype.size
            if pitch is None or pitch < stored.cols:
                continue
            if common_align(align, length, pitch * form.dtype.size) >= form.align:
                return Factor(
                    matrix.pointer, form.dtype, k_contiguous, pitch, align, batch_stride=stride
                )
        return None

    def _batch_stride(self, operand: Operand) -> int | None:
        """Elements from each matrix to the next, if one number says it."""
        if math.prod(operand.batch) == 1:
            return 0
        corners = replace(operand, kept_axes=(), summed_axes=()).matrix(self.batch)
        first, *others = corners.row_axes
        return None if others or first.stride < 0 else first.stride

    def factor(self, operand: Operand, form: Form, k: int) -> Factor:
        if packed := operand.packed:
            stored = self.dense(operand.name, packed.bytes, dtypes.uint8, form.rows, k // 2)
            factor = Factor(stored.pointer, form.dtype, True, k, VECTOR_BYTES)
        else:
            factor = self.in_place(operand, form, k) or self._copied(operand, form, k)
        if mode := form.mode:
            scales = self.block_scales(operand, mode, form.rows, k)
            return replace(factor, scale=scales, block=mode.block, scale_mode=mode.name)
        if operand.scales and form.dtype in dtypes.FP8:
            return replace(factor, scale=self.row(operand.scales.buffer, dtypes.float32, 1))
        return factor

    def _copied(self, operand: Operand, form: Form, k: int) -> Factor:
        """Copies the operand to scratch.

        In a batch, the next matrix's first rows serve as a matrix's padding, and their sums are
        dropped.
        """
        shared, rows = self._batch_stride(operand) == 0, math.prod(operand.kept)
        source = operand.matrix(() if shared else self.batch)
        target = self.scratch(operand.name, form.dtype, source.rows + form.rows - rows, k)
        self.copy(source, target)
        stride = 0 if shared else rows * k
        align = common_align(VECTOR_BYTES, stride * form.dtype.size)
        factor = Factor(target.pointer, form.dtype, True, k, align, batch_stride=stride)
        if self._may_read(factor, form, k):
            return factor
        count, size = math.prod(self.batch), form.rows * k
        matrices = replace(target, row_axes=(Axis(count, stride),), col_axes=(Axis(size, 1),))
        name = f"{operand.name}_apart"
        apart = self.scratch(name, form.dtype, count, round_up(size, VECTOR_BYTES))
        self.copy(matrices, apart)
        return replace(factor, pointer=apart.pointer, align=VECTOR_BYTES, batch_stride=apart.cols)

    def block_scales(self, operand: Operand, mode: GemmMode, rows: int, k: int) -> Pointer:
        assert operand.scales is not None
        grid, stored, name = operand.grid(), operand.scales.buffer, f"{operand.name}_scales"
        if grid.strides is None:
            return self.row(stored, stored.dtype, stored.size)
        source = as_matrix(replace(stored, shape=grid.shape, strided=grid.strides), 1)
        if mode.block != grid.block:  # each square's scale serves all of its rows
            source = replace(source, row_axes=(Axis(grid.block[0], 0), *source.row_axes))
        if mode.k_first:
            source = source.T
        scales = self.dense(name, source, stored.dtype, *mode.scale_shape(rows, k))
        if mode.swizzled:
            atoms = _as_atoms(scales)
            scales = self.dense(f"{name}_swizzled", atoms, stored.dtype, atoms.rows, atoms.cols)
        return scales.pointer

    def alpha(self, a: Operand, b: Operand, accumulate: bool) -> Pointer:
        """The product of the operands' scales, and beta."""
        alpha = self.scratch("alpha", dtypes.uint8, 2, BETA_OFFSET).pointer
        scales = [pointer_to(x.amax or (x.scales.buffer if x.scales else None)) for x in (a, b)]
        args = *scales, alpha, alpha + BETA_OFFSET, f32(accumulate)
        kernel = Kernel("gemm/alpha.cu", "write_alpha", AlphaConfig(bool(a.amax), bool(b.amax)))
        self.plan += Plan((Launch(kernel, 1, 1, args),))
        return alpha


def _as_atoms(scales: Matrix) -> Matrix:
    """Padded scales in cuBLASLt's order, with a row for each atom of 128 lines by 4."""
    lines, blocks = scales.rows, scales.cols
    return replace(
        scales,
        row_axes=(Axis(blocks // 4, 4), Axis(lines // 128, 128 * blocks)),
        col_axes=(Axis(4, 1), Axis(4, 32 * blocks), Axis(32, blocks)),
    )
