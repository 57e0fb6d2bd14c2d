"""The softmaxes of attention scores. Both run on compute capability 8.0 and later."""

from typing import Literal, TypeAlias

from te_rtc.core.quantizers import Array
from te_rtc.interop.dispatch import call
from te_rtc.ops.softmax import SoftmaxBackward, SoftmaxForward

Causal: TypeAlias = Literal["top_left", "bottom_right"] | None


def softmax(
    x: Array, *, scale: float = 1.0, mask: Array | None = None, causal: Causal = None
) -> Array:
    """softmax(scale * x) along the last axis, of any length, in x's dtype (computed in float32).

    `mask` is bool or bytes, and broadcasts to x. Where it equals 1, scale * x becomes -10000.
    With `causal`, x is [..., queries, keys] and query i sees the keys up to i ("top_left") or up
    to i + keys - queries ("bottom_right"); hidden keys are not read, and get exactly 0.
    A row that sees nothing is all zeros.
    """
    arrays = {"x": x} if mask is None else {"x": x, "mask": mask}
    return call(SoftmaxForward, (scale, causal), arrays)["y"]


def softmax_bwd(dy: Array, y: Array, *, scale: float = 1.0, causal: Causal = None) -> Array:
    """dx = scale * y * (dy - sum(dy * y)), from the result y of `softmax`. It needs no mask."""
    return call(SoftmaxBackward, (scale, causal), {"dy": dy, "y": y})["dx"]
