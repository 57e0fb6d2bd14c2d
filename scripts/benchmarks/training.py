"""A row of the training family: whole steps, timed by the wall clock, and their peak memory."""

import gc
from functools import partial
from importlib.util import find_spec

import torch

from scripts.benchmarks import models
from scripts.benchmarks.cases import Task
from scripts.benchmarks.record import OURS, Row
from scripts.benchmarks.rows import new_row
from scripts.yardstick import timing
from scripts.yardstick.compile_peer import prepare
from scripts.yardstick.inputs import Call
from scripts.yardstick.isolation import Steps
from scripts.yardstick.peers import installed

SECONDS = 90  # for a side to import, compile and take its first steps


class TrainingJob:
    def __init__(self, task: Task, peers: list[str], steps: Steps) -> None:
        self.task, self.steps = task, steps
        peer = "compile" if task.model == "layer" else "bf16"
        wanted = [peer] if peer in peers else []
        self.peers = [peer for peer in wanted if installed(peer)]
        self.missing = [peer for peer in wanted if peer not in self.peers]
        self.sides = [OURS, *self.peers]
        if task.model == "llama" and not find_spec("transformers"):
            self.sides, self.missing = [], ["transformers"]

    def compile(self) -> None:
        def first_step(side: str) -> None:
            prepare(models.build(self.task, fp8=side == OURS, shallow=True))
            torch.cuda.synchronize()

        for side in self.sides:
            self.steps.attempt(f"{self.task}: {side}", partial(first_step, side), SECONDS)
        gc.collect()
        gc.freeze()  # later collections, some in the midst of a step, skip what the imports made

    def warm(self, side: str) -> tuple[Call, int]:
        """A step, and the most MiB that it holds: weights, data, activations and gradients."""
        gc.collect()
        torch.cuda.empty_cache()
        others = torch.cuda.memory_allocated()
        step = models.build(self.task, fp8=side == OURS)
        step()
        torch.cuda.reset_peak_memory_stats()
        step()
        return step, (torch.cuda.max_memory_allocated() - others) >> 20

    def measure(self, copy_rate: float | None) -> Row | None:
        calls, peaks = {}, {}
        for side in self.sides:
            warm = self.steps.attempt(f"{self.task}: {side}", partial(self.warm, side), SECONDS)
            if warm:
                calls[side], peaks[side] = warm
        times = self.steps.attempt(f"{self.task}: timing", partial(timing.step_microseconds, calls))
        if row := new_row(self.task, times or {}, self.peers, self.steps):
            row["peak_mib"] = peaks
        return row
