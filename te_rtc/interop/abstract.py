"""Arrays that have a spec and no memory. A call on them runs nothing, and joins their trace."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields, replace
from functools import lru_cache
from operator import itemgetter, methodcaller
from typing import Any, NamedTuple

from te_rtc.core import flat
from te_rtc.core.dtypes import DType, as_dtype
from te_rtc.core.formats.tensor import is_array
from te_rtc.core.gpu import Gpu
from te_rtc.core.kernel import Kernel
from te_rtc.core.limits import checked_outputs
from te_rtc.core.operator import Operator
from te_rtc.core.quantizers import Array, Quantized, Quantizer
from te_rtc.core.size import Size
from te_rtc.core.spec import Shape, Spec, Specs
from te_rtc.interop.kind import Arrays, Call


class TracedCall(NamedTuple):
    call: Call
    arrays: dict[str, "AbstractArray"]  # the call's arguments, and then its fresh results


@dataclass(eq=False)
class Trace:
    calls: list[TracedCall] = field(default_factory=list)

    def array(self, dtype: Any, *shape: int) -> "AbstractArray":
        return AbstractArray(Spec(shape, as_dtype(dtype)), self)

    def record(self, call: Call, arrays: Arrays) -> None:
        """Adds the call's results to `arrays`."""
        arrays.update((name, AbstractArray(spec, self)) for name, spec in call.fresh.items())
        self.calls.append(TracedCall(call, dict(arrays)))


@dataclass(eq=False, slots=True)
class AbstractArray:
    """An array with no memory, whose sizes may be a compiler's symbols.

    A view shares the memory of its `root`.
    """

    spec: Spec
    trace: Trace = field(compare=False)
    parent: "AbstractArray | None" = None
    select: Callable[[Array], Array] | None = None  # makes a real view of a real parent
    offset: int = 0  # in bytes, from the root

    @property
    def shape(self) -> Shape:
        return self.spec.shape

    @property
    def ndim(self) -> int:
        return self.spec.ndim

    @property
    def dtype(self) -> DType:
        return self.spec.dtype

    @property
    def root(self) -> "AbstractArray":
        return self.parent.root if self.parent else self

    def within(self, root: Array) -> Array:
        """This view of a real array that stands for the root."""
        return self.select(self.parent.within(root)) if self.parent and self.select else root

    def reshape(self, shape: Shape) -> "AbstractArray":
        """A view.

        If this array is strided, only its last axis may split, or its first two merge.
        """
        if shape == self.shape:
            return self
        kept, strides = self.ndim - 1, Spec(shape, self.dtype).strides
        if own := self.spec.strided:
            if shape[1:] == self.shape[2:] and own[0] == self.shape[1] * own[1]:
                strides = own[1:]
            elif shape[:kept] == self.shape[:kept]:
                strides = own[:kept] + strides[kept:]
            else:
                raise ValueError(f"a strided {self.shape} has no view of shape {shape}")
        return self._view(shape, self.dtype, strides, 0, methodcaller("reshape", shape))

    def narrow(self, axis: int, start: int, length: int) -> "AbstractArray":
        axis %= self.ndim
        shape, strides = (*self.shape[:axis], length, *self.shape[axis + 1 :]), self.spec.strides
        select = itemgetter((*[slice(None)] * axis, slice(start, start + length)))
        return self._view(shape, self.dtype, strides, start * strides[axis], select)

    def view(self, dtype: DType) -> "AbstractArray":
        """The same bits, as another type of the same size."""
        select = methodcaller("view", dtype.name)
        return self._view(self.shape, dtype, self.spec.strides, 0, select)

    def _view(
        self, shape: Shape, dtype: DType, strides: Shape, skip: int, select: Callable[..., Array]
    ) -> "AbstractArray":
        offset = self.offset + skip * dtype.size
        spec = Spec.of(shape, dtype, strides, math.gcd(self.root.spec.align, offset))
        return AbstractArray(spec, self.trace, self, select, offset)


@dataclass(frozen=True)
class Queried:
    """A real array in a call that is only asked about. It is checked as it is, and never read."""

    array: Array
    trace: Trace

    def __repr__(self) -> str:
        """An error that quotes an option must read as it would in the real call."""
        return repr(self.array)


def queried_call(function: Callable[..., Any], /, *args: Any, **options: Any) -> Call:
    """The checked call that a function of the array API would make. Nothing runs."""
    trace = Trace()

    def queried(x: Any) -> Any:
        if isinstance(x, Quantized):
            parts = (part.name for part in fields(x))
            return replace(x, **{name: queried(getattr(x, name)) for name in parts})
        if type(x) in (list, tuple):
            return type(x)(map(queried, x))
        # te.Block has a shape and a dtype, as arrays do.
        return Queried(x, trace) if is_array(x) and not isinstance(x, Quantizer) else x

    function(*map(queried, args), **{name: queried(x) for name, x in options.items()})
    if not trace.calls:
        raise TypeError("the function calls no operator; use one such as te.layernorm_bwd")
    return trace.calls[0].call


def kernels_of(calls: Iterable[Call], gpus: Iterable[Gpu]) -> list[tuple[Kernel, Gpu]]:
    """The kernels that the calls would launch on these GPUs, each listed once."""
    distinct = {(call.operator, *call.args.items()): call for call in calls}.values()
    plans = ((call.plan(gpu), gpu) for gpu in gpus for call in distinct)
    return list(dict.fromkeys((kernel, gpu) for plan, gpu in plans for kernel in plan.kernels))


def checked_call(operator: Operator, args: Specs) -> Call:
    """Equal calls are one object, so that what a pass does to its weights is planned only once."""
    kinds: set[type] = {
        type(size) for spec in args.values() for size in spec.shape + (spec.strided or ())
    }
    if kinds <= {int}:
        return _checked_call(operator, tuple(args.items()))
    if Size in kinds:
        return Call(operator, args, checked_outputs(operator, args), None)
    # To compare a compiler's symbol with a limit would bound it. The real call is checked.
    return Call(operator, args, flat.outputs(operator, args), None)


@lru_cache(maxsize=4096)
def _checked_call(operator: Operator, items: tuple[tuple[str, Spec], ...]) -> Call:
    args = dict(items)
    return Call(operator, args, checked_outputs(operator, args), None)
