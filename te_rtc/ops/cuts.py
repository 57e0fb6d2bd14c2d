"""The axes along which each operator's work falls into independent pieces.

Read one way, a cut lets devices share a call. Read the other way, it lets many calls run as one.
"""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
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


def _side_cuts(
    side: Shape,
    first_axes: Mapping[str, int],
    slabs: Mapping[str, tuple[int, int] | None] = {},
    sums: Iterable[str] = (),
) -> list[Cut]:
    """For the rows or the columns of a matrix, which are the axes `side` of several arrays.

    In each array they start at its entry in `first_axes`. `slabs` has the `ScaleLayout.slab` of
    block scales, which merge those axes into one, so that only the first can be cut.
    """
    sliced, sums = {name: slab for name, slab in slabs.items() if slab}, tuple(sums)
    least = math.lcm(*(least for _, least in sliced.values()))
    if len(sliced) < len(slabs) or math.prod(side) % least or 0 in side:
        return []
    if not side:
        return [] if slabs else [Cut(first_axes, 1, sums, new_axis=True)]
    if slabs:
        axes = {**first_axes, **{name: axis for name, (axis, _) in sliced.items()}}
        return [Cut(axes, math.gcd(side[0], math.prod(side) // least), sums)]
    return [
        Cut({name: first + axis for name, first in first_axes.items()}, extent, sums)
        for axis, extent in enumerate(side)
    ]


def _quantized_cuts(
    recipe: Recipe | None,
    shape: Shape,
    split: int,
    present: Collection[str],
    rows: Iterable[str],
    columns: Mapping[str, int] | None,
) -> list[Cut]:
    """For values of `shape` that are stored as the parts of a te.Quantized that are `present`.

    The arrays in `rows` start with the same rows. `columns` has where the columns start in the
    arrays that have them, and is None if a row must stay whole.
    """
    if not shape:
        return []
    sides = shape[:split], shape[split:]
    turned = (len(shape) - split, 0) if not recipe or recipe.transposes else (0, split)
    starts = {"data": (0, split), "colwise_data": turned}
    layouts = {
        name: ScaleLayout(recipe, math.prod(sides[0]), math.prod(sides[1]), name != "scale_inv")
        for name in ("scale_inv", "colwise_scale_inv")
        if recipe and recipe.block and name in present
    }

    def along(side: int, others: Mapping[str, int], sums: Iterable[str]) -> list[Cut]:
        parts = {name: start[side] for name, start in starts.items() if name in present}
        slabs = {name: layout.slab(side) for name, layout in layouts.items()}
        return _side_cuts(sides[side], {**others, **parts}, slabs, sums)

    dbias = {"dbias": 0} if "dbias" in present else {}
    found = along(0, dict.fromkeys(rows, 0), dbias)
    return found if columns is None else found + along(1, {**columns, **dbias}, ())


@cuts.register
def _(operator: Quantize, args: Specs) -> list[Cut]:
    name = "dy" if operator.dbias else "x"
    shape, outputs = args[name].shape, operator.outputs(args)
    split = split_at(operator.flatten_axis, shape)
    return _quantized_cuts(operator.recipe, shape, split, outputs, [name], {name: split})


@cuts.register
def _(operator: Dequantize, args: Specs) -> list[Cut]:
    shape = operator.outputs(args)["x"].shape
    split = split_at(operator.flatten_axis, shape)
    return _quantized_cuts(operator.recipe, shape, split, args, ["x"], {"x": split})


@cuts.register
def _(operator: activation.Forward, args: Specs) -> list[Cut]:
    shape = replace(operator, recipe=None).outputs(args)["data"].shape
    halved = shape[-1:] != args["x"].shape[-1:]
    columns = None if halved else {"x": args["x"].ndim - 1}
    outputs = operator.outputs(args)
    return _quantized_cuts(operator.recipe, shape, len(shape) - 1, outputs, ["x"], columns)


@cuts.register
def _(operator: activation.Backward, args: Specs) -> list[Cut]:
    shape, dy = args["x"].shape, args["dy"]
    split, halved = len(shape) + operator.split_axis, shape[-1:] != dy.shape[-1:]
    columns = None if halved else {"x": split, "dy": dy.ndim + operator.split_axis}
    outputs = operator.outputs(args)
    found = _quantized_cuts(operator.recipe, shape, split, outputs, ["dy", "x"], columns)
    between_halves = split if operator.split_axis == -2 else None
    return [cut for cut in found if cut.axes["x"] != between_halves]


@cuts.register
def _(operator: NormForward, args: Specs) -> list[Cut]:
    shape, outputs = args["x"].shape, operator.outputs(args)
    rows = [n for n in ("x", "residual", "mean", "rstd", "summed") if n in args or n in outputs]
    return _quantized_cuts(operator.recipe, shape, len(shape) - 1, outputs, rows, None)


@cuts.register
def _(operator: NormBackward, args: Specs) -> list[Cut]:
    rows = [name for name in (*args, "dx") if name != "gamma"]
    sums = [name for name in operator.outputs(args) if name != "dx"]
    return _side_cuts(args["x"].shape[:-1], dict.fromkeys(rows, 0), sums=sums)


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
    first_axes = {"history": 1, "scale": 0, "new_history": 1, "new_scale": 0}
    return _side_cuts(args["scale"].shape, first_axes)


@cuts.register
def _(operator: SoftmaxForward | SoftmaxBackward, args: Specs) -> list[Cut]:
    ((name, result),), mask = operator.outputs(args).items(), args.get("mask")
    batch = result.shape[: -2 if operator.causal else -1]
    found = _side_cuts(batch, dict.fromkeys([*(n for n in args if n != "mask"), name], 0))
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
