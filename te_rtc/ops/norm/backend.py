"""Chooses between the native norms and cuDNN's: by argument, else by the process's switches.

The switches start as Transformer Engine's environment variables say. Those are read once, when a
switch is first needed, so that neither an import nor a warm call pays for them.
"""

import os
import threading
from dataclasses import dataclass
from functools import cache
from typing import Literal, NamedTuple, TypeAlias

from te_rtc.core.errors import require_bool, require_choice
from te_rtc.ops.norm.backward import NormBackward
from te_rtc.ops.norm.cudnn import (
    CudnnNormBackward,
    CudnnNormForward,
    RoundedGainBackward,
    RoundedGainForward,
)
from te_rtc.ops.norm.forward import NormForward

Backend: TypeAlias = Literal["native", "cudnn"] | None

_lock = threading.Lock()


class NormSwitches(NamedTuple):
    forward: Backend
    backward: Backend
    gamma_in_weight_dtype: bool


@dataclass
class _Choice:
    """The switches, and the operator that each value of `backend` stands for under them."""

    switches: NormSwitches
    is_traced: bool = False  # whether some rule's passes hold these operators for good

    def __post_init__(self) -> None:
        self.switch_to(self.switches)

    def switch_to(self, switches: NormSwitches) -> None:
        rounds = switches.gamma_in_weight_dtype
        forward: dict[Backend, type[NormForward]] = {
            "native": NormForward,
            "cudnn": RoundedGainForward if rounds else CudnnNormForward,
        }
        backward: dict[Backend, type[NormBackward]] = {
            "native": NormBackward,
            "cudnn": RoundedGainBackward if rounds else CudnnNormBackward,
        }
        forward[None], backward[None] = forward[switches.forward], backward[switches.backward]
        self.switches, self.forward, self.backward = switches, forward, backward


def _is_on(name: str) -> bool:
    value = os.environ.get(name) or "0"
    require_choice(f"the environment variable {name}", value, ("0", "1"))
    return value == "1"


@cache
def _choice() -> _Choice:
    return _Choice(
        NormSwitches(
            "cudnn" if _is_on("NVTE_NORM_FWD_USE_CUDNN") else "native",
            "cudnn" if _is_on("NVTE_NORM_BWD_USE_CUDNN") else "native",
            _is_on("NVTE_ZERO_CENTERED_GAMMA_IN_WTYPE"),
        )
    )


def set_norm_backend(
    *, forward: Backend = None, backward: Backend = None, gamma_in_weight_dtype: bool | None = None
) -> NormSwitches:
    """Sets the process's switches for the norms, and returns all three as they were before.

    `forward` and `backward`, "native" or "cudnn", are what `backend=None` means, in layers too.
    `gamma_in_weight_dtype` makes "cudnn" round gamma + 1 to gamma's dtype. None leaves a switch as
    it is. They start as NVTE_NORM_FWD_USE_CUDNN, NVTE_NORM_BWD_USE_CUDNN and
    NVTE_ZERO_CENTERED_GAMMA_IN_WTYPE say.

    A layer keeps the norm that it was traced with. So once a layer or a differentiable function
    has used a norm, a change raises RuntimeError.
    """
    require_choice("forward", forward, (None, "native", "cudnn"))
    require_choice("backward", backward, (None, "native", "cudnn"))
    if gamma_in_weight_dtype is not None:
        require_bool("gamma_in_weight_dtype", gamma_in_weight_dtype)
    with _lock:
        choice = _choice()
        old = choice.switches
        rounds = (
            old.gamma_in_weight_dtype if gamma_in_weight_dtype is None else gamma_in_weight_dtype
        )
        new = NormSwitches(forward or old.forward, backward or old.backward, bool(rounds))
        if choice.is_traced and new != old:
            raise RuntimeError(
                f"a layer has already been traced with {old}, and would keep them; call "
                "set_norm_backend before the first layer runs, and before convert"
            )
        choice.switch_to(new)
    return old


def fix_switches() -> None:
    """Forbids later changes.

    A rule calls this, since its passes keep the operators that they were traced with.
    """
    with _lock:
        _choice().is_traced = True


def forward_operator(backend: Backend) -> type[NormForward]:
    try:
        return _choice().forward[backend]
    except (KeyError, TypeError):
        raise _unknown(backend) from None


def backward_operator(backend: Backend) -> type[NormBackward]:
    try:
        return _choice().backward[backend]
    except (KeyError, TypeError):
        raise _unknown(backend) from None


def _unknown(backend: object) -> ValueError:
    return ValueError(f"backend is {backend!r}; use one of None, 'native', 'cudnn'")
