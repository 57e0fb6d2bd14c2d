"""Activations, forward and backward. All run on compute capability 8.0 and later."""

from collections.abc import Callable
from typing import Any, NamedTuple

from te_rtc.array.quantized import call_quantized
from te_rtc.core.operator import Operator
from te_rtc.core.quantizers import Array, Quantized, Quantizer, recipe_of
from te_rtc.interop.dispatch import call
from te_rtc.interop.kind import Arrays
from te_rtc.ops.activation import Backward, Forward


class GradientWithDbias(NamedTuple):
    dx: Array
    dbias: Array


def activation(
    x: Array,
    name: str,
    *,
    quantize: Quantizer | None = None,
    split_axis: int = -1,
    alpha: float | None = None,
    limit: float | None = None,
    offset: float | None = None,
    out: Quantized | None = None,
) -> Array:
    """y = f(x), computed in float32 and returned in x's dtype (float32, float16 or bfloat16).

    Plain: gelu (tanh form), silu, relu, qgelu, srelu.
    Gated: geglu, glu, swiglu, reglu, qgeglu, sreglu, clamped_swiglu. They take x as [..., 2n], or
    with `split_axis=-2` as [..., 2, n], and give f(first half) * second half, as [..., n].

    `alpha` (1.702) is for qgelu, qgeglu and clamped_swiglu; `limit` (7) and `offset` (1) for the
    last. With `quantize`, the same kernel writes a te.Quantized; `out` is then as in te.quantize.
    """
    options = split_axis, alpha, limit, offset
    return _run(Forward, name, options, {"x": x}, quantize, -1, out)


def activation_bwd(
    dy: Array,
    x: Array,
    name: str,
    *,
    quantize: Quantizer | None = None,
    dbias: bool = False,
    split_axis: int = -1,
    alpha: float | None = None,
    limit: float | None = None,
    offset: float | None = None,
    out: Quantized | None = None,
) -> Array:
    """The gradient of `activation` at its input x, in x's shape. Options are as there.

    With `dbias`, returns (dx, dbias): the sum of dx over its rows, taken before any rounding, in
    shape x.shape[split_axis:].
    """
    arrays = {"dy": dy, "x": x}
    options = split_axis, alpha, limit, offset, dbias
    dx = _run(Backward, name, options, arrays, quantize, split_axis, out)
    return GradientWithDbias(dx, arrays["dbias"]) if dbias else dx


def _run(
    operator: Callable[..., Operator],
    name: str,
    options: tuple[Any, ...],
    arrays: Arrays,
    how: Quantizer | None,
    flatten_axis: int,
    out: Quantized | None,
) -> Array:
    if how is not None:
        options = name, recipe_of("quantize", how), *options
        return call_quantized(operator, options, arrays, how, flatten_axis, out)
    if out is not None:
        raise ValueError("out is given but quantize is None; out is for quantized results")
    return call(operator, (name, None, *options), arrays)["data"]
