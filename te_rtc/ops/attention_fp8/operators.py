"""FP8 attention's two passes. Each means its 16-bit namesake on what the codes stand for.

That is also how GPUs without wgmma run it: they widen the codes, and call the 16-bit kernels.
The keys stay centred in both passes, which changes only lse and what its gradient adds to dq.
"""

from dataclasses import dataclass, replace

import numpy as np

from te_rtc.core import flat
from te_rtc.core.dtypes import DType, float32
from te_rtc.core.gpu import Feature, Gpu
from te_rtc.core.operator import Operator
from te_rtc.core.plan import Plan
from te_rtc.core.sharding import ShardingRule
from te_rtc.core.spec import VECTOR_BYTES, Buffer, HostArray, Spec, require_dtype, require_shape
from te_rtc.ops.attention import AttentionBackward, AttentionForward, reference
from te_rtc.ops.attention.arguments import heads_argument, lse_argument
from te_rtc.ops.attention.layout import LAYOUTS, Layout
from te_rtc.ops.attention.problem import Gradients, Problem
from te_rtc.ops.attention.records import (
    AttentionArgs,
    AttentionBackwardArgs,
    AttentionGradientsWithSinks,
    AttentionOutputs,
)
from te_rtc.ops.attention.schedule import Schedule
from te_rtc.ops.attention_fp8 import cast, centres, codes, hopper, launches, sides
from te_rtc.ops.attention_fp8.records import (
    LSE_LIMIT,
    SIDE,
    BackwardArgs,
    ForwardArgs,
    ForwardResults,
    Fp8Gradients,
    Fp8Heads,
    Lengths,
    LseArgs,
    LseResult,
)


@dataclass(frozen=True)
class _Fp8Attention:
    dtype: DType  # of q, k and v before their cast
    dim: int
    value_dim: int
    layout: str = "bshd"
    scale: float | None = None
    causal: str | None = None
    left: int = -1
    right: int = -1

    def __post_init__(self) -> None:
        if (scale := self._forward.scale) is not None and not 2**-60 <= scale <= 2**60:
            raise ValueError(f"scale is {scale!r}; FP8 attention needs one from 2**-60 to 2**60")

    @property
    def _forward(self) -> AttentionForward:
        return AttentionForward(self.layout, self.scale, self.causal, self.left, self.right)

    @property
    def _layout(self) -> Layout:
        return LAYOUTS[self.layout]

    def _problem(self, heads: Fp8Heads[Buffer], lengths: Lengths[Buffer]) -> Problem:
        """The 16-bit call, whose q, k and v would be scratch."""
        q, k, _ = sides.sides_of(self._layout, heads)
        wide = {}
        dims = self.dim, self.dim, self.value_dim
        for part, side, dim in zip(self._layout, (q, k, k), dims, strict=False):
            shape = part.shape(*side.part.heads(side.codes).shape[:3], dim)
            wide[part.array] = Buffer(shape, self.dtype, name=f"wide_{part.array}")
        inputs = AttentionArgs(wide["q"], wide.get("k"), wide.get("v"), None, *lengths)
        specs = self._forward.outputs(inputs)._asdict()
        out = AttentionOutputs(*(x and Buffer.named(name, x) for name, x in specs.items()))
        return self._forward.problem(inputs, out)

    def _checked(self, heads: Fp8Heads[Buffer], lengths: Lengths[Buffer]) -> Problem:
        problem = self._problem(heads, lengths)
        for given, like in zip(heads, sides.specs_of(self._layout, problem), strict=True):
            require_dtype(given.name, given, (like.dtype,))
            require_shape(given.name, given, like.shape, "this call")
            if given.strided or given.align < VECTOR_BYTES:
                raise ValueError(f"{given.name} is strided or unaligned; use the cast's own result")
        return problem

    def _widened(
        self, problem: Problem, heads: Fp8Heads[HostArray], lengths: Lengths[HostArray]
    ) -> AttentionArgs[HostArray]:
        q = np.zeros(problem.inputs.q.shape)
        k, v = (np.zeros(x.shape) if x else None for x in problem.inputs[1:3])
        each = self._layout.views(q, k, v), cast.spans(problem, lengths)
        for side, x, spans in zip(sides.sides_of(self._layout, heads), *each, strict=True):
            of_values = side.name == "v"
            source = side.codes if of_values else side.part.view(side.codes)
            codes.widen(x, spans, source, side.scales, of_values)
            if of_values:
                for place, centre in centres.each(heads.v_centres, spans, x):
                    x[place] += centre
        return AttentionArgs(q, k, v, None, *lengths)

    def _widening(self, problem: Problem, heads: Fp8Heads[Buffer]) -> Plan:
        schedule = Schedule(problem, SIDE, SIDE)
        plan = schedule.plan() + Plan((), {x.name: x for x in problem.inputs[:3] if x})
        targets = problem.q, problem.k, problem.v
        for side, target in zip(sides.sides_of(self._layout, heads), targets, strict=True):
            config = launches.SideConfig(self.dtype, target.dim, side.name != "q", side.name == "v")
            blocks, tiles = launches.by_tiles(schedule, config.of_keys)
            args = heads_argument(target), *launches.side_arguments(side), tiles
            shared_bytes = launches.TILE_BYTES * config.values
            plan += launches.launch(
                "widen", config, blocks, launches.CAST_THREADS, shared_bytes, *args
            )
        return plan

    def _rows(self, lse: HostArray) -> HostArray:
        """A view of lse or its gradient as [batch, tokens, heads]."""
        return lse[None] if self._layout.q.ragged else lse.swapaxes(1, 2)

    def _spelled(self, o: Buffer | None, lse: Buffer | None) -> list[tuple[Buffer | None, str]]:
        return [(o, self._layout.o.axes), (lse, "th" if self._layout.q.ragged else "bhs")]


@dataclass(frozen=True)
class Fp8AttentionForward(_Fp8Attention, Operator[ForwardArgs, ForwardResults]):
    def outputs(self, args: ForwardArgs[Buffer]) -> ForwardResults[Spec]:
        o, lse, *_ = self._checked(*args).outputs
        assert lse
        return ForwardResults(o, lse)

    def reference(self, args: ForwardArgs[HostArray]) -> ForwardResults[HostArray]:
        problem = self._problem(*flat.buffers_of(self, args))
        o, lse, *_ = reference.forward(problem, self._layout, self._widened(problem, *args))
        assert lse is not None
        large = (abs(lse) >= LSE_LIMIT) & (lse != -np.inf)
        lse[large] = self._layout.o.view(o)[self._rows(large)] = np.nan
        return ForwardResults(o, lse)

    def plan(self, gpu: Gpu, args: ForwardArgs[Buffer], out: ForwardResults[Buffer]) -> Plan:
        problem = self._problem(*args)
        if gpu.has(Feature.WARPGROUP_MMA):
            return hopper.plan_forward(gpu, problem, sides.sides_of(self._layout, args.heads))
        unread = Plan((), {x.name: x for x in problem.outputs[2:] if x})
        plain = self._forward.plan(gpu, problem.inputs, problem.outputs)
        return self._widening(problem, args.heads) + unread + plain + _large_rows(problem)

    def sharding_rules(
        self, args: ForwardArgs[Buffer], out: ForwardResults[Buffer]
    ) -> list[ShardingRule]:
        return sides.sharding_rules(self._layout, *args, self._spelled(*out))


@dataclass(frozen=True)
class Fp8AttentionLse(_Fp8Attention, Operator[LseArgs, LseResult]):
    """Puts the keys' centre back into the forward pass's lse."""

    def outputs(self, args: LseArgs[Buffer]) -> LseResult[Spec]:
        problem = self._checked(args.heads, args.lengths)
        lse = problem.outputs.lse
        assert lse
        for given, like in (args.q, problem.inputs.q), (args.centred, lse):
            require_dtype(given.name, given, (like.dtype,))
            require_shape(given.name, given, like.shape, "this call")
        return LseResult(Spec(lse.shape, float32))

    def reference(self, args: LseArgs[HostArray]) -> LseResult[HostArray]:
        buffers = flat.buffers_of(self, args)
        problem = self._problem(buffers.heads, buffers.lengths)
        q, lse = self._layout.q.view(args.q), args.centred.copy()
        rows, spans = self._rows(lse), cast.spans(problem, args.lengths)[0]
        for place, centre in centres.each(args.heads.k_centres, spans, q):
            product = (q[place].astype(np.float64) * centre).sum(-1)
            rows[place] += np.where(rows[place] == -np.inf, 0, problem.scale * product)
        return LseResult(lse)

    def plan(self, gpu: Gpu, args: LseArgs[Buffer], out: LseResult[Buffer]) -> Plan:
        problem, q = self._problem(args.heads, args.lengths), self._layout.q.heads(args.q)
        plan = launches.cleared(Schedule(problem, SIDE, SIDE), out.lse)
        arrays = args.centred, out.lse, args.heads.k_centres
        return plan + centres.plan_lse(problem, q, *arrays, gradient=False)

    def sharding_rules(self, args: LseArgs[Buffer], out: LseResult[Buffer]) -> list[ShardingRule]:
        others = self._spelled(None, args.centred) + self._spelled(None, out.lse)
        others.append((args.q, self._layout.q.axes))
        return sides.sharding_rules(self._layout, args.heads, args.lengths, others)


@dataclass(frozen=True)
class Fp8AttentionBackward(_Fp8Attention, Operator[BackwardArgs, Fp8Gradients]):
    deterministic: bool = False

    @property
    def _backward(self) -> AttentionBackward:
        options = self.layout, self.scale, self.causal, self.left, self.right
        return AttentionBackward(*options, deterministic=self.deterministic)

    def outputs(self, args: BackwardArgs[Buffer]) -> Fp8Gradients[Spec]:
        inputs = self._checked(args.heads, args.lengths).inputs
        dq, dk, dv, *_ = self._backward.outputs(_plain(args, inputs))
        return Fp8Gradients(dq, dk, dv)

    def reference(self, args: BackwardArgs[HostArray]) -> Fp8Gradients[HostArray]:
        buffers, out = flat.records_of(self, args)
        problem = self._problem(buffers.heads, buffers.lengths)
        plain = _plain(args, self._widened(problem, args.heads, args.lengths))
        dq, dk, dv, *_ = reference.backward(problem, self._layout, plain, _all(out))
        if args.dlse is not None:
            rows, spans = self._layout.q.view(dq), cast.spans(problem, args.lengths)[0]
            dlse = self._rows(np.where(args.results.lse == -np.inf, 0, args.dlse))
            for place, centre in centres.each(args.heads.k_centres, spans, rows):
                term = problem.scale * dlse[place][..., None] * centre
                rows[place] = rows[place].astype(np.float32) + term
        return Fp8Gradients(dq, dk, dv)

    def plan(self, gpu: Gpu, args: BackwardArgs[Buffer], out: Fp8Gradients[Buffer]) -> Plan:
        problem = self._problem(args.heads, args.lengths)
        plan = self._centred_plan(gpu, problem, args, out)
        if args.dlse:
            arrays = args.results.lse, args.dlse, args.heads.k_centres
            plan += centres.plan_lse(problem, self._layout.q.heads(out.dq), *arrays, gradient=True)
        return plan

    def _centred_plan(
        self, gpu: Gpu, problem: Problem, args: BackwardArgs[Buffer], out: Fp8Gradients[Buffer]
    ) -> Plan:
        layout, plain = self._layout, _plain(args, problem.inputs)
        if not gpu.has(Feature.WARPGROUP_MMA):
            return self._widening(problem, args.heads) + self._backward.plan(gpu, plain, _all(out))
        problem = replace(problem, o=layout.o.heads(args.results.o), outputs=plain.outputs)
        dq, dk, dv = layout.heads(*out)
        do = layout.o.heads(args.do)
        gradients = Gradients(do, args.dlse, dq, dk, dv, _all(out), self.deterministic)
        return hopper.plan_backward(gpu, problem, sides.sides_of(layout, args.heads), gradients)

    def sharding_rules(
        self, args: BackwardArgs[Buffer], out: Fp8Gradients[Buffer]
    ) -> list[ShardingRule]:
        others = self._spelled(*args.results) + self._spelled(args.do, args.dlse)
        others += zip(out, (part.axes for part in self._layout), strict=False)
        return sides.sharding_rules(self._layout, args.heads, args.lengths, others)


def _large_rows(problem: Problem) -> Plan:
    schedule = Schedule(problem, SIDE, SIDE)
    blocks, tiles = launches.by_tiles(schedule, of_keys=False)
    config = hopper.ShapeConfig(problem.q.dtype, problem.q.dim, problem.v.dim)
    args = heads_argument(problem.o), lse_argument(problem, problem.outputs.lse), tiles
    # The 16-bit kernel has filled the table of sequences for tiles of its own.
    return schedule.plan() + launches.launch("large_rows", config, blocks, SIDE, 0, *args)


def _plain(args: BackwardArgs, inputs: AttentionArgs) -> AttentionBackwardArgs:
    return AttentionBackwardArgs(args.do, inputs, AttentionOutputs(*args.results), args.dlse)


def _all(out: Fp8Gradients[Buffer]) -> AttentionGradientsWithSinks[Buffer]:
    return AttentionGradientsWithSinks(*out, None, None)
