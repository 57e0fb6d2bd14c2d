"""PEFT's LoRA layers, whose adapters a fused block or MLP computes in its own plan.

PEFT puts a wrapper in a linear layer's place. Its adapters can be switched, scaled and merged at
any time, so each pass reads them afresh. Whatever is more than plain LoRA runs PEFT's own forward.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import nn

from te_rtc.interop.torch_private import children, is_intercepted, parameters
from te_rtc.torch.dropout import torch_settings
from te_rtc.training.adapters import Adapter
from te_rtc.training.layers import Dense
from te_rtc.training.linear import Linear

_PEFT_MODULE = "peft.tuners.lora.layer"


def is_lora_of(holder: Any, layer: nn.Module) -> bool:
    """Whether `holder` computes `layer` plus adapters that a plan can take."""
    if not _is_wrapper(holder) or children(holder)["base_layer"] is not layer:
        return False
    if is_intercepted(holder) or (holder.merged and holder.disable_adapters):  # it would unmerge
        return False
    for name, down, up, dropout in _active(holder):
        if name in holder.lora_variant or type(dropout) not in (nn.Identity, nn.Dropout):
            return False
        if not isinstance(holder.scaling[name], (int, float)):  # hot-swapping makes it a tensor
            return False
        if is_intercepted(dropout) or not (_is_matrix(down) and _is_matrix(up)):
            return False
    return True


def _is_wrapper(module: Any) -> bool:
    kind = type(module)
    return (kind.__module__, kind.__name__) == (_PEFT_MODULE, "Linear") and (
        kind.forward.__module__ == _PEFT_MODULE
    )


def _is_matrix(layer: nn.Module) -> bool:
    if type(layer) is not nn.Linear or is_intercepted(layer):
        return False
    own = parameters(layer)
    return own["bias"] is None and type(own["weight"]) is nn.Parameter


def _active(holder: Any) -> list[tuple[str, Any, Any, Any]]:
    """The name, the two linear layers and the dropout of each adapter that a pass computes."""
    if holder.merged or holder.disable_adapters:
        return []
    own = children(holder)
    downs, ups = children(own["lora_A"]), children(own["lora_B"])
    dropouts, names = children(own["lora_dropout"]), holder.active_adapters
    return [(name, downs[name], ups[name], dropouts[name]) for name in names if name in downs]


def with_adapters(record: Dense, *holders: Sequence[Any]) -> Dense:
    """Adds LoRA to `record`.

    For each GEMM, `holders` has the modules in its layers' places. Each is either the layer itself,
    or a wrapper that `is_lora_of` has accepted.
    """
    if not any(["base_layer" in children(holder) for each in holders for holder in each]):  # noqa: C419
        return record
    linears = [_adapted(linear, each) for linear, each in zip(record.linears, holders, strict=True)]
    return record._replace(linears=tuple(linears))


def _adapted(linear: Linear, holders: Sequence[Any]) -> Linear:
    adapters, first = [], 0
    for holder in holders:
        own = children(holder)
        for name, down, up, dropout in _active(holder) if "base_layer" in own else ():
            rate = dropout.p if type(dropout) is nn.Dropout and dropout.training else 0.0
            matrices = parameters(down)["weight"], parameters(up)["weight"]
            adapters.append(Adapter(*matrices, holder.scaling[name], first, rate))
        first += own.get("base_layer", holder)._sizes()[1]
    rng_state = None
    if any([each.dropout for each in adapters]):  # noqa: C419
        rng_state = torch_settings(0, adapters[0].down, draws=True)["rng_state"]
    return linear._replace(adapters=tuple(adapters), rng_state=rng_state)


@contextmanager
def without_adapters(module: nn.Module) -> Iterator[None]:
    """Puts each layer in its wrapper's place, so that `module` is checked as it was written."""
    wrapped = [
        (children(parent), name, holder)
        for parent in module.modules()
        for name, holder in children(parent).items()
        if _is_wrapper(holder) and is_lora_of(holder, holder.base_layer)
    ]
    try:
        for own, name, holder in wrapped:
            own[name] = holder.base_layer
        yield
    finally:
        for own, name, holder in wrapped:
            own[name] = holder
