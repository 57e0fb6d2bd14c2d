"""Refuses an `out` or a workspace that shares memory with another array of its call.

Addresses change from call to call, so each call with one is checked; no other call pays.
"""

from itertools import combinations
from types import SimpleNamespace

import numpy as np

from te_rtc.core.spec import HostArray, Spec
from te_rtc.interop.kind import Arrays, Call, Runner

_MAX_PAIRED = 24  # arrays; with more, sorting them is quicker than trying every pair


def refusing_overlap(call: Call, runner: Runner) -> Runner:
    """`runner`, behind the check if the call needs one."""
    written = set(call.written)
    if len(call.args) > _MAX_PAIRED and written:
        return _sweeping(call, runner)
    names, specs = list(call.args), list(call.args.values())
    pairs = []
    for first, second in combinations([slot for slot, s in enumerate(specs) if s.size], 2):
        if names[first] in written or names[second] in written:
            (low, high), (other_low, other_high) = _bounds(specs[first]), _bounds(specs[second])
            twins = _may_coincide(call, names[first], names[second])
            pairs.append((first, second, low - other_high, high - other_low, twins))

    def run(arrays: Arrays, addresses: list[int]) -> None:
        for first, second, least, most, twins in pairs:
            distance = addresses[second] - addresses[first]
            if least < distance < most and (distance or not twins):
                _require_disjoint(call, {names[i]: addresses[i] for i in (first, second)})
        runner(arrays, addresses)

    return run if pairs else runner


def _sweeping(call: Call, runner: Runner) -> Runner:
    """In the order of their first bytes, an array can meet only those that start before its end."""
    names, specs = list(call.args), list(call.args.values())
    slots = np.flatnonzero([spec.size for spec in specs])
    lows, highs = np.array([_bounds(specs[slot]) for slot in slots], np.int64).reshape(-1, 2).T
    written = set(call.written)
    passed: list[int] = []

    def check(addresses: list[int]) -> None:
        bases = np.array(addresses, np.int64)[slots]
        order = np.argsort(bases + lows)
        starts, ends, ordered = (bases + lows)[order], (bases + highs)[order], slots[order]
        for at in np.flatnonzero(starts[1:] < ends[:-1]):
            for other in ordered[at + 1 : np.searchsorted(starts, ends[at])]:
                pair = {names[slot]: addresses[slot] for slot in sorted((ordered[at], other))}
                twins = len(set(pair.values())) == 1 and _may_coincide(call, *pair)
                if not twins and not written.isdisjoint(pair):
                    _require_disjoint(call, pair)

    def run(arrays: Arrays, addresses: list[int]) -> None:
        nonlocal passed
        if addresses != passed:
            check(addresses)
            passed = addresses.copy()
        runner(arrays, addresses)

    return run


def _may_coincide(call: Call, first: str, second: str) -> bool:
    """An output new_X may be the input X itself, and two copies may share a single scale."""
    one, other = call.args[first], call.args[second]
    if second == f"new_{first}":
        return one.strided is None
    return {first, second} == {"scale_inv", "colwise_scale_inv"} and one.size == other.size == 1


def _require_disjoint(call: Call, addresses: dict[str, int]) -> None:
    """Checks two arrays whose bounds meet. An output may still lie in a strided input's gaps."""
    one, other = (_footprint(call.args[name], address) for name, address in addresses.items())
    if np.shares_memory(one, other):
        first, second = (f"out's {name}" if name in call.outputs else name for name in addresses)
        raise ValueError(f"{second} overlaps {first}; give each output memory of its own")


def _bounds(spec: Spec) -> tuple[int, int]:
    """The first byte and the one past the last, from the array's address."""
    size = spec.dtype.size
    spans = [(n - 1) * stride * size for n, stride in zip(spec.shape, spec.strides, strict=True)]
    return sum(min(span, 0) for span in spans), sum(max(span, 0) for span in spans) + size


def _footprint(spec: Spec, address: int) -> HostArray:
    """An array that lets NumPy compare addresses. Never read it, as the memory may be a GPU's."""
    interface = {
        "version": 3,
        "data": (address, True),
        "shape": spec.shape,
        "strides": tuple(stride * spec.dtype.size for stride in spec.strides),
        "typestr": f"u{spec.dtype.size}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
