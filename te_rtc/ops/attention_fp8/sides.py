"""q, k and v as the FP8 operators see them: where each one's codes lie, and how they are tiled."""

import math
from collections.abc import Iterable
from typing import Generic, NamedTuple

from te_rtc.core.dtypes import e4m3, float32
from te_rtc.core.plan import Argument, i32
from te_rtc.core.record import T
from te_rtc.core.sharding import ShardingRule
from te_rtc.core.spec import Buffer, Spec, ceil_div, pointer_to
from te_rtc.ops.attention.layout import Layout, Part
from te_rtc.ops.attention.problem import Heads, Problem
from te_rtc.ops.attention_fp8.records import SIDE, Fp8Heads, Lengths


class Side(NamedTuple, Generic[T]):
    name: str  # "q", "k" or "v"
    codes: T
    scales: T
    part: Part  # where the codes of q or k have their axes
    centres: T | None = None


def sides_of(layout: Layout, heads: Fp8Heads[T]) -> tuple[Side[T], Side[T], Side[T]]:
    of_q, of_k = _parts(layout)
    return (
        Side("q", heads.q_codes, heads.q_scales, of_q),
        Side("k", heads.k_codes, heads.k_scales, of_k, heads.k_centres),
        Side("v", heads.v_tiles, heads.v_scales, of_k, heads.v_centres),
    )


def _parts(layout: Layout) -> tuple[Part, Part]:
    return layout.o, Part("k", "".join(filter(str.isalpha, layout.k.axes)))


def specs_of(layout: Layout, problem: Problem) -> Fp8Heads[Spec]:
    def scales(side: Heads) -> Spec:
        batch, tokens, heads, _ = side.shape
        tiles = tokens // SIDE + problem.sequences if side.ragged else ceil_div(tokens, SIDE)
        return Spec((heads, batch, tiles), float32)

    q, k = (
        Spec(part.shape(*side.shape[:3], SIDE), e4m3)
        for part, side in zip(_parts(layout), (problem.q, problem.k), strict=True)
    )
    of_k = scales(problem.k)
    v = Spec((*of_k.shape, SIDE, SIDE), e4m3)
    centres = Spec((problem.k.heads, problem.sequences, SIDE), float32)
    return Fp8Heads(q, k, v, scales(problem.q), of_k, of_k, centres, centres)


def per_tile(buffer: Buffer) -> Argument:
    """A PerTile of tiles.cuh, from [heads, batch, tiles, ...]."""
    return buffer.pointer, i32(buffer.shape[1] * buffer.shape[2])


def centres_argument(buffer: Buffer | None) -> Argument:
    """A Centres of tiles.cuh."""
    return pointer_to(buffer), i32(buffer.shape[1] if buffer else 0)


def sharding_rules(
    layout: Layout,
    heads: Fp8Heads[Buffer],
    lengths: Lengths[Buffer],
    others: Iterable[tuple[Buffer | None, str]],
    letters: str = "bh",
) -> list[ShardingRule]:
    """Along the batch, if there are no lengths, and along the heads. `others` have their axes."""
    q, k, _ = sides_of(layout, heads)
    spelled = [(q.codes, q.part.axes), (k.codes, k.part.axes), *((x, "hb") for x in heads[2:])]
    spelled += [(x, axes) for x, axes in others if x]
    rules = []
    for letter in letters.replace("b", "") if any(lengths) else letters:
        divided = [(x, axes.index(letter)) for x, axes in spelled]
        pieces = math.gcd(*(x.shape[axis] for x, axis in divided))
        rules.append(ShardingRule({x.name: axis for x, axis in divided}, pieces))
    return rules
