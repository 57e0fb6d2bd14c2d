"""The transpose of any 1-, 2- or 4-byte type, bit for bit."""

from dataclasses import dataclass

from te_rtc.core import dtypes
from te_rtc.core.gpu import Gpu
from te_rtc.core.plan import Plan
from te_rtc.core.spec import HostArrays, Spec, Specs, require_dtype
from te_rtc.ops.matrix import Matrix, split_at
from te_rtc.ops.tile import copy

_DTYPES = tuple(dtype for dtype in dtypes.ALL if dtype.size <= 4)


@dataclass(frozen=True)
class Transpose:
    flatten_axis: int = -1

    def outputs(self, args: Specs) -> Specs:
        x = args["x"]
        require_dtype("x", x, _DTYPES)
        split = split_at(self.flatten_axis, x.shape)
        return {"xt": Spec(x.shape[split:] + x.shape[:split], x.dtype)}

    def reference(self, args: HostArrays) -> HostArrays:
        x = args["x"]
        split = split_at(self.flatten_axis, x.shape)
        return {"xt": x.transpose((*range(split, x.ndim), *range(split)))}

    def plan(self, gpu: Gpu, args: Specs) -> Plan:
        x = Matrix.of("x", args["x"], split_at(self.flatten_axis, args["x"].shape))
        return copy(gpu, x, Matrix.dense("xt", x.dtype, x.cols, x.rows), transposed=True)
