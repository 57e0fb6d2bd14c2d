"""One copy of an NVFP4 matrix, for the operators that read one."""

from dataclasses import dataclass

from te_rtc.core import dtypes
from te_rtc.core.dtypes import DType
from te_rtc.core.formats import QuantFormat, e2m1, numerics
from te_rtc.core.gpu import WARP, Gpu
from te_rtc.core.kernel import Kernel
from te_rtc.core.plan import Launch, Plan, i32, i64
from te_rtc.core.pointer import Pointer
from te_rtc.core.quantizers import Array, Quantized
from te_rtc.core.spec import Buffer, HostArray, Shape, ceil_div, require_dtype, require_scalar
from te_rtc.ops.cast.inverse_scales import InverseScales
from te_rtc.ops.matrix import Matrix, as_matrix, split_at
from te_rtc.ops.scaling import grid_argument
from te_rtc.ops.tile import copy

_WORD = 4  # bytes


@dataclass(frozen=True)
class UnpackConfig:
    """Cfg of cuda_src/nvfp4/unpack.cu."""

    output: DType
    swizzled: bool
    unrotates: bool
    warps: int = 4
    warp_rows: int = 8


def amax_for(name: str, q: Quantized, fmt: QuantFormat | None, colwise: bool) -> Array | None:
    """The amax that one copy's values depend on, if they do."""
    if fmt is None or fmt.packing == 1:
        return None
    part = "colwise_amax" if colwise and fmt.rotates else "amax"
    if (amax := getattr(q, part)) is None:
        raise ValueError(f"{name} has no {part}; te.NVFP4 takes the tensor's scale from it")
    return amax


@dataclass(frozen=True)
class Packed:
    """Shapes are as stored, so that blocks run along the last axis."""

    data: Buffer
    scales: InverseScales
    amax: Buffer
    shape: Shape  # of the values
    split: int
    rotated: bool

    @staticmethod
    def of(
        data: Buffer,
        scales: Buffer,
        amax: Buffer,
        fmt: QuantFormat,
        flatten_axis: int,
        colwise: bool,
    ) -> "Packed":
        require_dtype(data.name, data, (dtypes.uint8,))
        if data.ndim <= colwise or data.shape[-1] * fmt.packing % e2m1.BLOCK:
            raise ValueError(
                f"{data.name} has shape {data.shape}; te.NVFP4 needs {'rows of ' * colwise}whole "
                "blocks, of 8 bytes each, along the last axis"
            )
        shape = *data.shape[:-1], data.shape[-1] * fmt.packing
        split = len(shape) - 1 if colwise else split_at(flatten_axis, shape)
        inverse = InverseScales.of(scales, fmt, shape, split, colwise)
        inverse.check(data.shape)
        require_scalar(amax.name, amax)
        return Packed(data, inverse, amax, shape, split, colwise and fmt.rotates)

    @property
    def bytes(self) -> Matrix:
        return as_matrix(self.data, self.split)

    def values(self, data: HostArray, scales: HostArray, amax: HostArray) -> HostArray:
        """The float32 matrix, with any rotation undone."""
        rows, cols = numerics.matrix_shape(self.shape, self.split)
        factors = self.scales.factors(scales) * e2m1.tensor_scale(amax)
        matrix: HostArray = e2m1.unpack(data).reshape(rows, cols) * factors
        if self.rotated:
            matrix = e2m1.unrotate(matrix.reshape(rows, cols // e2m1.BLOCK, e2m1.BLOCK))
        return matrix.reshape(rows, cols)

    def unpacked(self, gpu: Gpu, name: str, dtype: DType, **options: bool) -> tuple[Buffer, Plan]:
        """`unpack`, into scratch."""
        wide = Buffer(self.shape, dtype, name=name)
        return wide, Plan(scratch={name: wide}) + self.unpack(gpu, wide.pointer, dtype, **options)

    def unpack(
        self, gpu: Gpu, result: Pointer, dtype: DType, scaled: bool = True, unrotated: bool = True
    ) -> Plan:
        """Writes the dense matrix. Unless the tensor's scale is applied, 16 bits are exact."""
        source, plan = self.bytes, Plan()
        if 0 in self.shape:
            return plan
        if source.pitch is None or source.row_align < _WORD:
            dense = Buffer((source.rows, source.cols), dtypes.uint8, name="aligned_bytes")
            plan = Plan(scratch={dense.name: dense}) + copy(gpu, source, as_matrix(dense))
            source = as_matrix(dense)
        grid, words = self.scales.grid(), source.cols // _WORD
        config = UnpackConfig(dtype, grid.strides is None, self.rotated and unrotated)
        across, down = (
            ceil_div(words, WARP),
            ceil_div(source.rows, config.warps * config.warp_rows),
        )
        args = (
            source.pointer,
            *map(i64, (source.rows, words, source.row_axes[0].stride // _WORD)),
            i32(across),
            grid_argument(grid),
            self.amax.pointer if scaled else None,
            result,
        )
        kernel = Kernel("nvfp4/unpack.cu", "unpack", config)
        return plan + Plan((Launch(kernel, down * across, config.warps * WARP, args),))
