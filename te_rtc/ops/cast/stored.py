"""The records of every operator that can quantize its result, and their link to te.Quantized."""

from typing import Generic, NamedTuple

from te_rtc.core.formats import QuantFormat, Quantizer, format_of
from te_rtc.core.quantizers import Array, Quantized
from te_rtc.core.record import T, inlined


@inlined
class Stored(NamedTuple, Generic[T]):
    """A matrix of values: plain in `data`, or as the parts of a te.Quantized."""

    data: T | None = None
    scale_inv: T | None = None
    colwise_data: T | None = None
    colwise_scale_inv: T | None = None
    amax: T | None = None
    dbias: T | None = None  # the sum of the values over the rows
    peak: T | None = None  # of a delayed quantizer's state, which the cast raises in place
    colwise_amax: T | None = None


@inlined
class CastArgs(NamedTuple, Generic[T]):
    """What a cast reads beside the values."""

    noop: T | None = None
    scale: T | None = None  # of te.Delayed
    out: Stored[T] | None = None  # the parts that the caller supplies
    # The amax of a tensor that these values are a shard of. The call then only verifies the delayed
    # scale, so it must be given every result of the cast that came before.
    whole_amax: T | None = None
    known_amax: T | None = None  # of these values, from an earlier cast of them


NO_CAST_ARGS: CastArgs = CastArgs()


def cast_args(how: Quantizer, out: Quantized | None, noop: Array | None = None) -> CastArgs:
    (scale, peak), known = how._state, how._known_amax
    if out is None:
        if scale is None and noop is None and known is None:
            return NO_CAST_ARGS
        return CastArgs(noop, scale, None if peak is None else Stored(peak=peak), None, known)
    if not isinstance(out, Quantized):
        raise TypeError(f"out is a {type(out).__name__}; use a te.Quantized")
    parts = out.data, out.scale_inv, out.colwise_data, out.colwise_scale_inv, out.amax
    return CastArgs(noop, scale, Stored(*parts, None, peak, out.colwise_amax), None, known)


def fused_cast(
    quantize: Quantizer | None, out: Quantized | None
) -> tuple[QuantFormat | None, CastArgs]:
    """The option and the arguments that stand for a function's `quantize` and `out`."""
    if quantize is not None:
        return format_of("quantize", quantize), cast_args(quantize, out)
    if out is not None:
        raise ValueError("out is given but quantize is None; out is for quantized results")
    return None, NO_CAST_ARGS


def values_of(
    stored: Stored, how: Quantizer | None, flatten_axis: int, out: Quantized | None
) -> Array:
    """The plain array, or with `how` a te.Quantized, which is `out` if that has every part."""
    if how is None:
        return stored.data
    data, scale_inv, colwise_data, colwise_scale_inv, amax, _, _, colwise_amax = stored
    if colwise_scale_inv is None and colwise_data is not None:
        colwise_scale_inv = scale_inv
    if (
        out is None
        or out.data is not data
        or out.scale_inv is not scale_inv
        or out.colwise_data is not colwise_data
        or out.colwise_scale_inv is not colwise_scale_inv
        or out.amax is not amax
        or out.colwise_amax is not colwise_amax
    ):
        out = object.__new__(Quantized)  # the constructor's hooks are for those that users make
        out.data, out.scale_inv, out.amax = data, scale_inv, amax
        out.colwise_data, out.colwise_scale_inv = colwise_data, colwise_scale_inv
        out.colwise_amax = colwise_amax
    out.how, out.flatten_axis = how, flatten_axis
    return out


def pruned_format(fmt: QuantFormat | None, read: Stored[bool]) -> QuantFormat | None:
    """The format without its colwise copy, if nothing reads that copy."""
    colwise = read.colwise_data or read.colwise_scale_inv or read.colwise_amax
    if fmt and fmt.layout == "both" and not colwise:
        return fmt.but(layout="rowwise")
    return fmt
