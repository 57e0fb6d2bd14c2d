"""The rule of a linear layer that has a weight for each group of rows.

It takes the record of a plain one. The weight is [groups, out, in], or has a part for each group.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from te_rtc.core.dtypes import FLOATS, DType, as_dtype, float32
from te_rtc.core.quantizers import Array, Quantized, Quantizer
from te_rtc.interop.autodiff import CastGradient, GradCast, Value, backward_of, computed
from te_rtc.ops.cast.quantize import quantize
from te_rtc.ops.glue import common_dtype, joined
from te_rtc.ops.grouped import grouped_gemm
from te_rtc.ops.routing import Columns, group_bias, group_sums
from te_rtc.training.linear import Linear, amax_of
from te_rtc.training.recipes import (
    Float8BlockScaling,
    Float8CurrentScaling,
    Recipe,
    require_recipe,
)


def require_grouped_recipe(recipe: Recipe | None) -> None:
    require_recipe(recipe)
    if not isinstance(recipe, Float8CurrentScaling | Float8BlockScaling | None):
        raise ValueError(
            f"recipe is {type(recipe).__name__}, which grouped GEMMs do not support; use "
            "Float8CurrentScaling(), Float8BlockScaling(), or None for no FP8"
        )


def grouped_dtype(dtype: Any, recipe: Recipe | None) -> DType:
    """Checks both."""
    require_grouped_recipe(recipe)
    found = as_dtype(dtype, "dtype", FLOATS)
    if recipe is None and found is float32:
        raise TypeError(
            "recipe is None and the dtype is float32, but grouped GEMMs multiply in FP8 or in 16 "
            "bits; use a recipe, or bfloat16 or float16"
        )
    return found


def grouped_dense(x: Value, layer: Linear, ends: Value, dtype: Any) -> Value:
    """Each group's rows of x times its weight, plus its bias. `ends` must never fall."""
    dtype, rows = grouped_dtype(dtype, layer.recipe), math.prod(x.array.shape[:-1])
    product = grouped_linear(x, layer, ends.array, dtype, rows)
    return biased(product, layer, ends.array)


class Gemms:
    """The three GEMMs of a layer, for a rule to call in the order that holds the least memory.

    The first two are made by `gemm`, which takes the arguments of `grouped_gemm`. `rows` is
    how many there are without any padding.
    """

    def __init__(
        self, layer: Linear, ends: Array, dtype: DType, passes_back: bool, rows: int
    ) -> None:
        self._layer, self._ends, self._dtype = layer, ends, dtype
        self._tape, self._flops = layer.weights[0].tape, 2 * rows * math.prod(layer.shapes[0][-2:])
        # A saved copy is often larger than all else that is saved. That of a weight that trains
        # gives way to its gradient, which is larger still, but a frozen one's would be all extra.
        self._recasts = not layer.cast and (layer.recasts or not layer.trains or not layer.recipe)
        self._weight = self._cast_weight(True, passes_back and not self._recasts)

    def _cast_weight(
        self, forward: bool, backward: bool, amax: Array | None = None
    ) -> Array | Quantized:
        """[groups, rows, cols], as the GEMMs of these passes read it."""
        weight = self._layer.operand(self._dtype, forward, backward, amax)
        return _by_group(weight, self._layer, self._ends.shape[0])

    def forward(self, x: Array | Quantized, gemm: Callable[..., Any] = grouped_gemm) -> Any:
        layer = self._layer
        self._tape.flops += self._flops
        return gemm(
            x,
            self._weight,
            self._ends,
            trans_b=not layer.transposed,
            dtype=self._dtype,
            split_accumulator=not (layer.recipe and layer.recipe.fast_accumulation),
        )

    def input_gradient(
        self, dy: Array | Quantized, dtype: DType, gemm: Callable[..., Any] = grouped_gemm
    ) -> Any:
        weight = self._weight
        if self._recasts:
            weight = self._cast_weight(False, True, amax_of(weight))
        self._tape.flops += self._flops
        return gemm(dy, weight, self._ends, trans_b=self._layer.transposed, dtype=dtype)

    def add_weight_gradient(self, dy: Array | Quantized, x: Array | Quantized) -> None:
        parts = self._layer.weights
        left, right = (x, dy) if self._layer.transposed else (dy, x)
        self._tape.flops += self._flops
        dw = grouped_gemm(left, right, self._ends, trans_a=True, dtype=common_dtype(parts))
        _share_out(dw, parts)


def grouped_linear(x: Value, layer: Linear, ends: Array, dtype: DType, rows: int) -> Value:
    """With no bias. x may have been cast already, by `layer.input_quantizer()`."""
    a = x.array
    if not isinstance(a, Quantized):
        a = _operand(a, layer.input_quantizer(), dtype)
    gemms = Gemms(layer, ends, dtype, x.needs_grad, rows)
    y = computed(gemms.forward(a), x, *layer.weights)
    x.tape.tap(layer.weights[0], x, y, ends)
    y.grad_cast = cast = GradCast(layer.gradient_quantizer(x.needs_grad), False)

    @backward_of(y)
    def _(given: Array | CastGradient) -> None:
        dy = given.dy if isinstance(given, CastGradient) else _operand(given, cast.how, dtype)
        if layer.trains:  # first, so that its operands make room for the other GEMM's
            saved = a
            if layer.recasts_input and x.recompute:
                saved = x.recompute(layer.input_quantizer_again(amax_of(a)))
            gemms.add_weight_gradient(dy, saved)
        if x.needs_grad:
            x.add_grad(gemms.input_gradient(dy, x.dtype))

    return y


def biased(x: Value, layer: Linear, ends: Array, alternating: bool = False) -> Value:
    """x plus the layer's bias. If its columns are `alternating`, the even ones then come first."""
    if not (layer.biases or alternating):
        return x
    bias, dtype = None, x.dtype
    if layer.biases:
        dtype = common_dtype(layer.biases)
        bias = joined([part.array for part in layer.biases], dtype)
        bias = bias.reshape((ends.shape[0], x.array.shape[1]))
    columns = Columns.TO_HALVES if alternating else Columns.KEPT
    y = computed(group_bias(x.array, bias, ends, columns), x, *layer.biases)
    trains = any(part.needs_grad for part in layer.biases)
    if not (trains or alternating):
        y.grad_cast = x.grad_cast

    @backward_of(y)
    def _(dy: Array) -> None:
        if alternating:
            dy = group_bias(dy, None, ends, Columns.TO_ALTERNATING)
        if trains:
            _share_out(group_sums(dy, ends, dtype), layer.biases)
        x.add_grad(dy)

    return y


def _operand(x: Array, how: Quantizer | None, dtype: DType) -> Array | Quantized:
    return quantize(x, how) if how else joined([x], dtype)


def _by_group(weight: Array | Quantized, layer: Linear, groups: int) -> Array | Quantized:
    """Parts were joined into one matrix, and their groups get an axis again."""
    if layer.weights[0].array.ndim == 3:
        return weight
    rows, cols = layer.weights[0].array.shape
    if not isinstance(weight, Quantized):
        return weight.reshape((groups, rows, cols))
    data, colwise = weight.data, weight.colwise_data
    return replace(
        weight,
        data=data and data.reshape((groups, rows, cols)),
        colwise_data=colwise and colwise.reshape((cols, groups, rows)),
    )


def _share_out(grad: Array, parts: Sequence[Value]) -> None:
    """Gives each part its group's gradient, as a view."""
    for group, part in enumerate(parts):
        own = grad if len(parts) == 1 else grad.narrow(0, group, 1)
        part.add_grad(own.reshape(part.array.shape))
