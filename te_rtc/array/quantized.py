"""Calls an operator whose first result may be a te.Quantized."""

from collections.abc import Callable
from typing import Any

from te_rtc.core.operator import Operator
from te_rtc.core.quantizers import Array, Delayed, Quantized, Quantizer, recipe_of
from te_rtc.interop.dispatch import call
from te_rtc.interop.kind import Arrays
from te_rtc.ops.cast.sinks import PARTS


def call_quantized(
    operator: Callable[..., Operator],
    options: tuple[Any, ...],
    arrays: Arrays,
    how: Quantizer,
    flatten_axis: int,
    out: Quantized | None,
) -> Quantized:
    """Further results, such as dbias, are left in `arrays`."""
    if isinstance(how, Delayed):
        arrays["scale"] = how.scale
    if out is not None:
        if not isinstance(out, Quantized):
            raise TypeError(f"out is a {type(out).__name__}; use a te.Quantized")
        arrays.update((n, part) for n in PARTS if (part := getattr(out, n)) is not None)
    get = call(operator, options, arrays).get
    scale_inv, colwise_data = get("scale_inv"), get("colwise_data")
    colwise_scale_inv = None if colwise_data is None else get("colwise_scale_inv", scale_inv)
    parts = get("data"), scale_inv, colwise_data, colwise_scale_inv, get("amax")
    if out is not None and all(getattr(out, n) is p for n, p in zip(PARTS, parts, strict=True)):
        out.how, out.flatten_axis = how, flatten_axis
        return out
    return Quantized(*parts, how, flatten_axis)


def call_fused(
    operator: Callable[..., Operator],
    options: tuple[Any, ...],
    arrays: Arrays,
    quantize: Quantizer | None,
    flatten_axis: int,
    out: Quantized | None,
) -> Array:
    """For an operator whose last option is a recipe, or None for a plain result."""
    if quantize is not None:
        options = *options, recipe_of("quantize", quantize)
        return call_quantized(operator, options, arrays, quantize, flatten_axis, out)
    if out is not None:
        raise ValueError("out is given but quantize is None; out is for quantized results")
    return call(operator, (*options, None), arrays)["data"]
