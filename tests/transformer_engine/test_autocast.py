"""Recipes, when scales change, what a state dict holds, and recomputation."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.utils.checkpoint
from torch import nn

import te_rtc.transformer_engine.pytorch as te
from te_rtc.core.gpu import ARCHITECTURES
from te_rtc.transformer_engine.common import recipe
from te_rtc.transformer_engine.pytorch import quantization
from tests.transformer_engine.passes import assert_same, normal, randomized, step, under

DELAYED = recipe.DelayedScaling(amax_history_len=4)


def peaked(amax):
    x = normal(16, 32).clamp(-1, 1)
    x[0, 0] = amax
    return x


def scale_of_input(layer):
    return layer.fp8_state.view(torch.float32)[3].item()


def test_contexts_nest_and_unwind_after_an_error(device):
    layer, x = randomized(te.Linear(32, 32)), normal(16, 32)
    plain = layer(x)
    with te.fp8_autocast(fp8_recipe=recipe.Float8CurrentScaling()):
        fp8 = layer(x)
        with te.autocast(enabled=False):
            assert_same(layer(x), plain)
        with pytest.raises(ValueError, match="shape"), te.autocast(enabled=False):
            layer(x[:, :8])
        assert_same(layer(x), fp8)
    assert not torch.equal(fp8, plain)
    assert_same(layer(x), plain)


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_each_thread_keeps_its_own_block_and_one_with_none_follows(device):
    layer, x = randomized(te.Linear(32, 32)), normal(16, 32)
    on, off = te.autocast(recipe=recipe.Float8CurrentScaling()), te.autocast(enabled=False)
    plain = layer(x)
    with ThreadPoolExecutor(1) as other:
        with on:
            fp8 = layer(x)
            assert_same(other.submit(layer, x).result(), fp8)
            other.submit(off.__enter__).result()
            assert_same([layer(x), other.submit(layer, x).result()], [fp8, plain])
        other.submit(off.__exit__, None, None, None).result()  # after the block that began first
    assert not torch.equal(fp8, plain)
    assert_same(layer(x), plain)


def test_a_layer_whose_parameters_a_wrapper_holds_takes_up_a_recipe(device):
    layer, x = randomized(te.Linear(32, 32, bias=False)), normal(16, 32)
    twin, view = copy.deepcopy(layer), layer.weight.view(32, 32)
    del layer.weight
    layer.weight = view  # as FullyShardedDataParallel and DataParallel do
    assert_same(under(DELAYED, layer)(x), under(DELAYED, twin)(x))


def test_scales_change_after_the_outermost_block_with_gradients_on(device):
    layer = randomized(te.Linear(32, 32))

    def scale_used(amax):
        under(DELAYED, layer)(peaked(amax))
        return scale_of_input(layer)

    scale_used(2)
    with te.autocast(recipe=DELAYED):
        assert [scale_used(4), scale_used(8)] == [448 / 2] * 2
    with torch.no_grad():
        assert [scale_used(16), scale_used(32)] == [448 / 8] * 2
    layer(peaked(64))  # without FP8, which neither records nor forgets
    assert [scale_used(2), scale_used(2)] == [448 / 8, 448 / 32]


def test_the_history_has_one_entry_for_each_micro_batch(device):
    layer, scales = randomized(te.Linear(32, 32)), []
    for amax in 16, 2, 2, 2, 2, 2:
        step(layer, peaked(amax), under(DELAYED, layer))
        scales.append(scale_of_input(layer))
    assert scales[1:] == [448 / 16] * 4 + [448 / 2]


def trained():
    model = randomized(nn.Sequential(te.LayerNorm(32), te.LayerNormMLP(32, 32), te.Linear(32, 32)))
    step(model, peaked(50), under(DELAYED, model))
    model.zero_grad()
    return model


@pytest.mark.parametrize("has_run", [False, True])
def test_training_resumes_bit_for_bit(device, has_run):
    model, x = trained(), normal(16, 32)
    resumed = trained() if has_run else copy.deepcopy(model)
    if not has_run:
        resumed[2] = te.Linear(32, 32, params_dtype=torch.bfloat16)
    saved = model.state_dict()
    assert [key for key in saved if "state" in key] == [f"{i}._extra_state" for i in range(3)]
    resumed.load_state_dict(saved)
    assert_same(resumed.state_dict(), saved)
    assert_same(step(resumed, x, under(DELAYED, resumed)), step(model, x, under(DELAYED, model)))


def test_another_history_length_is_refused_each_time(device):
    layer = te.Linear(32, 32).bfloat16()
    layer.load_state_dict(trained()[2].state_dict())
    for _ in range(2):
        with pytest.raises(ValueError, match=r"_extra_state.*amax_history_len"):
            under(recipe.DelayedScaling(), layer)(peaked(2))


def test_checkpoints_of_pytorch_and_of_transformer_engine_load(device):
    layer, saved = te.Linear(8, 8), nn.Linear(8, 8).state_dict()
    layer.load_state_dict(saved)
    theirs = torch.tensor(list(pickle.dumps({"scale_fwd": 1})), dtype=torch.uint8)
    with pytest.warns(UserWarning, match="pickle"):
        layer.load_state_dict({**saved, "_extra_state": theirs})
    assert_same(layer.weight.data, saved["weight"])
    with pytest.raises(ValueError, match="version 9"):
        layer.load_state_dict({**saved, "_extra_state": torch.tensor([9, 0, 0, 0]).byte()})


@pytest.mark.parametrize("use_reentrant", [True, False])
@pytest.mark.parametrize("between", [None, recipe.Float8CurrentScaling()], ids=["bf16", "current"])
def test_a_recomputation_has_its_own_micro_batchs_recipe_and_scales(device, use_reentrant, between):
    def gradients(model, wrap):
        inputs = [x.clone().requires_grad_() for x in batches]
        results = [under(DELAYED, wrap(lambda x, gain: model(x * gain)))(x, gain=2) for x in inputs]
        under(between, model)(inputs[0])  # an evaluation
        for y in results:
            y.sum().backward()
        return [x.grad for x in inputs] + [param.grad for param in model.parameters()]

    model, batches = trained()[2:], [peaked(300), peaked(3)]
    twin, wrap = copy.deepcopy(model), partial(partial, te.checkpoint, use_reentrant=use_reentrant)
    assert_same(gradients(model, wrap), gradients(twin, lambda function: function))


def test_a_recomputation_repeats_its_dropout_when_no_tensor_comes_by_position(device):
    x = normal(16, 32).fill_(1).requires_grad_()
    y = te.checkpoint(lambda x: nn.functional.dropout(x), x=x, use_reentrant=False)
    assert_same(torch.autograd.grad(y.sum(), x)[0], y.detach())


@pytest.mark.parametrize("use_reentrant", [True, False])
def test_pytorchs_own_checkpoint_recomputes_in_fp8(device, use_reentrant):
    model, x = trained(), normal(16, 32)
    twin = copy.deepcopy(model)
    forward = partial(torch.utils.checkpoint.checkpoint, model, use_reentrant=use_reentrant)
    assert_same(step(model, x, under(DELAYED, forward)), step(twin, x, under(DELAYED, twin)))


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
@pytest.mark.usefixtures("device", "process_group")
def test_ddp_leaves_alone_the_scales_that_appear_after_it_has_wrapped_the_model():
    model, x = randomized(te.LayerNormMLP(32, 32)), normal(16, 32)
    twin, ddp = copy.deepcopy(model), nn.parallel.DistributedDataParallel(model)
    for gain in 1, 4:
        expected = step(twin, x * gain, under(DELAYED, twin))
        assert_same(step(model, x * gain, under(DELAYED, ddp)), expected)
    assert "fp8_state" in ddp.parameters_to_ignore


def test_a_recipe_follows_changes_and_survives_a_bad_one():
    delayed = recipe.DelayedScaling()
    assert (delayed.native.reduce_amax, delayed.native.amax_history_len) == (True, 1024)
    delayed.margin = 2
    with pytest.raises(ValueError, match="fp8_mha"):
        delayed.fp8_mha = True
    assert (delayed.native.margin, delayed.fp8_mha) == (2, False)
    assert replace(delayed, margin=3).native.margin == 3
    assert pickle.loads(pickle.dumps(delayed)).native == delayed.native
    assert (delayed.delayed(), delayed.mxfp8()) == (True, False)


def test_delayed_scaling_warns_of_the_keywords_that_transformer_engine_drops():
    with pytest.warns(UserWarning, match="interval"):
        assert recipe.DelayedScaling(margin=1, interval=1) == recipe.DelayedScaling(1)


@pytest.mark.parametrize(
    ("capability", "default", "available"),
    [
        (None, "DelayedScaling", [True, True, True]),
        (80, "DelayedScaling", [False, False, False]),
        (90, "DelayedScaling", [True, True, False]),
        (100, "MXFP8BlockScaling", [True, False, True]),
        (120, "Float8CurrentScaling", [True, False, True]),
    ],
)
def test_the_queries_say_what_runs_at_fp8_speed(monkeypatch, capability, default, available):
    monkeypatch.setattr(quantization, "_gpu", lambda: ARCHITECTURES.get(capability))
    queries = te.is_fp8_available, te.is_fp8_block_scaling_available, te.is_mxfp8_available
    queries, available = (
        [*queries, te.is_bf16_available, te.is_nvfp4_available],
        [*available, True, available[2]],
    )
    assert [query() for query in queries] == available
    assert [not query(return_reason=True)[1] for query in queries] == available
    assert te.fp8.check_mxfp8_support()[0] == available[2]
    assert type(te.get_default_recipe()).__name__ == default
