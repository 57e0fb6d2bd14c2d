"""Where a test body runs. A backend moves NumPy arrays to its own kind of array and back.

def test_transpose(backend):
    x = np.arange(6, dtype="float32").reshape(2, 3)
    np.testing.assert_array_equal(backend.get(te.transpose(backend.put(x))), x.T)
"""

import ctypes
from contextlib import nullcontext
from dataclasses import dataclass, replace

import numpy as np
import pytest
from numpy.lib.array_utils import byte_bounds

from te_rtc.core.gpu import ARCHITECTURES


@dataclass(frozen=True)
class Placed:
    """An array as a view of a private copy of its base buffer."""

    buffer: np.ndarray  # bytes
    offset: int  # of the element with the lowest address, in bytes
    strides: tuple[int, ...]  # in bytes, none negative
    flips: tuple  # the index that restores the signs

    @staticmethod
    def of(array):
        base = link = array
        while (link := getattr(link, "base", None)) is not None:
            base = link if isinstance(link, np.ndarray) else base
        low, high = byte_bounds(base) if array.size else (0, 0)
        buffer = np.zeros(high - low + 16 - (high - low) % 16, np.uint8)
        ctypes.memmove(buffer.ctypes.data, low, high - low)
        return Placed(
            buffer,
            byte_bounds(array)[0] - low if array.size else 0,
            tuple(abs(stride) for stride in array.strides),
            (*(slice(None, None, -1 if stride < 0 else 1) for stride in array.strides), ...),
        )


def clone(array):
    """A copy with the same strides and the same offset in its buffer."""
    at = Placed.of(array)
    return np.ndarray(array.shape, array.dtype, at.buffer, at.offset, at.strides)[at.flips]


def _is_extension(dtype):
    return dtype.type.__module__ == "ml_dtypes"


@dataclass(frozen=True)
class Backend:
    name: str
    on_gpu: bool = False
    forced: int | None = None  # the capability whose path runs on the card

    library = "numpy"  # whose arrays these are
    mutable = True  # whether they can be given as `out`
    keeps_strides = True  # and offsets
    keeps_negative_strides = True

    def __repr__(self):
        return self.name

    @property
    def runs_kernels(self):
        return self.on_gpu

    @property
    def capability(self):
        """The compute capability that plans are made for. None for the reference."""
        from te_rtc.runtime import devices

        return (self.forced or devices.get(0).gpu.capability) if self.on_gpu else None

    def with_sms(self, sms):
        """The emulator with another number of SMs. Other backends stay as they are."""
        return self

    def missing(self):
        """Why the library cannot use the GPU, or None if it can."""

    def usable(self):
        """This backend. Skips the test if its library is absent, or cannot use the GPU."""
        if self.library != "emulator":
            pytest.importorskip(self.library, reason=f"{self.library} is not installed")
        if self.on_gpu and (reason := self.missing()):
            pytest.skip(reason)
        return self

    def activate(self):
        from te_rtc.interop import dispatch

        return dispatch.forced_capability(self.forced) if self.forced else nullcontext()

    def put(self, array):
        """A copy of `array` in this backend's kind, laid out the same where the kind allows."""
        return None if array is None else self._put(np.asarray(array))

    def get(self, array):
        """A NumPy copy of one of this backend's arrays. Any other kind is an error."""
        return None if array is None else np.array(self._get(array), order="C")

    def _put(self, array):
        return clone(array)

    def _get(self, array):
        assert type(array) is np.ndarray, f"{self} got a {type(array)}"
        return array


@dataclass(frozen=True, repr=False)
class Emulated(Backend):
    """The kernels' own text, run on the CPU by tests/emulator."""

    sms: int = 2  # few, so that small inputs reach the loops over tiles

    library = "emulator"
    runs_kernels = True

    @property
    def capability(self):
        return self.forced

    def with_sms(self, sms):
        return replace(self, sms=sms)

    def activate(self):
        return nullcontext()

    def _put(self, array):
        from tests.emulator.kind import EmulatedArray

        return EmulatedArray(clone(array), replace(ARCHITECTURES[self.forced], sms=self.sms))

    def _get(self, array):
        return array.host


class Torch(Backend):
    library = "torch"
    keeps_negative_strides = False

    def missing(self):
        import torch

        return None if torch.cuda.is_available() else "PyTorch is not built for CUDA"

    def _put(self, array):
        import torch

        if any(stride < 0 for stride in array.strides):
            array = array.copy()
        at, size = Placed.of(array), array.itemsize
        flat = torch.from_numpy(at.buffer).to("cuda" if self.on_gpu else "cpu", copy=True)
        strides = [stride // size for stride in at.strides]
        typed = flat.view(getattr(torch, array.dtype.name))
        return typed.as_strided(array.shape, strides, at.offset // size)

    def _get(self, array):
        import torch

        assert array.is_cuda == self.on_gpu, f"{self} got a tensor on {array.device}"
        dtype = np.dtype(str(array.dtype).removeprefix("torch."))
        array = array.detach()
        if _is_extension(dtype):
            array = array.view(getattr(torch, f"int{8 * dtype.itemsize}"))
        return array.cpu().numpy().view(dtype)


class Jax(Backend):
    library = "jax"
    mutable = False
    keeps_strides = False
    keeps_negative_strides = False

    @property
    def device(self):
        import jax

        return jax.devices("gpu" if self.on_gpu else "cpu")[0]

    def missing(self):
        import jax

        return None if jax.default_backend() == "gpu" else "JAX has no CUDA plugin"

    def _put(self, array):
        import jax

        return jax.device_put(array.copy(), self.device)

    def _get(self, array):
        assert array.devices() == {self.device}, f"{self} got an array on {array.devices()}"
        return array


class Cupy(Backend):
    library = "cupy"

    def _put(self, array):
        import cupy

        from te_rtc.interop.cupy import Fp8Array

        at, fp8 = Placed.of(array), array.dtype.name.startswith("float8")
        dtype = np.uint8 if fp8 else array.dtype
        if array.size:
            start = cupy.asarray(at.buffer).data + at.offset
            view = cupy.ndarray(array.shape, dtype, start, at.strides)[at.flips]
        else:
            view = cupy.empty(array.shape, dtype)
        return Fp8Array(view, array.dtype.name) if fp8 else view

    def _get(self, array):
        import cupy

        from te_rtc.interop.cupy import Fp8Array

        stored = array.bytes if isinstance(array, Fp8Array) else array
        assert isinstance(stored, cupy.ndarray), f"{self} got a {type(array)}"
        if _is_extension(stored.dtype):
            stored = stored.view(f"u{stored.itemsize}")
        return stored.get().view(array.dtype)


def emulated(capability):
    return Emulated(f"cpu-{capability}", forced=capability)


def forced(capability):
    return Torch(f"gpu-torch-{capability}", on_gpu=True, forced=capability)


REFERENCES = (Backend("reference-numpy"), Torch("reference-torch"), Jax("reference-jax"))
GPU_TORCH = Torch("gpu-torch", on_gpu=True)
GPUS = (GPU_TORCH, Cupy("gpu-cupy", on_gpu=True), Jax("gpu-jax", on_gpu=True))
