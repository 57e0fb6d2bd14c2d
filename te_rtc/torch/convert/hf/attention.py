"""Puts te_rtc's attention behind transformers' attention interface, in the place of "sdpa".

A call that our kernels cannot serve goes on to sdpa, as it would have without `convert`. The
implementation keeps the name "sdpa", because models and Trainer test for that name.

sdpa has no sinks and cannot cap scores, so models with those run "eager", which has no entry in the
interface to wrap. We register the names in REPLACES for them. Under those names the masks are
additive, and a call that we cannot serve goes to the model's own eager function.
"""

from types import NoneType
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS, eager_mask, sdpa_mask
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from te_rtc.interop import torch_private
from te_rtc.ops.attention.problem import MAX_DIM
from te_rtc.torch import functional
from te_rtc.torch.convert.fp8_attention import in_fp8, recipe_within, warn_of_16_bits
from te_rtc.torch.convert.hf.eager import eager_function
from te_rtc.torch.convert.hf.masks import (
    Visibility,
    compact_mask,
    is_no_padding,
    no_padding,
    tagged_mask,
    visibility_of,
)
from te_rtc.torch.parameters import result_dtype

# Under this name, each converted module has what runs in the place of sdpa.
FUNCTION = "_te_rtc_attention"
# Some versions of transformers run capped models on sdpa too, and drop the cap in silence.
REPLACES = {"te_rtc": "eager", "te_rtc_default": "sdpa"}
IMPLEMENTATIONS = "sdpa", *REPLACES
TENSOR_OPTIONS = "position_bias", "s_aux"
CACHE_NAMES = "cache", "past_key_values"  # transformers has renamed the argument

_by_config: WeakValueDictionary[int, "FusedAttention"] = WeakValueDictionary()


class FusedAttention:
    """The attention function that all converted modules of one config share.

    While it is alive, transformers' mask interface gives that config the masks of masks.py.
    """

    def __init__(self, config: Any, compact_masks: bool) -> None:
        self.__setstate__({"config": config, "compact_masks": compact_masks})

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.config, self.compact_masks = state["config"], state["compact_masks"]
        _by_config[id(self.config)] = self
        wrap_sdpa()
        for name in REPLACES:
            AttentionInterface.register(name, _attend)
            AttentionMaskInterface.register(name, _additive_mask)

    def __call__(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
        return _fused(*args, **kwargs)

    def replace_eager(self) -> None:
        for ours, theirs in REPLACES.items():
            if self.config._attn_implementation == theirs:
                self.config._attn_implementation = {"": ours}  # and not in the configs within it

    def restore(self) -> None:
        """Gives the config its own implementation's name back. `unconvert` calls this."""
        if theirs := REPLACES.get(self.config._attn_implementation):
            self.config._attn_implementation = {"": theirs}


def wrap_sdpa() -> None:
    """Wraps sdpa's attention and mask functions, unless other code has replaced them.

    The wrappers pass every call of an unconverted model on to the originals.
    """
    if ALL_ATTENTION_FUNCTIONS["sdpa"] is sdpa_attention_forward:
        AttentionInterface.register("sdpa", _attend)
    if ALL_MASK_ATTENTION_FUNCTIONS["sdpa"] is sdpa_mask:
        AttentionMaskInterface.register("sdpa", _mask)


def is_wrapped() -> bool:
    """False once context or sequence parallelism has replaced sdpa, which we must not bypass."""
    return ALL_ATTENTION_FUNCTIONS["sdpa"] is _attend and not torch_private.is_sdpa_replaced()


def _attend(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    if _replaced(module) == "sdpa" and not is_wrapped():
        raise RuntimeError(
            "other code has replaced sdpa, as context parallelism does, and this model's attention "
            'would pass it by; call model.set_attn_implementation("sdpa") after convert'
        )
    return getattr(module, FUNCTION, _theirs)(module, *args, **kwargs)


def rule_out_packing(model: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    """A base model's pre-hook, which gives a call that has only tokens a mask of ones.

    With no mask, transformers looks for packed sequences even in positions that it has just counted
    itself. That makes the host wait for the GPU in each step. Under CUDA graph capture, where it
    cannot wait, it makes a dense mask that our attention cannot use.
    """
    if torch.compiler.is_compiling() or model.config._attn_implementation not in IMPLEMENTATIONS:
        return None
    given = map(kwargs.get, ("attention_mask", "position_ids", *CACHE_NAMES))
    inputs: Any = (*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds"))
    tokens = next((x for x in inputs if type(x) is Tensor and x.ndim > 1), None)
    if tokens is None or args[1:] or any(each is not None for each in given):
        return None
    return args, kwargs | {"attention_mask": no_padding(tokens)}


def _mask(*args: Any, **kwargs: Any) -> Any:
    if args or torch.compiler.is_compiling() or not is_wrapped():
        return sdpa_mask(*args, **kwargs)
    return _our_mask(kwargs, additive=False)


def _additive_mask(**kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        return eager_mask(**kwargs)
    return _our_mask(kwargs, additive=True)


def _our_mask(arguments: dict[str, Any], additive: bool) -> Any:
    if (fused := _by_config.get(id(arguments.get("config")))) is None:
        return (eager_mask if additive else sdpa_mask)(**arguments)
    if is_no_padding(arguments.get("attention_mask")):
        arguments["attention_mask"] = None
    return (compact_mask if fused.compact_masks else tagged_mask)(additive=additive, **arguments)


def is_ours(module: nn.Module) -> bool:
    return module.config._attn_implementation in IMPLEMENTATIONS and hasattr(module, FUNCTION)


def _replaced(module: nn.Module) -> str | None:
    return REPLACES.get(getattr(getattr(module, "config", None), "_attn_implementation", ""))


def _is_eager(module: nn.Module) -> bool:
    return _replaced(module) is not None


def is_checked(module: nn.Module, options: dict[str, Any]) -> bool:
    """Whether our attention is known to compute what the module's does with these options.

    Sinks and caps are compared with the model's own formula only where we replace its eager
    function.
    """
    return _is_eager(module) or options.get("softcap") is options.get("s_aux") is None


def is_causal_unmasked(module: nn.Module, is_causal: bool | None) -> bool:
    """Whether a call with no mask is causal. It may be under sdpa, but never under eager."""
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    return bool(causal) and _replaced(module) != "eager"


def _has_kernels(dtype: torch.dtype, dim: int, dropout: float) -> bool:
    return dtype in (torch.bfloat16, torch.float16) and dim <= MAX_DIM and dropout < 1


def mask_options(
    mask: object, is_causal: bool, like: Tensor, dtype: torch.dtype, dim: int, dropout: float
) -> dict[str, Any] | None:
    """Attention's options for `mask`, on the device of `like`. None if they cannot express it."""
    if not (_has_kernels(dtype, dim, dropout) and is_wrapped()):
        return None
    if mask is None:
        return {"causal": "top_left" if is_causal else None}
    if (visibility := visibility_of(mask)) is None:
        return None
    options: dict[str, Any] = {"causal": "top_left" if visibility.causal else None}
    if visibility.window:
        options["window"] = visibility.window - 1, 0
    if lengths := visibility.lengths:
        for name, part in zip(lengths._fields, lengths, strict=True):
            options[name] = part.to(like.device)
    return options


def _fused(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **others: Any,
) -> tuple[Tensor, Tensor | None]:
    """Takes q, k and v as [batch, heads, tokens, dim], and gives [batch, tokens, heads, dim]."""
    settings = {"dropout": dropout, "scaling": scaling, "is_causal": is_causal}
    if query.shape[-2] < 2:  # decoding waits for the host, and not for the kernel
        return _theirs(module, query, key, value, attention_mask, **settings, **others)
    causal, mask = is_causal_unmasked(module, is_causal), attention_mask
    dtype, options = result_dtype(query), None
    if is_checked(module, others) and _suits_our_kernels(query, key, value, mask, causal, others):
        dim = max(query.shape[-1], value.shape[-1])
        options = mask_options(mask, causal, query, dtype, dim, dropout)
        if options is None and _is_eager(module) and _has_kernels(dtype, dim, dropout):
            options = {"bias": _in_float32_or(dtype, _additive(mask, query))}  # stores no scores
    if options is None:
        warn_of_16_bits(recipe_within(module), "its dtype, mask or options need the model's own")
        return _theirs(module, query, key, value, mask, **settings, **others)
    options |= {"scale": scaling, "dropout": dropout, "softcap": others.get("softcap")}
    options["sinks"] = _in_float32_or(dtype, others.get("s_aux"))
    options["fp8"] = in_fp8(recipe_within(module), dim, options)
    inputs = [x.transpose(1, 2).to(dtype) for x in (query, key, value)]
    if "cu_seqlens_q" not in options:
        return functional.attention(*inputs, **options), None
    o = functional.attention(*(x.flatten(0, 1) for x in inputs), layout="thd", **options)
    return o.unflatten(0, inputs[0].shape[:2]), None


def _in_float32_or(dtype: torch.dtype, x: Tensor | None) -> Tensor | None:
    return x if x is None or x.dtype == dtype else x.float()


def _additive(mask: Any, query: Tensor) -> Tensor | None:
    """The mask as numbers to add to the scores, which is how eager attention takes it."""
    mask = mask.dense().to(query.device) if isinstance(mask, Visibility) else mask
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, query.new_zeros(()), torch.finfo(query.dtype).min)
    return mask


def _suits_our_kernels(
    q: Tensor, k: Tensor, v: Tensor, mask: Any, causal: bool, others: dict[str, Any]
) -> bool:
    if any(type(x) is not Tensor or x.ndim != 4 for x in (q, k, v)):
        return False
    if others.get("output_attentions") or others.get("position_bias") is not None:
        return False
    if type(others.get("s_aux")) not in (NoneType, Tensor, nn.Parameter):
        return False
    (batch, _, queries, _), keys = q.shape, k.shape[2]
    if k.shape[0] != batch:
        return False
    if mask is None:
        return queries == keys or not causal
    return tuple(mask.shape) == (batch, 1, queries, keys)


def _theirs(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    *args: Any,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    attend = sdpa_attention_forward
    if _is_eager(module):
        queries, keys = query.shape[-2], key.shape[-2]
        is_causal = is_causal_unmasked(module, kwargs.get("is_causal"))
        if attention_mask is None and is_causal and queries > 1:  # as sdpa reads it
            attention_mask = query.new_ones(1, 1, queries, keys, dtype=torch.bool).tril()
        attend, attention_mask = eager_function(module), _additive(attention_mask, query)
    elif isinstance(attention_mask, Visibility):
        attention_mask = attention_mask.dense().to(query.device)
    inputs = module, query, key, value, attention_mask
    result: tuple[Tensor, Tensor | None] = attend(*inputs, *args, **kwargs)
    return result
