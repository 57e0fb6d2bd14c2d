"""`inspect` on te_rtc's own layers: its figures, its advice, and what it must leave alone."""

import copy
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import te_rtc.torch as tet
import te_rtc.torch.functional as TF
import te_rtc.transformer_engine.pytorch as te_api
from te_rtc.transformer_engine.common import recipe as te_recipe

RECIPES = [
    tet.Float8CurrentScaling(),
    tet.DelayedScaling(),
    tet.Float8RowwiseScaling(),
    tet.Float8BlockScaling(),
    tet.MXFP8BlockScaling(),
    tet.NVFP4BlockScaling(),
]


def stack(recipe=RECIPES[0], width=64):
    layers = [tet.Linear(width, width, recipe=recipe) for _ in range(3)]
    return nn.Sequential(*layers).bfloat16()


def tokens(width=64):
    return torch.randn(48, width, dtype=torch.bfloat16)


def follow(report, model):
    exec(report.advice, {"tet": tet, "model": model})


def by_name(report):
    return {layer.name: layer for layer in report.layers}


def test_the_figures_are_those_of_the_layer_itself(device):
    layer, x, dy = tet.Linear(64, 32, bias=False).bfloat16(), tokens(), tokens(32)
    layer.weight.data[0, 0] = 3000
    (found,) = tet.inspect(layer, x.requires_grad_(), loss=lambda y: (y * dy).sum()).layers
    assert x.grad is None

    weight = layer.weight.detach().float()
    rounded = (weight * 448 / weight.max()).to(torch.float8_e4m3fn).float()
    assert found.w.flushed == pytest.approx(float((rounded == 0).float().mean()), abs=0.002)
    assert found.w.flushed > 0.03
    assert found.w.peak == pytest.approx(float(weight.max() / weight.abs().median()), rel=0.01)
    y, exact = layer(x).detach().float(), x.detach().float() @ weight.T
    of_columns = (y - exact).norm(dim=0) / exact.norm(dim=0)
    assert found.errors.y == pytest.approx(float(of_columns.median()), rel=0.05)
    assert found.errors.dw == pytest.approx(0.06, abs=0.01)  # E5M2 times E4M3
    assert found.x.clipped == found.dy.clipped == 0
    assert min(found.milliseconds, found.milliseconds_in_16_bits) > 0


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: type(recipe).__name__)
def test_planted_outliers_are_named_first_and_the_advice_mends_them(device, recipe):
    model, x = stack(recipe), tokens()
    report = tet.inspect(model, x)
    assert (len(report.layers), report.skip, report.block_scales) == (3, [], [])
    assert str(report).startswith("No weight or input has outliers.")

    model[1].weight.data[5, 7] = 3e4
    report = tet.inspect(model, x)
    assert str(report).startswith("Outliers start in 1: its weight")
    assert report.layers[0].name == "1"
    is_confined = isinstance(recipe, tet.MXFP8BlockScaling | tet.Float8RowwiseScaling)
    assert is_confined or "1" in report.skip + report.block_scales
    follow(report, model)
    assert not any(layer.advice for layer in tet.inspect(model, x).layers)


def test_a_huge_token_calls_for_block_scales(device):
    model, x = stack(tet.Float8CurrentScaling(fp8_attention=True), 128)[:1], tokens(128)
    x[3] *= 1e6
    report = tet.inspect(model.requires_grad_(False), x)
    assert "Outliers start in 0: its input" in str(report)
    assert "only the forward pass" in str(report)
    assert (report.skip, report.block_scales) == ([], ["0"])
    exact = nn.functional.linear(x, model[0].weight)[4:].float()

    def error():
        return (model(x)[4:] - model[0].bias - exact).norm() / exact.norm()

    assert error() > 0.5
    follow(report, model)
    assert error() < 0.05
    assert model[0].recipe == tet.Float8BlockScaling(fp8_attention=True)


def test_a_stale_delayed_scale_clips(device):
    layer, x = tet.Linear(64, 64, recipe=tet.DelayedScaling(refit=False)).bfloat16(), tokens()
    layer(x).sum().backward()
    (found,) = tet.inspect(layer, 8 * x).layers
    beyond = 8 * x.abs().float() > x.abs().max() * 17 / 16
    assert found.x.clipped == pytest.approx(float(beyond.float().mean()), abs=0.005)
    assert found.advice == "block scales"


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.norm, self.calls = stack(tet.DelayedScaling()), nn.BatchNorm1d(64), 0

    def forward(self, x):
        self.calls += 1
        noise = random.random() + np.random.rand() + self.calls
        return self.norm(nn.functional.dropout(self.layers(x * noise)).float()).pow(3).mean()


@pytest.mark.parametrize("fails", [False, True])
def test_training_goes_on_as_if_nothing_had_happened(device, fails):
    def train(model, between):
        torch.manual_seed(1), random.seed(1), np.random.seed(1)
        hooked = []
        model.layers[0].bias.register_post_accumulate_grad_hook(hooked.append)
        for _ in range(2):
            loss = model(tokens())
            between(model)  # between the two passes, and with gradients that accumulate
            loss.backward()
        grads = [p.grad for p in model.parameters()]
        return [torch.tensor([len(hooked)]), *grads, *model.buffers()]

    def inspect(model):
        if not fails:
            return tet.inspect(model, x)
        with pytest.raises(TypeError, match="loss returned str; use a tensor of one element"):
            return tet.inspect(model, x, loss=str)

    model, x = Noisy(), 100 * tokens()
    expected = train(copy.deepcopy(model), lambda model: None)
    assert all(map(torch.equal, train(model, inspect), expected))


def test_each_gemm_of_a_larger_layer_has_a_row(device):
    model = nn.Sequential(tet.TransformerLayer(64, 128, 2)).bfloat16()
    dict(model.named_parameters())["0.layernorm_mlp.fc2_weight"].data[0, 0] = 1e4
    report = tet.inspect(model, x := torch.randn(16, 2, 64, dtype=torch.bfloat16))
    weights = [name for name, p in model.named_parameters() if p.ndim == 2]
    assert by_name(report).keys() == {name.removesuffix(".weight") for name in weights}
    assert report.layers[0].name == "0.layernorm_mlp.fc2_weight"
    assert "0.layernorm_mlp" in report.skip
    follow(report, model)
    assert not tet.inspect(model, x).skip


def test_a_grouped_layer_in_float32_has_one_row(device):
    model = nn.ModuleDict({"layer": tet.GroupedLinear(3, 64, 32)})
    model.forward = model["layer"].forward
    (found,) = tet.inspect(model, (torch.randn(48, 64), [8, 0, 40])).layers
    assert (found.name, found.errors.dx, found.advice) == ("layer", None, None)
    assert 0.02 < found.errors.y < found.errors.dw < 0.08


class Odd(nn.Module):
    """Writes to a layer's input, calls one twice and one never, and has a bare weight."""

    def __init__(self):
        super().__init__()
        self.twice, self.never, self.once = stack()
        self.bare = nn.Parameter(self.once.weight.detach().clone())
        self.bare.data[0, 0] = 1e4

    def forward(self, *, x):
        x = self.twice(self.twice(x))
        y = self.once(x)
        x.mul_(0)
        return {"a": y, "b": [TF.linear(y, self.bare)]}


def test_layers_that_are_used_in_odd_ways():
    report = tet.inspect(Odd(), {"x": tokens()})
    assert by_name(report).keys() == {"twice", "once", "bare"}
    assert by_name(report)["once"].errors.y > 0.02
    assert "got no gradient: never." in str(report)
    assert '# "" gets its recipe from its caller' in report.advice


def test_transformer_engines_layers_keep_their_state_and_main_grad():
    layer = te_api.Linear(
        64, 64, fuse_wgrad_accumulation=True, params_dtype=torch.bfloat16, device="cpu"
    )
    layer.weight.main_grad = torch.ones(64, 64)
    layer.weight.data[0, 0] = 1e4
    with te_api.autocast(recipe=te_recipe.DelayedScaling()):
        report = tet.inspect(layer, tokens())
    assert "from autocast. Call it with no FP8." in report.advice
    assert (layer.recipe, layer.fp8_state, layer.fp8) == (None, None, False)
    assert layer.weight.main_grad.eq(1).all()


@pytest.mark.parametrize("wrap", [DistributedDataParallel, fully_shard, torch.compile])
def test_a_wrapped_model_gives_the_same_figures(process_group, wrap):
    def figures(model):
        report = tet.inspect(model, x, loss=lambda y: y.float().square().mean())
        return sorted((layer.name[-1], layer.errors) for layer in report.layers)

    model, x = stack(), tokens()
    expected = figures(model)
    if wrap is fully_shard:
        mesh = torch.distributed.init_device_mesh("cpu", (1,))
        for module in *model, model:
            fully_shard(module, mesh=mesh)
    else:
        model = wrap(model)
    assert figures(model) == figures(model) == expected
    assert all(p.grad is None for p in model.parameters())


def test_refusals():
    with pytest.raises(ValueError, match=r"first call te_rtc\.torch\.convert"):
        tet.inspect(nn.Linear(4, 4), torch.ones(4))
    with pytest.raises(TypeError, match="model is a str"):
        tet.inspect("llama", tokens())
    with pytest.raises(TypeError, match="loss is a Tensor; use a function"):
        tet.inspect(stack(), tokens(), loss=torch.ones(()))
    with (
        torch.inference_mode(),
        pytest.raises(RuntimeError, match=r"outside torch\.inference_mode"),
    ):
        tet.inspect(stack(), tokens())


@pytest.mark.gpu
def test_the_time_is_the_gpus_own():
    """Sixteen times the work shows, which it would not if the host's launches were timed."""

    def milliseconds(width):
        layer = tet.Linear(width, width, params_dtype=torch.bfloat16, device="cuda")
        x = torch.randn(4096, width, dtype=torch.bfloat16, device="cuda", requires_grad=True)
        (found,) = tet.inspect(layer, x).layers
        return found.milliseconds_in_16_bits

    assert 5 < milliseconds(4096) / milliseconds(1024) < 30


@pytest.mark.parametrize("how", ["tensor parallelism", "gathered in FP8"])
def test_shards_are_traced_back_to_their_layers(process_group, how):
    model, mesh = (
        nn.Sequential(*(nn.Linear(64, 64) for _ in "ab")).bfloat16(),
        torch.distributed.init_device_mesh("cpu", (1,)),
    )
    model[1].weight.data[0, 0] = 1e4
    tet.convert(model)
    if how == "tensor parallelism":
        parallelize_module(model, mesh, {"0": ColwiseParallel(), "1": RowwiseParallel()})
    else:
        tet.gather_in_fp8(fully_shard(model, mesh=mesh))
    report = tet.inspect(model, tokens())
    assert [layer.name for layer in report.layers] == ["1", "0"]
    assert report.skip == ["1"]
    assert report.layers[1].errors.dw == pytest.approx(0.06, abs=0.02)


@pytest.mark.parametrize(
    ("where", "found"),
    [("1.weight", "1: its weight"), ("0.bias", "1: its input"), ("2.bias", "2: its output's")],
)
def test_a_step_that_is_not_finite_is_not_called_healthy(device, where, found):
    model = stack()
    model.get_parameter(where).data.view(-1)[0] = torch.nan
    report = tet.inspect(model, tokens(), loss=lambda y: y.square().mean())
    assert str(report).startswith(f"NaNs or infinities first appear in {found}")
    assert report.layers[0].name == found[0]
    assert "No layer" not in str(report)
    assert [layer.errors.dw for layer in report.layers] == [None] * 3


def test_a_gradient_of_zeros_measures_no_backward_pass(device):
    report = tet.inspect(stack(), tokens(), loss=lambda y: 0 * y.sum())
    assert "Every gradient was zero" in str(report)
    assert all(layer.errors.y and layer.errors[1:] == (None, None) for layer in report.layers)


def test_an_output_of_the_users_own_class():
    def returning(field):
        model = stack()
        model.register_forward_hook(lambda *call: SimpleNamespace(**{field: call[2].square()}))
        return model

    report = tet.inspect(returning("loss"), tokens())
    assert len(report.notes) == 1
    assert all(layer.errors.dw for layer in report.layers)
    with pytest.raises(TypeError, match="returned a SimpleNamespace, in which inspect finds no"):
        tet.inspect(returning("logits"), tokens())
