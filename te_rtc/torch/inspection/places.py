"""Finds the layer of a model that a rule's weight belongs to."""

from typing import NamedTuple

from torch import Tensor, nn

from te_rtc.interop import torch_private
from te_rtc.torch.convert.replacements import Fp8GatedMlp
from te_rtc.torch.fp8_module import Fp8Module
from te_rtc.torch.frozen import FrozenWeight


class Place(NamedTuple):
    name: str  # the module's, with the parameter's if it has several weights
    module: nn.Module
    unit: str  # the name of the module whose GEMMs are fused, and so have one recipe
    has_own_recipe: bool  # or else autocast or a function's argument gives it one


class Places:
    def __init__(self, model: nn.Module) -> None:
        # To a user, a layer has the name of the PEFT wrapper that stands in its place.
        self.names = {m: name.removesuffix(".base_layer") for name, m in model.named_modules()}
        mlps = (m for m in self.names if isinstance(m, Fp8GatedMlp) and m._is_intact())
        self._units = {layer: mlp for mlp in mlps for layer in mlp._layers()}
        # An embedding may share the weight of a layer.
        self._holders = sorted(self.names, key=lambda module: not isinstance(module, Fp8Module))

    def of(self, weight: Tensor) -> Place | None:
        """Matches by address, since the rule may get a view, and FSDP swaps parameter objects."""
        address = weight.data_ptr()
        for module in self._holders:
            for name, parameter in torch_private.parameters(module).items():
                if parameter is not None and _holds(parameter, weight.device, address):
                    return self._place(module, name)
        return None

    def _place(self, module: nn.Module, parameter: str) -> Place:
        name = self.names[module]
        if parameter != "weight" and not hasattr(module, "num_gemms"):
            name = f"{name}.{parameter}".removeprefix(".")
        follows_autocast = hasattr(module, "fp8")  # as the layers of Transformer Engine's API do
        has_own_recipe = isinstance(module, Fp8Module) and not follows_autocast
        return Place(name, module, self.names[self._units.get(module, module)], has_own_recipe)


def _holds(parameter: Tensor, device: object, address: int) -> bool:
    memory = torch_private.local_shard(parameter)
    memory = memory.codes if isinstance(memory, FrozenWeight) else memory
    if memory.device != device or memory.is_sparse:
        return False
    return bool(0 <= address - memory.data_ptr() < memory.nbytes)
