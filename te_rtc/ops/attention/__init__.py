"""Fused attention."""

from te_rtc.ops.attention.operators import AttentionBackward, AttentionForward
from te_rtc.ops.attention.saved import AttentionSaved

__all__ = ["AttentionBackward", "AttentionForward", "AttentionSaved"]
