"""The cast of q, k and v for FP8 attention, with the QK-norm and RoPE that come before it."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from te_rtc.core import flat
from te_rtc.core.dtypes import DType, float32
from te_rtc.core.gpu import Gpu
from te_rtc.core.operator import Operator
from te_rtc.core.plan import Argument, Plan, f32, i32, i64
from te_rtc.core.sharding import ShardingRule
from te_rtc.core.spec import VECTOR_BYTES, Buffer, HostArray, Spec, common_align, pointer_to
from te_rtc.ops.attention import AttentionForward
from te_rtc.ops.attention.arguments import heads_argument, window_argument
from te_rtc.ops.attention.layout import LAYOUTS
from te_rtc.ops.attention.paths import is_aligned
from te_rtc.ops.attention.problem import Heads, Problem
from te_rtc.ops.attention.records import AttentionArgs, AttentionOutputs
from te_rtc.ops.attention.reference import spans_of
from te_rtc.ops.attention.schedule import Schedule
from te_rtc.ops.attention_fp8 import centres, codes, launches, sides
from te_rtc.ops.attention_fp8.records import SIDE, CastArgs, Fp8Heads, Lengths, Rope
from te_rtc.ops.rope.operators import RopeArgs, RopeForward

FUSED_ROTARY = 64, 128  # the widths of RoPE's tables for which a lane holds both of a pair


@dataclass(frozen=True)
class SourceConfig(launches.Tiled):
    element: DType
    dim: int
    aligned: bool
    rotary: int  # 0 for no RoPE
    angle: DType
    tables_aligned: bool
    normalizes: bool
    weight: DType
    zero_centered: bool


@dataclass(frozen=True)
class CastConfig(SourceConfig):
    of_keys: bool
    values: bool


@dataclass(frozen=True)
class CentresConfig(SourceConfig):
    value_dim: int
    values_aligned: bool
    shared_bytes: int = SIDE * (SIDE + 5) * float32.size  # the tokens, and two sums in float64


def spans(problem: Problem, lengths: Lengths[HostArray]) -> tuple[codes.Spans, ...]:
    """Of q, k and v."""
    keys = spans_of(problem.k, lengths.cu_seqlens_kv, lengths.offsets_kv)
    return spans_of(problem.q, lengths.cu_seqlens_q, lengths.offsets_q), keys, keys


@dataclass(frozen=True)
class Fp8AttentionCast(Operator[CastArgs, Fp8Heads]):
    """RoPE's tables are for [batch, tokens]. A ragged q and k have those rows end to end.

    The mask only says which keys the centres are taken from.
    """

    layout: str = "bshd"
    causal: str | None = None
    left: int = -1
    right: int = -1
    of_q: RopeForward = RopeForward()  # noqa: RUF009  (it is frozen)
    of_k: RopeForward = RopeForward()  # noqa: RUF009

    def __post_init__(self) -> None:
        self._plain()
        if any(each.interleaved or each.layout != "bshd" for each in (self.of_q, self.of_k)):
            raise ValueError("FP8 attention's cast takes only te.rope's default pairs and layout")

    def _plain(self) -> AttentionForward:
        return AttentionForward(self.layout, None, self.causal, self.left, self.right, save=False)

    def _problem(self, args: CastArgs[Buffer]) -> Problem:
        plain = self._plain()
        inputs = AttentionArgs(args.q, args.k, args.v, None, *args.lengths)
        return plain.problem(inputs, AttentionOutputs(Buffer.named("o", plain.outputs(inputs).o)))

    def _ropes(self, rope: Rope | None) -> tuple[tuple[RopeForward, Rope] | None, ...]:
        """For each of q, k and v. Its own gamma is then the first."""
        if rope is None:
            return None, None, None
        return (self.of_q, rope), (self.of_k, rope._replace(q_gamma=rope.k_gamma)), None

    def outputs(self, args: CastArgs[Buffer]) -> Fp8Heads[Spec]:
        problem = self._problem(args)
        for name, side in ("q", problem.q), ("v", problem.v):
            if side.dim > SIDE:
                raise ValueError(
                    f"{name} has head size {side.dim}; FP8 attention takes up to {SIDE}, so use "
                    "16-bit attention"
                )
        for side, turn in zip((problem.q, problem.k), self._ropes(args.rope), strict=False):
            if turn:
                operator, (cos, sin, gamma, _) = turn
                x = Buffer(_as_tables(side.shape, side.ragged, cos), side.dtype, name="x")
                operator.outputs(RopeArgs(x, cos, sin, gamma))
                if cos.shape[-1] not in FUSED_ROTARY:
                    raise ValueError(f"cos has {cos.shape[-1]} channels; use one of {FUSED_ROTARY}")
        return sides.specs_of(LAYOUTS[self.layout], problem)

    def reference(self, args: CastArgs[HostArray]) -> Fp8Heads[HostArray]:
        buffers, specs = flat.records_of(self, args)
        layout, problem = LAYOUTS[self.layout], self._problem(buffers)
        out = Fp8Heads(*(np.zeros(x.shape, x.dtype.numpy) for x in specs))
        all_spans = spans(problem, args.lengths)
        each = layout.views(*args[:3]), all_spans, self._ropes(args.rope)
        for side, x, own, turn in zip(sides.sides_of(layout, out), *each, strict=True):
            x = x.astype(np.float32)
            if turn:
                operator, (cos, sin, gamma, _) = turn
                rows = x.reshape(_as_tables(x.shape, side.part.ragged, cos))
                x = operator.reference(RopeArgs(rows, cos, sin, gamma)).y.reshape(x.shape)
            if side.centres is not None:
                centres.find(problem, x, all_spans[0], own, side.centres)
                for place, centre in centres.each(side.centres, own, x):
                    x[place] -= centre
            of_values = side.name == "v"
            target = side.codes if of_values else side.part.view(side.codes)
            codes.cast(x, own, target, side.scales, of_values)
        return out

    def plan(self, gpu: Gpu, args: CastArgs[Buffer], out: Fp8Heads[Buffer]) -> Plan:
        problem = self._problem(args)
        schedule = Schedule(problem, SIDE, SIDE)
        plan = launches.cleared(schedule, *out[:-2]) + schedule.plan()
        turns = self._ropes(args.rope)
        plan += _find_centres(schedule, out, turns[1])
        each = (problem.q, problem.k, problem.v), turns
        for side, source, turn in zip(
            sides.sides_of(LAYOUTS[self.layout], out), *each, strict=True
        ):
            plan += _cast(schedule, side, source, turn)
        return plan

    def sharding_rules(self, args: CastArgs[Buffer], out: Fp8Heads[Buffer]) -> list[ShardingRule]:
        layout = LAYOUTS[self.layout]
        inputs = zip(args[:3], (part.axes for part in layout), strict=False)
        return sides.sharding_rules(layout, out, args.lengths, inputs, "h" if args.rope else "bh")


def _as_tables(shape: tuple[int, ...], ragged: bool, cos: Spec | HostArray) -> tuple[int, ...]:
    """[batch, tokens, heads, dim], with a ragged side's tokens in rows as long as the tables'."""
    if not ragged or cos.ndim < 2 or not cos.shape[-2] or shape[1] % cos.shape[-2]:
        return shape
    return shape[1] // cos.shape[-2], cos.shape[-2], *shape[2:]


_Turn = tuple[RopeForward, Rope[Buffer]] | None


def _source(heads: Heads, turn: _Turn) -> tuple[dict[str, Any], Argument]:
    """The fields of a SourceConfig, and the Source of source.cuh."""
    operator, (cos, sin, gamma, _) = turn or (RopeForward(), (None,) * 4)
    fields = {
        "element": heads.dtype,
        "dim": heads.dim,
        "aligned": is_aligned(heads),
        "rotary": int(cos.shape[-1]) if cos else 0,
        "angle": (cos or heads).dtype,
        "tables_aligned": all(map(_is_aligned, filter(None, (cos, sin)))),
        "normalizes": gamma is not None,
        "weight": (gamma or heads).dtype,
        "zero_centered": operator.zero_centered_gamma,
    }
    return fields, (
        heads_argument(heads),
        i32(0 if heads.ragged else heads.tokens),
        _table(cos),
        _table(sin),
        pointer_to(gamma),
        i64(gamma.strides[0] if gamma else 0),
        f32(operator.eps),
    )


def _find_centres(schedule: Schedule, out: Fp8Heads[Buffer], turn: _Turn) -> Plan:
    problem = schedule.problem
    fields, source = _source(problem.k, turn)
    config = CentresConfig(**fields, value_dim=problem.v.dim, values_aligned=is_aligned(problem.v))
    return launches.launch(
        "centres",
        config,
        2 * problem.sequences * problem.k.heads,
        launches.CAST_THREADS,
        config.shared_bytes,
        source,
        heads_argument(problem.v),
        sides.centres_argument(out.k_centres),
        sides.centres_argument(out.v_centres),
        schedule.argument(problem.k.heads, 1),
        window_argument(problem),
    )


def _cast(schedule: Schedule, side: sides.Side[Buffer], heads: Heads, turn: _Turn) -> Plan:
    fields, source = _source(heads, turn)
    config = CastConfig(**fields, of_keys=side.name != "q", values=side.name == "v")
    blocks, tiles = launches.by_tiles(schedule, config.of_keys)
    return launches.launch(
        "cast",
        config,
        blocks,
        launches.CAST_THREADS,
        launches.TILE_BYTES + launches.SMALL_BYTES,
        source,
        *launches.side_arguments(side),
        tiles,
    )


def _strides(table: Buffer) -> tuple[int, ...]:
    """Of [batch, tokens, channels], with 0 where it broadcasts."""
    own = (stride * (n > 1) for n, stride in zip(table.shape, table.strides, strict=True))
    return (0, *own)[-3:]


def _is_aligned(table: Buffer) -> bool:
    *outer, element = _strides(table)
    align = common_align(table.align, *(stride * table.dtype.size for stride in outer))
    return element == 1 and align >= VECTOR_BYTES


def _table(table: Buffer | None) -> Argument:
    strides = _strides(table) if table else (0, 0, 0)
    return pointer_to(table), *map(i64, strides), i32(table.shape[-2] if table else 0)
