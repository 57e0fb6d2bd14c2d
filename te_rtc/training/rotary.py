"""From a QKV GEMM's result to attention's inputs, through QK-norm and RoPE."""

from typing import Any, NamedTuple

from te_rtc.core.quantizers import Array
from te_rtc.core.spec import Shape
from te_rtc.interop.autodiff import Value, array_of, backward_of, computed
from te_rtc.interop.dispatch import call
from te_rtc.ops.attention_fp8.cast import FUSED_ROTARY
from te_rtc.ops.attention_fp8.function import FusedRope
from te_rtc.ops.attention_fp8.records import Rope
from te_rtc.ops.glue import concatenate
from te_rtc.ops.norm.gradient import normalized
from te_rtc.ops.rope import rope, rope_rule
from te_rtc.ops.rope.operators import RopeBackward, RopeBackwardArgs, RopeForward
from te_rtc.ops.rope.packed import PackedRopeArgs, PackedRopeBackward
from te_rtc.training.heads import Heads, reshaped, split
from te_rtc.training.layers import Norm


class Rotary(NamedTuple):
    """RoPE's tables, and the RMSNorms before it. Their width says if they span a head, or all."""

    cos: Value
    sin: Value
    q_norm: Norm | None = None
    k_norm: Norm | None = None


def heads_for_fp8(qkv: Value, heads: Heads, rotary: Rotary) -> tuple[list[Value], FusedRope | None]:
    """As `rotated_heads`, but what FP8 attention's cast can do to q and k is left to it."""
    shapes = _shapes(qkv, heads)
    if not _norms_each_head(rotary, shapes) or rotary.cos.array.shape[-1] not in FUSED_ROTARY:
        return rotated_heads(qkv, heads, rotary, copies_v=False), None
    norms = rotary.q_norm, rotary.k_norm
    arrays = Rope(rotary.cos.array, rotary.sin.array, *(n and n.gamma.array for n in norms))
    left = FusedRope(arrays, *(RopeForward(**_options(norm)) for norm in norms))
    return _head_by_head(qkv, shapes, rotary, copies_v=False, rotates=False), left


def _shapes(qkv: Value, heads: Heads) -> list[Shape]:
    *rows, width = qkv.array.shape
    counts = heads.queries, heads.groups, heads.groups
    return [(*rows, count, width // sum(counts)) for count in counts]


def _norms_each_head(rotary: Rotary, shapes: list[Shape]) -> bool:
    norms = filter(None, (rotary.q_norm, rotary.k_norm))
    return all(norm.gamma.array.shape == shapes[0][-1:] for norm in norms)


def _options(norm: Norm | None) -> dict[str, Any]:
    return {"eps": norm.eps, "zero_centered_gamma": norm.zero_centered_gamma} if norm else {}


def rotated_heads(qkv: Value, heads: Heads, rotary: Rotary, copies_v: bool) -> list[Value]:
    """q, k and v as [batch, tokens, heads, dim]. Unless it is copied, v is a view of qkv."""
    shapes = _shapes(qkv, heads)
    cos, sin, q_norm, k_norm = rotary
    if _norms_each_head(rotary, shapes):
        return _head_by_head(qkv, shapes, rotary, copies_v)

    def rotated(x: Value, norm: Norm | None, shape: Shape) -> Value:
        return rope_rule(reshaped(normalized(x, *norm)[0] if norm else x, shape), cos, sin)

    q, k, v = split(qkv, tuple(count * dim for *_, count, dim in shapes))
    q, k = rotated(q, q_norm, shapes[0]), rotated(k, k_norm, shapes[1])
    v = reshaped(v, shapes[2])
    return [q, k, reshaped(v, shapes[2], copies=True) if copies_v else v]


def _head_by_head(
    qkv: Value, shapes: list[Shape], rotary: Rotary, copies_v: bool, rotates: bool = True
) -> list[Value]:
    """Each norm runs in RoPE's kernel, and the gradients are written straight into qkv's."""
    views, start = [], 0
    for shape in shapes:
        views.append(qkv.array.narrow(-1, start, shape[-2] * shape[-1]).reshape(shape))
        start += shape[-2] * shape[-1]
    tables, norms = (rotary.cos.array, rotary.sin.array), (rotary.q_norm, rotary.k_norm)
    gammas = [norm.gamma if norm else None for norm in norms]
    options = [_options(norm) for norm in norms]
    arrays = [
        rope(x, *tables, gamma=array_of(gamma), **own) if rotates else x
        for x, gamma, own in zip(views, gammas, options, strict=False)
    ]
    arrays.append(concatenate(views[2:], -1) if copies_v else views[2])
    results = [computed(array, qkv, *gammas) for array in arrays]

    @backward_of(*results)
    def _(dq: Array, dk: Array, dv: Array) -> None:
        of_q, of_k = (
            RopeBackwardArgs(dy, *tables, array_of(gamma), x if gamma else None)
            for dy, gamma, x in zip((dq, dk), gammas, views, strict=False)
        )
        operators = tuple(RopeBackward(**own) for own in options)
        grads = call(PackedRopeBackward, operators, PackedRopeArgs(of_q, of_k, dv))
        for value, grad in zip((qkv, *gammas), grads, strict=True):
            if value:
                value.add_grad(grad)

    return results
