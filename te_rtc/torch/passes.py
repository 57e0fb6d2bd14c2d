"""The passes of a rule on tensors. A warm pass is one guard, a few allocations and one replay."""

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from te_rtc.core.bounded import BoundedDict
from te_rtc.core.spec import VECTOR_BYTES, Spec
from te_rtc.interop import torch_private
from te_rtc.interop.dispatch import require_one_device
from te_rtc.interop.torch import KIND, memory_of
from te_rtc.runtime import devices
from te_rtc.torch import distributed
from te_rtc.torch.structure import Structure, unflatten
from te_rtc.trace.family import program_for
from te_rtc.trace.program import Pass, Program, Rule
from te_rtc.trace.replay import PassRunner, pass_runner
from te_rtc.trace.signature import array_names

# From a program and the inputs of its backward pass, to that pass's outputs.
Backward: TypeAlias = Callable[[Program, list[Tensor]], list[Tensor]]

_MOST_PROGRAMS = 2048  # a few kinds of layer, at some hundreds of token counts

_inspect, _backward_pass = KIND.inspect, torch_private.backward_pass


class Request(NamedTuple):
    """All that a program depends on but its tensors' shapes and dtypes."""

    rule: Rule
    structure: Structure  # of the rule's positional and keyword arguments
    needs_grad: tuple[bool, ...]

    def trace(self, specs: Sequence[Spec], recomputing: bool = False) -> Program:
        def rule(*values: Any) -> Any:
            args, options = unflatten(self.structure, iter(values))
            return self.rule(*args, **options or {})

        return Program(rule, specs, self.needs_grad, recomputing, self.rule.__name__)

    def names(self) -> list[str]:
        return _names(self.rule, self.structure, len(self.needs_grad))


class Forward(NamedTuple):
    program: Program
    run: PassRunner


@lru_cache(_MOST_PROGRAMS)
def _names(rule: Rule, structure: Structure, count: int) -> list[str]:
    refusal = "of type {}; use a torch.Tensor"
    return array_names(rule, lambda slots: unflatten(structure, iter(slots)), count, refusal)


@lru_cache(_MOST_PROGRAMS)
def program_of(request: Request, specs: tuple[Spec, ...], recomputing: bool) -> Program:
    trace = partial(request.trace, recomputing=recomputing)
    return program_for((request, recomputing), trace, specs)


_forwards: BoundedDict[Hashable, Forward] = BoundedDict(_MOST_PROGRAMS)
_backwards: BoundedDict[Hashable, PassRunner] = BoundedDict(_MOST_PROGRAMS)


@torch_private.never_compiled
def prepare_forward(
    rule: Rule, structure: Structure, needs_grad: tuple[bool, ...], tensors: Sequence[Tensor]
) -> tuple[Forward, list[int]]:
    """The forward pass for these tensors, and their addresses."""
    recomputing = _backward_pass() >= 0
    key, addresses = [rule, structure, needs_grad, recomputing, devices.forced_capability], []
    for tensor in tensors:
        signature, address = _inspect(tensor)
        key.append(signature)
        addresses.append(address)
    forward = _forwards.get(guard := tuple(key))
    if forward is None:
        request = Request(rule, structure, needs_grad)
        specs, device = _describe(request.names(), tensors)
        dense = tuple(Spec(spec.shape, spec.dtype) for spec in specs)
        program = program_of(request, dense, recomputing)
        run = pass_runner(program.forward, specs, device, memory_of(device), program.backward)
        forward = _forwards.add(guard, Forward(program, run))
    for position, amaxes in forward.program.shared_states.items():
        distributed.note_forward_pass(tensors[position], amaxes)
    return forward, addresses


@torch_private.never_compiled
def run_backward(program: Program, tensors: list[Tensor]) -> list[Tensor]:
    if viewed := program.viewed_gradients:
        tensors = [x.contiguous() if i in viewed else x for i, x in enumerate(tensors)]
    key: list[Hashable] = [program, devices.forced_capability]
    addresses = []
    for tensor in tensors:
        signature, address = _inspect(tensor)
        key.append(signature)
        addresses.append(address)
    run = _backwards.get(guard := tuple(key))
    if run is None:
        names = ["a saved tensor"] * len(program.saved) + ["a gradient"] * len(program.results)
        specs, device = _describe(names, tensors)
        _require_as_traced(program.backward, names, specs)
        run = _backwards.add(guard, pass_runner(program.backward, specs, device, memory_of(device)))
    for position, amaxes in program.shared_states.items():
        if position in program.written:
            distributed.reduce_after_backward_pass(tensors[program.saved.index(position)], amaxes)
    return run(addresses)


def _require_as_traced(backward: Pass, names: list[str], specs: list[Spec]) -> None:
    """Most arrays may have any layout, but those in the saved arena were planned where they lie."""
    arenas = {arena for arena, _ in backward.packed.values()}
    for name, spec, traced in zip(names, specs, backward.inputs, strict=True):
        if (spec.shape, spec.dtype) != (traced.shape, traced.dtype):
            raise ValueError(
                f"{name} is {spec.dtype} {spec.shape}, but the forward pass calls for "
                f"{traced.dtype} {traced.shape}; a saved-tensor hook must give back what it got"
            )
        if traced in arenas and spec != traced.spec:
            raise ValueError(
                f"{name} of bytes came back strided or misaligned; a saved-tensor hook must give "
                f"it back contiguous, at a multiple of {VECTOR_BYTES} bytes"
            )


def _describe(names: list[str], tensors: Sequence[Tensor]) -> tuple[list[Spec], int | None]:
    specs, places = zip(*map(KIND.describe, names, tensors), strict=True)
    return list(specs), require_one_device(zip(names, places, strict=True))


def save(ctx: Any, program: Program, tensors: Sequence[Tensor]) -> None:
    """`tensors` are the forward pass's inputs and outputs.

    Those that the backward pass writes to go round the saved-tensor hooks, which might copy them.
    """
    ctx.program = program
    if program.written:
        ctx.written = [tensors[position] for position in program.written]
    ctx.save_for_backward(*[tensors[position] for position in program.read])


def gradients(ctx: Any, grads: Sequence[Tensor], backward: Backward) -> list[Tensor | None]:
    """Of each input, from those of the results."""
    if torch.is_grad_enabled():
        raise RuntimeError("create_graph is True; te_rtc has no second derivatives")
    program = ctx.program
    inputs = [*ctx.saved_tensors, *(ctx.written if program.written else ()), *grads]
    found: list[Tensor | None] = program.gradients_in(inputs + backward(program, inputs))
    return found


class _Eager(torch.autograd.Function):  # type: ignore[misc]
    """Both passes with no trip through PyTorch's dispatcher, which would double their host time."""

    @staticmethod
    @torch_private.never_compiled
    def forward(ctx: Any, forward: Forward, addresses: list[int], *tensors: Tensor) -> Any:
        program, outputs = forward.program, forward.run(addresses)
        save(ctx, program, (*tensors, *outputs))
        return _results(program, outputs)

    @staticmethod
    @torch_private.never_compiled
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *gradients(ctx, grads, run_backward)


@torch_private.never_compiled
def run_inference(forward: Forward, addresses: list[int]) -> Any:
    """For inputs of which none needs a gradient."""
    return _results(forward.program, forward.run(addresses))


def _results(program: Program, outputs: list[Tensor]) -> Any:
    return tuple(outputs[: len(program.results)]) if program.returns_tuple else outputs[0]


def eager_function(name: str) -> Callable[..., Any]:
    """Runs a Forward. PyTorch's profiler calls the passes `name` and `name` + "Backward"."""
    return torch_private.applier(type(name, (_Eager,), {}))
