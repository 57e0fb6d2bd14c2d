"""Finds the GPUs, and tells a machine that has none from one that only lacks a package."""

import ctypes

from te_rtc.core.errors import SetupError
from te_rtc.runtime import bindings, devices


def driver_major() -> int | None:
    """The major CUDA version of a driver that has a GPU. Asked directly: needs no package."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    if cuda.cuInit(0) or cuda.cuDriverGetVersion(ctypes.byref(version)):
        return None
    return version.value // 1000


def install_advice() -> str:
    return bindings.install_advice(driver_major())


def gpus() -> list[devices.Device]:
    count = devices.count()
    if not count and driver_major():
        raise SetupError(f"there is a GPU, but cuda-bindings is not usable; {install_advice()}")
    return [devices.get(ordinal) for ordinal in range(count)]
