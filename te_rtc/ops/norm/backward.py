"""The gradients of a norm, from its input and its saved statistics."""

from dataclasses import dataclass, replace

import numpy as np

from te_rtc.core import dtypes
from te_rtc.core.dtypes import DType
from te_rtc.core.gpu import Gpu
from te_rtc.core.plan import Plan, i64
from te_rtc.core.pointer import Pointer
from te_rtc.core.spec import HostArrays, Spec, Specs, ceil_div, require_dtype, require_shape
from te_rtc.ops.matrix import Matrix
from te_rtc.ops.norm.shared import Norm, NormConfig
from te_rtc.ops.row import RowJob, configure, operand
from te_rtc.ops.sum_rows import PARTIAL_SUMS, sum_rows


@dataclass(frozen=True)
class NormBackwardConfig(NormConfig):
    """Cfg of cuda_src/norm/backward.cu."""

    gradient: DType


@dataclass(frozen=True)
class NormBackward(Norm):
    """Reads `dy`, `x`, `gamma`, `mean`, `rstd` and `residual`; writes `dx`, `dgamma`, `dbeta`."""

    @property
    def _statistics(self) -> tuple[str, ...]:
        return ("mean", "rstd") if self.centers else ("rstd",)

    @property
    def _sums(self) -> tuple[str, ...]:
        return ("dgamma", "dbeta") if self.centers else ("dgamma",)

    def outputs(self, args: Specs) -> Specs:
        x, gamma, statistic = args["x"], args["gamma"], self.check(args)
        require_dtype("dy", args["dy"], dtypes.FLOATS)
        require_shape("dy", args["dy"], x.shape, "x")
        for name in self._statistics:
            require_dtype(name, args[name], (statistic.dtype,))
            require_shape(name, args[name], statistic.shape, f"x of shape {x.shape}")
        sums = dict.fromkeys(self._sums, Spec(gamma.shape, gamma.dtype))
        return {"dx": Spec(x.shape, x.dtype), **sums}

    def reference(self, args: HostArrays) -> HostArrays:
        dy, x, rstd = (args[name].astype(np.float64) for name in ("dy", "x", "rstd"))
        h = (x - args["mean"][..., None] if self.centers else x) * rstd[..., None]
        u = dy * self.gain(args["gamma"])
        dx = u - h * np.mean(u * h, -1, keepdims=True)
        if self.centers:
            dx -= u.mean(-1, keepdims=True)
        dx *= rstd[..., None]
        if "residual" in args:
            dx += args["residual"].astype(np.float64)
        rows, weight = tuple(range(x.ndim - 1)), args["gamma"].dtype
        return {
            "dx": dx.astype(np.float32).astype(args["x"].dtype),
            "dgamma": (dy * h).sum(rows).astype(np.float32).astype(weight),
            "dbeta": dy.sum(rows).astype(np.float32).astype(weight),
        }

    def plan(self, gpu: Gpu, args: Specs) -> Plan:
        wide = {n: Matrix.along_last_axis(n, args[n]) for n in ("dy", "x", "residual") if n in args}
        saved = {n: Matrix.of(n, args[n], args[n].ndim) for n in self._statistics}
        x, gamma = wide["x"], Matrix.along_last_axis("gamma", args["gamma"])
        cut, _ = configure(gpu, RowJob("norm_backward", tuple(wide.values()), (gamma,)))
        rank = max(cut.rank, *(len(matrix.row_axes) for matrix in saved.values()))
        config = NormBackwardConfig(
            **vars(replace(cut, rank=rank)),
            input=x.dtype,
            weight=gamma.dtype,
            centers=self.centers,
            zero_centered=self.zero_centered_gamma,
            residual="residual" in args,
            gradient=wide["dy"].dtype,
        )
        # The fewest clusters that need no more turns than all would: each leaves a partial row.
        groups = max(1, config.groups(x.rows))
        clusters = ceil_div(groups, ceil_div(groups, self.resident_clusters(gpu, config)))
        arguments = (
            *(operand(wide.get(name), rank) for name in ("dy", "x", "residual")),
            *(operand(saved.get(name), rank) for name in ("mean", "rstd")),
            operand(gamma, 1),
            Pointer("dx"),
            PARTIAL_SUMS,
            i64(x.rows),
            i64(x.cols),
        )
        plan = config.launch("norm/backward.cu", "norm_backward", clusters, arguments)
        return plan + sum_rows(clusters, x.cols, tuple(map(Pointer, self._sums)), gamma.dtype)
