"""Delayed scaling's scale is a guess at the next amax. This says when a guess is good enough."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from te_rtc.core import dtypes
from te_rtc.core.dtypes import DType
from te_rtc.core.spec import HostArray

# How far under the target an amax may land: about 40% of the type's normal range, in doublings.
_SLACK = {dtypes.e4m3: 2**6, dtypes.e5m2: 2**12}


@dataclass(frozen=True)
class Window:
    """A scale aims amax at `target`, and fits if amax lands from `least` to `most`.

    The twin of Window in cuda_src/scaling/window.cuh. All three are float32 values.
    """

    target: float
    least: float = 0.0
    most: float = math.inf

    @staticmethod
    def of(fp8: DType, margin: float, refit: bool) -> "Window":
        """The window for a recipe's margin. Without `refit`, it accepts every learned scale."""
        target = float(np.float32(fp8.max) * np.float32(2.0**-margin))
        if not refit:
            return Window(target)
        return Window(target, target / _SLACK[fp8], 2 * max(fp8.max, target))

    @property
    def refits(self) -> bool:
        return self.least > 0

    def scale_for(self, amax: HostArray) -> HostArray:
        return np.minimum(np.float32(self.target) / amax, np.float32(dtypes.float32.max))

    def needs_recast(self, amax: Any, scale: Any) -> Any:
        """Whether `scale` misses the window for this `amax`.

        Both are float32 arrays of NumPy or JAX. A scale of exactly 1 has seen no data yet, so it
        always misses.
        """
        landed = amax * scale
        fits = (scale != 1) & (landed >= self.least) & (landed <= self.most)
        return (amax > 0) & (amax < math.inf) & ~fits
