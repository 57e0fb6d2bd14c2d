"""`inspect`: runs a step, and measures each rule that it calls once its gradients are known."""

import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from te_rtc.interop import torch_private
from te_rtc.torch.convert.replacements import Fp8GatedMlp
from te_rtc.torch.fp8_module import Fp8Module, layers_of
from te_rtc.torch.inspection.measurement import RuleCall, measure
from te_rtc.torch.inspection.places import Place, Places
from te_rtc.torch.inspection.report import Inspection, Layer
from te_rtc.torch.inspection.undoing import undone
from te_rtc.torch.inspection.verdict import listed, verdict
from te_rtc.torch.operators import observing
from te_rtc.trace.program import Rule
from te_rtc.training.trials import linears_in


def inspect(
    model: nn.Module, batch: Any, *, loss: Callable[[Any], Tensor] | None = None
) -> Inspection:
    """Runs one forward and backward pass, and measures each FP8 layer against 16 bits. Print it.

    `batch` is a mapping of the model's keyword arguments, a tuple of its positional ones, or its
    one argument. `loss` makes a scalar of the model's output. Without it the step takes the
    output's own `loss`, and if there is none, a random gradient.

    The model, its gradients, its scales and the random state are left as they were.
    """
    layers = layers_of(model)
    if not (loss is None or callable(loss)):
        raise TypeError(f"loss is a {type(loss).__name__}; use a function of the model's output")
    if torch.is_inference_mode_enabled():
        raise RuntimeError("inspect needs gradients; call it outside torch.inference_mode()")
    recorder = _Recorder(model)
    with undone(model), torch.enable_grad(), observing(recorder.observe), ExitStack() as stack:
        if "torch._dynamo" in sys.modules:  # or nothing can have been compiled
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        notes = _backward(_forward(model, batch), loss)
    measured = [each for call in recorder.calls for each in call]
    if not measured:
        raise ValueError(
            "the step ran none of te_rtc's linear layers; first call te_rtc.torch.convert(model)"
        )
    seen = {place.module for place, _ in measured}
    names = recorder.places.names
    if missed := [names[layer] for layer in layers if _has_weight(layer) and layer not in seen]:
        notes.append(f"Not measured, since they did not run or got no gradient: {listed(missed)}.")
    return verdict(measured, notes)


class _Recorder:
    def __init__(self, model: nn.Module) -> None:
        self.places = Places(model)
        self.calls: list[list[tuple[Place, Layer]]] = []  # in the order of the forward pass
        self._times: dict[Hashable, float] = {}

    def observe(self, rule: Rule, args: Any, options: dict[str, Any], results: Any) -> None:
        places = [self._places_of(linear) for linear in linears_in(args)]
        results = results if isinstance(results, tuple) else (results,)
        if not any(map(any, places)) or not results[0].numel():
            return
        with torch_private.unwatched():  # the model may write to these before the backward pass
            args = tuple(_copy(x) if isinstance(x, Tensor) else x for x in args)
        call, found = RuleCall(rule, args, options), list[tuple[Place, Layer]]()
        self.calls.append(found)

        def record(grads: Sequence[Tensor | None]) -> None:
            with torch_private.unwatched(), torch.no_grad():
                grads = [None if grad is None else grad.contiguous() for grad in grads]
                for own, layers in zip(places, measure(call, grads, self._times), strict=True):
                    found.extend(pair for pair in zip(own, layers, strict=False) if pair[0])

        if node := results[0].grad_fn:  # by the time that it runs, FSDP has gathered the weights
            positions = [result.output_nr for result in results]
            node.register_prehook(lambda grads: record([grads[at] for at in positions]))
        else:
            record(())

    def _places_of(self, linear: Any) -> list[Any]:
        """The place of each part of the layer's weight, or None if it is not the model's."""
        stored = linear.frozen or [None] * len(linear.weights)
        return [
            self.places.of(weight if frozen is None or frozen.data is None else frozen.data)
            for weight, frozen in zip(linear.weights, stored, strict=True)
        ]


def _copy(x: Tensor) -> Tensor:
    return x.detach().clone().requires_grad_(x.requires_grad)


def _has_weight(layer: Fp8Module) -> bool:
    return not isinstance(layer, Fp8GatedMlp)


def _forward(model: nn.Module, batch: Any) -> Any:
    """Calls the module inside DDP, so that DDP neither communicates nor counts a step."""
    for wrapper in model, torch_private.compiled_or_checkpointed(model):
        if isinstance(wrapper, nn.parallel.DistributedDataParallel):
            model = wrapper.module
    # New leaves, so that the caller's tensors get no gradient.
    batch = torch_private.tree_map_only(Tensor, _leaf, _plain(batch))
    if isinstance(batch, dict):
        return model(**batch)
    return model(*batch) if isinstance(batch, tuple | list) else model(batch)


def _plain(batch: Any) -> Any:
    return dict(batch) if isinstance(batch, Mapping) else batch


def _leaf(x: Tensor) -> Tensor:
    return x.detach().requires_grad_().clone() if x.requires_grad else x


def _backward(output: Any, loss: Callable[[Any], Tensor] | None) -> list[str]:
    """Runs the backward pass, and returns the report's notes on how it did."""
    if loss:
        output = loss(output)
        if not isinstance(output, Tensor) or output.numel() != 1:
            found = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
            raise TypeError(f"loss returned {found}; use a tensor of one element")
    else:
        own = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
        output = own.mean() if isinstance(own, Tensor) else output
    results: list[Tensor] = []
    torch_private.tree_map_only(Tensor, results.append, _plain(output))
    if not results:
        raise TypeError(
            f"the model returned a {type(output).__name__}, in which inspect finds no tensor; "
            "use loss= to give a function that makes a scalar of it"
        )
    results = [each for each in results if each.requires_grad]
    if not results:
        return ["Nothing needs a gradient, so only the forward pass was measured."]
    if results[0].numel() == 1:
        results[0].backward()
        return []
    torch.autograd.backward(results, [torch.randn_like(each) for each in results])
    return ["The model returned no loss, so its output got a random gradient. Pass loss= for one."]
