#!/usr/bin/env python3
"""Time te_rtc and its peers in one run, and update the benchmark record.

Needs PyTorch with CUDA. Lists are separated by commas. The exit status is 1 if a step failed;
a missed target is only reported.
"""

import argparse
import os
import re
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Iterator
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from scripts.benchmarks import record, report
from scripts.benchmarks.cases import FAMILIES, PEER_TITLES, Task, select, shares
from scripts.benchmarks.step import plan
from scripts.benchmarks.step.ways import NO_RECIPE
from scripts.yardstick.isolation import Failure, Result, Steps, isolated
from scripts.yardstick.turns import MAX_WORKERS, Turn

STEP_SECONDS, OTHER_SECONDS = 570, 360


def list_of(choices: Collection[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        if unknown := [word for word in text.split(",") if word not in choices]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is none of {', '.join(choices)}")
        return text.split(",")

    return parse


def shapes(text: str) -> list[str]:
    if not all(re.fullmatch(r"[1-9]\d*(x[1-9]\d*){1,3}", shape) for shape in text.split(",")):
        raise argparse.ArgumentTypeError(
            f"got {text!r}; use MxN, MxNxK for gemm, or BxSxHxD for attention"
        )
    return text.split(",")


def recipes(text: str) -> list[str]:
    from te_rtc import training

    known = [name for name in training.__all__ if name.endswith("Scaling")]
    return list_of([*known, NO_RECIPE])(text)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--family", type=list_of(FAMILIES), default=list(FAMILIES), help=", ".join(FAMILIES))
    add("--cases", type=lambda text: text.split(","), help="default: all")
    add("--shapes", type=shapes, help="default: each family's standard ones")
    peers = [*PEER_TITLES, "none"]
    add("--peers", type=list_of(peers), default=list(PEER_TITLES), help=", ".join(peers))
    add(
        "--output",
        type=Path,
        help="the record to update after every row (default: docs/benchmarks.json, or none with "
        "--kernels or --recipes)",
    )
    add(
        "--timeout",
        type=float,
        help=f"seconds for the whole run (default: {STEP_SECONDS} for the step family, plus "
        f"{OTHER_SECONDS} for the others)",
    )
    add(
        "--cache",
        type=Path,
        help="a kernel cache to use (default: an empty one, to time compiles and first steps)",
    )
    add("--kernels", type=Path, help="write the kernels of te_rtc's steps here, by share of time")
    add(
        "--recipes",
        type=recipes,
        default=[],
        help="also print the times of te_rtc's steps under these, such as DelayedScaling or None",
    )
    add("--merge", type=Path, nargs="+", help="only add these records' rows; needs no GPU")
    add("--docs", action="store_true", help="only regenerate docs/performance.md; needs no GPU")
    return parser


def work(tasks: list[Task], peers: list[str], folder: Path, until: float, steps: Steps) -> None:
    turn = Turn(folder)
    from scripts.benchmarks import worker  # imports torch, which the parent can do without

    worker.run(tasks, peers, turn, until, steps)


def row_events(
    tasks: list[Task], peers: list[str], folder: Path, seconds: float
) -> Iterator[Result | Failure]:
    """Of the families whose sides take turns in one process."""
    shared = peers, folder, time.time() + 0.6 * seconds
    dealt = enumerate(shares(tasks, min(MAX_WORKERS, os.cpu_count() or 1)))
    return isolated({f"worker {i}": partial(work, share, *shared) for i, share in dealt}, seconds)


def events(tasks: list[Task], args: argparse.Namespace) -> Iterator[Result | Failure]:
    steps = [task for task in tasks if task.family == "step"]
    others = [task for task in tasks if task not in steps]
    seconds = args.timeout or STEP_SECONDS * bool(steps) + OTHER_SECONDS * bool(others)
    deadline = time.time() + seconds
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["TE_RTC_CACHE_DIR"] = str(args.cache or folder / "kernels")  # for the workers
        yield from row_events(others, args.peers, folder, seconds)
        if steps:
            options = {"cold": not args.cache, "recipes": args.recipes, "kernels": args.kernels}
            left = max(0, deadline - time.time())
            yield from plan.events(steps, args.peers, folder, left, **options)


def collect(stream: Iterator[Result | Failure], expected: int, output: Path | None) -> int:
    """Writes each row as it comes or changes, prints them all, and gives an exit status."""
    start, old = time.time(), record.read(output) if output else []
    found: dict[Task, record.Row] = {}
    failures: list[Failure] = []
    missing: set[str] = set()
    for event in stream:
        if isinstance(event, Failure):
            failures.append(event)
            print(f"{time.time() - start:4.0f} s  FAILED {event.name}", flush=True)
        elif event.name == "missing":
            missing.update(event.value)
        else:
            print(f"{time.time() - start:4.0f} s  {event.name}", flush=True)
            if event.value:
                found[record.task_of(event.value)] = event.value
                if output:
                    record.write(output, record.merged(old, list(found.values()))[0])

    rows = record.ordered(list(found.values()))
    for family in dict.fromkeys(row["family"] for row in rows):
        print(f"\n{family}: {report.family_table(rows, family)}")
    print(f"\n{report.targets_table(rows)}\n")
    record.print_removed(record.merged(old, rows)[1])
    for failure in failures:
        print(f"FAILED {failure.name}: {failure.reason}")
    if missing:
        print(f"Peers that are not installed: {', '.join(sorted(missing))}")
    kept = f"kept in {output}" if output else "kept in no record"
    print(f"{len(rows)} of {expected} rows in {time.time() - start:.0f} s, {kept}")
    return int(bool(failures) or len(rows) < expected)


def main() -> int:
    parser = make_parser()
    args = parser.parse_args()
    if args.merge:
        if absent := [part for part in args.merge if not part.is_file()]:
            parser.error(f"--merge: there is no file {absent[0]}")
        for part in args.merge:  # later ones replace the rows of earlier ones
            record.update(args.output or record.PATH, record.read(part))
    if args.docs:
        for path, text in report.generated().items():
            path.write_text(text, "utf-8")
    if args.merge or args.docs:
        return 0
    try:
        tasks = select(args.family, args.cases, args.shapes)
    except ValueError as error:
        parser.error(str(error))
    is_trial = bool(args.kernels or args.recipes)
    if is_trial and not any(task.family == "step" for task in tasks):
        parser.error("--kernels and --recipes need a row of the step family")

    from te_rtc.runtime import devices

    if not devices.count():
        sys.exit("The benchmarks need an NVIDIA GPU, and there is none.")
    output = args.output or (None if is_trial else record.PATH)
    for path in filter(None, (output, args.kernels)):
        path.parent.mkdir(parents=True, exist_ok=True)
    return collect(events(tasks, args), len(tasks), output)


if __name__ == "__main__":
    sys.exit(main())
