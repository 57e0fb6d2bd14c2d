"""The ways in which each side takes a step, and what a worker reports of one."""

from collections.abc import Sequence
from typing import NamedTuple

from scripts.benchmarks.cases import Task
from scripts.benchmarks.record import OURS

PLAIN, NO_LOGITS, GRAPH, LARGE_CHUNKS = "", "logits=False", "CUDA graph", "large chunks"
NO_RECIPE, NVFP4, NOT_FROZEN = "None", "frozen='nvfp4'", "not frozen"
COMPILED = "compile", "torchao"


class Run(NamedTuple):
    task: Task
    side: str
    way: str = PLAIN  # for te_rtc, it may also be the name of a recipe

    @property
    def frozen(self) -> str | None:
        """As `convert` gets it."""
        if self.side != OURS or self.task.case not in ("lora", "decode") or self.way == NOT_FROZEN:
            return None
        return "nvfp4" if self.way == NVFP4 else "fp8"

    def __str__(self) -> str:
        return f"{self.task}: {self.side}" + (f", {self.way}" if self.way else "")


class Timed(NamedTuple):
    run: Run
    us: float
    peak_mib: int | None  # None for a graph, whose replays allocate nothing
    first_loss: float
    gpu: str
    software: str
    frozen_bytes: float | None = None  # over the same weights' in BF16


class Profiled(NamedTuple):
    run: Run
    busy: float
    times: dict[str, float]  # microseconds a step, by the kernel's name
    text: str  # the report of convert, and the kernels by their share of the time


class FirstStep(NamedTuple):
    run: Run
    seconds: float


def runs(task: Task, side: str, recipes: Sequence[str] = ()) -> list[Run]:
    others = [*_our_ways(task), *recipes] if side == OURS else _peers_ways(task, side)
    return [Run(task, side, way) for way in (PLAIN, *others)]


def _our_ways(task: Task) -> list[str]:
    usual = [NO_LOGITS] if task.has_vocabulary else []
    return {"lora": [*usual, NVFP4], "decode": [NOT_FROZEN]}.get(task.case, usual)


def _peers_ways(task: Task, peer: str) -> list[str]:
    """Adapters are many small kernels, so with them any peer may be waiting for the host."""
    ways = [LARGE_CHUNKS] if peer == "liger" else []
    return [*ways, GRAPH] if peer in COMPILED or task.case == "lora" else ways
