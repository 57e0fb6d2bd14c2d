"""NVFP4: E2M1 values, an E4M3 scale for each 16 of them, and one more scale for the tensor."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Self

import numpy as np

from te_rtc.core import dtypes
from te_rtc.core.dtypes import DType, bfloat16, e4m3
from te_rtc.core.errors import require_bool, require_choice, require_int
from te_rtc.core.formats import e2m1, numerics
from te_rtc.core.formats.base import Cast, QuantFormat, Scale, Scaling
from te_rtc.core.formats.e2m1 import BLOCK
from te_rtc.core.formats.gemm_mode import GemmMode
from te_rtc.core.formats.quantizer import Quantizer
from te_rtc.core.formats.scale_layout import ATOM, ScaleLayout, ScaleOrder
from te_rtc.core.gpu import GemmFeature
from te_rtc.core.spec import HostArray, Shape, round_up

_ROW, _SQUARE = (1, BLOCK), (BLOCK, BLOCK)
_MODE = GemmMode(
    "VEC16_UE4M3", GemmFeature.NVFP4_SCALES, _ROW, padding=ATOM, swizzled=True, k_multiple=32
)


@dataclass(frozen=True, eq=False)
class Nvfp4Format(QuantFormat):
    """The format of te.NVFP4. Its `dtype` is uint8, and each byte holds two values."""

    hadamard: bool = False
    seed: int | None = None

    policy = Scaling.NVFP4
    packing = 2
    measures_first = True

    @property
    def has_amax(self) -> bool:
        return True

    @property
    def rotates(self) -> bool:
        return self.hadamard and self.colwise

    @property
    def rounding_seed(self) -> int | None:
        return self.seed

    @property
    def gemm_mode(self) -> GemmMode:
        return _MODE

    def data_shape(self, shape: Shape, split: int, colwise: bool) -> Shape:
        """Rows may be of any number, so the colwise copy merges them, and pads them to blocks."""
        if not shape or shape[-1] % BLOCK:
            raise ValueError(
                f"the values have shape {shape}; te.NVFP4 needs the last axis to be a multiple "
                f"of {BLOCK}, so pad it"
            )
        if colwise:
            rows, _ = numerics.matrix_shape(shape, split)
            return *shape[split:], round_up(rows, BLOCK) // self.packing
        return *shape[:-1], shape[-1] // self.packing

    def scale_layout(self, rows: int, cols: int, colwise: bool) -> ScaleLayout:
        """A square's scale is stored for each of its lines, so readers see only 1 x 16 blocks."""
        padding = (1, 1) if self.scales == "logical" else ATOM
        block = _ROW[::-1] if colwise else _ROW
        return ScaleLayout(rows, cols, block, e4m3, self.scales, padding, transposed=colwise)

    def scale_for(self, amax: HostArray, held: DType, given: HostArray | None) -> Scale:
        """`given` is the tensor's scale. E2M1 has no NaN, so the block's scale stands for one."""
        assert given is not None
        ideal = amax / np.float32(dtypes.e2m1.max) / given
        inverse = numerics.saturate(np.where(np.isinf(amax) | np.isinf(given), np.nan, ideal), e4m3)
        return Scale(1 / given / inverse.astype(np.float32), inverse)

    def cast(
        self,
        matrix: HostArray,
        colwise: bool,
        held: DType,
        given: HostArray | None,
        amax: HostArray,
    ) -> Cast:
        layout = self.scale_layout(len(matrix), matrix.shape[1], colwise)
        lines = _rounded(matrix.T if colwise else matrix, held)
        count, length = lines.shape
        padded = np.pad(lines, [(0, -count % BLOCK), (0, -length % BLOCK)])
        blocks = padded.reshape(len(padded), padded.shape[1] // BLOCK, BLOCK)
        amax = _rounded(amax, held)
        if colwise and self.hadamard:
            blocks = _rounded(e2m1.rotate(blocks), bfloat16)
            amax = numerics.amax(blocks)
        largest = np.abs(blocks).max(-1)
        if self.block == _SQUARE:
            squares = largest.reshape(len(largest) // BLOCK, BLOCK, largest.shape[1])
            largest = squares.max(1).repeat(BLOCK, 0)
        scale = e2m1.tensor_scale(amax)
        factor, inverse = self.scale_for(largest[:count], held, scale)
        if self.seed is None:
            codes = e2m1.nearest(blocks[:count] * factor[..., None])
        else:
            codes = e2m1.stochastic(blocks[:count], factor[..., None], scale, self.seed)
        codes[~np.isfinite(factor)] = 0  # under a scale of 0 or NaN
        stored = layout.store(inverse.T if colwise else inverse)
        return Cast(e2m1.pack(codes), stored, amax if colwise and self.hadamard else None)


def _rounded(values: HostArray, dtype: DType) -> HostArray:
    return values.astype(dtype.numpy).astype(np.float32)


@dataclass(frozen=True)
class NVFP4(Quantizer):
    """E2M1 values, two to a uint8, with an E4M3 scale for each 1 x 16 or 16 x 16 block.

    A value is data * scale_inv * amax / 2688. The last axis must be a multiple of 16. The colwise
    copy is the cast of the transposed matrix, whose rows are padded with zeros to a multiple of 16.

    `scales` is as in te.MXFP8. `hadamard` rotates each block of the colwise copy by the random
    Hadamard transform, and that copy then has its own `colwise_amax`. `stochastic_rounding` draws
    from `seed` and the values themselves, so it has no state, and equal calls give equal bytes.
    """

    shape: tuple[int, int] = _ROW
    _: KW_ONLY
    dtype: Any = field(default="e2m1", init=False, repr=False)
    scales: ScaleOrder = "logical"
    hadamard: bool = False
    stochastic_rounding: bool = False
    seed: int = 0

    def _resolve_dtype(self) -> DType:
        return dtypes.uint8

    def _make_format(self, **common: Any) -> QuantFormat:
        shape: Any = tuple(self.shape) if isinstance(self.shape, list) else self.shape
        require_choice("shape", shape, (_ROW, _SQUARE))
        require_choice("scales", self.scales, ("logical", "padded", "swizzled"))
        require_bool("hadamard", self.hadamard)
        require_bool("stochastic_rounding", self.stochastic_rounding)
        require_int("seed", self.seed)
        if not 0 <= self.seed < 1 << 63:
            raise ValueError(f"seed is {self.seed}; use an integer from 0 to 2**63 - 1")
        if self.seed and not self.stochastic_rounding:
            raise ValueError(f"seed is {self.seed}; it needs stochastic_rounding=True")
        if self.hadamard and (self.layout == "rowwise" or shape == _SQUARE):
            raise ValueError(
                f"hadamard is True, with layout {self.layout!r} and shape {shape}; it rotates the "
                f"blocks of the colwise copy, so use layout 'colwise' or 'both', and shape {_ROW}"
            )
        object.__setattr__(self, "shape", tuple(map(int, shape)))
        return Nvfp4Format.of(
            **common,
            block=self.shape,
            scales=self.scales,
            hadamard=self.hadamard,
            seed=int(self.seed) if self.stochastic_rounding else None,
        )

    def _knowing(self, amax: Any) -> Self:
        """The amax of the values says nothing of that of their rotation."""
        return self if self.hadamard else super()._knowing(amax)
