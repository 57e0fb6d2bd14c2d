"""One process's share of the rows. Workers compile side by side, then measure one at a time."""

import time
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from math import prod

import torch

from scripts.benchmarks import attention
from scripts.benchmarks.cases import ADAMW_CASES, FAMILIES, Task, extents
from scripts.benchmarks.grouped import GroupedJob
from scripts.benchmarks.linear_loss import LinearLossJob
from scripts.benchmarks.optimizer import OptimizerJob
from scripts.benchmarks.ours import te_rtc_case
from scripts.benchmarks.record import OURS, Row
from scripts.benchmarks.rows import new_row
from scripts.benchmarks.scaling import ScalingJob
from scripts.benchmarks.trainer import TrainerJob
from scripts.benchmarks.training import TokenCountsJob, TrainingJob
from scripts.compiles import watch_loads
from scripts.yardstick import timing
from scripts.yardstick.compile_peer import prepare
from scripts.yardstick.inputs import Call, Inputs, Side, rotation
from scripts.yardstick.isolation import Steps
from scripts.yardstick.peers import PEERS, installed
from scripts.yardstick.turns import Turn
from te_rtc.interop.dispatch import forced_capability

RAGGED = "te_rtc ragged"
SPECIAL_JOBS = {  # by family, or by case
    "linear_cross_entropy": LinearLossJob,
    **dict.fromkeys(ADAMW_CASES, OptimizerJob),
    "grouped": GroupedJob,
    "scaling": ScalingJob,
    "training": TrainingJob,
    "host_layer": TrainingJob,
    "layer": TrainingJob,
    "token_counts": TokenCountsJob,
    "trainer": TrainerJob,
}


def run(tasks: list[Task], peers: list[str], turn: Turn, until: float, steps: Steps) -> None:
    """Compiling ahead stops at the time `until`, so that some rows are measured in any case."""
    steps.probe = lambda: torch.randn(1, device="cuda").item()
    todo = [task for task in tasks if str(task) not in steps.recorded]
    jobs = [
        SPECIAL_JOBS.get(task.family, SPECIAL_JOBS.get(task.case, Job))(task, peers, steps)
        for task in todo
    ]
    steps.record("missing", [peer for job in jobs for peer in job.missing])
    for job in jobs:
        # Not the GEMMs: their first call may time cuBLASLt's algorithms.
        if not job.task.is_gemm and not job.task.is_host and time.time() < until:
            with its_path(job.task):
                job.compile()
            torch.cuda.synchronize()
            torch.cuda.empty_cache()  # all the workers share the GPU's memory

    turn.wait()
    # The first try also raises the GPU's clocks, and a low rate would flatter every row.
    copy_rate = steps.attempt("copy", lambda: max(timing.copy_rate() for _ in range(2)))
    for job in jobs:
        with its_path(job.task):
            row = job.measure(copy_rate)
        if row:
            steps.record(str(job.task), row)


def its_path(task: Task) -> AbstractContextManager[None]:
    capability = FAMILIES[task.family].capability
    return forced_capability(capability) if capability else nullcontext()


class Job:
    def __init__(self, task: Task, peers: list[str], steps: Steps) -> None:
        self.task, self.steps = task, steps
        self.compile_seconds: list[float] = []
        wanted = [peer for peer in task.peers if peer in peers]
        self.peers = [peer for peer in wanted if task.is_attention or installed(peer)]
        self.missing = [peer for peer in wanted if peer not in self.peers]
        ours, theirs = te_rtc_case, PEERS
        if task.is_attention:
            ours, theirs = partial(attention.te_rtc_case, task.family), attention.PEERS
        self.sides: dict[str, tuple[Side, str]] = {OURS: (ours, task.shape)}
        if task.ragged_shape:
            self.sides[RAGGED] = ours, task.ragged_shape
        self.sides |= {peer: (theirs[peer], task.shape) for peer in self.peers}

    def step(self, side: str) -> str:
        return f"{self.task}: {side}"

    def compile(self) -> None:
        def first_call(side: Side, shape: str) -> None:
            if call := side(self.task.case, Inputs(shape)):
                prepare(call)
            torch.cuda.synchronize()

        with watch_loads() as loads:
            for name, (side, shape) in self.sides.items():
                seconds = 90 if name in self.peers else 30  # a kernel of ours may hang
                self.steps.attempt(self.step(name), partial(first_call, side, shape), seconds)
        self.compile_seconds = [load.compile_seconds for load in loads if load.compile_seconds]

    def gpu_times(self) -> dict[str, float] | None:
        sets = {shape: rotation(shape) for shape in {shape for _, shape in self.sides.values()}}
        recordings, calls = {}, timing.MIN_CALLS
        if self.task.is_attention and self.task.case != "decode":  # a few milliseconds to a graph
            calls = min(calls, 8192 // extents(self.task.shape)[1] + 1)
        for name, (side, shape) in self.sides.items():
            record = partial(timing.record, side, self.task.case, sets[shape], calls)
            if recording := self.steps.attempt(self.step(name), record):
                recordings[name] = recording
        # GEMMs run at the power limit, where the clock wanders by several percent.
        rounds = 48 if self.task.is_gemm else 12
        measure = partial(timing.gpu_microseconds, recordings, rounds)
        return self.steps.attempt(self.step("timing"), measure)

    def host_times(self) -> dict[str, float] | None:
        def warm(side: Side) -> Call | None:
            if call := side(self.task.case, data):
                call()
            return call

        data, calls = Inputs(self.task.shape), {}
        for name, (side, _) in self.sides.items():
            if call := self.steps.attempt(self.step(name), partial(warm, side)):
                calls[name] = call
        return self.steps.attempt(self.step("timing"), partial(timing.host_microseconds, calls))

    def measure(self, copy_rate: float | None) -> Row | None:
        task = self.task
        times = self.host_times() if task.is_host else self.gpu_times()
        row = new_row(task, times or {}, self.peers, self.steps)
        if not (row and times):
            return None
        if task.bytes_moved and copy_rate:
            row["of_copy"] = round(task.bytes_moved / times[OURS] / copy_rate, 3)
        if task.ragged_shape and RAGGED in times:
            size = prod(extents(task.ragged_shape)) / prod(extents(task.shape))
            row["ragged"] = {
                "shape": task.ragged_shape,
                "us": round(times[RAGGED], 2),
                "of_aligned": round(size * times[OURS] / times[RAGGED], 3),
            }
        if self.compile_seconds:
            row["compile_s"] = round(max(self.compile_seconds), 2)
        return row
