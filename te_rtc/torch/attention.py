"""Attention as a layer, with Transformer Engine's arguments."""

import warnings
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor, nn

from te_rtc.core.errors import require_choice, require_number
from te_rtc.ops.attention.problem import MAX_SOFTCAP
from te_rtc.ops.softmax import Causal
from te_rtc.torch import functional
from te_rtc.torch.fp8_module import FollowsRecipe
from te_rtc.torch.masks import zero_hidden_tokens
from te_rtc.torch.parameters import ignore_extra_state, require_sizes, require_tensor, result_dtype
from te_rtc.training.recipes import Recipe, has_fp8_attention

QkvFormat: TypeAlias = Literal["sbhd", "bshd", "thd"]

_FORMATS = "sbhd", "bshd", "thd"
_BIAS_TYPES = "no_bias", "pre_scale_bias", "post_scale_bias", "alibi"
_MASKS: dict[str, Causal] = {
    "no_mask": None,
    "arbitrary": None,
    "padding": None,
    "causal": "top_left",
    "padding_causal": "top_left",
    "causal_bottom_right": "bottom_right",
    "padding_causal_bottom_right": "bottom_right",
}


class DotProductAttention(FollowsRecipe):
    """softmax(scale * q @ k.T + bias) @ v, with the heads of the result side by side.

    Its GEMMs are 16-bit, so float32 inputs are rounded to bfloat16. `softcap` caps the scores, and
    0 is off. Each head has a sink of 0 if `softmax_type` is "off-by-one". If it is "learnable", the
    sinks are the layer's only parameter, `softmax_offset`, which starts at 0 on `device`.

    If `recipe` has `fp8_attention`, the GEMMs are in FP8.
    """

    softcap, softmax_type = 0.0, "vanilla"  # for layers that te_rtc 0.1.0 pickled

    def __init__(
        self,
        num_attention_heads: int,
        kv_channels: int | tuple[int, int],
        num_gqa_groups: int | None = None,
        attention_dropout: float = 0.0,
        qkv_format: QkvFormat = "sbhd",
        attn_mask_type: str = "causal",
        window_size: tuple[int, int] | None = None,
        *,
        softmax_scale: float | None = None,
        softcap: float = 0.0,
        softmax_type: Literal["vanilla", "off-by-one", "learnable"] = "vanilla",
        device: Any = None,
        recipe: Recipe | None = None,
    ) -> None:
        super().__init__()
        self.recipe = recipe
        heads = num_attention_heads
        groups = heads if num_gqa_groups is None else num_gqa_groups
        dim, value_dim = kv_channels if isinstance(kv_channels, tuple) else (kv_channels,) * 2
        require_sizes(num_attention_heads=heads, num_gqa_groups=groups, kv_channels=dim)
        if heads % groups:
            raise ValueError(f"num_gqa_groups is {groups}; use a divisor of the {heads} heads")
        require_choice("qkv_format", qkv_format, _FORMATS)
        require_choice("attn_mask_type", attn_mask_type, _MASKS)
        require_choice("softmax_type", softmax_type, ("vanilla", "off-by-one", "learnable"))
        if softcap:
            require_number("softcap", softcap, 1 / MAX_SOFTCAP, MAX_SOFTCAP)
        self.softcap, self.softmax_type = softcap, softmax_type
        if softmax_type == "learnable":
            self.softmax_offset = nn.Parameter(torch.zeros(heads, device=device))
        self.num_attention_heads, self.num_gqa_groups = heads, groups
        self.attention_dropout, self.softmax_scale = attention_dropout, softmax_scale
        self.qkv_format, self.attn_mask_type = qkv_format, attn_mask_type
        self.window_size = window_size
        self._head_shapes = (heads, dim), (groups, dim), (groups, value_dim)
        self.register_load_state_dict_pre_hook(ignore_extra_state)

    def reset_parameters(self) -> None:
        if self.softmax_type == "learnable":
            nn.init.zeros_(self.softmax_offset)

    def forward(
        self,
        query_layer: Tensor,
        key_layer: Tensor,
        value_layer: Tensor,
        attention_mask: Tensor | None = None,
        **options: Any,
    ) -> Tensor:
        """Each input ends in [heads, size]. The options are those of `attend`."""
        inputs = [query_layer, key_layer, value_layer]
        self._require_heads(inputs)
        return self.attend(inputs, self.qkv_format, attention_mask, **options)

    def _require_heads(self, inputs: list[Tensor]) -> None:
        names = "query_layer", "key_layer", "value_layer"
        for name, x, shape in zip(names, inputs, self._head_shapes, strict=True):
            require_tensor(name, x)
            if x.shape[-2:] != shape:
                raise ValueError(f"{name} has shape {tuple(x.shape)}; use one that ends in {shape}")

    def attend(
        self,
        inputs: list[Tensor],
        layout: str,
        attention_mask: Tensor | None = None,
        **options: Any,
    ) -> Tensor:
        """For q, k and v in any layout of te.attention, which may pack them.

        `attention_mask` is True where a key is hidden, and broadcasts like the bias, to
        [batch, heads, queries, keys]. A key that it hides from every query may hold anything, NaN
        included, and so may its value. In a "thd" layout only the lengths hide such keys.

        The options are attn_mask_type, window_size, cu_seqlens_q, cu_seqlens_kv, their _padded
        forms, core_attention_bias_type, core_attention_bias and softcap, as in Transformer Engine.
        """
        result = result_dtype(inputs[0])
        dtype = torch.bfloat16 if result == torch.float32 else result
        mask_type = options.get("attn_mask_type") or self.attn_mask_type
        options = self._options(dtype, inputs[0].device, attention_mask, **options)
        if attention_mask is not None:
            if mask_type.startswith("padding") and not torch.compiler.is_compiling():
                _warn_if_misread(attention_mask, inputs[0], layout)
            bias = options["bias"]
            visible = inputs[0].new_zeros((), dtype=dtype) if bias is None else bias
            options["bias"] = torch.where(attention_mask, -torch.inf, visible)
            inputs = zero_hidden_tokens(inputs, layout, attention_mask)
        o = functional.attention(*(x.to(dtype) for x in inputs), layout=layout, **options)
        return o.flatten(-2).to(result)

    def _options(
        self,
        dtype: torch.dtype,
        device: torch.device,
        attention_mask: Tensor | None,
        *,
        attn_mask_type: str | None = None,
        window_size: tuple[int, int] | None = None,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_kv: Tensor | None = None,
        cu_seqlens_q_padded: Tensor | None = None,
        cu_seqlens_kv_padded: Tensor | None = None,
        core_attention_bias_type: str = "no_bias",
        core_attention_bias: Tensor | None = None,
        softcap: float | None = None,
    ) -> dict[str, Any]:
        """Transformer Engine's options, checked, as those of functional.attention."""
        mask_type = attn_mask_type or self.attn_mask_type
        _check_mask(
            mask_type, attention_mask, cu_seqlens_q is not None or cu_seqlens_kv is not None
        )
        bias_type, bias = core_attention_bias_type, core_attention_bias
        require_choice("core_attention_bias_type", bias_type, _BIAS_TYPES)
        if (bias is not None) != bias_type.endswith("scale_bias"):
            raise ValueError(
                f"core_attention_bias_type is {bias_type!r}; give core_attention_bias with "
                "'pre_scale_bias' and 'post_scale_bias', and with no other"
            )
        if bias is not None:
            require_tensor("core_attention_bias", bias)
            bias = bias if bias.dtype == dtype else bias.float()
        return {
            "scale": self.softmax_scale,
            "causal": _MASKS[mask_type],
            "window": window_size or self.window_size or (-1, -1),
            "bias": bias,
            "bias_type": "pre_scale" if bias_type == "pre_scale_bias" else "post_scale",
            "alibi": bias_type == "alibi",
            "cu_seqlens_q": cu_seqlens_q,
            "cu_seqlens_kv": cu_seqlens_kv,
            "offsets_q": cu_seqlens_q_padded,
            "offsets_kv": cu_seqlens_kv_padded,
            "dropout": self.attention_dropout if self.training else 0.0,
            "sinks": self._sinks(dtype, device),
            "softcap": (self.softcap if softcap is None else softcap) or None,
            "fp8": self._in_fp8(),
        }

    def _in_fp8(self) -> bool:
        return has_fp8_attention(self._recipe)

    def _sinks(self, dtype: torch.dtype, device: torch.device) -> Tensor | None:
        if self.softmax_type == "vanilla":
            return None
        if self.softmax_type == "off-by-one":
            return torch.zeros(self.num_attention_heads, dtype=dtype, device=device)
        sinks = self.softmax_offset
        return sinks if sinks.dtype == dtype else sinks.float()


def _check_mask(kind: str, mask: Tensor | None, has_lengths: bool) -> None:
    require_choice("attn_mask_type", kind, _MASKS)
    if mask is not None and getattr(mask, "dtype", None) != torch.bool:
        came = getattr(mask, "dtype", type(mask).__name__)
        raise TypeError(f"attention_mask is {came}; use a torch.bool tensor, True where hidden")
    if kind == "padding_causal_bottom_right" and not has_lengths:
        raise ValueError(f"attn_mask_type is {kind!r}; give cu_seqlens_q and cu_seqlens_kv")
    if kind.startswith(("padding", "arbitrary")) and mask is None and not has_lengths:
        raise ValueError(f"attn_mask_type is {kind!r}; give attention_mask, or cu_seqlens")


def _warn_if_misread(padding: Tensor, q: Tensor, layout: str) -> None:
    batch = dict(zip(layout, q.shape, strict=False)).get("b", 1)
    if padding.ndim in (2, 3) and padding.shape[0] == batch > 1:
        warnings.warn(
            "attention_mask has under four axes, so its first is not read as the batch. Give a "
            "padding mask of [batch, keys] as mask[:, None, None]",
            stacklevel=2,
        )
