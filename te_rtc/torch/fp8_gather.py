"""FSDP2's all-gather in FP8: each process casts its own shard, and half the bytes travel."""

from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from te_rtc.core.formats import Quantizer, format_of
from te_rtc.interop import torch_private
from te_rtc.ops.cast.quantize import quantize
from te_rtc.torch.convert.hf.experts import Fp8Experts
from te_rtc.torch.convert.replacements import Fp8Linear
from te_rtc.torch.distributed import largest
from te_rtc.torch.fp8_module import Fp8Module
from te_rtc.torch.frozen.parts import Parts
from te_rtc.torch.frozen.weight import FrozenWeight, GatheredWeight, to_gather
from te_rtc.torch.linear import GemmLayer
from te_rtc.torch.parameters import require_module
from te_rtc.training.frozen import fp8_storage_for, is_ready, storage_for


def gather_in_fp8(model: nn.Module) -> dict[str, str]:
    """Has FSDP2 gather the weights of `model`'s FP8 layers in FP8, with no 16-bit copy.

    Call it after `fully_shard` and before the first pass. It returns, by name, the weights that
    are still gathered in their own dtype, each with the reason.
    """
    require_module(model)
    if not torch_private.is_fsdp2_module(model):
        raise ValueError("model is not sharded; call fully_shard on its blocks and on it first")
    if torch_private.fsdp2_has_run(model):
        raise ValueError("model has already run; call gather_in_fp8 before its first pass")
    holders = [id(p) for module in model.modules() for p in module.parameters(recurse=False)]
    gathers, left, records = [], {}, torch_private.fsdp2_records(model)
    for path, layer in model.named_modules():
        for name, weight in _weights_of(layer):
            record, is_tied = records.get((layer, name)), holders.count(id(weight)) > 1
            reason = "it is tied" if is_tied else _refusal(layer, weight, record)
            if reason:
                left[f"{path}.{name}".removeprefix(".")] = reason
            else:
                gathers.append((_Gather(layer), record))
    if not gathers:
        raise ValueError(f"no weight can be gathered in FP8; {_why_none(model, left)}")
    for gather, record in gathers:
        torch_private.for_each_fsdp2_shard(record, gather.attach)
    return left


def _why_none(model: nn.Module, left: dict[str, str]) -> str:
    if left:
        return ": ".join(next(iter(left.items())))
    if any(map(_is_frozen, model.parameters())):
        return "frozen weights are already gathered as they are stored, so leave out this call"
    return "call convert first"


def _is_frozen(weight: Tensor) -> bool:
    return isinstance(torch_private.local_shard(weight), FrozenWeight)


def _weights_of(layer: nn.Module) -> list[tuple[str, Tensor]]:
    """Frozen ones are gathered as they are stored."""
    if not isinstance(layer, Fp8Linear | Fp8Experts | GemmLayer):
        return []
    weights = {id(part) for parts, _ in layer._gemm_parameters() for part in parts}
    return [
        (name, weight)
        for name, weight in layer.named_parameters(recurse=False)
        if id(weight) in weights and not _is_frozen(weight)
    ]


def _quantizer(layer: Fp8Module) -> tuple[str, Quantizer] | None:
    """The storage that both passes of the layer can read, and the recipe's cast to it."""
    recipe = layer.recipe
    if recipe is None or not is_ready(fp8_storage_for(recipe), recipe, along_rows=False):
        return None
    return storage_for(recipe)


def _refusal(layer: Fp8Module, weight: Any, record: Any) -> str | None:
    if layer.recipe is None:
        return "its layer has no recipe"
    if (found := _quantizer(layer)) is None:
        return "its recipe's backward pass cannot read the forward pass's cast"
    if record is None or not hasattr(weight, "placements"):
        return "FSDP2 does not shard it"
    if torch_private.fsdp2_reshards_partly(record):
        return "reshard_after_forward is a number"
    mesh, shard = weight.device_mesh, torch_private.local_shard(weight)
    axes = [axis for axis, each in enumerate(weight.placements) if not each.is_replicate()]
    if len(axes) != 1 or weight.placements[axes[0]].dim != 0:
        return "it is not sharded by rows alone"
    if shard.is_cpu and mesh.device_type != "cpu":
        return "it is offloaded to the CPU"
    if len(weight) % mesh.size(axes[0]):
        return "the processes do not divide its rows"
    block = format_of("storage", found[1]).block
    if block and shard.shape[:-1].numel() % block[0]:
        return f"its shards are not made of whole blocks of {block[0]} rows"
    return None


class _Gather:
    """Casts a shard before it is gathered. FSDP2 looks for its two hooks on the shard itself."""

    def __init__(self, layer: Fp8Module) -> None:
        found = _quantizer(layer)
        assert found is not None
        self._layer, self._recipe = layer, layer.recipe
        self._storage, self._how = found

    def attach(self, shard: Any) -> None:
        self._shard, shard.fsdp_pre_all_gather = shard, self._before
        shard.fsdp_post_all_gather = GatheredWeight.from_gathered
        # A saved or copied shard has only its values. The hooks would gather the original's.
        shard.__getstate__ = dict
        shard.__deepcopy__ = lambda memo: shard.detach().clone()

    def _before(self, mesh: Any) -> tuple[tuple[Tensor, ...], Parts]:
        if self._layer.recipe != self._recipe:
            raise RuntimeError(
                f"the recipe became {self._layer.recipe} after gather_in_fp8; set it before"
            )
        shard, how = self._shard.detach(), self._how
        if format_of("storage", how).measures_first:
            amax = largest(shard)
            dist.all_reduce(amax, dist.ReduceOp.MAX, mesh.get_group(mesh.ndim - 1))
            how = how._knowing(amax)
        q = quantize(shard, how)
        return to_gather(Parts(self._storage, q.data, q.scale_inv), mesh)
