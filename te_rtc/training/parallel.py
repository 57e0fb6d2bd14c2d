"""One process's part of a linear layer, cast by the amaxes of the whole tensors."""

from te_rtc.core.dtypes import FLOATS, as_dtype, float32
from te_rtc.core.quantizers import Array
from te_rtc.interop.autodiff import Value, backward_of, computed, passes_gradient
from te_rtc.ops.assemble import unwritten
from te_rtc.ops.cast.quantize import quantize
from te_rtc.training.linear import Linear, cast_gradient, linear, require_features


def linear_shard(x: Value, layer: Linear, dtype: object, input_amax: Value) -> tuple[Value, Value]:
    """Returns y and a dummy result, whose gradient the caller must set to the amax of y's.

    The amax then reaches the backward pass as any gradient does, which also works under
    checkpointing and in a compiled graph.
    """
    require_features(x, layer)
    if how := layer.input_quantizer():
        cast = quantize(x.array, how._knowing(input_amax.array))
        x = passes_gradient(computed(cast, x, dtype=x.dtype), x)
    inner = linear(x, layer, as_dtype(dtype, "dtype", FLOATS))
    y, port = computed(inner.array, inner), computed(unwritten(input_amax.array, 1, float32), inner)

    @backward_of(y, port)
    def _(dy: Array, amax: Array) -> None:
        if inner.needs_grad and (wanted := inner.grad_cast):
            knowing = wanted.how and wanted.how._knowing(amax)
            inner.add_grad(cast_gradient(dy, wanted._replace(how=knowing)))

    return y, port
