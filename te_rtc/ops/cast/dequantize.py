"""FP8 data times its inverse scales."""

import math
from dataclasses import dataclass

import numpy as np

from te_rtc.core import dtypes
from te_rtc.core.gpu import Gpu
from te_rtc.core.plan import Plan
from te_rtc.core.pointer import Pointer
from te_rtc.core.quantizers import Recipe
from te_rtc.core.spec import (
    HostArrays,
    Shape,
    Spec,
    Specs,
    require_dtype,
    require_scalar,
    require_shape,
)
from te_rtc.ops.cast import numerics
from te_rtc.ops.cast.scale_layout import ScaleLayout
from te_rtc.ops.matrix import Matrix, split_at
from te_rtc.ops.scaling import ScaleGrid
from te_rtc.ops.tile import TileJob, Values, plan_job

_WHOLE_TENSOR = (128, 128)  # any block will do for a grid whose strides are 0


@dataclass(frozen=True)
class Dequantize:
    """Reads `data` and `scale_inv`, or with `colwise` their colwise namesakes; writes `x`."""

    recipe: Recipe | None  # None stands for tensor scaling
    flatten_axis: int
    colwise: bool
    dtype: object

    @property
    def _names(self) -> tuple[str, str]:
        return ("colwise_data", "colwise_scale_inv") if self.colwise else ("data", "scale_inv")

    @property
    def _transposed(self) -> bool:
        return self.colwise and (self.recipe is None or self.recipe.transposes)

    def _stored_split(self, shape: Shape) -> int:
        split = split_at(self.flatten_axis, shape)
        return len(shape) - split if self._transposed else split

    def _layout(self, shape: Shape) -> ScaleLayout | None:
        """Of the matrix as it is stored: a transposed copy is the transpose's rowwise one."""
        if self.recipe is None or self.recipe.block is None:
            return None
        split = self._stored_split(shape)
        rows, cols = math.prod(shape[:split]), math.prod(shape[split:])
        return ScaleLayout(self.recipe, rows, cols, self.colwise and not self._transposed)

    def _result(self, shape: Shape) -> Spec:
        turn = self._stored_split(shape) * self._transposed
        return Spec(
            shape[turn:] + shape[:turn], dtypes.as_dtype(self.dtype, "dtype", dtypes.FLOATS)
        )

    def outputs(self, args: Specs) -> Specs:
        data_name, scale_name = self._names
        data, scale = args[data_name], args[scale_name]
        require_dtype(data_name, data, dtypes.FP8)
        if layout := self._layout(data.shape):
            wanted, order = layout.spec, layout.recipe.scales
            as_bytes = (dtypes.uint8,) if wanted.dtype is dtypes.e8m0 else ()
            require_dtype(scale_name, scale, (wanted.dtype, *as_bytes))
            blocks = f"{layout.block[0]} x {layout.block[1]} blocks with {order} scales"
            require_shape(
                scale_name, scale, wanted.shape, f"data of shape {data.shape} in {blocks}"
            )
            if order == "swizzled" and scale.strided:
                raise ValueError(f"{scale_name} is strided; swizzled scales must be contiguous")
        else:
            require_scalar(scale_name, scale)
        return {"x": self._result(data.shape)}

    def reference(self, args: HostArrays) -> HostArrays:
        data, inverse = (args[name] for name in self._names)
        split, result = self._stored_split(data.shape), self._result(data.shape)
        matrix = data.astype(np.float32).reshape(
            math.prod(data.shape[:split]), math.prod(data.shape[split:])
        )
        if layout := self._layout(data.shape):
            grid = layout.load(inverse).view(layout.spec.dtype.numpy).astype(np.float32)
            matrix = matrix * numerics.spread(grid, layout.block, matrix.shape)
        else:
            matrix = matrix * inverse.reshape(())
        x = matrix.T if self._transposed else matrix
        return {"x": x.astype(result.dtype.numpy).reshape(result.shape)}

    def plan(self, gpu: Gpu, args: Specs) -> Plan:
        data_name, scale_name = self._names
        data = args[data_name]
        source = Matrix.of(data_name, data, self._stored_split(data.shape))
        if layout := self._layout(data.shape):
            grid, stored = layout.addressed(scale_name, args[scale_name]), layout.spec.dtype
        else:
            grid = ScaleGrid(Pointer(scale_name), _WHOLE_TENSOR, (1, 1), (0, 0))
            stored = dtypes.float32
        swizzled = str(grid.strides is None).lower()
        transform = f"Rescale<{stored.cuda}, {grid.block[0]}, {grid.block[1]}, {swizzled}>"
        dtype, shape = self._result(data.shape).dtype, (source.rows, source.cols)
        job = TileJob(
            Values((source,), transform),
            rowwise=None if self._transposed else Matrix.dense("x", dtype, *shape),
            colwise=Matrix.dense("x", dtype, *shape[::-1]) if self._transposed else None,
            rowwise_scales=grid,
        )
        return plan_job(gpu, job)
