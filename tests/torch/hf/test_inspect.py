"""`inspect` on converted models: fused blocks, experts, adapters and frozen weights."""

import pytest
import torch
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

import te_rtc.torch as tet
from tests.torch.hf.models import adapted, batch, results, rules_run, tiny
from tests.torch.hf.test_experts import FIRST, mixture
from tests.torch.test_inspect import RECIPES, by_name, follow
from tests.torch.toy_models import error


def planted(model, name):
    weight = dict(model.named_parameters())[name]
    weight.data.view(-1)[77] = 3e5
    return model


def assert_named_first(report, name):
    assert report.layers[0].name == name
    assert str(report).startswith(f"Outliers start in {name}:")


@pytest.mark.parametrize("kind", ["qwen3", "gpt2", "bert"])
def test_every_converted_layer_has_a_row_and_a_healthy_model_needs_nothing(device, kind):
    conversion = tet.convert(model := tiny(kind, num_hidden_layers=1))
    report = tet.inspect(model, batch(kind))
    assert by_name(report).keys() == {n for n, to in conversion.converted.items() if to == "FP8"}
    assert all(0.01 < layer.errors.y < 0.08 for layer in report.layers)
    assert report.advice == "# No layer needs another recipe."


@pytest.mark.parametrize(
    ("path", "recipe"),
    [
        ("self_attn.v_proj", RECIPES[1]),
        ("mlp.up_proj", tet.Float8CurrentScaling(fp8_attention=True)),
        ("mlp.down_proj", RECIPES[5]),
    ],
)
def test_planted_outliers_are_named_first_and_the_block_stays_fused(device, path, recipe):
    name = f"model.layers.0.{path}"
    tet.convert(model := planted(tiny("llama"), f"{name}.weight"), recipe)
    report = tet.inspect(model, batch())
    assert_named_first(report, name)
    follow(report, model)
    with rules_run() as counts:
        model(**batch())
    assert counts["transformer_block"] == 2


def test_both_forms_of_the_advice_bring_the_model_back_to_16_bits():
    def fresh():
        return planted(tiny("llama"), "model.layers.1.self_attn.o_proj.weight")

    def off(model):
        name = "model.layers.1.self_attn.o_proj"
        x = torch.randn(8, 64, dtype=torch.bfloat16)
        return error(*(each.get_submodule(name)(x)[:, 2:] for each in (model, fresh())))

    tet.convert(model := fresh())
    report = tet.inspect(model, batch())
    assert off(model) > 0.2
    follow(report, model)
    tet.convert(again := fresh(), skip=report.skip)
    assert max(off(model), off(again)) < 0.01


@pytest.mark.parametrize(("kind", "recipe"), [("mixtral", RECIPES[1]), ("gpt_oss", RECIPES[3])])
def test_experts(device, kind, recipe):
    tet.convert(model := planted(mixture(kind, num_hidden_layers=1), f"{FIRST}.down_proj"), recipe)
    report = tet.inspect(model, batch())
    assert_named_first(report, f"{FIRST}.down_proj")
    assert FIRST in report.skip
    follow(report, model)
    assert by_name(tet.inspect(model, batch()))[f"{FIRST}.down_proj"].errors == (0, 0, 0)


@pytest.mark.parametrize("frozen", [None, "fp8"])
def test_adapters_on_frozen_weights(device, frozen):
    name = "model.layers.1.self_attn.k_proj"
    model = adapted(planted(tiny("llama"), f"{name}.weight"), lora_dropout=0.1).train()
    tet.convert(model, frozen=frozen)
    report = tet.inspect(model, batch())
    assert_named_first(report, f"base_model.model.{name}")
    assert len(report.layers) == 14
    assert by_name(report)["base_model.model.model.layers.0.mlp.up_proj"].errors.dw > 0.01
    assert ("Load the model again" in report.advice) == bool(frozen)


def _selective():
    return create_selective_checkpoint_contexts(lambda *_, **__: CheckpointPolicy.MUST_SAVE)


@pytest.mark.parametrize(
    "options",
    [
        {"use_reentrant": True},
        {"use_reentrant": False, "context_fn": _selective},
    ],
    ids=["reentrant", "selective"],
)
def test_checkpointing_changes_no_figure(options):
    def figures():
        return {name: x.errors for name, x in by_name(tet.inspect(model, batch())).items()}

    tet.convert(model := tiny("llama", num_hidden_layers=1).train(), logits=False)
    expected = figures()
    model.gradient_checkpointing_enable(options)
    assert figures() == expected


def test_a_run_under_delayed_scaling_goes_on_unchanged():
    def two_steps(between):
        tet.convert(model := tiny("llama", num_hidden_layers=1), tet.DelayedScaling())
        results(model, batch())
        between(model)
        return [*results(model, batch()).values(), *model.buffers()]

    inspected = two_steps(lambda model: tet.inspect(model, batch(form="left")))
    assert all(map(torch.equal, inspected, two_steps(lambda model: None)))


def test_zeros_that_no_outlier_caused_are_not_blamed_on_the_storage():
    model = tiny("llama", num_hidden_layers=1).requires_grad_(False)
    model.model.layers[0].mlp.up_proj.weight[:, 16:] = 0
    tet.convert(model, tet.NVFP4BlockScaling(), frozen="fp8")
    report = tet.inspect(model, batch())
    assert by_name(report)["model.layers.0.mlp.up_proj"].w.flushed > 0.66
    assert not report.skip
