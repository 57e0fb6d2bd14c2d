"""The replacement of nn.MultiheadAttention: FP8 projections around te_rtc's attention.

The module holds the scales of its input projections. `out_proj` is converted as any linear layer.
"""

import warnings
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from te_rtc.ops.attention.problem import MAX_DIM
from te_rtc.torch import functional
from te_rtc.torch.convert.fp8_attention import in_fp8, warn_of_16_bits
from te_rtc.torch.convert.replacements import Fp8Linear, Fp8Replacement
from te_rtc.torch.convert.skip_reasons import cannot_replace
from te_rtc.torch.fp8_module import Parts, dense
from te_rtc.torch.parameters import require_tensor, result_dtype
from te_rtc.training.linear import Cast

# How many of q, k and v each GEMM makes: (3,) for self-attention, (1, 2) for cross-attention.
Packing: TypeAlias = tuple[int, ...]

_SEPARATE = 1, 1, 1
_LAYOUTS: dict[Packing, str] = {(3,): "{0}3hd", (1, 2): "{0}hd_{0}2hd"}


class Fp8MultiheadAttention(Fp8Replacement):
    _gemms = 3  # each has the delayed scales of the first of q, k and v that it makes
    _packing: Packing = (3,)  # of the latest call, for which cached_weights casts

    @classmethod
    def _refusal(cls, module: nn.MultiheadAttention) -> str | None:
        if type(module).forward is not nn.MultiheadAttention.forward:
            return f"{type(module).__name__} has a forward of its own"
        return cannot_replace(module) or cls._clash(module)

    def _outcome(self) -> str:
        recipe = self.recipe
        projections = f"{recipe.precision} projections" if recipe else "projections with no FP8"
        if self.head_dim > MAX_DIM:
            return f"{projections}, and PyTorch's attention, as its heads are over {MAX_DIM} wide"
        return f"{projections}, and fused attention in 16-bit calls with need_weights=False"

    def _gemm_parameters(self) -> list[Parts]:
        return self._parameters_for(_SEPARATE if self.in_proj_weight is None else self._packing)

    def _parameters_for(self, packing: Packing) -> list[Parts]:
        def split(packed: Tensor) -> Any:
            rows = [count * self.embed_dim for count in packing]
            return packed.split(rows) if len(rows) > 1 else [packed]

        separate = self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
        weights = separate if self.in_proj_weight is None else split(self.in_proj_weight)
        if self.in_proj_bias is None:
            return [((weight,), ()) for weight in weights]
        return [((w,), (b,)) for w, b in zip(weights, split(self.in_proj_bias), strict=True)]

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> Any:
        for name, x in ("query", query), ("key", key), ("value", value):
            require_tensor(name, x)
        if query.is_nested:
            warnings.warn("query is a nested tensor, so attention runs with no FP8", stacklevel=2)
            masks = key_padding_mask, need_weights, attn_mask, average_attn_weights, is_causal
            return super().forward(query, key, value, *masks)
        batch, queries, keys = self._extents(query, key, value)
        if is_causal and attn_mask is None:
            raise RuntimeError("is_causal is True, but it is only a hint; give attn_mask as well")
        # Only then does PyTorch take the hint. Otherwise the mask decides, whatever it holds.
        is_causal = bool(is_causal) and key_padding_mask is None and not need_weights
        dtype, is_batched = result_dtype(query), query.ndim == 3
        padding_shape = (batch, keys) if is_batched else (keys,)
        _require_mask("key_padding_mask", key_padding_mask, padding_shape)
        if not is_causal:
            per_head = batch * self.num_heads, queries, keys
            _require_mask("attn_mask", attn_mask, (queries, keys), per_head)
        bias = self._bias(key_padding_mask, None if is_causal else attn_mask, batch, dtype)

        packed = self._project(query, key, value, dtype)
        if not is_batched:
            packed = [each[None] for each in packed]
        o, weights = self._attend(packed, is_batched, bias, is_causal, need_weights)
        if weights is not None and average_attn_weights:
            weights = weights.mean(1)
        if not is_batched:
            o, weights = o[0], None if weights is None else weights[0]
        return self._project_out(o.flatten(-2)), weights

    def _extents(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[int, int, int]:
        """The batch size, and the numbers of queries and of keys."""
        tokens = "batch, tokens" if self.batch_first else "tokens, batch"
        inputs = ("query", query, self.embed_dim), ("key", key, self.kdim)
        for name, x, width in (*inputs, ("value", value, self.vdim)):
            if x.ndim not in (2, 3) or x.ndim != query.ndim or x.shape[-1] != width:
                raise ValueError(
                    f"{name} has shape {tuple(x.shape)}; use [{tokens}, {width}], or leave the "
                    "batch out of all of query, key and value"
                )
        axis = int(self.batch_first and query.ndim == 3)  # of the tokens
        batch = query.shape[1 - axis] if query.ndim == 3 else 1
        if key.shape[:-1] != value.shape[:-1] or (key.ndim == 3 and key.shape[1 - axis] != batch):
            raise ValueError(
                f"key has shape {tuple(key.shape)}, and value {tuple(value.shape)}; give both the "
                f"same tokens, and query's batch of {batch}"
            )
        return batch, query.shape[axis], key.shape[axis]

    def _bias(
        self, padding: Tensor | None, mask: Tensor | None, batch: int, dtype: torch.dtype
    ) -> Tensor | None:
        """The sum of the masks, which broadcasts to [batch, heads, queries, keys]."""
        terms = []
        if padding is not None:
            terms.append(padding.reshape(batch, 1, 1, padding.shape[-1]))
        if mask is not None:
            heads = batch, self.num_heads
            terms.append(mask[None, None] if mask.ndim == 2 else torch.unflatten(mask, 0, heads))
        if not terms:
            return None
        first, *rest = (_additive(term, dtype) for term in terms)
        bias = first + rest[0] if rest else first
        extra_keys = (self.bias_k is not None) + bool(self.add_zero_attn)
        return F.pad(bias, (0, extra_keys)) if extra_keys else bias

    def _project(
        self, query: Tensor, key: Tensor, value: Tensor, dtype: torch.dtype
    ) -> list[Tensor]:
        """Neighbours among the three that are one tensor share a GEMM.

        Each result ends in [how many of q, k and v it packs, heads, size].
        """
        packing: Packing = _SEPARATE
        if self.in_proj_weight is not None and key is value:
            packing = (3,) if query is key else (1, 2)
        elif self.in_proj_weight is not None and query is key:
            packing = 2, 1
        if not torch.compiler.is_compiling() and packing != self._packing:
            self._packing = packing
        results, first = [], 0
        for index, parts in enumerate(self._parameters_for(packing)):
            layer = self._dense_record(parameters=[parts])
            linear = layer.linears[0]._replace(cast=self._cached_cast(index, *parts[0]))
            state = layer.state and layer.state._replace(place=(first, self._gemms))
            layer = layer._replace(linears=(linear,), state=state)
            y = dense((query, key, value)[first], layer, dtype)
            results.append(torch.unflatten(y, -1, (packing[index], self.num_heads, self.head_dim)))
            first += packing[index]
        return results

    def _cached_cast(self, index: int, weight: Tensor) -> Cast | None:
        """Rows of in_proj_weight are a new view in each call, so their memory identifies them."""
        if index not in self._casts:
            return None
        (then,) = self._casts[index].parts
        if then is not weight and not torch.compiler.is_compiling():
            is_same = (then.data_ptr(), then.shape) == (weight.data_ptr(), weight.shape)
            weight = then if is_same else weight
        return self._casts[index].cast_of((weight,))

    def _attend(
        self,
        packed: list[Tensor],
        is_batched: bool,
        bias: Tensor | None,
        is_causal: bool,
        need_weights: bool,
    ) -> tuple[Tensor, Tensor | None]:
        """o in the inputs' order of axes, and the weights as [batch, heads, queries, keys]."""
        tokens = "bs" if self.batch_first or not is_batched else "sb"
        dropout, dtype = float(self.dropout) if self.training else 0.0, packed[0].dtype
        is_fused = not need_weights and dtype != torch.float32 and self.head_dim <= MAX_DIM
        layout = _LAYOUTS.get(tuple([each.shape[2] for each in packed]))
        if is_fused and layout and self.bias_k is None and not self.add_zero_attn:
            inputs = [each.squeeze(2) for each in packed]
        else:
            q, k, v = (part for each in packed for part in each.unbind(2))
            inputs, layout = [q, *self._with_extra_keys(k, v, tokens.index("s"))], "{0}hd"
        if is_fused:
            if bias is not None and bias.dtype != dtype:
                bias = bias.float()
            options: dict[str, Any] = {"bias": bias, "dropout": dropout}
            o = functional.attention(
                *inputs,
                layout=layout.format(tokens),
                causal="top_left" if is_causal else None,
                fp8=in_fp8(self.recipe, self.head_dim, options),
                **options,
            )
            return o, None

        warn_of_16_bits(self.recipe, "it needs the weights, is in float32 or has too wide heads")
        q, k, v = (x.permute([f"{tokens}hd".index(axis) for axis in "bhsd"]) for x in inputs)
        if need_weights:
            scores = (q * self.head_dim**-0.5) @ k.mT
            scores = scores if bias is None else scores + bias.to(dtype)
            weights = F.dropout(scores.softmax(-1), dropout)
            o = weights @ v
        else:
            bias = None if bias is None else bias.to(dtype)
            o, weights = F.scaled_dot_product_attention(q, k, v, bias, dropout, is_causal), None
        return o.permute(["bhsd".index(axis) for axis in f"{tokens}hd"]), weights

    def _with_extra_keys(self, k: Tensor, v: Tensor, axis: int) -> list[Tensor]:
        """Those of add_bias_kv and add_zero_attn, after the others along `axis`."""
        extended = []
        for x, learned in (k, self.bias_k), (v, self.bias_v):
            shape = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
            extra = [] if learned is None else [learned.to(x).view(x.shape[2:]).expand(shape)]
            extra += [x.new_zeros(shape)] if self.add_zero_attn else []
            extended.append(torch.cat([x, *extra], axis) if extra else x)
        return extended

    def _project_out(self, o: Tensor) -> Tensor:
        """The original reads the weight, and so passes over whatever wraps the layer, as PEFT."""
        layer: nn.Module = getattr(self.out_proj, "base_layer", self.out_proj)
        if isinstance(layer, Fp8Linear):
            return layer(o)
        return F.linear(o, self.out_proj.weight, self.out_proj.bias)


def _require_mask(name: str, mask: Tensor | None, *shapes: tuple[int, ...]) -> None:
    if mask is None:
        return
    require_tensor(name, mask)
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise TypeError(f"{name} is {mask.dtype}; use torch.bool, True where hidden, or floats")
    if not any(mask.shape == shape for shape in shapes):
        wanted = " or ".join(map(str, shapes))
        raise ValueError(f"{name} has shape {tuple(mask.shape)}; use {wanted}")


def _additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    if mask.is_floating_point():
        return mask
    return torch.zeros_like(mask, dtype=dtype).masked_fill_(mask, -torch.inf)
