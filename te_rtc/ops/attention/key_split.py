"""Among how many blocks a few queries' keys are shared out: the host's side of key_split.cuh."""

from dataclasses import dataclass
from typing import Self

from te_rtc.core.dtypes import float32
from te_rtc.core.plan import Argument, i32
from te_rtc.core.spec import Buffer
from te_rtc.ops.attention.arguments import parts_argument
from te_rtc.ops.attention.problem import Problem

# None of these is measured. They keep a part's work well above the cost of merging it.
_MOST_QUERIES = 128
_LEAST_KEYS = 2048
_LEAST_KEYS_OF_A_PART = 512
_MOST_PARTS = 64


@dataclass(frozen=True)
class KeySplit:
    count: int
    heads: int
    parts: Buffer | None  # [batch, tokens, count * heads, v's padded size + 2]

    @classmethod
    def of(cls, problem: Problem, tiles: int, places: int, value_width: int) -> Self:
        """For `tiles` of queries, on a GPU that runs `places` blocks at a time."""
        batch, tokens, heads, _ = problem.q.shape
        count = _count(problem, tiles, places)
        if count < 2:
            return cls(1, heads, None)
        shape = batch, tokens, count * heads, value_width + 2
        return cls(count, heads, Buffer(shape, float32, name="key_parts"))

    def argument(self) -> Argument:
        return parts_argument(self.parts), i32(self.count), i32(self.heads)


def _count(problem: Problem, tiles: int, places: int) -> int:
    queries, keys = problem.mean_length(problem.q), problem.mean_length(problem.k)
    if queries > _MOST_QUERIES or keys < _LEAST_KEYS or 0 in (tiles, problem.q.tokens):
        return 1
    left, right = problem.window
    if right >= 0 and not problem.bottom_right:
        keys = min(keys, queries + right)
    if right >= 0 and left >= 0:
        keys = min(keys, queries + left + right)
    if keys < _LEAST_KEYS:
        return 1
    return min(places // tiles, keys // _LEAST_KEYS_OF_A_PART, _MOST_PARTS)
