"""The axes along which each operator's work falls into independent pieces.

Read one way, a cut lets devices share a call. Read the other way, it lets many calls run as one.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import singledispatch

from te_rtc.core.quantizers import Recipe
from te_rtc.core.spec import Shape, Specs
from te_rtc.ops import activation
from te_rtc.ops.attention import AttentionBackward, AttentionForward
from te_rtc.ops.attention.layout import LAYOUTS
from te_rtc.ops.cast import Dequantize, Quantize, Transpose
from te_rtc.ops.cast.scale_layout import ScaleLayout
from te_rtc.ops.matrix import split_at
from te_rtc.ops.norm import NormBackward, NormForward
from te_rtc.ops.softmax import SoftmaxBackward, SoftmaxForward
from te_rtc.ops.update_scale import UpdateScale


@dataclass(frozen=True)
class Cut:
    """The operator on slices of the arguments in `axes` gives those slices of the results there.

    Every piece needs the whole of the other arguments. Of the other results, those in `sums` add
    up over the pieces, `amax` is their maximum, and a scale for the whole tensor follows from it.
    """

    axes: Mapping[str, int]
    pieces: int  # any number of equal pieces that divides this will do
    sums: tuple[str, ...] = ()
    new_axis: bool = False  # the call has one row, and no axis for it: `axes` is where it would be


@singledispatch
def cuts(operator: object, args: Specs) -> list[Cut]:
    """Of a call that has passed its checks, the best first. No two cut the same axis."""
    return []


def row_cuts(
    rows: Shape,
    first_axes: Mapping[str, int],
    scales: Mapping[str, tuple[int, int] | None] = {},
    sums: Iterable[str] = (),
) -> list[Cut]:
    """For arrays that have the axes `rows`, each from its entry in `first_axes` on.

    `scales` has the `ScaleLayout.slab` of block scales. They merge those axes into one, so that
    only the first can be cut.
    """
    slabs, sums = {name: slab for name, slab in scales.items() if slab}, tuple(sums)
    least = math.lcm(*(least for _, least in slabs.values()))
    if len(slabs) < len(scales) or math.prod(rows) % least or 0 in rows:
        return []
    if slabs or not rows:
        axes = {**first_axes, **{name: axis for name, (axis, _) in slabs.items()}}
        return [Cut(axes, math.gcd(*rows[:1], math.prod(rows) // least), sums, not rows)]
    return [
        Cut({name: first + axis for name, first in first_axes.items()}, extent, sums)
        for axis, extent in enumerate(rows)
    ]


def _sink_cuts(
    recipe: Recipe | None, shape: Shape, split: int, alike: Iterable[str], outputs: Specs
) -> list[Cut]:
    """For values of `shape` that go to `Sinks`. The arrays in `alike` start with the same rows."""
    if not shape:
        return []
    first_axes = dict.fromkeys((*alike, *outputs.keys() & {"data"}), 0)
    if recipe and recipe.colwise:
        first_axes["colwise_data"] = len(shape) - split if recipe.transposes else 0
    matrix = math.prod(shape[:split]), math.prod(shape[split:])
    scales = {
        name: ScaleLayout(recipe, *matrix, colwise).slab(0)
        for name, colwise in (("scale_inv", False), ("colwise_scale_inv", True))
        if recipe and recipe.block and name in outputs
    }
    return row_cuts(shape[:split], first_axes, scales, outputs.keys() & {"dbias"})


@cuts.register
def _(operator: Quantize, args: Specs) -> list[Cut]:
    name = "dy" if operator.dbias else "x"
    shape = args[name].shape
    split = split_at(operator.flatten_axis, shape)
    return _sink_cuts(operator.recipe, shape, split, [name], operator.outputs(args))


@cuts.register
def _(operator: activation.Forward, args: Specs) -> list[Cut]:
    shape = args["x"].shape
    if operator.split_axis == -2:
        shape = shape[:-2] + shape[-1:]
    return _sink_cuts(operator.recipe, shape, len(shape) - 1, ["x"], operator.outputs(args))


@cuts.register
def _(operator: activation.Backward, args: Specs) -> list[Cut]:
    shape = args["x"].shape
    split = len(shape) + operator.split_axis
    return _sink_cuts(operator.recipe, shape, split, ["dy", "x"], operator.outputs(args))


@cuts.register
def _(operator: NormForward, args: Specs) -> list[Cut]:
    shape, outputs = args["x"].shape, operator.outputs(args)
    alike = [n for n in ("x", "residual", "mean", "rstd", "summed") if n in args or n in outputs]
    return _sink_cuts(operator.recipe, shape, len(shape) - 1, alike, outputs)


@cuts.register
def _(operator: NormBackward, args: Specs) -> list[Cut]:
    alike = [name for name in args if name != "gamma"]
    sums = [name for name in operator.outputs(args) if name != "dx"]
    return row_cuts(args["x"].shape[:-1], dict.fromkeys((*alike, "dx"), 0), sums=sums)


@cuts.register
def _(operator: Dequantize, args: Specs) -> list[Cut]:
    (data, scale), recipe, shape = args, operator.recipe, operator.outputs(args)["x"].shape
    split = split_at(operator.flatten_axis, shape)
    turned = operator.colwise and (recipe is None or recipe.transposes)
    first_axes, rows = {data: len(shape) - split if turned else 0, "x": 0}, shape[:split]
    if not recipe or not recipe.block:
        return row_cuts(rows, first_axes) if shape else []
    layout = ScaleLayout(recipe, math.prod(rows), math.prod(shape[split:]), operator.colwise)
    return row_cuts(rows, first_axes, {scale: layout.slab(0)}) if rows else []


@cuts.register
def _(operator: Transpose, args: Specs) -> list[Cut]:
    shape = args["x"].shape
    split = split_at(operator.flatten_axis, shape)
    return [
        Cut({"x": axis, "xt": (axis - split) % len(shape)}, extent)
        for axis, extent in enumerate(shape)
    ]


@cuts.register
def _(operator: UpdateScale, args: Specs) -> list[Cut]:
    if args["history"].ndim != args["scale"].ndim + 1:
        return []
    return row_cuts(args["scale"].shape, {"history": 1, "scale": 0, "new_history": 1, "new_scale": 0})


@cuts.register
def _(operator: SoftmaxForward | SoftmaxBackward, args: Specs) -> list[Cut]:
    ((name, result),), mask = operator.outputs(args).items(), args.get("mask")
    batch = result.shape[: -2 if operator.causal else -1]
    found = row_cuts(batch, dict.fromkeys([*(n for n in args if n != "mask"), name], 0))
    if mask is None:
        return found
    missing = result.ndim - mask.ndim
    return [
        Cut({**cut.axes, "mask": axis - missing}, cut.pieces, new_axis=cut.new_axis)
        if axis >= missing and (cut.new_axis or mask.shape[axis - missing] == cut.pieces)
        else cut
        for axis, cut in enumerate(found)
    ]


@cuts.register
def _(operator: AttentionForward | AttentionBackward, args: Specs) -> list[Cut]:
    """Along the batch and the heads, unless a sequence's or a head's number matters."""
    if operator.dropout:
        return []
    parts, specs = LAYOUTS[operator.layout], {**args, **operator.outputs(args)}
    spelled = {part.array: part.axes for part in parts.values() if part.array in specs}
    spelled["lse"] = "th" if parts["q"].ragged else "bhs"
    biases = {name: "bhqk"[4 - specs[name].ndim :] for name in specs.keys() & {"bias", "dbias"}}
    has_lengths = any(name.startswith("cu_seqlens") for name in args)
    found = []
    for letter in "b" * (not has_lengths) + "h" * (not operator.alibi):
        axes = {name: letters.index(letter) for name, letters in spelled.items()}
        for name, letters in biases.items():
            axis = letters.find(letter)
            if axis >= 0 and specs[name].shape[axis] == specs["q"].shape[axes["q"]]:
                axes[name] = axis
        pieces = math.gcd(*(specs[name].shape[axis] for name, axis in axes.items()))
        found.append(Cut(axes, pieces, tuple(specs.keys() & {"dbias"} - axes.keys())))
    return found
