"""With no FP8, each family's fused block computes what its own forward does."""

import pytest
import torch

import te_rtc.torch as tet
from tests.torch.hf.models import (
    CONFIGS,
    DECODERS,
    assert_as_exact,
    batch,
    results,
    rules_run,
    tiny,
)
from tests.torch.toy_models import converted, error

FORMS = [(kind, "full") for kind in CONFIGS] + [("bert", "right"), ("bert", "left")]
FORMS += [(kind, form) for kind in DECODERS for form in ("left", "right", "packed")]


@pytest.mark.sweep
@pytest.mark.parametrize(("kind", "form"), FORMS)
def test_a_block_is_one_plan_with_the_same_results(device, kind, form):
    plain = tiny(kind)
    model, report = converted(plain, None)
    assert sum(outcome.endswith(" block") for outcome in report.fused.values()) == 2, report
    with rules_run() as counts:
        assert_as_exact(model, plain, batch(kind, form))
    assert counts["transformer_block"] == 2


@pytest.mark.sweep
@pytest.mark.parametrize("form", ["full", "left", "packed"])
@pytest.mark.parametrize("kind", ["mistral", "qwen3", "olmo2", "gpt2"])
def test_with_a_kv_cache_a_block_is_a_plan_on_each_side_of_attention(device, kind, form):
    plain = tiny(kind)
    with rules_run() as counts:
        assert_as_exact(converted(plain, None)[0], plain, batch(kind, form), use_cache=True)
    assert counts["before_attention"] == counts["attention"] == counts["after_attention"] == 2


@pytest.mark.parametrize("kind", ["qwen3", "gemma3_text", "olmo2", "gpt2", "bert"])
def test_float32_weights_under_autocast(device, kind):
    plain = tiny(kind, torch.float32)
    with rules_run() as counts, torch.autocast(device, torch.bfloat16):
        assert_as_exact(converted(plain, None)[0], plain, batch(kind, "right"))
    assert counts["transformer_block"] == 2


@pytest.mark.parametrize("kind", ["qwen2", "phi3", "vit"])
def test_float32_keeps_its_precision_in_attention(device, kind):
    plain, inputs = tiny(kind, torch.float32), batch(kind, "left")
    with rules_run() as counts:
        got = results(converted(plain, None)[0], inputs)
    assert (counts["before_attention"], counts["attention"]) == (2, 0)
    assert error(got["logits"], results(plain, inputs)["logits"]) < (
        5e-3 if device == "cuda" else 1e-5
    )


@pytest.mark.sweep
@pytest.mark.parametrize(
    "recipe",
    [
        tet.Float8CurrentScaling(),
        tet.DelayedScaling(),
        tet.Float8BlockScaling(),
        tet.MXFP8BlockScaling(),
    ],
    ids=lambda recipe: type(recipe).__name__,
)
@pytest.mark.parametrize("kind", ["qwen3", "phi3", "gpt2", "bert"])
def test_fp8_stays_close(device, kind, recipe):
    plain, inputs = tiny(kind), batch(kind, "right")
    with rules_run() as counts:
        got = results(converted(plain, recipe)[0], inputs)
    assert counts["transformer_block"] == 2
    exact = results(converted(plain, None)[0], inputs)
    assert 0.01 < error(got["logits"], exact["logits"]) < 0.15
    for name in (name for name, gradient in got.items() if gradient.ndim == 2):
        assert error(got[name], exact[name]) < 0.35, name


@pytest.mark.parametrize("trained", ["q_norm", "k_proj", "input_layernorm", "down_proj"])
def test_only_some_parameters_train(device, trained):
    plain = tiny("qwen3")
    for name, parameter in plain.named_parameters():
        parameter.requires_grad_(trained in name)
    assert_as_exact(converted(plain, None)[0], plain, batch())


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gemma", {}),
        ("smollm3", {"no_rope_layers": [1, 0]}),
        ("granite", {"attention_multiplier": 0.5}),
        ("llama", {"hidden_act": "gelu", "attention_bias": True, "mlp_bias": True}),
        ("qwen3", {"num_key_value_heads": 1}),
        ("olmo2", {"num_key_value_heads": 1}),
    ],
)
def test_other_models_that_are_built_alike(device, kind, options):
    plain = tiny(kind, **options)
    with rules_run() as counts:
        assert_as_exact(converted(plain, None)[0], plain, batch(kind, "packed"))
    assert counts["transformer_block"] == 2


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe", "olmoe", "arcee"])
def test_a_block_with_another_mlp_fuses_its_attention_half(device, kind, use_cache):
    # Every token visits both experts, so that rounding changes no choice.
    experts = {"num_local_experts": 2, "num_experts": 2, "num_experts_per_tok": 2}
    sizes = {"moe_intermediate_size": 32, "head_dim": 12, "output_router_logits": True}
    plain = tiny(kind, **experts, **sizes)
    model, report = converted(plain, None)
    assert report.fused["model.layers.0"].startswith("the attention half of a"), report
    with rules_run() as counts:
        assert_as_exact(model, plain, batch(kind, "left"), use_cache=use_cache)
    assert counts["before_attention" if use_cache else "transformer_block"] == 2
