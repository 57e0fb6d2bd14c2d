"""Arrays that live on an emulated GPU: the public API runs its kernels' text on them."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from te_rtc.core.dtypes import as_dtype
from te_rtc.core.gpu import Gpu
from te_rtc.core.spec import VECTOR_BYTES, Spec
from te_rtc.interop import dispatch
from te_rtc.interop.kind import Kind
from tests.emulator.machine import run_plan


@dataclass(frozen=True, eq=False)
class EmulatedArray:
    """Has what the arrays of all frameworks have: a shape, a dtype and views."""

    host: np.ndarray
    gpu: Gpu

    shape = property(lambda self: self.host.shape)
    ndim = property(lambda self: self.host.ndim)
    dtype = property(lambda self: self.host.dtype)
    T = property(lambda self: EmulatedArray(self.host.T, self.gpu))

    def __len__(self):
        return len(self.host)

    def __getitem__(self, index):
        return EmulatedArray(np.asarray(self.host[index]), self.gpu)

    def __setitem__(self, index, value):
        self.host[index] = getattr(value, "host", value)

    def reshape(self, *shape):
        return EmulatedArray(self.host.reshape(*shape), self.gpu)


class EmulatedKind(Kind):
    name = "emulated"

    def inspect(self, array):
        host, address = array.host, array.host.ctypes.data
        return (self, host.shape, host.strides, host.dtype, address % VECTOR_BYTES), address

    def describe(self, name, array):
        host, dtype = array.host, as_dtype(array.dtype, f"the dtype of {name}")
        strides = [stride // dtype.size for stride in host.strides]
        return Spec.of(host.shape, dtype, strides, host.ctypes.data), 0

    def prepare(self, call):
        plan_for = cache(call.plan)

        def run(arrays, addresses):
            (gpu,) = {array.gpu for array in arrays.values()}
            hosts = {name: array.host for name, array in arrays.items()}
            results = run_plan(plan_for(gpu), gpu, hosts, call.outputs)
            arrays.update({name: EmulatedArray(results[name], gpu) for name in call.fresh})

        return run


dispatch.register(EmulatedArray, EmulatedKind())
