"""The tile kernel's compile-time configuration. It never depends on the number of rows."""

import re
from dataclasses import dataclass, replace
from enum import Enum, auto

from te_rtc.core.dtypes import DType
from te_rtc.core.formats import Scaling
from te_rtc.core.kernel import CudaType

PATCH_COLS = 8


class Load(Enum):
    TMA = auto()
    ALIGNED = auto()
    SHIFTED = auto()
    GATHERED = auto()
    INDEXED = auto()


class Store(Enum):
    NONE = auto()
    DIRECT = auto()
    TMA = auto()
    STAGED = auto()
    TRANSPOSED = auto()


@dataclass(frozen=True)
class TileConfig:
    """Cfg of cuda_src/tile/tile.cu."""

    input: DType
    held: DType
    output: DType
    transform: CudaType
    mask_edges: bool
    load: Load
    rank: int  # the most axes that make an input's rows or columns
    rowwise: Store
    colwise: Store
    scaling: Scaling
    block_rows: int
    block_cols: int
    swizzled: bool
    amax: bool
    dbias: bool
    tile_rows: int
    tile_cols: int
    patch_rows: int
    batch_rows: int  # of a patch, which are loaded and transformed together
    stages: int
    scales_rows: bool = False  # these two say which copies a measured format has
    scales_cols: bool = False
    rotates: bool = False  # these two under NVFP4
    stochastic: bool = False
    min_blocks: int = 1  # to an SM
    shared_bytes: int = 0

    @property
    def threads(self) -> int:
        return self.tile_rows // self.patch_rows * (self.tile_cols // PATCH_COLS)

    @property
    def label(self) -> str:
        """Such as `cast_bf16_to_e4m3_current_both`."""
        steps = re.findall(r"(?!Identity)[A-Z][a-z]*", self.transform.cuda)
        rowwise, colwise = self.rowwise is not Store.NONE, self.colwise is not Store.NONE
        output = [self.output.cuda, *[self.scaling.name] * (self.scaling is not Scaling.NONE)]
        if self.scaling is Scaling.NVFP4:  # whose threads store their blocks themselves
            rowwise, colwise, output = self.scales_rows, self.scales_cols, [self.scaling.name]
        if rowwise or colwise:
            layout = "both" if rowwise and colwise else "rowwise" if rowwise else "colwise"
            words = [*(steps or ["cast"]), self.input.cuda, "to", *output, layout]
        else:
            words = ["sums" if self.dbias else "amax", "of", *steps, self.input.cuda]
        return "_".join(words).lower()

    def with_shared_bytes(self, inputs: int, parts: int) -> "TileConfig":
        """An upper bound on Tile::Shared, which the kernel checks as it compiles."""
        rows, cols = self.tile_rows, self.tile_cols
        down, across = rows // self.patch_rows, cols // PATCH_COLS
        ring = self.stages * inputs * rows * cols * self.input.size * (self.load is Load.TMA)
        sums = parts * down * cols * 4 * self.dbias
        staged = sum(s not in (Store.NONE, Store.DIRECT) for s in (self.rowwise, self.colwise))
        boxes = staged * rows * cols * self.output.size
        cells = 0
        if self.scaling in (Scaling.NVFP4, Scaling.ROTATED_AMAX):
            boxes, cells = rows * (cols * self.held.size + 18), self.threads  # with its padding
        elif self.scaling is Scaling.LINE:
            cells = rows + cols
        elif self.scaling is Scaling.LINE_AMAX:
            cells = across * (rows + 4) * self.scales_rows + down * (cols + 4) * self.scales_cols
        elif self.block_rows > 1:
            cells = 2 * 5 * self.threads // 32
        elif self.block_cols > 1:
            cells += across * (rows + 4) * (self.rowwise is not Store.NONE)
            cells += down * (cols + 4) * (self.colwise is not Store.NONE)
        small_members = 512
        total = max(ring, sums) + parts * (boxes + 4 * cells) + small_members
        return replace(self, shared_bytes=total)
