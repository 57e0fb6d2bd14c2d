"""What a run without --full keeps of a test's cases."""

from itertools import product
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests import backends
from tests.sampling import sample

BACKENDS = *backends.REFERENCES[:2], *map(backends.emulated, (80, 90)), backends.GPU_TORCH
NAMES = [backend.name for backend in BACKENDS]


class Item(SimpleNamespace):
    __hash__ = object.__hash__

    def get_closest_marker(self, name):
        return self.marks.get(name)


def kept(*marks, folder="ops", sizes=range(4), flags=(False, True)):
    """The backend, size and flag of each case that stays."""
    items = [
        Item(
            nodeid=f"test[{backend}-{size}-{flag}]",
            path=Path(folder, "test.py"),
            callspec=SimpleNamespace(params={"backend": backend, "size": size, "flag": flag}),
            marks={mark.name: mark for mark in [*marks, *[pytest.mark.gpu] * backend.on_gpu]},
        )
        for backend, size, flag in product(BACKENDS, sizes, flags)
    ]
    rows = (item.callspec.params.values() for item in sample(items))
    return [(backend.name, size, flag) for backend, size, flag in rows]


def on(prefix, cases):
    return sorted(case[1:] for case in cases if case[0].startswith(prefix))


def test_each_case_runs_on_one_reference_and_one_capability():
    cases = kept()
    assert cases == kept()
    for prefix in "reference", "cpu", "gpu":
        assert on(prefix, cases) == list(product(range(4), (False, True)))
    assert [len(on(name, cases)) for name in NAMES] == [4, 4, 4, 4, 8]


def test_a_lone_case_runs_on_every_backend():
    assert [name for name, *_ in kept(sizes=[0], flags=[True])] == NAMES


def test_other_tests_keep_every_case():
    assert len(kept(folder="torch")) == 5 * 8
    for mark in pytest.mark.every_arch, pytest.mark.every_kind, pytest.mark.divided:
        assert len(kept(mark)) == 5 * 8


def test_a_sweep_keeps_each_value():
    cases = kept(pytest.mark.sweep)
    assert {name for name, *_ in cases} == set(NAMES)
    assert len(on("gpu", cases)) == 8
    for prefix in "reference", "cpu":
        sizes, flags = zip(*on(prefix, cases), strict=True)
        assert (sizes, set(flags)) == ((0, 1, 2, 3), {False, True})


def test_slow_cases_go_but_never_those_for_a_gpu():
    assert {name for name, *_ in kept(pytest.mark.slow)} == {"gpu-torch"}
    cases = kept(pytest.mark.slow("cpu-80"))
    assert (len(on("cpu-80", cases)), len(on("cpu-90", cases))) == (0, 8)
