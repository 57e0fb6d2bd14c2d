"""From the measurements of a step to its report: which layer is to blame, and what to run."""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, get_args

from te_rtc.torch.inspection.places import Place
from te_rtc.torch.inspection.report import Advice, Errors, Inspection, Layer
from te_rtc.torch.inspection.statistics import EXTREME, OUTLYING, Operand, largest
from te_rtc.training.recipes import has_fp8_attention

_MILDEST_FIRST = None, *get_args(Advice)
_NAMED = 5  # how many layers a note names
_HEALTHY = "# No layer needs another recipe."
_UNMEASURED = "# Find the cause of those values first. The errors that they reach are not measured."


def verdict(measured: Sequence[tuple[Place, Layer]], notes: Iterable[str]) -> Inspection:
    """`measured` is in the order of the forward pass, and may have a layer more than once."""
    runs: dict[Place, list[Layer]] = {}
    for place, layer in measured:
        runs.setdefault(place, []).append(layer)
    layers = {place: _merged(place.name, each) for place, each in runs.items()}
    in_order = list(layers.values())
    nonfinite = _first_nonfinite(in_order)
    origin, headline = nonfinite or _origin(in_order)
    gradients = [layer.dy for layer in in_order if layer.dy]
    if gradients and all(each == Operand() for each in gradients):
        notes = *notes, "Every gradient was zero, so only the forward pass was measured."
    worst_first = sorted(
        layers.items(),
        key=lambda item: (item[1] is origin, bool(item[1].advice), largest(item[1].errors) or 0),
        reverse=True,
    )
    units: dict[tuple[str, bool], Advice] = {}
    for place, layer in worst_first:
        if layer.advice:
            unit = place.unit, place.has_own_recipe
            units[unit] = max(layer.advice, units.get(unit, layer.advice), key=_MILDEST_FIRST.index)
    fp8_attention = {p.unit for p, layer in layers.items() if has_fp8_attention(layer.recipe)}
    return Inspection(
        tuple(layer for _, layer in worst_first),
        [name for (name, _), advice in units.items() if advice != "block scales"],
        [name for (name, _), advice in units.items() if advice == "block scales"],
        "\n".join(_code(units, fp8_attention)) or (_UNMEASURED if nonfinite else _HEALTHY),
        (headline, *notes),
    )


def listed(names: Sequence[str]) -> str:
    rest = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
    return ", ".join(name or "the model" for name in names[:_NAMED]) + rest


def _merged(name: str, runs: list[Layer]) -> Layer:
    """The worst of each figure, and the sum of the times."""
    _, recipes, errors, x, w, dy, times, exact_times, advice = zip(*runs, strict=True)
    return Layer(
        name,
        recipes[0],
        _worst(Errors, errors),
        _worst(Operand, x),
        _worst(Operand, w),
        _worst(Operand, dy),
        sum(times),
        sum(exact_times),
        max(advice, key=_MILDEST_FIRST.index),
    )


def _worst(kind: Any, records: Iterable[Any]) -> Any:
    columns = list(zip(*filter(None, records), strict=True))
    return kind(*map(largest, columns)) if columns else None


def _first_nonfinite(layers: list[Layer]) -> tuple[Layer, str] | None:
    """NaNs spread forward through the layers' inputs, and then back through their gradients."""
    operands = [(layer, "weight", layer.w) for layer in layers]
    operands += [(layer, "input", layer.x) for layer in layers]
    operands += [(layer, "output's gradient", layer.dy) for layer in layers[::-1] if layer.dy]
    for layer, role, operand in operands:
        if operand.nonfinite:
            name = listed([layer.name])
            return layer, f"NaNs or infinities first appear in {name}: its {role} has some."
    return None


def _origin(layers: list[Layer]) -> tuple[Layer | None, str]:
    """Outliers spread forward, from a weight or an input to the inputs of later layers."""
    weight = max(layers, key=lambda layer: layer.w.peak)
    inputs = [layer for layer in layers if layer.x.peak >= EXTREME]
    harmed = [layer for layer in inputs if layer.advice]
    if weight.w.peak >= (EXTREME if harmed else OUTLYING):
        layer, operand, peak = weight, "weight", weight.w.peak
    elif inputs:
        layer = (harmed or inputs)[0]
        operand, peak = "input", layer.x.peak
    else:
        return None, "No weight or input has outliers."
    size = f"{peak:,.0f} times its median" if math.isfinite(peak) else "that dwarfs all the others"
    headline = f"Outliers start in {listed([layer.name])}: its {operand} has a value {size}."
    is_harmless = not any(each.advice for each in layers)
    return layer, headline + " No layer suffers from them." * is_harmless


def _code(units: dict[tuple[str, bool], Advice], fp8_attention: set[str]) -> Iterator[str]:
    """Attention follows the recipe of its projections, so block scales keep `fp8_attention`."""
    for (name, has_own_recipe), advice in units.items():
        quoted = json.dumps(name)
        blocks = f"Float8BlockScaling({'fp8_attention=True' * (name in fp8_attention)})"
        if advice == "skip when loading":
            yield (
                f"# Storing {quoted} quantized has lost its small values. Load the model again, "
                f"and give convert skip=[{quoted}]."
            )
        elif has_own_recipe:
            recipe = "None" if advice == "skip" else f"tet.{blocks}"
            yield f"tet.set_recipe(model.get_submodule({quoted}), {recipe})"
        else:
            how = "with no FP8" if advice == "skip" else f"under {blocks}"
            yield f"# {quoted} gets its recipe from its caller or from autocast. Call it {how}."
