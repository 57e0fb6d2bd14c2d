"""What the plans of FP8 attention share: configurations, and launches of a block for each tile."""

from dataclasses import dataclass

from te_rtc.core.dtypes import DType
from te_rtc.core.kernel import Kernel
from te_rtc.core.plan import Argument, Launch, Plan, Zero, i32, i64
from te_rtc.core.spec import Buffer
from te_rtc.ops.attention.arguments import heads_argument
from te_rtc.ops.attention.problem import Problem
from te_rtc.ops.attention.schedule import Schedule
from te_rtc.ops.attention_fp8.records import SIDE
from te_rtc.ops.attention_fp8.sides import Side, centres_argument, per_tile

TILE_BYTES = SIDE * SIDE
SMALL_BYTES = 256  # of shared memory, for barriers and the like
CAST_THREADS = 4 * SIDE


@dataclass(frozen=True, kw_only=True)
class Tiled:
    """All that the scheduler reads."""

    query_tile: int = SIDE
    key_tile: int = SIDE


def launch(
    name: str, config: Tiled, blocks: int, threads: int, shared_bytes: int, *args: Argument
) -> Plan:
    kernel = Kernel(f"attention_fp8/{name}.cu", f"attention_fp8_{name}", config)
    return Plan((Launch(kernel, blocks, threads, args, shared_bytes),) if blocks else ())


def by_tiles(schedule: Schedule, of_keys: bool) -> tuple[int, Argument]:
    """The blocks and their Schedule. All heads of a token go together, as they mostly lie."""
    heads = (schedule.problem.k if of_keys else schedule.problem.q).heads
    slots = schedule.key_slots if of_keys else schedule.query_slots
    return slots * heads, schedule.argument(heads, heads)


def cleared(schedule: Schedule, *results: Buffer | None) -> Plan:
    """No kernel visits padding, so where there can be any, the results start as zeros."""
    padded = (x for x in results if x and x.size and schedule.padded)
    return Plan(tuple(Zero(x.pointer, x.nbytes) for x in padded))


@dataclass(frozen=True)
class SideConfig(Tiled):
    element: DType
    dim: int
    of_keys: bool
    values: bool


def side_arguments(side: Side[Buffer]) -> tuple[Argument, ...]:
    """The rows of q or k, the tiles of v, the scales and the centres."""
    rest = per_tile(side.scales), centres_argument(side.centres)
    if side.name == "v":
        return (None, *(i64(0),) * 4), per_tile(side.codes), *rest
    return heads_argument(side.part.heads(side.codes)), (None, i32(0)), *rest


def group_of(problem: Problem) -> int:
    """Never zero, as plans and kernels divide by it."""
    return max(problem.group, 1)
