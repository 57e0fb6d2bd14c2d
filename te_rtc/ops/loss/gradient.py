"""Cross entropy as differentiable rules."""

from typing import Any, Literal, TypeAlias

from te_rtc.core import dtypes
from te_rtc.core.dtypes import DType
from te_rtc.core.errors import require_choice
from te_rtc.core.quantizers import Array
from te_rtc.interop.autodiff import Value, array_of, backward_of, computed, needs_grad
from te_rtc.interop.dispatch import call
from te_rtc.ops.loss.cross_entropy import (
    CrossEntropyArgs,
    CrossEntropyBackward,
    CrossEntropyBackwardArgs,
    CrossEntropyForward,
)
from te_rtc.ops.loss.linear import LinearCrossEntropy, LinearLossArgs
from te_rtc.ops.loss.products import LinearProducts, ProductsArgs
from te_rtc.ops.loss.reduce import ReduceArgs, Reduced, ReduceLosses, Rescale, RescaleArgs

Reduction: TypeAlias = Literal["mean", "sum", "none"]

# Before the loss's gradient is known, those of the logits lie in [-1, 1]. This keeps the small ones
# out of float16's subnormals, as a loss scale would.
_FLOAT16_GAIN = 2.0**15


def cross_entropy_rule(
    logits: Value,
    targets: Value,
    *,
    reduction: Reduction = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
) -> Value:
    """The float32 loss of logits [..., classes] for integer targets [...].

    `reduction` is "mean" (over the rows that are not ignored), "sum" or "none".
    """
    options = ignore_index, label_smoothing, softcap
    losses, lse = call(CrossEntropyForward, options, CrossEntropyArgs(logits.array, targets.array))
    reduced = _reduced(losses, targets, reduction, ignore_index)
    loss = computed(reduced.loss, logits)

    @backward_of(loss)
    def _(dloss: Array) -> None:
        args = CrossEntropyBackwardArgs(dloss, logits.array, targets.array, lse, reduced.divisor)
        logits.add_grad(call(CrossEntropyBackward, options, args).dlogits)

    return loss


def linear_cross_entropy_rule(
    x: Value,
    weight: Value,
    targets: Value,
    bias: Value | None = None,
    *,
    reduction: Reduction = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    dtype: Any = None,
) -> Value:
    """cross_entropy(x @ weight.T + bias, targets), with the logits of one chunk of rows at a time.

    The weight is [classes, features]. The GEMMs and the logits are in `dtype`, by default x's.
    """
    options = reduction, ignore_index, label_smoothing, softcap, dtype
    return linear_loss_rule(x, weight, targets, bias, *options)


def linear_loss_rule(
    x: Value,
    weight: Value,
    targets: Value,
    bias: Value | None,
    reduction: Reduction,
    ignore_index: int,
    label_smoothing: float,
    softcap: float | None,
    dtype: Any,
    one_chunk: bool = False,
) -> Value:
    """With `one_chunk`, a weight that trains gets its gradient from one GEMM, in its own dtype."""
    dtype = dtypes.as_dtype(x.dtype if dtype is None else dtype, "dtype", dtypes.FLOATS)
    inputs, keeps = (x, weight, bias), one_chunk and weight.needs_grad
    summed = x.needs_grad and not keeps, weight.needs_grad and not keeps, needs_grad(bias)
    # One number's gradient only scales all the others, so they can be computed ahead of it.
    ahead = reduction != "none"
    gain = _FLOAT16_GAIN if ahead and dtype is dtypes.float16 else 1.0
    plain = ignore_index, label_smoothing, softcap, dtype, (False, False, False)
    differentiating = *plain[:-1], summed, gain, keeps
    args = LinearLossArgs(x.array, weight.array, array_of(bias), targets.array)
    first = call(LinearCrossEntropy, differentiating if ahead else plain, args)
    reduced = _reduced(first.loss, targets, reduction, ignore_index)
    loss = computed(reduced.loss, *inputs)
    flops = 2 * targets.array.spec.size * weight.array.spec.size
    gradient_flops = flops * (x.needs_grad + weight.needs_grad)
    early_flops = gradient_flops if ahead and not keeps else 0
    x.tape.flops += flops + early_flops

    def rescaled(sums: Array, dloss: Array | None, dtype: DType) -> Array:
        return call(Rescale, (1 / gain, dtype), RescaleArgs(sums, dloss, reduced.divisor)).grad

    @backward_of(loss)
    def _(dloss: Array) -> None:
        found = first
        if not ahead:
            found = call(LinearCrossEntropy, differentiating, args._replace(dloss=dloss))
        x.tape.flops += gradient_flops - early_flops + (0 if ahead else flops)
        for value, sums in zip(inputs, (found.dx, found.dweight, found.dbias), strict=True):
            if value and sums:
                sums = sums if value is x else _unpadded(sums, weight)
                value.add_grad(rescaled(sums, dloss if ahead else None, value.dtype))
        if keeps:
            alpha = rescaled(dloss, None, dtypes.float32) if ahead else None
            operands = ProductsArgs(found.dlogits, x.array, weight.array, alpha)
            dx, dweight = call(LinearProducts, (x.needs_grad,), operands)
            x.add_grad(dx)
            weight.add_grad(_unpadded(dweight, weight))

    return loss


def _unpadded(grad: Array, weight: Value) -> Array:
    """Drops the padded classes.

    It makes no view if there are none, because PyTorch would not add a tied weight's other gradient
    into a view.
    """
    classes = weight.array.shape[0]
    return grad if grad.shape[0] == classes else grad.narrow(0, 0, classes)


def _reduced(losses: Array, targets: Value, reduction: str, ignore_index: int) -> Reduced[Array]:
    require_choice("reduction", reduction, ("mean", "sum", "none"))
    if reduction == "none":
        return Reduced(losses, None)
    options = ignore_index, reduction == "mean"
    reduced: Reduced[Array] = call(ReduceLosses, options, ReduceArgs(losses, targets.array))
    return reduced
