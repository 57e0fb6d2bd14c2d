"""Warns of weights that were stored in FP8 and then had a small update, such as a merged LoRA.

A recipe casts each weight to the nearest FP8 values. If those are the values that the weight had
before its update, the cast takes most of the update out again.
"""

import math
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from te_rtc.core.dtypes import e4m3
from te_rtc.core.formats import QuantFormat, format_of
from te_rtc.torch.convert.plan import Plan
from te_rtc.torch.convert.replacements import Fp8Linear
from te_rtc.torch.frozen.rounding import E4M3_GRID, crowds_around

_SAMPLE_ROWS = 128
_MAGNITUDES = 127  # of E4M3
_ROUNDING = 2**-7  # what two roundings to BF16 can move a value by, with no update
_LEAST_MOVED = 0.05  # the share of values that must have moved further than that


def warn_of_lost_updates(plan: Plan) -> None:
    """Adapters go on all layers of one name, such as q_proj, so one layer of each name is read."""
    layers: dict[str, Any] = {
        plan.names[layer].removesuffix(".base_layer").rpartition(".")[2]: layer
        for layer in plan.changes
        if isinstance(layer, Fp8Linear) and layer.recipe and _has_plain_values(layer.weight)
    }
    for layer in layers.values():
        cast = format_of("recipe", layer.recipe.quantizer("weight", "rowwise"))
        weight = layer.weight.T if layer.transposed else layer.weight
        if cast.packing == 1 and _would_lose_an_update(weight.detach(), cast):
            warnings.warn(
                f"the weight of {plan.names[layer] or 'the model'} looks like FP8 values plus a "
                "small update, such as a merged adapter, and each cast would round most of that "
                'update away. To keep it, use frozen="fp8" or a recipe with other scales, or merge '
                "the adapter into the original 16-bit weights",
                stacklevel=3,
            )
            return


def _has_plain_values(weight: Tensor) -> bool:
    return type(weight) is nn.Parameter and weight.ndim == 2 and not weight.is_meta


def _would_lose_an_update(weight: Tensor, cast: QuantFormat) -> bool:
    """Works on the host, because a GPU would have to load a dozen of PyTorch's kernels for it."""
    rows, columns = cast.block or weight.shape
    sample = weight[:_SAMPLE_ROWS, :columns].cpu().float()
    if all(len(part.abs().unique()) <= _MAGNITUDES for part in (sample[:1], sample)):
        return False  # FP8 values under one scale, with no update
    if rows == 1:
        scale = sample.abs().amax(1, keepdim=True) / e4m3.max
    else:
        scale = torch.linalg.vector_norm(weight[:rows, :columns], math.inf).cpu().float() / e4m3.max
    scaled = sample / (scale.log2().ceil().exp2() if cast.power_of_two else scale)
    if not crowds_around(scaled, E4M3_GRID):
        return False
    step = E4M3_GRID.step(scaled)
    moved = (scaled - (scaled / step).round() * step).abs() > _ROUNDING * scaled.abs()
    return bool(moved.float().mean() > _LEAST_MOVED)
