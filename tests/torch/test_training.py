"""The layers under PyTorch's machinery: autocast, compile, graphs, recomputation, accumulation."""

import copy
from functools import partial
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import te_rtc.torch as tet
from te_rtc.training import dense
from tests.torch.steps import (
    CURRENT,
    DELAYED,
    WIDTH,
    assert_identical,
    assert_near,
    batch,
    every_recipe,
    loss,
    passes,
    small_model,
    train,
)

stateful_or_not = pytest.mark.parametrize("recipe", [DELAYED, CURRENT], ids=["delayed", "current"])


def trained(model, run, steps=3):
    """All the state of a copy of `model`, after some steps of `run(copy)`."""
    model = copy.deepcopy(model)
    train(run(model), torch.optim.SGD(model.parameters(), 0.5), range(steps))
    return model.state_dict()


def itself(model):
    return model


@every_recipe
def test_it_learns_as_without_fp8(recipe, device):
    losses = []
    for each in (None, recipe):
        torch.manual_seed(0)
        model = small_model(each)
        train(model, torch.optim.Adam(model.parameters(), 0.003), [0] * 10)
        losses.append(loss(model, batch(0)).item())
    assert losses[1] == pytest.approx(losses[0], rel=0.05)
    assert losses[1] < 0.8 * batch(0).square().mean()


@every_recipe
def test_the_backward_pass_keeps_fp8(recipe, device):
    def kept(layer):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes), itself):
            layer(x)
        return sum(sizes) / x.numel()

    x = torch.randn(2048, 128, dtype=torch.bfloat16, requires_grad=True)
    assert 1 < kept(tet.Linear(128, 128, recipe=recipe)) < 1.15
    assert kept(tet.Linear(128, 128, recipe=recipe).requires_grad_(False)) < 0.1
    # The norm's and the activation's inputs in 16 bits, and the products' in 8.
    assert 6 < kept(tet.LayerNormMLP(128, 128, recipe=recipe)) < 6.3


@pytest.mark.parametrize("recipe", [None, CURRENT], ids=["plain", "fp8"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast(dtype, recipe, device):
    model, x = small_model(recipe), batch(0).requires_grad_()

    def run(forward):
        return passes(lambda: forward(x), x, *model.parameters())

    y, *grads = actual = run(torch.autocast(device, dtype)(model.forward))
    assert (y.dtype, {grad.dtype for grad in grads}) == (dtype, {torch.float32})
    for layer in model[1:]:
        layer.recipe = None
    # Gradients pass three casts to E5M2, each off by 5%, and as many to E4M3.
    assert_near(actual, run(model), 0.15 if recipe else 0.02)


def test_autocast_keeps_the_residual_stream_in_float32(device):
    layer, x = tet.TransformerLayer(WIDTH, 96, 1, None, 1e-5, 0, 0), batch(0).view(12, 2, WIDTH)
    with torch.autocast(device, torch.bfloat16):
        y = layer(x)
    assert y.dtype == torch.float32
    assert_near([y - x], [layer(x) - x], 0.1)


@stateful_or_not
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_changes_nothing(reentrant, recipe, device):
    def recomputing(model):
        return lambda x: checkpoint(model[1:], model[0](x), use_reentrant=reentrant)

    model = small_model(recipe)
    assert_identical(trained(model, recomputing), trained(model, itself))


@every_recipe
def test_compiles_whole(recipe, device):
    def twice(model):
        return lambda x: checkpoint(model, model(x), use_reentrant=False)

    def compiled(model):
        return torch.compile(twice(model), fullgraph=True, backend="aot_eager")

    torch.compiler.reset()
    model = small_model(recipe)[1:]
    assert_identical(trained(model, compiled), trained(model, twice))


def test_one_graph_serves_every_length():
    torch.compiler.reset()
    layer = tet.TransformerLayer(WIDTH, 96, 2, fuse_qkv_params=True, recipe=DELAYED).eval()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (5, 7, 130):
        x = torch.randn(tokens, 3, WIDTH, requires_grad=True)
        with torch.compiler.set_stance("default" if tokens == 5 else "fail_on_recompile"):
            assert_identical(passes(partial(compiled, x), x), passes(partial(layer, x), x))


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_under_inductor(mode):
    torch.compiler.reset()
    with torch.device("cuda"):
        model = small_model(DELAYED)[1:]
        inputs = [batch(step) for step in range(5)]
    states = []
    for run in (itself, partial(torch.compile, fullgraph=True, mode=mode)):
        own = copy.deepcopy(model)
        forward, optimizer = run(own), torch.optim.SGD(own.parameters(), 0.5)
        for x in inputs:
            loss(forward, x).backward()
            optimizer.step()
            optimizer.zero_grad()
        states.append(own.state_dict())
    assert_identical(*states)


@pytest.mark.gpu
@every_recipe
def test_a_whole_step_replays_from_a_cuda_graph(recipe):
    def step():
        optimizer.zero_grad()
        loss(model, x).backward()
        optimizer.step()

    with torch.device("cuda"):
        model, x, inputs = small_model(recipe), batch(0), [batch(n) for n in range(1, 4)]
        expected = trained(model, itself, steps=4)
    optimizer, side = torch.optim.SGD(model.parameters(), 0.5), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side):
        step()
    for each in inputs:
        x.copy_(each)
        graph.replay()
    assert_identical(model.state_dict(), expected)


@every_recipe
def test_weights_are_cast_once_for_all_micro_batches(recipe, device):
    def accumulate():
        model.zero_grad()
        for step in range(3):
            loss(model, batch(step)).backward()
        return [parameter.grad for parameter in model.parameters()]

    model = small_model(recipe)
    expected = accumulate()
    with mock.patch.object(dense, "quantize", wraps=dense.quantize) as quantize:
        with tet.cached_weights(model):
            assert_identical(accumulate(), expected)
        weights = [call for call in quantize.call_args_list if len(call.args[0]) in (WIDTH, 96)]
    assert len(weights) == 3


def test_cached_weights_under_compile():
    torch.compiler.reset()
    model, x = small_model(CURRENT)[1:], batch(0)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for _ in range(2):
        model[1].weight.data *= 2
        expected = passes(partial(model, x), *model.parameters())
        with tet.cached_weights(model):
            assert_identical(passes(partial(compiled, x), *model.parameters()), expected)


@pytest.mark.parametrize("change", ["step", "load", "exit"])
def test_no_stale_weight_is_used(change):
    layer, x = tet.Linear(WIDTH, WIDTH), batch(0)
    with tet.cached_weights(layer):
        if change == "step":
            train(layer, torch.optim.SGD(layer.parameters(), 1), [0])
        elif change == "load":
            layer.load_state_dict(tet.Linear(WIDTH, WIDTH).state_dict())
        y = layer(x)
    if change == "exit":
        layer.weight.data.neg_()
        y = -y
    assert_identical(y, tet.functional.linear(x, layer.weight, layer.bias))
    assert_identical(y, layer(x))
