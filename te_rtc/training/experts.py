"""The rule of a mixture of experts: sort, gather, a grouped MLP, and each token's weighted sum.

Of the rows, it saves the first GEMM's result and the second's FP8 input. The backward pass gathers
the tokens again, and casts the weights again, whose copies would be twice the size of all the rest.
"""

from functools import partial
from typing import Any

from te_rtc.core.dtypes import FLOATS, DType
from te_rtc.core.errors import require_bool, require_choice
from te_rtc.core.formats import format_of
from te_rtc.core.quantizers import Array, Quantizer
from te_rtc.core.spec import Spec, require_dtype, require_shape
from te_rtc.interop.autodiff import CastGradient, Value, backward_of, computed
from te_rtc.ops.activation.functions import ACTIVATIONS
from te_rtc.ops.activation.gradient import activated
from te_rtc.ops.cast.quantize import quantize
from te_rtc.ops.grouped import RowActivation, grouped_activation, grouped_activation_bwd
from te_rtc.ops.routing import (
    Routing,
    by_row,
    by_slot,
    combine,
    gather,
    gather_cast,
    sort_slots,
    weight_gradients,
)
from te_rtc.training.grouped import Gemms, biased, grouped_dtype, grouped_linear
from te_rtc.training.linear import Linear, amax_of


def experts(
    x: Value,
    top_k_index: Value,
    top_k_weights: Value,
    gate_up: Linear,
    down: Linear,
    dtype: Any,
    *,
    activation: str,
    alternating: bool = False,
    alpha: float | None = None,
    limit: float | None = None,
    offset: float | None = None,
) -> Value:
    """x is [..., hidden], the index and its weights are [..., k], and each weight is one part."""
    dtype = grouped_dtype(dtype, gate_up.recipe)
    _require_routing(x, top_k_index, top_k_weights)
    _require_weights(x, gate_up, down, activation, alternating)
    routing = sort_slots(top_k_index.array, int(gate_up.weights[0].array.shape[0]))
    gate_up, down = gate_up._replace(recasts=True, recasts_input=True), down._replace(recasts=True)
    options: dict[str, Any] = {"alpha": alpha, "limit": limit, "offset": offset}
    if not (gate_up.biases or down.biases or alternating) and x.tape.taps is None:
        function = RowActivation(activation, keep_nan=True, **options)
        return _without_biases(x, routing, top_k_weights, gate_up, function, down, dtype)

    rows, ends, slots = _gathered(x, routing, gate_up, dtype), routing.ends, routing.rows.spec.size
    rows = biased(grouped_linear(rows, gate_up, ends, dtype, slots), gate_up, ends, alternating)
    rows = activated(rows, activation, down.input_quantizer(), keep_nan=True, **options)
    rows = biased(grouped_linear(rows, down, ends, dtype, slots), down, ends)
    return _combined(rows, routing, top_k_weights)


def _without_biases(
    x: Value,
    routing: Routing,
    weights: Value,
    gate_up: Linear,
    function: RowActivation,
    down: Linear,
    dtype: DType,
) -> Value:
    """The routing weights go on the activation's rows, which the second GEMM is linear in.

    Their gradient then comes from the first GEMM's result, so the second's is not saved.
    """
    passes_back = x.needs_grad or gate_up.trains or weights.needs_grad
    tokens = _Tokens(x.array, routing, dtype, gate_up.input_quantizer())
    factors = by_row(weights.array, routing)
    on_rows = {"activation": function, "weights": factors}

    first = Gemms(gate_up, routing.ends, dtype, x.needs_grad, routing.rows.spec.size)
    gemm = partial(grouped_activation, how=down.input_quantizer(), keeps_x=passes_back, **on_rows)
    h, z = first.forward(tokens.rows(gate_up.input_quantizer()), gemm)
    second = Gemms(down, routing.ends, dtype, passes_back, routing.rows.spec.size)
    total = combine(second.forward(h), routing, dtype)
    y = computed(total, x, weights, *gate_up.weights, *down.weights)

    # Each weight's gradient comes as late as it can, and until then scratch lies in its place.
    @backward_of(y)
    def _(given: Array) -> None:
        how = down.gradient_quantizer(passes_back)
        dy = _Tokens(given, routing, dtype, how).rows(how)
        if passes_back:
            how = gate_up.gradient_quantizer(x.needs_grad)
            gemm = partial(grouped_activation_bwd, x=z, how=how, dweights=weights.needs_grad)
            dz, dfactors = second.input_gradient(dy, dtype, partial(gemm, **on_rows))
        if weights.needs_grad:
            weights.add_grad(by_slot(dfactors, routing, weights.dtype))
        if down.trains:
            second.add_weight_gradient(dy, h)
        if x.needs_grad:
            x.add_grad(combine(first.input_gradient(dz, dtype), routing, x.dtype))
        if gate_up.trains:
            first.add_weight_gradient(dz, tokens.rows(gate_up.input_quantizer_again(tokens.amax)))

    return y


class _Tokens:
    """Gives a GEMM's rows. Under one scale a token is cast once, and its bytes go k ways."""

    def __init__(self, x: Array, routing: Routing, dtype: DType, how: Quantizer | None) -> None:
        self._x, self._routing, self._dtype, self._cast = x, routing, dtype, None
        self.amax: Array | None = None  # of the rows, once a cast has measured it
        if how and format_of("how", how).measures_first and routing.rows.shape[-1] > 1:
            self._cast = quantize(x, how._but(layout="rowwise"))

    def rows(self, how: Quantizer | None) -> Array:
        if how and self._cast:
            return gather_cast(self._cast, self._routing, how.layout)
        rows = gather(self._x, self._routing, self._x.dtype if how else self._dtype, how)
        self.amax = self.amax or amax_of(rows)
        return rows


def _gathered(x: Value, routing: Routing, layer: Linear, dtype: DType) -> Value:
    tokens = _Tokens(x.array, routing, dtype, layer.input_quantizer())
    rows = computed(tokens.rows(layer.input_quantizer()), x, dtype=dtype)
    rows.recompute = tokens.rows

    @backward_of(rows)
    def _(dy: Array) -> None:
        x.add_grad(combine(dy, routing, x.dtype))

    return rows


def _combined(rows: Value, routing: Routing, weights: Value) -> Value:
    y = computed(combine(rows.array, routing, rows.dtype, weights.array), rows, weights)

    @backward_of(y)
    def _(dy: Array) -> None:
        how = rows.grad_cast.how if rows.grad_cast else None
        if weights.needs_grad:
            dweights, amax = weight_gradients(dy, rows.array, routing, weights.array)
            weights.add_grad(dweights)
            if how and format_of("how", how).measures_first:
                how = how._knowing(amax)
        if rows.needs_grad:
            drows = gather(dy, routing, rows.dtype, how, by_row(weights.array, routing))
            rows.add_grad(CastGradient(drows, None) if rows.grad_cast else drows)

    return y


def _require_routing(x: Value, index: Value, weights: Value) -> None:
    require_dtype("x", x.array.spec, FLOATS)
    require_dtype("top_k_weights", weights.array.spec, FLOATS)
    tokens, slots = x.array.shape, index.array.shape
    if not tokens:
        raise ValueError("x has shape (); use [..., hidden]")
    if not slots or slots[:-1] != tokens[:-1]:
        raise ValueError(
            f"top_k_index has shape {slots}; x of shape {tokens} needs its own leading axes, and "
            "then one for each token's experts"
        )
    require_shape("top_k_weights", weights.array.spec, slots, "top_k_index")


def _require_weights(
    x: Value, gate_up: Linear, down: Linear, activation: str, alternating: bool
) -> None:
    require_choice("activation", activation, ACTIVATIONS)
    require_bool("transposed", gate_up.transposed)
    require_bool("alternating", alternating)
    halves, order = len(ACTIVATIONS[activation].functions), -1 if down.transposed else 1
    if alternating and halves == 1:
        raise ValueError(f"alternating is True, but {activation} has no gate; use a gated one")
    if len(shape := down.shapes[0]) != 3:
        axes = ", ".join(("hidden", "inner")[::order])
        raise ValueError(f"down has shape {shape}; use [experts, {axes}]")
    count, hidden, inner = shape[0], x.array.shape[-1], shape[1:][::order][1]
    reason = (
        f"{activation} with transposed={down.transposed}, on x of shape {x.array.shape} and "
        f"{count} experts of inner width {inner},"
    )
    sizes = {"down": (hidden, inner), "gate_up": (halves * inner, hidden)}
    for (name, size), layer in zip(sizes.items(), (down, gate_up), strict=True):
        shapes = {name: (count, *size[::order]), f"{name}_bias": (count, size[0])}
        weight = Spec(layer.shapes[0], FLOATS[0] if layer.frozen else layer.weights[0].dtype)
        given = weight, *(bias.array.spec for bias in layer.biases)
        for (part, shape), spec in zip(shapes.items(), given, strict=False):
            require_dtype(part, spec, FLOATS)
            require_shape(part, spec, shape, reason)
