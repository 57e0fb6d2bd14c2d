"""Runs AdamW's operator on hundreds of tensors, at little cost to the host.

The dispatcher would take about a microsecond to inspect each tensor. Here each question is put to
all of them in one `map`, and those about the state only when an address has changed.
"""

from collections.abc import Hashable
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from te_rtc.interop import dispatch, torch_private
from te_rtc.interop.kind import Runner
from te_rtc.interop.overlap import refusing_overlap
from te_rtc.interop.torch import runner_of
from te_rtc.ops.adamw.operator import AdamWStep
from te_rtc.ops.adamw.records import AdamWArgs, Roster, Settings, by_parameter
from te_rtc.torch.frozen import FrozenWeight
from te_rtc.torch.parameters import is_dtensor

_MAX_RUNNERS = 16  # one for each set of parameters that have had gradients together
_MAX_FILLS = 4  # beyond which one copy of all the settings is quicker
_PLAIN = {Tensor, nn.Parameter}
_dtype = attrgetter("dtype")


class _State(NamedTuple):
    description: str  # a string remembers its hash
    contiguous: bool


class Stepper:
    """Holds no parameter and no state, so that either can be moved or freed between steps."""

    def __init__(self) -> None:
        self._runners: dict[Hashable, Runner] = {}
        self._settings = torch.empty(0, device="cpu")
        self._values: list[Any] = []  # what `_settings` holds
        self._addresses: tuple[list[int], list[int]] | None = None  # of parameters and state
        self._state = _State("", False)

    def settings(self, rows: list[Settings], device: torch.device) -> Tensor:
        """`rows` on the device, with no wait. A value may be a tensor there."""
        values = list(chain.from_iterable(rows))
        if is_capturing(device):  # a graph gets its own, which other steps leave alone
            own = torch.empty(len(values), dtype=torch.float, device=device)
            for place, value in zip(own, values, strict=True):
                place.fill_(value)
            return own.view(len(rows), -1)
        if len(values) != len(self._values) or device != self._settings.device:
            self._settings = torch.empty(len(rows), len(rows[0]), dtype=torch.float, device=device)
            self._values = [None] * len(values)
        pairs = enumerate(zip(values, self._values, strict=True))
        stale = [i for i, (new, old) in pairs if type(new) is not float or new != old]
        known = [value if type(value) is float else None for value in values]
        flat = self._settings.view(-1)
        if len(stale) > _MAX_FILLS:
            host = torch.tensor([x or 0.0 for x in known], dtype=torch.float, device="cpu")
            flat.copy_(host.pin_memory() if flat.is_cuda else host, non_blocking=True)
            stale = [i for i in stale if known[i] is None]
        for i in stale:
            flat[i].fill_(values[i])
        self._values = known
        return self._settings

    def __call__(self, roster: Roster, clips: bool, args: AdamWArgs[Tensor]) -> Tensor | None:
        """Updates the tensors, and returns the gradients' norm if it clips them."""
        torch.autograd.graph.increment_version(args.params)
        given = args.params + args.grads
        if _PLAIN.issuperset(map(type, given)) and all(map(Tensor.is_contiguous, given)):
            addresses = self._look_at(args)
            if self._state.contiguous:
                return self._run(roster, clips, args, addresses)
        dense, copies = _densified(args, roster, clips)
        norm = self._run(roster, clips, dense, self._look_at(dense))
        torch.autograd.graph.increment_version(dense.params)  # a DTensor's shard has its own
        for view, copy in copies:
            view.copy_(copy)
        return norm

    def _look_at(self, args: AdamWArgs[Tensor]) -> list[int]:
        """Returns all the addresses. If parameters or state have moved, it checks them again."""
        params, grads, state = (
            list(map(Tensor.data_ptr, tensors))
            for tensors in (args.params, args.grads, chain(*args[2:6]))
        )
        if (params, state) != self._addresses or _has_freed(args.grads, grads):
            tensors = list(chain(*args[2:6]))
            everything = args.params + args.grads + tensors
            freed = _has_freed(everything, params + grads + state)  # `check` refuses it
            description = repr((_signature(tensors), _devices(everything), freed))
            self._state = _State(description, all(map(Tensor.is_contiguous, tensors)))
            self._addresses = None if freed else (params, state)
        return params + grads + state

    def _run(
        self, roster: Roster, clips: bool, args: AdamWArgs[Tensor], addresses: list[int]
    ) -> Tensor | None:
        extras = [x for x in args[6:] if x is not None]
        options = roster, clips, args.grad_scale is None, _signature(extras), _devices(extras)
        key = options, _signature(args.params + args.grads), self._state
        if (runner := self._runners.get(key)) is None:
            if clips and any(map(torch_private.is_fsdp_wrapped, args.params)):
                raise ValueError(
                    "max_grad_norm is set, but FullyShardedDataParallel shards the parameters; "
                    "use max_grad_norm=None and the wrapper's clip_grad_norm_"
                )
            if len(self._runners) == _MAX_RUNNERS:
                del self._runners[next(iter(self._runners))]
            call = dispatch.check(AdamWStep(roster, clips), _named(args))
            runner = self._runners[key] = refusing_overlap(call, runner_of(call))
        arrays = {} if args.settings.is_cuda else _named(args)  # a launch needs only addresses
        runner(arrays, addresses + [x.data_ptr() for x in extras])
        return arrays.get("grad_norm")


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and bool(torch.cuda.is_current_stream_capturing())


def _named(args: AdamWArgs[Tensor]) -> dict[str, Tensor]:
    return AdamWStep.args_schema.flatten(args, {})


def _has_freed(tensors: list[Tensor], addresses: list[int]) -> bool:
    return not all(addresses) and any(x.numel() and not x.data_ptr() for x in tensors)


def _signature(tensors: list[Tensor]) -> Hashable:
    """The sizes and dtypes. Apart from the device, a plan for contiguous tensors needs no more."""
    return tuple(map(Tensor.numel, tensors)), tuple(map(_dtype, tensors))


def _devices(tensors: list[Tensor]) -> Hashable:
    return frozenset(x.device for x in tensors)


def local(tensor: Any) -> Tensor:
    """This process's shard."""
    return tensor.to_local() if is_dtensor(tensor) else tensor


def _densified(
    args: AdamWArgs[Tensor], roster: Roster, clips: bool
) -> tuple[AdamWArgs[Tensor], list[tuple[Tensor, Tensor]]]:
    """Local, contiguous tensors, and the pairs of a view and its copy that must be written back.

    Axes are put in the parameter's order in memory, so a channels-last one needs no copy. Codes
    have no axes, and keep the order of the indices.
    """
    dense = args._replace(params=[], grads=[], exp_avgs=[], exp_avg_sqs=[], masters=[])
    lists = dense.params, dense.grads, dense.exp_avgs, dense.exp_avg_sqs, dense.masters
    copies = []
    for tensors in by_parameter(args, roster):
        _require_supported(tensors.param, tensors.grad, clips)
        if is_dtensor(tensors.param):  # a norm's gradient is partial under sequence parallelism
            tensors = tensors._replace(
                grad=tensors.grad.redistribute(None, tensors.param.placements)
            )
        views = [local(x) for x in tensors if x is not None]
        if not views[0].is_contiguous() and tensors.exp_avg.dtype != torch.uint8:
            order = sorted(range(views[0].ndim), key=views[0].stride, reverse=True)
            views = [x.permute(order) for x in views]
        for view, found in zip(views, lists, strict=False):
            found.append(view.contiguous())
            if found[-1] is not view and found is not dense.grads:
                copies.append((view, found[-1]))
    return dense, copies


def _require_supported(param: Any, grad: Any, clips: bool) -> None:
    if grad.layout != torch.strided:
        raise TypeError(f"a gradient has layout {grad.layout}; AdamW needs dense gradients")
    if isinstance(local(param), FrozenWeight):
        raise TypeError(
            "a shard of a weight that is stored quantized has a gradient, but cannot be updated; "
            "freeze it, or build its layer outside quantized_model_init"
        )
    if not is_dtensor(param):
        return
    if clips:
        raise ValueError(
            "max_grad_norm is set, but a parameter is a DTensor, whose norm spans processes; "
            "use max_grad_norm=None and torch.nn.utils.clip_grad_norm_"
        )
    if any(x.is_partial() for x in param.placements):
        raise ValueError(f"a parameter has placements {param.placements}; use none that is partial")
