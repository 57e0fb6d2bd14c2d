"""The activations as differentiable rules."""

from typing import Any

from te_rtc.core.formats import Quantizer
from te_rtc.core.quantizers import Array
from te_rtc.interop.autodiff import CastGradient, Value, backward_of, computed
from te_rtc.ops.activation.operators import activation, activation_bwd


def activation_rule(
    x: Value,
    name: str,
    *,
    split_axis: int = -1,
    alpha: float | None = None,
    limit: float | None = None,
    offset: float | None = None,
) -> Value:
    """f(x), or for a gated `name` f(first half) * second half."""
    return activated(x, name, split_axis=split_axis, alpha=alpha, limit=limit, offset=offset)


def activated(x: Value, name: str, quantize: Quantizer | None = None, **options: Any) -> Value:
    """The activation, with two casts fused in: `quantize` on its result, and on its gradient the
    cast that x's GEMM asks for."""

    def compute(how: Quantizer | None) -> Array:
        return activation(x.array, name, quantize=how, **options)

    y = computed(compute(quantize), x, dtype=x.dtype)
    y.recompute = compute

    @backward_of(y)
    def _(dy: Array) -> None:
        how, dbias = x.grad_cast or (None, False)
        dx = activation_bwd(dy, x.array, name, quantize=how, dbias=dbias, **options)
        if x.grad_cast:
            dx = CastGradient(*dx) if dbias else CastGradient(dx, None)
        x.add_grad(dx)

    return y
