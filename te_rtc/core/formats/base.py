"""What every format has."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, ClassVar, Literal, NamedTuple, Self, TypeAlias

import numpy as np

from te_rtc.core import dtypes
from te_rtc.core.dtypes import DType
from te_rtc.core.formats import numerics
from te_rtc.core.formats.gemm_mode import GemmMode
from te_rtc.core.formats.scale_layout import ScaleLayout, ScaleOrder
from te_rtc.core.formats.window import Window
from te_rtc.core.spec import HostArray, Shape

Layout: TypeAlias = Literal["rowwise", "colwise", "both"]

_NAN = np.uint32(0x7FFFFFFF).view(np.float32)  # the one that the GPU makes
_interned: dict[tuple[Any, ...], Any] = {}


class Scaling(Enum):
    """The kernels' policies, as in cuda_src/scaling/rules.cuh."""

    NONE = auto()
    DELAYED = auto()
    RECAST = auto()
    CURRENT = auto()
    MXFP8 = auto()
    BLOCK = auto()
    CORRECTION = auto()
    LINE = auto()
    LINE_AMAX = auto()
    NVFP4 = auto()
    ROTATED_AMAX = auto()


class Scale(NamedTuple):
    factor: HostArray  # what values are multiplied by
    inverse: HostArray  # in the type that is stored


class Cast(NamedTuple):
    """One copy of a matrix, as it is stored."""

    data: HostArray
    scale_inv: HostArray
    amax: HostArray | None = None  # of a copy that was rotated


@dataclass(frozen=True, eq=False)
class QuantFormat(ABC):
    """A quantizer without its arrays: what operators take.

    Make one with `of`: equal formats are then one object, and a warm call hashes its identity.
    """

    dtype: DType = dtypes.e4m3
    layout: Layout = "rowwise"
    block: tuple[int, int] | None = None  # the rows and columns under one rowwise scale
    power_of_two: bool = False
    epsilon: float = 0.0  # the least amax
    scales: ScaleOrder = "logical"
    keeps_nonfinite: bool = False  # whether an infinite amax makes the inverse scale NaN
    window: Window | None = None  # of a given scale that the GPU verifies, and may replace

    policy: ClassVar[Scaling]
    transposes: ClassVar[bool] = True  # whether colwise data is stored transposed
    packing: ClassVar[int] = 1  # values to an element of the data
    takes_scale: ClassVar[bool] = False  # whether the caller gives the scale
    measures_first: ClassVar[bool] = False  # whether a pass for amax precedes the cast
    # Whether a norm rounds its result to its own type before this cast, as Transformer Engine's do.
    norm_rounds: ClassVar[bool] = True

    @classmethod
    def of(cls, *args: Any, **options: Any) -> Self:
        made = cls(*args, **options)
        found: Self = _interned.setdefault((cls, *vars(made).values()), made)
        return found

    def but(self, **changes: Any) -> Self:
        return self.of(**vars(self) | changes)

    def __reduce__(self) -> tuple[Any, ...]:
        return self.of, tuple(vars(self).values())  # so that a copy is the same object

    @property
    def rowwise(self) -> bool:
        return self.layout != "colwise"

    @property
    def colwise(self) -> bool:
        return self.layout != "rowwise"

    @property
    def swizzled(self) -> bool:
        return self.scales == "swizzled"

    @property
    def has_amax(self) -> bool:
        """Whether its scales follow from the amax of the whole tensor, or are checked by it."""
        return self.block is None

    @property
    def rotates(self) -> bool:
        """Whether the colwise copy is of rotated values, which have an amax of their own."""
        return False

    @property
    def rounding_seed(self) -> int | None:
        """The seed of stochastic rounding, or None if values round to nearest."""
        return None

    def data_shape(self, shape: Shape, split: int, colwise: bool) -> Shape:
        """The shape of one copy's data, if the rows are shape[:split].

        Raises if the format cannot hold values of this shape.
        """
        return shape[split:] + shape[:split] if colwise and self.transposes else shape

    @property
    @abstractmethod
    def gemm_mode(self) -> GemmMode | None:
        """How cuBLASLt takes an operand whose blocks run along k.

        It is None for a single scale, which any FP8 GEMM takes.
        """

    @abstractmethod
    def scale_layout(self, rows: int, cols: int, colwise: bool) -> ScaleLayout | None:
        """The layout of one copy's scales, or None if one float32 scales the whole tensor."""

    @abstractmethod
    def scale_for(self, amax: HostArray, held: DType, given: HostArray | None) -> Scale:
        """The reference's rule, for the amax of the tensor or of each block.

        `held` is the type of a block's values, and `given` the caller's scale.
        """

    def cast(
        self,
        matrix: HostArray,
        colwise: bool,
        held: DType,
        given: HostArray | None,
        amax: HostArray,
    ) -> Cast:
        """The reference, for a float32 matrix. `amax` is that of the whole tensor."""
        if layout := self.scale_layout(len(matrix), matrix.shape[1], colwise):
            matrix = matrix.astype(held.numpy).astype(np.float32)
            factor, inverse = self.scale_for(numerics.block_amax(matrix, layout.block), held, given)
            factor = numerics.spread(factor, layout.block, matrix.shape)
            inverse = layout.store(inverse)
        else:
            factor, inverse = self.scale_for(amax, held, given)
        data = numerics.saturate(matrix * factor, self.dtype)
        return Cast(data.T if colwise and self.transposes else data, inverse)

    def _to_fit(self, amax: HostArray, cap: float) -> Scale:
        """Maps amax to FP8's largest value. Zero and infinity give 1; overflow gives `cap`."""
        amax = np.maximum(amax, np.float32(self.epsilon))
        usable = (amax > 0) & np.isfinite(amax)
        factor = np.where(usable, np.float32(self.dtype.max) / amax, np.float32(1))
        factor = np.where(np.isinf(factor), np.float32(cap), factor)
        if self.power_of_two:
            factor = np.ldexp(np.float32(0.5), np.frexp(factor)[1])
        return self._with_inverse(factor, amax)

    def _with_inverse(self, factor: HostArray, amax: HostArray) -> Scale:
        return Scale(factor, np.where(np.isinf(amax) & self.keeps_nonfinite, _NAN, 1 / factor))
