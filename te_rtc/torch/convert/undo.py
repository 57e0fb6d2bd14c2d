"""`unconvert`: takes back all that `convert` did to a model."""

from functools import cache
from types import MethodType
from typing import Any, TypeVar

from torch import nn

from te_rtc.interop import torch_private
from te_rtc.torch.checkpoints import unguard_checkpoints
from te_rtc.torch.convert.bypasses import restore_fast_path
from te_rtc.torch.convert.hooks import has_foreign_forward, rebind_forward
from te_rtc.torch.convert.replacements import Disguised, Replacement
from te_rtc.torch.fp8_module import Fp8Module
from te_rtc.torch.frozen import FrozenWeight
from te_rtc.torch.parameters import require_module

M = TypeVar("M", bound=nn.Module)


def unconvert(model: M) -> M:
    """Undoes `convert`, in place, and returns `model`.

    Each module gets its own class back, and loses te_rtc's hooks and its `fp8_state`. Frozen
    weights are dequantized. Layers that were built as te_rtc's, such as `Linear`, stay as they are.
    """
    require_module(model)
    modules = dict(model.named_modules())
    for name, module in modules.items():
        _require_own_forward(name, module)
        _require_no_frozen_shard(name, module)

    for module in modules.values():
        _thaw(module)
        if isinstance(module, Replacement):
            _restore_class(module)
        torch_private.remove_hooks(module, _is_of_convert)
        restore_fast_path(module)
        for name, value in list(vars(module).items()):
            if _is_of_convert(value):  # the attention function, or the loss
                if hasattr(value, "restore"):
                    value.restore()
                delattr(module, name)
    for module in modules.values():
        if not any(isinstance(each, Fp8Module) for each in module.modules()):
            unguard_checkpoints(module)
    return model


@cache
def original_class(kind: type) -> type:
    """What `kind` would be without `convert`.

    FSDP and parametrizations derive a class from the one that they find. It is derived again.
    """
    if not issubclass(kind, Replacement):
        return kind
    if "_parts" in vars(kind):
        return original_class(kind._parts[1])
    base: type = next(base for base in kind.__bases__ if issubclass(base, Replacement))
    name = kind.__name__.replace(base.__name__, original_class(base).__name__)
    return type(name, tuple(map(original_class, kind.__bases__)), dict(vars(kind)))


def _require_own_forward(name: str, module: nn.Module) -> None:
    """A wrapper holds on to the forward that it found. Only a disguised one still works after."""
    is_replaced = isinstance(module, Replacement) and not isinstance(module, Disguised)
    if is_replaced and has_foreign_forward(module):
        raise ValueError(
            f"the forward of {name or 'the model'} was wrapped after convert, and would keep "
            "calling te_rtc; remove the wrapper first"
        )


def _require_no_frozen_shard(name: str, module: nn.Module) -> None:
    """FSDP has sized its buffers for the weight as it is stored."""
    shards = map(torch_private.local_shard, module.parameters(recurse=False))
    if torch_private.is_sharded(module) and any(isinstance(x, FrozenWeight) for x in shards):
        raise ValueError(
            f"{name or 'the model'} has a frozen weight that FSDP has sharded; call unconvert "
            "before fully_shard"
        )


def _thaw(module: nn.Module) -> None:
    for name, weight in list(module.named_parameters(recurse=False)):
        if isinstance(weight, FrozenWeight):
            setattr(module, name, nn.Parameter(weight.dequantize(), requires_grad=False))


def _restore_class(module: Any) -> None:
    is_wrapped, state = has_foreign_forward(module), vars(module)
    replacements = (
        vars(kind)["_parts"][0] for kind in type(module).__mro__ if "_parts" in vars(kind)
    )
    for name in set().union(*(each._own_names() for each in replacements)):
        if name in state or name in torch_private.buffers(module):
            delattr(module, name)
    kind: type = type(module)
    module.__class__ = original_class(kind)
    if not is_wrapped:
        rebind_forward(module)
    if "_original_forward" in state:  # which accelerate's unwrap_model puts back
        state["_original_forward"] = MethodType(type(module).forward, module)


def _is_of_convert(value: Any) -> bool:
    """Of a function, a bound method or an object: whether this package defines it."""
    is_ours = str(getattr(value, "__module__", "")).startswith(f"{__package__}.")
    return is_ours and callable(value) and not isinstance(value, nn.Module)
