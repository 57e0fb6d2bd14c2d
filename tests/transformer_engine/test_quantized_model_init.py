"""Layers that hold only quantized weights, against the same layers with plain ones."""

import copy
import io
from functools import partial

import pytest
import torch
from torch import nn

import te_rtc.torch as tet
import te_rtc.transformer_engine.pytorch as te
from te_rtc.transformer_engine.common import recipe
from tests.transformer_engine.passes import assert_near, assert_same, normal, step, under

BF16 = {"params_dtype": torch.bfloat16}
CURRENT = recipe.Float8CurrentScaling()
RECIPES = {
    "delayed": recipe.DelayedScaling(amax_history_len=4),
    "current": CURRENT,
    "powers": recipe.Float8CurrentScaling(use_power_2_scales=True),
    "block": recipe.Float8BlockScaling(),
    "block-f32": recipe.Float8BlockScaling(use_f32_scales=True),
    "mxfp8": recipe.MXFP8BlockScaling(),
    "nvfp4": recipe.NVFP4BlockScaling(disable_stochastic_rounding=True),
}
LINEAR = partial(te.Linear, 64, 96, **BF16)
BLOCK = partial(te.TransformerLayer, 64, 64, 2, hidden_dropout=0, attention_dropout=0, **BF16)
LAYERS = {
    "parts": partial(LINEAR, parameters_split=("a", "b")),
    "normed": partial(te.LayerNormLinear, 64, 96, **BF16),
    "mlp": partial(te.LayerNormMLP, 64, 64, activation="swiglu", checkpoint=True, **BF16),
    "grouped": partial(te.GroupedLinear, 2, 64, 96, **BF16),
    "attention": partial(te.MultiheadAttention, 64, 2, attention_dropout=0, **BF16),
    "block": BLOCK,
    "fused-block": partial(BLOCK, fuse_qkv_params=True),
}


def quantized(make=LINEAR, how=CURRENT, **options):
    with te.quantized_model_init(recipe=how, **options):
        return make()


def pair(make=LINEAR, how=CURRENT, **options):
    """From the same random numbers."""
    torch.manual_seed(1)
    layer = quantized(make, how, **options)
    torch.manual_seed(1)
    return layer, make()


def values(layer):
    return [param.detach().clone() for param in layer.parameters()]


def assert_quantized(layer, bits=8):
    for param in layer.parameters():
        assert isinstance(param, te.QuantizedTensor) == (param.ndim == 2)
        assert param.ndim == 1 or param.codes.nbytes * 8 == param.numel() * bits


def train(layer, optimizer, how, x, steps):
    for _ in range(steps):
        step(layer, x, under(how, layer))
        optimizer.step()


def reloaded(thing, **options):
    torch.save(thing, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **options)


@pytest.mark.parametrize("name", RECIPES)
def test_a_weight_is_the_cast_that_its_recipe_would_make(device, name):
    how, x = RECIPES[name], normal(32, 64)
    layer, twin = pair(how=how)
    assert_quantized(layer, 4 if name == "nvfp4" else 8)
    # MXFP8 has fewer subnormals than square blocks, and NVFP4 is cast again from BF16 for dx.
    check = partial(assert_near, tolerance=0.002) if name in ("mxfp8", "nvfp4") else assert_same
    expected = step(twin, x, under(how, twin))
    check(step(layer, x, under(how, layer)), expected)
    check(step(layer.requires_grad_(False), x, under(how, layer))[:2], expected[:2])
    assert layer.weight.grad is None
    with torch.inference_mode():
        check([under(how, pair(how=how)[0])(x)], expected[:1])


@pytest.mark.parametrize("how", [None, CURRENT], ids=["plain", "fp8"])
@pytest.mark.parametrize("name", LAYERS)
def test_every_layer_gives_the_results_of_its_rounded_weights(device, name, how):
    layer, twin = pair(LAYERS[name])
    assert_quantized(layer)
    assert list(layer.state_dict()) == list(twin.state_dict())
    twin.load_state_dict(layer.state_dict())
    x, options = normal(16, 2, 64), {"is_first_microbatch": True}
    options |= {"m_splits": [20, 12]} if name == "grouped" else {}
    actual, expected = (step(m, x, under(how, partial(m, **options))) for m in (layer, twin))
    if name.endswith(("attention", "block")):  # the keys' bias has no gradient but noise
        kept = [0, 1, *(i + 2 for i, param in enumerate(layer.parameters()) if param.ndim == 2)]
        actual, expected = ([each[i] for i in kept] for each in (actual, expected))
    assert {type(each) for each in actual} == {torch.Tensor}
    assert_near(actual, expected, 0.15 if how else 0.01)  # the twin casts its parts as one


def test_only_the_innermost_block_counts(device):
    with te.fp8_model_init():
        with te.quantized_model_init(False):
            assert type(LINEAR().weight) is nn.Parameter
        assert_quantized(layer := LINEAR())
    assert type(LINEAR().weight) is nn.Parameter
    assert not hasattr(layer.weight, "get_high_precision_init_val")
    with pytest.raises(TypeError, match="recipe is"):
        quantized(how=CURRENT.native)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("name", ["current", "block", "nvfp4"])
def test_checkpoints_load_as_if_the_layer_had_been_built_from_them(device, name, assign):
    how = RECIPES[name]
    source, plain = pair(how=how)
    dequantized = {key: entry.clone() for key, entry in source.state_dict().items()}
    for state in plain.state_dict(), reloaded(source.state_dict()), dequantized:
        layer = quantized(partial(LINEAR, device="meta" if assign else None), how)
        layer.load_state_dict(state, assign=assign)
        assert_quantized(layer, 4 if name == "nvfp4" else 8)
        assert layer.weight.requires_grad
        assert_same(values(layer), values(source))


def test_new_values_are_rounded_once(device):
    method = partial(nn.init.trunc_normal_, std=0.1)
    source, plain = pair(make := partial(LINEAR, init_method=method))
    copied, assigned = quantized(), quantized()
    with torch.no_grad():
        copied.weight.copy_(plain.weight)
    assigned.weight.data = plain.weight.data
    deferred = quantized(partial(make, device="meta"), preserve_high_precision_init_val=True)
    deferred.to_empty(device=device)
    torch.manual_seed(1)
    deferred.reset_parameters()
    for layer in copied, assigned, deferred:
        assert_quantized(layer)
        assert_same(values(layer), values(source))
    assert_same(deferred.weight.get_high_precision_init_val(), plain.weight.detach().cpu())


def test_copies_and_moves_stay_quantized_and_trainable(device):
    layer, x = quantized(how=RECIPES["powers"]), normal(32, 64)
    expected, weight = step(layer, x), layer.weight
    weight.note = "kept"
    assert layer.float().weight is weight
    assert weight.grad.dtype == torch.float32
    for each in (
        layer.bfloat16().cpu().to(device),
        copy.deepcopy(layer),
        reloaded(layer, weights_only=False),
    ):
        assert_quantized(each)
        assert each.weight.recipe == RECIPES["powers"].native
        assert_same(step(each, x), expected)
    assert weight.note == "kept"
    assert type(weight.detach().float()) is torch.Tensor


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("name", ["delayed", "block"])
def test_training_with_masters_gives_the_bits_of_plain_weights(device, name, dtype):
    how, x, make = RECIPES[name], normal(32, 64).to(dtype), partial(LINEAR, params_dtype=dtype)
    layer, twin = pair(make, how, preserve_high_precision_init_val=True)
    adam = partial(te.optimizers.FusedAdam, lr=2e-4, weight_decay=0.1, master_weights=True)
    ours, theirs, weight = adam(layer.parameters()), adam(twin.parameters()), layer.weight
    ours.initialize_state(weight, store_param_remainders=False)
    assert_same(ours.get_unscaled_state(weight, "master_param"), weight.detach().float())
    ours.set_scaled_state(weight, "master_param", weight.get_high_precision_init_val().float())
    weight.clear_high_precision_init_val()
    assert weight.get_high_precision_init_val() is None

    before = values(layer)
    train(layer, ours, how, x, 2)
    resumed = adam(layer.parameters())
    resumed.load_state_dict(reloaded(ours.state_dict()))
    train(layer, resumed, how, x, 2)
    train(twin, theirs, how, x, 4)
    masters = (
        each.get_unscaled_state(m.weight, "master_param")
        for each, m in ((resumed, layer), (theirs, twin))
    )
    assert_same(*masters)
    assert_same(under(how, layer)(x), under(how, twin)(x))
    assert_quantized(layer)
    assert not torch.equal(before[0], values(layer)[0])


def adam_for(layer):
    return te.optimizers.FusedAdam(layer.parameters(), lr=1e-5, master_weights=True)


@pytest.mark.parametrize("write", ["load", "copy", "assign", "reset"])
def test_the_next_step_starts_from_values_that_were_written(device, write):
    layer, other, x = quantized(), quantized(), normal(32, 64).bfloat16()
    train(layer, optimizer := adam_for(layer), CURRENT, x, 1)
    optimizer.zero_grad()
    {
        "load": lambda: layer.load_state_dict(other.state_dict()),
        "copy": lambda: layer.weight.data.copy_(other.weight),
        "assign": lambda: setattr(layer.weight, "data", other.weight.detach().clone()),
        "reset": layer.reset_parameters,
    }[write]()
    written = values(layer)[0]
    train(layer, optimizer, CURRENT, x, 1)
    assert (values(layer)[0] - written).norm() < 0.01 * written.norm()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("name", ["current", "block-f32", "mxfp8", "nvfp4"])
def test_masters_outlast_weights_that_are_loaded_after_them(device, name, dtype):
    how, x, make = RECIPES[name], normal(32, 64).to(dtype), partial(LINEAR, params_dtype=dtype)
    layer, resumed = quantized(make, how), quantized(make, how)
    train(layer, theirs := adam_for(layer), how, x, 2)
    (ours := adam_for(resumed)).load_state_dict(reloaded(theirs.state_dict()))
    resumed.load_state_dict({key: x.clone() for key, x in layer.state_dict().items()})
    masters = []
    for each, optimizer in (layer, theirs), (resumed, ours):
        each.weight.grad, each.bias.grad = torch.ones_like(each.weight), None
        optimizer.step()
        masters.append(optimizer.get_unscaled_state(each.weight, "master_param"))
    assert_same(*masters)


def test_main_grad_gets_the_gradient(device):
    x, layers = normal(32, 64), pair(partial(LINEAR, fuse_wgrad_accumulation=True))
    for layer in layers:
        layer.weight.main_grad = torch.ones_like(layer.weight, dtype=torch.float32)
        step(layer, x, under(CURRENT, partial(layer, is_first_microbatch=True)))
    assert_same(*(layer.weight.main_grad for layer in layers))


def by_hand(params):
    weight = next(params)
    weight.detach().copy_(weight.data - 1e-3 * weight.grad.sign())


UPDATES = {
    "sgd": lambda params: torch.optim.SGD(params, 1e-3).step(),
    "foreach": lambda params: torch.optim.AdamW(params, foreach=True).step(),
    "fused": lambda params: torch.optim.AdamW(params, fused=True).step(),
    "ours": lambda params: tet.optim.AdamW(params).step(),
    "no-masters": lambda params: te.optimizers.FusedAdam(params).step(),
    "by-hand": by_hand,
    "flat": lambda params: nn.utils.vector_to_parameters(normal(65 * 96), params),
}


@pytest.mark.parametrize("name", UPDATES)
def test_an_update_that_rounding_would_undo_is_refused(device, name):
    layer = quantized(partial(LINEAR, params_dtype=torch.float32))
    step(layer, normal(32, 64).float())
    before = values(layer)
    with pytest.raises((RuntimeError, ValueError), match=r"FusedAdam\(master_weights=True\)"):
        UPDATES[name](layer.parameters())
    assert_same(values(layer), before)


def test_a_write_before_the_backward_pass_is_noticed(device):
    layer = quantized()
    y = under(CURRENT, layer)(normal(32, 64).requires_grad_())
    nn.init.normal_(layer.weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_its_checkpoint_does_not_make_a_frozen_weight_trainable(device):
    source = quantized()
    model = nn.Sequential(nn.Linear(64, 96, dtype=torch.bfloat16)).requires_grad_(False)
    tet.convert(model, frozen="fp8")
    model[0].load_state_dict(source.state_dict(), strict=False, assign=True)
    assert_same(model[0].weight.dequantize(), source.weight.dequantize())
    with pytest.raises(RuntimeError, match="cannot train"):
        model.requires_grad_()


def test_a_compiled_layer_follows_its_weights(device):
    (layer, _), (twin, _), x = pair(), pair(), normal(32, 64)
    step(layer, x, under(CURRENT, layer))
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    for each in compiled, twin:
        train(each, te.optimizers.FusedAdam(each.parameters(), master_weights=True), CURRENT, x, 2)
    assert_same(values(layer), values(twin))


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_ddp_trains_it_and_fsdp2_shards_it_only_if_it_is_frozen(device, process_group):
    from torch.distributed.fsdp import fully_shard

    layer, x = quantized(), normal(32, 64)
    expected = step(layer, x, under(CURRENT, layer))
    wrapped = nn.parallel.DistributedDataParallel(copy.deepcopy(layer))
    assert_same(step(wrapped, x, under(CURRENT, wrapped)), expected)
    mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (1,))  # the default is a GPU's
    frozen = fully_shard(copy.deepcopy(layer).requires_grad_(False), mesh=mesh)
    assert_same(step(frozen, x, under(CURRENT, frozen))[:2], expected[:2])
    with pytest.raises(RuntimeError, match="freeze the layers of quantized_model_init"):
        fully_shard(layer, mesh=mesh)(x)
