"""Activations, forward and backward. All run on compute capability 8.0 and later.

The operators define the values, and `Sinks` stores them.
"""

from dataclasses import dataclass, replace
from functools import reduce
from typing import Generic, NamedTuple, Self

import numpy as np

from te_rtc.core import dtypes
from te_rtc.core.dtypes import DType, as_dtype
from te_rtc.core.errors import require_bool, require_choice, require_int, require_number
from te_rtc.core.formats import QuantFormat, Quantizer
from te_rtc.core.gpu import Gpu
from te_rtc.core.operator import Operator
from te_rtc.core.plan import Argument, Plan, f32
from te_rtc.core.quantizers import Array, Quantized
from te_rtc.core.record import T
from te_rtc.core.sharding import ShardingRule
from te_rtc.core.spec import Buffer, HostArray, Shape, Spec, require_dtype, require_shape
from te_rtc.interop.dispatch import call
from te_rtc.ops.activation.functions import ACTIVATIONS, Function, Options, Point
from te_rtc.ops.cast.quantize import require_same_format
from te_rtc.ops.cast.sinks import Sinks
from te_rtc.ops.cast.stored import (
    NO_CAST_ARGS,
    CastArgs,
    Stored,
    fused_cast,
    pruned_format,
    values_of,
)
from te_rtc.ops.matrix import Matrix, as_matrix
from te_rtc.ops.tile import Values


class GradientWithDbias(NamedTuple):
    dx: Array
    dbias: Array


def activation(
    x: Array,
    name: str,
    *,
    quantize: Quantizer | None = None,
    split_axis: int = -1,
    alpha: float | None = None,
    limit: float | None = None,
    offset: float | None = None,
    keep_nan: bool = False,
    noop: Array | None = None,
    out: Quantized | None = None,
) -> Array:
    """y = f(x), computed in float32 and returned in x's dtype (float32, float16 or bfloat16).

    Plain: gelu (tanh form), gelu_erf (exact), silu, relu, qgelu, srelu.
    Gated: geglu, geglu_erf, glu, swiglu, reglu, qgeglu, sreglu, clamped_swiglu. They take x as
    [..., 2n], or with `split_axis=-2` as [..., 2, n], and give f(first half) * second half, as
    [..., n].

    `alpha` (1.702) is for qgelu, qgeglu and clamped_swiglu; `limit` (7) and `offset` (1) for the
    last. With `quantize`, the same kernel writes a te.Quantized; `noop` and `out` are then as in
    te.quantize. `te.Unscaled()` gives the plain y with its amax.

    The ReLUs and clamped_swiglu turn a NaN into a number, as Transformer Engine's do. With
    `keep_nan` it stays NaN, as in PyTorch.
    """
    fmt, cast = fused_cast(quantize, out)
    if noop is not None:
        cast = _skippable(cast, noop, quantize, out, "y's flatten_axis", -1)
    options = name, split_axis, alpha, limit, offset, keep_nan or _keeps_nonfinite(fmt), fmt
    return values_of(call(Forward, options, ForwardArgs(x, cast)), quantize, -1, out)


def activation_bwd(
    dy: Array,
    x: Array,
    name: str,
    *,
    quantize: Quantizer | None = None,
    dbias: bool = False,
    split_axis: int = -1,
    alpha: float | None = None,
    limit: float | None = None,
    offset: float | None = None,
    keep_nan: bool = False,
    noop: Array | None = None,
    out: Quantized | None = None,
) -> Array:
    """The gradient of `activation` at its input x, in x's shape. Options are as there.

    With `dbias`, returns (dx, dbias): the sum of dx over its rows, taken before any rounding, in
    shape x.shape[split_axis:]. It cannot be combined with `noop`.
    """
    fmt, cast = fused_cast(quantize, out)
    if noop is not None:
        cast = _skippable(cast, noop, quantize, out, "split_axis", split_axis)
    options = name, split_axis, alpha, limit, offset, keep_nan or _keeps_nonfinite(fmt), dbias, fmt
    stored = call(Backward, options, BackwardArgs(dy, x, cast))
    dx = values_of(stored, quantize, split_axis, out)
    return GradientWithDbias(dx, stored.dbias) if dbias else dx


def _skippable(
    cast: CastArgs, noop: Array, quantize: Quantizer | None, out: object, axis_name: str, axis: int
) -> CastArgs:
    if quantize is None:
        raise ValueError(
            "noop is given but quantize is None, so there is no `out` to keep; "
            "for a plain result use quantize=te.Unscaled()"
        )
    require_same_format(out, "quantize", quantize, axis_name, axis)
    return cast._replace(noop=noop)


def _keeps_nonfinite(fmt: QuantFormat | None) -> bool:
    return fmt is not None and fmt.keeps_nonfinite


@dataclass(frozen=True)
class ActivationBase:
    name: str
    split_axis: int = -1  # x is [..., halves * n], or with -2 [..., halves, n]
    alpha: float | None = None
    limit: float | None = None
    offset: float | None = None
    keep_nan: bool = False

    def __post_init__(self) -> None:
        require_choice("activation", self.name, ACTIVATIONS)
        require_bool("keep_nan", self.keep_nan)
        require_int("split_axis", self.split_axis)
        require_choice("split_axis", int(self.split_axis), (-1, -2))
        for option, value in self._given.items():
            largest = dtypes.float32.max
            require_number(option, value, 0 if option == "limit" else -largest, largest)
            if not any(option in function.options for function in self._functions):
                raise ValueError(f"{option} is {value}, but {self.name} has no {option}; omit it")

    @property
    def _given(self) -> dict[str, float]:
        return {n: getattr(self, n) for n in Options._fields if getattr(self, n) is not None}

    @property
    def _options(self) -> Options:
        """Rounded to float32, as the kernel has them."""
        return Options(*(float(np.float32(value)) for value in Options(**self._given)))

    @property
    def _arguments(self) -> Argument:
        return tuple(map(f32, self._options))

    @property
    def _functions(self) -> list[Function]:
        return ACTIVATIONS[self.name].functions

    def _y_shape(self, shape: Shape) -> Shape:
        halves = len(self._functions)
        if self.split_axis == -2:
            if len(shape) < 2 or shape[-2] != halves:
                raise ValueError(
                    f"x has shape {shape}; with split_axis=-2, {self.name} needs [..., {halves}, n]"
                )
            return shape[:-2] + shape[-1:]
        if halves == 1:
            return shape
        if not shape or shape[-1] % 2:
            raise ValueError(
                f"x has shape {shape}; {self.name} is gated and needs [..., 2n], "
                "or [..., 2, n] with split_axis=-2"
            )
        return (*shape[:-1], shape[-1] // 2)

    def _points(self, x: HostArray) -> list[Point]:
        """Each half's value and slope, in the shape of y."""
        y_shape, functions = self._y_shape(x.shape), self._functions
        halves = np.split(np.atleast_1d(x.astype(np.float64)), len(functions), self.split_axis)
        pairs = zip(functions, halves, strict=True)
        return [f.point(half.reshape(y_shape), self._options, self.keep_nan) for f, half in pairs]

    def _halves(self, x: Buffer) -> tuple[Matrix, ...]:
        count = len(self._functions)
        if self.split_axis == -1:
            return as_matrix(x).side_by_side(count)
        strides = x.strides[:-2] + x.strides[-1:]
        first = as_matrix(replace(x, shape=self._y_shape(x.shape), strided=strides))
        return tuple(first.moved(half * x.strides[-2]) for half in range(count))

    def _transform(self, direction: str) -> str:
        types = [function.instance(self.keep_nan) for function in self._functions]
        return f"{'Gated' * (len(types) > 1)}{direction}<{', '.join(types)}>"


class ForwardArgs(NamedTuple, Generic[T]):
    x: T
    cast: CastArgs[T] = NO_CAST_ARGS


@dataclass(frozen=True)
class Forward(ActivationBase, Operator[ForwardArgs, Stored]):
    """y = f(x), or f(a) * g(b)."""

    format: QuantFormat | None = None

    def _sinks(self, shape: Shape, dtype: DType) -> Sinks:
        y_shape = self._y_shape(shape)
        return Sinks(self.format, y_shape, max(len(y_shape) - 1, 0), dtype)

    def outputs(self, args: ForwardArgs[Buffer]) -> Stored[Spec]:
        x = args.x
        require_dtype("x", x, dtypes.FLOATS)
        return self._sinks(x.shape, x.dtype).outputs(args.cast)

    def reference(self, args: ForwardArgs[HostArray]) -> Stored[HostArray]:
        x = args.x
        y = reduce(np.multiply, (value for value, _ in self._points(x)))
        return self._sinks(x.shape, as_dtype(x.dtype)).reference(y, args.cast)

    def plan(self, gpu: Gpu, args: ForwardArgs[Buffer], out: Stored[Buffer]) -> Plan:
        x, options = args.x, self._options
        keeps_zero = any(f.at(np.zeros(()), options)[0] == 0 for f in self._functions)
        values = Values(self._halves(x), self._transform("Forward"), 1, self._arguments, keeps_zero)
        return self._sinks(x.shape, x.dtype).plan(gpu, values, args.cast, out)

    def pruned(self, read: Stored[bool]) -> Self:
        return replace(self, format=pruned_format(self.format, read))

    def sharding_rules(self, args: ForwardArgs[Buffer], out: Stored[Buffer]) -> list[ShardingRule]:
        x = args.x
        sinks = self._sinks(x.shape, x.dtype)
        halved = sinks.shape[-1:] != x.shape[-1:]
        return sinks.sharding_rules(out, [x], None if halved else {x.name: x.ndim - 1})


class BackwardArgs(NamedTuple, Generic[T]):
    dy: T
    x: T
    cast: CastArgs[T] = NO_CAST_ARGS


@dataclass(frozen=True)
class Backward(ActivationBase, Operator[BackwardArgs, Stored]):
    """dx from `dy` and the forward input `x`; with `dbias`, also its sum over the rows."""

    dbias: bool = False
    format: QuantFormat | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_bool("dbias", self.dbias)

    def _sinks(self, shape: Shape, dtype: DType) -> Sinks:
        return Sinks(self.format, shape, max(len(shape) + self.split_axis, 0), dtype, self.dbias)

    def outputs(self, args: BackwardArgs[Buffer]) -> Stored[Spec]:
        dy, x = args.dy, args.x
        if self.dbias and args.cast.noop:
            raise ValueError(
                "noop is given with dbias, but a skipped call has no earlier dbias to keep; "
                "leave out one of them"
            )
        require_dtype("x", x, dtypes.FLOATS)
        require_dtype("dy", dy, (x.dtype,))
        require_shape("dy", dy, self._y_shape(x.shape), f"{self.name} of x with shape {x.shape}")
        if self.format and x.ndim == 2 and self.split_axis == -2:
            raise ValueError(f"x has shape {x.shape}; a quantized dx needs rows: use {1, *x.shape}")
        return self._sinks(x.shape, x.dtype).outputs(args.cast)

    def reference(self, args: BackwardArgs[HostArray]) -> Stored[HostArray]:
        dy, x = args.dy.astype(np.float64), args.x
        match self._points(x):
            case [(f, f_slope), (g, g_slope)]:
                dx = np.concatenate([f_slope * dy * g, dy * f * g_slope], axis=-1)
            case [(_, slope)]:
                dx = dy * slope
        return self._sinks(x.shape, as_dtype(x.dtype)).reference(dx, args.cast)

    def plan(self, gpu: Gpu, args: BackwardArgs[Buffer], out: Stored[Buffer]) -> Plan:
        x = args.x
        halves = self._halves(x)
        inputs = *halves, as_matrix(args.dy)
        values = Values(inputs, self._transform("Backward"), len(halves), self._arguments)
        return self._sinks(x.shape, x.dtype).plan(gpu, values, args.cast, out)

    def pruned(self, read: Stored[bool]) -> Self:
        return replace(self, format=pruned_format(self.format, read))

    def sharding_rules(self, args: BackwardArgs[Buffer], out: Stored[Buffer]) -> list[ShardingRule]:
        dy, x, _ = args
        sinks, halved = self._sinks(x.shape, x.dtype), x.shape[-1:] != dy.shape[-1:]
        columns = None if halved else {x.name: sinks.split, dy.name: dy.ndim + self.split_axis}
        between_halves = sinks.split if self.split_axis == -2 else None
        rules = sinks.sharding_rules(out, [dy, x], columns)
        return [rule for rule in rules if rule.axes[x.name] != between_halves]
