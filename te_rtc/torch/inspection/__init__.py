"""`inspect`: which layers of a model suffer from their casts, and what to do about them."""

from te_rtc.torch.inspection.step import inspect

__all__ = ["inspect"]
