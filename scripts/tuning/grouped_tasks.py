"""What scripts.tuning.grouped times. A task runs on any kind of array, abstract ones included.

A shape is groups x rows each x n x k of the forward GEMM. With an activation, n has both halves.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import te_rtc as te
from scripts.benchmarks.cases import extents
from te_rtc.core.formats import Quantizer
from te_rtc.interop.abstract import Trace
from te_rtc.interop.kind import Call
from te_rtc.ops.grouped import RowActivation, grouped_activation, grouped_activation_bwd

CASES = "fwd", "dgrad", "wgrad"
SHAPES = "128x512x1536x2048", "128x512x2048x768", "8x4096x4096x7168"
SCALINGS = "tensor", "block", "bf16"
# The first GEMM with its activation, and the second's input gradient with the activation's.
ACTIVATED = "swiglu", "dswiglu"
EXPERT_SHAPES = "128x512x1536x2048", "8x2048x14336x4096"
DENSE_SHAPES = "1x8192x6144x1024", "1x8192x16384x2048", "1x8192x28672x4096"
FROZEN = "frozen"  # block scales with no colwise copy, as when the weights do not train
_ROW_MULTIPLE = 16  # of a skewed group, without which PyTorch's weight gradient is refused

MakeArray = Callable[..., Any]  # array(dtype, *shape), of values near 1


class Task(NamedTuple):
    case: str
    shape: str
    scaling: str

    @property
    def is_dense(self) -> bool:
        return self.case in ACTIVATED and extents(self.shape)[0] == 1

    @property
    def flops(self) -> int:
        return math.prod(extents(self.shape)) * (1 if self.case == "dswiglu" else 2)

    def _how(self, layout: Any, weight: bool = False) -> Quantizer | None:
        if self.scaling == "bf16":
            return None
        if self.scaling == "tensor":
            return te.Current(layout=layout)
        return te.Block((128, 128) if weight else (1, 128), layout=layout, scales="padded")

    def arguments(self, array: MakeArray, offsets: Any) -> dict[str, Any]:
        """Of `function`, as a layer has them."""
        groups, rows, n, k = extents(self.shape)
        m, each = groups * rows, () if self.is_dense else (groups,)

        def operand(layout: str, *shape: int, weight: bool = False) -> Any:
            x, how = array("bfloat16", *shape), self._how(layout, weight)
            return te.quantize(x, how) if how else x

        weight = partial(operand, weight=True)
        given: dict[str, Any] = {"offsets": None if self.is_dense else offsets}
        if self.case in ("fwd", "swiglu"):
            a, b = operand("rowwise", m, k), weight("rowwise", *each, n, k)
            given["trans_b"] = True
        elif self.case == "dgrad":
            a, b = operand("rowwise", m, n), weight("colwise", *each, n, k)
        elif self.case == "dswiglu":
            a, b = operand("rowwise", m, k), weight("colwise", *each, k, n // 2)
            given |= {"x": array("bfloat16", m, n), "dweights": not self.is_dense}
        else:
            a, b = operand("colwise", m, n), operand("colwise", m, k)
            given["trans_a"] = True
        if self.case in ACTIVATED:
            given |= {
                "activation": RowActivation("swiglu", keep_nan=True),
                "how": self._how("rowwise" if self.scaling == FROZEN else "both"),
                "weights": None if self.is_dense else array("float32", m),
            }
        return {"a": a, "b": b, **given}

    @property
    def function(self) -> Callable[..., Any]:
        if self.case in CASES:
            return te.grouped_gemm
        return grouped_activation if self.case == "swiglu" else grouped_activation_bwd

    def calls(self) -> list[Call]:
        """The operands' casts, a dense task's peer, and last the call that is timed."""
        trace = Trace()
        arguments = self.arguments(trace.array, trace.array("int32", extents(self.shape)[0]))
        if self.is_dense:
            by_cublaslt(**arguments)
        self.function(**arguments)
        return [call for call, _ in trace.calls]

    def call(self) -> Call:
        return self.calls()[-1]

    def ends(self, skewed: bool) -> Any:
        """Skewed sizes follow a log-normal law, so the largest is several times the mean."""
        groups, rows, _, _ = extents(self.shape)
        shares = np.random.default_rng(0).lognormal(0, skewed, groups).cumsum()
        units = np.round(shares / shares[-1] * groups * rows / _ROW_MULTIPLE)
        return units.astype("int32") * _ROW_MULTIPLE


def tasks() -> list[Task]:
    plain = [Task(case, shape, s) for s in SCALINGS for case in CASES for shape in SHAPES]
    return plain + [
        Task(case, shape, scaling)
        for shapes in (EXPERT_SHAPES, DENSE_SHAPES)
        for scaling in ("block", "bf16", FROZEN)  # one scale has no epilogue
        for case in ACTIVATED
        for shape in shapes
    ]


def by_cublaslt(a: Any, b: Any, how: Quantizer | None, x: Any = None, **_: Any) -> Any:
    """What a dense layer does."""
    sums = te.gemm(a, b, trans_b=x is None, dtype="bfloat16", split_accumulator=True)
    if x is None:
        return te.activation(sums, "swiglu", quantize=how, keep_nan=True), sums
    return te.activation_bwd(sums, x, "swiglu", quantize=how, keep_nan=True)
