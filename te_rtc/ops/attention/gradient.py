"""Attention as a differentiable rule."""

from typing import Any, Literal

from te_rtc.core.errors import require_bool
from te_rtc.core.quantizers import Array
from te_rtc.interop.autodiff import Value, array_of, backward_of, computed, needs_grad
from te_rtc.ops.attention import flops
from te_rtc.ops.attention.function import attention, attention_bwd
from te_rtc.ops.attention_fp8.function import FusedRope
from te_rtc.ops.attention_fp8.gradient import fp8_attention_rule, unsupported
from te_rtc.ops.attention_fp8.records import Lengths
from te_rtc.ops.softmax import Causal


def attention_rule(
    q: Value,
    k: Value | None = None,
    v: Value | None = None,
    *,
    scale: float | None = None,
    causal: Causal = None,
    window: tuple[int, int] = (-1, -1),
    bias: Value | None = None,
    bias_type: Literal["post_scale", "pre_scale"] = "post_scale",
    alibi: bool = False,
    sinks: Value | None = None,
    softcap: float | None = None,
    layout: str = "bshd",
    cu_seqlens_q: Value | None = None,
    cu_seqlens_kv: Value | None = None,
    offsets_q: Value | None = None,
    offsets_kv: Value | None = None,
    dropout: float = 0.0,
    rng_state: Value | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    fp8: bool = False,
    rope: FusedRope | None = None,
) -> Any:
    """te.attention's o, or with `return_lse` (o, lse). `deterministic` is as in te.attention_bwd.

    If no input needs a gradient, nothing is saved. `rope` is only for `fp8`, whose cast applies it.
    """
    require_bool("fp8", fp8)
    if fp8:
        why = unsupported(bias=bias, alibi=alibi, sinks=sinks, softcap=softcap, dropout=dropout)
        if why:
            raise ValueError(f"{why}; leave that out, or use 16-bit attention")
        return fp8_attention_rule(
            (q, k, v),
            Lengths(cu_seqlens_q, cu_seqlens_kv, offsets_q, offsets_kv),
            layout=layout,
            scale=scale,
            causal=causal,
            window=window,
            rope=rope,
            deterministic=deterministic,
            return_lse=return_lse,
        )
    qkv = q.array, array_of(k), array_of(v)
    inputs = q, k, v, bias, sinks
    o, saved, *lse = attention(
        *qkv,
        scale=scale,
        causal=causal,
        window=window,
        bias=array_of(bias),
        bias_type=bias_type,
        alibi=alibi,
        sinks=array_of(sinks),
        softcap=softcap,
        layout=layout,
        cu_seqlens_q=array_of(cu_seqlens_q),
        cu_seqlens_kv=array_of(cu_seqlens_kv),
        offsets_q=array_of(offsets_q),
        offsets_kv=array_of(offsets_kv),
        dropout=dropout,
        rng_state=array_of(rng_state),
        save=any(map(needs_grad, inputs)),
        return_lse=return_lse,
    )
    results = tuple(computed(x, *inputs) for x in (o, *lse))
    sums = array_of(cu_seqlens_q), array_of(cu_seqlens_kv)
    flops.count(q.tape, layout, qkv, sums, backward=False)

    @backward_of(*results)
    def _(do: Array, dlse: Array | None = None) -> None:
        flops.count(q.tape, layout, qkv, sums, backward=True)
        grads = attention_bwd(
            do, *qkv, o, saved, dlse=dlse, deterministic=deterministic, dbias=needs_grad(bias)
        )
        for value, grad in zip(inputs, grads, strict=False):
            if value is not None:
                value.add_grad(grad)

    return results if return_lse else results[0]
