"""The options and checks that both directions have."""

from dataclasses import dataclass

import numpy as np

from te_rtc.core import dtypes
from te_rtc.core.dtypes import DType
from te_rtc.core.errors import require_bool, require_int
from te_rtc.core.gpu import Gpu
from te_rtc.core.limits import require_width
from te_rtc.core.spec import Buffer, HostArray, Spec, require_dtype, require_shape
from te_rtc.ops.matrix import Matrix, as_matrix
from te_rtc.ops.row import RowConfig


def matrix_of(buffer: Buffer | None) -> Matrix | None:
    return as_matrix(buffer) if buffer else None


def required(name: str, buffer: Buffer | None) -> Buffer:
    """Checks that an argument which only LayerNorm has was given."""
    if buffer is None:
        raise TypeError(f"{name} is of type NoneType; use an array")
    return buffer


@dataclass(frozen=True)
class NormConfig(RowConfig):
    input: DType
    weight: DType
    centers: bool
    zero_centered: bool
    residual: bool


@dataclass(frozen=True)
class Norm:
    centers: bool  # LayerNorm; else RMSNorm
    zero_centered_gamma: bool = False
    sm_margin: int = 0

    def __post_init__(self) -> None:
        require_bool("zero_centered_gamma", self.zero_centered_gamma)
        require_int("sm_margin", self.sm_margin)
        if self.sm_margin < 0:
            raise ValueError(f"sm_margin is {self.sm_margin}; use 0 or more")

    def check(self, x: Buffer, gamma: Buffer, residual: Buffer | None) -> Spec:
        """Returns the spec of one statistic for each row."""
        require_dtype("x", x, dtypes.FLOATS)
        if x.ndim == 0 or x.shape[-1] == 0:
            raise ValueError(f"x has shape {x.shape}; a norm needs a last axis of 1 or more")
        require_width("the last axis of x", x.shape[-1])
        require_dtype("gamma", gamma, dtypes.FLOATS)
        require_shape("gamma", gamma, x.shape[-1:], f"x of shape {x.shape}")
        if residual:
            require_dtype("residual", residual, (x.dtype,))
            require_shape("residual", residual, x.shape, "x")
        return Spec(x.shape[:-1], dtypes.float32)

    def gain(self, gamma: HostArray) -> HostArray:
        return (gamma.astype(np.float32) + np.float32(self.zero_centered_gamma)).astype(np.float64)

    def usable_sms(self, gpu: Gpu) -> int:
        if self.sm_margin >= gpu.sms:
            raise ValueError(
                f"sm_margin is {self.sm_margin}, but the GPU has {gpu.sms} SMs; "
                f"use 0 to {gpu.sms - 1}"
            )
        return gpu.sms - self.sm_margin

    def resident_clusters(self, gpu: Gpu, config: RowConfig) -> int:
        """How many fit at once on the SMs that the margin leaves."""
        sms = self.usable_sms(gpu)
        if config.cluster > 2:
            # A cluster lies within one group of 16 to 18 SMs, and some groups have lost a few.
            sms = sms * 29 // 32 if config.cluster == 4 else sms * 7 // 8
        return max(1, sms * config.min_blocks // config.cluster)
