"""Gives every array of a pass its place, so that each address is a base's plus a constant."""

import math
from bisect import insort
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from operator import add, attrgetter
from typing import NamedTuple

from te_rtc.core.spec import ARENA_ALIGN, Spec, Specs, round_up
from te_rtc.interop.abstract import AbstractArray, checked_call
from te_rtc.interop.kind import Call
from te_rtc.trace.program import Pass


class Layout(NamedTuple):
    """For each call in turn, the places of its arguments, its fresh results and its scratch.

    In flat tuples, since whatever a token count keeps is work for the garbage collector.
    """

    owners: tuple[int, ...]  # the pass's inputs, then its outputs, then the scratch arena
    offsets: tuple[int, ...]  # in bytes
    ends: tuple[int, ...]  # of each call's places
    scratch_bytes: int

    def addresses(self, bases: Sequence[int]) -> list[list[int]]:
        """Each call's addresses, given those of the inputs, the outputs and the scratch arena."""
        flat = list(map(add, map(bases.__getitem__, self.owners), self.offsets))
        return [flat[start:end] for start, end in pairwise((0, *self.ends))]


@dataclass(slots=True)
class _Lifetime:
    nbytes: int
    first: int  # the calls between which the memory is in use
    last: int
    owner: int = 0
    offset: int = 0


@dataclass(slots=True)
class _Room:
    """An output or the arena, in which scratch may lie until the call numbered `until`."""

    owner: int
    nbytes: float
    until: float
    taken: list[tuple[int, int, int, int]] = field(default_factory=list)

    def takes(self, life: _Lifetime) -> bool:
        """Puts `life` in the lowest gap that is free while it lives.

        Returns False if there is none.
        """
        if life.last >= self.until or life.nbytes > self.nbytes:
            return False
        offset = 0
        for start, end, first, last in self.taken:
            if first <= life.last and life.first <= last:
                if offset + life.nbytes <= start:
                    break
                offset = max(offset, end)
        if offset + life.nbytes > self.nbytes:
            return False
        life.owner, life.offset = self.owner, offset
        insort(self.taken, (offset, offset + life.nbytes, life.first, life.last))
        return True


def calls_on(traced: Pass, inputs: Sequence[Spec]) -> list[Call]:
    """The calls of a pass, for inputs with these strides and alignments."""
    odd = {x: spec for x, spec in zip(traced.inputs, inputs, strict=True) if spec != x.spec}
    if not odd:
        return [call for call, _ in traced.calls]

    def spec_of(array: AbstractArray) -> Spec:
        root = odd.get(array.root)
        if root is None or array.parent is None:
            return root or array.spec
        if root.strided:
            raise ValueError(f"an array of shape {root.shape} is strided; use a contiguous one")
        return replace(array.spec, align=math.gcd(root.align, array.offset))

    return [
        checked_call(call.operator, {name: spec_of(arrays[name]) for name in call.args})
        if any(arrays[name].root in odd for name in call.args)
        else call
        for call, arrays in traced.calls
    ]


def lay_out(traced: Pass, scratch: Sequence[Specs]) -> Layout:
    """Arrays that neither enter nor leave the pass are scratch, like the calls' own.

    Each goes, the largest first, into an output that is not written yet, or else into one arena.
    Of equally large ones, that which ends last goes first, since it keeps an output in use longest.
    """
    bases = traced.inputs + traced.outputs
    places = {array: (base, 0) for base, array in enumerate(bases)}
    for array, (arena, offset) in traced.packed.items():
        places[array] = places[arena][0], offset

    lifetimes: dict[Hashable, _Lifetime] = {}
    uses: list[tuple[int, int, _Lifetime | None]] = []
    ends = []
    first_uses: dict[int, int] = {}

    def use_arena(key: Hashable, spec: Spec, skip: int, time: int) -> None:
        if (life := lifetimes.get(key)) is None:
            life = lifetimes[key] = _Lifetime(round_up(spec.nbytes, ARENA_ALIGN), time, time)
        life.last = time
        uses.append((len(bases), skip, life))

    for time, ((_, arrays), own) in enumerate(zip(traced.calls, scratch, strict=True)):
        for array in arrays.values():
            if place := places.get(root := array.root):
                uses.append((place[0], place[1] + array.offset, None))
                first_uses.setdefault(place[0], time)
            else:
                use_arena(root, root.spec, array.offset, time)
        for name, spec in own.items():
            use_arena((time, name), spec, 0, time)
        ends.append(len(uses))

    rooms = [
        _Room(owner, bases[owner].spec.nbytes, time)
        for owner, time in first_uses.items()
        if owner >= len(traced.inputs)
    ]
    rest = _Room(len(bases), math.inf, math.inf)
    for life in sorted(lifetimes.values(), key=attrgetter("nbytes", "last"), reverse=True):
        if not any(room.takes(life) for room in rooms):
            rest.takes(life)
    total = max((end for _, end, _, _ in rest.taken), default=0)
    return Layout(
        tuple([life.owner if life else owner for owner, _, life in uses]),
        tuple([skip + life.offset if life else skip for _, skip, life in uses]),
        tuple(ends),
        # Up to 1.6% more, so that an allocator can give like token counts the same block.
        round_up(total, 1 << max(total.bit_length() - 7, 0)),
    )
