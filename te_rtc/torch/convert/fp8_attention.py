"""Which of a converted model's attention runs in FP8, under a recipe that asks for it.

A model's options are not the caller's to leave out, so what FP8 attention lacks stays in 16 bits.
The report says so where `convert` can know, and a warning where only the call does.
"""

import warnings
from typing import Any

import torch
from torch import nn

from te_rtc.ops.attention_fp8.gradient import unsupported
from te_rtc.torch.fp8_module import Fp8Module
from te_rtc.training.recipes import Recipe, has_fp8_attention


def recipe_within(attention: nn.Module) -> Recipe | None:
    """That of its first converted projection."""
    for layer in attention.modules():
        if isinstance(layer, Fp8Module):
            return layer.recipe
    return None


def in_fp8(recipe: Recipe | None, dim: int, options: dict[str, Any]) -> bool:
    """For a call of functional.attention with these `options`."""
    if not has_fp8_attention(recipe):
        return False
    if why := unsupported(dim, **options):
        warn_of_16_bits(recipe, why)
    return why is None


def warn_of_16_bits(recipe: Recipe | None, why: str) -> None:
    if has_fp8_attention(recipe) and not torch.compiler.is_compiling():
        warnings.warn(f"the recipe has fp8_attention, but this call does not: {why}", stacklevel=2)


def outcome(dim: int, dropout: float, **options: Any) -> str:
    """For the report."""
    if why := unsupported(dim, **options):
        return f"not in FP8, because {why}"
    if why := unsupported(dropout=dropout):
        return f"in FP8 only in eval mode, because {why}"
    return "in FP8"
