"""Makes parameters, and checks the layers' arguments."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from te_rtc.core.errors import require_int

InitMethod: TypeAlias = Callable[[Tensor], object]


def require_sizes(**sizes: int) -> None:
    for name, size in sizes.items():
        require_int(name, size)
        if size < 1:
            raise ValueError(f"{name} is {size}; use 1 or more")


def require_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is of type {type(value).__name__}; use a torch.Tensor")


def require_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; use a torch.nn.Module")


def is_dtensor(x: object) -> bool:
    """With no import of DTensor, which takes seconds."""
    return type(x) is not Tensor and hasattr(x, "device_mesh")


def result_dtype(x: Tensor) -> torch.dtype:
    """Autocast's where it is on, and else x's own."""
    require_tensor("x", x)
    device = "cuda" if x.is_cuda else x.device.type
    autocast = device != "meta" and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if autocast else x.dtype


def parameter(*shape: int, dtype: torch.dtype | None, device: Any) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, dtype=dtype, device=device))


@torch.no_grad()  # type: ignore[untyped-decorator]
def reset_linear(weight: Tensor, bias: Tensor | None, init_method: InitMethod | None) -> None:
    """By default as in Transformer Engine."""
    if init_method is None:
        weight.normal_(std=0.023)
    else:
        init_method(weight)
    if bias is not None:
        bias.zero_()


def reset_norm(gamma: Tensor, beta: Tensor | None, zero_centered_gamma: bool) -> None:
    nn.init.constant_(gamma, float(not zero_centered_gamma))
    if beta is not None:
        nn.init.zeros_(beta)


def ignore_extra_state(module: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    """A load hook. Transformer Engine's layers store a pickle there, which ours never read."""
    for key in [key for key in state_dict if key.startswith(prefix)]:
        if key.rpartition(".")[2] == "_extra_state":
            del state_dict[key]
