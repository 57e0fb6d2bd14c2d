"""Makes torch.library operators of a rule: one for each pass, joined by autograd.

Both have the schema (Tensor[] tensors, str request) -> Tensor[]. The request is a Python literal
with the rule's options and the tensors' names, so a compiled graph means the same in any process.
"""

import ast
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from te_rtc.core.operator import Operator
from te_rtc.core.spec import Spec
from te_rtc.interop import dispatch
from te_rtc.interop.kind import Arrays, dtype_of
from te_rtc.training import Rule

_SCHEMA = "(Tensor[] tensors, str request) -> Tensor[]"
_LIBRARY = torch.library.Library("te_rtc", "DEF")


@dataclass
class _Request:
    options: dict[str, Any]
    rule: Rule
    given: tuple[str, ...]  # the inputs, or the saved tensors
    wanted: dict[str, str]  # the inputs that need a gradient, with their dtypes
    results: tuple[str, ...]  # the forward pass returns them first; the backward takes theirs last
    # Where each saved tensor or gradient is among the arguments and the returned tensors.
    # An operator may not return its arguments, or one tensor twice. Every run fills this in.
    places: dict[str, int] = field(default_factory=dict)

    def place(self, named: Arrays, known: list[Tensor]) -> list[Tensor]:
        """Those of `named` that are not among the `known` tensors."""
        tensors, places = list(known), {id(tensor): i for i, tensor in enumerate(known)}
        for tensor in named.values():
            if places.setdefault(id(tensor), len(tensors)) == len(tensors):
                tensors.append(tensor)
        self.places = {name: places[id(tensor)] for name, tensor in named.items()}
        return tensors[len(known) :]


class CustomOperator:
    """torch.ops.te_rtc.<name> and <name>_backward, for the rules that `make(**options)` gives.

    An input whose name ends in "amax" is raised in place by the backward pass's result of that name.
    """

    def __init__(self, name: str, make: Callable[..., Rule]) -> None:
        self._parse = lru_cache(maxsize=4096)(partial(_parse, make))
        self._forward = _define(name, self._run_forward)
        self._backward = _define(f"{name}_backward", self._run_backward)
        torch.library.register_autograd(
            self._forward, self._differentiate, setup_context=self._save, lib=_LIBRARY
        )

    def __call__(
        self, options: dict[str, Any], inputs: Arrays, results: tuple[str, ...] = ("y",)
    ) -> Sequence[Tensor]:
        """The results by these names. Inputs that are None are left out."""
        given = {name: tensor for name, tensor in inputs.items() if tensor is not None}
        wanted = {}
        for name, tensor in given.items():
            if not isinstance(tensor, Tensor):
                raise TypeError(f"{name} is of type {type(tensor).__name__}; use a torch.Tensor")
            if tensor.requires_grad and torch.is_grad_enabled():
                wanted[name] = dtype_name(tensor.dtype)
        if torch.compiler.is_compiling():
            options = _specialized(options)
        request = repr((options, tuple(given), wanted, results))
        returned: list[Tensor] = self._forward(list(given.values()), request)
        return returned[: len(results)]

    def _run_forward(self, tensors: list[Tensor], text: str) -> list[Tensor]:
        request = self._parse(text)
        found, saved = request.rule.forward(_named(request.given, tensors), request.wanted)
        results = [found[name] for name in request.results]
        return results + request.place(saved if request.wanted else {}, tensors + results)

    def _run_backward(self, tensors: list[Tensor], text: str) -> list[Tensor]:
        request = self._parse(text)
        count = len(request.given)
        saved = _named(request.given, tensors[:count])
        found = request.rule.backward(
            saved, _named(request.results, tensors[count:]), request.wanted
        )
        used = {n: grad for n, grad in found.items() if n in request.wanted or n.endswith("amax")}
        return request.place(used, tensors)

    def _save(self, ctx: Any, inputs: tuple[list[Tensor], str], output: list[Tensor]) -> None:
        given, text = inputs
        request, tensors = self._parse(text), [*given, *output]
        ctx.request, ctx.saved_names = request, tuple(request.places)
        ctx.save_for_backward(*(tensors[place] for place in request.places.values()))
        ctx.amaxes = {n: t for n, t in _named(request.given, given).items() if n.endswith("amax")}
        smooth = sum(not name.endswith("amax") for name in request.results)
        ctx.mark_non_differentiable(*output[smooth:])
        ctx.set_materialize_grads(False)
        ctx.layouts = [(y.shape, y.dtype, y.device) for y in output[:smooth]]

    def _differentiate(self, ctx: Any, grads: list[Tensor | None]) -> tuple[list[Any], None]:
        forward, tensors = ctx.request, list(ctx.saved_tensors)
        for grad, (shape, dtype, device) in zip(grads, ctx.layouts, strict=False):
            tensors.append(torch.zeros(shape, dtype=dtype, device=device) if grad is None else grad)
        results = forward.results[: len(ctx.layouts)]
        text = repr((forward.options, ctx.saved_names, forward.wanted, results))
        tensors += self._backward(tensors, text)
        found = {name: tensors[place] for name, place in self._parse(text).places.items()}
        for name, amax in ctx.amaxes.items():
            amax.clamp_min_(found.pop(name))
        return [found.get(name) for name in forward.given], None


def dtype_name(dtype: Any) -> Any:
    """A torch.dtype as a literal. Anything else is left for its operator to judge."""
    return str(dtype).removeprefix("torch.") if isinstance(dtype, torch.dtype) else dtype


def _specialized(value: Any) -> Any:
    """Options are compiled in, so the compiler may not leave their numbers symbolic."""
    if isinstance(value, dict):
        return {name: _specialized(each) for name, each in value.items()}
    if isinstance(value, (tuple, list)):
        return tuple(_specialized(each) for each in value)
    return guard_scalar(value) if isinstance(value, (int, float)) else value


def _named(names: tuple[str, ...], tensors: list[Tensor]) -> Arrays:
    return dict(zip(names, tensors, strict=True))


def _parse(make: Callable[..., Rule], text: str) -> _Request:
    try:
        options, *names = ast.literal_eval(text)
    except (SyntaxError, ValueError):
        raise TypeError(
            f"the options are {text[1 : text.index('}, (') + 1]}; "
            "use only Python's own finite numbers, strings, booleans and None"
        ) from None
    return _Request(options, make(**options), *names)


def _define(name: str, run: Callable[[list[Tensor], str], list[Tensor]]) -> Any:
    def run_fake(tensors: list[Tensor], text: str) -> list[Tensor]:
        with dispatch.intercepted(_add_empty_results):
            return run(tensors, text)

    _LIBRARY.define(name + _SCHEMA, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"te_rtc::{name}", run_fake, lib=_LIBRARY)
    return getattr(torch.ops.te_rtc, name).default


def _add_empty_results(operator: Operator, arrays: Arrays) -> None:
    """The operator's own checks and specs, on shapes that may be symbolic."""
    args = {name: Spec(tuple(t.shape), dtype_of(name, t.dtype)) for name, t in arrays.items()}
    like = next(iter(arrays.values()))
    for name, spec in operator.outputs(args).items():
        arrays[name] = like.new_empty(spec.shape, dtype=getattr(torch, spec.dtype.name))
