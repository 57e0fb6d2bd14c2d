"""`autocast`, which tells the layers their recipe, and what a program can ask about recipes."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
import torch.distributed as dist

from te_rtc import training
from te_rtc.core.gpu import GemmFeature, Gpu
from te_rtc.interop import torch_private
from te_rtc.runtime import devices
from te_rtc.transformer_engine.arguments import check
from te_rtc.transformer_engine.common.recipe import (
    DelayedScaling,
    Float8CurrentScaling,
    MXFP8BlockScaling,
    Recipe,
)
from te_rtc.transformer_engine.pytorch.blocks import (
    Block,
    clock,
    entered,
    innermost,
    is_recomputing,
)
from te_rtc.transformer_engine.pytorch.module.quantized_weights import ModelInit, model_init


@contextmanager
def autocast(
    enabled: bool = True,
    calibrating: bool = False,
    recipe: Recipe | None = None,
    amax_reduction_group: Any = None,
) -> Iterator[None]:
    """The layers that run in the block use `recipe`. Call the backward pass outside it.

    Delayed scales fall due when the outermost block ends, if it is enabled and gradients are on.
    """
    if calibrating:
        check(calibrating=calibrating)
    native = _native(recipe, amax_reduction_group) if enabled else None
    outer, recomputing = innermost(), is_recomputing()
    with entered(Block(native, recomputing, True, outer.checkpoints)):
        yield
    ends_step = enabled and not (outer.in_autocast or recomputing)
    if ends_step and torch.is_grad_enabled() and not torch.compiler.is_compiling():
        clock.updates += 1


def fp8_autocast(
    enabled: bool = True,
    calibrating: bool = False,
    fp8_recipe: Recipe | None = None,
    fp8_group: Any = None,
) -> AbstractContextManager[None]:
    """`autocast`, under its older names."""
    return autocast(enabled, calibrating, fp8_recipe, fp8_group)


def _native(recipe: Recipe | None, group: Any) -> training.Recipe:
    if recipe is None:
        recipe = _DEFAULTS[_default_name()]
    elif not isinstance(recipe, Recipe):
        raise TypeError(f"recipe is {recipe!r}; use one from transformer_engine.common.recipe")
    reduces = group is not None and getattr(recipe, "reduce_amax", False)
    if reduces and dist.get_world_size(group) != dist.get_world_size():
        raise ValueError(
            "amax_reduction_group has only some of the processes; use reduce_amax=False, and call "
            "te_rtc.torch.update_scales(model, group=...) after each backward pass"
        )
    return recipe.native


@contextmanager
def quantized_model_init(
    enabled: bool = True,
    recipe: Recipe | None = None,
    preserve_high_precision_init_val: bool = False,
) -> Iterator[None]:
    """The layers that are built in the block keep their GEMMs' weights only as `recipe` casts them.

    With `preserve_high_precision_init_val`, each such weight's `get_high_precision_init_val()`
    gives its first values, on the CPU, until `clear_high_precision_init_val()` frees them.
    """
    preserves = preserve_high_precision_init_val
    token = model_init.set(ModelInit(_native(recipe, None), preserves) if enabled else None)
    try:
        yield
    finally:
        model_init.reset(token)


fp8_model_init = quantized_model_init

_DEFAULTS = {
    kind.__name__: kind() for kind in (DelayedScaling, Float8CurrentScaling, MXFP8BlockScaling)
}


def _gpu() -> Gpu | None:
    return devices.get(torch.cuda.current_device()).hardware if torch.cuda.is_available() else None


@torch_private.constant_to_compiler
def _default_name() -> str:
    gpu = _gpu()
    if gpu is None or gpu.capability < 100:
        return "DelayedScaling"
    return "MXFP8BlockScaling" if gpu.capability < 120 else "Float8CurrentScaling"


def get_default_recipe() -> Recipe:
    return type(_DEFAULTS[_default_name()])()


def _available(feature: GemmFeature, return_reason: bool) -> Any:
    """Whether this GPU multiplies in FP8, so that a program does not choose a slow recipe.

    With no GPU, the reference runs every recipe.
    """
    gpu, reason = _gpu(), ""
    if gpu and not gpu.offers(feature):
        reason = f"on this GPU and cuBLASLt, {feature.description} would be widened to 16 bits"
    return (not reason, reason) if return_reason else not reason


def is_fp8_available(return_reason: bool = False) -> Any:
    return _available(GemmFeature.FP8, return_reason)


def is_mxfp8_available(return_reason: bool = False) -> Any:
    return _available(GemmFeature.MXFP8_SCALES, return_reason)


def is_fp8_block_scaling_available(return_reason: bool = False) -> Any:
    return _available(GemmFeature.BLOCK_SCALES, return_reason)


def is_nvfp4_available(return_reason: bool = False) -> Any:
    return _available(GemmFeature.NVFP4_SCALES, return_reason)


def is_bf16_available(return_reason: bool = False) -> Any:
    gpu = _gpu()
    reason = "BF16 needs compute capability 8.0" if gpu and gpu.capability < 80 else ""
    return (not reason, reason) if return_reason else not reason
