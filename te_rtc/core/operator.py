"""The one definition of an operator, which every array kind and backend runs."""

from typing import Protocol

from te_rtc.core.gpu import Gpu
from te_rtc.core.plan import Plan
from te_rtc.core.spec import HostArrays, Specs


class Operator(Protocol):
    """A frozen dataclass of options, which checks them when it is made.

    `args` holds the call's arrays by name. An absent optional input is left out. An output that
    the caller supplies (`out=`) is in `args` too, under its own name.
    """

    def outputs(self, args: Specs) -> Specs:
        """The dense specs of all results. Raises TypeError or ValueError for bad input."""

    def reference(self, args: HostArrays) -> HostArrays:
        """The results, computed in NumPy and in their output types. Changes nothing in `args`."""

    def plan(self, gpu: Gpu, args: Specs) -> Plan:
        """The steps that write the results on `gpu`. Called only after `outputs` has passed."""
