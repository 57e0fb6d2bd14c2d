"""Lets a training step run, and then takes back all that it has left behind."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from te_rtc.interop import torch_private
from te_rtc.torch.fp8_module import Fp8Module


@contextmanager
def undone(model: nn.Module) -> Iterator[None]:
    with ExitStack() as stack:
        gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
        stack.enter_context(torch.random.fork_rng(gpus))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        for module in model.modules():
            _keep_module(module, stack)
        for parameter in model.parameters():
            _keep_gradient(parameter, stack)
        yield


def _keep_module(module: nn.Module, stack: ExitStack) -> None:
    """Arranges to restore the module's attributes and buffers.

    Of a module that is not ours, only numbers and tensors are restored. Its other attributes may
    have been set up by this first call, and must then stay.
    """
    attributes, buffers = vars(module), torch_private.buffers(module)
    if isinstance(module, Fp8Module):
        _keep_entries(attributes, stack)
        _keep_entries(module._casts, stack)
        _keep_entries(buffers, stack)
    else:
        kept = {name: x for name, x in attributes.items() if isinstance(x, int | float | Tensor)}
        stack.callback(attributes.update, kept)
        stack.callback(buffers.update, dict(buffers))
    for buffer in buffers.values():
        _keep_values(buffer, stack)


def _keep_gradient(parameter: nn.Parameter, stack: ExitStack) -> None:
    stack.callback(setattr, parameter, "grad", parameter.grad)
    parameter.grad = None
    if hooks := torch_private.accumulation_hooks(parameter):  # one may step an optimizer
        _keep_entries(hooks, stack)
        hooks.clear()
    if hasattr(parameter, "main_grad"):  # Transformer Engine's layers add to it
        _keep_entries(vars(parameter), stack)
        _keep_values(parameter.main_grad, stack)


def _keep_entries(entries: dict[Any, Any], stack: ExitStack) -> None:
    stack.callback(entries.update, dict(entries))
    stack.callback(entries.clear)


def _keep_values(tensor: Tensor | None, stack: ExitStack) -> None:
    tensor = torch_private.local_shard(tensor)
    if type(tensor) is not Tensor or tensor.is_meta or tensor.layout != torch.strided:
        return
    original = tensor.detach().clone()

    @stack.callback
    def _() -> None:
        if not torch.equal(tensor, original):  # most buffers are constant, and some are read-only
            tensor.data.copy_(original)
