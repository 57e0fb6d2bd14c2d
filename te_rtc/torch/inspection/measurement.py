"""Measures the linear layers within one call of a rule, and finds what would mend each."""

import math
from collections.abc import Hashable, Iterator, Sequence
from itertools import islice, pairwise, starmap
from typing import Any, NamedTuple

import torch
from torch import Tensor

from te_rtc.core.dtypes import DType, as_dtype, e2m1
from te_rtc.core.formats import QuantFormat, format_of
from te_rtc.interop.autodiff import Value
from te_rtc.interop.torch import KIND, memory_of
from te_rtc.torch.inspection import statistics
from te_rtc.torch.inspection.report import Advice, Errors, Layer
from te_rtc.torch.inspection.statistics import Operand
from te_rtc.torch.structure import flatten, unflatten
from te_rtc.trace.evaluator import Evaluator
from te_rtc.trace.program import Rule
from te_rtc.training import Float8BlockScaling, Recipe, trials
from te_rtc.training.frozen import format_of_storage
from te_rtc.training.recipes import Role
from te_rtc.training.trials import Products, Trial

# A GEMM suffers once its error is this many times what rounding its two operands explains.
_TOLERANCE = 3
_OPERANDS: tuple[tuple[Role, Role], ...] = (  # in the order of Errors
    ("input", "weight"),
    ("gradient", "weight"),
    ("gradient", "input"),
)


class RuleCall(NamedTuple):
    rule: Rule
    args: tuple[Any, ...]
    options: dict[str, Any]


def measure(
    call: RuleCall, grads: Sequence[Tensor | None], times: dict[Hashable, float]
) -> list[list[Layer]]:
    """For each of the call's linear records, a nameless Layer for each part of its weight.

    `grads` are those of the call's results, and empty if it has no backward pass.
    """
    _, device = KIND.describe("x", call.args[0])
    memory, tensors = memory_of(device), list[Tensor]()
    narrowed = tuple(torch.bfloat16 if each is torch.float32 else each for each in call.args)
    structure = flatten((narrowed, call.options, tuple(grads)), tensors)
    evaluator = Evaluator(device, memory, times)

    def value(tensor: Tensor) -> Value:
        array = evaluator.given(tensor, KIND.describe("a tensor", tensor)[0])
        return Value(array, array.dtype, evaluator.tape, bool(grads) and tensor.requires_grad)

    args, options, given = unflatten(structure, map(value, tensors))
    with memory.on_device(device):
        arrays = [grad and grad.array for grad in given]
        found = trials.trials_of(call.rule, args, options, arrays, evaluator.tape)
        evaluator.keep([array for trial in found for array in trial.operands])
        return [_layers(trial, evaluator) for trial in found]


def _layers(trial: Trial, evaluator: Evaluator) -> list[Layer]:
    recipe, operands = trial.layer.recipe, list(_operands(trial, evaluator))
    exact, exact_time = _products(trial, None, evaluator)

    def attempt(recipe: Recipe | None) -> tuple[list[Errors], float]:
        found, time = _products(trial, recipe, evaluator) if recipe else (exact, exact_time)
        return list(_errors(trial, found, exact)), time

    errors, time = attempt(recipe)
    advice: Advice | None = None
    if recipe and _suffers(errors, recipe):
        blocks = Float8BlockScaling(fp8_attention=recipe.fp8_attention)
        is_mended = recipe != blocks and not _suffers(attempt(blocks)[0], blocks)
        advice = "block scales" if is_mended else "skip"
    layers, widths = [], [end - start for start, end in _spans(trial)]
    for index, (x, weight, dy) in enumerate(operands):
        share = widths[index] / sum(widths)
        times = time * share, exact_time * share
        own = "skip when loading" if _is_lost(trial, index, weight) else advice
        layers.append(Layer("", recipe, errors[index], x, weight, dy, *times, own))
    return layers


def _is_lost(trial: Trial, part: int, weight: Operand) -> bool:
    """Whether outliers flushed a weight's values as it was stored. Pruning also leaves zeros."""
    if not (storage := _storage(trial, part)) or weight.peak < statistics.EXTREME:
        return False
    return weight.flushed > _TOLERANCE * statistics.rounding_error(
        _dtype(format_of_storage(storage))
    )


def _spans(trial: Trial) -> list[tuple[int, int]]:
    """The outputs of each part of the weight. The groups of a grouped layer count as one part."""
    if trial.tap.ends:
        return [(0, trial.tap.y.array.shape[-1])]
    return list(pairwise(trial.layer.starts))


def _products(trial: Trial, recipe: Recipe | None, evaluator: Evaluator) -> tuple[Products, float]:
    y, dx, gradients = trials.products(trial, recipe)
    arrays = [y, *([dx] if dx else []), *(each for part in gradients for each in part)]
    tensors, time = evaluator.timed(arrays)
    rest = iter(tensors)
    y, dx = next(rest), next(rest) if dx else None
    return Products(y, dx, [list(islice(rest, len(part))) for part in gradients]), time


def _errors(trial: Trial, found: Products, exact: Products) -> Iterator[Errors]:
    of_dx = None if exact.dx is None else statistics.error(found.dx, exact.dx)
    pairs = zip(found.gradients, exact.gradients, strict=True)
    of_parts = [list(map(statistics.error, *pair)) for pair in pairs]
    if trial.tap.ends:
        of_parts = [[each for part in of_parts for each in part]]
    for (start, end), of_part in zip(_spans(trial), of_parts, strict=True):
        of_y = statistics.error(found.y[..., start:end], exact.y[..., start:end])
        yield Errors(of_y, of_dx, statistics.largest(of_part))


def _suffers(errors: list[Errors], recipe: Recipe) -> bool:
    def usual(role: Role) -> float:
        return statistics.rounding_error(_cast_dtype(recipe, role))

    limits = [_TOLERANCE * math.hypot(*map(usual, roles)) for roles in _OPERANDS]
    return any((e or 0) > limit for part in errors for e, limit in zip(part, limits, strict=True))


def _operands(
    trial: Trial, evaluator: Evaluator
) -> Iterator[tuple[Operand, Operand, Operand | None]]:
    """The input, weight and gradient of each part."""
    arrays = [array for cast in trials.casts(trial) if cast for array in cast]
    x, rounded_x, w, rounded_w, *dy = evaluator.compute(arrays)
    recipe, spans = trial.layer.recipe, _spans(trial)

    def of_cast(role: Role, values: Tensor, rounded: Tensor) -> Operand:
        return statistics.of_cast(values, rounded, _cast_dtype(recipe, role) if recipe else None)

    of_x = of_cast("input", x, rounded_x)
    for index, span in enumerate(starmap(slice, spans)):
        rows = (w[span], rounded_w[span]) if len(spans) > 1 else (w, rounded_w)
        is_stored = _storage(trial, index)
        of_w = statistics.of_stored(*rows) if is_stored else of_cast("weight", *rows)
        yield of_x, of_w, of_cast("gradient", dy[0][..., span], dy[1][..., span]) if dy else None


def _cast_dtype(recipe: Recipe, role: Role) -> DType:
    of_weights = format_of("recipe", recipe.quantizer("weight", "rowwise"))
    return _dtype(of_weights) if of_weights.packing > 1 else as_dtype(recipe.dtype(role))


def _dtype(fmt: QuantFormat) -> DType:
    """Of one value."""
    return e2m1 if fmt.packing > 1 else fmt.dtype


def _storage(trial: Trial, part: int) -> str | None:
    frozen = trial.layer.frozen[part] if trial.layer.frozen else None
    return frozen.storage if frozen else None
