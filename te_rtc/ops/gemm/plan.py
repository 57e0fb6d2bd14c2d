"""Fits any product to cuBLASLt.

cuBLASLt takes few combinations of types. Its FP8 kernels, and its fast ones of other types, also
want every row to start and end on a 16-byte boundary, and FP8 wants k contiguous in both operands.
Whatever does not fit is copied to scratch that does: transposed, widened and padded with zeros.
"""

from dataclasses import dataclass, replace

from te_rtc.core import dtypes
from te_rtc.core.dtypes import DType
from te_rtc.core.gpu import Feature, Gpu
from te_rtc.core.kernel import Kernel
from te_rtc.core.matmul import BETA_OFFSET, WORKSPACE_ALIGN, Factor, Matmul, bias_dtype
from te_rtc.core.plan import Launch, Plan, Zero
from te_rtc.core.pointer import Pointer
from te_rtc.core.spec import VECTOR_BYTES, Spec, round_up
from te_rtc.ops.matrix import Matrix
from te_rtc.ops.tile import copy

_MIB = 1 << 20
_N_MULTIPLE = 8  # 16 bytes of the narrowest result

# A product with a side shorter than this does little more than pass over its largest matrix once,
# so a padded copy of that matrix would cost more than cuBLASLt's unaligned kernels lose.
_THIN = 32


@dataclass(frozen=True)
class Side:
    """An operand as a matrix of k columns, and the scale of its values."""

    matrix: Matrix
    scale: Matrix | None


@dataclass(frozen=True)
class _NoOptions:
    pass


_WRITE_ALPHA = Kernel("gemm/alpha.cu", "write_alpha", _NoOptions())


def promote(a: DType, b: DType) -> DType | None:
    """The least type that holds both exactly. None for two FP8 types: either 16-bit type does."""
    wide = {a, b}.difference(dtypes.FP8)
    return dtypes.float32 if len(wide) == 2 else next(iter(wide), None)


def _multiplied_as(gpu: Gpu, a: DType, b: DType, result: DType) -> tuple[DType, DType]:
    common = promote(a, b)
    if common is None:
        if gpu.has(Feature.FP8_GEMM) and dtypes.e4m3 in (a, b):
            return a, b
        common = dtypes.float16 if result is dtypes.float16 else dtypes.bfloat16
    return common, common


def _in_place(matrix: Matrix, dtype: DType, rows: int, k: int, align: int) -> Factor | None:
    """`matrix` as it lies, if it is such a [rows, k] factor in lines of whole `align` bytes."""
    if (matrix.dtype, matrix.rows, matrix.cols) != (dtype, rows, k):
        return None
    for k_contiguous in (True,) if dtype in dtypes.FP8 else (True, False):
        stored = matrix if k_contiguous else matrix.T
        pitch = stored.pitch
        if pitch is not None and pitch >= stored.cols and stored.row_align >= align:
            return Factor(stored.pointer, dtype, k_contiguous, pitch, stored.align)
    return None


def _broadcast(bias: Spec, rows: int) -> Matrix:
    repeated = Spec((rows, *bias.shape), bias.dtype, (0, *bias.strides), bias.align)
    return Matrix.of("bias", repeated, 1)


class _Builder:
    """Collects the steps and the scratch around a Matmul."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.plan = Plan()

    def scratch(self, name: str, dtype: DType, rows: int, cols: int) -> Matrix:
        self.plan += Plan(scratch={f"gemm.{name}": Spec((rows, cols), dtype)})
        return Matrix.dense(f"gemm.{name}", dtype, rows, cols)

    def copy(self, source: Matrix, target: Matrix) -> None:
        self.plan += copy(self.gpu, source, target)

    def staged(self, name: str, source: Matrix, dtype: DType, rows: int, cols: int) -> Pointer:
        target = self.scratch(name, dtype, rows, cols)
        self.copy(source, target)
        return target.pointer

    def factor(self, name: str, side: Side, dtype: DType, rows: int, k: int, align: int) -> Factor:
        factor = _in_place(side.matrix, dtype, rows, k, align) or Factor(
            self.staged(name, side.matrix, dtype, rows, k), dtype, True, k, VECTOR_BYTES
        )
        if side.scale and dtype in dtypes.FP8:
            return replace(factor, scale=self.row(f"{name}_scale", side.scale, dtypes.float32, 1))
        return factor

    def row(self, name: str, source: Matrix, dtype: DType, cols: int) -> Pointer:
        """A one-row matrix as an aligned vector of this type and length."""
        fits = (source.dtype, source.cols, source.align) == (dtype, cols, VECTOR_BYTES)
        if fits and source.has_contiguous_rows:
            return source.pointer
        return self.staged(name, source, dtype, 1, cols)

    def alpha(self, a: Side, b: Side) -> Pointer:
        alpha = self.scratch("alpha", dtypes.uint8, 2, BETA_OFFSET).pointer
        scales = [side.scale.pointer if side.scale else None for side in (a, b)]
        self.plan += Plan((Launch(_WRITE_ALPHA, 1, 1, (*scales, alpha, alpha + BETA_OFFSET)),))
        return alpha


def plan_product(
    gpu: Gpu, a: Side, b: Side, bias: Spec | None, d: Matrix, fast_accumulation: bool
) -> Plan:
    """The steps of d = a @ b.T + bias, for a dense `d`."""
    m, n, k = d.rows, d.cols, a.matrix.cols
    if m == 0 or n == 0:
        return Plan()
    if k == 0 and bias:
        return copy(gpu, _broadcast(bias, m), d)
    if k == 0:
        return Plan((Zero(d.pointer, m * n * d.dtype.size),))

    a_dtype, b_dtype = _multiplied_as(gpu, a.matrix.dtype, b.matrix.dtype, d.dtype)
    fp8 = a_dtype in dtypes.FP8
    dtype = d.dtype if fp8 or d.dtype is a_dtype else dtypes.float32  # what cuBLASLt can write

    align = 1 if dtype is a_dtype and min(m, n, k) < _THIN else VECTOR_BYTES
    if align == VECTOR_BYTES:
        n = round_up(n, _N_MULTIPLE)
        # Any k will do where it is the strided axis of both, as in dy.T @ x.
        a_fits = _in_place(a.matrix, a_dtype, m, k, align)
        if not (a_fits and _in_place(b.matrix, b_dtype, n, k, align)):
            k = round_up(k, VECTOR_BYTES // a_dtype.size)

    build = _Builder(gpu)
    product = d if (d.dtype, d.cols) == (dtype, n) else build.scratch("product", dtype, m, n)
    workspace_bytes = 32 * _MIB if gpu.has(Feature.TMA) else 4 * _MIB  # as NVIDIA advises
    workspace = build.scratch("workspace", dtypes.uint8, 1, workspace_bytes + WORKSPACE_ALIGN)
    step = Matmul(
        m,
        n,
        k,
        build.factor("a", a, a_dtype, m, k, align),
        build.factor("b", b, b_dtype, n, k, align),
        product.pointer,
        dtype,
        workspace.pointer,
        workspace_bytes,
        alpha=build.alpha(a, b) if not fp8 and (a.scale or b.scale) else None,
        fast_accumulation=fp8 and fast_accumulation,
    )
    if bias:
        taken = bias_dtype(a_dtype, dtype)
        if taken in (dtype, bias.dtype):
            step = replace(step, bias=build.row("bias", Matrix.of("bias", bias, 0), taken, n))
        else:  # the epilogue would round it to less than the result holds, so start from it
            build.copy(_broadcast(bias, m), product)
            step = replace(step, accumulate=True)
    build.plan += Plan((step,))
    if product is not d:
        build.copy(product, d)
    return build.plan
