"""What an operator knows of an array: everything but its values and its address."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from numpy.typing import NDArray

from te_rtc.core.dtypes import DType, as_dtype, float32
from te_rtc.core.pointer import Pointer

VECTOR_BYTES = 16  # the widest access, and so the most alignment that any plan asks about
ARENA_ALIGN = 256  # of arrays that share a buffer, as a GPU's allocator aligns whole arrays

Shape: TypeAlias = tuple[int, ...]
HostArray: TypeAlias = NDArray[Any]


def dense_strides(shape: Shape) -> Shape:
    """Row-major strides, in elements."""
    return tuple([math.prod(shape[axis:]) for axis in range(1, len(shape) + 1)])


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def common_align(align: int, *offsets: int) -> int:
    """The largest power of two that divides all. Unlike math.gcd, it keeps a Size symbolic."""
    for offset in offsets:
        align |= offset
    return align & -align


@dataclass(frozen=True)
class Spec:
    shape: Shape
    dtype: DType
    strided: Shape | None = None  # strides in elements; None for a dense row-major array
    align: int = VECTOR_BYTES  # the largest power of two, up to 16, that divides the address

    @staticmethod
    def of(shape: Sequence[int], dtype: DType, strides: Sequence[int], address: int) -> "Spec":
        """The spec of an existing array. Strides that address nothing are disregarded."""
        shape = tuple(shape)
        if 0 in shape:
            return Spec(shape, dtype)
        axes = zip(shape, strides, dense_strides(shape), strict=True)
        dense = all(extent == 1 or stride == packed for extent, stride, packed in axes)
        return Spec(
            shape, dtype, None if dense else tuple(strides), math.gcd(address, VECTOR_BYTES)
        )

    @property
    def strides(self) -> Shape:
        return self.strided or dense_strides(self.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.size


@dataclass(frozen=True)
class Buffer(Spec):
    """An array of a call, as a plan sees it: an argument, a result or a piece of scratch."""

    name: str = field(kw_only=True)

    @staticmethod
    def named(name: str, spec: Spec) -> "Buffer":
        return Buffer(spec.shape, spec.dtype, spec.strided, spec.align, name=name)

    @property
    def pointer(self) -> Pointer:
        return Pointer(self.name)


def pointer_to(buffer: Buffer | None) -> Pointer | None:
    return None if buffer is None else buffer.pointer


def arena_offsets(specs: Iterable[Spec]) -> list[int]:
    """Where each array starts if all lie in one buffer, and last that buffer's size."""
    offsets = [0]
    for spec in specs:
        offsets.append(offsets[-1] + round_up(spec.nbytes, ARENA_ALIGN))
    return offsets


def names_of(*buffers: Buffer | None) -> list[str]:
    """The names of the buffers that are not None."""
    return [buffer.name for buffer in buffers if buffer is not None]


Specs: TypeAlias = Mapping[str, Spec]
HostArrays: TypeAlias = Mapping[str, HostArray]


def require_dtype(name: str, spec: Spec, allowed: Collection[DType]) -> None:
    if spec.dtype not in allowed:
        as_dtype(spec.dtype, f"the dtype of {name}", allowed)


def require_shape(name: str, spec: Spec, shape: Shape, reason: str) -> None:
    if spec.shape != shape:
        raise ValueError(f"{name} has shape {spec.shape}; {reason} needs {shape}")


def require_scalar(name: str, spec: Spec) -> None:
    """One float32 in an array, which is how scales and flags stay on the device."""
    require_dtype(name, spec, (float32,))
    if spec.size != 1:
        raise ValueError(f"{name} has shape {spec.shape}; use an array of one element")
