"""A weight that was cast ahead, and whether the cast still stands for it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from te_rtc.core.quantizers import Layout
from te_rtc.interop import torch_private
from te_rtc.ops.cast.stacked import quantize_stacked
from te_rtc.torch.frozen import FrozenWeight
from te_rtc.torch.parameters import is_dtensor
from te_rtc.torch.weight_amaxes import guesses_for
from te_rtc.training import Recipe
from te_rtc.training.linear import Cast

_sources = WeakIdKeyDictionary()  # for each cast's data, its weight's parts and their stamps


def _stamps(parts: Sequence[Tensor]) -> list[object]:
    return list(map(torch_private.stamp, parts))


@dataclass(frozen=True)
class CachedWeight:
    parts: tuple[Tensor, ...]
    cast: Cast
    stamps: list[object]

    @staticmethod
    def of(parts: tuple[Tensor, ...], recipe: Recipe, layout: Layout) -> "CachedWeight | None":
        """Casts the weight, or returns None if no cast should be kept.

        That is so if the weight is offloaded, sharded or stored quantized, since a copy would undo
        the saving. It is also so if its parts differ in dtype, or are inference tensors, whose
        changes PyTorch does not count.
        """
        if any(isinstance(part, FrozenWeight) or is_dtensor(part) for part in parts):
            return None
        if any(p.is_meta or p.is_inference() or p.dtype != parts[0].dtype for p in parts):
            return None
        q = quantize_stacked(parts, recipe.quantizer("weight", layout), guesses_for(parts, recipe))
        _sources[q.data] = parts, (stamps := _stamps(parts))
        return CachedWeight(parts, Cast.of(q), stamps)

    def cast_of(self, parts: tuple[Tensor, ...]) -> Cast | None:
        """None unless `parts` are the same tensors as then, and have not changed since."""
        if len(parts) != len(self.parts):
            return None
        for part, original in zip(parts, self.parts, strict=True):
            if part is not original:
                return None
        return self.cast if torch.compiler.is_compiling() or self.stamps == _stamps(parts) else None


def require_fresh(tensors: Sequence[Tensor]) -> None:
    """A compiled graph has no guard on changes in place, so its operators look for themselves."""
    sources = [_sources[tensor] for tensor in tensors if tensor in _sources] if _sources else ()
    if any(stamps != _stamps(parts) for parts, stamps in sources):
        raise RuntimeError(
            "a weight changed inside cached_weights, and this compiled pass would use its old "
            "values; change weights outside the block"
        )
