"""Takes the linear layers out of any rule, so that each can be tried alone under any recipe."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from te_rtc.core.dtypes import bfloat16
from te_rtc.core.quantizers import Array, Quantized
from te_rtc.interop.autodiff import CastGradient, Tap, Tape, Value
from te_rtc.ops.cast.dequantize import dequantize
from te_rtc.ops.cast.quantize import quantize
from te_rtc.ops.glue import joined
from te_rtc.trace.program import Rule, gradient_of, run_backward_steps
from te_rtc.training.grouped import grouped_linear
from te_rtc.training.layers import Attention, Dense, with_scales
from te_rtc.training.linear import Linear, linear
from te_rtc.training.recipes import Recipe


class Trial(NamedTuple):
    """A layer, and what it meets when the rule around it casts nothing."""

    layer: Linear
    tap: Tap
    dy: Array | None

    @property
    def operands(self) -> list[Array]:
        return [each for each in (self.tap.x.array, self.dy, self.tap.ends) if each is not None]


class Products(NamedTuple):
    y: Array
    dx: Array | None
    gradients: list[list[Array]]  # for each part of the weight, its own and those of its adapters


class Cast(NamedTuple):
    values: Array
    rounded: Array


def linears_in(item: Any) -> Iterator[Linear]:
    """Of a rule's arguments, whether these hold Values or a framework's arrays."""
    if isinstance(item, Linear):
        yield item
    elif isinstance(item, tuple):
        for part in item:
            yield from linears_in(part)


def trials_of(
    rule: Rule, args: tuple[Any, ...], options: dict[str, Any], grads: Sequence[Array], tape: Tape
) -> list[Trial]:
    """Traces both passes of the rule with no recipe. `grads` has one or None for each result."""
    layers = list(linears_in(_mapped(args, Dense, _with_own_scales)))
    args = _mapped(args, Linear, lambda layer: _under(layer, None))
    args = _mapped(args, Attention, lambda attention: attention._replace(fp8=False))
    taps: dict[Value, Tap] = {}
    tape.taps = taps
    results = rule(*args, **options)
    for y, grad in zip(results if isinstance(results, tuple) else (results,), grads, strict=False):
        y.add_grad(grad and joined([grad], y.dtype))
    run_backward_steps(tape)
    tape.taps = None
    pairs = ((layer, taps[layer.weights[0]]) for layer in layers)
    return [Trial(layer, tap, _plain(gradient_of(tap.y))) for layer, tap in pairs]


def products(trial: Trial, recipe: Recipe | None) -> Products:
    """Traces the layer's three GEMMs, with their casts and its adapters."""
    layer, (x, y, ends) = _under(trial.layer, recipe), trial.tap
    x, layer = _mapped((x, layer._replace(biases=())), Value, _with_no_gradient)
    y = (
        grouped_linear(x, layer, ends, y.dtype, x.array.shape[0])
        if ends
        else linear(x, layer, y.dtype)
    )
    y.add_grad(trial.dy)
    run_backward_steps(x.tape)
    trained = [[weight] for weight in layer.weights]
    for adapter in layer.adapters:
        trained[layer.starts.index(adapter.first)] += adapter.down, adapter.up
    gradients = [[gradient_of(each) for each in part if each.grads] for part in trained]
    return Products(y.array, gradient_of(x), gradients)


def casts(trial: Trial) -> tuple[Cast, Cast, Cast | None]:
    """The input, the weight and the gradient, each before and after the recipe's rowwise cast."""
    layer, dtype = _under(trial.layer, trial.layer.recipe), trial.tap.y.dtype
    along_rows = layer._replace(transposed=False)
    rounded = [
        _rounded(part.operand(dtype, True, False))
        for part in (along_rows.frozen_parts() or [along_rows])
    ]
    weight = _under(layer, None).operand(dtype, True, False)

    def cast(values: Array, how: Any) -> Cast:
        return Cast(values, _rounded(quantize(values, how)) if how else values)

    return (
        cast(trial.tap.x.array, layer.input_quantizer()),
        Cast(weight, joined(rounded, bfloat16)),
        trial.dy and cast(trial.dy, layer.gradient_quantizer(True)),
    )


def _under(layer: Linear, recipe: Recipe | None) -> Linear:
    """The layer under `recipe`, changed so that it uses no cached cast and writes to no state.

    It keeps its delayed scales only if `recipe` is its own.
    """
    layer = layer._replace(cast=None, input_cast=None, main_grad=None, recasts_input=False)
    if recipe is None or recipe != layer.recipe:
        layer = layer._replace(input_scale=None, gradient_scale=None, weight_amax=None)
        return layer._replace(recipe=recipe, amax_guesses=())
    return layer._replace(
        input_scale=layer.input_scale and layer.input_scale._replace(peak=None),
        gradient_scale=layer.gradient_scale and layer.gradient_scale._replace(peak=None),
    )


def _with_own_scales(layer: Dense) -> Dense:
    return layer._replace(linears=with_scales(layer))


def _with_no_gradient(value: Value) -> Value:
    return replace(value, grads=[], grad_cast=None)


def _mapped(item: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    if isinstance(item, kind):
        return change(item)
    if isinstance(item, tuple):
        return tuple.__new__(type(item), [_mapped(part, kind, change) for part in item])
    return item


def _plain(gradient: Array | CastGradient | None) -> Array | None:
    return gradient.dy if isinstance(gradient, CastGradient) else gradient


def _rounded(operand: Array | Quantized) -> Array:
    """In bfloat16, whose range loses nothing that a cast has kept."""
    return dequantize(operand, dtype=bfloat16) if isinstance(operand, Quantized) else operand
