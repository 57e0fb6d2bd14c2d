"""A router's choice of experts and their weights, from its logits."""

from dataclasses import dataclass
from typing import Generic, Literal, NamedTuple

import numpy as np

from te_rtc.core import dtypes
from te_rtc.core.dtypes import DType, float32, int32
from te_rtc.core.errors import require_bool, require_choice, require_int, require_number
from te_rtc.core.gpu import WARP, Gpu
from te_rtc.core.kernel import Kernel
from te_rtc.core.operator import Operator
from te_rtc.core.plan import Argument, Launch, Plan, f32, i32, i64
from te_rtc.core.quantizers import Array
from te_rtc.core.record import T
from te_rtc.core.sharding import ShardingRule, batch_rules
from te_rtc.core.spec import Buffer, HostArray, Spec, ceil_div, require_dtype, require_shape
from te_rtc.interop.autodiff import Value, array_of, backward_of, computed
from te_rtc.interop.dispatch import call
from te_rtc.ops.gemm.staging import Stage
from te_rtc.ops.glue import Result
from te_rtc.ops.routing.rows import dense

MAX_LOGITS = 1024  # of a token, which one warp keeps in registers
_LEAST_TOTAL = 1e-20


def route_rule(
    logits: Value,
    k: int,
    *,
    score: Literal["softmax", "sigmoid"] = "softmax",
    normalize: bool = True,
    scale: float = 1.0,
    bias: Value | None = None,
    groups: int = 1,
    top_groups: int = 1,
) -> tuple[Value, Value]:
    """(top_k_index, top_k_weights) for `experts`, in int32 and float32, from logits [..., experts].

    Each token takes the k experts with the best `score`, the best first. Of equal ones the first
    wins, and NaN beats any number. The weights are their scores, divided by their sum with
    `normalize`, and times `scale`. Only the weights pass a gradient back.

    `bias` [experts] is added to the scores for the choice alone. With `groups`, the experts form
    that many runs, and a token may use only the `top_groups` whose two best have the largest sum.

    There may be 1024 experts and 32 groups, and k may be 32.
    """
    options = k, score, normalize, scale, groups, top_groups
    index, weights = call(TopK, options, TopKArgs(logits.array, array_of(bias)))
    y = computed(weights, logits)

    @backward_of(y)
    def _(dweights: Array) -> None:
        args = TopKBackwardArgs(logits.array, index, dweights)
        logits.add_grad(call(TopKBackward, options, args).y)

    return Value(index, int32, logits.tape, needs_grad=False), y


@dataclass(frozen=True)
class TopKConfig:
    """Cfg of cuda_src/routing/top_k.cu."""

    logit: DType
    sigmoid: bool
    normalize: bool
    per_lane: int
    threads: int = 128


@dataclass(frozen=True)
class _Router:
    k: int
    score: str = "softmax"
    normalize: bool = True
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1

    def __post_init__(self) -> None:
        require_choice("score", self.score, ("softmax", "sigmoid"))
        require_bool("normalize", self.normalize)
        require_number("scale", self.scale, -float32.max, float32.max)
        for name, most in ("k", WARP), ("groups", WARP), ("top_groups", self.groups):
            require_int(name, count := getattr(self, name))
            if not 1 <= count <= most:
                raise ValueError(f"{name} is {count}; use 1 to {most}")

    def _scores(self, logits: HostArray) -> HostArray:
        x = logits.astype(np.float64)
        if self.score == "sigmoid":
            return np.asarray(1 / (1 + np.exp(-x)))
        powers = np.exp(x - x.max(-1, keepdims=True))
        return np.asarray(powers / powers.sum(-1, keepdims=True))

    def _launch(self, name: str, logits: Buffer, pointers: tuple[Argument, ...]) -> Plan:
        experts = int(logits.shape[-1])
        per_lane = 1 << (ceil_div(experts, WARP) - 1).bit_length()
        config = TopKConfig(logits.dtype, self.score == "sigmoid", self.normalize, per_lane)
        tokens, counts = logits.size // experts, (experts, self.k, self.groups, self.top_groups)
        members = *pointers, i64(tokens), *map(i32, counts), f32(self.scale)
        kernel, blocks = (
            Kernel("routing/top_k.cu", name, config),
            ceil_div(tokens * WARP, config.threads),
        )
        return Plan((Launch(kernel, blocks, config.threads, members),) if tokens else ())


def _best(values: HostArray, count: int, hidden: HostArray | bool = False) -> HostArray:
    """The places of the largest along the last axis."""
    is_number = ~np.isnan(values)
    keys = np.where(is_number, -values, 0), is_number, np.broadcast_to(hidden, values.shape)
    return np.lexsort(keys)[..., :count]


class TopKArgs(NamedTuple, Generic[T]):
    logits: T
    bias: T | None


class Choice(NamedTuple, Generic[T]):
    experts: T
    weights: T


@dataclass(frozen=True)
class TopK(_Router, Operator[TopKArgs, Choice]):
    def outputs(self, args: TopKArgs[Buffer]) -> Choice[Spec]:
        logits, bias = args
        require_dtype("logits", logits, dtypes.FLOATS)
        if not logits.ndim or not 1 <= logits.shape[-1] <= MAX_LOGITS:
            raise ValueError(
                f"logits has shape {logits.shape}; use [..., experts], with 1 to {MAX_LOGITS}"
            )
        *tokens, experts = logits.shape
        size = experts // self.groups
        if experts % self.groups or (size < 2 and self.groups > 1):
            raise ValueError(
                f"groups is {self.groups}; use one that divides {experts} experts into runs of 2 "
                "or more"
            )
        if self.k > self.top_groups * size:
            raise ValueError(
                f"k is {self.k}; use at most the {self.top_groups * size} experts that a token "
                "may choose from"
            )
        if bias:
            require_dtype("bias", bias, dtypes.FLOATS)
            require_shape("bias", bias, (experts,), "one for each expert")
        return Choice(Spec((*tokens, self.k), int32), Spec((*tokens, self.k), float32))

    def reference(self, args: TopKArgs[HostArray]) -> Choice[HostArray]:
        (logits, bias), grouped = args, self.top_groups < self.groups
        scores, size = self._scores(logits), logits.shape[-1] // self.groups
        merits = (scores if grouped or bias is not None else logits).astype(np.float32)
        merits += 0 if bias is None else bias.astype(np.float32)
        hidden = np.full((*logits.shape[:-1], self.groups), grouped)
        if grouped:
            runs = merits.reshape(*hidden.shape, size)
            sums = np.take_along_axis(runs, _best(runs, 2), -1).sum(-1)
            np.put_along_axis(hidden, _best(sums, self.top_groups), False, -1)
        index = _best(merits, self.k, hidden.repeat(size, -1))
        weights = np.take_along_axis(scores, index, -1)
        if self.normalize:
            weights /= weights.sum(-1, keepdims=True) + _LEAST_TOTAL
        return Choice(index.astype(np.int32), (self.scale * weights).astype(np.float32))

    def plan(self, gpu: Gpu, args: TopKArgs[Buffer], out: Choice[Buffer]) -> Plan:
        (logits, bias), stage = args, Stage(gpu)
        inputs = dense(stage, logits), stage.row(bias, float32, bias.size) if bias else None
        pointers = *inputs, out.experts.pointer, out.weights.pointer, None
        return stage.plan + self._launch("top_k", logits, pointers)

    def sharding_rules(self, args: TopKArgs[Buffer], out: Choice[Buffer]) -> list[ShardingRule]:
        return batch_rules(args.logits.shape[:-1], args.logits, *out)


class TopKBackwardArgs(NamedTuple, Generic[T]):
    logits: T
    experts: T
    dweights: T


@dataclass(frozen=True)
class TopKBackward(_Router, Operator[TopKBackwardArgs, Result]):
    def outputs(self, args: TopKBackwardArgs[Buffer]) -> Result[Spec]:
        require_dtype("dweights", args.dweights, (float32,))
        return Result(args.logits)

    def reference(self, args: TopKBackwardArgs[HostArray]) -> Result[HostArray]:
        logits, index, dweights = args
        scores, (chosen, dscores) = self._scores(logits), np.zeros((2, *logits.shape))
        np.put_along_axis(chosen, index, np.take_along_axis(scores, index, -1), -1)
        np.put_along_axis(dscores, index, self.scale * dweights.astype(np.float64), -1)
        mean, is_sigmoid = (chosen * dscores).sum(-1, keepdims=True), self.score == "sigmoid"
        if self.normalize:
            total = chosen.sum(-1, keepdims=True) + _LEAST_TOTAL
            dlogits = chosen / total * (dscores - mean / total)
        else:
            dlogits = chosen * dscores if is_sigmoid else scores * (dscores - mean)
        dlogits *= 1 - chosen if is_sigmoid else 1
        return Result(dlogits.astype(np.float32).astype(logits.dtype))

    def plan(self, gpu: Gpu, args: TopKBackwardArgs[Buffer], out: Result[Buffer]) -> Plan:
        stage = Stage(gpu)
        logits, index, dweights = (dense(stage, each) for each in args)
        pointers = logits, None, index, dweights, out.y.pointer
        return stage.plan + self._launch("top_k_backward", args.logits, pointers)

    def sharding_rules(
        self, args: TopKBackwardArgs[Buffer], out: Result[Buffer]
    ) -> list[ShardingRule]:
        return batch_rules(args.logits.shape[:-1], *args, out.y)
