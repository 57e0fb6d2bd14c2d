"""Transformer Engine's FP8 kernels, compiled at run time, for CuPy, PyTorch and JAX.

An array goes in, and the same kind comes out. Arrays on a GPU run the kernels on the caller's
stream; arrays in host memory run the NumPy reference.
"""

import functools
import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from te_rtc.core.hooks import creation_hooks

if TYPE_CHECKING:
    from te_rtc.api import *  # noqa: F403
else:

    def __getattr__(name: str) -> Any:
        """The public names load at the first use of one, so that an import alone costs nothing."""
        api = import_module("te_rtc.api")
        for each in "__all__", *api.__all__:
            globals().setdefault(each, getattr(api, each))  # one that is patched stays so
        if name not in globals():
            raise AttributeError(f"module 'te_rtc' has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        return list({*__getattr__("__all__"), *globals()})


@functools.cache  # the hook runs for every quantized result, and even a repeated import is slow
def _register_pytrees() -> None:
    import_module("te_rtc.interop.pytrees").register()


def _on_creation() -> None:
    if sys.modules.get("jax") is not None:
        _register_pytrees()


creation_hooks.append(_on_creation)
