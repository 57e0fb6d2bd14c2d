"""Traces a rule on specs, into the calls of its forward and its backward pass."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any, NamedTuple, TypeAlias

from te_rtc.core import dtypes
from te_rtc.core.quantizers import Array
from te_rtc.core.spec import Spec, arena_offsets
from te_rtc.interop.abstract import AbstractArray, TracedCall
from te_rtc.interop.autodiff import RaggedFlops, Tape, Value
from te_rtc.ops.glue import add

Rule: TypeAlias = Callable[..., Value | tuple[Value, ...]]


class Origin(NamedTuple):
    """Where a pass came from, if a template made it and it was not traced itself."""

    sizes: tuple[int, ...]
    at: Callable[[tuple[int, ...]], "Pass"]  # the same for other sizes, which may be symbolic
    plans: dict[int, dict[Any, list[Any]]]  # what all sizes share, for each call that varies


@dataclass(frozen=True, eq=False)
class Pass:
    """Calls in order. Any array of theirs that is not listed here is scratch."""

    name: str  # for a profiler
    calls: list[TracedCall]
    inputs: list[AbstractArray]
    outputs: list[AbstractArray]  # each in memory of its own
    packed: dict[AbstractArray, tuple[AbstractArray, int]]  # at a byte offset in one of those
    flops: int = 0  # of its matmuls, as PyTorch counts them
    ragged_flops: tuple[RaggedFlops, ...] = ()  # which come on top
    origin: Origin | None = None


class Program:
    """The passes of `rule(*values)`, for inputs of the shapes and dtypes of `specs`.

    Which calls a rule makes never depends on strides or addresses, so a program serves any.

    forward   inputs -> results, and then the saved arena unless it is empty
    backward  the saved arrays, and then the results' gradients -> the memory of `gradients`
    """

    def __init__(
        self,
        rule: Rule,
        specs: Sequence[Spec],
        needs_grad: Sequence[bool],
        recomputing: bool = False,
        name: str = "rule",
    ) -> None:
        tape, name = Tape(recomputing=recomputing), name.removesuffix("_rule")
        inputs = [tape.array(spec.dtype, *spec.shape) for spec in specs]
        values = [Value(x, x.dtype, tape, g) for x, g in zip(inputs, needs_grad, strict=True)]
        returned = rule(*values)
        self.returns_tuple = isinstance(returned, tuple)
        results = returned if isinstance(returned, tuple) else (returned,)
        self.results: list[AbstractArray] = [value.array for value in results]
        forward_calls, tape.calls, forward_flops = tape.calls, [], _take_flops(tape)
        made = made_by(forward_calls)
        if len(made.intersection(self.results)) != len(results):
            raise ValueError("a rule must return new arrays: no input, no view, and none twice")

        grads = [tape.array(y.dtype, *y.shape) for y in self.results]
        for value, grad in zip(results, grads, strict=True):
            value.add_grad(grad)
        run_backward_steps(tape)
        self.gradients: list[AbstractArray | None] = [gradient_of(value) for value in values]

        gradients = roots_of(filter(None, self.gradients))
        touched = roots_of(array for _, arrays in tape.calls for array in arrays.values())
        own = made_by(tape.calls)
        # All that the backward pass reads of the forward pass.
        self.residuals = [
            x for x in roots_of(touched + gradients) if x not in own and x not in grads
        ]

        inner = [x for x in self.residuals if x in made and x not in self.results]
        arena, packed = _pack(tape, inner)
        self.forward = Pass(
            f"{name} forward", forward_calls, inputs, self.results + arena, packed, *forward_flops
        )
        changed = _written_by(tape.calls)
        read = [x for x in self.residuals if x not in packed and x not in changed] + arena
        written = [x for x in self.residuals if x not in packed and x in changed]
        saved = read + written
        outputs = [x for x in gradients if x in own]
        self.backward = Pass(
            f"{name} backward", tape.calls, saved + grads, outputs, packed, *_take_flops(tape)
        )

        known = inputs + self.forward.outputs
        # Positions among the forward pass's inputs and outputs.
        self.read, self.written = ([known.index(x) for x in each] for each in (read, written))
        self.saved = self.read + self.written
        self.shared_states = {inputs.index(x): words for x, words in tape.shared_states.items()}

    def gradients_in(self, arrays: Sequence[Array]) -> list[Array | None]:
        """Each input's gradient or None, from the backward pass's real inputs and outputs."""
        return [grad and grad.within(arrays[root]) for grad, root in self._gradient_roots]

    @cached_property
    def viewed_gradients(self) -> list[int]:
        """The positions among the backward pass's inputs of the gradients that it reshapes or
        slices. Those must be contiguous, which autograd does not promise."""
        arrays = (array for _, arrays in self.backward.calls for array in arrays.values())
        viewed, inputs = {array.root for array in arrays if array.parent}, self.backward.inputs
        return [i for i in range(len(self.saved), len(inputs)) if inputs[i] in viewed]

    @cached_property
    def _gradient_roots(self) -> list[tuple[AbstractArray | None, int]]:
        known = self.backward.inputs + self.backward.outputs
        return [(grad, known.index(grad.root) if grad else 0) for grad in self.gradients]


def run_backward_steps(tape: Tape) -> None:
    for outputs, step in reversed(tape.steps):
        if any(value.grads for value in outputs):
            step(*map(gradient_of, outputs))
    tape.steps.clear()  # they refer back to the tape, and a cycle would wait for the collector


def gradient_of(value: Value) -> Array | None:
    return reduce(add, value.grads) if value.grads else None


def roots_of(arrays: Iterable[AbstractArray]) -> list[AbstractArray]:
    return list(dict.fromkeys(array.root for array in arrays))


def made_by(calls: list[TracedCall]) -> set[AbstractArray]:
    return {arrays[name] for call, arrays in calls for name in call.fresh}


def _take_flops(tape: Tape) -> tuple[int, tuple[RaggedFlops, ...]]:
    counted = tape.flops, tuple(tape.ragged_flops)
    tape.flops, tape.ragged_flops = 0, []
    return counted


def _written_by(calls: list[TracedCall]) -> set[AbstractArray]:
    """The arrays that the calls change in place."""
    return {arrays[n].root for call, arrays in calls for n in call.outputs if n in call.args}


def _pack(
    tape: Tape, arrays: list[AbstractArray]
) -> tuple[list[AbstractArray], dict[AbstractArray, tuple[AbstractArray, int]]]:
    """An arena if there are any arrays, and the place of each in it."""
    offsets = arena_offsets(array.spec for array in arrays)
    arena = tape.array(dtypes.uint8, offsets.pop())
    places = {array: (arena, offset) for array, offset in zip(arrays, offsets, strict=True)}
    return [arena] if arrays else [], places
