"""The rules of a model family's transformer block: whole, or in two halves around attention.

A family is only a choice of options here: where the norms stand, whether there is RoPE, and which
activation the MLP has. x is [batch, tokens, features], and may be wider than the GEMMs' `dtype`.
"""

from typing import Any, NamedTuple

from te_rtc.core.dtypes import FLOATS, DType, as_dtype
from te_rtc.interop.autodiff import Value
from te_rtc.ops.attention.gradient import attention_rule
from te_rtc.ops.dropout import dropped
from te_rtc.ops.glue import add_rule
from te_rtc.ops.norm.gradient import normalized
from te_rtc.training.heads import Heads, reshaped, split_heads
from te_rtc.training.layers import Attention, Dense, Norm, chain, with_scales
from te_rtc.training.linear import Linear
from te_rtc.training.rotary import Rotary, heads_for_fp8, rotated_heads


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
    projection = _joined((after.projection,), after.lean)
    mlp = _joined(after.mlp, after.lean) if after.mlp else None
    first, second = after.first_join, after.second_join
    if mlp and mlp.norm and not first.sum_norm and not _gemm_adds(projection, first, x, dtype):
        # The norm's kernel makes the sum.
        y = _branch(chain(o, projection, dtype, x.dtype)[0], first, after.rng_state, site=0)
        y, x = chain(y, mlp, dtype, x.dtype, residual=x)
        return _sum(_branch(y, second, after.rng_state, site=1), x, second)

    def joining(source: Value, layer: Dense, join: Join, x: Value, site: int) -> Value:
        if _gemm_adds(layer, join, x, dtype):
            summed, _ = chain(source, layer, dtype, x.dtype, plus=x)
            return normalized(summed, *join.sum_norm)[0] if join.sum_norm else summed
        y, _ = chain(source, layer, dtype, x.dtype)
        return _sum(_branch(y, join, after.rng_state, site), x, join)

    x = joining(o, projection, first, x, site=0)
    return joining(x, mlp, second, x, site=1) if mlp else x


def _gemm_adds(layer: Dense, join: Join, x: Value, dtype: DType) -> bool:
    return not (join.dropout or join.branch_norm) and layer.linears[-1].can_add(x, dtype)


def _qkv(x: Value, before: BeforeAttention, dtype: DType) -> Value:
    return chain(x, _joined((before.qkv,), before.lean), dtype, dtype)[0]


def _joined(layers: tuple[Dense, ...], lean: bool) -> Dense:
    def saving(linear: Linear) -> Linear:
        # With no recipe, the parts of a weight are copied into one, which is as large as they are.
        is_copied = linear.recipe is None and len(linear.weights) > 1
        return linear._replace(recasts=linear.recasts or lean or is_copied, recasts_input=lean)

    linears = (linear for layer in layers for linear in with_scales(layer))
    return layers[0]._replace(linears=tuple(map(saving, linears)))


def _branch(y: Value, join: Join, rng_state: Value | None, site: int) -> Value:
    y = dropped(y, join.dropout, rng_state, site)
    return normalized(y, *join.branch_norm)[0] if join.branch_norm else y


def _sum(y: Value, x: Value, join: Join) -> Value:
    return normalized(y, *join.sum_norm, x)[0] if join.sum_norm else add_rule(x, y)
