"""What `inspect` returns."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from te_rtc.torch.inspection.statistics import Operand
from te_rtc.training import Recipe

Advice: TypeAlias = Literal["block scales", "skip", "skip when loading"]

_HEADINGS = (
    ("", "layer"),
    *(("error", name) for name in ("y", "dx", "dw")),
    *(("flushed", name) for name in ("x", "w", "dy")),
    *(("clipped", name) for name in ("x", "dy")),
    *(("ms", name) for name in ("now", "16-bit")),
    ("", "advice"),
)


class Errors(NamedTuple):
    """The relative errors of a layer's three GEMMs, against 16 bits.

    None stands for a GEMM that the step does not need, or whose result is zero or not finite.
    """

    y: float | None
    dx: float | None
    dw: float | None  # the largest of the weight's and of its adapters'


class Layer(NamedTuple):
    name: str
    recipe: Recipe | None
    errors: Errors
    x: Operand
    w: Operand
    dy: Operand | None
    milliseconds: float
    milliseconds_in_16_bits: float
    advice: Advice | None


@dataclass(frozen=True)
class Inspection:
    """`skip` and `block_scales` name modules, and keep together those that are fused."""

    layers: tuple[Layer, ...]  # the one where outliers start, and then the worst first
    skip: list[str]
    block_scales: list[str]
    advice: str  # Python, for a scope that has `tet` and `model`
    notes: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return "\n\n".join(
            [*self.notes[:1], "\n".join(self._table()), *self.notes[1:], self.advice]
        )

    def _table(self) -> Iterator[str]:
        groups, names = zip(*_HEADINGS, strict=True)
        firsts = [group * (group not in groups[:i]) for i, group in enumerate(groups)]
        rows = [firsts, names, *map(_cells, self.layers)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for name, *numbers, advice in rows:
            cells = map(str.rjust, numbers, widths[1:])
            yield "  ".join([name.ljust(widths[0]), *cells, advice]).rstrip()


def _cells(layer: Layer) -> list[str]:
    x, w, dy = layer.x, layer.w, layer.dy
    shares = *layer.errors, x.flushed, w.flushed, dy and dy.flushed, x.clipped, dy and dy.clipped
    times = layer.milliseconds, layer.milliseconds_in_16_bits
    name = layer.name or "(the model)"
    return [name, *map(_percent, shares), *(f"{time:.3f}" for time in times), layer.advice or ""]


def _percent(share: float | None) -> str:
    if share is None:
        return "-"
    return "0" if share == 0 else "<0.1%" if share < 0.001 else f"{share:.1%}"
