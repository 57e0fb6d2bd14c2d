"""Fused attention for Flax: as the hook of its own modules, and as Transformer Engine's module."""

from dataclasses import KW_ONLY
from functools import wraps
from math import prod
from typing import Any

import jax.numpy as jnp
from flax import linen as nn

from te_rtc.core.errors import require_choice
from te_rtc.core.quantizers import Array
from te_rtc.core.spec import Shape
from te_rtc.jax.adapter import as_jax
from te_rtc.jax.flax.dot import merged
from te_rtc.jax.functions import attention
from te_rtc.ops.softmax import Causal
from te_rtc.training.recipes import Recipe, has_fp8_attention, require_recipe

_CAUSAL: dict[str, Causal] = {
    "no_mask": None,
    "padding": None,
    "causal": "top_left",
    "padding_causal": "top_left",
    "causal_bottom_right": "bottom_right",
    "padding_causal_bottom_right": "bottom_right",
}
_LAYOUTS = "bshd_bshd_bshd", "bshd_bs2hd", "bs3hd"


@wraps(attention, assigned=())  # linen passes only the arguments that the signature names
def attention_fn(q: Array, k: Array, v: Array, **options: Any) -> Array:
    """`attention` on [batch..., tokens, heads, dim], with any number of batch axes, as in Flax."""
    q, k, v = as_jax("q", q), as_jax("k", k), as_jax("v", v)
    batch = q.shape[:-3]
    if any(x.ndim < 3 or x.shape[:-3] != batch for x in (q, k, v)):
        raise ValueError(
            f"q, k and v have shapes {q.shape}, {k.shape} and {v.shape}; "
            "use [batch..., tokens, heads, dim], with the same batch axes"
        )
    for name in "mask", "bias":
        if options.get(name) is not None:
            options[name] = _with_one_batch_axis(as_jax(name, options[name]), batch)
    o = attention(*(_with_one_batch_axis(x, batch) for x in (q, k, v)), **options)
    return o.reshape(*batch, *o.shape[1:])


def _with_one_batch_axis(x: Array, batch: Shape) -> Array:
    """Merges the batch axes into one. An array that all sequences share is not repeated."""
    if x.ndim < 3:
        return x
    if prod(x.shape[:-3]) != 1:
        x = jnp.broadcast_to(x, (*batch, *x.shape[-3:]))
    return merged(x, range(x.ndim - 3), *([axis] for axis in range(x.ndim - 3, x.ndim)))


class DotProductAttention(nn.Module):
    """Fused attention, from [batch, tokens, heads, head_dim] to the same. It has no parameters.

    An `attn_mask_type` with "padding" takes a `sequence_descriptor`: either the pair of the
    queries' and the keys' lengths, each [batch], or a mask that is true where a key is hidden.
    `bias` is added after scaling. Dropout draws from the stream `dropout_rng_name`.
    Its matmuls are in FP8 if `recipe` has `fp8_attention`.
    """

    head_dim: int
    num_attention_heads: int
    num_gqa_groups: int | None = None
    _: KW_ONLY
    attention_dropout: float = 0.0
    attn_mask_type: str = "causal"
    qkv_layout: str = "bshd_bshd_bshd"
    scale_factor: float | None = None
    window_size: tuple[int, int] | None = None
    dropout_rng_name: str = "dropout"
    recipe: Recipe | None = None

    def __call__(
        self,
        query: Array,
        key: Array | None = None,
        value: Array | None = None,
        sequence_descriptor: Array | tuple[Array, Array] | None = None,
        bias: Array | None = None,
        *,
        deterministic: bool = False,
    ) -> Array:
        require_choice("attn_mask_type", self.attn_mask_type, _CAUSAL)
        require_choice("qkv_layout", self.qkv_layout, _LAYOUTS)
        require_recipe(self.recipe)
        groups = self.num_gqa_groups or self.num_attention_heads
        self._require_heads("query", query, self.num_attention_heads)
        self._require_heads("key", query if key is None else key, groups)
        options = self._padding(sequence_descriptor)
        if self.attention_dropout and not deterministic:
            options["dropout_rate"] = self.attention_dropout
            options["dropout_rng"] = self.make_rng(self.dropout_rng_name)
        return attention(
            query,
            key,
            value,
            scale=self.scale_factor,
            causal=_CAUSAL[self.attn_mask_type],
            window=self.window_size or (-1, -1),
            bias=bias,
            layout=self.qkv_layout,
            fp8=has_fp8_attention(self.recipe),
            **options,
        )

    @nn.nowrap
    def _require_heads(self, name: str, x: Array, heads: int) -> None:
        if (shape := as_jax(name, x).shape)[-2:] != (heads, self.head_dim):
            raise ValueError(
                f"{name} has shape {shape}; use one that ends in the module's {heads} heads "
                f"of {self.head_dim}"
            )

    @nn.nowrap
    def _padding(self, descriptor: Array | tuple[Array, Array] | None) -> dict[str, Any]:
        kind = self.attn_mask_type
        if ("padding" in kind) == (descriptor is None):
            raise ValueError(
                f"attn_mask_type is {kind!r}, but sequence_descriptor is "
                f"{'None' if descriptor is None else 'given'}; give one just with a padding type"
            )
        if descriptor is None:
            return {}
        if isinstance(descriptor, tuple):
            of_q, of_kv = (
                jnp.cumulative_sum(as_jax("a length", n), dtype=jnp.int32, include_initial=True)
                for n in descriptor
            )
            return {"cu_seqlens_q": of_q, "cu_seqlens_kv": of_kv}
        if _CAUSAL[kind] == "bottom_right":
            raise ValueError(
                f"attn_mask_type is {kind!r}, whose diagonal depends on the lengths, but "
                "sequence_descriptor is a mask; use the pair of the queries' and the keys' lengths"
            )
        return {"mask": jnp.logical_not(as_jax("sequence_descriptor", descriptor))}
