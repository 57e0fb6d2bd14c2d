"""NVTX ranges, for Nsight Systems and other such tools."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

_DOMAIN = "te_rtc"


def in_range(name: str, function: F) -> F:
    """Wraps `function` in an NVTX range.

    If no tool is attached it returns `function` itself, so that a call costs no more.
    """
    nvtx = _nvtx()
    return nvtx.annotate(name, domain=_DOMAIN)(function) if nvtx else function


@cache
def _nvtx() -> Any:
    try:
        import nvtx
    except ModuleNotFoundError:  # it is an optional extra
        return None
    return nvtx
