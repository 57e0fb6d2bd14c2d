"""Array kinds: how to describe, allocate and find the stream in each framework."""

from te_rtc.core.quantizers import creation_hooks
from te_rtc.interop import pytrees

creation_hooks.append(pytrees.register)
