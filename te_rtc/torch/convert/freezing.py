"""`convert(frozen=...)`: which weights are stored quantized, and the change itself."""

from collections import Counter
from typing import NamedTuple

from torch import Tensor, nn

from te_rtc.core.errors import require_choice
from te_rtc.core.formats import e2m1
from te_rtc.interop.torch_private import parameters
from te_rtc.torch.convert.hf.experts import Fp8Experts, projections, recipe_for
from te_rtc.torch.convert.plan import Plan
from te_rtc.torch.convert.replacements import Fp8Linear
from te_rtc.torch.convert.report import Conversion
from te_rtc.torch.frozen import FrozenWeight
from te_rtc.torch.frozen.layers import replace_parameter
from te_rtc.training.frozen import fp8_storage_for


class Candidate(NamedTuple):
    layer: nn.Module
    name: str
    refusal: str | None


def weights_to_store(plan: Plan, frozen: str | None) -> list[Candidate]:
    """The converted layers' weights that need no gradient. It raises before anything changes."""
    require_choice("frozen", frozen, (None, "fp8", "nvfp4"))
    if frozen is None:
        return []
    holders = Counter(id(each) for module in plan.names for each in module.parameters(False))
    found = []
    for layer in plan.names:
        for name in _weight_names(layer, plan):
            weight = parameters(layer).get(name)
            if weight is not None and not weight.requires_grad:
                refusal = _refusal(weight, frozen, holders[id(weight)], plan.is_offloaded(layer))
                found.append(Candidate(layer, name, refusal))
    if not found:
        raise ValueError(
            f"frozen is {frozen!r}, but every weight of the converted layers requires a gradient; "
            "first call model.requires_grad_(False) or get_peft_model, or leave frozen out"
        )
    if all(each.refusal for each in found):
        layer, name, refusal = found[0]
        raise ValueError(f"frozen is {frozen!r}, but {_path(plan, layer, name)} {refusal}")
    return found


def store(candidates: list[Candidate], frozen: str | None, plan: Plan, report: Conversion) -> None:
    """After the layers have been converted. Each original is freed before the next is cast."""
    for layer, name, refusal in candidates:
        path, weight = _path(plan, layer, name), parameters(layer)[name]
        if refusal:
            report.frozen[path] = f"left in its own precision, because it {refusal}"
            continue
        storage = "nvfp4" if frozen == "nvfp4" else fp8_storage_for(recipe_for(layer, layer.recipe))
        held = weight.storage_name if isinstance(weight, FrozenWeight) else None
        if held is None or (held == "nvfp4") != (frozen == "nvfp4"):  # FP8 is not rounded twice
            replace_parameter(layer, name, FrozenWeight.of(weight, storage))
        layer._casts = {}
        report.frozen[path] = "stored in NVFP4" if frozen == "nvfp4" else "stored in FP8"


def _weight_names(layer: nn.Module, plan: Plan) -> tuple[str, ...]:
    kind = plan.changes[layer].replacement if layer in plan.changes else type(layer)
    if layer in plan.skipped:
        return ()
    if issubclass(kind, Fp8Experts):
        return projections(layer)
    return ("weight",) if issubclass(kind, Fp8Linear) else ()


def _refusal(weight: Tensor, frozen: str, holders: int, is_offloaded: bool) -> str | None:
    if type(weight) not in (nn.Parameter, FrozenWeight):
        return f"is a {type(weight).__name__}; convert the model before it is sharded"
    if is_offloaded:
        return "is offloaded by accelerate; convert the model before it is dispatched"
    if holders > 1:
        return "is tied to another module's"
    if frozen == "nvfp4" and weight.shape[-1] % e2m1.BLOCK:
        return f"has {weight.shape[-1]} columns, and NVFP4 needs a multiple of {e2m1.BLOCK}"
    return None


def _path(plan: Plan, layer: nn.Module, name: str) -> str:
    return f"{plan.names[layer]}.{name}".removeprefix(".")
