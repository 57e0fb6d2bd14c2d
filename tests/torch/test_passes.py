"""A pass is one plan: traced once, free of repeated work, and the same however it is replayed."""

import copy
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import te_rtc as te
import te_rtc.torch as tet
from te_rtc.interop import dispatch
from te_rtc.interop.autodiff import Value
from te_rtc.ops.glue import add_rule
from te_rtc.runtime import graphs
from te_rtc.torch import passes as prepared
from te_rtc.torch import shared_input, transformer
from te_rtc.torch.structure import flatten
from te_rtc.trace import replay
from te_rtc.training.heads import reshaped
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
)


def forget():
    prepared._forwards.clear()
    prepared._backwards.clear()
    prepared.program_of.cache_clear()


def whole_layer(groups=None, recipe=CURRENT, **options):
    options |= {"params_dtype": torch.bfloat16, "recipe": recipe}
    return tet.TransformerLayer(WIDTH, 96, 4, groups, 1e-5, 0, 0, **options)


def tokens(step=0):
    return batch(step).view(12, 2, WIDTH).bfloat16().requires_grad_()


@every_recipe
def test_a_warm_pass_on_new_data_equals_a_first_one(recipe, device):
    def run(model, step):
        return passes(lambda: model(batch(step)), *model.parameters())

    run(model := small_model(recipe), 0)
    twin = copy.deepcopy(model)
    with mock.patch.object(dispatch, "_run", side_effect=AssertionError("traced again")):
        warm = run(model, 1)
    forget()
    assert_identical(warm, run(twin, 1))


@pytest.mark.parametrize("same_first", [False, True])
def test_one_tensor_under_two_names(same_first, device):
    x, other, gamma = batch(0), batch(1), batch(2)[0]
    forget()
    for residual in (x, other, x) if same_first else (other, x, other):
        _, summed = tet.functional.rmsnorm(x, gamma, residual=residual)
        assert_identical(summed, x + residual)


def test_a_new_layout_gets_a_plan_of_its_own(device):
    square = batch(0)[:, :24].contiguous()
    for x in square, square.T, square[:1].expand(24, 24):
        assert_identical(tet.functional.transpose(x), x.T)


def test_a_gradient_that_the_pass_reshapes_may_be_strided(device):
    def rule(x: Value):
        return add_rule(reshaped(x, (4, 2, 3)), reshaped(x, (4, 2, 3)))

    x, dy = torch.randn(24, requires_grad=True), torch.randn(2, 4, 3).transpose(0, 1)
    forward, addresses = prepared.prepare_forward(rule, flatten(((x,), None), []), (True,), [x])
    prepared.eager_function("rule")(forward, addresses, x).backward(dy)
    assert torch.equal(x.grad, 2 * dy.flatten())


def test_options_are_told_apart_by_type_and_not_by_how_they_print():
    x = batch(0)
    tet.functional.rmsnorm(x, x[0], zero_centered_gamma=True)
    with pytest.raises(TypeError, match="zero_centered_gamma is 1"):
        tet.functional.rmsnorm(x, x[0], zero_centered_gamma=1)
    scale = np.float16(0.1)
    assert_identical(tet.functional.softmax(x, scale=scale), te.softmax(x, scale=float(scale)))


def test_a_backward_pass_may_run_twice(device):
    layer, x = whole_layer(), tokens()
    y = layer(x).float().square().sum()
    first = torch.autograd.grad(y, [x, *layer.parameters()], retain_graph=True)
    assert_near(torch.autograd.grad(y, [x, *layer.parameters()])[:1], first[:1], 0.02)


@pytest.mark.parametrize("groups", [4, 2, 1])
@pytest.mark.parametrize("fused", ["split", "fused", "interleaved"])
@pytest.mark.parametrize("layout", ["sbhd", "bshd"])
def test_a_whole_layer_is_one_node_that_computes_what_its_parts_do(layout, fused, groups, device):
    options = {"fuse_qkv_params": fused != "split", "qkv_weight_interleaved": fused != "fused"}
    layer, x = whole_layer(groups, None, attn_input_format=layout, **options), tokens()
    y = layer(x)
    inputs = {type(node).__name__ for node, _ in y.grad_fn.next_functions}
    assert inputs == {"AccumulateGrad"}
    y, *grads = passes(partial(layer, x), x, *layer.parameters())
    layer.self_attention.proj.register_forward_hook(hook := mock.Mock(return_value=None))
    expected, *expected_grads = passes(partial(layer, x), x, *layer.parameters())
    assert hook.call_count == 1
    assert_identical(y, expected)
    for name, grad, other in zip(["x", *layer.state_dict()], grads, expected_grads, strict=True):
        if not name.endswith("key_bias"):  # which is zero but for rounding
            assert_near([grad], [other], 0.01)


@every_recipe
def test_a_long_batch_saves_no_copy_of_the_mlps_weights(recipe, device, monkeypatch):
    def run():
        sizes, layer = [], copy.deepcopy(original)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t) or t, lambda t: t):
            found = passes(partial(layer, tokens()), *layer.layernorm_mlp.parameters())
        return found, sum(t.nbytes for t in sizes if t.dtype == torch.uint8)

    original = whole_layer(recipe=recipe)
    expected, kept = run()
    monkeypatch.setattr(transformer, "_LONG_TOKENS", 24)
    found, less = run()
    assert_identical(found, expected)
    assert kept - less >= 2 * 96 * WIDTH


def calls_of(action):
    with mock.patch.object(replay, "run_reference", wraps=replay.run_reference) as run:
        action()
    return [call.args[0] for call in run.call_args_list]


def test_a_weight_in_parts_is_never_joined():
    layer, x = whole_layer(bias=False), tokens()
    with mock.patch.object(torch, "cat", side_effect=AssertionError):
        calls = calls_of(lambda: passes(partial(layer, x), *layer.parameters()))
    assert not [call for call in calls if "concat" in type(call.operator).__name__.lower()]


@pytest.mark.parametrize("recipe", [CURRENT, None], ids=["current", "none"])
@pytest.mark.parametrize("narrow", "ab")
def test_the_parts_of_a_weight_may_differ_in_dtype(narrow, recipe, device):
    mixed = tet.LayerNormLinear(WIDTH, 64, parameters_split={"a": 32, "b": 32}, recipe=recipe)
    weight = mixed.get_parameter(f"{narrow}_weight")
    weight.data = weight.data.bfloat16()
    wide = copy.deepcopy(mixed).float()
    y, *grads = passes(partial(wide, batch(0)), *wide.parameters())
    expected = [y, *(grad.to(p.dtype) for grad, p in zip(grads, mixed.parameters(), strict=True))]
    with tet.cached_weights(mixed):
        assert_identical(passes(partial(mixed, batch(0)), *mixed.parameters()), expected)


@pytest.mark.parametrize(
    ("needs_dx", "trains", "copies"), [(1, 1, 3), (0, 1, 2), (1, 0, 1), (0, 0, 0)]
)
def test_no_colwise_copy_is_made_for_a_gradient_that_nobody_needs(needs_dx, trains, copies):
    layer = tet.Linear(WIDTH, WIDTH).requires_grad_(bool(trains))
    layer.bias.requires_grad_()
    calls = calls_of(lambda: layer(batch(0).requires_grad_(bool(needs_dx))).sum().backward())
    assert sum("colwise_data" in call.outputs for call in calls) == copies


class Projections(nn.Module):
    def __init__(self, between=lambda x: x):
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj = (nn.Linear(WIDTH, n) for n in (WIDTH, 32, 32))
        self.between = between

    def forward(self, x):
        x = x.clone()
        q = self.q_proj(x)
        x = self.between(x)
        return torch.cat([q, self.k_proj(x), self.v_proj(x)], -1)


@every_recipe
@pytest.mark.parametrize(
    "between", [lambda x: x, torch.neg, torch.neg_], ids=["same", "new", "changed"]
)
def test_a_shared_cast_changes_no_result(between, recipe, device, monkeypatch):
    monkeypatch.setattr(shared_input, "_LEAST_ELEMENTS", 0)
    model, x = Projections(between), batch(0).requires_grad_()
    model.q_proj.requires_grad_(between is not torch.neg)
    apart = copy.deepcopy(model)
    tet.convert(model, recipe)
    for child in apart.children():
        tet.convert(child, recipe)
    found = [
        passes(partial(checkpoint, each, x, use_reentrant=False), x, each.k_proj.weight)
        for each in (copy.deepcopy(model), apart)
    ]
    assert_identical(*found)


def test_a_hook_that_writes_to_the_input_unseen_ends_the_sharing():
    tet.convert(model := Projections())
    model.k_proj.register_forward_pre_hook(lambda _, args: args[0].data.neg_() is None or None)
    x = batch(0)
    assert_identical(model(x)[:, -32:], model.v_proj(-x))


def test_projections_of_one_input_cast_it_once_and_keep_one_copy():
    tet.convert(model := Projections())
    kept, x = {}, torch.randn(2048, WIDTH)
    with (
        mock.patch.object(shared_input, "quantize", wraps=shared_input.quantize) as quantize,
        torch.autograd.graph.saved_tensors_hooks(lambda t: kept.setdefault(id(t), t), lambda t: t),
    ):
        calls = calls_of(lambda: model(x))
    assert quantize.call_count == 1
    assert not [call for call in calls if "x" in call.args and call.args["x"].shape == x.shape]
    assert x.numel() <= sum(tensor.nbytes for tensor in kept.values()) < 1.1 * x.numel()
    assert model.q_proj._shared_input._latest is None


def test_a_hook_that_changes_a_saved_tensor_is_refused():
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t[:-1], lambda t: t):
        y = tet.Linear(WIDTH, WIDTH)(batch(0))
    with pytest.raises(ValueError, match="a saved-tensor hook must give back what it got"):
        y.sum().backward()


@pytest.mark.parametrize(
    "moved",
    [lambda t: torch.cat([t[:1], t])[1:], lambda t: t.repeat_interleave(2)[::2]],
    ids=["misaligned", "strided"],
)
def test_a_hook_that_moves_the_saved_arena_off_its_plan_is_refused(moved):
    with torch.autograd.graph.saved_tensors_hooks(moved, lambda t: t):
        y = tet.Linear(WIDTH, WIDTH)(batch(0))
    with pytest.raises(ValueError, match="give it back contiguous, at a multiple of 16 bytes"):
        y.sum().backward()


def test_ever_new_token_counts_do_not_fill_the_hosts_memory(monkeypatch):
    forget()
    layer = tet.Linear(8, 8)
    for cache in prepared._forwards, prepared._backwards:
        monkeypatch.setattr(cache, "limit", 4)
    for rows in range(1, 12):
        layer(torch.ones(rows, 8)).sum().backward()
    assert len(prepared._forwards) == len(prepared._backwards) == 4


def steps(model, count=8):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(count):
        with torch.device("cuda"):
            x = batch(step)
        loss(model, x).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


@pytest.mark.gpu
@every_recipe
def test_graphs_compute_what_direct_launches_do(recipe, monkeypatch):
    model, before = small_model(recipe).cuda(), graphs.statistics()
    with torch.cuda.stream(torch.cuda.Stream()) if recipe is DELAYED else mock.MagicMock():
        torch.cuda.synchronize()
        replayed = steps(copy.deepcopy(model), 20)
        torch.cuda.synchronize()
    assert graphs.statistics().replayed >= before.replayed + 20
    forget()
    monkeypatch.setattr(graphs, "_DIRECT_RUNS", 1000)
    assert_identical(replayed, steps(model, 20))


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", [CURRENT, DELAYED], ids=["current", "delayed"])
def test_a_graph_outlives_the_allocations_that_it_was_captured_on(recipe):
    """The driver gives freed addresses out again. A large GEMM's graph also has memset nodes."""
    options = {"params_dtype": torch.bfloat16, "device": "cuda", "recipe": recipe}
    layer, found = tet.LayerNormMLP(2048, 4096, **options), []
    x = torch.randn(4096, 2048, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    before = graphs.statistics()
    for _ in range(12):
        found.append([t.cpu() for t in passes(partial(layer, x), x, layer.fc1_weight)])
        torch.cuda.empty_cache()
    assert graphs.statistics().replayed > before.replayed
    assert_identical(found[-1], found[-2])
    assert_near(found[-1], found[0], 0.01)


@pytest.mark.gpu
def test_threads_train_side_by_side():
    def run(model):
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(4):
                state = steps(model, 3)
                torch.cuda.synchronize()
        return state

    models = [small_model(DELAYED).cuda()]
    models += [copy.deepcopy(models[0]) for _ in range(3)]
    torch.cuda.synchronize()
    expected = run(models.pop())
    with ThreadPoolExecutor(3) as pool:
        for state in pool.map(run, models):
            assert_identical(state, expected)


@pytest.mark.gpu
def test_saved_tensors_may_wait_in_host_memory():
    model = nn.Sequential(small_model(DELAYED)).cuda()
    expected = steps(copy.deepcopy(model))
    with torch.autograd.graph.save_on_cpu(pin_memory=True):
        assert_identical(steps(model), expected)
