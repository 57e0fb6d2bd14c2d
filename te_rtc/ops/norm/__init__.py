"""LayerNorm and RMSNorm, forward and backward."""

from te_rtc.ops.norm.backward import NormBackward
from te_rtc.ops.norm.forward import NormForward

__all__ = ["NormBackward", "NormForward"]
