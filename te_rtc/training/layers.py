"""The rules of whole layers, chained from their parts.

Each cast is made by the kernel that computes the values, in the forward and in the backward pass.
"""

from typing import Any, NamedTuple

from te_rtc.core.dtypes import FLOATS, DType, as_dtype
from te_rtc.interop.autodiff import Value
from te_rtc.ops.activation.gradient import activated
from te_rtc.ops.attention.gradient import attention_rule
from te_rtc.ops.glue import add_rule, converted
from te_rtc.ops.norm.gradient import normalized
from te_rtc.ops.softmax import Causal
from te_rtc.training.heads import Heads, merge_heads, split_heads
from te_rtc.training.linear import Linear, linear, require_features
from te_rtc.training.recipes import DelayedScaling
from te_rtc.training.state import amax_words, scales_in


class Norm(NamedTuple):
    gamma: Value
    beta: Value | None  # None for RMSNorm
    eps: float
    zero_centered_gamma: bool


class ScalingState(NamedTuple):
    """The delayed scales of a layer's GEMMs, which its passes update in place."""

    vector: Value
    records: bool  # whether the forward pass adds its amaxes
    # Where the vector serves more GEMMs than the layer's: the layer's first, and how many in all.
    place: tuple[int, int] | None = None
    is_due: bool = False  # the scales advance first, even if no backward pass has run


class Dense(NamedTuple):
    """[norm ->] linear [-> activation -> linear]."""

    linears: tuple[Linear, ...]
    norm: Norm | None = None
    activation: str | None = None
    state: ScalingState | None = None


class Attention(NamedTuple):
    """The arguments of `attention_rule`, but for q, k, v and their layout."""

    scale: float | None = None
    causal: Causal = None
    window: tuple[int, int] = (-1, -1)
    bias: Value | None = None
    bias_type: str = "post_scale"
    alibi: bool = False
    cu_seqlens_q: Value | None = None
    cu_seqlens_kv: Value | None = None
    offsets_q: Value | None = None
    offsets_kv: Value | None = None
    dropout: float = 0.0
    rng_state: Value | None = None
    deterministic: bool = False
    sinks: Value | None = None
    softcap: float | None = None
    fp8: bool = False


def dense(
    x: Value, layer: Dense, dtype: Any, residual: Value | None = None
) -> Value | tuple[Value, Value]:
    """Returns y. With `residual`, it computes y from x + residual, and returns both."""
    y, summed = _dense(x, layer, as_dtype(dtype, "dtype", FLOATS), residual)
    return y if residual is None else (y, summed)


def transformer_layer(
    x: Value, qkv: Dense, heads: Heads, attention: Attention, projection: Dense, mlp: Dense
) -> Value:
    """x += attention(norm(x)), and then x += mlp(norm(x))."""
    packed, _ = _dense(x, qkv, x.dtype)
    inputs, layout = split_heads(packed, heads)
    mixed = merge_heads(attention_rule(*inputs, layout=layout, **attention._asdict()))
    mixed, _ = _dense(mixed, projection, x.dtype)
    y, x = _dense(mixed, mlp, x.dtype, residual=x)
    return add_rule(x, y)


def _dense(
    x: Value, layer: Dense, dtype: DType, residual: Value | None = None
) -> tuple[Value, Value]:
    layer = layer._replace(linears=with_scales(layer))
    x, summed = first_input(x, layer, dtype, residual)
    return through_gemms(x, layer, dtype, dtype), summed


def first_input(
    x: Value, layer: Dense, dtype: DType, residual: Value | None = None
) -> tuple[Value, Value]:
    """Applies the layer's norm, if it has one. Returns the result, and the norm's input.

    Only a norm can add `residual` to x. The linears must already have their scales.
    """
    if not layer.norm:
        return x, x
    first = layer.linears[0]
    require_features(x, first)
    return normalized(x, *layer.norm, residual, dtype, first.fused(first.input_quantizer()))


def through_gemms(
    x: Value, layer: Dense, dtype: DType, last_dtype: DType, plus: Value | None = None
) -> Value:
    """The rest of the layer, after `first_input`. The last GEMM adds `plus` to its result."""
    last = layer.linears[-1]
    if layer.activation:
        hidden = linear(x, layer.linears[0], dtype)
        x = activated(hidden, layer.activation, last.fused(last.input_quantizer()), keep_nan=True)
    # With no recipe, the result's type is also that of the GEMM's operands.
    y = linear(x, last, last_dtype if last.recipe else dtype, plus)
    return converted(y, last_dtype)


def with_scales(layer: Dense) -> tuple[Linear, ...]:
    """First advances the scales, if they are due or a backward pass has run since they last moved.

    So they hold still from a forward pass through its recomputation to its backward pass.
    """
    recipe, state = layer.linears[0].recipe, layer.state
    if state is None or not isinstance(recipe, DelayedScaling):
        return layer.linears
    vector, tape = state.vector.array, state.vector.tape
    first, gemms = state.place or (0, len(layer.linears))
    scales = scales_in(state.vector, recipe, gemms)[2 * first :][: 2 * len(layer.linears)]
    if not tape.recomputing:
        recipe.advance(vector, after_backward_only=not state.is_due)
    if recipe.reduce_amax:
        tape.shared_states[vector] = amax_words(recipe)
    return tuple(
        each._replace(
            input_scale=of_input if state.records else of_input._replace(peak=None),
            gradient_scale=of_gradient,
        )
        for each, of_input, of_gradient in zip(
            layer.linears, scales[::2], scales[1::2], strict=True
        )
    )
