"""What a cast did to an operand, and how far a GEMM's result is from the same in 16 bits."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from te_rtc.core import dtypes
from te_rtc.core.dtypes import DType

_MANTISSA_BITS = {dtypes.e4m3: 3, dtypes.e5m2: 2, dtypes.e2m1: 1}
_SAMPLE = 1 << 20  # values, for a median
# Thresholds for an operand's peak. That of normally distributed values stays under 10. Trained
# weights and gated activations reach some hundreds, which FP8 still holds.
OUTLYING, EXTREME = 50, 1000


class Operand(NamedTuple):
    """Of an input, a weight or a gradient. The shares are of the values that are not zero."""

    clipped: float = 0.0
    flushed: float = 0.0
    peak: float = 0.0  # the largest magnitude over the median one
    nonfinite: float = 0.0  # NaNs and infinities. With any of those, nothing else is measured


def rounding_error(dtype: DType) -> float:
    """The root mean square of the relative error, for values within the type's normal range."""
    return 0.21 / (1 << _MANTISSA_BITS[dtype])


def of_cast(values: Tensor, rounded: Tensor, dtype: DType | None) -> Operand:
    """`rounded` is what is left of `values` in `dtype`. None stands for no cast."""
    if not (nonzero := int(values.count_nonzero())):
        return Operand()
    if nonfinite := _count_nonfinite(values):
        return Operand(nonfinite=nonfinite / nonzero)
    sample = _sample(values)
    peak = _peak(values, sample[sample != 0])
    if dtype is None:
        return Operand(peak=peak)
    # Anything up to half a step above the largest result has only been rounded.
    limit = _amax(rounded) * (1 + 1 / (2 << _MANTISSA_BITS[dtype]))
    clipped, flushed = values.abs() > limit, (rounded == 0) & (values != 0)
    return Operand(
        int(clipped.count_nonzero()) / nonzero, int(flushed.count_nonzero()) / nonzero, peak
    )


def of_stored(values: Tensor, rounded: Tensor) -> Operand:
    """Of a weight whose original is gone. Its zeros are taken for values that were flushed."""
    if nonfinite := _count_nonfinite(values):
        return Operand(nonfinite=nonfinite / int(values.count_nonzero()))
    flushed = 1 - int(rounded.count_nonzero()) / rounded.numel()
    # With nearly all values gone, the median of the rest would be an outlier itself.
    sample = _sample(values)
    return Operand(0.0, flushed, _peak(values, sample if flushed > 0.99 else sample[sample != 0]))


def error(result: Tensor, exact: Tensor) -> float | None:
    """The largest relative error of the whole matrix, its median row and its median column.

    The first alone would hide that a few outliers have cost all other values their precision.
    It is None if the exact result is all zeros or is not finite, so that nothing can be compared.
    """
    exact = exact.flatten(0, -2) if exact.ndim > 1 else exact[None]
    if not (exact.numel() and 0 < _amax(exact) < math.inf):
        return None
    difference, errors = result.reshape(exact.shape) - exact, [0.0]
    if not math.isfinite(_amax(difference)):
        return math.inf
    for dim in (0, 1), 0, 1:
        off, size = (_norm(x, dim).flatten() for x in (difference, exact))
        if size.any():
            errors.append(float((off / size)[size > 0].median()))
    return max(errors)


def largest(figures: Iterable[float | None]) -> float | None:
    return max((each for each in figures if each is not None), default=None)


def _norm(x: Tensor, dim: int | tuple[int, int]) -> Tensor:
    return torch.linalg.vector_norm(x, dim=dim, dtype=torch.float32)


def _amax(x: Tensor) -> float:
    return float(torch.linalg.vector_norm(x, math.inf))


def _count_nonfinite(x: Tensor) -> int:
    return int(x.numel() - x.isfinite().count_nonzero())


def _sample(values: Tensor) -> Tensor:
    return values.flatten()[:: values.numel() // _SAMPLE | 1].float().abs()


def _peak(values: Tensor, sample: Tensor) -> float:
    amax = _amax(values)
    if not (amax and len(sample)):
        return 0.0
    median = float(sample.median())
    return amax / median if median else math.inf
