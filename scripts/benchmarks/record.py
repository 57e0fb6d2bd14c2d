"""The benchmark record: a JSON list with a row for each case and shape, or for each loss."""

import json
from math import prod
from pathlib import Path
from typing import NotRequired, TypedDict

from scripts.benchmarks.cases import FAMILIES, Task, extents
from scripts.marked import DOCS

OURS = "te_rtc"
PATH = DOCS / "benchmarks.json"


class Ragged(TypedDict):
    shape: str
    us: float
    of_aligned: float  # its bandwidth over that of the row's own shape


class OtherWay(TypedDict):
    us: float
    peak_mib: int


class Row(TypedDict):
    family: str
    case: str
    shape: str
    gpu: str
    us: float
    peers: dict[str, float]  # microseconds, in the same run
    software: str
    of_copy: NotRequired[float]  # the least bytes over the time, over a copy kernel's rate
    failed_peers: NotRequired[list[str]]
    ragged: NotRequired[Ragged]
    compile_s: NotRequired[float]  # of the slowest kernel that this row was the first to need
    peak_mib: NotRequired[dict[str, int]]  # of te_rtc and of each peer, weights included
    layers: NotRequired[int]  # of the stack that was timed, where the times are for each layer
    replayed: NotRequired[float]  # the share of te_rtc's timed passes that were one graph launch
    dense_us: NotRequired[float]  # of te.gemm, for as many FLOPs as a grouped GEMM
    tokens_per_s: NotRequired[int]
    busy: NotRequired[float]  # the share of te_rtc's step in which the GPU had work
    kernel_shares: NotRequired[dict[str, float]]  # of the time of that work, by kind of kernel
    no_logits: NotRequired[OtherWay]  # te_rtc after convert(model, logits=False)
    nvfp4: NotRequired[OtherWay]  # with frozen="nvfp4", where the row itself has "fp8"
    not_frozen: NotRequired[OtherWay]  # with BF16 weights, likewise
    frozen_bytes: NotRequired[dict[str, float]]  # over the same weights' in BF16, by `frozen`
    fastest_ways: NotRequired[dict[str, str]]  # of each peer whose plain way was not its fastest
    first_step_s: NotRequired[dict[str, float]]  # of te_rtc and of a peer, from empty caches


def task_of(row: Row) -> Task:
    return Task(row["family"], row["case"], row["shape"])


def absent_peers(row: Row) -> list[str]:
    """Those that failed in some way, or did not run."""
    failed = row.get("failed_peers", ())
    return [peer for peer in task_of(row).peers if peer in failed or peer not in row["peers"]]


def fastest_peer(row: Row) -> str:
    """Empty if there is none."""
    return min(row["peers"], key=row["peers"].__getitem__, default="")


def speedup(row: Row) -> float | None:
    """Over the fastest peer."""
    return min(row["peers"].values()) / row["us"] if row["peers"] else None


def read(path: Path) -> list[Row]:
    return json.loads(path.read_text("utf-8")) if path.exists() else []


def write(path: Path, rows: list[Row]) -> None:
    draft = path.with_name(f"{path.name}.draft")
    draft.write_text("[" + ",".join(f"\n  {json.dumps(row)}" for row in rows) + "\n]\n", "utf-8")
    draft.replace(path)


def ordered(rows: list[Row]) -> list[Row]:
    """As in FAMILIES, then from the largest shape down. Unknown cases go last, as they are."""
    cases = [(name, case) for name, family in FAMILIES.items() for case in family.cases]

    def place(row: Row) -> tuple[int, ...]:
        if (row["family"], row["case"]) not in cases:
            return (len(cases),)
        sizes = extents(row["shape"])
        return cases.index((row["family"], row["case"])), -prod(sizes), *reversed(sizes)

    return sorted(rows, key=place)


def merged(old: list[Row], new: list[Row]) -> tuple[list[Row], list[Row]]:
    """The updated record, and the rows that it leaves out lest a family mix two cards."""
    replaced = {(row["family"], row["case"], row["shape"]) for row in new}
    cards = {row["family"]: row["gpu"] for row in new}
    rest = [row for row in old if (row["family"], row["case"], row["shape"]) not in replaced]
    kept = [row for row in rest if cards.get(row["family"], row["gpu"]) == row["gpu"]]
    return ordered(kept + new), [row for row in rest if row not in kept]


def print_removed(rows: list[Row]) -> None:
    for row in rows:
        print(f"Removed, as its family is now from another card: {row}")


def update(path: Path, new: list[Row]) -> None:
    rows, removed = merged(read(path), new)
    write(path, rows)
    print_removed(removed)
