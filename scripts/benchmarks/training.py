"""A row of the training family: whole steps, timed by the wall clock, and their peak memory."""

import gc
from functools import partial

import torch

from scripts.benchmarks import models
from scripts.benchmarks.cases import Task
from scripts.benchmarks.record import OURS, Row, new_row
from scripts.yardstick import timing
from scripts.yardstick.compile_peer import prepare
from scripts.yardstick.inputs import Call
from scripts.yardstick.isolation import Steps

SECONDS = 90  # for a side to import, compile and take its first steps


class TrainingJob:
    def __init__(self, task: Task, peers: list[str], steps: Steps) -> None:
        self.task, self.steps = task, steps
        self.peer = models.PEERS[task.case.partition("_")[0]]
        self.sides = [OURS, self.peer] if self.peer in peers else [OURS]

    def compile(self) -> None:
        def first_step(side: str) -> None:
            prepare(models.build(self.task.case, self.task.shape, fp8=side == OURS, shallow=True))
            torch.cuda.synchronize()

        for side in self.sides:
            self.steps.attempt(f"{self.task}: {side}", partial(first_step, side), SECONDS)
        gc.collect()

    def warm(self, side: str) -> tuple[Call, int]:
        """A step, and the most MiB that it holds: weights, data, activations and gradients."""
        gc.collect()
        others = torch.cuda.memory_allocated()
        step = models.build(self.task.case, self.task.shape, fp8=side == OURS)
        step()
        torch.cuda.reset_peak_memory_stats()
        step()
        return step, (torch.cuda.max_memory_allocated() - others) >> 20

    def measure(self, copy_rate: float | None) -> Row | None:
        calls, peaks = {}, {}
        for side in self.sides:
            if warm := self.steps.attempt(f"{self.task}: {side}", partial(self.warm, side), SECONDS):
                calls[side], peaks[side] = warm
        times = self.steps.attempt(f"{self.task}: timing", partial(timing.step_microseconds, calls))
        row = new_row(self.task, times or {}, self.sides, self.steps.failed)
        if row:
            row["peak_mib"] = peaks
        return row
