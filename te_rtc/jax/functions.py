"""The operators, with gradients. Arguments are those of the te function of the same name."""

from typing import Any, Literal

from te_rtc import training
from te_rtc.array.softmax import Causal
from te_rtc.core.quantizers import Array
from te_rtc.interop.kind import Arrays
from te_rtc.jax.adapter import apply, optional
from te_rtc.training import Recipe


def activation(
    x: Array,
    name: str,
    *,
    split_axis: int = -1,
    alpha: float | None = None,
    limit: float | None = None,
    offset: float | None = None,
) -> Array:
    """te.activation."""
    return apply(training.Activation(name, split_axis, alpha, limit, offset), x=x)["y"]


def layernorm(
    x: Array,
    gamma: Array,
    beta: Array,
    *,
    eps: float = 1e-5,
    zero_centered_gamma: bool = False,
    residual: Array | None = None,
    dtype: Any = None,
) -> Array | tuple[Array, Array]:
    """te.layernorm's y, or with `residual` the pair (y, x + residual)."""
    if beta is None:
        raise TypeError("beta is None; use an array, or rmsnorm")
    rule = training.Norm(eps, zero_centered_gamma, dtype=dtype)
    return _normalized(apply(rule, x=x, gamma=gamma, beta=beta, **optional(residual=residual)))


def rmsnorm(
    x: Array,
    gamma: Array,
    *,
    eps: float = 1e-5,
    zero_centered_gamma: bool = False,
    residual: Array | None = None,
    dtype: Any = None,
) -> Array | tuple[Array, Array]:
    """te.rmsnorm's y, or with `residual` the pair (y, x + residual)."""
    rule = training.Norm(eps, zero_centered_gamma, dtype=dtype)
    return _normalized(apply(rule, x=x, gamma=gamma, **optional(residual=residual)))


def _normalized(results: Arrays) -> Array | tuple[Array, Array]:
    return (results["y"], results["stream"]) if "stream" in results else results["y"]


def softmax(
    x: Array, *, scale: float = 1.0, mask: Array | None = None, causal: Causal = None
) -> Array:
    """te.softmax."""
    return apply(training.Softmax(scale, causal), x=x, **optional(mask=mask))["y"]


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
    layout: str = "bshd",
    cu_seqlens_q: Array | None = None,
    cu_seqlens_kv: Array | None = None,
    offsets_q: Array | None = None,
    offsets_kv: Array | None = None,
    dropout: float = 0.0,
    rng_state: Array | None = None,
    deterministic: bool = False,
) -> Array:
    """te.attention's o. `jax.random.bits(key, (4,))` makes an `rng_state`.

    `deterministic` is as in te.attention_bwd.
    """
    rule = training.Attention(
        layout, scale, causal, window, bias_type, alibi, dropout, deterministic
    )
    others = optional(
        k=k,
        v=v,
        bias=bias,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_kv=cu_seqlens_kv,
        offsets_q=offsets_q,
        offsets_kv=offsets_kv,
        rng_state=rng_state,
    )
    return apply(rule, q=q, **others)["y"]


def gemm(
    a: Array,
    b: Array,
    *,
    trans_a: bool = False,
    trans_b: bool = False,
    bias: Array | None = None,
    dtype: Any = None,
) -> Array:
    """te.gemm of two arrays as they are. `dense` is the product that casts to FP8."""
    return apply(training.Gemm(trans_a, trans_b, dtype), a=a, b=b, **optional(bias=bias))["y"]


def transpose(x: Array, *, flatten_axis: int = -1) -> Array:
    """te.transpose."""
    return apply(training.Transpose(flatten_axis), x=x)["y"]


def round_trip(x: Array, recipe: Recipe, *, scale: Array | None = None) -> Array:
    """x cast as `recipe` casts a layer's input, and back. The gradient passes straight through.

    DelayedScaling needs a `scale`, which is as in te.Delayed.
    """
    if not isinstance(recipe, Recipe):
        raise TypeError(f"recipe is {recipe!r}; use one such as Float8CurrentScaling()")
    return apply(training.RoundTrip(recipe), x=x, **optional(scale=scale))["y"]
