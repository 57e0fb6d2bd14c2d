"""The GPU that a query about a call is answered for."""

from collections.abc import Callable

from te_rtc.core.errors import require_choice
from te_rtc.core.gpu import ARCHITECTURES, Gpu
from te_rtc.interop.dispatch import rehearse
from te_rtc.interop.kind import Call
from te_rtc.runtime import devices


def rehearsed(action: Callable[[], object], capability: int | None) -> tuple[Call, Gpu | None]:
    """The checked call, and a typical card of `capability`, or else the arrays' own GPU if any."""
    if capability is not None:
        require_choice("capability", capability, ARCHITECTURES)
        return rehearse(action), ARCHITECTURES[capability]
    call = rehearse(action)
    return call, None if call.device is None else devices.get(call.device).gpu
