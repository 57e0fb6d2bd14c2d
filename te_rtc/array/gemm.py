"""Matrix products."""

from typing import Any

from te_rtc.array.quantized import colwise_scales
from te_rtc.core.quantizers import MXFP8, Array, Block, Quantized
from te_rtc.interop import dispatch
from te_rtc.interop.kind import Arrays
from te_rtc.ops.gemm import Gemm


def gemm(
    a: Array | Quantized,
    b: Array | Quantized,
    *,
    trans_a: bool = False,
    trans_b: bool = False,
    bias: Array = None,
    dtype: Any = None,
    split_accumulator: bool = True,
) -> Array:
    """op(a) @ op(b) + bias, summed in float32. op transposes where `trans_a` or `trans_b` is set.

    An operand is a float32 (multiplied as TF32), float16, bfloat16 or FP8 array, or a `Quantized`
    with one scale, of any size and strides. Its last axis is the columns of a matrix and the others
    are the rows; a `Quantized` is cut at its `flatten_axis`. The result keeps the axes that are not
    summed over, so x[batch, seq, k] times w[k, n] is [batch, seq, n], and its `bias` is [n].
    A vector is summed over, as in NumPy; two vectors with `trans_a` alone give their outer product.

    `dtype` is float32, float16 or bfloat16. It defaults to the type of the operands that are not
    FP8: bfloat16 if there is none, float32 if they differ. `split_accumulator=False` lets an FP8
    product keep its partial sums at the tensor cores' lower precision, which is faster.

    Runs on compute capability 8.0 and later. FP8 tensor cores need 8.9, two FP8 operands, and one
    of them E4M3; otherwise FP8 values are widened exactly and multiplied at 16-bit speed.
    """
    arrays: Arrays = {}
    a_axis = _add_operand(arrays, "a", a, prefer_rowwise=trans_a is not True)
    b_axis = _add_operand(arrays, "b", b, prefer_rowwise=trans_b is True)
    if bias is not None:
        arrays["bias"] = bias
    options = (trans_a, trans_b, dtype, split_accumulator, a_axis, b_axis)
    return dispatch.call(Gemm, options, arrays)["d"]


def _add_operand(arrays: Arrays, name: str, x: Array | Quantized, prefer_rowwise: bool) -> int:
    """Adds the copy of `x` in which k is contiguous, or the only one. Returns its flatten_axis."""
    if not isinstance(x, Quantized):
        arrays[name] = x
        return -1
    if isinstance(x.how, (MXFP8, Block)):
        raise TypeError(
            f"{name} has block scales (te.{type(x.how).__name__}), and gemm takes no block "
            f"scales on any GPU yet; pass te.dequantize({name}, dtype='bfloat16'), or quantize "
            "with te.Current() or te.Delayed(scale)"
        )
    if x.data is not None and (prefer_rowwise or x.colwise_data is None):
        arrays[name], scale_inv = x.data, x.scale_inv
    elif x.colwise_data is not None:
        arrays[f"{name}.colwise_data"], scale_inv = x.colwise_data, colwise_scales(x)
    else:
        raise ValueError(f"{name} has neither data nor colwise_data; give it at least one")
    if scale_inv is None:
        raise ValueError(f"{name} has no scale_inv; give it one, or pass its FP8 array alone")
    arrays[f"{name}.scale_inv"] = scale_inv
    return x.flatten_axis
