"""Finds the family of a block whose parts have been converted."""

import inspect
from typing import Any

from torch import nn

from te_rtc.torch.convert.hf import attention, probe
from te_rtc.torch.convert.hf.block import Fusion, Link
from te_rtc.torch.convert.hf.eager import eager_function
from te_rtc.torch.convert.hf.families import FAMILIES, Family
from te_rtc.torch.convert.hooks import has_foreign_forward
from te_rtc.torch.convert.likeness import Checks
from te_rtc.torch.convert.patterns import NoMatch
from te_rtc.torch.convert.replacements import (
    Fp8GatedMlp,
    Fp8Linear,
    FusedNorm,
    FusedRmsNorm,
)
from te_rtc.torch.parents import is_peft

_CHECKED = {"position_ids", "cache_position", "use_cache"}
_READ_BY_ATTENTION = frozenset(
    ("dropout", "output_attentions", *probe.ATTENTION_OPTIONS, *attention.TENSOR_OPTIONS)
)


def fusion_of(block: nn.Module, checks: Checks) -> tuple[Fusion | None, str | None]:
    """Matches the block with the first family that fits.

    The second result says why none fits, or why only the block's attention half is fused.
    """
    reasons = []
    for family in FAMILIES:
        parts = _parts_in_plan(block, family)
        if _has_parts_of(block, parts, family):
            try:
                fusion = _checked(block, parts, family, checks)
            except NoMatch as reason:
                reasons.append(str(reason))
            else:
                return fusion, reasons[0] if reasons and family.own_mlp else None
    wrapped = (path for path, module in block.named_modules() if is_peft(module))
    reasons += [f"PEFT has wrapped its {path}" for path in wrapped]
    return None, reasons[0] if reasons else "no family that te_rtc knows has just these parts"


def _parts_in_plan(block: nn.Module, family: Family) -> dict[str, nn.Module]:
    modules = block.named_modules(remove_duplicate=False)
    return {path: m for path, m in modules if path and path.partition(".")[0] not in family.called}


def _has_parts_of(block: nn.Module, parts: dict[str, nn.Module], family: Family) -> bool:
    holders = {path for path, part in [("", block), *parts.items()] if list(part.parameters(False))}
    others = {family.attention, *family.dropouts, *(family.called or [family.activation])}
    present = parts.keys() | dict(block.named_children()).keys()
    return holders == {*family.linears, *family.norms} and others <= present


def _checked(
    block: nn.Module, parts: dict[str, nn.Module], family: Family, checks: Checks
) -> Fusion:
    for path, module in [("", block), *parts.items()]:
        if has_foreign_forward(module):
            raise NoMatch(f"{f'its {path}' if path else 'it'} has a forward that was replaced")
    _require_converted(parts, family)
    reading = probe.read(block, family, checks)
    gated_mlp = None
    if len(family.up) > 1 and not family.own_mlp:
        path = family.down.rpartition(".")[0]
        if not isinstance(gated_mlp := parts[path], Fp8GatedMlp):
            raise NoMatch(f"its {path} is not fused")
    places = ((path.rpartition("."), child) for path, child in parts.items())
    links = tuple(Link(parts.get(p), name, c, type(c).forward) for (p, _, name), c in places)
    factors = tuple(
        (parts.get(path), name, value)
        for path in ("", family.attention)
        for name, value in vars(parts.get(path, block)).items()
        if type(value) is float and f"{path}.{name}" != family.attention_dropout
    )
    forward, module = type(block).forward, parts[family.attention]
    named = set().union(*map(_arguments_and_strings, (block, *parts.values())))
    unchecked = (_READ_BY_ATTENTION | named) - _CHECKED
    return Fusion(
        family, reading, parts, forward, links, factors, gated_mlp, _eager(module), unchecked
    )


def _arguments_and_strings(module: nn.Module) -> set[str]:
    """The names by which the module's forward could read a keyword argument."""
    forward = inspect.unwrap(type(module).forward)
    strings = {each for each in forward.__code__.co_consts if isinstance(each, str)}
    return {*inspect.signature(forward).parameters, *strings} - {forward.__doc__ or ""}


def _eager(module: nn.Module) -> Any:
    """The module's eager function, or None if its forward branches on the implementation."""
    forward = inspect.unwrap(type(module).forward)
    words = {*_arguments_and_strings(module), *forward.__code__.co_names}
    if "eager" in words or any("flash" in word or "flex" in word for word in words):
        return None
    return eager_function(module)


def _require_converted(parts: dict[str, nn.Module], family: Family) -> None:
    for paths, kind in (family.linears, Fp8Linear), (family.norms, FusedRmsNorm | FusedNorm):
        for path in paths:
            if not isinstance(parts[path], kind):
                raise NoMatch(f"its {path} is not converted")
    for path in family.norms:
        is_qk_norm = path in (family.q_norm, family.k_norm)
        if parts[path].weight.ndim != 1 or (is_qk_norm and isinstance(parts[path], nn.LayerNorm)):
            raise NoMatch(f"its {path} is not the norm of a {family.name} block")
    for path in family.dropouts:
        if type(parts[path]) is not nn.Dropout:
            raise NoMatch(f"its {path} is not an nn.Dropout")
    first, *others = (parts[path] for path in family.qkv)
    if not all(first._is_like(other) for other in others):
        raise NoMatch("its q, k and v layers differ in their recipes, or in having a bias")
