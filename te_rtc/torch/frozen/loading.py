"""`load_state_dict` into weights that are stored quantized: the one write that rounds."""

import sys
from typing import Any

import torch
from torch import Tensor, nn

from te_rtc.interop.torch_private import local_shard, parameters
from te_rtc.torch.frozen.trainable import QuantizedWeight
from te_rtc.torch.frozen.weight import FrozenWeight, plain


def quantize_entries(layer: nn.Module, state_dict: dict[str, Any], prefix: str) -> None:
    """Stores each entry as the layer's own weight is stored. PyTorch then copies or assigns it."""
    for name, weight in parameters(layer).items():
        entry, own = state_dict.get(prefix + name), local_shard(weight)
        if not (isinstance(own, FrozenWeight) and own.storage_name and isinstance(entry, Tensor)):
            continue
        if entry.shape != weight.shape or entry.is_meta:
            continue
        if isinstance(entry, QuantizedWeight):  # assigning it would make a frozen weight trainable
            state_dict[prefix + name] = entry = entry.as_frozen()
        given = local_shard(entry)
        if isinstance(weight, QuantizedWeight) and entry is given:
            state_dict[prefix + name] = weight.like(entry)
            continue
        if isinstance(given, FrozenWeight) and own.parts.takes(given.parts):
            continue
        if weight is own and entry is given:
            state_dict[prefix + name] = _like(own, entry)
        elif weight is not own and entry is not given:
            state_dict[prefix + name] = _sharded_like(own.storage_name, entry)


def _like(own: FrozenWeight, entry: Tensor) -> FrozenWeight:
    """Its own values keep their bytes, also under scales that another program chose."""
    values = plain(entry).detach()
    if not own.is_meta and torch.equal(own.dequantize(), values.to(own.device, own.dtype)):
        return own.detach()  # type: ignore[no-any-return]
    assert own.storage_name
    return FrozenWeight.of(entry, own.storage_name)


def _sharded_like(storage: str, entry: Any) -> Tensor:
    """Scales come from the whole weight. Every process loads, so each joins the gather."""
    mesh, placements = entry.device_mesh, entry.placements
    shard: Tensor = FrozenWeight.of(entry.full_tensor(), storage)
    for axis, placement in enumerate(placements):
        if placement.is_shard():
            rows = -(-len(shard) // mesh.size(axis))
            shard = shard[mesh.get_local_rank(axis) * rows :][:rows]
    kind = sys.modules["torch.distributed.tensor"].DTensor
    return kind.from_local(
        shard.clone(), mesh, placements, shape=entry.shape, stride=entry.stride()
    )
