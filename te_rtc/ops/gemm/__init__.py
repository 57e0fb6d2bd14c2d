"""The GEMM: d = op(a) @ op(b) + bias, on cuBLASLt."""

from te_rtc.ops.gemm.function import gemm, gemm_support
from te_rtc.ops.gemm.operator import Gemm
from te_rtc.ops.gemm.residual import gemm_plus

__all__ = ["Gemm", "gemm", "gemm_plus", "gemm_support"]
