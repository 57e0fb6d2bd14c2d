"""The rules of a model family's transformer block: whole, or in two halves around attention.

A family is only a choice of options here: where the norms stand, whether there is RoPE, and which
activation the MLP has. x is [batch, tokens, features], and may be wider than the GEMMs' `dtype`.
"""

from typing import Any, NamedTuple, TypeAlias

from te_rtc.core.dtypes import FLOATS, DType, as_dtype
from te_rtc.interop.autodiff import Value
from te_rtc.ops.attention.gradient import attention_rule
from te_rtc.ops.dropout import dropped
from te_rtc.ops.glue import add_rule
from te_rtc.ops.norm.gradient import normalized
from te_rtc.training.heads import Heads, reshaped, split_heads
from te_rtc.training.layers import Attention, Dense, Norm, first_input, through_gemms, with_scales
from te_rtc.training.linear import Linear
from te_rtc.training.rotary import Rotary, heads_for_fp8, rotated_heads

# A branch's result, and the residual to add to it. That is None if the branch's GEMM has added it.
_Terms: TypeAlias = tuple[Value, Value | None]


class BeforeAttention(NamedTuple):
    qkv: Dense
    heads: Heads
    rotary: Rotary | None = None
    lean: bool = False  # whether the backward pass casts again, so that no FP8 copy is saved


class Join(NamedTuple):
    """How a branch y meets the residual x: sum_norm(x + branch_norm(dropout(y)))."""

    dropout: float = 0.0
    branch_norm: Norm | None = None
    sum_norm: Norm | None = None


class AfterAttention(NamedTuple):
    projection: Dense
    first_join: Join
    # Two if each GEMM has its own scales, and then the first has the norm and the activation. With
    # none, the block ends at the first join.
    mlp: tuple[Dense, ...]
    second_join: Join
    rng_state: Value | None = None
    lean: bool = False


def transformer_block(
    x: Value, before: BeforeAttention, attention: Attention, after: AfterAttention, dtype: Any
) -> Value:
    """With lengths, `attention` takes the batch's rows end to end, as the layout "thd" does."""
    dtype = as_dtype(dtype, "dtype", FLOATS)
    qkv = _qkv(x, before, dtype)
    rotary, rope, layout = before.rotary, None, "bshd"
    if rotary and attention.fp8:
        inputs, rope = heads_for_fp8(qkv, before.heads, rotary)
    elif rotary:
        # Only QK-norm's gradient reads qkv. Otherwise a view of v would have all of it saved.
        inputs = rotated_heads(qkv, before.heads, rotary, copies_v=rotary.q_norm is None)
    else:
        inputs, layout = split_heads(qkv, before.heads)
    batch, tokens, _ = x.array.shape
    if attention.cu_seqlens_q:
        inputs = [reshaped(each, (batch * tokens, *each.array.shape[2:])) for each in inputs]
        layout = layout.replace("bs", "t")
    o = attention_rule(*inputs, layout=layout, rope=rope, **attention._asdict())
    *_, heads, dim = o.array.shape
    return after_attention(reshaped(o, (batch, tokens, heads * dim)), x, after, dtype)


def before_attention(x: Value, before: BeforeAttention, dtype: Any) -> Value | tuple[Value, ...]:
    """q, k and v as [batch, tokens, heads, dim]. With no RoPE, the QKV GEMM's result as it is."""
    qkv = _qkv(x, before, as_dtype(dtype, "dtype", FLOATS))
    if before.rotary is None:
        return qkv
    return tuple(rotated_heads(qkv, before.heads, before.rotary, copies_v=True))


def after_attention(o: Value, x: Value, after: AfterAttention, dtype: Any) -> Value:
    """The block's result, from its input x and from attention's o with the heads merged."""
    dtype = as_dtype(dtype, "dtype", FLOATS)
    first, second = after.first_join, after.second_join

    def branch(h: Value, layer: Dense, x: Value, join: Join, site: int) -> _Terms:
        if not (join.dropout or join.branch_norm) and layer.linears[-1].can_add(x, dtype):
            return through_gemms(h, layer, dtype, x.dtype, plus=x), None
        y = dropped(through_gemms(h, layer, dtype, x.dtype), join.dropout, after.rng_state, site)
        return normalized(y, *join.branch_norm)[0] if join.branch_norm else y, x

    y, residual = branch(o, _joined((after.projection,), after.lean), x, first, site=0)
    if not after.mlp:
        return _sum(y, residual, first)
    mlp = _joined(after.mlp, after.lean)
    if first.sum_norm or not mlp.norm:  # otherwise the MLP's norm makes the sum
        y, residual = _sum(y, residual, first), None
    h, x = first_input(y, mlp, dtype, residual)
    return _sum(*branch(h, mlp, x, second, site=1), second)


def _qkv(x: Value, before: BeforeAttention, dtype: DType) -> Value:
    layer = _joined((before.qkv,), before.lean)
    return through_gemms(first_input(x, layer, dtype)[0], layer, dtype, dtype)


def _joined(layers: tuple[Dense, ...], lean: bool) -> Dense:
    def saving(linear: Linear) -> Linear:
        # With no recipe, the parts of a weight are copied into one, which is as large as they are.
        is_copied = linear.recipe is None and len(linear.weights) > 1
        return linear._replace(recasts=linear.recasts or lean or is_copied, recasts_input=lean)

    first, *rest = (saving(linear) for layer in layers for linear in with_scales(layer))
    # The backward pass needs the most memory for the gradient of the activation's input.
    first = first._replace(transposes_gradient=lean and bool(rest))
    return layers[0]._replace(linears=(first, *rest))


def _sum(y: Value, residual: Value | None, join: Join) -> Value:
    if join.sum_norm:
        return normalized(y, *join.sum_norm, residual)[0]
    return add_rule(residual, y) if residual else y
