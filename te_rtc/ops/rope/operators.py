"""RoPE and its gradient: checks, references, plans and sharding rules."""

from dataclasses import dataclass, replace
from typing import Generic, Literal, NamedTuple, TypeAlias, get_args

import numpy as np

from te_rtc.core import dtypes
from te_rtc.core.errors import require_bool, require_choice, require_number
from te_rtc.core.gpu import Gpu
from te_rtc.core.operator import Operator
from te_rtc.core.plan import Plan
from te_rtc.core.record import T
from te_rtc.core.sharding import ShardingRule
from te_rtc.core.spec import Buffer, HostArray, Spec, names_of, require_dtype, require_shape
from te_rtc.ops.rope.plans import MAX_HEAD_SIZE, RopeJob, plan_norm_backward, plan_rotation

Layout: TypeAlias = Literal["bshd", "sbhd", "bhsd", "thd"]
EPS = 1e-6  # of QK-norm in Qwen3, Gemma 3 and Transformer Engine


class RopeArgs(NamedTuple, Generic[T]):
    x: T
    cos: T
    sin: T
    gamma: T | None = None


class RopeResults(NamedTuple, Generic[T]):
    y: T


class RopeBackwardArgs(NamedTuple, Generic[T]):
    dy: T
    cos: T
    sin: T
    gamma: T | None = None
    x: T | None = None


class RopeGradients(NamedTuple, Generic[T]):
    dx: T
    dgamma: T | None = None


@dataclass(frozen=True)
class _Rope:
    interleaved: bool = False
    layout: str = "bshd"
    eps: float = EPS
    zero_centered_gamma: bool = False

    def __post_init__(self) -> None:
        require_bool("interleaved", self.interleaved)
        require_choice("layout", self.layout, get_args(Layout))
        require_number("eps", self.eps, 0, dtypes.float32.max)
        require_bool("zero_centered_gamma", self.zero_centered_gamma)

    @property
    def _axes(self) -> str:
        """Packed tokens are one sequence, since the tables hold each token's own angles."""
        return self.layout.replace("t", "s")

    def _check(self, x: Buffer, cos: Buffer, sin: Buffer, gamma: Buffer | None) -> None:
        require_dtype(x.name, x, dtypes.FLOATS)
        require_dtype("cos", cos, dtypes.FLOATS)
        require_dtype("sin", sin, (cos.dtype,))
        if x.ndim != len(self.layout):
            raise ValueError(
                f"{x.name} has shape {x.shape}; layout {self.layout!r} needs "
                f"{len(self.layout)} axes"
            )
        extents = dict(zip(self._axes, x.shape, strict=True))
        batch, seq, dim = extents.get("b", 1), extents["s"], extents["d"]
        if dim > MAX_HEAD_SIZE:
            raise ValueError(f"{x.name} has heads of size {dim}; use at most {MAX_HEAD_SIZE}")
        fits = cos.ndim == 2 or (cos.ndim == 3 and (cos.shape[0] == batch or cos.shape[0] == 1))
        if not fits or cos.shape[-2] != seq:
            raise ValueError(
                f"cos has shape {cos.shape}; {x.name} of shape {x.shape} in layout {self.layout!r} "
                f"needs ({batch} or 1, {seq}, r) or ({seq}, r)"
            )
        if cos.shape[-1] % 2 or not 0 < cos.shape[-1] <= dim:
            raise ValueError(
                f"cos has {cos.shape[-1]} channels; use an even number from 2 to the head size, "
                f"{dim}"
            )
        require_shape("sin", sin, cos.shape, "cos")
        if gamma:
            require_dtype("gamma", gamma, dtypes.FLOATS)
            require_shape("gamma", gamma, (dim,), f"a head of {x.name}")
        elif self.eps != EPS or self.zero_centered_gamma:
            name = "zero_centered_gamma" if self.zero_centered_gamma else "eps"
            raise ValueError(f"{name} is given without gamma; pass gamma for QK-norm, or drop it")

    def _spread(self, table: HostArray) -> HostArray:
        """The table in float64, with axes that broadcast against x's."""
        table = table.astype(np.float64)
        table = (table if table.ndim == 3 else table[None])[:, :, None]
        if "b" not in self.layout:
            return table.squeeze(0)
        return table.transpose(["bshd".index(axis) for axis in self.layout])

    def _rotated(self, x: HostArray, cos: HostArray, sin: HostArray, transpose: bool) -> HostArray:
        cos, sin, r = self._spread(cos), self._spread(sin), cos.shape[-1]
        a, b = np.s_[..., 0 : r // 2 : 1], np.s_[..., r // 2 : r : 1]
        if self.interleaved:
            a, b = np.s_[..., 0:r:2], np.s_[..., 1:r:2]
        into_a, into_b = (sin[b], -sin[a]) if transpose else (-sin[a], sin[b])
        y = x.copy()
        y[a], y[b] = x[a] * cos[a] + x[b] * into_a, x[b] * cos[b] + x[a] * into_b
        return y

    def _rstd(self, x: HostArray) -> HostArray:
        return np.asarray(1 / np.sqrt((x * x).mean(-1, keepdims=True) + np.float32(self.eps)))

    def _gain(self, gamma: HostArray) -> HostArray:
        return gamma.astype(np.float64) + self.zero_centered_gamma

    def _job(self, *arrays: Buffer, gamma: Buffer | None, x: Buffer | None = None) -> RopeJob:
        source, target, cos, sin = arrays
        options = self._axes, self.interleaved, self.eps, self.zero_centered_gamma
        return RopeJob(source, target, cos, sin, gamma, x, *options)

    def _rules(
        self, like_x: list[str], x: Buffer, cos: Buffer, sin: Buffer, sums: list[str]
    ) -> list[ShardingRule]:
        rules = []
        for axis, (letter, extent) in enumerate(zip(self._axes[:-1], x.shape, strict=False)):
            axes = dict.fromkeys(like_x, axis)
            if letter == "s":
                axes |= dict.fromkeys(names_of(cos, sin), cos.ndim - 2)
            elif letter == "b" and cos.ndim == 3 and cos.shape[0] == extent:
                axes |= dict.fromkeys(names_of(cos, sin), 0)
            rules.append(ShardingRule(axes, extent, tuple(sums)))
        return rules if x.size else []


def _rounded(values: HostArray, like: HostArray) -> HostArray:
    return values.astype(np.float32).astype(like.dtype, order="C")


@dataclass(frozen=True)
class RopeForward(_Rope, Operator[RopeArgs, RopeResults]):
    def outputs(self, args: RopeArgs[Buffer]) -> RopeResults[Spec]:
        self._check(*args)
        return RopeResults(args.x)

    def reference(self, args: RopeArgs[HostArray]) -> RopeResults[HostArray]:
        x = args.x.astype(np.float64)
        if args.gamma is not None:
            x = x * self._rstd(x) * self._gain(args.gamma)
        return RopeResults(_rounded(self._rotated(x, args.cos, args.sin, False), args.x))

    def plan(self, gpu: Gpu, args: RopeArgs[Buffer], out: RopeResults[Buffer]) -> Plan:
        job = self._job(args.x, out.y, args.cos, args.sin, gamma=args.gamma)
        return plan_rotation(job, transpose=False)

    def sharding_rules(
        self, args: RopeArgs[Buffer], out: RopeResults[Buffer]
    ) -> list[ShardingRule]:
        return self._rules(names_of(args.x, out.y), args.x, args.cos, args.sin, [])


@dataclass(frozen=True)
class RopeBackward(_Rope, Operator[RopeBackwardArgs, RopeGradients]):
    def outputs(self, args: RopeBackwardArgs[Buffer]) -> RopeGradients[Spec]:
        dy, cos, sin, gamma, x = args
        self._check(dy, cos, sin, gamma)
        if (x is None) != (gamma is None):
            given, missing = ("gamma", "x") if gamma else ("x", "gamma")
            raise ValueError(
                f"{given} is given without {missing}; pass both for QK-norm, or neither"
            )
        if x:
            require_dtype("x", x, (dy.dtype,))
            require_shape("x", x, dy.shape, "dy")
        return RopeGradients(dy, gamma)

    def reference(self, args: RopeBackwardArgs[HostArray]) -> RopeGradients[HostArray]:
        dy, cos, sin, gamma, x = args
        dz = self._rotated(dy.astype(np.float64), cos, sin, True)
        if gamma is None or x is None:
            return RopeGradients(_rounded(dz, dy))
        x = x.astype(np.float64)
        rstd = self._rstd(x)
        unit, dunit = x * rstd, dz * self._gain(gamma)
        dx = rstd * (dunit - unit * (dunit * unit).mean(-1, keepdims=True))
        dgamma = (dz * unit).sum(tuple(range(x.ndim - 1)))
        return RopeGradients(_rounded(dx, dy), _rounded(dgamma, gamma))

    def plan(self, gpu: Gpu, args: RopeBackwardArgs[Buffer], out: RopeGradients[Buffer]) -> Plan:
        return self.plan_into(gpu, args, out, 0)

    def plan_into(
        self, gpu: Gpu, args: RopeBackwardArgs[Buffer], out: RopeGradients[Buffer], offset: int
    ) -> Plan:
        """dx may be strided, and begins `offset` bytes into its buffer."""
        job = self._job(args.dy, out.dx, args.cos, args.sin, gamma=args.gamma, x=args.x)
        job = replace(job, target_offset=offset)
        if out.dgamma:
            return plan_norm_backward(gpu, job, out.dgamma)
        return plan_rotation(job, transpose=True)

    def sharding_rules(
        self, args: RopeBackwardArgs[Buffer], out: RopeGradients[Buffer]
    ) -> list[ShardingRule]:
        like_x = names_of(args.dy, args.x, out.dx)
        return self._rules(like_x, args.dy, args.cos, args.sin, names_of(out.dgamma))
