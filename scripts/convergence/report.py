"""Final losses, each judged against that of BF16, and their rows in the benchmark record."""

from pathlib import Path
from typing import TypedDict

from scripts import marked
from scripts.benchmarks import record

FAMILY = "convergence"
MODELS = {  # by framework
    "torch": "PyTorch",
    "transformers": "Trainer, Llama",
    "moe": "Trainer, experts",
    "jax": "JAX",
}
BASELINE = "BF16"
WITH_ATTENTION = " with FP8 attention"  # after the name of a recipe
TOLERANCE, OWN_TOLERANCES = 0.01, {"NVFP4BlockScaling": 0.03}


class Loss(TypedDict):
    """A row of the record."""

    family: str
    case: str  # the framework and the run, with a space between
    shape: str  # batch x tokens
    gpu: str
    loss: float
    bf16_loss: float  # from the same command


def keep(path: Path, framework: str, shape: str, gpu: str, losses: dict[str, float]) -> None:
    """Updates the record at `path`, once `losses` has that of BF16."""
    if (baseline := losses.get(BASELINE)) is None:
        return
    shared = {"shape": shape, "gpu": gpu, "bf16_loss": round(baseline, 6)}
    new = [
        Loss(family=FAMILY, case=f"{framework} {run}", **shared, loss=round(loss, 6))
        for run, loss in losses.items()
        if run != BASELINE
    ]
    record.update(path, new)


def recorded_table(rows: list[record.Row | Loss]) -> str:
    """Empty if the record has no losses."""
    lines, cards = [], set()
    for row in (row for row in rows if row["family"] == FAMILY):
        framework, _, run = row["case"].partition(" ")
        loss, baseline = row["loss"], row["bf16_loss"]
        figures = f"{loss:.4f}", f"{baseline:.4f}", f"{loss / baseline - 1:+.2%}"
        lines.append((MODELS[framework], row["shape"], run, *figures))
        cards.add(row["gpu"])
    header = "Model", "Shape", "Recipe", "te_rtc", BASELINE, f"Over {BASELINE}"
    table = marked.table(header, sorted(lines))
    return f"Held-out loss. {', '.join(cards)}.\n\n{table}" if lines else ""


def conclude(losses: dict[str, float]) -> int:
    """Prints held-out losses by run. The result is an exit status: 1 if any is too far off."""
    gaps = {name: loss / losses[BASELINE] - 1 for name, loss in losses.items() if name != BASELINE}
    allowed = {name: OWN_TOLERANCES.get(name.split()[0], TOLERANCE) for name in gaps}
    close = {name: abs(gap) <= allowed[name] for name, gap in gaps.items()}  # a NaN is not
    rows = [(BASELINE, f"{losses[BASELINE]:.4f}", "", "")]
    for name, gap in gaps.items():
        verdict = "yes" if close[name] else "no"
        if allowed[name] != TOLERANCE:
            verdict += f" (its limit is {allowed[name]:.0%})"
        rows.append((name, f"{losses[name]:.4f}", f"{gap:+.2%}", verdict))
    header = "Run", "Held-out loss", f"Over {BASELINE}", f"Within {TOLERANCE:.0%}"
    print(marked.table(header, rows))
    return int(not all(close.values()))
