"""A norm's result once more, from its saved statistics, for a backward pass that kept no copy."""

from dataclasses import dataclass
from typing import Any, Generic, NamedTuple

from te_rtc.core.gpu import Gpu
from te_rtc.core.operator import Operator
from te_rtc.core.plan import Plan
from te_rtc.core.quantizers import Array, Quantizer
from te_rtc.core.record import T
from te_rtc.core.spec import Buffer, HostArray, Spec
from te_rtc.interop.dispatch import call
from te_rtc.ops.cast.stored import CastArgs, Stored, fused_cast, values_of
from te_rtc.ops.norm.backend import forward_operator
from te_rtc.ops.norm.forward import Normalized, NormArgs, NormForward


def normalize_again(
    saved: Normalized, eps: float, zero_centered_gamma: bool, dtype: Any, how: Quantizer | None
) -> Array:
    """The y of `layernorm` or `rmsnorm` with these options, bit for bit."""
    fmt, cast = fused_cast(how, None)
    options = saved.beta is not None, zero_centered_gamma, 0, eps, dtype, fmt
    if (forward := forward_operator(None)) is NormForward:
        stored = call(NormAgain, (NormForward(*options),), NormAgainArgs(saved, cast))
    else:  # cuDNN rounds in its own way, and takes no statistics
        stored = call(forward, options, NormAgainArgs(saved, cast).of_forward).y
    return values_of(stored, how, -1, None)


class NormAgainArgs(NamedTuple, Generic[T]):
    saved: Normalized[T]
    cast: CastArgs[T]

    @property
    def of_forward(self) -> NormArgs[T]:
        return NormArgs(self.saved.x, self.saved.gamma, self.saved.beta, None, self.cast)


@dataclass(frozen=True)
class NormAgain(Operator[NormAgainArgs, Stored]):
    """The statistics must be those that `forward` gave for the same x."""

    forward: NormForward

    def outputs(self, args: NormAgainArgs[Buffer]) -> Stored[Spec]:
        return self.forward.outputs(args.of_forward).y

    def reference(self, args: NormAgainArgs[HostArray]) -> Stored[HostArray]:
        """Repeats the forward reference, whose float64 statistics were rounded when saved."""
        return self.forward.reference(args.of_forward).y

    def plan(self, gpu: Gpu, args: NormAgainArgs[Buffer], out: Stored[Buffer]) -> Plan:
        sinks = self.forward.sinks(args.saved.x.shape, args.saved.x.dtype)
        return sinks.plan(gpu, self.forward.values(args.saved, sinks.dtype), args.cast, out)
