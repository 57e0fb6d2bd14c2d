"""Lays a launch's arguments out as the C struct that its kernel takes."""

import struct
from dataclasses import dataclass, field

from te_rtc.core.plan import Argument, Scalar, TensorMap
from te_rtc.core.pointer import Pointer

POINTER_BYTES = 8
TENSOR_MAP_BYTES = 128
TENSOR_MAP_ALIGN = 64


@dataclass
class Layout:
    """The struct's bytes with the constants in place, and the offsets of what a call fills in."""

    image: bytearray = field(default_factory=bytearray)
    pointers: list[tuple[int, Pointer]] = field(default_factory=list)
    tensor_maps: list[tuple[int, TensorMap]] = field(default_factory=list)


def lay_out(args: tuple[Argument, ...]) -> Layout:
    layout = Layout()
    _append(layout, args)
    return layout


def _alignment(argument: Argument) -> int:
    match argument:
        case tuple():
            return max(map(_alignment, argument))
        case Scalar():
            return struct.calcsize(argument.code)
        case TensorMap():
            return TENSOR_MAP_ALIGN
        case _:
            return POINTER_BYTES


def _append(layout: Layout, argument: Argument) -> None:
    image, alignment = layout.image, _alignment(argument)
    image += bytes(-len(image) % alignment)
    match argument:
        case tuple():
            for member in argument:
                _append(layout, member)
            image += bytes(-len(image) % alignment)
        case Scalar():
            image += struct.pack(argument.code, argument.value)
        case TensorMap():
            if 0 not in argument.shape:
                layout.tensor_maps.append((len(image), argument))
            image += bytes(TENSOR_MAP_BYTES)
        case Pointer():
            layout.pointers.append((len(image), argument))
            image += bytes(POINTER_BYTES)
        case None:
            image += bytes(POINTER_BYTES)
