"""Checks that a model's own "eager" attention computes what te_rtc's does.

This matters for models with sinks or capped scores, since sdpa supports neither.
"""

import dis
import inspect
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

_ARGUMENTS = {"module", "query", "key", "value", "attention_mask", "scaling", "dropout"}
_OPTIONS = {"softcap", "s_aux", "sliding_window"}


def eager_function(module: nn.Module) -> Any:
    """The eager attention function in the module's source file, or None if there is none."""
    kind: Any = type(module)
    return inspect.unwrap(kind.forward).__globals__.get("eager_attention_forward")


def _has_sinks(module: nn.Module) -> bool:
    return isinstance(getattr(module, "sinks", None), Tensor)


def _has_cap(module: nn.Module) -> bool:
    return bool(getattr(module, "attn_logit_softcapping", None))


def is_beyond_sdpa(module: nn.Module) -> bool:
    return _has_sinks(module) or _has_cap(module)


def has_our_formula(module: nn.Module) -> bool:
    """Whether its eager function computes te.attention, from no more than the interface gives."""
    if (function := eager_function(module)) is None:
        return False
    # A forward may branch on the implementation's name, or leave the function to find the sinks.
    words = _strings(inspect.unwrap(type(module).forward).__code__.co_consts)
    if words & {"eager", "sdpa"} or (_has_sinks(module) and "s_aux" not in words):
        return False
    arguments = inspect.getfullargspec(function)
    loads = (step.argrepr.split(", ") for step in dis.get_instructions(function))
    if any(arguments.varkw in names for names in loads):
        return False
    if {*arguments.args, *arguments.kwonlyargs} - _ARGUMENTS - _OPTIONS:
        return False
    with torch.device("cpu"), torch.autocast("cpu", enabled=False):
        return _agrees(function, _has_sinks(module), 1.5 if _has_cap(module) else None)


def _strings(constant: object) -> set[str]:
    if isinstance(constant, tuple | frozenset):
        return set().union(*map(_strings, constant))
    return {constant} if isinstance(constant, str) else set()


def _agrees(function: Any, has_sinks: bool, cap: float | None) -> bool:
    generator = torch.Generator().manual_seed(0)
    q, k, v, mask, sinks = (
        torch.randn(shape, generator=generator, dtype=torch.float32)
        for shape in ((1, 4, 3, 8), (1, 2, 5, 8), (1, 2, 5, 8), (1, 1, 3, 5), (4,))
    )
    scores = q @ k.repeat_interleave(2, 1).mT * 0.7
    scores = (cap * (scores / cap).tanh() if cap else scores) + mask
    total = scores.exp().sum(-1, keepdim=True) + has_sinks * sinks.exp()[:, None, None]
    expected = (scores.exp() / total @ v.repeat_interleave(2, 1)).transpose(1, 2)

    s_aux = sinks if has_sinks else None
    module = SimpleNamespace(num_key_value_groups=2, head_dim=8, training=False, sinks=s_aux)
    options = {"softcap": cap, "s_aux": s_aux, "sliding_window": 2}  # only the mask may hide keys
    try:
        o, _ = function(module, q, k, v, mask, scaling=0.7, dropout=0.0, **options)
        return bool(o.shape == expected.shape and torch.allclose(o, expected, atol=1e-4))
    except Exception:  # whatever the model's own code makes of the stand-in
        return False
