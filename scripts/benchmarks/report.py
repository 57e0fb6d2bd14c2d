"""Rows of the record as tables, for the terminal and for docs/performance.md."""

import textwrap
from collections.abc import Callable
from dataclasses import astuple
from pathlib import Path

from scripts import marked
from scripts.benchmarks import charts, record, targets
from scripts.benchmarks.cases import FAMILIES, LARGEST, PEER_TITLES
from scripts.benchmarks.record import OURS, Row, speedup, task_of
from scripts.benchmarks.step.kinds import KINDS
from scripts.convergence import report as convergence

UNMEASURED = "Not measured yet."


def _peer_cell(peer: str, unit: float = 1) -> Callable[[Row], str]:
    def cell(row: Row) -> str:
        parts = (
            f"{row['peers'][peer] / unit:.1f}" if peer in row["peers"] else "",
            row.get("fastest_ways", {}).get(peer),
            "failed" if peer in row.get("failed_peers", ()) else "",
        )
        return ", ".join(filter(None, parts))

    return cell


def _teraflops(peer: str | None) -> Callable[[Row], str]:
    def cell(row: Row) -> str:
        flops = task_of(row).flops
        us = row["peers"].get(peer) if peer else row["us"]
        return f"{1e-6 * flops / us:.0f}" if flops and us else ""

    return cell


def _peak(*sides: str) -> Callable[[Row], str]:
    def cell(row: Row) -> str:
        peaks = row.get("peak_mib", {})
        return next((str(peaks[side]) for side in sides if side in peaks), "")

    return cell


def _scales(row: Row) -> bool:
    return row["family"] == "scaling"


def _other_way(way: str, key: str, unit: float, digits: int) -> Callable[[Row], str]:
    return lambda row: f"{row[way][key] / unit:.{digits}f}" if way in row else ""


def _frozen_bytes(frozen: str) -> Callable[[Row], str]:
    return lambda row: f"{share:.3f}" if (share := row.get("frozen_bytes", {}).get(frozen)) else ""


def _first_step(side: str) -> Callable[[Row], str]:
    return lambda row: f"{s:.1f}" if (s := row.get("first_step_s", {}).get(side)) else ""


def _share(kind: str) -> Callable[[Row], str]:
    return lambda row: f"{row['kernel_shares'][kind]:.0%}" if "kernel_shares" in row else ""


Columns = dict[str, Callable[[Row], str]]
NAMES: Columns = {"Case": lambda row: row["case"], "Shape": lambda row: row["shape"]}
COLUMNS: Columns = {
    "Layers": lambda row: str(row.get("layers", "")),
    "te_rtc": lambda row: f"{row['us']:.1f}",
    **{title: _peer_cell(peer) for peer, title in PEER_TITLES.items()},
    "Speed-up": lambda row: f"{gain:.2f}" if (gain := speedup(row)) and not _scales(row) else "",
    "Growth": lambda row: f"{1 / gain:.2f}" if (gain := speedup(row)) and _scales(row) else "",
    "Of copy": lambda row: f"{row['of_copy']:.2f}" if "of_copy" in row else "",
    "Ragged": lambda row: f"{row['ragged']['of_aligned']:.2f}" if "ragged" in row else "",
    "Of dense": lambda row: f"{row['dense_us'] / row['us']:.2f}" if "dense_us" in row else "",
    "TFLOP/s": _teraflops(None),
    **{f"{PEER_TITLES[peer]} TFLOP/s": _teraflops(peer) for peer in ("cudnn", "flash")},
    "Replayed": lambda row: f"{row['replayed']:.0%}" if "replayed" in row else "",
    "Peak MiB": _peak(OURS),
    "BF16's peak MiB": _peak("compile", "bf16"),
    "Liger's peak MiB": _peak("liger"),
    "A tenth's peak MiB": _peak("tenth"),
}
_STEP_PEERS = {peer: PEER_TITLES[peer] for peer in (*FAMILIES["step"].peers, "bf16")}
_OTHER_WAYS = {"no_logits": "With no logits", "nvfp4": "NVFP4", "not_frozen": "Not frozen"}
STEP_TABLES: dict[str, Columns] = {
    "Milliseconds a step": {
        OURS: lambda row: f"{row['us'] / 1e3:.1f}",
        **{title: _other_way(way, "us", 1e3, 1) for way, title in _OTHER_WAYS.items()},
        **{title: _peer_cell(peer, 1e3) for peer, title in _STEP_PEERS.items()},
        "Speed-up": COLUMNS["Speed-up"],
        "Tokens/s": lambda row: str(row.get("tokens_per_s", "")),
        "GPU busy": lambda row: f"{row['busy']:.0%}" if "busy" in row else "",
    },
    "Peak MiB": {
        OURS: _peak(OURS),
        **{title: _other_way(way, "peak_mib", 1, 0) for way, title in _OTHER_WAYS.items()},
        **{title: _peak(peer) for peer, title in _STEP_PEERS.items()},
    },
    "Bytes of the frozen weights, with BF16's as 1": {
        frozen.upper(): _frozen_bytes(frozen) for frozen in targets.FROZEN_BYTES
    },
    "Seconds to the first step": {OURS: _first_step(OURS), "torch.compile": _first_step("compile")},
}


def _table(caption: str, columns: Columns, rows: list[Row]) -> str:
    """Without empty rows and columns."""
    rows = [row for row in rows if any(cell(row) for cell in columns.values())]
    if not rows:
        return ""
    columns = {title: cell for title, cell in (NAMES | columns).items() if any(map(cell, rows))}
    table = marked.table(list(columns), ([cell(row) for cell in columns.values()] for row in rows))
    machines = dict.fromkeys(f"{row['gpu']}, {row['software']}" for row in rows)
    return f"{caption}. {'; '.join(machines)}.\n\n{table}"


def family_table(rows: list[Row], family: str) -> str:
    rows = [row for row in rows if row["family"] == family]
    tables = STEP_TABLES if family == "step" else {"Microseconds a call": COLUMNS}
    texts = (_table(caption, columns, rows) for caption, columns in tables.items())
    return "\n\n".join(filter(None, texts)) or UNMEASURED


def shares_table(rows: list[Row]) -> str:
    columns = {kind: _share(kind) for kind in KINDS}
    return _table("Shares of the kernels' time in te_rtc's step", columns, rows) or UNMEASURED


def targets_table(rows: list[Row], *, unmeasured: bool = False) -> str:
    """With `unmeasured`, it also has the targets that no row bears on."""
    verdicts = targets.verdicts(rows)
    lines = [astuple(v) for v in verdicts if unmeasured or v.outcome != targets.UNMEASURED]
    return marked.table(("Measure", "Target", "Figure", "Outcome"), lines) if lines else UNMEASURED


def break_even(rows: list[Row]) -> str:
    """For each training case, the shapes that gain over BF16 and those that do not."""
    gains: dict[str, dict[str, float]] = {}
    for row in rows:
        if row["family"] == "training" and (gain := speedup(row)):
            gains.setdefault(row["case"], {})[row["shape"]] = gain

    def shapes(case: str, faster: bool) -> str:
        return ", ".join(shape for shape, gain in gains[case].items() if (gain > 1) == faster)

    lines = [(case, shapes(case, True), shapes(case, False)) for case in gains]
    return marked.table(("Case", "Faster than BF16", "No faster"), lines) if lines else UNMEASURED


def headline(rows: list[Row]) -> str:
    """The README's sentence on whole training steps, from the rows on which every peer ran."""
    steps = [r for r in rows if task_of(r).is_training_step and not record.absent_peers(r)]
    steps = [row for row in steps if "eager" in row["peers"]]
    if not steps:
        return UNMEASURED

    def span(gains: list[float]) -> str:
        return f"{min(gains):.2f} to {max(gains):.2f}"

    best = span([gain for row in steps if (gain := speedup(row))])
    eager = span([row["peers"]["eager"] / row["us"] for row in steps])
    return textwrap.fill(
        f"With te_rtc's AdamW, a whole training step on an {steps[0]['gpu']} is then **{best} "
        "times as fast as the best of torch.compile, torchao and Liger**, and "
        f"{eager} times as fast as eager BF16.",
        width=100,
    )


def generated(docs: Path = marked.DOCS) -> dict[Path, str]:
    """What the files that come from docs/benchmarks.json should hold."""
    every, page = record.read(docs / record.PATH.name), docs / "performance.md"
    rows = [row for row in every if row["family"] in FAMILIES]
    charted = [row for row in rows if row["shape"] == LARGEST and "of_copy" in row]
    image = "![Each case's share of the copy rate](performance.svg)"
    parts = {family: family_table(rows, family) for family in FAMILIES}
    parts["targets"] = targets_table(rows, unmeasured=True)
    parts["chart"] = image if charted else UNMEASURED
    parts["break_even"] = break_even(rows)
    parts["kernel_shares"] = shares_table(rows)
    parts[convergence.FAMILY] = convergence.recorded_table(every) or UNMEASURED
    files = {docs / "performance.svg": charts.copy_rates(charted)} if charted else {}
    files[docs / "speed.svg"] = charts.speedups(rows)
    readme = docs.parent / "README.md"
    files[readme] = marked.filled(readme, {"step": headline(rows)})
    return files | {page: marked.filled(page, parts)}
