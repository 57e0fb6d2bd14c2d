"""PyTorch tensors."""

from collections.abc import Callable, Hashable
from contextlib import nullcontext
from functools import partial

import torch

from te_rtc.core import dtypes
from te_rtc.core.dtypes import as_dtype
from te_rtc.core.quantizers import Array
from te_rtc.core.spec import VECTOR_BYTES, HostArray, Spec
from te_rtc.interop import torch_private
from te_rtc.interop.gpu import Memory, gpu_runner
from te_rtc.interop.host import array_at, host_runner
from te_rtc.interop.kind import Arrays, Call, Device, Kind, Runner, dtype_of


class TorchKind(Kind):
    name = "PyTorch"

    def inspect(self, array: Array) -> tuple[Hashable, int]:
        try:
            address = array.data_ptr()
            if address and not array.is_neg():
                place = array.get_device() * VECTOR_BYTES + address % VECTOR_BYTES
            else:  # empty, or with a shape but no values, as a fake tensor is
                place = array.device
            layout = array.is_contiguous() or array.stride()  # the first is quicker
            return (array.shape, layout, array.dtype, place), address
        except RuntimeError:
            return self, 0  # `describe` refuses it

    def describe(self, name: str, array: Array) -> tuple[Spec, Device]:
        dtype = dtype_of(name, array.dtype)
        if array.device.type not in ("cuda", "cpu"):
            raise ValueError(f"{name} is on {array.device}; use a CUDA or CPU tensor")
        if array.is_neg():
            raise ValueError(f"{name} is a lazily negated view; pass its .resolve_neg()")
        signature, address = self.inspect(array)
        if signature is self or (array.numel() and not address):
            raise TypeError(
                f"{name} is a {type(array).__name__} of layout {array.layout} with no strided "
                "memory of its own; use a plain tensor"
            )
        spec = Spec.of(array.shape, dtype, array.stride(), address)
        return spec, array.device.index if array.is_cuda else None

    def prepare(self, call: Call) -> Runner:
        return _telling_autograd(call, runner_of(call))


def runner_of(call: Call) -> Runner:
    """A runner that does not tell autograd of its writes. The caller must raise the versions."""
    if call.device is None:
        return host_runner(call, _as_numpy, _from_numpy)
    return gpu_runner(call, memory_of(call.device))


def memory_of(device: Device) -> Memory:
    if device is None:
        return Memory(_cpu_allocator, torch.Tensor.data_ptr, lambda: 0, lambda: None, nullcontext)
    return Memory(
        allocator=_cuda_allocator,
        address=torch.Tensor.data_ptr,
        stream=torch_private.stream_getter(device),
        current_device=torch_private.device_getter(),
        on_device=torch.cuda.device,
    )


def _telling_autograd(call: Call, runner: Runner) -> Runner:
    """Raises the version of each tensor in `out`, so that autograd refuses one it had saved.

    PyTorch passes over inference tensors, which have no version and cannot be saved.
    """
    written = call.written

    def run(arrays: Arrays, addresses: list[int]) -> None:
        torch.autograd.graph.increment_version([arrays[name] for name in written])
        runner(arrays, addresses)

    return run if written else runner


def _cuda_allocator(spec: Spec) -> Callable[[], Array]:
    return torch_private.cuda_allocator(spec.shape, spec.strides, getattr(torch, spec.dtype.name))


def _cpu_allocator(spec: Spec) -> Callable[[], Array]:
    return partial(torch.empty, spec.shape, dtype=getattr(torch, spec.dtype.name), device="cpu")


def _as_numpy(tensor: Array) -> HostArray:
    """A view of the tensor's memory.

    Tensor.numpy would stop the storage from being resized, and FSDP frees weights by resizing it.
    """
    spec = Spec(tuple(tensor.shape), as_dtype(tensor.dtype), tensor.stride())
    return array_at(tensor.data_ptr(), spec)


def _from_numpy(array: HostArray) -> Array:
    bits = torch.from_numpy(array.view(dtypes.BITS[array.itemsize].numpy))
    return bits.view(getattr(torch, array.dtype.name))


KIND = TorchKind()
