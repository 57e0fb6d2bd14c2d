"""Why a module that `convert` has a replacement for stays as it is all the same.

A caution is a reason that `include` overrides, because the replacement would work.
"""

from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import nn
from torch.nn.utils import parametrize

from te_rtc.interop.torch_private import children, has_hooks, is_sharded
from te_rtc.torch.convert.bypasses import never_called
from te_rtc.torch.convert.bytecode import uses_in_forward
from te_rtc.torch.convert.hooks import has_foreign_forward, has_foreign_hooks
from te_rtc.torch.frozen import FrozenWeight
from te_rtc.torch.parameters import is_dtensor
from te_rtc.torch.parents import is_peft
from te_rtc.training import Recipe

LEAST_FEATURES = 16  # the tensor cores' tile: anything narrower is mostly padding
DTYPES = torch.float32, torch.float16, torch.bfloat16

_PEFT_BASES = {"base_layer", "base_model", "lora_model", "model"}  # where it keeps what it wraps
_LINEAR_NAMES = {
    *("F", "T", "add", "bias", "forward", "functional", "linear", "mT", "matmul", "nn", "super"),
    *("t", "torch", "transpose", "weight"),
}
# Pruning keeps the parameter as weight_orig, and a hook computes the weight from it.
_WEIGHTS = "weight", "weight_orig", "in_proj_weight", "q_proj_weight"
_NEVER_CALLED = "reads its weight and never calls it"

ADAPTER = "it is part of a PEFT adapter"


def cannot_replace(module: nn.Module, weights: tuple[str, ...] = _WEIGHTS) -> str | None:
    """Why a replacement would fail, or compute something else."""
    if parametrize.is_parametrized(module):
        return "it is parametrized"
    if has_foreign_forward(module):
        return "its forward has been replaced"
    own = dict(module.named_parameters(recurse=False, remove_duplicate=False))
    for name, parameter in own.items():
        is_parallel = is_dtensor(parameter) and not is_sharded(module)
        if type(parameter) not in (nn.Parameter, FrozenWeight) and not is_parallel:
            return f"its {name} is a {type(parameter).__name__}, not a plain parameter"
        if parameter.dtype not in DTYPES or parameter.layout != torch.strided:
            return f"its {name} is not a dense tensor of float32, float16 or bfloat16"
    if not own.keys() & weights:
        return "its weight is not a parameter"
    return None


def ragged_widths(module: nn.Module, recipe: Recipe | None) -> str | None:
    multiple = recipe.feature_multiple if recipe else 1
    weights = (p for p in module.parameters(recurse=False) if not nn.parameter.is_lazy(p))
    if any(width % multiple for p in weights if p.ndim == 2 for width in p.shape):
        return f"{type(recipe).__name__} needs inputs and outputs that are multiples of {multiple}"
    return None


def own_caution(module: nn.Module) -> str | None:
    if isinstance(module, nn.MultiheadAttention) and not has_hooks(module):
        is_narrow = min(module.embed_dim, module.kdim, module.vdim) < LEAST_FEATURES
        return f"it has fewer than {LEAST_FEATURES} inputs" if is_narrow else None
    if has_foreign_hooks(module):
        return "it has hooks"
    is_norm = isinstance(module, nn.LayerNorm | nn.RMSNorm)
    if not is_norm and module.weight.ndim == 2 and min(module.weight.shape) < LEAST_FEATURES:
        return f"it has fewer than {LEAST_FEATURES} inputs or outputs"
    return None


def subclass_caution(kind: type) -> str | None:
    """A trace shows that a forward is linear today, but a setting may send it down another path."""
    uses = uses_in_forward(kind)
    if uses.branches and (others := sorted(uses.names - _LINEAR_NAMES)):
        return f"{kind.__name__}'s forward has a branch that may depend on {', '.join(others)}"
    return None


def cautions_of_place(model: nn.Module) -> dict[nn.Module, str]:
    """Cautions that come from how `model` uses a layer, such as a tied weight or an output head."""
    found: dict[nn.Module, str] = {}
    holders = defaultdict(list)
    for path, module in model.named_modules():
        for name, parameter in module.named_parameters(path, recurse=False):
            holders[parameter].append((name, module))
        for child in never_called(module):
            found[child] = f"{type(module).__name__} {_NEVER_CALLED}"
    for parameter, holding in holders.items():
        for _, module in holding:
            others = [name for name, other in holding if other is not module]
            if others and parameter.ndim == 2:
                found[module] = f"its weight is tied to {others[0]}"
    found |= dict.fromkeys(_output_heads(model), "it is the output head")
    return found


def expect_call(layer: nn.Module, cautions: dict[nn.Module, str]) -> None:
    """The replacement of the layer's parent calls it, though the parent did not."""
    if cautions.get(layer, "").endswith(_NEVER_CALLED):
        del cautions[layer]


def peft_cautions(model: nn.Module) -> dict[nn.Module, str]:
    """Counts every module as an adapter that is not on a path to the base model's layers."""
    base = set(_base_modules(model))
    found = {module: ADAPTER for module in model.modules() if module not in base}
    for module in model.modules():
        if is_peft(module) and "original_module" in children(module):
            found |= dict.fromkeys(module.modules(), "PEFT saves it with the adapter")
    return found


def _base_modules(module: nn.Module) -> Iterator[nn.Module]:
    wraps = is_peft(module)
    if not wraps:
        yield module
    for name, child in children(module).items():
        if child is not None and (not wraps or name in _PEFT_BASES):
            yield from _base_modules(child)


def _output_heads(model: nn.Module) -> Iterator[nn.Module]:
    """By Hugging Face's convention. A head that PEFT has wrapped is still the head."""
    for module in model.modules():
        if hasattr(type(module), "get_output_embeddings"):
            try:
                head = module.get_output_embeddings()
            except (AttributeError, NotImplementedError):  # as some models with no head do
                continue
            if isinstance(head, nn.Module):
                yield from head.modules() if is_peft(head) else [head]
