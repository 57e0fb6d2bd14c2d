"""The launches of FP8 attention's two passes on Hopper."""

from dataclasses import dataclass

from te_rtc.core.dtypes import DType, float32, uint8
from te_rtc.core.gpu import Gpu
from te_rtc.core.plan import Argument, Plan, f32, i32
from te_rtc.core.spec import Buffer
from te_rtc.ops.attention.arguments import (
    heads_argument,
    lse_argument,
    map_argument,
    window_argument,
)
from te_rtc.ops.attention.paths import is_aligned
from te_rtc.ops.attention.problem import Gradients, Problem
from te_rtc.ops.attention.schedule import Schedule
from te_rtc.ops.attention.walks import Walks
from te_rtc.ops.attention_fp8.launches import (
    CAST_THREADS,
    SMALL_BYTES,
    TILE_BYTES,
    Tiled,
    by_tiles,
    cleared,
    group_of,
    launch,
)
from te_rtc.ops.attention_fp8.records import SIDE
from te_rtc.ops.attention_fp8.sides import Side, centres_argument, per_tile

Sides = tuple[Side[Buffer], Side[Buffer], Side[Buffer]]

_THREADS = 384  # a producer's warpgroup, and two consumers
_STATISTICS_WORDS = 2 * SIDE + 4
# Two stages of q and of v's centre, and four of k and v.
_FORWARD_BYTES = 10 * TILE_BYTES + 2 * SIDE * float32.size + SMALL_BYTES
# Three tiles for the keys, two stages of four for the queries, one for ds and two for dq.
_BACKWARD_BYTES = 14 * TILE_BYTES + 2 * _STATISTICS_WORDS * float32.size + SMALL_BYTES


@dataclass(frozen=True)
class ShapeConfig(Tiled):
    element: DType
    dim: int
    value_dim: int


@dataclass(frozen=True)
class QueriesConfig(ShapeConfig):
    aligned: bool


@dataclass(frozen=True)
class LoopConfig(ShapeConfig):
    shared_bytes: int
    deterministic: bool = False
    threads: int = _THREADS
    registers: int = 240


def plan_forward(gpu: Gpu, problem: Problem, sides: Sides) -> Plan:
    q, k, v = sides
    schedule, out, heads = Schedule(problem, SIDE, SIDE), problem.outputs, problem.q.heads
    section = schedule.section(problem.k, 2 * SIDE / group_of(problem))
    return (
        cleared(schedule, out.o, out.lse)
        + schedule.plan()
        + launch(
            "sm90_forward",
            LoopConfig(*_shape(problem), _FORWARD_BYTES),
            min(schedule.query_slots * heads, gpu.sms),
            _THREADS,
            _FORWARD_BYTES,
            _map(q),
            _map(k),
            *map(per_tile, (v.codes, q.scales, k.scales, v.scales)),
            centres_argument(v.centres),
            heads_argument(problem.o),
            lse_argument(problem, out.lse),
            schedule.argument(heads, section, draws=True),
            window_argument(problem),
            i32(group_of(problem)),
            f32(problem.scale),
        )
    )


def plan_backward(gpu: Gpu, problem: Problem, sides: Sides, gradients: Gradients) -> Plan:
    q, k, v = sides
    schedule, shape = Schedule(problem, SIDE, SIDE), _shape(problem)
    buffers = (  # BackwardScratch of operands.cuh
        Buffer((*q.scales.shape, 4 * TILE_BYTES), uint8, name="query_tiles"),
        Buffer((*q.scales.shape, _STATISTICS_WORDS), float32, name="statistics"),
        Buffer((*q.scales.shape, SIDE * SIDE + 4), float32, name="dq_sums"),
        Buffer(q.scales.shape, float32, name="dq_scales"),
        Buffer((*k.scales.shape, 3 * TILE_BYTES), uint8, name="key_tiles"),
    )
    scratch = tuple(map(per_tile, buffers))
    query_tiles, by_queries = by_tiles(schedule, of_keys=False)
    key_tiles, by_keys = by_tiles(schedule, of_keys=True)

    plan = cleared(schedule, *gradients.buffers) + schedule.plan()
    plan += Plan((), {x.name: x for x in buffers})
    plan += launch(
        "backward_keys",
        Tiled(),
        key_tiles,
        CAST_THREADS,
        2 * TILE_BYTES,
        _rows(k),
        per_tile(v.codes),
        scratch[-1],
        by_keys,
    )
    plan += launch(
        "backward_queries",
        QueriesConfig(*shape, aligned=is_aligned(problem.o) and is_aligned(gradients.do)),
        query_tiles,
        CAST_THREADS,
        2 * TILE_BYTES + SMALL_BYTES,
        _rows(q),
        heads_argument(problem.o),
        heads_argument(gradients.do),
        lse_argument(problem, problem.outputs.lse),
        lse_argument(problem, gradients.dlse),
        per_tile(q.scales),
        per_tile(v.scales),
        centres_argument(v.centres),
        scratch,
        by_queries,
        i32(group_of(problem)),
        f32(problem.scale),
    )
    plan += launch(
        "sm90_backward",
        LoopConfig(*shape, _BACKWARD_BYTES, gradients.deterministic),
        min(key_tiles, gpu.sms),
        _THREADS,
        _BACKWARD_BYTES,
        scratch,
        per_tile(k.scales),
        per_tile(v.scales),
        heads_argument(gradients.dk),
        heads_argument(gradients.dv),
        Walks(schedule, gpu.sms).argument(8 * SIDE, draws=True),
        window_argument(problem),
        i32(group_of(problem)),
    )
    finish = heads_argument(gradients.dq), scratch, by_queries
    return plan + launch("backward_finish", ShapeConfig(*shape), query_tiles, 2 * SIDE, 0, *finish)


def _shape(problem: Problem) -> tuple[DType, int, int]:
    return problem.q.dtype, problem.q.dim, problem.v.dim


def _rows(side: Side[Buffer]) -> Argument:
    return heads_argument(side.part.heads(side.codes))


def _map(side: Side[Buffer]) -> Argument:
    return map_argument(side.part.heads(side.codes), SIDE)
