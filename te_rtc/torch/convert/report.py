"""What `convert` returns."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Conversion:
    """By their names in the model. Each module with its own parameters is converted or skipped."""

    converted: dict[str, str] = field(default_factory=dict)  # what each became
    skipped: dict[str, str] = field(default_factory=dict)  # why each is as it was
    caveats: dict[str, str] = field(default_factory=dict)  # why an FP8 layer may be bypassed
    # Of a Hugging Face model's blocks, attention and loss.
    fused: dict[str, str] = field(default_factory=dict)
    unfused: dict[str, str] = field(default_factory=dict)
    # Of one token's FLOPs in matmuls with weights, counting only the experts that it visits.
    fp8_share: float | None = None
    frozen: dict[str, str] = field(default_factory=dict)  # by parameter: how each is stored
    attention: dict[str, str] = field(default_factory=dict)  # under a recipe with fp8_attention

    def __repr__(self) -> str:
        sections = {"Converted": self.converted, "Left alone": self.skipped}
        optional = {"In FP8 only when called": self.caveats}
        optional |= {"Fused": self.fused, "Not fused": self.unfused, "Frozen": self.frozen}
        optional["Attention"] = self.attention
        sections |= {title: outcomes for title, outcomes in optional.items() if outcomes}
        lines = [line for section in sections.items() for line in _lines(*section)]
        if self.fp8_share is not None:
            lines.append(f"In FP8: {self.fp8_share:.0%} of a token's matmul FLOPs")
        return "\n".join(lines)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(Conversion()) | state)  # one from version 0.1.0 has fewer fields


def _lines(title: str, outcomes: dict[str, str]) -> Iterator[str]:
    """Names that differ only in their numbers share a line."""
    yield f"{title}: {len(outcomes)}"
    alike = defaultdict(list)
    for name, outcome in outcomes.items():
        alike[re.sub(r"\b\d+\b", "*", name), outcome].append(name or "(the model)")
    for (pattern, outcome), names in alike.items():
        label = f"{pattern} ({len(names)})" if len(names) > 1 else names[0]
        yield f"  {label}: {outcome}"
