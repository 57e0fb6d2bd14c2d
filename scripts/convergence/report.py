"""Final losses, each judged against that of BF16."""

from scripts import marked

BASELINE = "BF16"
WITH_ATTENTION = " with FP8 attention"  # after the name of a recipe
TOLERANCE, OWN_TOLERANCES = 0.01, {"NVFP4BlockScaling": 0.03}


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
