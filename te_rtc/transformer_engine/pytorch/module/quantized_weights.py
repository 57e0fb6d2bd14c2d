"""How a layer that was built under `quantized_model_init` makes and resets its weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import Tensor, nn

from te_rtc.interop import torch_private
from te_rtc.torch.frozen.trainable import QuantizedWeight
from te_rtc.training import Recipe


class ModelInit(NamedTuple):
    recipe: Recipe
    preserves: bool


model_init: ContextVar[ModelInit | None] = ContextVar("model_init", default=None)


class _InitialValue:
    """A weight has these two methods only if they were asked for, since programs test for them."""

    def __init__(self, weight: Tensor, values: Tensor) -> None:
        self._values = None if values.is_meta else values.detach().cpu()
        weight.get_high_precision_init_val = self.get
        weight.clear_high_precision_init_val = self.clear

    def get(self) -> Tensor | None:
        return self._values

    def clear(self) -> None:
        self._values = None


def quantize_if_asked(layer: nn.Module) -> None:
    """The last step of a constructor. The weights of its GEMMs are its only matrices."""
    if (init := model_init.get()) is None:
        return
    for name in [name for name, each in layer.named_parameters(recurse=False) if each.ndim == 2]:
        values = getattr(layer, name)
        weight = nn.Parameter(QuantizedWeight.under(init.recipe, values))
        vars(weight).update(vars(values))  # tensor parallelism's marks
        if init.preserves:
            _InitialValue(weight, values)
        setattr(layer, name, weight)


@contextmanager
def initializing(layer: nn.Module) -> Iterator[None]:
    """In the block its weights are plain, so that any `init_method` is rounded only once."""
    own = torch_private.parameters(layer)
    quantized = {name: each for name, each in own.items() if isinstance(each, QuantizedWeight)}
    drafts = {name: torch.empty_like(each) for name, each in quantized.items()}
    own.update(drafts)
    try:
        yield
    finally:
        own.update(quantized)
    for name, weight in quantized.items():
        weight.round_in(drafts[name])
        if hasattr(weight, "get_high_precision_init_val"):
            _InitialValue(weight, drafts[name])
