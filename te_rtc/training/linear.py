"""The rule of a linear layer: three GEMMs, each operand cast once, in the layouts they read."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, zip_longest
from typing import Any, NamedTuple

from te_rtc.core.dtypes import DType
from te_rtc.core.formats import Current, Delayed, Unscaled, format_of
from te_rtc.core.quantizers import Array, Layout, Quantized, Quantizer
from te_rtc.core.spec import Shape
from te_rtc.interop.autodiff import (
    CastGradient,
    GradCast,
    Value,
    array_of,
    backward_of,
    computed,
    passes_gradient,
)
from te_rtc.ops.assemble import unwritten
from te_rtc.ops.cast.dequantize import dequantize
from te_rtc.ops.cast.quantize import quantize, quantize_dbias
from te_rtc.ops.cast.stacked import quantize_stacked
from te_rtc.ops.cast.transpose import transpose
from te_rtc.ops.gemm import gemm, gemm_plus
from te_rtc.ops.glue import column_sums, common_dtype, joined
from te_rtc.training.adapters import Adapter, LowRank
from te_rtc.training.frozen import Frozen, column_slices, is_ready
from te_rtc.training.recipes import Recipe, Role

_WITH_AMAX = Unscaled()._keeping_nonfinite()


class Scale(NamedTuple):
    """A tensor's delayed scale. The cast reports its amax through `peak` or through `sink`."""

    value: Value
    peak: Array | None = None  # raised in place
    sink: Value | None = None  # gets the amax as its gradient


class Cast(NamedTuple):
    """The parts of an operand that was quantized before the pass."""

    data: Value
    scale_inv: Value
    colwise_data: Value | None = None
    colwise_scale_inv: Value | None = None
    amax: Value | None = None  # these two only where the values depend on them
    colwise_amax: Value | None = None

    @staticmethod
    def of(q: Quantized) -> "Cast":
        amax = q.amax if format_of("how", q.how).packing > 1 else None
        return Cast(q.data, q.scale_inv, q.colwise_data, q.colwise_scale_inv, amax, q.colwise_amax)

    def quantized(self, how: Quantizer) -> Quantized:
        data, scale_inv, colwise_data, colwise_scale_inv, amax, rotated = map(array_of, self)
        return Quantized(data, scale_inv, colwise_data, colwise_scale_inv, amax, how, -1, rotated)


class Linear(NamedTuple):
    """The weight is [out, in], stored in one or more parts that each have some of the rows."""

    weights: tuple[Value, ...]
    biases: tuple[Value, ...] = ()
    recipe: Recipe | None = None
    transposed: bool = False  # the weight is one part, [in, out]
    recasts: bool = False  # the backward pass casts the weight again, and no FP8 copy is saved
    cast: Cast | None = None  # of the weight
    input_scale: Scale | None = None
    gradient_scale: Scale | None = None
    input_cast: Cast | None = None
    # The backward pass makes the input again, from what the norm or the activation before it saves,
    # or from the plain input. No copy is saved for the weight's gradient.
    recasts_input: bool = False
    amax_guesses: tuple[Value, ...] = ()  # for the weight's parts, as in `quantize_stacked`
    # The weight's gradient is added to this array by its GEMM, and the weight itself gets none.
    main_grad: Value | None = None
    frozen: tuple[Frozen | None, ...] = ()  # for each part, if any is stored quantized
    adapters: tuple[Adapter, ...] = ()
    rng_state: Value | None = None  # of the adapters' dropout
    weight_amax: Value | None = None  # of the whole weight, if this is a shard of it
    # Under one scale, the result's gradient is cast only by rows. Its bytes are transposed for the
    # weight's gradient, later, when what it was computed from is no longer needed.
    transposes_gradient: bool = False

    @property
    def shapes(self) -> list[Shape]:
        """Of the weight's parts."""
        pairs = zip_longest(self.weights, self.frozen)
        return [frozen.shape(part) if frozen else part.array.shape for part, frozen in pairs]

    @property
    def starts(self) -> list[int]:
        """The first output of each part, and then the number of outputs."""
        return list(accumulate((shape[self.transposed] for shape in self.shapes), initial=0))

    @property
    def trains(self) -> bool:
        return any(part.needs_grad for part in self.weights)

    def can_add(self, residual: Value, dtype: DType) -> bool:
        """Whether one GEMM makes all of the result, in the residual's type, and no tap reads it."""
        is_one_gemm = not self.adapters and len(self.frozen) < 2
        has_its_type = self.recipe is not None or dtype is residual.dtype
        return is_one_gemm and has_its_type and residual.tape.taps is None

    def input_quantizer(self) -> Quantizer | None:
        """For the kernel that computes the input, which can cast it on the way out."""
        saves = self.trains and not self.recasts_input
        return self._quantizer("input", _layout(True, saves), self.input_scale)

    def input_quantizer_again(self, amax: Array | None) -> Quantizer | None:
        """For casting the input again under `recasts_input`. It records no amax a second time."""
        scale = self.input_scale and self.input_scale._replace(peak=None)
        how = self._quantizer("input", "colwise", scale)
        return how and how._knowing(amax)

    def gradient_quantizer(self, passes_back: bool) -> Quantizer | None:
        layout = _layout(passes_back or bool(self.adapters), self.trains)
        if layout == "both" and self.transposes_gradient:
            by_rows = self._quantizer("gradient", "rowwise", self.gradient_scale)
            if isinstance(by_rows, Current | Delayed):
                return by_rows
        return self._quantizer("gradient", layout, self.gradient_scale)

    def fused(self, how: Quantizer | None) -> Quantizer | None:
        """What to ask of the kernel that computes an input or a gradient, which `how` is to cast.

        Current scaling takes two passes over the values anyway. If adapters read them, the first
        pass also stores them, so that they are neither computed twice nor dequantized.
        """
        return _WITH_AMAX if self.adapters and isinstance(how, Current) else how

    def _quantizer(self, role: Role, layout: Layout, scale: Scale | None) -> Quantizer | None:
        arrays = (scale.value.array, scale.peak) if scale else ()
        return self.recipe.quantizer(role, layout, *arrays) if self.recipe else None

    def operand(
        self, dtype: DType, forward: bool, backward: bool, amax: Array | None = None
    ) -> Array | Quantized:
        """The weight as the GEMMs of these passes read it. `amax` is from an earlier cast."""
        parts = [part.array for part in self.weights]
        layout = _layout(backward, forward) if self.transposed else _layout(forward, backward)
        only = self.frozen[0] if len(self.frozen) == 1 else None
        if only and self.recipe and is_ready(only.storage, self.recipe, layout == "rowwise"):
            return only.quantized(self.weights[0])
        for index, frozen in enumerate(self.frozen):
            if frozen:
                parts[index] = dequantize(frozen.quantized(self.weights[index]), dtype=dtype)
        if self.recipe is None:
            return joined(parts, dtype)
        if self.cast:
            return self.cast.quantized(self.recipe.quantizer("weight", "both"))
        amax = amax or array_of(self.weight_amax)
        how = self.recipe.quantizer("weight", layout)._knowing(amax)
        guesses = [guess.array for guess in self.amax_guesses if amax is None]
        if (len(parts) > 1 or guesses) and all(part.dtype is parts[0].dtype for part in parts):
            return quantize_stacked(parts, how, guesses)
        return quantize(joined(parts, dtype if self.frozen else common_dtype(self.weights)), how)

    def frozen_parts(self) -> list["Linear"]:
        """One layer for each part of a frozen weight, since each part has scales of its own."""
        return [
            self._replace(
                weights=self.weights[at : at + 1],
                biases=self.biases[at : at + 1],
                frozen=(frozen,) if frozen else (),
            )
            for at, frozen in enumerate(self.frozen)
        ]


def linear(x: Value, layer: Linear, dtype: DType, plus: Value | None = None) -> Value:
    """x @ weight.T + bias. x may have been cast already, by `layer.input_quantizer()`.

    The GEMM also adds `plus`, if that is given. The layer must then be one that `can_add` it.
    """
    transposed = layer.transposed
    a, recasts = _input(x, layer, dtype), bool(layer.frozen) or (layer.recasts and not layer.cast)
    update = d = weight = None
    if layer.adapters:
        update = LowRank(_plain(a, x.array, x), layer.adapters, layer.starts[-1], layer.rng_state)
        d = update.result(dtype)
    if len(layer.frozen) > 1:
        d = _side_by_side(a, layer, dtype, d)
    else:
        weight = layer.operand(dtype, True, x.needs_grad and not recasts)
        if plus:
            d = gemm_plus(plus.array, a, weight, **_options(layer))
        else:
            d = gemm(a, weight, dtype=dtype, out=d, accumulate=d is not None, **_options(layer))
    adapters = (matrix for each in layer.adapters for matrix in (each.down, each.up))
    y = computed(d, x, *layer.weights, *layer.biases, *adapters)
    x.tape.tap(layer.weights[0], x, y)
    flops = 2 * d.spec.size * layer.shapes[0][not transposed]
    x.tape.flops += flops
    trains_bias = any(part.needs_grad for part in layer.biases)
    cast = GradCast(layer.gradient_quantizer(x.needs_grad), trains_bias)
    y.grad_cast = cast._replace(how=layer.fused(cast.how))

    @backward_of(y)
    def _(gradient: Array | CastGradient) -> None:
        if isinstance(gradient, CastGradient):
            given, dy, dbias = gradient.dy, _finished(gradient.dy, cast.how), gradient.dbias
        else:
            given, (dy, dbias) = gradient, cast_gradient(gradient, cast)
        x.tape.flops += flops * (x.needs_grad + layer.trains)
        if trains_bias:
            _share_out(dbias, layer.biases)
        dx = None
        if update:
            again = _saved_for_adapters(x, a, layer, dtype) if update.needs_input else None
            dx = update.backward(_plain(dy, given, x), again, x.dtype if x.needs_grad else None)
        if x.needs_grad:
            for own, part in _terms(dy, layer):
                b = part.operand(dtype, False, True, amax_of(weight)) if recasts else weight
                dx = gemm(own, b, trans_b=transposed, dtype=x.dtype, out=dx, accumulate=bool(dx))
            x.add_grad(dx)
        if layer.trains:
            if isinstance(dy, Quantized) and dy.colwise_data is None:
                dy = replace(dy, data=None, colwise_data=transpose(dy.data))
            saved = _saved(x, a, layer, dtype)
            operands = (saved, dy) if transposed else (dy, saved)
            if layer.main_grad:
                gemm(*operands, trans_a=True, out=layer.main_grad.array, accumulate=True)
            else:
                dw = gemm(*operands, trans_a=True, dtype=common_dtype(layer.weights))
                _share_out(dw, layer.weights)
        for scale, operand in (layer.input_scale, a), (layer.gradient_scale, dy):
            if scale and scale.sink:
                scale.sink.add_grad(operand.amax)

    return passes_gradient(computed(d, y, plus), y, plus) if plus else y


def _options(layer: Linear) -> dict[str, Any]:
    """Of the forward pass's GEMM."""
    biases = [part.array for part in layer.biases]
    return {
        "trans_b": not layer.transposed,
        "bias": joined(biases, common_dtype(layer.biases)) if biases else None,
        "split_accumulator": not (layer.recipe and layer.recipe.fast_accumulation),
    }


def _side_by_side(a: Array | Quantized, layer: Linear, dtype: DType, onto: Array | None) -> Array:
    """Each frozen part's GEMM writes its own columns of the result."""
    d = onto or unwritten(a.data if isinstance(a, Quantized) else a, layer.starts[-1], dtype)
    for part, start in zip(layer.frozen_parts(), layer.starts, strict=False):
        weight, out = part.operand(dtype, True, False), d.narrow(-1, start, part.starts[-1])
        gemm(a, weight, dtype=dtype, out=out, accumulate=onto is not None, **_options(part))
    return d


def _terms(dy: Array | Quantized, layer: Linear) -> list[tuple[Array | Quantized, Linear]]:
    """The GEMMs whose sum is the input's gradient."""
    slices = column_slices(dy, layer.starts) if len(layer.frozen) > 1 else None
    return list(zip(slices, layer.frozen_parts(), strict=True)) if slices else [(dy, layer)]


def _is_unscaled(values: Array | Quantized) -> bool:
    return isinstance(values, Quantized) and isinstance(values.how, Unscaled)


def _finished(given: Array | Quantized, how: Quantizer | None) -> Array | Quantized:
    """The cast by `how`, of what a kernel gave for `Linear.fused(how)`."""
    if not (how and _is_unscaled(given)):
        return given
    return replace(quantize(given.data, how._knowing(given.amax)), amax=given.amax)


def _plain(operand: Array | Quantized, source: Array | Quantized, x: Value) -> Array:
    """A GEMM's operand as the adapters read it: before its cast, if `source` has those values."""
    if not isinstance(operand, Quantized):
        return operand
    source = source.data if _is_unscaled(source) else source
    if isinstance(source, Quantized) or source.dtype is not x.dtype:
        return dequantize(operand, dtype=x.dtype)
    return source


def _saved_for_adapters(x: Value, a: Array | Quantized, layer: Linear, dtype: DType) -> Array:
    """Of a norm's or an activation's result, no more than the cast is saved for the adapters."""
    if x.recompute is None:
        return _plain(a, x.array, x)
    if layer.recasts_input:
        return joined([x.recompute(None)], x.dtype if layer.recipe else dtype)
    return _plain(a, a, x)


def _input(x: Value, layer: Linear, dtype: DType) -> Array | Quantized:
    if isinstance(x.array, Quantized):
        return _finished(x.array, layer.input_quantizer())
    require_features(x, layer)
    if (how := layer.input_quantizer()) is None:
        return joined([x.array], dtype)
    return layer.input_cast.quantized(how) if layer.input_cast else quantize(x.array, how)


def _saved(x: Value, a: Array | Quantized, layer: Linear, dtype: DType) -> Array | Quantized:
    """The input, for a weight's gradient. It is `a`, unless `recasts_input` computes it again."""
    if not layer.recasts_input:
        return a
    how = layer.input_quantizer_again(amax_of(a))
    if isinstance(x.array, Quantized) and not _is_unscaled(x.array):
        if x.recompute is None:
            raise ValueError("recasts_input is True, but x came cast and cannot be computed again")
        return x.recompute(how)
    if how is None:
        return joined([x.recompute(None)], dtype) if x.recompute else a
    return quantize(x.recompute(None) if x.recompute else x.array, how)


def amax_of(operand: Array | Quantized) -> Array | None:
    return operand.amax if isinstance(operand, Quantized) else None


def require_features(x: Value, layer: Linear) -> None:
    weight = layer.shapes[0]
    if len(weight) != 2:
        raise ValueError(f"weight has shape {weight}; use a matrix")
    if x.array.shape[-1:] != (features := weight[not layer.transposed],):
        raise ValueError(
            f"x has shape {x.array.shape}; the weight needs one that ends in {features}"
        )


def _layout(rowwise: bool, colwise: bool) -> Layout:
    return "both" if rowwise and colwise else "colwise" if colwise else "rowwise"


def cast_gradient(dy: Array, cast: GradCast) -> CastGradient:
    if cast.how is None:
        return CastGradient(dy, column_sums(dy) if cast.dbias else None)
    if cast.dbias:
        return CastGradient(*quantize_dbias(dy, cast.how))
    return CastGradient(quantize(dy, cast.how), None)


def _share_out(grad: Array, parts: Sequence[Value]) -> None:
    """Gives each part its rows of the gradient, as a view."""
    start = 0
    for part in parts:
        rows = part.array.shape[0]
        part.add_grad(grad if len(parts) == 1 else grad.narrow(0, start, rows))
        start += rows
