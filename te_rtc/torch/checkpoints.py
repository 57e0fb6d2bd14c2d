"""The stored form of a layer's FP8 state, and its check before a load changes anything.

It is one int32 vector, so that casting a checkpoint's floats cannot round it. docs/torch.md has the
format, whose first word is its version.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from te_rtc.torch.scaling import DelayedState

KEY = "fp8_state"  # in a state dict, and the layer's attribute
VERSION = 1
_GUARDED = "_checks_fp8_state"


def _header(state: DelayedState) -> list[int]:
    return [VERSION, len(state.scales), state.recipe.amax_history_len]


def encode(state: DelayedState) -> Tensor:
    header = torch.tensor(_header(state), dtype=torch.int32, device=state.device)
    return torch.cat([header, *(part.view(torch.int32) for part in state.parts())])


def decode(stored: Tensor, state: DelayedState) -> None:
    """Into `state`, which `stored` has been checked against."""
    parts = list(state.parts())
    values = stored[len(_header(state)) :].contiguous().view(torch.float32)
    for part, value in zip(parts, values.split([len(part) for part in parts]), strict=True):
        part.copy_(value)
    if state.device.type != "meta":
        state.is_fresh = all(each.scale.item() == 1 for each in state.scales.values())


def _check(key: str, stored: Any, state: DelayedState | None) -> None:
    if not isinstance(stored, Tensor) or (stored.dtype, stored.ndim) != (torch.int32, 1):
        came = (
            f"{stored.dtype} {list(stored.shape)}" if isinstance(stored, Tensor) else type(stored)
        )
        raise ValueError(f"{key} is {came}; use the int32 vector that state_dict() gave")
    if stored.is_meta:
        return
    header = stored[:3].tolist()
    if header[:1] != [VERSION]:
        raise ValueError(
            f"{key} has version {header[0] if header else None}, and this te_rtc reads {VERSION}; "
            "upgrade te_rtc, or delete the key to start the scales afresh"
        )
    if state is None:
        return
    words = len(header) + sum(map(len, state.parts()))
    if header != _header(state) or len(stored) != words:
        raise ValueError(
            f"{key} has {len(stored)} words, for [scales, amax_history_len] = {header[1:]}; this "
            f"layer needs {words}, for {_header(state)[1:]}. Use the recipe that it was saved "
            "with, or delete the key to start the scales afresh"
        )


def _check_all(root: nn.Module, state_dict: Mapping[str, Any], prefix: str, *_: Any) -> None:
    for name, module in root.named_modules(remove_duplicate=False):
        key = f"{prefix}{name}.{KEY}" if name else prefix + KEY
        if key in state_dict and KEY in vars(module):
            _check(key, state_dict[key], getattr(module, KEY))


def guard_checkpoints(module: nn.Module) -> None:
    """Has `module` check all FP8 state below it before it loads anything."""
    if _GUARDED not in vars(module):
        vars(module)[_GUARDED] = True
        module.register_load_state_dict_pre_hook(_check_all)


def _guard_parent(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """PyTorch loads module by module, so only the outermost one can refuse in time."""
    if not torch.compiler.is_compiling() and child is not None and _GUARDED in vars(child):
        guard_checkpoints(parent)


register_module_module_registration_hook(_guard_parent)
