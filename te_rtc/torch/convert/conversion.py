"""`convert`: carries out a plan, and reports it."""

import sys
import warnings
from collections.abc import Iterable
from dataclasses import replace
from importlib import import_module
from types import ModuleType
from typing import Literal

from torch import nn

from te_rtc.core.errors import require_bool
from te_rtc.interop.torch_private import is_intercepted
from te_rtc.torch.checkpoints import guard_checkpoints
from te_rtc.torch.convert import fp8_attention, freezing
from te_rtc.torch.convert.bypasses import CallWatch, disable_fast_path, maybe_bypassed
from te_rtc.torch.convert.hf.experts import recipe_for
from te_rtc.torch.convert.lora import without_adapters
from te_rtc.torch.convert.merged import warn_of_lost_updates
from te_rtc.torch.convert.multihead import Fp8MultiheadAttention
from te_rtc.torch.convert.patterns import NoMatch, match_gated_mlp
from te_rtc.torch.convert.plan import ALREADY, Plan
from te_rtc.torch.convert.replacements import Fp8GatedMlp, Fp8Linear, Fp8Replacement
from te_rtc.torch.convert.report import Conversion
from te_rtc.torch.convert.share import fp8_share
from te_rtc.torch.convert.siblings import share_inputs
from te_rtc.torch.fp8_module import FollowsRecipe, Fp8Module
from te_rtc.torch.parameters import require_module
from te_rtc.torch.structure import constant
from te_rtc.training.recipes import DEFAULT_RECIPE, Recipe, has_fp8_attention, require_recipe


def convert(
    model: nn.Module,
    recipe: Recipe | None = DEFAULT_RECIPE,
    *,
    skip: str | Iterable[str] = (),
    include: str | Iterable[str] = (),
    logits: bool = True,
    frozen: Literal["fp8", "nvfp4"] | None = None,
) -> Conversion:
    """Makes the linear layers of `model` multiply in FP8, in place, and fuses what is beside them.

    Every module and parameter stays the same object, under the same name. `skip` has patterns such
    as "layers.0" or "*.router": the modules of those names, and all within them, are left alone.
    `include` has patterns such as "lm_head", for layers to convert that caution would leave alone.
    Layers that were converted earlier take `recipe`, if one is given. None fuses with no FP8.

    A Hugging Face model also gets fused blocks, attention and loss. `logits=False` saves memory: a
    call with labels then returns None for the logits, and the blocks save less for backward.

    With `frozen`, each converted weight that needs no gradient is stored quantized, and the
    original is freed. It keeps its shape and dtype, and other code sees its dequantized values.
    """
    require_module(model)
    require_recipe(recipe)
    constant(recipe)  # refuses a subclass now, before any layer has changed
    require_bool("logits", logits)
    plan, report = Plan(model, recipe, skip, include), Conversion()
    hugging_face = _hugging_face(plan)
    if not logits:
        _require_a_loss_to_fuse(hugging_face, plan)
    to_store = freezing.weights_to_store(plan, frozen)

    for module, name in plan.names.items():
        if change := plan.changes.get(module):
            change.replacement._install(module, **change.attributes)
            if isinstance(module, Fp8Replacement):
                module._start(recipe, module._gemms, plan.device(module))
            report.converted[name] = module._outcome()
        elif module in plan.reasons:
            report.skipped[name] = plan.reasons[module]
    if recipe is not DEFAULT_RECIPE:  # by identity: a recipe that is left out replaces none
        _change_recipes(plan, recipe, report)
    freezing.store(to_store, frozen, plan, report)
    for module in plan.names:
        share_inputs(module)
    with without_adapters(model):
        for module, name in plan.names.items():
            if module not in plan.reasons and _fuse(module, recipe, plan):
                report.converted[name] = "fused gated MLP"
        if hugging_face:
            hugging_face.convert_models(plan, report, logits)
    if has_fp8_attention(recipe):
        _report_attention(plan, report)
    _watch_bypasses(plan, report)
    _warn_of_other_recipes(plan, recipe)
    warn_of_lost_updates(plan)

    if any(isinstance(module, Fp8Module) for module in model.modules()):
        guard_checkpoints(model)
    else:
        warnings.warn(f"convert found no layer to run in FP8.\n{report}", stacklevel=2)
    return replace(report, fp8_share=fp8_share(model))


def _hugging_face(plan: Plan) -> ModuleType | None:
    """The code for transformers' models, from version 5 on, if there are any."""
    kinds = {base for module in plan.names for base in type(module).__mro__}
    if not any(kind.__module__.startswith("transformers.model") for kind in kinds):
        return None
    if int(sys.modules["transformers"].__version__.partition(".")[0]) < 5:
        warnings.warn("convert fuses blocks only from transformers 5 on; upgrade it", stacklevel=3)
        return None
    return import_module("te_rtc.torch.convert.hf.models")


def _require_a_loss_to_fuse(hugging_face: ModuleType | None, plan: Plan) -> None:
    reason = "the model is not one of transformers 5"
    if not hugging_face or (reason := hugging_face.refusal_to_drop_logits(plan)):
        raise ValueError(
            f"logits is False, but {reason}; leave it out, or call "
            "te_rtc.torch.functional.linear_cross_entropy yourself"
        )


def _change_recipes(plan: Plan, recipe: Recipe | None, report: Conversion) -> None:
    """Gives `recipe` to what an earlier call converted."""
    for layer, reason in plan.reasons.items():
        has_gemms = isinstance(layer, Fp8Replacement)  # a fused MLP has no reason of its own
        if reason == ALREADY and has_gemms and layer.recipe != recipe_for(layer, recipe):
            layer._adopt(recipe, plan.device(layer))
            del report.skipped[plan.names[layer]]
            report.converted[plan.names[layer]] = layer._outcome()
    for mlp, name in plan.names.items():
        if isinstance(mlp, Fp8GatedMlp) and mlp.recipe != recipe:
            layers = [mlp._fused[child] for child in mlp._formula.layers()]
            if all(layer.recipe == recipe for layer in layers):
                mlp._adopt(recipe, plan.device(mlp))
                if mlp._is_intact():
                    report.converted[name] = "fused gated MLP"


def _report_attention(plan: Plan, report: Conversion) -> None:
    """Besides that of Hugging Face's layers, which is there already."""
    for module, name in plan.names.items():
        if isinstance(module, Fp8MultiheadAttention) and has_fp8_attention(module.recipe):
            report.attention[name] = fp8_attention.outcome(module.head_dim, module.dropout)
        elif isinstance(module, FollowsRecipe):
            report.attention[name] = "te_rtc's own layer, whose recipe convert does not change"
    if not report.attention:
        warnings.warn(
            "the recipe has fp8_attention, but convert found no attention layer that it knows; "
            "call te_rtc.torch.functional.attention with fp8=True in the model",
            stacklevel=3,
        )


def _warn_of_other_recipes(plan: Plan, recipe: Recipe | None) -> None:
    ours = (m for m, reason in plan.reasons.items() if reason == ALREADY)
    if others := [
        m for m in ours if isinstance(m, Fp8Module) and m.recipe != recipe_for(m, recipe)
    ]:
        rest = f" and {len(others) - 1} more" if len(others) > 1 else ""
        warnings.warn(
            f"the old recipe stays in {plan.names[others[0]] or 'the model'}{rest}: "
            f"{others[0].recipe}, not {recipe}. Call te_rtc.torch.set_recipe to change it, or name "
            "those layers in skip",
            stacklevel=3,
        )


def _fuse(module: nn.Module, recipe: Recipe | None, plan: Plan) -> bool:
    """Fuses a gated MLP whose three layers have been converted, to `recipe`."""
    layers = {n: child for n, child in module.named_children() if isinstance(child, Fp8Linear)}
    if len(layers) != 3 or any(x in plan.skipped or x.recipe != recipe for x in layers.values()):
        return False
    if Fp8GatedMlp._clash(module) or any(map(is_intercepted, module.children())):
        return False
    try:
        pattern = plan.checks.once(match_gated_mlp, module)
    except NoMatch:
        return False
    if layers.keys() != set(pattern[:3]):
        return False
    Fp8GatedMlp._install(module, _formula=pattern, _fused=dict(module.named_children()))
    module._start(recipe, module._gemms, plan.device(module))
    return True


def _watch_bypasses(plan: Plan, report: Conversion) -> None:
    """Notes each FP8 layer whose weight a parent uses, and warns later if it is not called."""
    mlps = (module for module in plan.names if isinstance(module, Fp8GatedMlp))
    fused = {child for mlp in mlps for child in mlp._fused.values()}  # a hook would undo the fusion
    for parent in plan.names:
        if isinstance(parent, Fp8MultiheadAttention):
            continue  # it calls its out_proj
        if isinstance(parent, nn.TransformerEncoder | nn.TransformerEncoderLayer):
            if any(isinstance(module, Fp8Module) for module in parent.modules()):
                disable_fast_path(parent)
            if type(parent).forward.__module__.startswith("torch."):
                continue
        for layer in maybe_bypassed(parent):
            if isinstance(layer, Fp8Linear):
                name = plan.names[layer]
                report.caveats[name] = f"{type(parent).__name__} may use its weight directly"
                if layer not in fused and not CallWatch.is_on(parent, layer):
                    CallWatch(parent, layer, name)
