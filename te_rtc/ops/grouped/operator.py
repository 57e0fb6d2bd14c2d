"""The grouped GEMM: its options, its checks, its reference and its sharding rules."""

from dataclasses import dataclass
from typing import Any, Generic, NamedTuple

import numpy as np

from te_rtc.core import dtypes, flat
from te_rtc.core.dtypes import as_dtype
from te_rtc.core.errors import require_bool
from te_rtc.core.formats import QuantFormat
from te_rtc.core.gpu import Gpu
from te_rtc.core.operator import Operator
from te_rtc.core.plan import Plan
from te_rtc.core.record import T, inlined
from te_rtc.core.sharding import ShardingRule
from te_rtc.core.size import Size
from te_rtc.core.spec import Buffer, HostArray, Spec, require_dtype
from te_rtc.ops.gemm.plan import promote
from te_rtc.ops.gemm.records import OperandArgs
from te_rtc.ops.gemm.sharding import joined
from te_rtc.ops.grouped.factor import Factor
from te_rtc.ops.grouped.plan import Problem, plan_grouped

# Within these and the limit on elements, the kernels can count rows and tiles in 32 bits.
MAX_GROUPS, MAX_EXTENT = 1 << 20, 1 << 30


@inlined
class GroupedArgs(NamedTuple, Generic[T]):
    a: OperandArgs[T]
    b: OperandArgs[T]
    offsets: T | None  # None for a dense GEMM


class GroupedResults(NamedTuple, Generic[T]):
    d: T


@dataclass(frozen=True)
class GroupedGemm(Operator[GroupedArgs, GroupedResults]):
    trans_a: bool = False
    trans_b: bool = False
    dtype: Any = None
    split_accumulator: bool = True
    a_flatten_axis: int = -1
    b_flatten_axis: int = -1
    a_format: QuantFormat | None = None  # of an operand with block scales
    b_format: QuantFormat | None = None

    def __post_init__(self) -> None:
        for name in ("trans_a", "trans_b", "split_accumulator"):
            require_bool(name, getattr(self, name))
        if self.dtype is not None:
            object.__setattr__(self, "dtype", as_dtype(self.dtype, "dtype", dtypes.FLOATS))

    def problem(self, args: GroupedArgs[Buffer]) -> Problem:
        a = Factor.of("a", args.a, self.a_format, self.a_flatten_axis, not self.trans_a)
        b = Factor.of("b", args.b, self.b_format, self.b_flatten_axis, self.trans_b)
        return Problem(a, b, args.offsets)

    def outputs(self, args: GroupedArgs[Buffer]) -> GroupedResults[Spec]:
        _require_ranks(args)
        problem = self.problem(args)
        a, b, groups = problem.a, problem.b, problem.groups
        if args.offsets:
            require_dtype("offsets", args.offsets, (dtypes.int32,))
        a.check(groups)
        b.check(groups)
        if a.k != b.k:
            raise ValueError(
                f"op(a) has {a.k} columns but op(b) has {b.k} rows, with trans_a={self.trans_a} "
                f"and trans_b={self.trans_b}; they must match"
            )
        if b.operand.batch not in ((), (groups,)):
            raise ValueError(
                f"b has {b.operand.batch[0]} matrices but offsets has {groups} elements; give "
                "each group's end, with no 0 in front"
            )
        _require_limits(problem)
        _require_one_wide_type(a, b)
        dtype = self.dtype or promote(a.dtype, b.dtype) or dtypes.bfloat16
        return GroupedResults(Spec(problem.shape, dtype))

    def reference(self, args: GroupedArgs[HostArray]) -> GroupedResults[HostArray]:
        buffers = flat.buffers_of(self, args)
        problem, spec = self.problem(buffers), self.outputs(buffers).d
        extent = problem.a.k if problem.over_k else problem.a.lines
        ends = np.maximum.accumulate(
            np.clip([extent] if args.offsets is None else args.offsets, 0, extent)
        )
        d = np.zeros(spec.shape)
        with np.errstate(all="ignore"):
            a, a_scales = problem.a.values(args.a, problem.groups)
            b, b_scales = problem.b.values(args.b, problem.groups)
            scales = a_scales.astype(np.float64) * b_scales
            for group, own in enumerate(map(slice, [0, *ends], ends)):
                if own.start == own.stop or problem.a.k == 0:
                    continue
                if problem.over_k:
                    d[group] = a[:, own] @ b[:, own].T * scales[group]
                else:
                    d[own] = a[own] @ (b[group] if b.ndim == 3 else b).T * scales[group]
            return GroupedResults(d.astype(np.float32).astype(spec.dtype.numpy))

    def plan(self, gpu: Gpu, args: GroupedArgs[Buffer], out: GroupedResults[Buffer]) -> Plan:
        return plan_grouped(gpu, self.problem(args), out.d, self.split_accumulator)

    def sharding_rules(
        self, args: GroupedArgs[Buffer], out: GroupedResults[Buffer]
    ) -> list[ShardingRule]:
        """Only the two axes without groups can be sharded, since the offsets count from the start
        of the whole grouped axis."""
        problem, d = self.problem(args), out.d
        a, b = problem.a.operand, problem.b.operand
        rules = joined(ShardingRule({d.name: d.ndim - 1}, 0), [(b, b.kept_axes[0])])
        if problem.over_k:
            return rules + joined(ShardingRule({d.name: 1}, 0), [(a, a.kept_axes[0])])
        summed = [(a, a.summed_axes[0]), (b, b.summed_axes[0])]
        return rules + joined(ShardingRule({}, 0, sums=(d.name,)), summed)


def _require_ranks(args: GroupedArgs[Buffer]) -> None:
    for x, ranks, advice in (
        (args.a.stored, (2,), "use a matrix"),
        (args.b.stored, (2, 3), "use a matrix for each group, or for groups over k one matrix"),
        (args.offsets, (1,), "use a vector with each group's end"),
    ):
        if x and x.ndim not in ranks:
            raise ValueError(f"{x.name} has shape {x.shape}; {advice}")


def _require_limits(problem: Problem) -> None:
    """A compiler's symbol passes, as in core/limits.py."""
    for what, size, most in (
        ("the number of groups", problem.groups, MAX_GROUPS),
        ("m", problem.a.lines, MAX_EXTENT),
        ("n", problem.b.lines, MAX_EXTENT),
        ("k", problem.a.k, MAX_EXTENT),
    ):
        if isinstance(size, int | Size) and size > most:
            raise ValueError(f"{what} is {size}; split the call, so that it is at most {most}")


def _require_one_wide_type(a: Factor, b: Factor) -> None:
    if {a.dtype, b.dtype} == {dtypes.float16, dtypes.bfloat16}:
        raise TypeError(f"a is {a.dtype} but b is {b.dtype}; convert one to the other's type")
    for x, other in (a, b), (b, a):
        if other.dtype is dtypes.float16 and x.needs_dequantizing:
            raise TypeError(
                f"{other.operand.name} is float16, but the blocks of {x.operand.name} can only be "
                "multiplied as bfloat16; use that type, or te.Block with whole blocks along k"
            )
