"""Runs a pass of a rule from a recording of its calls.

Given tensors of the same signatures, a pass makes the same calls on the same arrays. So only its
first run goes through the rule and the dispatcher; later ones are one look-up and the runners.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from te_rtc.core.operator import Operator
from te_rtc.interop import dispatch
from te_rtc.interop.kind import Arrays, Runner
from te_rtc.interop.torch import KIND

Groups: TypeAlias = tuple[Arrays, ...]  # what a pass takes, and what it gives
Places: TypeAlias = list[tuple[str, int]]  # names, each with the slot that holds its tensor

_address = Tensor.data_ptr


class _Step(NamedTuple):
    runner: Runner
    reads: Places
    writes: Places
    frees: list[int]  # the slots that nothing reads later


def replayed(identity: Hashable, function: Callable[..., Groups], *groups: Arrays) -> Groups:
    """`function(*groups)`, which must be pure. `identity` stands for it and for its options."""
    if dispatch.is_diverted():
        return function(*groups)
    tensors = [tensor for group in groups for tensor in group.values()]
    first_slots: dict[int, int] = {}
    key = (
        identity,
        *map(tuple, groups),
        *[KIND.inspect(tensor)[0] for tensor in tensors],
        # One tensor may come under two names, and a recording cannot tell which a call meant.
        *map(first_slots.setdefault, map(id, tensors), range(len(tensors))),
    )
    tape = dispatch.prepared.get(key)
    if tape is None:
        recorder = _Recorder(tensors)
        with dispatch.diverted(recorder.run):
            results = function(*groups)
        dispatch.remember(key, recorder.tape(results))
        return results
    return tape.play(tensors) if tape.is_whole else function(*groups)


class _Tape(NamedTuple):
    steps: list[_Step]
    results: list[Places]
    blanks: list[None]  # a slot for each tensor that the steps make
    is_whole: bool  # False if PyTorch computed a part, such as a sum, which no step repeats

    def play(self, tensors: list[Tensor]) -> Groups:
        slots = tensors + self.blanks
        for runner, reads, writes, frees in self.steps:
            arrays = {name: slots[slot] for name, slot in reads}
            runner(arrays, list(map(_address, arrays.values())))
            for name, slot in writes:
                slots[slot] = arrays[name]
            for slot in frees:
                slots[slot] = None
        return tuple([{name: slots[slot] for name, slot in group} for group in self.results])


class _Recorder:
    def __init__(self, tensors: list[Tensor]) -> None:
        # Weak, so that the first run frees its tensors as early as any other.
        self._slots = WeakIdKeyDictionary({tensor: slot for slot, tensor in enumerate(tensors)})
        self._given = self._count = len(tensors)
        self._steps: list[_Step] = []
        self._is_whole = True

    def run(self, operator: Callable[..., Operator], options: Any, arrays: Arrays) -> None:
        runner, addresses = dispatch.find(operator, options, arrays)
        reads = self._places(arrays)
        runner(arrays, addresses)
        writes = [(name, slot) for slot, name in enumerate(list(arrays)[len(reads) :], self._count)]
        self._slots.update({arrays[name]: slot for name, slot in writes})
        self._count += len(writes)
        self._steps.append(_Step(runner, reads, writes, []))

    def tape(self, results: Groups) -> _Tape:
        places = [self._places(group) for group in results]
        live = {slot for group in places for _, slot in group}
        for step in reversed(self._steps):
            used = {slot for _, slot in step.reads + step.writes}
            step.frees.extend(used - live)
            live |= used
        return _Tape(self._steps, places, [None] * (self._count - self._given), self._is_whole)

    def _places(self, arrays: Arrays) -> Places:
        self._is_whole &= all(tensor in self._slots for tensor in arrays.values())
        return [(name, self._slots.get(tensor, -1)) for name, tensor in arrays.items()]
