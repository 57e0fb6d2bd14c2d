"""The layers under PyTorch's machinery: autocast, compile, graphs, recomputation, accumulation."""

import copy
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import te_rtc.torch as tet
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
    # The norm's and the activation's inputs in 16 bits, and the GEMMs' in 8.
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


def test_autocast_keeps_the_residual_in_float32(device):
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
    compiled = torch.compile(
        copy.deepcopy(layer), fullgraph=True, dynamic=True, backend="aot_eager"
    )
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


def saving(*names):
    kept = {getattr(torch.ops.te_rtc, name).default for name in names}

    def policy(context, operator, *args, **options):
        return CheckpointPolicy.MUST_SAVE if operator in kept else CheckpointPolicy.PREFER_RECOMPUTE

    return partial(create_selective_checkpoint_contexts, policy)


def test_a_layer_that_is_used_twice_is_recomputed_with_the_same_scales(device):
    def twice(model):
        return lambda x: model(3 * model(x))

    def recomputing(model):
        return twice(partial(checkpoint, model, use_reentrant=False))

    model = small_model(DELAYED)
    assert_identical(trained(model, recomputing), trained(model, twice))


def dropped(q, v):
    return tet.functional.attention(q, q, v, dropout=0.5)


RECOMPUTES = {
    "reentrant": lambda: partial(checkpoint, dropped, use_reentrant=True),
    "non-reentrant": lambda: partial(checkpoint, dropped, use_reentrant=False),
    "selective": lambda: partial(
        checkpoint, dropped, use_reentrant=False, context_fn=saving("attention")
    ),
    "compiled": lambda: torch.compile(dropped, fullgraph=True, backend="aot_eager"),
    "inductor's checkpoint": lambda: torch.compile(
        partial(checkpoint, dropped, use_reentrant=False), fullgraph=True
    ),
    "compiled checkpoint": lambda: torch.compile(
        partial(checkpoint, dropped, use_reentrant=False), fullgraph=True, backend="aot_eager"
    ),
}


def assert_one_mask(attend):
    """With v the identity, o is the dropped weights, and dv must be their transpose times do."""
    q = torch.zeros(1, 32, 1, 32, dtype=torch.bfloat16, requires_grad=True)
    v = torch.eye(32, dtype=torch.bfloat16)[None, :, None].requires_grad_()
    o = attend(q, v)
    o.backward(v.detach())
    assert 0.3 < (o == 0).float().mean() < 0.7
    assert_identical(v.grad[0, :, 0], o[0, :, 0].detach().T)
    return o == 0


@pytest.mark.parametrize("kind", RECOMPUTES)
def test_dropout_draws_one_mask_in_every_recompute(kind, device):
    torch.compiler.reset()
    assert_one_mask(RECOMPUTES[kind]())


@pytest.mark.parametrize(
    ("compiler", "budget"), [("aot_eager", 0.9), ("inductor", 0), ("inductor", 0.9)]
)
def test_dropout_draws_one_mask_under_a_memory_budget(compiler, budget, device):
    torch.compiler.reset()
    refused = pytest.raises(RuntimeError, match=r"activation_memory_budget needs 2\.11")
    outcome = nullcontext() if torch.__version__ >= (2, 11) else refused
    with torch._functorch.config.patch(activation_memory_budget=budget), outcome:
        assert_one_mask(torch.compile(dropped, fullgraph=True, backend=compiler))


@pytest.mark.gpu
def test_dropout_draws_anew_in_each_of_the_compilers_graphs():
    torch.compiler.reset()
    compiled, masks = torch.compile(dropped, fullgraph=True, mode="reduce-overhead"), set()
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        with torch.device("cuda"):
            masks.add(tuple(assert_one_mask(compiled).flatten().tolist()))
    assert len(masks) == 4


def test_two_compiled_calls_on_one_input_draw_two_masks():
    torch.compiler.reset()
    q = torch.ones(1, 32, 1, 32, dtype=torch.bfloat16, requires_grad=True)
    twice = torch.compile(lambda: (dropped(q, q), dropped(q, q)), backend="aot_eager")
    assert not torch.equal(*twice())


@pytest.mark.parametrize("strict", [False, True], ids=["non-strict", "strict"])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
@stateful_or_not
def test_an_exported_model_has_every_gradient(recipe, mode, strict):
    model, x = small_model(recipe)[1:], batch(0).requires_grad_()
    with mode():
        exported = torch.export.export(copy.deepcopy(model), (x.detach(),), strict=strict).module()
    assert_identical(*(passes(partial(m, x), x, *m.parameters()) for m in (exported, model)))


def test_a_decomposed_export_says_which_gradients_it_lacks():
    program = torch.export.export(tet.Linear(WIDTH, WIDTH), (batch(0),)).run_decompositions()
    y = program.module()(batch(0).requires_grad_())
    with pytest.raises(RuntimeError, match="traced for fewer gradients"):
        y.sum().backward()
