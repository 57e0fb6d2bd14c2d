"""Arrays of any other library, as views: CuPy's of GPU memory, NumPy's of host memory."""

from types import ModuleType, SimpleNamespace

import numpy as np

from te_rtc.core.errors import SetupError
from te_rtc.core.quantizers import Array
from te_rtc.core.spec import HostArray
from te_rtc.interop import dlpack


def adopt(name: str, array: object) -> Array:
    """A view of `array`, with no copy. On a GPU it is ready for CuPy's current stream."""
    if hasattr(array, "__dlpack__") and hasattr(array, "__dlpack_device__"):
        device_type, ordinal = array.__dlpack_device__()
        if device_type in dlpack.GPU_MEMORY:
            return _cupy(name).from_dlpack(name, array, ordinal)
        if device_type in dlpack.HOST_MEMORY:
            return _numpy_view(dlpack.borrow(name, array, None))
        raise TypeError(
            f"{name} is on DLPack's device type {int(device_type)}; use CUDA or host memory"
        )
    if interface := getattr(array, "__cuda_array_interface__", None):
        return _cupy(name).from_interface(name, array, interface)
    raise TypeError(
        f"{name} is of type {type(array).__name__}; use an array of CuPy, PyTorch, JAX or NumPy, "
        "or one with __dlpack__ or __cuda_array_interface__"
    )


def _cupy(name: str) -> ModuleType:
    try:
        from te_rtc.interop import cupy
    except ImportError as error:
        raise SetupError(
            f"{name} is a GPU array whose results need CuPy ({error}); "
            "install te-rtc[cu12] or te-rtc[cu13]"
        ) from error
    return cupy


def _numpy_view(memory: dlpack.Borrowed) -> HostArray:
    if 0 in memory.shape:  # its address may be null, which NumPy refuses
        return np.empty(memory.shape, memory.dtype.numpy)
    interface = {
        "version": 3,
        "data": (memory.address, not memory.writable),
        "shape": memory.shape,
        "strides": memory.strides,
        "typestr": f"u{memory.dtype.size}",
    }
    base = SimpleNamespace(__array_interface__=interface, owner=memory.owner)
    return np.asarray(base).view(memory.dtype.numpy)
