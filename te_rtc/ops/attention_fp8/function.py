"""FP8 attention on arrays: the cast, and each pass as a function of what the cast gives."""

from typing import Any, NamedTuple

from te_rtc.core.dtypes import as_dtype
from te_rtc.core.quantizers import Array
from te_rtc.interop.dispatch import call
from te_rtc.ops.attention.layout import LAYOUTS
from te_rtc.ops.attention_fp8.cast import Fp8AttentionCast
from te_rtc.ops.attention_fp8.operators import (
    Fp8AttentionBackward,
    Fp8AttentionForward,
    Fp8AttentionLse,
)
from te_rtc.ops.attention_fp8.records import (
    BackwardArgs,
    CastArgs,
    ForwardArgs,
    ForwardResults,
    Fp8Gradients,
    Fp8Heads,
    Lengths,
    LseArgs,
    Rope,
)
from te_rtc.ops.rope.operators import RopeForward
from te_rtc.ops.softmax import Causal


class FusedRope(NamedTuple):
    """What q and k have yet to go through."""

    arrays: Rope
    of_q: RopeForward = RopeForward()
    of_k: RopeForward = RopeForward()


class Fp8Attention(NamedTuple):
    """A call whose q, k and v have been cast."""

    options: tuple[Any, ...]
    heads: Fp8Heads
    lengths: Lengths

    def forward(self) -> ForwardResults:
        return call(Fp8AttentionForward, self.options, ForwardArgs(self.heads, self.lengths))

    def lse(self, q: Array, results: ForwardResults) -> Array:
        """Of the keys as they were given. q is the cast's argument, which had no RoPE to take."""
        args = LseArgs(q, self.heads, self.lengths, results.lse)
        return call(Fp8AttentionLse, self.options, args).lse

    def backward(
        self, do: Array, results: ForwardResults, dlse: Array = None, deterministic: bool = False
    ) -> Fp8Gradients:
        """The gradients of q and k are of what RoPE made of them. dlse is of `lse`'s result."""
        args = BackwardArgs(do, self.heads, self.lengths, results, dlse)
        return call(Fp8AttentionBackward, (*self.options, deterministic), args)


def cast_attention(
    q: Array,
    k: Array | None = None,
    v: Array | None = None,
    *,
    layout: str = "bshd",
    scale: float | None = None,
    causal: Causal = None,
    window: tuple[int, int] = (-1, -1),
    rope: FusedRope | None = None,
    **lengths: Array | None,
) -> Fp8Attention:
    """The arguments are te.attention's."""
    if not isinstance(window, tuple | list) or len(window) != 2:
        raise TypeError(f"window is {window!r}; use a pair (left, right), such as (1024, 0)")
    args = CastArgs(q, k, v, Lengths(**lengths), rope.arrays if rope else None)
    heads = call(Fp8AttentionCast, (layout, causal, *window, *(rope[1:] if rope else ())), args)
    dims = q.shape[-1], LAYOUTS[layout].v.holder(q, k, v).shape[-1]
    options = as_dtype(q.dtype), *map(int, dims), layout, scale, causal, *window
    return Fp8Attention(options, heads, args.lengths)
