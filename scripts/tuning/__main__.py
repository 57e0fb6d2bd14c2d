"""Times a grid of tunings for each case, then climbs from the best, one knob at a time.

The winners go into the tuning.py of te_rtc/ops/tile or row, as rules that name their measurement.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import time
from collections.abc import Iterable
from concurrent.futures import Executor, ProcessPoolExecutor
from dataclasses import asdict, dataclass, field
from functools import cached_property
from itertools import repeat
from pathlib import Path

from scripts.benchmarks.cases import FAMILIES, SHAPES
from scripts.tuning import space
from scripts.tuning.space import Tuning
from te_rtc.core.gpu import ARCHITECTURES, Gpu
from te_rtc.core.plan import Plan
from te_rtc.interop.kind import Call
from te_rtc.runtime import devices

FAMILIES_OF_KERNELS = ("cast", "activation", "norm", "softmax")
CLIMBERS = 2  # how many of the best each round starts from


@dataclass
class Search:
    """One case at several shapes."""

    gpu: Gpu
    case: str
    shapes: list[str]
    times: dict[Tuning, list[float]] = field(default_factory=dict)
    _by_steps: dict[object, tuple[float, int]] = field(default_factory=dict)
    _checksums: dict[int, int] = field(default_factory=dict)

    @cached_property
    def calls(self) -> list[Call]:
        return [space.call_of(self.case, shape) for shape in self.shapes]

    @property
    def default(self) -> Tuning:
        default: Tuning = space.default_of(self.gpu, self.calls[0])
        return default

    def best(self, count: int) -> list[Tuning]:
        """Tunings that come to the same launches count once."""
        distinct = {tuple(times): tuning for tuning, times in reversed(self.times.items())}
        return [
            distinct[times] for times in sorted(distinct, key=statistics.geometric_mean)[:count]
        ]

    def plans(self, tunings: Iterable[Tuning]) -> dict[Tuning, list[Plan]]:
        fresh = (tuning for tuning in dict.fromkeys(tunings) if tuning not in self.times)
        return {t: [space.plan_with(self.gpu, call, t) for call in self.calls] for t in fresh}

    def time(self, tuning: Tuning, plans: list[Plan]) -> None:
        from scripts.tuning.stopwatch import measure

        self.times[tuning] = []
        for index, (call, plan) in enumerate(zip(self.calls, plans, strict=True)):
            if plan.steps not in self._by_steps:
                self._by_steps[plan.steps] = measure(call, plan)
            microseconds, checksum = self._by_steps[plan.steps]
            exact = "norm" not in self.case and "softmax" not in self.case  # sums differ in order
            if exact and checksum != self._checksums.setdefault(index, checksum):
                raise SystemExit(f"{self.case} gives other bytes with {tuning}")
            self.times[tuning].append(round(microseconds, 2))


def usable(pool: Executor, gpu: Gpu, plans: dict[Tuning, list[Plan]]) -> dict[Tuning, list[Plan]]:
    kernels = list({kernel for each in plans.values() for plan in each for kernel in plan.kernels})
    verdicts = dict(zip(kernels, pool.map(space.is_usable, kernels, repeat(gpu)), strict=True))
    return {
        tuning: each
        for tuning, each in plans.items()
        if all(verdicts[kernel] for plan in each for kernel in plan.kernels)
    }


def save(searches: list[Search], path: Path) -> None:
    rows = [
        {"case": search.case, "shapes": search.shapes, **asdict(tuning), "us": times}
        for search in searches
        for tuning, times in search.times.items()
    ]
    path.write_text(json.dumps(rows, default=str))


def main() -> None:
    cases = [case for name in FAMILIES_OF_KERNELS for case in FAMILIES[name].cases]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases)
    parser.add_argument("--shapes", nargs="+", default=SHAPES)
    parser.add_argument("--apart", action="store_true", help="tune each shape by itself")
    parser.add_argument("--no-grid", action="store_true", help="climb from the current tuning")
    parser.add_argument("--rounds", type=int, default=2, help="of climbing")
    parser.add_argument("--seconds", type=float, default=600, help="start no new case after this")
    parser.add_argument("--compile-only", action="store_true", help="fill the cache; needs no GPU")
    parser.add_argument("--output", type=Path, default=Path("tunings.json"))
    args = parser.parse_args()

    deadline = time.monotonic() + args.seconds
    gpu = ARCHITECTURES[90] if args.compile_only else devices.get(0).gpu
    groups = [[shape] for shape in args.shapes] if args.apart else [args.shapes]
    searches = [Search(gpu, case, shapes) for case in args.cases for shapes in groups]
    if not args.compile_only:
        import torch

        torch.cuda.set_stream(torch.cuda.Stream())  # the default stream cannot be captured
    workers = min(7, os.cpu_count() or 1)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        for round_ in range(1 if args.compile_only else 1 + args.rounds):
            for search in searches:
                if time.monotonic() > deadline:
                    break
                if round_ == 0:
                    around = space.neighbours if args.no_grid else space.grid
                    tunings = [search.default, *around(search.default)]
                else:
                    tunings = [n for best in search.best(CLIMBERS) for n in space.neighbours(best)]
                for tuning, plans in usable(pool, gpu, search.plans(tunings)).items():
                    if not args.compile_only:
                        search.time(tuning, plans)
                save(searches, args.output)
    for search in filter(lambda search: search.times, searches):
        (best,), default = search.best(1), search.default
        changes = {k: v for k, v in asdict(best).items() if v != getattr(default, k)}
        print(
            search.case,
            *search.shapes,
            search.times.get(default),
            "->",
            search.times[best],
            changes,
        )


if __name__ == "__main__":
    main()
