"""One cast of an input that several linear layers are called on, as attention's projections are."""

import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from te_rtc.core.dtypes import FLOATS
from te_rtc.interop import torch_private
from te_rtc.ops.cast.quantize import quantize
from te_rtc.training import DelayedScaling, Recipe
from te_rtc.training.linear import Cast

_DTYPES = {getattr(torch, dtype.name) for dtype in FLOATS}
# A cast of its own costs the host more than the GPU takes for a smaller tensor's other two casts.
_LEAST_ELEMENTS = 1 << 22


@dataclass
class _Latest:
    x: weakref.ref[Tensor]
    stamp: tuple[object, ...]
    cast: Cast
    takers: set[int]


class SharedInput:
    """Held by each of `size` layers. The first that is called on a tensor casts it for the rest.

    No layer takes the same cast twice, so a pass that repeats the last one's calls casts afresh.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._latest: _Latest | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedInput, (self._size,)

    @torch_private.never_compiled
    def cast_for(self, layer: nn.Module, x: Tensor, recipe: Recipe, colwise: bool) -> Cast | None:
        """None where the layer must cast for itself, which gives the same bytes."""
        if not _can_share(x, recipe):
            return None
        if torch_private.has_hooks(layer):  # one may write to x in a way that PyTorch hides
            self._drop()
            return None
        stream = torch_private.stream_getter(x.get_device())() if x.is_cuda else None
        stamp, latest = (recipe, stream, torch_private.stamp(x)), self._latest
        if (
            latest is None
            or latest.x() is not x
            or latest.stamp != stamp
            or id(layer) in latest.takers
            or (colwise and latest.cast.colwise_data is None)
        ):
            q = quantize(x, recipe.quantizer("input", "both" if colwise else "rowwise"))
            latest = self._latest = _Latest(weakref.ref(x, self._drop), stamp, Cast.of(q), set())
        latest.takers.add(id(layer))
        if len(latest.takers) == self._size:
            self._drop()
        cast = latest.cast
        return cast if colwise else Cast(cast.data, cast.scale_inv, amax=cast.amax)

    def _drop(self, *_: object) -> None:
        self._latest = None


def _can_share(x: Tensor, recipe: Recipe) -> bool:
    """Under delayed scaling each layer has a scale of its own."""
    if isinstance(recipe, DelayedScaling) or torch_private.dispatch_modes():
        return False
    if type(x) is not Tensor or (x.is_cuda and x.numel() < _LEAST_ELEMENTS):
        return False
    return x.dtype in _DTYPES and not (x.is_meta or x.is_inference())
