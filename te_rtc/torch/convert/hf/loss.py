"""A causal language model's loss on 16-bit logits, or with no logits held at all."""

import inspect
import math
import warnings
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss

from te_rtc.interop import torch_private
from te_rtc.torch import functional
from te_rtc.torch.convert.bytecode import uses_in_forward
from te_rtc.torch.convert.replacements import Disguised
from te_rtc.torch.convert.skip_reasons import DTYPES


def has_causal_loss(module: nn.Module) -> bool:
    """Whether its forward computes transformers' own loss for the next token, or ours."""
    if not isinstance(module, PreTrainedModel):
        return False
    # Not the property, which warns of a model that takes the default.
    default = LOSS_MAPPING.get(getattr(module, "loss_type", None), ForCausalLMLoss)
    is_known = vars(module).get("_loss_function", default) in (ForCausalLMLoss, causal_lm_loss)
    kind: type = type(module)
    return is_known and "loss_function" in uses_in_forward(kind).names


def causal_lm_loss(
    logits: Any,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **others: Any,
) -> Tensor:
    """transformers' ForCausalLMLoss, with no float32 copy of the logits."""
    is_deferred = isinstance(logits, DeferredLogits)
    if not is_deferred and (type(logits) is not Tensor or logits.dtype not in DTYPES):
        given = num_items_in_batch, ignore_index, shift_labels
        return ForCausalLMLoss(logits, labels, vocab_size, *given, **others)
    if shift_labels is None:
        shift_labels = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
    rows = logits.hidden if is_deferred else logits
    if shift_labels.numel() != rows.shape[:-1].numel():
        raise ValueError(
            f"labels has shape {tuple(shift_labels.shape)}; use one label for each row of logits, "
            f"{tuple(rows.shape[:-1])}"
        )
    targets = shift_labels.reshape(rows.shape[:-1]).to(rows.device)
    reduction = "mean" if num_items_in_batch is None else "sum"
    compute = logits.cross_entropy if is_deferred else partial(functional.cross_entropy, logits)
    loss = compute(targets, reduction=reduction, ignore_index=ignore_index)
    if isinstance(num_items_in_batch, Tensor):
        num_items_in_batch = num_items_in_batch.to(loss.device)
    return loss if num_items_in_batch is None else loss / num_items_in_batch


@dataclass(frozen=True, eq=False)
class DeferredLogits:
    """Stands in for the logits, so that the loss can run the head itself.

    Its value is outer * tanh(inner * head(hidden)), or inner * head(hidden) if `outer` is None.
    That covers the scaling and capping that models do before their loss. Any other use of it
    computes the logits.
    """

    head: nn.Linear
    hidden: Tensor
    inner: float = 1.0
    outer: float | None = None

    def __mul__(self, factor: Any) -> Any:
        if not isinstance(factor, int | float) or factor <= 0:
            return self.computed() * factor
        if self.outer is None:
            return replace(self, inner=self.inner * factor)
        return replace(self, outer=self.outer * factor)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> Any:
        return self * (1 / divisor)

    def __getitem__(self, index: Any) -> Tensor:
        return self.computed()[index]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.computed(), name)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.tanh and args[0].outer is None:
            return replace(args[0], outer=1.0)
        args, kwargs = torch_private.tree_map_only(cls, cls.computed, (args, kwargs or {}))
        return func(*args, **kwargs)

    def float(self) -> "DeferredLogits":
        """The loss is computed in float32 in any case."""
        return self

    def computed(self) -> Tensor:
        _warn_of_logits("the model's forward does more with them than scale or cap them")
        logits = F.linear(self.hidden, self.head.weight, self.head.bias) * self.inner
        return logits if self.outer is None else logits.tanh() * self.outer

    def cross_entropy(self, targets: Tensor, **options: Any) -> Tensor:
        hidden, bias, gain = self.hidden, self.head.bias, self.inner * (self.outer or 1)
        if not math.isclose(gain, 1):
            hidden, bias = hidden * gain, None if bias is None else bias * gain
        return functional.linear_cross_entropy(
            hidden, self.head.weight, targets, bias, softcap=self.outer, **options
        )


class _DeferringHead:
    """Takes the head's place during a call."""

    def __init__(self, head: nn.Linear) -> None:
        self._head = head

    def __call__(self, hidden: Tensor) -> DeferredLogits:
        return DeferredLogits(self._head, hidden)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._head, name)


def _place_of(head: nn.Module, model: nn.Module) -> tuple[dict[str, Any], str]:
    """The children of the head's parent, and its name among them."""
    for parent in model.modules():
        children = torch_private.children(parent)
        for name, child in children.items():
            if child is head:
                return children, name
    raise ValueError("the output head is no submodule of the model; convert it with logits=True")


class WithoutLogits(Disguised):
    """A call with labels runs the head inside the loss, a chunk of tokens at a time."""

    _state = (*Disguised._state, "_labels_position")
    _labels_position: int | None = None  # among the positional arguments. None keeps the logits.

    def _drop_logits(self, drops: bool) -> None:
        names = list(inspect.signature(self.forward).parameters)
        self._labels_position = names.index("labels") if drops else None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        at = self._labels_position
        if at is None or (args[at] if at < len(args) else kwargs.get("labels")) is None:
            return super().forward(*args, **kwargs)
        return_dict = kwargs.get("return_dict")
        kwargs["return_dict"] = True
        head = self.get_output_embeddings()
        if type(head).forward is not nn.Linear.forward or torch_private.is_intercepted(head):
            _warn_of_logits("the output head has been wrapped, hooked or converted")
            outputs = super().forward(*args, **kwargs)
        elif vars(self).get("_loss_function") is not causal_lm_loss:
            _warn_of_logits("the model's loss_function has been replaced")
            outputs = super().forward(*args, **kwargs)
        else:
            # Dynamo in PyTorch 2.11 would not see a change to the head's own forward.
            children, name = _place_of(head, self)
            children[name] = _DeferringHead(head)
            try:
                outputs = super().forward(*args, **kwargs)
            finally:
                children[name] = head
        outputs = type(outputs)(**{name: x for name, x in outputs.items() if name != "logits"})
        as_dict = self.config.return_dict if return_dict is None else return_dict
        return outputs if as_dict else outputs.to_tuple()


def _warn_of_logits(reason: str) -> None:
    if not torch.compiler.is_compiling():
        warnings.warn(f"logits=False saves no memory on the logits, because {reason}", stacklevel=2)
