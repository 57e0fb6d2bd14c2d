"""Matrix products."""

from te_rtc.ops.gemm.operator import Gemm

__all__ = ["Gemm"]
