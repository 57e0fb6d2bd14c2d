"""How the backward pass cuts a group of heads into parts: the host's side of group_split.cuh."""

from dataclasses import dataclass
from typing import Self

from te_rtc.core.dtypes import float32
from te_rtc.core.plan import Argument, i32
from te_rtc.core.spec import Buffer, ceil_div
from te_rtc.ops.attention.arguments import parts_argument
from te_rtc.ops.attention.schedule import Schedule

# A step takes a tile of keys past one tile of queries of one head.
_LEAST_STEPS = 16  # of a walk that is worth cutting
_STEPS_OF_A_PART = 3  # what it costs to load k and v once more, and to store and add the sums


@dataclass(frozen=True)
class GroupSplit:
    count: int = 1
    parts: Buffer | None = None  # [batch, tokens, heads * count, dk and dv]

    @classmethod
    def of(cls, schedule: Schedule, sms: int, width: int) -> Self:
        count, (batch, tokens, heads, _) = _count(schedule, sms), schedule.problem.k.shape
        if count == 1:
            return cls()
        shape = batch, tokens, heads * count, 2 * width
        return cls(count, Buffer(shape, float32, name="group_parts"))

    def argument(self) -> Argument:
        return parts_argument(self.parts), i32(self.count)


def _count(schedule: Schedule, sms: int) -> int:
    """The pass lasts as long as its longest walk, or as an SM's share of all the walks."""
    problem = schedule.problem
    group, walks = problem.q.heads // max(problem.k.heads, 1), schedule.key_slots * problem.k.heads
    queries, (left, right) = problem.mean_length(problem.q), problem.window
    seeing = min(queries, schedule.key_tile + left + right) if min(left, right) >= 0 else queries
    longest = group * ceil_div(seeing, schedule.query_tile)
    if longest < _LEAST_STEPS:
        return 1
    is_triangle = max(left, right) >= 0 and seeing == queries
    share = walks * longest / (2 if is_triangle else 1) / sms

    def steps(count: int) -> float:
        extra = _STEPS_OF_A_PART * ceil_div(walks * count, sms) * (count > 1)
        return max(longest / count, share) + extra

    return min((count for count in range(1, group + 1) if group % count == 0), key=steps)
