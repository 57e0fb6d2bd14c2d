"""Makes a differentiable PyTorch function of a rule.

In eager mode it runs the rule's passes directly. Where something watches operators, such as the
compiler or selective checkpointing, it runs the same passes as torch.ops.te_rtc.<name> and
<name>_backward. Their request is JSON: [version, which tensors need a gradient, the structure].

A pass may write to a layer's `fp8_state`, which the schemas do not declare. That state only
predicts scales, and each cast checks its own, so no reordering of passes can make a result wrong.
Declared, it would be copied in and out of each graph, and could not be written by both passes.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial, wraps
from itertools import islice
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from te_rtc.core.dtypes import as_dtype
from te_rtc.core.spec import Spec
from te_rtc.interop import torch_private
from te_rtc.interop.kind import dtype_of
from te_rtc.torch import migrations, passes, weight_cache
from te_rtc.torch.flops import flops_of
from te_rtc.torch.passes import Request
from te_rtc.torch.structure import Structure, flatten, from_json
from te_rtc.trace.program import Pass, Program, Rule

_VERSION = 1
_LIBRARY = torch.library.Library("te_rtc", "DEF")
_SCHEMA = "(Tensor[] tensors, str request) -> Tensor[]"
_BACKWARD_SCHEMA = "(Tensor[] tensors, str request, str types, SymInt[] sizes) -> Tensor[]"

# It is told of each call that is not compiled: the rule, its arguments, options and results.
Observer: TypeAlias = Callable[[Rule, tuple[Any, ...], dict[str, Any], Any], None]
_observers: list[Observer] = []


def differentiable(name: str, rule: Rule) -> Callable[..., Any]:
    """`rule`, with tensors in place of its Values. `name` is that of its custom operators."""
    operator, run_eagerly = _CustomOperator(name, rule), passes.eager_function(f"te_rtc::{name}")

    @wraps(rule, assigned=("__doc__",))
    def function(*args: Any, **options: Any) -> Any:
        tensors: list[Tensor] = []
        structure = flatten((args, options or None), tensors)
        if torch.compiler.is_compiling() or (tensors and tensors[0].is_meta):
            return operator.call(structure, tensors)
        if torch_private.dispatch_modes():
            results = operator.call(structure, tensors)
        else:
            needs_grad = _needs_grad(tensors)
            forward, addresses = passes.prepare_forward(rule, structure, needs_grad, tensors)
            if True in needs_grad or torch_private.needs_autograd():
                results = run_eagerly(forward, addresses, *tensors)
            else:
                results = passes.run_inference(forward, addresses)
        for observe in _observers:
            observe(rule, args, options, results)
        return results

    function.__name__ = function.__qualname__ = name
    function.__module__ = "te_rtc.torch.functional"  # where pickle finds a public one
    return function


@contextmanager
def observing(observer: Observer) -> Iterator[None]:
    """In every thread, since a checkpoint repeats its forward pass in one of autograd's."""
    _observers.append(observer)
    try:
        yield
    finally:
        _observers.remove(observer)


def _needs_grad(tensors: list[Tensor]) -> tuple[bool, ...]:
    if torch.is_grad_enabled():
        return tuple([tensor.requires_grad for tensor in tensors])
    return (False,) * len(tensors)


@torch_private.constant_to_compiler
def _request_text(needs_grad: tuple[bool, ...] | None, structure: Structure) -> str:
    return json.dumps((_VERSION, needs_grad, structure), separators=(",", ":"))


@lru_cache(maxsize=4096)
def _parse(rule: Rule, text: str) -> Request:
    version, needs_grad, structure = from_json(text)
    if version != _VERSION:
        raise ValueError(
            f"this graph has requests of version {version}, and this te_rtc reads {_VERSION}; "
            "upgrade te_rtc, or export the model again"
        )
    return Request(rule, structure, needs_grad)


class _CustomOperator:
    """The forward operator gives the results and then the saved arena, which may be empty."""

    def __init__(self, name: str, rule: Rule) -> None:
        self._name, self._rule = name, rule
        self._forward = _define(name, _SCHEMA, self._run_forward, self._fake_forward)
        self._backward = _define(
            f"{name}_backward", _BACKWARD_SCHEMA, self._run_backward, self._fake_backward
        )
        torch.library.register_autograd(
            self._forward, self._gradients, setup_context=self._save, lib=_LIBRARY
        )
        register_flop_formula(self._forward.overloadpacket, get_raw=True)(self._forward_flops)
        register_flop_formula(self._backward.overloadpacket, get_raw=True)(self._backward_flops)
        # An exported program keeps this one whole, and so asks in each run what needs a gradient.
        _LIBRARY.define(f"{name}_exported{_SCHEMA}")
        _LIBRARY.impl(f"{name}_exported", self._run_exported, "CompositeImplicitAutograd")
        self._exported = getattr(torch.ops.te_rtc, f"{name}_exported").default

    def call(self, structure: Structure, tensors: list[Tensor]) -> Any:
        if torch_private.is_exporting():
            results = self._exported(tensors, _request_text(None, structure))
        else:
            results = self._forward(tensors, _request_text(_needs_grad(tensors), structure))[:-1]
        return results[0] if len(results) == 1 else tuple(results)

    def _run_exported(self, tensors: list[Tensor], text: str) -> list[Tensor]:
        text = _request_text(_needs_grad(tensors), _parse(self._rule, text).structure)
        results: list[Tensor] = self._forward(tensors, text)[:-1]
        return results

    def _program(self, text: str, specs: tuple[Spec, ...]) -> Program:
        request = _parse(self._rule, text)
        is_symbolic = any(type(size) is not int for spec in specs for size in spec.shape)
        return request.trace(specs) if is_symbolic else passes.program_of(request, specs, False)

    def _forward_program(self, tensors: Sequence[Tensor], text: str) -> Program:
        named = zip(_parse(self._rule, text).names(), tensors, strict=True)
        specs = (Spec(tuple(t.shape), dtype_of(name, t.dtype)) for name, t in named)
        return self._program(text, tuple(specs))

    def _backward_program(self, text: str, types: str, sizes: Sequence[int]) -> Program:
        """`types` has the dtype and the rank of each input of the forward pass."""
        rest = iter(sizes)
        specs = (
            Spec(tuple(islice(rest, rank)), as_dtype(name)) for name, rank in json.loads(types)
        )
        return self._program(text, tuple(specs))

    def _run_forward(self, tensors: list[Tensor], text: str) -> list[Tensor]:
        if migrations.is_old_request(text):
            return migrations.run_forward(self._name, tensors, text)
        weight_cache.require_fresh(tensors)
        forward, addresses = passes.prepare_forward(*_parse(self._rule, text), tensors)
        return _with_arena(forward.program, forward.run(addresses))

    def _fake_forward(self, tensors: list[Tensor], text: str) -> list[Tensor]:
        if migrations.is_old_request(text):
            return migrations.run_forward(self._name, tensors, text)
        program = self._forward_program(tensors, text)
        return _with_arena(program, _empty_outputs(program.forward, tensors[0]))

    def _run_backward(self, tensors: list[Tensor], *request: Any) -> list[Tensor]:
        return passes.run_backward(self._backward_program(*request), tensors)

    def _fake_backward(self, tensors: list[Tensor], *request: Any) -> list[Tensor]:
        return _empty_outputs(self._backward_program(*request).backward, tensors[-1])

    def _forward_flops(self, tensors: list[Tensor], text: str, **_: Any) -> int:
        if migrations.is_old_request(text):
            return 0  # as in the version that exported it
        return flops_of(self._forward_program(tensors, text).forward, tensors)

    def _backward_flops(self, tensors: list[Tensor], *request: Any, **_: Any) -> int:
        return flops_of(self._backward_program(*request).backward, tensors)

    def _save(self, ctx: Any, inputs: tuple[list[Tensor], str], output: list[Tensor]) -> None:
        tensors, text = inputs
        if migrations.is_old_request(text):
            migrations.save(ctx, tensors, text, output)
            return
        program = self._forward_program(tensors, text)
        passes.save(ctx, program, [*tensors, *output])
        specs = [x.spec for x in program.forward.inputs]
        types = json.dumps([(spec.dtype.name, spec.ndim) for spec in specs])
        ctx.request = text, types, [size for spec in specs for size in spec.shape]
        planned = zip(tensors, _parse(self._rule, text).needs_grad, strict=True)
        ctx.is_complete = all(needed or not tensor.requires_grad for tensor, needed in planned)
        ctx.device = output[0].device
        ctx.mark_non_differentiable(output[-1])
        ctx.set_materialize_grads(False)  # or the arena would get one

    def _gradients(self, ctx: Any, grads: list[Tensor | None]) -> tuple[Any, None]:
        if hasattr(ctx, "old_request"):
            return migrations.gradients(self._name, ctx, grads), None
        if not ctx.is_complete:
            raise RuntimeError(
                "this graph was traced for fewer gradients than are now asked of it; trace it with "
                "inputs that require them, or train the exported program before it is decomposed"
            )
        given = [
            _new(torch.zeros, y.spec, ctx.device) if grad is None else grad
            for y, grad in zip(ctx.program.results, grads, strict=False)
        ]
        backward = partial(self._call_backward, ctx.request)
        return passes.gradients(ctx, given, backward), None

    def _call_backward(self, request: Any, program: Program, tensors: list[Tensor]) -> Any:
        return self._backward(tensors, *request) if program.backward.calls else []


def _define(name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    _LIBRARY.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"te_rtc::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.te_rtc, name).default


def _new(make: Callable[..., Tensor], spec: Spec, device: torch.device) -> Tensor:
    return make(spec.shape, dtype=getattr(torch, spec.dtype.name), device=device)


def _empty_outputs(traced: Pass, like: Tensor) -> list[Tensor]:
    return [like.new_empty(x.shape, dtype=getattr(torch, x.dtype.name)) for x in traced.outputs]


def _with_arena(program: Program, outputs: list[Tensor]) -> list[Tensor]:
    if len(outputs) == len(program.results):
        outputs.append(outputs[0].new_empty(0, dtype=torch.uint8))
    return outputs
