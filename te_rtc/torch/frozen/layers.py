"""What a layer does with such weights: gives them to its rule, moves them and replaces them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from te_rtc.interop import torch_private
from te_rtc.torch.frozen.trainable import QuantizedWeight
from te_rtc.torch.frozen.weight import FrozenWeight, GatheredWeight
from te_rtc.training.frozen import Frozen


class _StandIn(torch.autograd.Function):  # type: ignore[misc]
    """A plain tensor of one element's memory, whose gradient is the weight's."""

    @staticmethod
    def forward(ctx: Any, weight: FrozenWeight) -> Tensor:
        return torch.empty_strided(
            weight.shape, (0,) * weight.ndim, dtype=weight.dtype, device=weight.device
        )

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


def as_arguments(weights: Sequence[Tensor]) -> tuple[tuple[Tensor, ...], tuple[Frozen | None, ...]]:
    """The `weights` and `frozen` of a linear layer's rule."""
    arrays, frozen = [], []
    for weight in weights:
        array, record = weight, None
        if isinstance(weight, FrozenWeight):
            if weight.is_cut:
                raise TypeError(
                    "weight is a shard of one that is stored quantized, which tensor parallelism "
                    "does not support; shard it with FSDP2, or leave frozen out"
                )
            array = weight.codes
            if weight.storage_name:
                record = Frozen(weight.storage_name, weight.scales, weight.amax_of_all)
            if record and isinstance(weight, (GatheredWeight, QuantizedWeight)):
                array, record = _StandIn.apply(weight), record._replace(data=array)
        arrays.append(array)
        frozen.append(record)
    return tuple(arrays), tuple(frozen) if any(frozen) else ()


def is_thawed(weight: Tensor) -> bool:
    return isinstance(weight, FrozenWeight) and weight.storage_name is None


def replace_parameter(module: nn.Module, name: str, weight: FrozenWeight) -> None:
    """As the same object where PyTorch allows that, so that no optimizer keeps the old one."""
    old = torch_private.parameters(module)[name]
    new = weight if isinstance(weight, QuantizedWeight) else FrozenWeight(weight)
    old.grad = None
    try:
        torch.utils.swap_tensors(old, new)
    except RuntimeError:  # a view is alive, or a weak reference such as the compiler's
        setattr(module, name, new)


@contextmanager
def moving_frozen_weights(module: nn.Module, move: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Around nn.Module._apply, which would fail where it cannot swap such a parameter."""
    own = torch_private.parameters(module)
    frozen = {name: x for name, x in own.items() if type(x) in (FrozenWeight, QuantizedWeight)}
    own.update(dict.fromkeys(frozen))
    try:
        yield
    finally:
        own.update(frozen)
    for name, weight in frozen.items():
        moved = weight.moved(move) if isinstance(weight, QuantizedWeight) else move(weight)
        if moved is not weight:
            replace_parameter(module, name, moved)
