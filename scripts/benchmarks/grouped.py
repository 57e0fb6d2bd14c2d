"""A row of the grouped family: one of an expert layer's GEMMs, as groups x rows each x n x k."""

import random
from functools import partial
from itertools import accumulate

import torch

import te_rtc as te
from scripts.benchmarks.cases import Task, extents
from scripts.benchmarks.record import OURS, Row
from scripts.benchmarks.rows import new_row
from scripts.yardstick import inputs, timing
from scripts.yardstick.inputs import BF16, E4M3, Call, rand
from scripts.yardstick.isolation import Steps

DENSE = "te_rtc dense"
MULTIPLE = 16  # of every group's size, as torch._scaled_grouped_mm requires
_CALLS, _ROUNDS = 3, 24  # the operands are several times the L2 cache, so one set will do


def group_ends(groups: int, rows: int, *, skewed: bool) -> list[int]:
    """Skewed sizes follow Zipf's law, in a fixed random order."""
    weights = [1 / rank if skewed else 1.0 for rank in range(1, groups + 1)]
    random.Random(0).shuffle(weights)
    units = groups * rows / MULTIPLE / sum(weights)
    return [MULTIPLE * round(units * end) for end in accumulate(weights)]


def calls(task: Task) -> dict[str, Call]:
    """Every side computes a @ b.T, from operands whose rows run along the summed axis."""
    groups, rows, n, k = extents(task.shape)
    gemm, m = task.case.removesuffix("_skewed"), groups * rows
    shapes = {
        "fwd": ((m, k), (groups, n, k)),
        "dgrad": ((m, n), (groups, k, n)),
        "wgrad": ((n, m), (k, m)),
    }
    a, b = (rand(*shape) for shape in shapes[gemm])
    a8, b8 = a.to(E4M3), b.to(E4M3)
    ends = group_ends(groups, rows, skewed=gemm != task.case)
    offsets = torch.tensor(ends, dtype=torch.int32, device=inputs.DEVICE)
    ones = partial(torch.ones, device=inputs.DEVICE)
    if gemm == "wgrad":
        row_scales, one_b = (ones(groups * n), ones(groups * k)), b8
    else:
        row_scales, one_b = (ones(m), ones(b.shape[:2])), b8[0]
    qa, qb, one_qb = (te.Quantized(x, ones(1)) for x in (a8, b8, one_b))
    scaled = partial(torch._scaled_grouped_mm, a8, b8.mT, *row_scales, offsets, out_dtype=BF16)
    return {
        OURS: partial(te.grouped_gemm, qa, qb, offsets, trans_b=True, dtype="bfloat16"),
        DENSE: partial(te.gemm, qa, one_qb, trans_b=True, dtype="bfloat16", split_accumulator=True),
        "bf16": partial(torch._grouped_mm, a, b.mT, offsets),
        "scaled": scaled,
        "scaled_fast": partial(scaled, use_fast_accum=True),
    }


class GroupedJob:
    def __init__(self, task: Task, peers: list[str], steps: Steps) -> None:
        self.task, self.steps = task, steps
        self.peers = [peer for peer in task.peers if peer in peers]
        self.missing: list[str] = []

    def compile(self) -> None:
        def first_call() -> None:
            calls(self.task)[OURS]()
            torch.cuda.synchronize()

        self.steps.attempt(f"{self.task}: {OURS}", first_call)

    def times(self) -> dict[str, float] | None:
        each, recordings = calls(self.task), {}
        for side in OURS, DENSE, *self.peers:
            record = partial(timing.record_calls, [each[side]] * _CALLS)
            if recording := self.steps.attempt(f"{self.task}: {side}", record):
                recordings[side] = recording
        measure = partial(timing.gpu_microseconds, recordings, _ROUNDS)
        return self.steps.attempt(f"{self.task}: timing", measure)

    def measure(self, copy_rate: float | None) -> Row | None:
        times = self.times() or {}
        torch.cuda.empty_cache()
        row = new_row(self.task, times, self.peers, self.steps)
        if row and DENSE in times:
            row["dense_us"] = round(times[DENSE], 2)
        return row
