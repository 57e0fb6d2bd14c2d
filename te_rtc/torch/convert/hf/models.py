"""Converts what lies above the single layers: whole blocks, attention and the loss."""

import inspect
from typing import Any

from torch import nn
from transformers import GenerationMixin, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from te_rtc.interop.torch_private import forward_hooks
from te_rtc.torch.convert import fp8_attention
from te_rtc.torch.convert.bytecode import uses_in_forward
from te_rtc.torch.convert.hf import attention, eager
from te_rtc.torch.convert.hf.block import FusedBlock, Fusion
from te_rtc.torch.convert.hf.fusion import fusion_of
from te_rtc.torch.convert.hf.generation import Generating
from te_rtc.torch.convert.hf.loss import WithoutLogits, causal_lm_loss, has_causal_loss
from te_rtc.torch.convert.hf.masks import show_labels
from te_rtc.torch.convert.hf.patches import FusedPatches
from te_rtc.torch.convert.hooks import has_foreign_forward
from te_rtc.torch.convert.plan import Plan
from te_rtc.torch.convert.replacements import Fp8Linear
from te_rtc.torch.convert.report import Conversion
from te_rtc.training.recipes import has_fp8_attention


def refusal_to_drop_logits(plan: Plan) -> str | None:
    models = _language_models(plan)
    if not models:
        return "the model does not compute transformers' loss for causal language models"
    for model in models:
        head = model.get_output_embeddings()
        if head is None or "labels" not in inspect.signature(type(model).forward).parameters:
            return f"{type(model).__name__} has no output head, or its forward takes no labels"
        if head in plan.changes or isinstance(head, Fp8Linear):
            return f"{plan.names[head]} is to run in FP8, and the fused loss multiplies in 16 bits"
        if has_foreign_forward(model):
            return "the model's forward has been replaced, as by accelerate's prepare"
    return None


def convert_models(plan: Plan, report: Conversion, logits: bool) -> None:
    """Call it after the layers have been converted, and inside `without_adapters`."""
    for block in plan.names:
        if isinstance(block, GradientCheckpointingLayer) and block not in plan.skipped:
            _fuse_block(block, plan, report, lean=not logits)
    if report.fused:  # other models may count on the memory layout of a convolution's result
        _fuse_patches(plan, report)
    _switch_attention(plan, report)
    for model in plan.names:
        generates = isinstance(model, GenerationMixin) and model not in plan.skipped
        if generates and not isinstance(model, Generating):
            Generating._install(model)
    for model in _language_models(plan):
        model.loss_function = causal_lm_loss
        if not logits and not isinstance(model, WithoutLogits):
            WithoutLogits._install(model)
        if isinstance(model, WithoutLogits):
            model._drop_logits(not logits)
        report.fused[plan.names[model]] = "the loss" if logits else "the head and the loss"


def _language_models(plan: Plan) -> list[Any]:
    return [m for m in plan.names if has_causal_loss(m) and m not in plan.skipped]


def _fuse_block(block: nn.Module, plan: Plan, report: Conversion, lean: bool) -> None:
    name = plan.names[block]
    if not isinstance(block, FusedBlock):
        clash = FusedBlock._clash(block)
        fusion, reason = (None, clash) if clash else fusion_of(block, plan.checks)
        if fusion is None:
            report.unfused[name] = f"it runs part by part, because {reason}"
            return
        FusedBlock._install(block, _fusion=fusion)
        report.fused[name] = _extent(fusion)
        if reason:
            report.unfused[name] = f"its MLP runs apart, because {reason}"
    elif block._fusion and block._is_intact(block._fusion):
        report.fused[name] = _extent(block._fusion)
    else:
        report.unfused[name] = "it runs part by part, because it has changed since it was fused"
    block._lean = lean


def _fuse_patches(plan: Plan, report: Conversion) -> None:
    parents = (m for m in plan.names if type(m).__module__.startswith("transformers.models."))
    for layer in (child for parent in parents for child in parent.children()):
        if layer not in plan.skipped and FusedPatches._fits(layer):
            FusedPatches._install(layer)
        if isinstance(layer, FusedPatches):
            report.skipped[plan.names[layer]] = "a patch embedding stays in its own precision"
            report.fused[plan.names[layer]] = "the patches, as one matmul"


def _extent(fusion: Fusion) -> str:
    extent = "the attention half of a" if fusion.family.own_mlp else "a whole"
    return f"{extent} {fusion.family.name} block"


def _switch_attention(plan: Plan, report: Conversion) -> None:
    """Replaces attention config by config, since the config names its layers' implementation."""
    models = [module for module in plan.names if isinstance(module, PreTrainedModel)]
    blocks = (module for module in plan.names if isinstance(module, FusedBlock))
    fused = {part for block in blocks if block._fusion for part in block._fusion.parts.values()}
    for config in {id(model.config): model.config for model in models}.values():
        layers = [m for m in plan.names if vars(m).get("config") is config and _calls_interface(m)]
        # The model around a submodel may work on its mask.
        is_known = config is models[0].config and fused.issuperset(layers)
        function = attention.FusedAttention(config, compact_masks=is_known)
        chosen = [m for m in layers if m not in plan.skipped]
        if any(map(eager.is_beyond_sdpa, chosen)) and _may_replace_eager(config, layers):
            function.replace_eager()
        for layer in layers:
            if layer not in plan.skipped or hasattr(layer, attention.FUNCTION):
                setattr(layer, attention.FUNCTION, function)
                reason = _reason_to_keep_attention(layer)
                outcomes = report.unfused if reason else report.fused
                outcomes[plan.names[layer]] = reason or "attention, when it runs in 16 bits"
                if has_fp8_attention(fp8_attention.recipe_within(layer)):
                    report.attention[plan.names[layer]] = _fp8_outcome(layer, reason)
        for model in _language_models(plan) if is_known and layers else ():
            if model.config is config:
                _hook_masks(model)


def _hook_masks(model: PreTrainedModel) -> None:
    hooks: list[tuple[nn.Module, Any]] = [(model, show_labels)]
    # Other code may work out packed positions from the tokens, which a mask would then override.
    if type(model.base_model).forward.__module__.startswith("transformers.models."):
        hooks.append((model.base_model, attention.rule_out_packing))
    for module, hook in hooks:
        if hook not in forward_hooks(module):
            module.register_forward_pre_hook(hook, with_kwargs=True)


def _fp8_outcome(layer: nn.Module, reason_to_keep: str | None) -> str:
    if reason_to_keep:
        return f"not in FP8, because {reason_to_keep}"
    rates = (getattr(layer, name, 0) for name in ("attention_dropout", "attn_dropout", "dropout"))
    return fp8_attention.outcome(
        getattr(layer, "head_dim", 0),
        max(getattr(rate, "p", rate) or 0 for rate in rates),
        sinks=getattr(layer, "sinks", None),
        softcap=getattr(layer, "attn_logit_softcapping", None) or None,
    )


def _calls_interface(module: nn.Module) -> bool:
    kind: type = type(module)
    return "ALL_ATTENTION_FUNCTIONS" in uses_in_forward(kind).names


def _may_replace_eager(config: Any, layers: list[nn.Module]) -> bool:
    return not config.output_attentions and all(map(eager.has_our_formula, layers))


def _reason_to_keep_attention(layer: nn.Module) -> str | None:
    if (name := layer.config._attn_implementation) in attention.REPLACES:
        return None
    if name in ("eager", "sdpa") and eager.is_beyond_sdpa(layer):
        return "its config asks for attention's weights, or its formula is not te_rtc's"
    if name != "sdpa":
        return f"its attention is {name!r}, and convert replaces only 'sdpa'"
    return None if attention.is_wrapped() else "other code has replaced sdpa"
