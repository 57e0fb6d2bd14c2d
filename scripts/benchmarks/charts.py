"""Rows of the record as SVG bar charts."""

from collections.abc import Iterator
from statistics import geometric_mean
from typing import NamedTuple

from scripts.benchmarks.cases import LARGEST, PEER_TITLES, STEP_TITLES, Task, select
from scripts.benchmarks.record import Row, absent_peers, fastest_peer, speedup, task_of

_OURS, _THEIRS = "#2f7d32", "#8a8f98"
_WIDTH, _LONGEST, _TOP, _PITCH = 760, 500, 44, 34
_FASTEST = "the fastest peer"

# What the README shows: a title, its peer, and the rows whose speed-ups it is the mean of.
HEADLINES = (
    ("Trainer, varying lengths", "BF16, eager", select(["trainer"], ["varying_lengths"])),
    ("Linear, 1024 tokens", "BF16, eager", [Task("training", "linear_current", "1024x4096x4096")]),
    ("Linear, 1024 wide", "BF16, eager", [Task("training", "linear_current", "16384x1024x1024")]),
    ("Attention, forward", _FASTEST, select(["attention"], ["fwd", "fwd_causal"])),
    ("Attention, backward", _FASTEST, select(["attention"], ["bwd", "bwd_causal"])),
    ("Casts", _FASTEST, select(["cast"])),
    ("Block scales, activations", _FASTEST, select(["activation"])),
    ("Softmaxes", _FASTEST, select(["softmax"])),
    ("Norms", _FASTEST, select(["norm"])),
)


class Pair(NamedTuple):
    title: str
    ours: float
    theirs: float | None
    peer: str


def _text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{words}</text>'


def _svg(heading: str, rows: list[Row], pairs: list[Pair], unit: int) -> str:
    """Two bars for each pair, and a dashed line at 1, which is `unit` pixels."""
    left, height = 170, _TOP + _PITCH * len(pairs)

    def bar(y: int, value: float, colour: str, label: str) -> str:
        box = f'<rect x="{left}" y="{y}" width="{unit * value:.0f}" height="13" fill="{colour}"/>'
        return box + _text(left + unit * value + 5, y + 11, f"{value:.2f} {label}")

    cards = ", ".join(dict.fromkeys(row["gpu"] for row in rows))
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" '
        f'width="{_WIDTH}" font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
        _text(left, 20, f"{heading}, {cards}"),
        f'<path d="M{left + unit} {_TOP - 8}V{height}" stroke="#ccc" stroke-dasharray="4"/>',
    ]
    for index, pair in enumerate(pairs):
        y = _TOP + _PITCH * index
        parts += _text(left - 8, y + 18, pair.title, "end"), bar(y, pair.ours, _OURS, "te_rtc")
        if pair.theirs:
            parts.append(bar(y + 14, pair.theirs, _THEIRS, pair.peer))
    return "\n".join([*parts, "</svg>\n"])


def _fastest(row: Row) -> str:
    return PEER_TITLES.get(fastest_peer(row), "")


def copy_rates(rows: list[Row]) -> str:
    """Each case's share of the copy rate, for te_rtc and for its fastest peer."""

    def pair(row: Row) -> Pair:
        gain = speedup(row)
        return Pair(row["case"], row["of_copy"], gain and row["of_copy"] / gain, _fastest(row))

    return _svg(f"Share of the copy rate at {LARGEST}", rows, list(map(pair, rows)), 400)


def headlines(rows: list[Row]) -> Iterator[Pair]:
    """Every training step that has a peer, and those of HEADLINES that have all their rows."""
    for row in rows:
        if task_of(row).is_training_step and (gain := speedup(row)):
            absent = ", ".join(PEER_TITLES[peer] for peer in absent_peers(row))
            peer = _fastest(row) + (f" (incomplete: {absent})" if absent else "")
            yield Pair(f"{STEP_TITLES[row['case']]}, {row['shape']}", gain, 1, peer)
    gains = {task_of(row): speedup(row) for row in rows}
    for title, peer, tasks in HEADLINES:
        found = [gain for task in tasks if (gain := gains.get(task))]
        if len(found) == len(tasks):
            yield Pair(title, geometric_mean(found), 1, peer)


def speedups(rows: list[Row]) -> str:
    pairs = list(headlines(rows))
    unit = int(_LONGEST / max(pair.ours for pair in pairs))
    return _svg("Speed, with the peer's as 1", rows, pairs, min(unit, 270))
