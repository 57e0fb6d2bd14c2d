"""Weights that are stored quantized, and when a recipe's GEMMs can read them as they are."""

from dataclasses import replace
from functools import cache
from itertools import pairwise
from typing import NamedTuple

from te_rtc.core.formats import (
    MXFP8,
    NVFP4,
    Block,
    Current,
    QuantFormat,
    Quantizer,
    Rowwise,
    format_of,
)
from te_rtc.core.quantizers import Array, Quantized
from te_rtc.core.spec import Shape
from te_rtc.interop.autodiff import Value, array_of
from te_rtc.training.recipes import Recipe

# By the names that pickles and exported programs store.
STORAGES: dict[str, Quantizer] = {
    "tensor": Current()._keeping_nonfinite(),
    "block": Block((128, 128), power_of_two=False)._keeping_nonfinite(),
    "row": Rowwise()._keeping_nonfinite(),
    "nvfp4": NVFP4()._keeping_nonfinite(),
}


def format_of_storage(storage: str) -> QuantFormat:
    return format_of("storage", STORAGES[storage])


class Frozen(NamedTuple):
    """What a part of a weight has beside its data."""

    storage: str
    scale_inv: Value
    amax: Value | None = None
    data: Value | None = None  # of a part that trains, which then only takes the gradient

    def shape(self, part: Value) -> Shape:
        return shape_of((self.data or part).array.shape, self.storage)

    def quantized(self, part: Value) -> Quantized:
        data, how = self.data or part, STORAGES[self.storage]
        return Quantized(data.array, self.scale_inv.array, amax=array_of(self.amax), how=how)


def shape_of(data: Shape, storage: str | None) -> Shape:
    """The shape of the values. It differs from that of `data` if each byte holds two."""
    packing = format_of_storage(storage).packing if storage else 1
    return (*data[:-1], data[-1] * packing) if packing > 1 else data


def fp8_storage_for(recipe: Recipe | None) -> str:
    """A storage that the recipe's forward GEMM can read directly, or else 128 x 128 blocks."""
    ready = (name for name in ("tensor", "row") if recipe and is_ready(name, recipe, True))
    return next(ready, "block")


@cache
def storage_for(recipe: Recipe) -> tuple[str, Quantizer]:
    """Where a weight is kept that is only the recipe's cast, and the quantizer that makes it.

    MXFP8 gets square blocks with powers of two, from which it is cast exactly along either axis.
    """
    own = recipe.plain_quantizer("weight", "rowwise")
    if isinstance(own, NVFP4):
        return "nvfp4", STORAGES["nvfp4"]._but(shape=own.shape)
    storage = fp8_storage_for(recipe)
    powers = isinstance(own, MXFP8) or format_of("recipe", own).power_of_two
    return storage, STORAGES[storage]._but(power_of_two=powers)


def is_ready(storage: str, recipe: Recipe, along_rows: bool) -> bool:
    """Whether a GEMM of the recipe that sums `along_rows`, or else down columns, can take it."""
    own = format_of_storage(storage).gemm_mode
    wanted = format_of("recipe", recipe.plain_quantizer("weight", "rowwise")).gemm_mode
    if own is None or wanted is None:
        return own is wanted
    return own.feature is wanted.feature and (along_rows or own.block[0] == own.block[1])


def column_slices(x: Array | Quantized, starts: list[int]) -> list[Array | Quantized] | None:
    """Views of x between each of `starts` and the next. None if its scales cannot be cut there."""
    spans = [(start, end - start) for start, end in pairwise(starts)]
    if not isinstance(x, Quantized):
        return [x.narrow(-1, *span) for span in spans]
    layout = format_of("how", x.how).scale_layout(1, starts[-1], colwise=False)
    cut = layout.slab(along=1) if layout else None
    if layout and (cut is None or any(start % cut[1] for start in starts)):
        return None

    def view(start: int, length: int) -> Quantized:
        scales = x.scale_inv
        if layout and cut:
            scales = scales.narrow(cut[0], start // layout.block[1], length // layout.block[1])
        return replace(
            x, data=x.data.narrow(-1, start, length), scale_inv=scales, colwise_data=None
        )

    return [view(*span) for span in spans]
