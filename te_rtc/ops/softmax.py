"""The scaled softmax along the last axis, masked or causal, and its gradient."""

from dataclasses import dataclass

import numpy as np

from te_rtc.core import dtypes
from te_rtc.core.dtypes import DType
from te_rtc.core.errors import require_choice, require_number
from te_rtc.core.gpu import Gpu
from te_rtc.core.limits import require_width
from te_rtc.core.plan import Argument, Plan, f32, i64
from te_rtc.core.pointer import Pointer
from te_rtc.core.spec import (
    HostArray,
    HostArrays,
    Shape,
    Spec,
    Specs,
    require_dtype,
    require_shape,
)
from te_rtc.ops.matrix import Matrix
from te_rtc.ops.row import RowConfig, RowJob, configure, operand

_MASKED = -10000  # Transformer Engine's stand-in for a masked value
_MASK_RANK = 3  # batch, heads and queries: one kernel, whichever of them a mask broadcasts along


@dataclass(frozen=True)
class SoftmaxConfig(RowConfig):
    """Cfg of cuda_src/softmax."""

    input: DType
    causal: bool
    masked: bool = False
    mask_rank: int = 1


@dataclass(frozen=True)
class _Softmax:
    scale: float = 1.0
    causal: str | None = None

    def __post_init__(self) -> None:
        require_number("scale", self.scale, -dtypes.float32.max, dtypes.float32.max)
        require_choice("causal", self.causal, (None, "top_left", "bottom_right"))

    def _check(self, name: str, spec: Spec) -> Spec:
        require_dtype(name, spec, dtypes.FLOATS)
        if spec.ndim < 1 + bool(self.causal):
            axes = "[..., queries, keys]" if self.causal else "[..., keys]"
            raise ValueError(f"{name} has shape {spec.shape}; this softmax needs {axes}")
        require_width(f"the last axis of {name}", spec.shape[-1])
        return Spec(spec.shape, spec.dtype)

    def _diagonal(self, shape: Shape) -> int:
        """Query i sees the keys up to i + diagonal."""
        return shape[-1] - shape[-2] if self.causal == "bottom_right" else 0

    def _visible(self, shape: Shape) -> HostArray:
        if not self.causal:
            return np.ones(shape[-1:], bool)
        return np.tri(shape[-2], shape[-1], self._diagonal(shape), bool)

    def _extents(self, x: Matrix, shape: Shape) -> tuple[Argument, ...]:
        queries = shape[-2] if len(shape) > 1 else 1
        return i64(x.rows), i64(x.cols), (i64(queries), i64(self._diagonal(shape)))


@dataclass(frozen=True)
class SoftmaxForward(_Softmax):
    """Reads `x` and `mask`; writes `y`."""

    def outputs(self, args: Specs) -> Specs:
        y = self._check("x", args["x"])
        if mask := args.get("mask"):
            require_dtype("mask", mask, (dtypes.bool_, dtypes.uint8, dtypes.int8))
            pairs = zip(reversed(mask.shape), reversed(y.shape), strict=False)
            if mask.ndim > y.ndim or any(own not in (1, wanted) for own, wanted in pairs):
                raise ValueError(
                    f"mask has shape {mask.shape}; use one that broadcasts to x's {y.shape}"
                )
        return {"y": y}

    def reference(self, args: HostArrays) -> HostArrays:
        x = args["x"]
        z = (x.astype(np.float32) * np.float32(self.scale)).astype(np.float64)
        if "mask" in args:
            z = np.where(args["mask"] == 1, _MASKED, z)
        visible = self._visible(x.shape)
        z = np.where(visible, z, -np.inf)
        top = z.max(-1, keepdims=True, initial=-np.inf)
        exponential = np.exp(z - top)
        y = exponential / exponential.sum(-1, keepdims=True)
        blind = (top == _MASKED) & ("mask" in args)
        return {"y": np.where(visible & ~blind, y, 0).astype(np.float32).astype(x.dtype)}

    def plan(self, gpu: Gpu, args: Specs) -> Plan:
        spec, mask, heads = args["x"], None, 1
        if spec.size == 0:
            return Plan()
        if "mask" in args:
            spread = _broadcast(args["mask"], spec.shape)
            mask = Matrix.along_last_axis("mask", spread)
            heads = spec.shape[-3] if spec.ndim > 2 and spread.strides[-3] == 0 else 1
        x = Matrix.along_last_axis("x", spec)
        others, causal = ((mask,), False) if mask else ((), bool(self.causal))
        cut, _ = configure(gpu, RowJob("softmax_forward", (x,), others, causal=causal))
        config = SoftmaxConfig(
            **vars(cut),
            input=x.dtype,
            causal=bool(self.causal),
            masked=mask is not None,
            mask_rank=max(_MASK_RANK, len(mask.row_axes)) if mask else 1,
        )
        arguments = (
            operand(x, config.rank),
            operand(mask, config.mask_rank),
            Pointer("y"),
            *self._extents(x, spec.shape),
            i64(heads),
            f32(self.scale),
        )
        groups = config.groups(x.rows)
        return config.launch("softmax/forward.cu", "softmax_forward", groups, arguments)


def _broadcast(spec: Spec, shape: Shape) -> Spec:
    own = tuple(0 if n == 1 else stride for n, stride in zip(spec.shape, spec.strides, strict=True))
    return Spec(shape, spec.dtype, (0,) * (len(shape) - spec.ndim) + own, spec.align)


@dataclass(frozen=True)
class SoftmaxBackward(_Softmax):
    """Reads `dy` and the forward result `y`; writes `dx`."""

    def outputs(self, args: Specs) -> Specs:
        dx = self._check("y", args["y"])
        require_dtype("dy", args["dy"], (dx.dtype,))
        require_shape("dy", args["dy"], dx.shape, "y")
        return {"dx": dx}

    def reference(self, args: HostArrays) -> HostArrays:
        dy, y = (args[name].astype(np.float64) for name in ("dy", "y"))
        visible = self._visible(y.shape)
        total = np.where(visible, dy * y, 0).sum(-1, keepdims=True)
        dx = np.where(visible, np.float32(self.scale) * y * (dy - total), 0)
        return {"dx": dx.astype(np.float32).astype(args["y"].dtype)}

    def plan(self, gpu: Gpu, args: Specs) -> Plan:
        if args["y"].size == 0:
            return Plan()
        dy, y = (Matrix.along_last_axis(name, args[name]) for name in ("dy", "y"))
        cut, _ = configure(gpu, RowJob("softmax_backward", (dy, y), ()))
        config = SoftmaxConfig(**vars(cut), input=y.dtype, causal=bool(self.causal))
        arguments = (
            operand(dy, config.rank),
            operand(y, config.rank),
            Pointer("dx"),
            *self._extents(y, args["y"].shape),
            f32(self.scale),
        )
        groups = config.groups(y.rows)
        return config.launch("softmax/backward.cu", "softmax_backward", groups, arguments)
