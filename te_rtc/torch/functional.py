"""The operators as differentiable functions. Options are those of their namesakes in te_rtc."""

from typing import Any, Literal

from torch import Tensor, float32
from torch.fx.experimental.symbolic_shapes import statically_known_true

from te_rtc.ops.activation.gradient import activation_rule
from te_rtc.ops.attention.gradient import attention_rule
from te_rtc.ops.cast.transpose import transpose_rule
from te_rtc.ops.gemm.gradient import gemm_rule
from te_rtc.ops.grouped import grouped_gemm_rule
from te_rtc.ops.loss.gradient import Reduction, cross_entropy_rule, linear_loss_rule
from te_rtc.ops.norm.gradient import layernorm_rule, rmsnorm_rule
from te_rtc.ops.rope import rope_rule
from te_rtc.ops.routing import route_rule
from te_rtc.ops.softmax import Causal, softmax_rule
from te_rtc.torch.dropout import torch_settings
from te_rtc.torch.fp8_module import dense
from te_rtc.torch.grouped import experts
from te_rtc.torch.operators import differentiable
from te_rtc.torch.parameters import require_tensor, result_dtype
from te_rtc.training import DelayedScaling, Recipe
from te_rtc.training.layers import Dense
from te_rtc.training.linear import Linear
from te_rtc.training.recipes import DEFAULT_RECIPE, require_recipe
from te_rtc.training.round_trip import round_trip_rule

__all__ = [
    "activation",
    "attention",
    "cross_entropy",
    "experts",
    "gemm",
    "grouped_gemm",
    "layernorm",
    "linear",
    "linear_cross_entropy",
    "rmsnorm",
    "rope",
    "round_trip",
    "route",
    "softmax",
    "transpose",
]

activation = differentiable("activation", activation_rule)
cross_entropy = differentiable("cross_entropy", cross_entropy_rule)
gemm = differentiable("gemm", gemm_rule)
grouped_gemm = differentiable("grouped_gemm", grouped_gemm_rule)
layernorm = differentiable("layernorm", layernorm_rule)
rmsnorm = differentiable("rmsnorm", rmsnorm_rule)
rope = differentiable("rope", rope_rule)
round_trip = differentiable("round_trip", round_trip_rule)
route = differentiable("route", route_rule)
softmax = differentiable("softmax", softmax_rule)
transpose = differentiable("transpose", transpose_rule)

_attention = differentiable("attention", attention_rule)
_linear_cross_entropy = differentiable("linear_cross_entropy", linear_loss_rule)


def attention(
    q: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    *,
    scale: float | None = None,
    causal: Causal = None,
    window: tuple[int, int] = (-1, -1),
    bias: Tensor | None = None,
    bias_type: Literal["post_scale", "pre_scale"] = "post_scale",
    alibi: bool = False,
    sinks: Tensor | None = None,
    softcap: float | None = None,
    layout: str = "bshd",
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_kv: Tensor | None = None,
    offsets_q: Tensor | None = None,
    offsets_kv: Tensor | None = None,
    dropout: float = 0.0,
    return_lse: bool = False,
    fp8: bool = False,
) -> Any:
    """o, or with `return_lse` (o, lse). Dropout is seeded from PyTorch's generator.

    The backward pass is deterministic under torch.use_deterministic_algorithms(True).
    With `fp8` the matmuls are in FP8, as under a recipe with `fp8_attention`.
    """
    require_tensor("q", q)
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
        return_lse=return_lse,
        fp8=fp8,
        **torch_settings(dropout, q),
    )


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, recipe: Recipe | None = DEFAULT_RECIPE
) -> Tensor:
    """x @ weight.T + bias, with all three GEMMs in FP8. Delayed scaling needs a `Linear`."""
    if isinstance(recipe, DelayedScaling):
        raise ValueError(
            "recipe is DelayedScaling, which has state; use a Linear, or another recipe"
        )
    require_recipe(recipe)
    layer = Linear((weight,), () if bias is None else (bias,), recipe)
    return dense(x, Dense((layer,)), result_dtype(x))


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    targets: Tensor,
    bias: Tensor | None = None,
    *,
    reduction: Reduction = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
) -> Tensor:
    """cross_entropy(x @ weight.T + bias, targets), with the logits of one chunk of rows at a time.

    The weight is [classes, features]. The GEMMs and the logits are in autocast's dtype, or in x's.
    """
    require_tensor("x", x)
    dtype = result_dtype(x)
    # All the logits may be smaller than the weight's float32 sums. Dynamic sizes get no such bound.
    one_chunk = x.ndim > 0 and statically_known_true(
        x.numel() * dtype.itemsize <= x.shape[-1] ** 2 * float32.itemsize
    )
    return _linear_cross_entropy(
        x,
        weight,
        targets,
        bias,
        reduction=reduction,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        softcap=softcap,
        dtype=dtype,
        one_chunk=one_chunk,
    )
