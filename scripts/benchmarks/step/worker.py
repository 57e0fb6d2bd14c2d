"""One side's process: it compiles beside the others, and then has the GPU to itself."""

import gc
import math
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from scripts.benchmarks.record import OURS
from scripts.benchmarks.rows import machine
from scripts.benchmarks.step import models, sides
from scripts.benchmarks.step.decoding import Generation
from scripts.benchmarks.step.ways import GRAPH, PLAIN, FirstStep, Profiled, Run, Timed
from scripts.benchmarks.training import WARM_STEPS
from scripts.yardstick import timeline, timing
from scripts.yardstick.isolation import Steps
from scripts.yardstick.turns import Turn

COMPILE_SECONDS, TIMING_SECONDS = 150, 60
BURSTS, BURST_STEPS, BURST_SECONDS = 3, 3, 0.25  # a burst has at least so many of each


def _release() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def _replayed(step: sides.Step) -> Callable[[], Tensor]:
    """The whole step as one CUDA graph, optimizer included, so the host costs nothing."""
    recording = timing.record_calls([step])
    return lambda: (recording.graph.replay(), recording.outputs[0])[1]


def _warm(run: Run, model: nn.Module, batch: sides.Batch) -> tuple[sides.Step | Generation, float]:
    step = sides.step_of(run, model, batch)
    first_loss = float(step())
    for _ in range(WARM_STEPS if run.side == OURS else 0):
        step()
    return step, first_loss


def timed(run: Run) -> Timed:
    others = torch.cuda.memory_allocated()
    model, batch = models.build(run.task)
    step, first_loss = _warm(run, model, batch)
    call = _replayed(step) if run.way == GRAPH else step
    torch.cuda.reset_peak_memory_stats()
    count = max(BURST_STEPS, math.ceil(BURST_SECONDS / timing.mean_seconds([call])))
    seconds = statistics.median(timing.mean_seconds([call] * count) for _ in range(BURSTS))
    if not math.isfinite(last_loss := float(call())):  # a GPU multiplies NaNs with less power
        raise FloatingPointError(f"the loss went from {first_loss:.3f} to {last_loss}")
    peak = None if run.way == GRAPH else (torch.cuda.max_memory_allocated() - others) >> 20
    frozen_bytes = sides.frozen_bytes(model) if run.frozen else None
    return Timed(run, 1e6 * seconds, peak, first_loss, *machine(), frozen_bytes)


def profiled(run: Run, step_us: float) -> Profiled:
    """The GPU's time is set against `step_us`, because the profiler slows the host."""
    step, _ = _warm(run, *models.build(run.task))
    count = BURST_STEPS if run.task.is_training_step else 1  # a generation is many passes
    kernels = timeline.kernels(timeline.spans(step, count), count)
    busy = sum(kernel.us for kernel in kernels) / step_us
    heading = f"## {run}: {step_us / 1e3:.1f} ms, {busy:.0%} busy"
    text = f"{heading}\n\n```text\n{step.report}\n```\n\n{timeline.table(kernels, step_us)}\n"
    return Profiled(run, min(busy, 1.0), {kernel.name: kernel.us for kernel in kernels}, text)


def run(todo: list[Run], profile_all: bool, turn: Turn, until: float, steps: Steps) -> None:
    """Compiling ahead stops at the time `until`, so that some rows are measured in any case."""

    def attempt(name: str, action: Callable[[], object], seconds: int) -> object:
        result = steps.attempt(name, action, seconds)
        _release()
        if result:
            steps.record(name, result)
        return result

    steps.probe = lambda: torch.randn(1, device="cuda").item()
    todo = [each for each in todo if str(each) not in steps.recorded]
    gc.freeze()  # later collections, some in the midst of a step, skip what the imports made
    for each in todo:
        if each.side != "eager" and each.way != GRAPH and time.time() < until:
            attempt(str(each), partial(sides.compile_ahead, each), COMPILE_SECONDS)
    gc.freeze()

    turn.wait()
    results = []
    # Graphs go last, since a capture that fails may spoil the process.
    for each in sorted(todo, key=lambda each: each.way == GRAPH):
        if each.way != GRAPH or str(each._replace(way=PLAIN)) not in steps.failed:
            results.append(attempt(str(each), partial(timed, each), TIMING_SECONDS))
    for result in filter(None, results):
        if result.run.side == OURS and (profile_all or result.run.way == PLAIN):
            action = partial(profiled, result.run, result.us)
            attempt(f"{result.run}, profile", action, TIMING_SECONDS)


def first_step(run: Run) -> FirstStep:
    """From a model on the GPU to the end of its first step."""
    model, batch = models.build(run.task)
    torch.cuda.synchronize()
    seconds = timing.mean_seconds([lambda: sides.step_of(run, model, batch)()])
    return FirstStep(run, seconds)
