"""One step of delayed scaling, for many tensors at once."""

from dataclasses import dataclass

import numpy as np

from te_rtc.core import dtypes
from te_rtc.core.dtypes import float32
from te_rtc.core.errors import require_bool, require_choice, require_number
from te_rtc.core.gpu import Gpu
from te_rtc.core.kernel import Kernel
from te_rtc.core.plan import Launch, Plan, f32, i32, i64
from te_rtc.core.pointer import Pointer
from te_rtc.core.spec import HostArrays, Spec, Specs, ceil_div, require_dtype

_MAX_MARGIN = 24  # with more, a scale could underflow to zero


@dataclass(frozen=True)
class UpdateScaleConfig:
    """Cfg of cuda_src/scaling/update_scale.cu."""

    tensors: int = 8  # one 32-byte sector of a row
    lanes: int = 32


@dataclass(frozen=True)
class UpdateScale:
    """Reads `history` and `scale`; writes `new_history` and `new_scale`, which may be those."""

    dtype: object = "e4m3"
    margin: float = 0
    algo: str = "max"
    skip_unused: bool = False

    def __post_init__(self) -> None:
        dtypes.as_dtype(self.dtype, "dtype", dtypes.FP8)
        require_number("margin", self.margin, -_MAX_MARGIN, _MAX_MARGIN)
        require_choice("algo", self.algo, ("max", "most_recent"))
        require_bool("skip_unused", self.skip_unused)

    @property
    def _target(self) -> np.float32:
        return np.float32(dtypes.as_dtype(self.dtype).max) * np.float32(2.0**-self.margin)

    def outputs(self, args: Specs) -> Specs:
        history, scale = args["history"], args["scale"]
        require_dtype("history", history, (float32,))
        require_dtype("scale", scale, (float32,))
        if history.ndim not in (1, 2) or history.shape[0] == 0:
            raise ValueError(
                f"history has shape {history.shape}; use (steps, tensors) or (steps,), "
                "with at least one step"
            )
        tensors = history.size // history.shape[0]
        if scale.ndim > 1 or scale.size != tensors:
            raise ValueError(
                f"scale has shape {scale.shape}; a history of {history.shape} needs ({tensors},)"
            )
        return {
            "new_history": Spec(history.shape, float32),
            "new_scale": Spec(scale.shape, float32),
        }

    def reference(self, args: HostArrays) -> HostArrays:
        history, scale = args["history"], args["scale"]
        now = history[0]
        amax = np.where(np.isnan(history), 0, history).max(0) if self.algo == "max" else now
        frozen = (now == 0) & self.skip_unused
        rolled = np.where(frozen, history, np.roll(history, -1, 0))
        rolled[0] = 0
        fitted = np.minimum(self._target / amax, np.float32(float32.max))
        usable = (amax > 0) & np.isfinite(amax) & ~frozen
        return {
            "new_history": rolled,
            "new_scale": np.where(usable, fitted, scale).reshape(scale.shape),
        }

    def plan(self, gpu: Gpu, args: Specs) -> Plan:
        history, scale, config = args["history"], args["scale"], UpdateScaleConfig()
        if scale.size == 0:
            return Plan()
        threads = config.tensors * config.lanes
        launch = Launch(
            Kernel("scaling/update_scale.cu", "update_scale", config),
            blocks=ceil_div(scale.size, config.tensors),
            threads=threads,
            shared_bytes=threads * float32.size,
            args=(
                Pointer("history"),
                i64(history.strides[0]),
                i64(history.strides[-1]),
                Pointer("scale"),
                i64(scale.strides[0] if scale.ndim else 0),
                Pointer("new_history"),
                Pointer("new_scale"),
                i64(history.shape[0]),
                i64(scale.size),
                f32(float(self._target)),
                i32(self.algo == "most_recent"),
                i32(self.skip_unused),
            ),
        )
        return Plan((launch,))
