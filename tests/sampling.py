"""Chooses the cases that run without --full. The choice is the same on every run."""

import random
from collections import Counter, defaultdict

from tests.backends import Backend, Emulated


def sample(items):
    """Those of pytest's items that are to run, in their order. All that need a GPU stay."""
    kept, groups = set(), defaultdict(list)
    for item in items:
        if item.get_closest_marker("gpu"):
            kept.add(item)
        elif not _is_slow(item):
            is_emulated = isinstance(_backend(item), Emulated)
            groups[item.nodeid.partition("[")[0], is_emulated].append(item)
    for (test, _), cases in groups.items():
        random.Random(test).shuffle(cases)
        if cases[0].get_closest_marker("sweep"):
            cases = _cover(cases, _each_value)
        elif _takes_turns(cases[0]):
            cases = _cover(cases, _each_case)
        kept.update(cases)
    return [item for item in items if item in kept]


def _params(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def _backend(item):
    return next((value for value in _params(item).values() if isinstance(value, Backend)), None)


def _is_slow(item):
    """On the backends that the marker names, or on all if it names none."""
    marker = item.get_closest_marker("slow")
    return marker and (not marker.args or repr(_backend(item)) in marker.args)


def _takes_turns(item):
    """Whether a case needs only one of the references, and one of the emulated capabilities."""
    needs_all = any(map(item.get_closest_marker, ("every_arch", "every_kind", "divided")))
    return item.path.parent.name == "ops" and _backend(item) and not needs_all


def _each_value(item):
    """A parameter's value is one object in all the cases that have it."""
    return {(name, id(value)) for name, value in _params(item).items()}


def _each_case(item):
    backend = _backend(item)
    return {backend, frozenset(pair for pair in _each_value(item) if pair[1] != id(backend))}


def _cover(cases, traits_of):
    """Few cases that have all the traits between them, each about as often as its alternatives."""
    traits = {case: traits_of(case) for case in cases}
    chosen, seen = [], Counter()

    def merit(case):
        counts = [seen[trait] for trait in traits[case]]
        return counts.count(0), -sum(counts)

    while merit(best := max(cases, key=merit))[0]:
        chosen.append(best)
        seen.update(traits[best])
    return chosen
