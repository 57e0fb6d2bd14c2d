"""Attention, with Transformer Engine's reading of masks and windows."""

import warnings
from typing import Any, TypeAlias

from torch import Tensor

import te_rtc.torch as tet
from te_rtc.core.errors import require_choice
from te_rtc.torch.attention import QkvFormat
from te_rtc.torch.parameters import require_tensor
from te_rtc.transformer_engine.arguments import check, device_for
from te_rtc.transformer_engine.pytorch.attention.context_parallel import (
    attend_across,
    checked_group,
)
from te_rtc.transformer_engine.pytorch.blocks import innermost, is_recomputing
from te_rtc.transformer_engine.pytorch.module.base import Leaf
from te_rtc.transformer_engine.pytorch.parallel import OPTIONS, TensorParallel

Mask: TypeAlias = Tensor | tuple[Tensor, Tensor] | None
Window: TypeAlias = tuple[int, int] | None

_NO_WINDOW = -1, -1


def _mask_type(name: str) -> str:
    return name.replace(",", "_").replace("causal_padding", "padding_causal")


class DotProductAttention(Leaf, tet.DotProductAttention):
    """softmax(scale * q @ k.T + bias) @ v, with the heads of the result side by side."""

    def __init__(
        self,
        num_attention_heads: int,
        kv_channels: int | tuple[int, int],
        num_gqa_groups: int | None = None,
        attention_dropout: float = 0.0,
        qkv_format: QkvFormat = "sbhd",
        attn_mask_type: str = "causal",
        window_size: Window = None,
        *,
        bottom_right_diagonal: bool | None = None,
        attention_type: str = "self",
        softmax_scale: float | None = None,
        softcap: float = 0.0,
        softmax_type: Any = "vanilla",
        device: Any = None,
        **others: Any,
    ) -> None:
        self._tp = tp = TensorParallel.of(**{n: others.pop(n) for n in OPTIONS if n in others})
        self.set_context_parallel_group(others.pop("cp_group", None))
        check(**others)
        require_choice("attention_type", attention_type, ("self", "cross"))
        super().__init__(
            tp.share("num_attention_heads", num_attention_heads),
            kv_channels,
            num_gqa_groups and tp.share("num_gqa_groups", num_gqa_groups),
            attention_dropout,
            qkv_format,
            _mask_type(attn_mask_type),
            window_size,
            softmax_scale=softmax_scale,
            softcap=softcap,
            softmax_type=softmax_type,
            device=device_for(device),
        )
        self.attention_type, self.bottom_right_diagonal = attention_type, bottom_right_diagonal

    def set_context_parallel_group(self, cp_group: Any, *_: Any, **__: Any) -> None:
        self._tp = self._tp._replace(cp_group=checked_group(cp_group))

    @property
    def cp_group(self) -> Any:
        return self._tp.cp_group

    def _in_fp8(self) -> bool:
        """By autocast's recipe. A recomputation repeats the last forward pass, as the GEMMs do."""
        block = innermost()
        if (block.binds_recomputation or not is_recomputing()) and block.recipe is not self._recipe:
            self._recipe = block.recipe
        return super()._in_fp8()

    def attend(self, *args: Any, **options: Any) -> Tensor:
        """Each process has heads of its own, so its dropout should differ from the others'."""
        if self._tp.size > 1 and options.get("core_attention_bias_type") == "alibi":
            raise ValueError(
                "core_attention_bias_type is 'alibi', whose slopes depend on all the heads; "
                "give this process's heads a 'post_scale_bias'"
            )
        if self._tp.get_tracker is None or self._tp.splits_sequence:
            return super().attend(*args, **options)
        with self._tp.own_generator():
            return super().attend(*args, **options)

    def forward(
        self,
        query_layer: Tensor,
        key_layer: Tensor,
        value_layer: Tensor,
        attention_mask: Mask = None,
        qkv_format: str | None = None,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_kv: Tensor | None = None,
        **options: Any,
    ) -> Tensor:
        """`attention_mask` is True where hidden, and counts only under some types of mask.

        Under "arbitrary" it broadcasts to [batch, heads, queries, keys]. Under a "padding" type it
        is [batch, 1, 1, tokens], or a pair of those for queries and keys; padded queries give 0.
        """
        inputs, layout = [query_layer, key_layer, value_layer], qkv_format or self.qkv_format
        require_choice("qkv_format", layout, ("sbhd", "bshd", "thd"))
        self._require_heads(inputs)
        is_square = self.attention_type == "self" and query_layer.shape[:-2] == key_layer.shape[:-2]
        options = self._translate(
            is_square, cu_seqlens_q=cu_seqlens_q, cu_seqlens_kv=cu_seqlens_kv, **options
        )
        kind, mask = options["attn_mask_type"], attention_mask
        if self.cp_group is not None:
            return attend_across(self.cp_group, self.attend, inputs, layout, mask, **options)
        if mask is None or kind == "arbitrary":
            return self.attend(inputs, layout, mask, **options)
        if not kind.startswith("padding"):
            warnings.warn(
                f"attention_mask is unused under attn_mask_type {kind!r}, as in Transformer "
                "Engine; use a type with 'padding', or 'arbitrary'",
                stacklevel=2,
            )
        if not kind.startswith("padding") or not (cu_seqlens_q is None or cu_seqlens_kv is None):
            return self.attend(inputs, layout, None, **options)
        if isinstance(mask, tuple | list):
            queries, keys = _padding(mask[0], query_layer, layout), mask[1]
        else:
            queries, keys = _padding(mask, query_layer, layout) if is_square else None, mask
            if is_square:  # the two corners' diagonals are one
                options["attn_mask_type"] = kind.removesuffix("_bottom_right")
        o = self.attend(inputs, layout, _padding(keys, key_layer, layout)[:, None, None], **options)
        if queries is None:
            return o
        return o.masked_fill((queries if layout == "bshd" else queries.T)[..., None], 0)

    def _translate(
        self,
        is_square: bool,
        *,
        attn_mask_type: str | None = None,
        window_size: Window = None,
        bottom_right_diagonal: bool | None = None,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_kv: Tensor | None = None,
        cu_seqlens_q_padded: Tensor | None = None,
        cu_seqlens_kv_padded: Tensor | None = None,
        core_attention_bias_type: str = "no_bias",
        core_attention_bias: Tensor | None = None,
        softcap: float | None = None,
        **others: Any,
    ) -> dict[str, Any]:
        """The options of `attend`. `is_square` is whether there are as many queries as keys."""
        check(**others)
        kind = _mask_type(attn_mask_type) if attn_mask_type else self.attn_mask_type
        window = tuple(window_size or self.window_size or _NO_WINDOW)
        if "causal" not in kind:
            if window == (-1, 0):  # Transformer Engine takes it for a causal type's leftover
                window = _NO_WINDOW
            if bottom_right_diagonal is None:
                bottom_right_diagonal = self.bottom_right_diagonal
            has_diagonal = window != _NO_WINDOW or core_attention_bias_type == "alibi"
            if has_diagonal and not is_square and bottom_right_diagonal is not False:
                raise ValueError(
                    f"bottom_right_diagonal is {bottom_right_diagonal}, but without a causal mask "
                    "a window or ALiBi starts at the top left; use False, or an 'arbitrary' mask"
                )
        return {
            "attn_mask_type": kind,
            "window_size": window,
            "cu_seqlens_q": cu_seqlens_q,
            "cu_seqlens_kv": cu_seqlens_kv,
            "cu_seqlens_q_padded": cu_seqlens_q_padded,
            "cu_seqlens_kv_padded": cu_seqlens_kv_padded,
            "core_attention_bias_type": core_attention_bias_type,
            "core_attention_bias": core_attention_bias,
            "softcap": softcap,
        }


def _padding(mask: Tensor, x: Tensor, layout: str) -> Tensor:
    """As [batch, tokens]."""
    require_tensor("attention_mask", mask)
    if layout == "thd":
        raise ValueError("qkv_format is 'thd'; give cu_seqlens_q and cu_seqlens_kv, not a mask")
    batch, tokens = x.shape[:2] if layout == "bshd" else (x.shape[1], x.shape[0])
    if mask.shape not in ((batch, 1, 1, tokens), (batch, 1, tokens), (batch, tokens)):
        raise ValueError(
            f"attention_mask has shape {tuple(mask.shape)}; use {(batch, 1, 1, tokens)} for "
            "padding, or the mask type 'arbitrary'"
        )
    return mask.reshape(batch, tokens)
