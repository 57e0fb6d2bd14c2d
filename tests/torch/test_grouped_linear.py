"""GroupedLinear against a plain layer for each group, and `route` against transformers' routers."""

import copy
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import te_rtc.torch as tet
from te_rtc.torch.functional import route
from tests.float64_experts import ExpertsOracle
from tests.float64_layers import ON_CPU, ON_GPU, assert_match
from tests.torch.steps import CURRENT, DELAYED, RECIPES, assert_identical, assert_near, passes

SPLITS = [7, 0, 23]


def layer_of(recipe=CURRENT, outputs=40, groups=3, bias=True):
    layer = tet.GroupedLinear(groups, 24, outputs, bias, params_dtype=torch.bfloat16, recipe=recipe)
    for parameter in layer.parameters():
        parameter.data.normal_()
    return layer, torch.randn(30, 24).bfloat16().requires_grad_()


def run(layer, x, splits=SPLITS):
    return passes(lambda: layer(x, splits), x, *layer.parameters())


@pytest.mark.parametrize("outputs", [40, 128])
@pytest.mark.parametrize("recipe", [CURRENT, RECIPES["block"], None])
def test_against_float64(recipe, outputs, device):
    def wide(x):
        return x.detach().double().cpu().numpy()

    def stacked(parts):
        return {"w": np.stack(parts[::2]), "w_bias": np.stack(parts[1::2])}

    (layer, x), dy = layer_of(recipe, outputs), torch.randn(30, outputs).bfloat16()
    y = layer(x, SPLITS)
    dx, *grads = map(wide, torch.autograd.grad(y, [x, *layer.parameters()], dy))
    oracle = ExpertsOracle(recipe, stacked(list(map(wide, layer.parameters()))))
    oracle.grads, casts = {}, oracle._operands(wide(x), "input", "x")
    expected, backward = oracle.grouped(casts, "w", np.repeat(range(3), SPLITS))
    assert_match(
        {"y": wide(y), "x": dx, **stacked(grads)},
        {"y": expected, "x": backward(wide(dy)), **oracle.grads},
        ON_CPU if device == "cpu" else ON_GPU[1],
    )


@pytest.mark.parametrize("splits", [[30], SPLITS])
def test_a_batch_under_autocast_with_a_frozen_part(splits, device):
    layer, x = layer_of(None, groups=len(splits), bias=False)
    layer.float().weight0.requires_grad_(len(splits) == 1)
    x = x.detach().float().view(5, 6, 24).requires_grad_()
    leaves = [x, *(p for p in layer.parameters() if p.requires_grad)]
    with torch.autocast(device, torch.bfloat16):
        found = passes(lambda: layer(x, splits), *leaves)
    parts = map(F.linear, x.flatten(0, 1).split(splits), layer.parameters())
    expected = passes(lambda: torch.cat(list(parts)).view(5, 6, 40), *leaves)
    torch.testing.assert_close([each.float() for each in found], expected, atol=0.1, rtol=0.01)


def test_every_way_to_run_it_gives_the_same_bits(device):
    layer, x = layer_of()
    expected, splits = run(layer, x), torch.tensor(SPLITS)
    assert_identical(run(layer, x, splits), expected)
    assert_identical(run(pickle.loads(pickle.dumps(layer)), x), expected)
    with tet.cached_weights(layer):
        assert_identical(run(layer, x), expected)
    layer.compile(fullgraph=True, backend="aot_eager")
    for given in SPLITS, splits, torch.tensor([7, -5, 2**40]):
        assert_identical(run(layer, x, given), expected)
    assert not layer(x, torch.tensor([7, 0, 3]))[10:].any()


def test_transformer_engines_checkpoint_loads():
    layer, _ = layer_of(bias=False)
    stored = copy.deepcopy(layer.state_dict())
    assert list(stored) == ["weight0", "weight1", "weight2"]
    others = {"_extra_state": torch.empty(0)}
    (loaded := layer_of(bias=False)[0]).load_state_dict(stored | others)
    assert_identical(loaded.state_dict(), stored)


@pytest.mark.parametrize(
    ("action", "error", "words"),
    [
        (lambda layer, x: layer(x, [7, 23]), ValueError, "use 3 sizes"),
        (lambda layer, x: layer(x, [7, 0, 22]), ValueError, "sum to the 30 rows"),
        (lambda layer, x: layer(x, torch.tensor([8, -1, 23])), ValueError, "none negative"),
        (lambda layer, x: layer(x, [7.0, 0, 23]), TypeError, "a size in m_splits"),
        (lambda layer, x: layer(x, torch.ones(3)), TypeError, "use int32 or int64"),
        (lambda layer, x: layer(x[:, :8], SPLITS), ValueError, "ends in 24"),
        (lambda layer, x: tet.set_recipe(layer, DELAYED), ValueError, "is DelayedScaling"),
        (lambda layer, x: layer_of(RECIPES["mxfp8"]), ValueError, "is MXFP8BlockScaling"),
    ],
)
def test_bad_arguments(action, error, words):
    with pytest.raises(error, match=words):
        action(*layer_of())


ROUTERS = {
    "mixtral": {},
    "qwen3_moe": {"normalize": False},
    "gpt_oss": {},
    "deepseek_v3": {"score": "sigmoid", "scale": 2.5, "groups": 8, "top_groups": 4},
}


@pytest.mark.parametrize("kind", ROUTERS)
def test_route_is_the_models_router(kind, device):
    transformers = pytest.importorskip("transformers")
    models = pytest.importorskip(f"transformers.models.{kind}.modeling_{kind}")
    config = transformers.AutoConfig.for_model(kind, hidden_size=64)
    (router,) = (cls(config) for name, cls in vars(models).items() if name.endswith("Router"))
    for tensor in *router.parameters(), *router.buffers():
        tensor.data.normal_(std=0.1)
    x, bias = torch.randn(9, 64, requires_grad=True), next(router.buffers(), None)

    def spread(weights, index):
        return torch.zeros(9, len(router.weight)).scatter(1, index.long(), weights)

    def ours(function=route):
        k = config.num_experts_per_tok
        return spread(*function(router(x)[0], k, bias=bias, **ROUTERS[kind])[::-1])

    found = passes(ours, x)
    assert_near(found, passes(lambda: spread(*router(x)[1:]), x), 1e-5)
    if kind == "mixtral":
        compiled = torch.compile(route, fullgraph=True, backend="aot_eager")
        assert_identical(passes(lambda: ours(compiled), x), found)


@pytest.mark.gpu
def test_a_list_of_sizes_does_not_wait_for_the_gpu():
    with torch.device("cuda"):
        layer, x = layer_of()
    expected = layer(x, SPLITS)
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = layer(x, SPLITS)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(found, expected)
