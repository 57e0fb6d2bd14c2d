"""A whole pre-norm transformer layer, under Transformer Engine's argument and parameter names."""

from typing import Any

import torch
from torch import Tensor, nn

from te_rtc.core.errors import require_number
from te_rtc.interop import torch_private
from te_rtc.torch.attention import DotProductAttention, QkvFormat
from te_rtc.torch.dropout import torch_settings
from te_rtc.torch.fp8_module import set_recipe
from te_rtc.torch.linear import LayerNormLinear, LayerNormMLP, Linear, Normalization
from te_rtc.torch.operators import differentiable
from te_rtc.torch.parameters import InitMethod, require_sizes, require_tensor, result_dtype
from te_rtc.training import Recipe, layers
from te_rtc.training.heads import Heads
from te_rtc.training.recipes import DEFAULT_RECIPE

_whole_layer = differentiable("transformer_layer", layers.transformer_layer)
_LONG_TOKENS = 16384


class _SelfAttention(nn.Module):  # type: ignore[misc]
    def __init__(
        self, qkv: LayerNormLinear, core: DotProductAttention, proj: Linear, interleaved: bool
    ) -> None:
        super().__init__()
        self.layernorm_qkv, self.core_attention, self.proj = qkv, core, proj
        self.interleaved = interleaved  # whether each group's queries lie beside its key and value

    def forward(
        self, x: Tensor, mask: Tensor | None, angles: Tensor | None, **options: Any
    ) -> Tensor:
        core = self.core_attention
        heads, groups, qkv = core.num_attention_heads, core.num_gqa_groups, self.layernorm_qkv(x)
        if heads == groups and angles is None:  # then the gradient comes back packed too
            shape, packing = (
                ((heads, 3, -1), "h3d") if self.interleaved else ((3, heads, -1), "3hd")
            )
            layout = core.qkv_format.removesuffix("hd") + packing
            return self.proj(core.attend([qkv.unflatten(-1, shape)], layout, mask, **options))
        q, k, v = split_qkv(qkv, heads, groups, self.interleaved)
        if angles is not None:
            q, k = (_rotated(part, angles, core.qkv_format) for part in (q, k))
        return self.proj(core(q, k, v, mask, **options))


_KINDS = _SelfAttention, LayerNormLinear, DotProductAttention, Linear, LayerNormMLP


def split_qkv(qkv: Tensor, heads: int, groups: int, interleaved: bool) -> list[Tensor]:
    """q, k and v, each ending in [heads, size], from the features of one GEMM."""
    share = heads // groups
    shape = (groups, share + 2, -1) if interleaved else (share + 2, groups, -1)
    parts = qkv.unflatten(-1, shape).split([share, 1, 1], -2 if interleaved else -3)
    return [part.flatten(-3, -2) for part in parts]


def runs_whole(layer: nn.Module, x: Tensor, kinds: tuple[Any, ...]) -> bool:
    """Whether one plan can stand for the parts: nothing of PyTorch's comes between them.

    `kinds` are the classes of the self-attention, its three parts and the MLP.
    """
    attention = layer.self_attention
    if type(attention) is not kinds[0] or torch_private.is_intercepted(attention):
        return False
    parts = attention.layernorm_qkv, attention.core_attention, attention.proj, layer.layernorm_mlp
    for part, kind in zip(parts, kinds[1:], strict=True):
        if type(part) is not kind or torch_private.is_intercepted(part):
            return False
    return (
        result_dtype(x) == x.dtype != torch.float32
        and not (layer.training and layer.hidden_dropout)
        and not torch_private.has_global_module_hooks()
    )


def run_whole(layer: nn.Module, x: Tensor, interleaved: bool, options: dict[str, Any]) -> Tensor:
    """`options` are those of DotProductAttention."""
    attention, mlp = layer.self_attention, layer.layernorm_mlp
    core = attention.core_attention
    tokens = core.qkv_format.removesuffix("hd")
    options = core._options(x.dtype, x.device, None, **options)
    return _whole_layer(
        x,
        attention.layernorm_qkv._normed_record(),
        Heads(core.num_attention_heads, core.num_gqa_groups, interleaved, tokens),
        layers.Attention(**options | torch_settings(options["dropout"], x)),
        attention.proj._dense_record(),
        mlp._normed_record(mlp.activation, recasts=_is_long(x)),
    )


def _is_long(x: Tensor) -> bool:
    """Whether the MLP should cast its weights again in the backward pass, and save no FP8 copy.

    That moves 4 more bytes for each weight, whose share of the time falls with the tokens: under 1%
    from here on. A compiled graph has no such choice, which would bound its dynamic sizes.
    """
    return not torch.compiler.is_compiling() and x.shape[:-1].numel() >= _LONG_TOKENS


def _rotated(x: Tensor, angles: Tensor, qkv_format: QkvFormat) -> Tensor:
    """Rotary embedding of each head's first n values, in which value i pairs with i + n / 2."""
    require_tensor("rotary_pos_emb", angles)
    tokens, n = x.shape[qkv_format == "bshd"], angles.shape[-1]
    if angles.shape[1:-1] != (1, 1) or angles.shape[0] < tokens or n % 2 or n > x.shape[-1]:
        raise ValueError(
            f"rotary_pos_emb has shape {tuple(angles.shape)}; use [{tokens} or more, 1, 1, n] "
            f"with an even n up to {x.shape[-1]}"
        )
    angles = angles[:tokens] if qkv_format == "sbhd" else angles[:tokens, 0]
    first, second = x[..., :n].chunk(2, -1)
    turned = x[..., :n] * angles.cos() + torch.cat([-second, first], -1) * angles.sin()
    return torch.cat([turned.to(x.dtype), x[..., n:]], -1)


class TransformerLayer(nn.Module):  # type: ignore[misc]
    """x += dropout(attention(norm(x))), and then x += dropout(mlp(norm(x))).

    Its parts are self_attention.layernorm_qkv, self_attention.proj and layernorm_mlp. The first has
    query_weight, key_weight and value_weight, or with `fuse_qkv_params` one weight.
    """

    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        num_attention_heads: int,
        num_gqa_groups: int | None = None,
        layernorm_epsilon: float = 1e-5,
        hidden_dropout: float = 0.1,
        attention_dropout: float = 0.1,
        *,
        kv_channels: int | None = None,
        self_attn_mask_type: str = "causal",
        window_size: tuple[int, int] | None = None,
        attn_input_format: QkvFormat = "sbhd",
        fuse_qkv_params: bool = False,
        qkv_weight_interleaved: bool = True,
        bias: bool = True,
        activation: str = "gelu",
        normalization: Normalization = "LayerNorm",
        zero_centered_gamma: bool = False,
        init_method: InitMethod | None = None,
        output_layer_init_method: InitMethod | None = None,
        params_dtype: torch.dtype | None = None,
        device: Any = None,
        recipe: Recipe | None = DEFAULT_RECIPE,
    ) -> None:
        super().__init__()
        heads = num_attention_heads
        require_sizes(hidden_size=hidden_size, num_attention_heads=heads)
        require_number("hidden_dropout", hidden_dropout, 0, 1)
        if kv_channels is None and hidden_size % heads:
            raise ValueError(
                f"num_attention_heads is {heads}; use a divisor of {hidden_size}, or kv_channels"
            )
        dim = hidden_size // heads if kv_channels is None else kv_channels
        core = DotProductAttention(
            heads,
            dim,
            num_gqa_groups,
            attention_dropout,
            attn_input_format,
            self_attn_mask_type,
            window_size,
            recipe=recipe,
        )
        each: dict[str, Any] = {
            "bias": bias,
            "params_dtype": params_dtype,
            "device": device,
            "recipe": recipe,
        }
        normed: dict[str, Any] = each | {
            "eps": layernorm_epsilon,
            "normalization": normalization,
            "zero_centered_gamma": zero_centered_gamma,
            "init_method": init_method,
        }
        keys = core.num_gqa_groups * dim
        rows = {"query": heads * dim, "key": keys, "value": keys}
        split = None if fuse_qkv_params else rows
        self.self_attention = _SelfAttention(
            LayerNormLinear(hidden_size, sum(rows.values()), parameters_split=split, **normed),
            core,
            Linear(heads * dim, hidden_size, init_method=output_layer_init_method, **each),
            interleaved=fuse_qkv_params and qkv_weight_interleaved,
        )
        self.layernorm_mlp = LayerNormMLP(
            hidden_size,
            ffn_hidden_size,
            activation=activation,
            output_layer_init_method=output_layer_init_method,
            **normed,
        )
        self.hidden_dropout = hidden_dropout

    @property
    def recipe(self) -> Recipe | None:
        """That of its parts, if they agree. Setting it sets theirs."""
        attention = self.self_attention
        first, *others = (
            p.recipe for p in (attention.layernorm_qkv, attention.proj, self.layernorm_mlp)
        )
        if any(other != first for other in others):
            raise AttributeError("this layer's parts have different recipes; ask each for its own")
        return first

    @recipe.setter
    def recipe(self, recipe: Recipe | None) -> None:
        set_recipe(self, recipe)

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        self_attn_mask_type: str | None = None,
        *,
        rotary_pos_emb: Tensor | None = None,
        **options: Any,
    ) -> Tensor:
        """`rotary_pos_emb` has the angles [tokens, 1, 1, n], with "thd" one row for each token.

        The other options are those of DotProductAttention.
        """
        x, attention, mlp = hidden_states, self.self_attention, self.layernorm_mlp
        options["attn_mask_type"] = self_attn_mask_type
        if attention_mask is None and rotary_pos_emb is None and runs_whole(self, x, _KINDS):
            return run_whole(self, x, attention.interleaved, options)
        mixed = attention(x, attention_mask, rotary_pos_emb, **options)
        y, x = mlp(self._dropout(mixed), residual=x)
        return x + self._dropout(y)

    def _dropout(self, x: Tensor) -> Tensor:
        return nn.functional.dropout(x, self.hidden_dropout, self.training)
