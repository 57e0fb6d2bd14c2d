"""One call of a rule, and what autograd does between its two passes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import torch
from torch import Tensor

from te_rtc.interop.kind import Arrays
from te_rtc.torch.tape import replayed
from te_rtc.training.rules import Rule, is_amax

Backward: TypeAlias = Callable[["Request", Arrays, Arrays], Arrays]


@dataclass(frozen=True, eq=False)
class Request:
    """All but the tensors. An input that `is_amax` is raised by the backward pass."""

    rule: Rule
    options: dict[str, Any]  # that made the rule
    given: tuple[str, ...]
    wanted: dict[str, str]  # the inputs that need a gradient, with their dtypes
    results: tuple[str, ...]  # those with a gradient first

    def forward(self, inputs: Arrays) -> tuple[Arrays, Arrays]:
        """The results, in their order, and what the backward pass needs."""
        found, saved = self.rule.forward(inputs, self.wanted)
        return {name: found[name] for name in self.results}, saved if self.wanted else {}

    def backward(self, saved: Arrays, grads: Arrays) -> tuple[Arrays]:
        found = self.rule.backward(saved, grads, self.wanted)
        return ({n: grad for n, grad in found.items() if n in self.wanted or is_amax(n)},)

    @cached_property
    def smooth(self) -> int:
        """How many results have a gradient."""
        return sum(not is_amax(name) for name in self.results)

    @cached_property
    def raised(self) -> tuple[str, ...]:
        return tuple(filter(is_amax, self.given))


def named(names: Sequence[str], tensors: Sequence[Tensor]) -> Arrays:
    return dict(zip(names, tensors, strict=True))


def remember(
    ctx: Any, request: Request, inputs: Arrays, saved: Arrays, outputs: Sequence[Tensor]
) -> None:
    """`outputs` begins with the results."""
    smooth = request.smooth
    ctx.request, ctx.saved_names = request, tuple(saved)
    ctx.amaxes = {name: inputs[name] for name in request.raised}
    ctx.layouts = [(y.shape, y.dtype, y.device) for y in outputs[:smooth]]
    ctx.save_for_backward(*saved.values())
    if len(outputs) > smooth:
        ctx.mark_non_differentiable(*outputs[smooth:])
    ctx.set_materialize_grads(False)


def differentiate(ctx: Any, grads: Sequence[Tensor | None], backward: Backward) -> list[Any]:
    """The gradient of each input, or None."""
    if torch.is_grad_enabled():
        raise RuntimeError("create_graph is True; te_rtc has no second derivatives")
    request = ctx.request
    given = {
        name: torch.zeros(shape, dtype=dtype, device=device) if grad is None else grad
        for name, grad, (shape, dtype, device) in zip(
            request.results, grads, ctx.layouts, strict=False
        )
    }
    found = backward(request, named(ctx.saved_names, ctx.saved_tensors), given)
    for name, amax in ctx.amaxes.items():
        amax.clamp_min_(found.pop(name))
    return [found.get(name) for name in request.given]


class Direct(torch.autograd.Function):  # type: ignore[misc]
    """Both passes with no trip through PyTorch's dispatcher, which would double their host time."""

    @staticmethod
    def forward(ctx: Any, request: Request, *tensors: Tensor) -> tuple[Tensor, ...]:
        inputs = named(request.given, tensors)
        results, saved = replayed(request, request.forward, inputs)
        outputs = tuple(results.values())
        remember(ctx, request, inputs, saved, outputs)
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Any, ...]:
        return None, *differentiate(ctx, grads, _replay_backward)


def _replay_backward(request: Request, saved: Arrays, grads: Arrays) -> Arrays:
    return replayed(request, request.backward, saved, grads)[0]
