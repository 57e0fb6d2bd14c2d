"""Where the optimizer leaves each weight's amax, and where the layers look for it.

A weight can change behind anyone's back, so to a layer that amax is only a guess, which its cast
checks on the GPU. Nothing here can therefore change a result, not even an id that is used again.

Nothing is attached to a parameter: an attribute would be pickled with it, and a weak reference
would make torch.utils.swap_tensors refuse it.
"""

import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from te_rtc.core.spec import VECTOR_BYTES
from te_rtc.training import Recipe

# Floats from one amax to the next. All are then aligned alike, and like layers share their plans.
PITCH = VECTOR_BYTES // 4

_by_id: dict[int, tuple[Tensor, torch.device]] = {}
# A CUDA graph of the user's may outlive the optimizer, so these few kilobytes are never freed.
_on_gpus: list[Tensor] = []


def guesses_for(parts: Sequence[Tensor], recipe: Recipe | None) -> tuple[Tensor, ...]:
    """The optimizer's amax for each part of a weight, or an empty tuple if any part has none.

    Compiled code gets none, because its graph would depend on the ids of the parts.
    """
    if torch.compiler.is_compiling() or not (_by_id and recipe and recipe.measures_weights):
        return ()
    guesses = []
    for part in parts:
        entry = _by_id.get(id(part))
        if entry is None or entry[1] != part.device:
            return ()
        guesses.append(entry[0])
    return tuple(guesses)


class WeightAmaxes:
    """The amaxes of one optimizer's weights. Layers find them for as long as this object lives."""

    def __init__(self) -> None:
        self._vector = torch.empty(0, device="cpu")
        self._ids: list[int] = []
        self._entries: dict[int, tuple[Tensor, torch.device]] = {}
        weakref.finalize(self, _withdraw, self._entries)

    def publish(self, params: Sequence[Tensor], device: torch.device) -> Tensor:
        """The vector in which the amax of params[i] belongs at i * PITCH."""
        ids = list(map(id, params))
        if ids != self._ids or device != self._vector.device:
            _withdraw(self._entries)
            self._ids = ids
            self._vector = torch.zeros(len(ids) * PITCH, dtype=torch.float32, device=device)
            if self._vector.is_cuda:
                _on_gpus.append(self._vector)
            for index, param in enumerate(params):
                if param.ndim >= 2 and param.requires_grad:
                    self._entries[id(param)] = self._vector.narrow(0, index * PITCH, 1), device
        _by_id.update(self._entries)  # of two optimizers of a weight, the last to step knows best
        return self._vector


def _withdraw(entries: dict[int, tuple[Tensor, torch.device]]) -> None:
    for key, entry in entries.items():
        if _by_id.get(key) is entry:
            _by_id.pop(key, None)
    entries.clear()
