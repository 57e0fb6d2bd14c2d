"""What a rule is written in: values that carry their gradients, and a tape of backward steps.

A rule is a plain function of Values and options. It computes with the array API, on each Value's
abstract array, and says with `backward_of` how gradients flow back. Whatever a backward step reads
of the forward pass is saved for it, and nothing else is. Rules compose by calling each other.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from te_rtc.core.dtypes import DType
from te_rtc.core.quantizers import Array, Quantizer
from te_rtc.interop.abstract import AbstractArray, Trace


class GradCast(NamedTuple):
    """How a GEMM wants the gradient of its result."""

    how: Quantizer | None
    dbias: bool


class CastGradient(NamedTuple):
    """A gradient that was cast as a GradCast asked, by the kernel that computed it."""

    dy: Array
    dbias: Array | None


class RaggedFlops(NamedTuple):
    """What it takes to count the FLOPs of attention when only the device knows the lengths."""

    of_pair: int  # of one query and one key
    sequences: int
    sums: tuple[Array | None, Array | None]  # cu_seqlens, of the queries and of the keys
    tokens: tuple[int, int]  # of each, with their padding


class Tap(NamedTuple):
    """A linear layer's input and result."""

    x: "Value"
    y: "Value"
    ends: Array | None = None  # of the groups of its rows


@dataclass(eq=False)
class Tape(Trace):
    recomputing: bool = False  # whether this forward pass repeats one, as for a checkpoint
    flops: int = 0  # that the rules have reported for the pass being traced
    ragged_flops: list[RaggedFlops] = field(default_factory=list)
    steps: list[tuple[tuple["Value", ...], Callable[..., None]]] = field(default_factory=list)
    # Vectors of delayed scaling's state, each with the words that all processes must agree on.
    shared_states: dict[AbstractArray, slice] = field(default_factory=dict)
    # Unless it is None, each linear layer leaves its tap here, under its weight's first part.
    taps: dict["Value", Tap] | None = None

    def tap(self, weight: "Value", x: "Value", y: "Value", ends: Array | None = None) -> None:
        if self.taps is not None:
            self.taps[weight] = Tap(x, y, ends)


@dataclass(eq=False, slots=True)
class Value:
    array: Array  # abstract, or a te.Quantized of abstract arrays
    dtype: DType  # of its gradient
    tape: Tape
    needs_grad: bool
    grads: list[Array] = field(default_factory=list)  # the terms of its gradient so far
    grad_cast: GradCast | None = None
    # Computes the array again, under a quantizer or plain, from what its own backward step saves.
    recompute: Callable[[Quantizer | None], Array] | None = None

    def add_grad(self, grad: Array) -> None:
        if self.needs_grad and grad is not None:
            self.grads.append(grad)

    def take_grad(self) -> Array | None:
        """One term of the gradient, for a kernel that can add it to its own at no cost."""
        return self.grads.pop() if self.grads else None


def computed(array: Array, *inputs: Value | None, dtype: DType | None = None) -> Value:
    """The Value of an array that was computed from `inputs`. A quantized one needs `dtype`."""
    given = [value for value in inputs if value is not None]
    needs_grad = any(value.needs_grad for value in given)
    return Value(array, dtype or array.dtype, given[0].tape, needs_grad)


def array_of(value: Value | None) -> Array | None:
    return None if value is None else value.array


def needs_grad(value: Value | None) -> bool:
    return value is not None and value.needs_grad


def backward_of(*results: Value) -> Callable[[Callable[..., None]], None]:
    """Decorates a function of the results' gradients, which calls `add_grad` on the inputs.

    It runs only if some result has a gradient. One that has none is given as None.
    """
    return lambda step: results[0].tape.steps.append((results, step))


def passes_gradient(y: Value, *inputs: Value) -> Value:
    """y, whose gradient goes unchanged to each of `inputs`, as for a sum."""

    @backward_of(y)
    def _(dy: Array) -> None:
        for x in inputs:
            x.add_grad(dy)

    return y
