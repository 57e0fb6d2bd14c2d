"""Identifies the activation between the experts' two GEMMs, by sampling its values and slopes.

We cannot go by its code: models write it in many ways, and some differ from ours only in where they
clip.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from te_rtc.core.spec import HostArray, ceil_div
from te_rtc.interop import torch_private
from te_rtc.ops.activation.functions import ACTIVATIONS, Options
from te_rtc.torch.convert.patterns import NoMatch

_FAR = 1e9  # past any limit, and small enough that its cube is a float32
_MAGNITUDES = np.concatenate([np.geomspace(0.013, 97, 14), [1e4, _FAR]])
_POINTS = np.concatenate([_MAGNITUDES, -_MAGNITUDES])
_TOLERANCE = 1e-5  # a gate may compute in float32


class Gate(NamedTuple):
    """The options of the rule `experts` that describe its activation."""

    activation: str
    alternating: bool = False
    alpha: float | None = None
    limit: float | None = None
    offset: float | None = None


# From a vector for each half of the input, to the values and then each half's slopes.
_Sample = Callable[..., list[HostArray]]


def gate_of(experts: nn.Module, inner: int) -> Gate:
    """Raises NoMatch unless te_rtc has the module's activation, in training and in evaluation."""
    name = "_apply_gate" if experts.has_gate else "act_fn"
    try:
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.random.fork_rng([]),
            torch.device("cpu"),
        ):
            twins = (_twin(experts).train(mode) for mode in (True, False))
            found = {_matching(getattr(twin, name), inner, experts.has_gate) for twin in twins}
    except Exception as error:  # whatever the module's own code makes of the probe
        raise NoMatch(f"its {name} cannot be probed ({type(error).__name__})") from error
    if len(found) > 1 or (gate := found.pop()) is None:
        raise NoMatch(f"te_rtc has no kernel for what its {name} computes")
    return gate


def _twin(module: nn.Module) -> nn.Module:
    """A copy to probe, so that no hook runs and the original keeps its training mode."""
    twin = torch_private.bare_copy(module)
    for name, child in module.named_children():
        twin.add_module(name, _twin(child))
    return twin


def _matching(function: Callable[[Tensor], Tensor], inner: int, gated: bool) -> Gate | None:
    halves = [each.ravel() for each in np.meshgrid(*[_POINTS] * (1 + gated))]
    halves = [np.resize(each, ceil_div(each.size, inner) * inner) for each in halves]
    for alternating in (False, True) if gated else (False,):
        sample = _sampler(function, inner, alternating)
        found, slack = sample(*halves), 1 + np.abs(halves[-1]) * gated
        with np.errstate(all="ignore"):
            for gate in _candidates(sample, gated, alternating):
                pairs = zip(found, _expected(gate, halves), strict=True)
                if all(np.all(abs(a - b) <= _TOLERANCE * (abs(b) + slack)) for a, b in pairs):
                    return gate
    return None


def _sampler(function: Callable[[Tensor], Tensor], inner: int, alternating: bool) -> _Sample:
    def sample(*halves: HostArray) -> list[HostArray]:
        count = len(halves[0])
        shaped = (np.resize(half, (ceil_div(count, inner), inner)) for half in halves)
        leaves = [torch.from_numpy(half).requires_grad_() for half in shaped]
        y = function(torch.stack(leaves, -1 if alternating else -2).flatten(1))
        slopes = torch.autograd.grad(y.sum(), leaves)
        return [each.detach().reshape(leaves[0].numel())[:count].numpy() for each in (y, *slopes)]

    return sample


def _candidates(sample: _Sample, gated: bool, alternating: bool) -> Iterator[Gate]:
    for name, activation in ACTIVATIONS.items():
        if (activation.gate is not None) == gated and name != "clamped_swiglu":
            yield Gate(name, alternating)
    if gated:  # a * sigmoid(alpha * a) * (b + offset), with a and b clipped at the limit
        a = 0.25
        (at_zero, far), _, (swish, _) = sample(np.array([a, a]), np.array([0, _FAR]))
        options = np.log(swish / (a - swish)) / a, (far - at_zero) / swish, at_zero / swish
        if np.isfinite(options).all():
            yield Gate("clamped_swiglu", alternating, *(float(f"{n:.7g}") for n in options))


def _expected(gate: Gate, halves: list[HostArray]) -> list[HostArray]:
    options = Options(*(option for option in gate[2:] if option is not None))
    functions = zip(ACTIVATIONS[gate.activation].functions, halves, strict=True)
    (f, f_slope), *others = (function.at(half, options) for function, half in functions)
    if not others:
        return [f, f_slope]
    ((g, g_slope),) = others
    return [f * g, f_slope * g, f * g_slope]
