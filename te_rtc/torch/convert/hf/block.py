"""The forward of a fused block, which reads its children's parameters and never calls them."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import DynamicCache
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from te_rtc.interop import torch_private
from te_rtc.interop.torch_private import children, is_intercepted
from te_rtc.torch.convert.fp8_attention import in_fp8
from te_rtc.torch.convert.hf import attention
from te_rtc.torch.convert.hf.attention import CACHE_NAMES
from te_rtc.torch.convert.hf.families import Family, JoinParts
from te_rtc.torch.convert.hf.probe import Reading
from te_rtc.torch.convert.lora import is_lora_of, with_adapters
from te_rtc.torch.convert.replacements import Disguised, stacked_parameters
from te_rtc.torch.dropout import torch_settings
from te_rtc.torch.fp8_module import Parts
from te_rtc.torch.operators import differentiable
from te_rtc.torch.parameters import result_dtype
from te_rtc.training import block as rules
from te_rtc.training.layers import Attention, Dense, Norm
from te_rtc.training.rotary import Rotary

_whole = differentiable("transformer_block", rules.transformer_block)
_before_attention = differentiable("before_attention", rules.before_attention)
_after_attention = differentiable("after_attention", rules.after_attention)
_PLAIN_SUM = rules.Join()


class Link(NamedTuple):
    """A module within the block, as it was when the block was checked."""

    parent: nn.Module | None  # None is the block
    name: str
    child: Any
    forward: Any  # of its class


@dataclass(frozen=True, eq=False)
class Fusion:
    family: Family
    reading: Reading
    parts: dict[str, Any]  # every module that the plan stands for, by its path
    forward: Any  # of the block's original class
    links: tuple[Link, ...]
    factors: tuple[tuple[nn.Module | None, str, float], ...]  # attributes that the check relied on
    gated_mlp: Any  # the fused MLP that has the gate's and up's GEMM, if they are two layers
    eager: Any  # the model's own attention function; None if only the way to sdpa could be checked
    unchecked: frozenset[str]  # arguments that the forward may read, and that the check left out


class Call(NamedTuple):
    x: Tensor
    mask: Any
    tables: Any
    cache: Any
    handed_on: dict[str, Any]


class FusedBlock(Disguised):
    """Runs the block as one rule, or as two around attention if that cannot be fused.

    Attention runs apart if there is a KV cache, or a mask that our kernels cannot express.

    The block's original forward runs instead, on its converted layers, if the call has unusual
    arguments or if a module in the block has been hooked, replaced, or wrapped by anything but
    LoRA.
    """

    _state = (*Disguised._state, "_fusion", "_lean")
    _fusion: Fusion | None = None  # None in a new block of this class, which was never probed
    _lean = False

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        fusion = self._fusion
        call = fusion and self._is_intact(fusion) and _understood(fusion, args, kwargs)
        if not (fusion and call):
            return super().forward(*args, **kwargs)
        x = y = self._run(fusion, call)
        if not fusion.family.own_mlp:
            return x
        for name in fusion.family.called:
            y = children(self)[name](y)
        return x + y

    def _run(self, fusion: Fusion, call: Call) -> Any:
        x, family, parts = call.x, fusion.family, fusion.parts
        module, dtype = parts[family.attention], result_dtype(x)
        owner, _, name = family.attention_dropout.rpartition(".")
        dropout = getattr(parts[owner], name) if module.training else 0.0
        before = self._before(fusion, call.tables)
        joins = _join(parts, family.first_join), _join(parts, family.second_join)
        rate = max(joins[0].dropout, joins[1].dropout)

        if (masking := _masking(fusion, call, dtype, dropout)) is not None:
            settings = torch_settings(dropout, x, draws=rate > 0)  # one state serves all three
            scale, softcap = map(fusion.reading.options.get, ("scaling", "softcap"))
            recipe, asked = parts[family.qkv[0]].recipe, {"softcap": softcap, "dropout": dropout}
            fp8 = in_fp8(recipe, fusion.reading.head_size, asked)
            core = Attention(scale, softcap=softcap, fp8=fp8, **masking, **settings)
            return _whole(x, before, core, self._after(fusion, joins, core.rng_state), dtype)

        q, k, v = _heads(_before_attention(x, before, dtype), fusion.reading)
        if call.cache is not None:
            k, v = call.cache.update(k, v, module.layer_idx)
        attend = ALL_ATTENTION_FUNCTIONS.get(module.config._attn_implementation, fusion.eager)
        options = fusion.reading.options | call.handed_on
        o, _ = attend(module, q, k, v, call.mask, dropout=dropout, **options)
        rng_state = torch_settings(0, x, draws=True)["rng_state"] if rate else None
        after = self._after(fusion, joins, rng_state)
        return _after_attention(o.reshape(*x.shape[:2], -1), x, after, dtype)

    def _is_intact(self, fusion: Fusion) -> bool:
        module = fusion.parts[fusion.family.attention]
        for parent, name, child, forward in fusion.links:
            holder = children(self if parent is None else parent).get(name)
            if holder is not child and not is_lora_of(holder, child):
                return False
            if is_intercepted(child) and not (child is module and _only_records(child)):
                return False
            kind: Any = type(child)
            if kind.forward is not forward or "parametrizations" in children(child):
                return False
        for owner, name, factor in fusion.factors:
            if getattr(self if owner is None else owner, name) != factor:
                return False
        layers = [fusion.parts[path] for path in fusion.family.qkv]
        queries, groups, *_ = fusion.reading.heads
        width = (queries + 2 * groups) * fusion.reading.head_size  # pruning heads would change it
        return (
            self._parts[1].forward is fusion.forward
            and all(layers[0]._is_like(other) for other in layers[1:])
            and sum([layer._sizes()[1] for layer in layers]) == width
            and (fusion.gated_mlp is None or fusion.gated_mlp._is_intact())
            and not torch_private.has_global_module_hooks()
        )

    def _before(self, fusion: Fusion, tables: Any) -> rules.BeforeAttention:
        family, parts = fusion.family, fusion.parts
        norm = _norm(parts, family.attention_norm)
        qkv = parts[family.qkv[0]]._dense_record(norm, parameters=[_stacked(fusion)])
        qkv = with_adapters(qkv, [_holder(parts, path) for path in family.qkv])
        rotary = None
        if family.rotary:
            cos, sin = tables
            rotary = Rotary(cos, sin, _norm(parts, family.q_norm), _norm(parts, family.k_norm))
        return rules.BeforeAttention(qkv, fusion.reading.heads, rotary, self._lean)

    def _after(
        self, fusion: Fusion, joins: tuple[rules.Join, rules.Join], rng_state: Any
    ) -> rules.AfterAttention:
        family, parts = fusion.family, fusion.parts
        projection = _record(parts, family.projection)
        mlp = () if family.own_mlp else _mlp(fusion)
        return rules.AfterAttention(projection, joins[0], mlp, joins[1], rng_state, self._lean)

    def _cast_weights(self) -> None:
        """Casts q, k and v together for `cached_weights`. The first layer keeps the cast."""
        if fusion := self._fusion:
            layers = [fusion.parts[path] for path in fusion.family.qkv]
            intact = self._is_intact(fusion)
            for layer in layers:
                layer._idle = intact
            if intact:
                layers[0]._cache_casts([_stacked(fusion)])


def _only_records(module: nn.Module) -> bool:
    """Whether the module's only hooks record attention's weights, which we never compute.

    transformers adds such hooks when any call asks for hidden states, and never removes them.
    """
    if module.config._attn_implementation not in attention.IMPLEMENTATIONS:
        return False
    hooks = torch_private.forward_hooks(module)
    is_wrapped = "forward" in vars(module) or torch_private.has_backward_hooks(module)
    return not is_wrapped and all(
        getattr(h, "__name__", "") == "output_capturing_hook" for h in hooks
    )


def _understood(fusion: Fusion, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
    """Sorts the call's arguments. Returns None if it has any that the probe did not cover."""
    names = fusion.reading.parameters
    given = dict(zip(names, args, strict=False)) | kwargs
    if len(given) != len(args) + len(kwargs):
        return None
    x, mask = given.pop(names[0], None), given.pop("attention_mask", None)
    tables, cache, handed_on = given.pop("position_embeddings", None), None, {}
    for name, value in given.items():
        if name in CACHE_NAMES and name in names and type(value) is DynamicCache:
            cache = value
        elif name not in fusion.unchecked and name not in CACHE_NAMES:
            handed_on[name] = value
        elif value is not None and (name != "output_attentions" or value):
            return None
    config = fusion.parts[fusion.family.attention].config
    if fusion.eager is None and config._attn_implementation != "sdpa":
        return None
    if type(x) is not Tensor or x.ndim != 3 or not x.numel():
        return None
    if x.dtype not in (result_dtype(x), torch.float32):
        return None
    if fusion.family.rotary and not _are_tables(tables, x, fusion):
        return None
    return Call(x, mask, tables, cache, handed_on)


def _are_tables(tables: Any, x: Tensor, fusion: Fusion) -> bool:
    if type(tables) is not tuple or len(tables) != 2:
        return False
    cos, sin = tables
    if cos.requires_grad or sin.requires_grad or cos.ndim != 3 or cos.shape[1] != x.shape[1]:
        return False
    return fusion.family.rotary == "partial" or bool(cos.shape[2] == fusion.reading.head_size)


def _masking(
    fusion: Fusion, call: Call, dtype: torch.dtype, dropout: float
) -> dict[str, Any] | None:
    """Attention's mask options, or None if attention has to run outside the block's rule."""
    module, options = fusion.parts[fusion.family.attention], fusion.reading.options
    if call.cache is not None or not attention.is_ours(module):
        return None
    if not attention.is_checked(module, options):
        return None
    batch, tokens, _ = call.x.shape
    if call.mask is not None and tuple(call.mask.shape) != (batch, 1, tokens, tokens):
        return None
    causal = attention.is_causal_unmasked(module, options.get("is_causal"))
    return attention.mask_options(
        call.mask, causal, call.x, dtype, fusion.reading.head_size, dropout
    )


def _heads(qkv: Tensor | tuple[Tensor, ...], reading: Reading) -> list[Tensor]:
    """Gives q, k and v as [batch, heads, tokens, dim], which is transformers' layout."""
    if isinstance(qkv, Tensor):
        queries, groups, *_ = reading.heads
        qkv = qkv.unflatten(-1, (-1, reading.head_size)).split([queries, groups, groups], 2)
    return [part.transpose(1, 2) for part in qkv]


def _mlp(fusion: Fusion) -> tuple[Dense, ...]:
    family, parts = fusion.family, fusion.parts
    norm, activation = _norm(parts, family.mlp_norm), fusion.reading.activation
    if fusion.gated_mlp is not None:
        return (fusion.gated_mlp._adapted_record(norm, activation),)
    return _record(parts, family.up[0], norm, activation), _record(parts, family.down)


def _record(parts: dict[str, Any], path: str, *options: Any) -> Dense:
    return with_adapters(parts[path]._dense_record(*options), [_holder(parts, path)])


def _holder(parts: dict[str, Any], path: str) -> nn.Module:
    """The layer, or the LoRA wrapper that stands in its place."""
    parent, _, name = path.rpartition(".")
    return children(parts[parent])[name]


def _stacked(fusion: Fusion) -> Parts:
    return stacked_parameters([fusion.parts[path] for path in fusion.family.qkv])


def _norm(parts: dict[str, Any], path: str | None) -> Norm | None:
    return parts[path]._norm_record() if path else None


def _join(parts: dict[str, Any], paths: JoinParts) -> rules.Join:
    if not any(paths):
        return _PLAIN_SUM
    dropout = parts[paths.dropout] if paths.dropout else None
    rate = dropout.p if dropout is not None and dropout.training else 0.0
    return rules.Join(rate, _norm(parts, paths.branch_norm), _norm(parts, paths.sum_norm))
