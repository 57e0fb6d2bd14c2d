"""Parents that multiply by a layer's weight themselves, so that the layer's FP8 goes unused."""

import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from te_rtc.interop.torch_private import forward_hooks
from te_rtc.torch.convert.bytecode import UNNAMED, uses_anywhere, uses_in_forward

_CONTAINERS = nn.ModuleDict, nn.ModuleList, nn.Sequential
_FAST_PATH = "_te_rtc_fast_path"  # the setting that an encoder had


def never_called(parent: nn.Module) -> Iterator[nn.Module]:
    """The children whose weights `parent` reads, and which it has no way to call."""
    kind: type = type(parent)
    children = dict(parent.named_children())
    anywhere, forward = uses_anywhere(kind, frozenset(children)), uses_in_forward(kind)
    # A forward that passes its module on, as diffusers' Attention does, lets other code call the
    # children. Then it means nothing that some other method reads their weights.
    only_read = (forward if forward.passes_self else anywhere).read - anywhere.called
    yield from (child for name, child in children.items() if name in only_read)


def maybe_bypassed(parent: nn.Module) -> Iterator[nn.Module]:
    """The modules below `parent` whose weights its forward pass may use directly."""
    # Beside the parent's own code, that of its callable attributes, such as attention processors.
    kinds: list[type] = [type(each) for each in (parent, *vars(parent).values()) if callable(each)]
    children = dict(parent.named_children())
    for name in sorted({name for kind in kinds for name in uses_in_forward(kind).read}):
        if name == UNNAMED:
            for child in children.values():
                yield from child.children() if isinstance(child, _CONTAINERS) else [child]
        elif name in children:
            yield children[name]
        else:
            yield from (m for path, m in parent.named_modules() if path.endswith(f".{name}"))


def disable_fast_path(module: nn.Module) -> None:
    """In evaluation, PyTorch's encoder would pass its layers' weights to one kernel of its own."""
    is_layer = isinstance(module, nn.TransformerEncoderLayer)
    switch = "activation_relu_or_gelu" if is_layer else "use_nested_tensor"  # read only for that
    vars(module).setdefault(_FAST_PATH, {switch: getattr(module, switch)})
    setattr(module, switch, False)


def restore_fast_path(module: nn.Module) -> None:
    vars(module).update(vars(module).pop(_FAST_PATH, {}))


class CallWatch:
    """Warns once if `parent` finishes a pass without ever having called `layer` in that mode."""

    def __init__(self, parent: nn.Module, layer: nn.Module, name: str) -> None:
        self.name = name
        self.settled: set[bool] = set()  # the values of `training` that need no more watching
        self.called = False
        layer.register_forward_pre_hook(self.on_layer)
        parent.register_forward_hook(self.after_parent)

    @staticmethod
    def is_on(parent: nn.Module, layer: nn.Module) -> bool:
        watches = (getattr(hook, "__self__", None) for hook in forward_hooks(layer))
        after = forward_hooks(parent)
        return any(isinstance(w, CallWatch) and w.after_parent in after for w in watches)

    def on_layer(self, *_: Any) -> None:
        if not torch.compiler.is_compiling():
            self.called = True

    def after_parent(self, parent: nn.Module, *_: Any) -> None:
        if torch.compiler.is_compiling():
            return
        called, self.called = self.called, False
        if called or parent.training in self.settled:
            self.settled.add(parent.training)
            return
        self.settled = {False, True}
        warnings.warn(
            f"{self.name} did not run in FP8: {type(parent).__name__} did not call it, and has "
            "code that uses its weight directly. Make that code call the layer, or name the layer "
            "in convert's skip",
            stacklevel=2,
        )
