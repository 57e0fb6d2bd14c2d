"""`convert` with accelerate's hooks for device maps and offloading."""

import copy

import pytest
import torch

import te_rtc.torch as tet
from tests.torch.toy_models import converted, error, fp8_names, tiny_llama, tokens

accelerate = pytest.importorskip("accelerate")
transformers = pytest.importorskip("transformers")

CPU = torch.device("cpu")
PARTS = "model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.norm", "lm_head"
DEVICE_MAP = dict.fromkeys(PARTS, "cpu") | {"model.layers.1": "disk"}
DISPATCHES = {
    "device_map": lambda m, _: accelerate.dispatch_model(m, {"": "cpu"}, force_hooks=True),
    "disk": lambda m, folder: accelerate.dispatch_model(m, DEVICE_MAP, offload_dir=folder),
    "offload": lambda m, _: accelerate.cpu_offload(m, CPU),
    "preload": lambda m, _: accelerate.cpu_offload(
        m, CPU, preload_module_classes=["LlamaDecoderLayer"]
    ),
}


def logits(model):
    return model(tokens()).logits.detach()


def unfused(recipe):
    """Hooks on an MLP's layers keep its block from running fused, which rounds differently."""
    model, _ = converted(tiny_llama(), recipe)
    for layer in model.model.layers:
        layer.mlp.up_proj.register_forward_hook(lambda *_: None)
    return model


@pytest.mark.sweep
@pytest.mark.parametrize("recipe", [tet.Float8CurrentScaling(), tet.DelayedScaling()])
@pytest.mark.parametrize("convert_first", [False, True])
@pytest.mark.parametrize("dispatch", DISPATCHES)
def test_a_dispatched_model_runs_in_fp8(tmp_path, dispatch, convert_first, recipe):
    model = tiny_llama()
    if not convert_first:
        DISPATCHES[dispatch](model, tmp_path)
    assert len(fp8_names(tet.convert(model, recipe))) == 14
    if convert_first:
        DISPATCHES[dispatch](model, tmp_path)
    offloaded = [weight.is_meta for weight in model.parameters()]
    assert any(offloaded) == (dispatch != "device_map")
    # Preloading hooks only whole blocks, which can therefore stay fused.
    expected = logits(
        converted(tiny_llama(), recipe)[0] if dispatch == "preload" else unfused(recipe)
    )
    rounding = error(expected, logits(tiny_llama()))
    assert error(logits(model), expected) < rounding / 2
    assert [weight.is_meta for weight in model.parameters()] == offloaded


def test_hooks_may_be_removed_before_or_after_and_models_copied():
    before, after = (DISPATCHES["device_map"](tiny_llama(), None) for _ in range(2))
    accelerate.hooks.remove_hook_from_submodules(before)
    for model in before, after:
        assert len(fp8_names(tet.convert(model))) == 14
    twin = copy.deepcopy(after)
    accelerate.hooks.remove_hook_from_submodules(after)
    for model in before, after, twin:
        assert 1e-3 < error(logits(model), logits(tiny_llama())) < 0.1


def test_an_offloaded_model_takes_a_second_recipe():
    model = accelerate.cpu_offload(tiny_llama(), CPU)
    tet.convert(model)
    tet.convert(model, tet.DelayedScaling())
    torch.testing.assert_close(logits(model), logits(unfused(tet.DelayedScaling())))


def test_delayed_scaling_is_refused_where_buffers_are_offloaded():
    model = accelerate.cpu_offload(tiny_llama(), CPU, offload_buffers=True)
    with pytest.warns(UserWarning, match="(?s)no layer to run in FP8.*offloads its buffers"):
        tet.convert(model, tet.DelayedScaling())
    assert len(fp8_names(tet.convert(model))) == 14
    assert 1e-3 < error(logits(model), logits(tiny_llama())) < 0.1


def test_lora_learns_on_a_model_loaded_with_a_device_map(tmp_path):
    peft = pytest.importorskip("peft")

    def gradients(in_fp8):
        base = transformers.LlamaForCausalLM.from_pretrained(tmp_path, device_map="cpu")
        DISPATCHES["device_map"](base, None)
        torch.manual_seed(0)
        model = peft.get_peft_model(base, peft.LoraConfig(r=16, target_modules="all-linear"))
        if in_fp8:
            assert len(fp8_names(tet.convert(model))) == 14
        model(input_ids=tokens(), labels=tokens()).loss.backward()
        return torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])

    tiny_llama().save_pretrained(tmp_path)
    assert 1e-3 < error(gradients(True), gradients(False)) < 0.25
