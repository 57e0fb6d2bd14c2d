"""PEFT's LoRA within a fused block's plan."""

import copy
from unittest import mock

import pytest
import torch

import te_rtc.torch as tet
from te_rtc.core.gpu import ARCHITECTURES
from te_rtc.ops.gemm.residual import GemmPlus
from te_rtc.trace import replay
from tests.emulator.machine import run_plan
from tests.torch.hf.models import adapted, assert_as_exact, batch, results, rules_run, tiny
from tests.torch.steps import assert_identical
from tests.torch.toy_models import converted, error, passes

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")
WHOLE = {"transformer_block": 2, "rmsnorm": 1, "cross_entropy": 1}


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {}),
        ("qwen2", {"target_modules": ["k_proj", "up_proj"], "use_rslora": True}),
        ("qwen3", {"rank_pattern": {"v_proj": 12}, "alpha_pattern": {"gate_proj": 1}}),
        ("phi3", {}),
        ("gpt2", {}),
        ("bert", {"target_modules": ["query", "value", "output.dense"]}),
    ],
)
@pytest.mark.parametrize("peft_first", [True, False])
def test_the_block_stays_one_plan_and_gives_pefts_results(device, kind, options, peft_first):
    model = adapted(tiny(kind), **options) if peft_first else tiny(kind)
    report = tet.convert(model, None)
    assert not report.unfused
    model = model if peft_first else adapted(model, **options)
    with rules_run() as counts:
        assert_as_exact(model, adapted(tiny(kind), **options), batch(kind, "left"))
    assert (counts["transformer_block"], counts["attention"]) == (2, 0)


@pytest.mark.parametrize(("target", "adding"), [("q_proj", 2), ("o_proj", 1), ("down_proj", 1)])
def test_each_branch_that_ends_in_no_adapter_adds_its_residual_in_its_gemm(target, adding):
    plain = adapted(tiny("llama", num_hidden_layers=1), target_modules=[target])
    model = converted(plain, None)[0]
    with mock.patch.object(replay, "run_reference", wraps=replay.run_reference) as run:
        assert_as_exact(model, plain, batch())
    assert sum(type(each.args[0].operator) is GemmPlus for each in run.mock_calls) == adding


def test_each_pass_reads_the_adapters_afresh(device):
    plain = adapted(tiny("llama"))
    plain.add_adapter("second", peft.LoraConfig(r=8, init_lora_weights=False))
    model = converted(plain, None)[0]

    def scaled(model):
        model.base_model.model.model.layers[0].mlp.down_proj.scale_layer(3)

    def only_up(model):
        for name, parameter in model.named_parameters():
            parameter.requires_grad_("lora_B" in name and "default" in name)

    for change in (
        lambda model: model.base_model.set_adapter(["default", "second"]),
        scaled,
        only_up,
        lambda model: model.set_adapter("second"),
    ):
        change(plain), change(model)
        with rules_run() as counts:
            assert_as_exact(model, plain, batch())
        assert counts == WHOLE
    with torch.no_grad(), rules_run() as counts:
        with_adapter = model(**batch()).logits
        with model.disable_adapter():
            assert error(model(**batch()).logits, tiny("llama")(**batch()).logits) < 0.02
        model.merge_adapter()
        assert error(model(**batch()).logits, with_adapter) < 0.03
    assert counts["transformer_block"] == 6


@pytest.mark.parametrize("more", ["dora", "bias", "hook", "mixed batch", "hot swap"])
def test_what_is_more_than_lora_runs_pefts_own_forward(more):
    options = {"dora": {"use_dora": True}, "bias": {"lora_bias": True}}.get(more, {})
    plain = adapted(tiny("qwen2"), target_modules=["q_proj"], **options)
    model, call = (
        adapted(converted(tiny("qwen2"), None)[0], target_modules=["q_proj"], **options),
        {},
    )
    for each in (plain, model) if more == "hook" else ():
        for layer in each.base_model.model.model.layers:
            layer.self_attn.q_proj.lora_B.default.register_forward_hook(lambda *x: 3 * x[2])
    if more == "hot swap":
        pytest.importorskip("peft.utils.hotswap").prepare_model_for_compiled_hotswap(model)
    if more == "mixed batch":
        call = {"adapter_names": ["default", "__base__", "default"]}
    with rules_run() as counts:
        assert_as_exact(model, plain, batch(), **call)
    assert counts["transformer_block"] == 0


@pytest.mark.parametrize("recipe", [tet.Float8CurrentScaling(), tet.DelayedScaling(), None])
def test_adapters_need_no_saved_input_when_blocks_cast_again(device, recipe):
    lean, full = (converted(adapted(tiny("llama")), recipe, logits=x)[0] for x in (False, True))
    for model in lean, full:
        torch.use_deterministic_algorithms(True, warn_only=True)
        model.base_model.model.model(batch()["input_ids"])[0].square().sum().backward()
        torch.use_deterministic_algorithms(False)
    for (name, ours), theirs in zip(lean.named_parameters(), full.parameters(), strict=True):
        if recipe and "lora_A" in name:  # only `full` reads an input that was rounded to FP8
            assert error(ours.grad, theirs.grad) < 0.05, name
        else:
            assert_identical(ours.grad, theirs.grad)


def mlp_of(model):
    return model.train().base_model.model.model.layers[0].mlp


def test_under_current_scaling_adapters_read_values_that_were_never_cast(device):
    """With base weights of zero, only the saved input of down_proj has been rounded to FP8."""
    plain = adapted(tiny("llama"))
    for name, parameter in plain.named_parameters():
        parameter.data *= "base_layer" not in name
    mlp, x = mlp_of(converted(plain)[0]), torch.randn(64, 48, dtype=torch.bfloat16)
    names = ["y", "dx", *(name for name, p in mlp.named_parameters() if p.requires_grad)]
    exact = passes(mlp_of(plain.float()), x.float())
    for name, got, expected in zip(names, passes(mlp, x), exact, strict=True):
        assert error(got, expected) < (0.04 if "down_proj.lora_A" in name else 0.012), name


@pytest.mark.parametrize("where", ["input", "gradient"])
def test_an_infinity_reaches_every_result_that_a_loss_scaler_reads(device, where):
    mlp = mlp_of(converted(adapted(tiny("llama")), frozen="fp8")[0])
    x, dy = torch.randn(2, 8, 48, dtype=torch.bfloat16)
    (x if where == "input" else dy)[3, 5] = torch.inf
    mlp(x.requires_grad_()).backward(dy)
    for leaf in x, *(p for p in mlp.parameters() if p.requires_grad):
        assert not leaf.grad.isfinite().all()


def test_adapters_beside_weights_that_train(device):
    plain = adapted(tiny("llama")).requires_grad_(True)
    assert_as_exact(converted(plain, None)[0], plain, batch())
    exact = results(plain, batch())
    for logits in True, False:
        for name, got in results(converted(plain, logits=logits)[0], batch()).items():
            assert error(got, exact[name]) < 0.35, name


def test_adapters_in_16_bits_whose_rank_needs_no_padding(device):
    plain = adapted(tiny("llama"), r=8, rank_pattern={"k_proj": 16}).bfloat16()
    assert_as_exact(converted(plain, None)[0], plain, batch())


def test_dropout_has_pefts_mean_and_spread_and_its_gradient_has_the_same_masks(device):
    plain = adapted(tiny("llama", torch.float32), lora_dropout=0.4)
    mlp, x = mlp_of(converted(plain, None)[0]), torch.randn(1, 48).expand(2000, -1)
    with rules_run() as counts:
        got, expected = mlp(x).detach(), mlp_of(plain)(x).detach()
    assert counts == {"dense": 1}
    assert error(got.mean(0), expected.mean(0)) < 0.05
    assert abs(got.std(0).mean() / expected.std(0).mean() - 1) < 0.05

    def total():
        torch.manual_seed(0)
        return mlp(x).double().sum()

    x = torch.randn(16, 48, requires_grad=True)
    leaves = [x, *(p for p in mlp.parameters() if p.requires_grad)]
    for leaf, grad in zip(leaves, torch.autograd.grad(total(), leaves), strict=True):
        step, sums = 0.02 * grad / grad.norm(), []
        for factor in 1, -2:
            leaf.data += factor * step
            sums.append(total().item())
        leaf.data += step
        assert (sums[0] - sums[1]) / 0.04 == pytest.approx(grad.norm().item(), rel=0.03)


@pytest.mark.parametrize("frozen", [None, "fp8"])
def test_checkpointing_and_the_compiler_change_no_bit(device, frozen):
    def seeded():
        torch.manual_seed(0)
        return results(model, batch())

    torch.compiler.reset()
    model = converted(adapted(tiny("llama"), lora_dropout=0.2), frozen=frozen)[0].train()
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        expected = seeded()
        model.gradient_checkpointing_enable()
        assert_identical(seeded(), expected)
        model.gradient_checkpointing_disable()
        expected = results(model.eval(), batch())
        for block in model.base_model.model.model.layers:
            block.compile(backend="aot_eager", fullgraph=True)
        assert_identical(results(model, batch()), expected)
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(
    ("recipe", "frozen"),
    [
        (tet.Float8CurrentScaling(fp8_format="E4M3"), "fp8"),
        (tet.Float8BlockScaling(), "fp8"),
        (None, "nvfp4"),
    ],
    ids=str,
)
def test_hoppers_kernels_give_the_references_results(recipe, frozen, monkeypatch):
    def on_hopper(call, args):
        return run_plan(call.plan(hopper), hopper, args, call.outputs)

    hopper, model = ARCHITECTURES[90], tiny("llama", num_hidden_layers=1, intermediate_size=128)
    model = converted(adapted(model), recipe, frozen=frozen)[0]
    expected = results(copy.deepcopy(model), batch())
    monkeypatch.setattr(replay, "run_reference", on_hopper)
    for name, got in results(model, batch()).items():
        assert error(got, expected[name]) < 0.08, name
