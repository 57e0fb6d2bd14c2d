"""The step of a plan that cuBLASLt runs."""

from dataclasses import dataclass

from te_rtc.core import dtypes
from te_rtc.core.dtypes import DType
from te_rtc.core.pointer import Pointer

WORKSPACE_ALIGN = 256  # cuBLASLt's demand; a workspace has this much to spare, so any address does
BETA_OFFSET = 16  # bytes from alpha to beta, where they are in device memory


def bias_dtype(operands: DType, result: DType) -> DType:
    """The only type of bias that cuBLASLt adds to such a product."""
    return dtypes.bfloat16 if operands in dtypes.FP8 and result is dtypes.float32 else result


@dataclass(frozen=True)
class Factor:
    """One side of a product: a matrix with k columns, stored row by row or column by column."""

    pointer: Pointer
    dtype: DType
    k_contiguous: bool  # row by row
    pitch: int  # elements from one stored row or column to the next
    align: int  # of the address, in bytes
    scale: Pointer | None = None  # a float32 that multiplies FP8 values


@dataclass(frozen=True)
class Matmul:
    """d[m, n] = alpha * a[m, k] @ b[n, k].T + beta * d + bias[n], summed in float32.

    No size is zero. `d` is dense and row-major. All but `a` and `b` are aligned to 16 bytes.
    """

    m: int
    n: int
    k: int
    a: Factor
    b: Factor
    d: Pointer
    dtype: DType  # of d
    workspace: Pointer
    workspace_bytes: int  # for cuBLASLt; the buffer is WORKSPACE_ALIGN longer
    bias: Pointer | None = None  # of type bias_dtype(a.dtype, dtype)
    accumulate: bool = False  # beta is 1 rather than 0
    alpha: Pointer | None = None  # alpha and beta as float32 in device memory; else alpha is 1
    fast_accumulation: bool = False  # FP8 only: partial sums stay in the tensor cores
