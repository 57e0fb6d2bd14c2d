"""`convert` with PEFT, in either order, and with transformers' Trainer."""

import pytest
import torch
from torch import nn

import te_rtc.torch as tet
from tests.torch.toy_models import error, fp8_names, tiny_llama, tokens

peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")

TARGETS = {"target_modules": ["q_proj", "up_proj"], "task_type": "CAUSAL_LM"}
PROMPTS = {"num_virtual_tokens": 4, "encoder_hidden_size": 32, "task_type": "CAUSAL_LM"}
TUNERS = {
    "lora": lambda: peft.LoraConfig(r=16, **TARGETS),
    "dora": lambda: peft.LoraConfig(r=16, use_dora=True, **TARGETS),
    "loha": lambda: peft.LoHaConfig(r=16, **TARGETS),
    "vera": lambda: peft.VeraConfig(r=16, **TARGETS),
    "ia3": lambda: peft.IA3Config(feedforward_modules=["up_proj"], **TARGETS),
    "p_tuning": lambda: peft.PromptEncoderConfig(**PROMPTS),
    "prefix": lambda: peft.PrefixTuningConfig(prefix_projection=True, **PROMPTS),
}
ORDERS = pytest.mark.parametrize("convert_first", [False, True])
RECIPES = pytest.mark.parametrize("recipe", [tet.Float8CurrentScaling(), tet.DelayedScaling()])

pytestmark = pytest.mark.filterwarnings("error:.*did not run in FP8")


def build(wrap, recipe, convert_first):
    base = tiny_llama()
    if convert_first:
        tet.convert(base, recipe)
    model = wrap(base)
    if not convert_first:
        tet.convert(model, recipe)
    return model


def logits(model):
    return model(input_ids=tokens()).logits.detach()


def fp8_weights(model):
    return {module.weight for module in model.modules() if type(module).__name__ == "Fp8Linear"}


@pytest.mark.parametrize("tuner", TUNERS)
def test_only_the_base_models_layers_are_converted(tuner):
    base = tiny_llama()
    weights = {weight for weight in base.model.layers.parameters() if weight.ndim == 2}
    model = peft.get_peft_model(base, TUNERS[tuner]())
    expected = logits(model)
    assert len(fp8_names(tet.convert(model))) == len(weights)
    assert fp8_weights(model) == weights
    assert 1e-3 < error(logits(model), expected) < 0.1
    model(input_ids=tokens(), labels=tokens()).loss.backward()
    assert all(p.grad is not None for p in model.parameters() if p.requires_grad)


def test_a_tuner_that_multiplies_by_the_base_weight_itself_is_named():
    model = peft.get_peft_model(tiny_llama(), peft.HRAConfig(target_modules=r".*\.0\..*q_proj"))
    assert len(tet.convert(model).caveats) == 1
    with pytest.warns(UserWarning, match=r"q_proj\.base_layer did not run in FP8"):
        logits(model)


def test_adapters_and_saved_copies_are_converted_only_when_included():
    config = peft.LoraConfig(r=16, modules_to_save=["lm_head", "o_proj"], **TARGETS)
    model = peft.get_peft_model(tiny_llama(), config)
    report = tet.convert(model)
    assert not report.caveats
    assert not any(weight.requires_grad for weight in fp8_weights(model))
    reasons = {text for name, text in report.skipped.items() if "embed_tokens" not in name}
    assert reasons == {"it is part of a PEFT adapter", "PEFT saves it with the adapter"}
    assert not tet.convert(model, include="q_proj").converted
    assert len(tet.convert(model, include="q_proj.lora_A.*").converted) == 2
    assert len(tet.convert(model, include="lm_head").converted) == 2


def test_an_adapted_head_is_still_the_head():
    model = peft.get_peft_model(tiny_llama(), peft.LoraConfig(target_modules=["lm_head"]))
    reason = tet.convert(model).skipped["base_model.model.lm_head.base_layer"]
    assert reason == "it is the output head"


@pytest.mark.sweep
@ORDERS
@RECIPES
def test_lora_trains_saves_loads_and_merges(tmp_path, recipe, convert_first):
    def load(base):
        return peft.PeftModel.from_pretrained(base, tmp_path)

    config = peft.LoraConfig(r=16, modules_to_save=["lm_head", "norm", "o_proj"], **TARGETS)
    model = build(lambda base: peft.get_peft_model(base, config), recipe, convert_first)
    untrained = logits(model)
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=4, learning_rate=0.01, use_cpu=True, report_to=[], logging_steps=1
    )
    data = [{"input_ids": row, "labels": row} for row in tokens()]
    trainer = transformers.Trainer(model, arguments, train_dataset=data)
    trainer.train()
    first, *_, last = (entry["loss"] for entry in trainer.state.log_history if "loss" in entry)
    assert last < first - 0.5
    model.save_pretrained(tmp_path)

    expected = logits(load(tiny_llama()))
    assert error(untrained, expected) > 0.5
    with model.disable_adapter():
        assert error(logits(model), logits(tiny_llama())) < 0.15
    for each in model, build(load, recipe, False), build(load, recipe, True):
        assert 1e-3 < error(logits(each), expected) < 0.15
        assert 1e-3 < error(logits(each.merge_and_unload()), expected) < 0.15


def gradients(model):
    loss = model(input_ids=tokens(), labels=tokens()).loss
    found = torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad])
    return torch.cat([each.flatten() for each in found])


def trained_with_lora(base):
    tet.convert(base, tet.DelayedScaling())
    model = peft.get_peft_model(base, peft.LoraConfig(r=16, target_modules="all-linear"))
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    for _ in range(10):
        model(input_ids=tokens(), labels=tokens()).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def test_a_loaded_adapters_first_gradients_are_accurate_under_delayed_scaling(tmp_path):
    def load(base):
        model = peft.PeftModel.from_pretrained(base, tmp_path, is_trainable=True)
        model.lm_head.weight.data *= 1e-3  # gradients as small as a long batch's: lost at scale 1
        return model

    trained_with_lora(tiny_llama()).save_pretrained(tmp_path)
    model = build(load, tet.DelayedScaling(), convert_first=True)
    assert 1e-3 < error(gradients(model), gradients(load(tiny_llama()))) < 0.15


def llama_with_small_mlp_values():
    """They are near 5e-4, and so under E4M3's least at scale 1, but the logits depend on them."""
    model = tiny_llama()
    for layer in model.model.layers:
        layer.mlp.up_proj.weight.data /= 25
        layer.mlp.down_proj.weight.data *= 100
    return model


@pytest.mark.parametrize("role", ["merged", "teacher"])
def test_frozen_layers_are_accurate_on_small_values_under_delayed_scaling(role):
    model = llama_with_small_mlp_values()
    if role == "merged":  # which makes its MLPs run fused, on scales that have seen no data
        model = trained_with_lora(model).merge_and_unload()
    else:
        tet.convert(model, tet.DelayedScaling())
    (plain := tiny_llama()).load_state_dict(dict(model.named_parameters()))
    with torch.no_grad():
        assert 1e-3 < error(logits(model.eval().requires_grad_(False)), logits(plain)) < 0.1


@RECIPES
def test_adapters_learn_on_a_layer_of_ours_as_on_pytorchs(recipe):
    def losses(layer):
        torch.manual_seed(0)
        layer.load_state_dict(nn.Linear(32, 32).state_dict())
        x = torch.randn(64, 32)
        config = peft.LoraConfig(r=32, lora_alpha=32, target_modules=["0"])
        model = peft.get_peft_model(nn.Sequential(layer), config)
        optimizer, found = torch.optim.Adam(model.parameters(), 0.02), []
        for _ in range(15):
            loss = nn.functional.mse_loss(model(x), x)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            found.append(loss.item())
        return found

    ours, plain = losses(tet.Linear(32, 32, recipe=recipe)), losses(nn.Linear(32, 32))
    assert ours[-1] < ours[0] / 2
    assert ours == pytest.approx(plain, rel=0.05)
