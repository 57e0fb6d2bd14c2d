"""NumPy arrays, with ml_dtypes for the narrow floats."""

from collections.abc import Hashable

import numpy as np

from te_rtc.core.quantizers import Array
from te_rtc.core.spec import Spec
from te_rtc.interop.host import host_runner
from te_rtc.interop.kind import Call, Device, Kind, Runner, dtype_of


class NumpyKind(Kind):
    name = "NumPy"

    def inspect(self, array: Array) -> tuple[Hashable, int]:
        layout = array.shape, array.strides, array.dtype
        signature = array.__class__, layout, array.flags.writeable  # a subclass may be refused
        return signature, array.ctypes.data

    def describe(self, name: str, array: Array) -> tuple[Spec, Device]:
        if isinstance(array, np.ma.MaskedArray):
            raise TypeError(f"{name} is a masked array; use a plain one, such as its .filled(0)")
        dtype = dtype_of(name, array.dtype)
        return Spec.of(array.shape, dtype, [s // dtype.size for s in array.strides], 0), None

    def writable(self, array: Array) -> bool:
        return bool(array.flags.writeable)

    def prepare(self, call: Call) -> Runner:
        return host_runner(call, np.asarray, np.asarray)


KIND = NumpyKind()
