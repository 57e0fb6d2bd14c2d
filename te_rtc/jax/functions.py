"""The operators, with gradients. Arguments are those of the te function of the same name."""

from typing import Any, Literal

from te_rtc.core.errors import require_bool
from te_rtc.core.quantizers import Array
from te_rtc.jax import flax_attention
from te_rtc.jax.adapter import as_jax, differentiable
from te_rtc.ops.activation.gradient import activation_rule
from te_rtc.ops.attention.gradient import attention_rule
from te_rtc.ops.cast.transpose import transpose_rule
from te_rtc.ops.gemm.gradient import gemm_rule
from te_rtc.ops.grouped import grouped_gemm_rule
from te_rtc.ops.loss.gradient import cross_entropy_rule, linear_cross_entropy_rule
from te_rtc.ops.norm.gradient import layernorm_rule, rmsnorm_rule
from te_rtc.ops.softmax import Causal, softmax_rule
from te_rtc.training.round_trip import round_trip_rule

activation = differentiable("activation", activation_rule)
cross_entropy = differentiable("cross_entropy", cross_entropy_rule)
gemm = differentiable("gemm", gemm_rule)
grouped_gemm = differentiable("grouped_gemm", grouped_gemm_rule)
layernorm = differentiable("layernorm", layernorm_rule)
linear_cross_entropy = differentiable("linear_cross_entropy", linear_cross_entropy_rule)
rmsnorm = differentiable("rmsnorm", rmsnorm_rule)
round_trip = differentiable("round_trip", round_trip_rule)
softmax = differentiable("softmax", softmax_rule)
transpose = differentiable("transpose", transpose_rule)

_attention = differentiable("attention", attention_rule)


def attention(
    q: Array,
    k: Array | None = None,
    v: Array | None = None,
    *,
    scale: float | None = None,
    causal: Causal = None,
    window: tuple[int, int] = (-1, -1),
    bias: Array | None = None,
    bias_type: Literal["post_scale", "pre_scale"] = "post_scale",
    alibi: bool = False,
    sinks: Array | None = None,
    softcap: float | None = None,
    layout: str = "bshd",
    cu_seqlens_q: Array | None = None,
    cu_seqlens_kv: Array | None = None,
    offsets_q: Array | None = None,
    offsets_kv: Array | None = None,
    dropout: float = 0.0,
    rng_state: Array | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    fp8: bool = False,
    # Linen passes only the arguments that it finds named here, and drops the rest in silence.
    mask: Array | None = None,
    is_causal: bool = False,
    dropout_rate: float = 0.0,
    dropout_rng: Array | None = None,
    broadcast_dropout: bool = False,
    dtype: Any = None,
    precision: Any = None,
    force_fp32_for_softmax: bool = True,
    module: None = None,
    qk_attn_weights_einsum: None = None,
    attn_weights_value_einsum: None = None,
) -> Array:
    """te.attention's o, or with `return_lse` (o, lse).

    `jax.random.bits(key, (4,))` makes an `rng_state`. `deterministic` is as in te.attention_bwd.
    With `fp8` the matmuls are in FP8, as under a recipe with `fp8_attention`.

    The arguments from `mask` on make this an `attention_fn` for Flax, and mean what they do there.
    A query sees the keys where `mask` is true, and gets zeros if it sees none. `deterministic` also
    turns `dropout_rate` off. The softmax and all sums are always in float32. Dropout with
    `broadcast_dropout` is refused, and so are the last three, which need the attention weights.
    """
    flax_attention.refuse_access_to_weights(
        module=module,
        qk_attn_weights_einsum=qk_attn_weights_einsum,
        attn_weights_value_einsum=attn_weights_value_einsum,
    )
    flax_attention.require_precision(precision)
    require_bool("force_fp32_for_softmax", force_fp32_for_softmax)
    causal = flax_attention.causal_of(causal, is_causal)
    if dtype is not None:
        q, k, v = (x if x is None else as_jax("q, k or v", x).astype(dtype) for x in (q, k, v))
    if mask is not None:
        if bias_type == "pre_scale" and scale is not None and scale <= 0:
            raise ValueError(f"scale is {scale}; with a mask and a pre-scale bias, use one above 0")
        bias = flax_attention.masked_bias(mask, bias, as_jax("q", q).dtype)
    if dropout_rate and not deterministic:
        if dropout or rng_state is not None:
            raise ValueError("dropout_rate is given beside dropout or rng_state; use one of them")
        dropout = dropout_rate
        rng_state = flax_attention.rng_state_of(dropout_rate, dropout_rng, broadcast_dropout)
    return _attention(
        q,
        k,
        v,
        scale=scale,
        causal=causal,
        window=window,
        bias=bias,
        bias_type=bias_type,
        alibi=alibi,
        sinks=sinks,
        softcap=softcap,
        layout=layout,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_kv=cu_seqlens_kv,
        offsets_q=offsets_q,
        offsets_kv=offsets_kv,
        dropout=dropout,
        rng_state=rng_state,
        deterministic=deterministic,
        return_lse=return_lse,
        fp8=fp8,
    )
