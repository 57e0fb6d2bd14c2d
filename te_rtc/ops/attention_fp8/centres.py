"""The centres of k and v, as centres.cu finds them, and what k's adds to lse and to dq."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from te_rtc.core.dtypes import DType
from te_rtc.core.plan import Plan, f32, i32
from te_rtc.core.spec import Buffer, HostArray
from te_rtc.ops.attention.arguments import heads_argument, lse_argument
from te_rtc.ops.attention.paths import is_aligned
from te_rtc.ops.attention.problem import Heads, Problem
from te_rtc.ops.attention.schedule import Schedule
from te_rtc.ops.attention_fp8 import launches
from te_rtc.ops.attention_fp8.codes import Spans
from te_rtc.ops.attention_fp8.records import SIDE
from te_rtc.ops.attention_fp8.sides import centres_argument


def find(problem: Problem, x: HostArray, queries: Spans, keys: Spans, centres: HostArray) -> None:
    """Fills `centres`, which are zeros, from k or v as [batch, tokens, heads, dim]."""
    left, right = problem.window
    for sequence, ((_, rows), (batch, tokens)) in enumerate(zip(queries, keys, strict=True)):
        shift = len(tokens) - len(rows) if problem.bottom_right else 0
        start = max(shift - left, 0) if left >= 0 else 0
        stop = max(len(rows) + shift + right, 0) if right >= 0 else None
        if seen := tokens[start:stop][:SIDE]:
            centres[:, sequence, : x.shape[-1]] = _centre(x[batch, seen.start : seen.stop])


def _centre(tokens: HostArray) -> HostArray:
    tokens = np.where(np.isfinite(tokens), tokens, 0).astype(np.float64)
    mean, square = tokens.mean(0), (tokens**2).mean(0)
    mean[2 * mean**2 <= square] = 0
    of_all, of_first = (2 * mean**2 - square).sum(-1), (mean * (2 * tokens[0] - mean)).sum(-1)
    return np.where(((of_all > 0) & (of_first > 0))[:, None], mean, 0)


def each(
    centres: HostArray, spans: Spans, like: HostArray
) -> Iterator[tuple[tuple[int, slice], HostArray]]:
    """Each sequence's place in [batch, tokens, heads, dim], and its centre for those heads."""
    heads, dim = like.shape[2:]
    for sequence, (batch, tokens) in enumerate(spans):
        centre = centres[:, sequence, :dim].repeat(heads // max(len(centres), 1), 0)
        yield (batch, slice(tokens.start, tokens.stop)), centre


@dataclass(frozen=True)
class LseConfig(launches.Tiled):
    element: DType
    dim: int
    aligned: bool
    gradient: bool


def plan_lse(
    problem: Problem, q: Heads, centred: Buffer, lse: Buffer, k_centres: Buffer, *, gradient: bool
) -> Plan:
    """The launch of lse.cu. With `gradient`, q and lse stand for their gradients."""
    schedule = Schedule(problem, SIDE, SIDE)
    blocks, tiles = launches.by_tiles(schedule, of_keys=False)
    return schedule.plan() + launches.launch(
        "lse",
        LseConfig(q.dtype, q.dim, is_aligned(q), gradient),
        blocks,
        launches.CAST_THREADS,
        0,
        heads_argument(q),
        lse_argument(problem, centred),
        lse_argument(problem, lse),
        centres_argument(k_centres),
        tiles,
        i32(launches.group_of(problem)),
        f32(problem.scale),
    )
