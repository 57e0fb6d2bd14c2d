"""Activations and their derivatives, alone or fused with any cast."""

from te_rtc.ops.activation.operators import Backward, Forward

__all__ = ["Backward", "Forward"]
