"""The step of a plan that cuBLASLt runs."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from te_rtc.core import dtypes
from te_rtc.core.dtypes import DType
from te_rtc.core.pointer import Pointer

WORKSPACE_ALIGN = 256  # cuBLASLt's demand; a workspace has this much to spare, so any address does
BETA_OFFSET = 16  # bytes from alpha to beta, where they are in device memory


def bias_dtype(operands: DType, result: DType) -> DType:
    """The type of bias that cuBLASLt adds to such a GEMM."""
    return dtypes.bfloat16 if operands in dtypes.NARROW and result.size != 2 else result


class Side(NamedTuple):
    """A Factor without its addresses."""

    dtype: DType
    k_contiguous: bool
    pitch: int
    align: int
    scaled: bool
    scale_mode: str | None
    batch_stride: int


@dataclass(frozen=True)
class Factor:
    """One side of a GEMM: a matrix with k columns, stored row by row or column by column."""

    pointer: Pointer
    dtype: DType
    k_contiguous: bool  # row by row
    pitch: int  # elements from one stored row or column to the next
    align: int  # of every matrix's address, in bytes
    scale: Pointer | None = None  # multiplies narrow values: one float32, or one for each block
    block: tuple[int, int] | None = None
    batch_stride: int = 0  # in elements
    scale_mode: str | None = None  # cuBLASLt's name for blocks of this shape and type

    def span(self, rows: int, k: int) -> int:
        """Elements from the first of one matrix to just past its last."""
        lines, length = (rows, k) if self.k_contiguous else (k, rows)
        return (lines - 1) * self.pitch + length

    @property
    def side(self) -> Side:
        layout = self.dtype, self.k_contiguous, self.pitch, self.align
        return Side(*layout, self.scale is not None, self.scale_mode, self.batch_stride)


class Epilogue(Enum):
    """What becomes of the sums z."""

    NONE = auto()  # d = z
    GELU = auto()  # gelu_input = z, and d = gelu(z)
    DGELU = auto()  # d = z * gelu'(gelu_input), and any dbias is the sum of d's rows
    SUM_A = auto()  # d = z, and dbias is a, summed over k
    SUM_B = auto()


class Problem(NamedTuple):
    """A Matmul without its addresses: all that cuBLASLt's choice of an algorithm depends on."""

    m: int
    n: int
    k: int
    a: Side
    b: Side
    dtype: DType
    workspace_bytes: int
    batch: int
    epilogue: Epilogue
    accumulate: bool
    fast_accumulation: bool
    has_bias: bool  # or a dbias, as the epilogue says
    has_alpha: bool
    has_d_scale: bool
    has_amax: bool
    d_pitch: int

    @property
    def longest_pitch_bytes(self) -> int:
        a, b = self.a, self.b
        return max(a.pitch * a.dtype.size, b.pitch * b.dtype.size, self.d_pitch * self.dtype.size)

    def __str__(self) -> str:
        extras = {
            f"blocks {self.a.scale_mode} x {self.b.scale_mode}": self.a.scale_mode,
            f"batch={self.batch}": self.batch > 1,
            f"epilogue {self.epilogue.name}": self.epilogue is not Epilogue.NONE,
        }
        core = f"{self.a.dtype} x {self.b.dtype} -> {self.dtype}, m={self.m} n={self.n} k={self.k}"
        return ", ".join([core, *filter(extras.get, extras)])


@dataclass(frozen=True)
class Matmul:
    """z[m, n] = alpha * a[m, k] @ b[n, k].T + beta * c + bias[n], summed in float32, for each
    matrix of a batch.

    No size is zero. `d` is row-major. All but `a` and `b` are aligned to 16 bytes.
    """

    m: int
    n: int
    k: int
    a: Factor
    b: Factor
    d: Pointer
    dtype: DType  # of d, gelu_input and dbias
    workspace: Pointer
    workspace_bytes: int  # for cuBLASLt; the buffer is WORKSPACE_ALIGN longer
    bias: Pointer | None = None  # of type bias_dtype(a.dtype, dtype)
    accumulate: bool = False  # beta is 1 rather than 0
    alpha: Pointer | None = None  # alpha and beta as float32 in device memory; else alpha is 1
    fast_accumulation: bool = False  # FP8 only: partial sums stay in the tensor cores
    batch: int = 1
    epilogue: Epilogue = Epilogue.NONE
    gelu_input: Pointer | None = None  # laid out as d
    dbias: Pointer | None = None
    d_scale: Pointer | None = None  # an FP8 d is sat(z * d_scale),
    amax: Pointer | None = None  # and this float32, zero before, becomes the largest |z|
    warning: str | None = None  # why the library at hand makes this slower than the GPU could be
    d_pitch: int | None = None  # elements from row to row of one matrix, if they are more than n
    c: Pointer | None = None  # laid out as d; without it, c is d itself

    @property
    def problem(self) -> Problem:
        return Problem(
            self.m,
            self.n,
            self.k,
            self.a.side,
            self.b.side,
            self.dtype,
            self.workspace_bytes,
            self.batch,
            self.epilogue,
            self.accumulate,
            self.fast_accumulation,
            has_bias=self.bias is not None or self.dbias is not None,
            has_alpha=self.alpha is not None,
            has_d_scale=self.d_scale is not None,
            has_amax=self.amax is not None,
            d_pitch=self.d_pitch or self.n,
        )
