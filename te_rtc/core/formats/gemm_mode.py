"""How cuBLASLt takes an operand with block scales."""

from dataclasses import dataclass

from te_rtc.core.gpu import GemmFeature
from te_rtc.core.spec import ceil_div, round_up


@dataclass(frozen=True)
class GemmMode:
    """Two operands are multiplied in FP8 if their modes have one `feature`, and the GPU has it."""

    name: str  # of cublasLtMatmulMatrixScale_t
    feature: GemmFeature
    block: tuple[int, int]  # the rows, and the values of k, under one scale
    padding: tuple[int, int] = (1, 1)  # what the scales' rows and blocks along k are multiples of
    k_first: bool = False  # whether the scales are stored with k as their outer axis
    swizzled: bool = False
    m_multiple: int = 1
    k_multiple: int | None = None  # if it is more than alignment needs
    strided_k: GemmFeature | None = None  # with which the data may be stored with k strided
    beside_itself: "GemmMode | None" = None  # the first operand's, if both cannot have this mode

    def scale_shape(self, rows: int, k: int) -> tuple[int, int]:
        """The shape of the dense array in which cuBLASLt finds the scales."""
        down, along = map(round_up, map(ceil_div, (rows, k), self.block), self.padding)
        return (along, down) if self.k_first else (down, along)
