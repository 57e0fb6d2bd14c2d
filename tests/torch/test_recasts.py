"""A backward pass that casts an operand again saves less, and changes no bit."""

import pytest
import torch

import te_rtc.torch as tet
from te_rtc.core.dtypes import bfloat16
from te_rtc.core.gpu import ARCHITECTURES
from te_rtc.core.plan import Launch
from te_rtc.core.spec import ARENA_ALIGN, Spec
from te_rtc.torch.fp8_module import dense
from te_rtc.trace.layout import lay_out
from te_rtc.trace.program import Program
from te_rtc.training import layers
from te_rtc.training.linear import Linear
from tests.torch.steps import CURRENT, RECIPES, WIDTH, assert_identical, batch, passes

MODULES = {
    "linear": lambda recipe: tet.Linear(WIDTH, 32, recipe=recipe),
    "layernorm": lambda recipe: tet.LayerNormMLP(WIDTH, 96, recipe=recipe),
    "rmsnorm": lambda recipe: tet.LayerNormMLP(
        WIDTH, 96, recipe=recipe, normalization="RMSNorm", activation="swiglu"
    ),
}


def two_steps(name, recipe, **fields):
    """Results, gradients and the state of delayed scales, which the second step puts to use."""
    torch.manual_seed(0)
    module, found = MODULES[name](recipe).bfloat16(), []
    for step in range(2):
        x = batch(step).bfloat16().requires_grad_()
        plain = name == "linear"
        record = module._dense_record() if plain else module._normed_record(module.activation)
        record = record._replace(linears=[each._replace(**fields) for each in record.linears])
        results = dense(x, record, x.dtype, x if name == "rmsnorm" else None)
        y = results[0] if name == "rmsnorm" else results
        found += passes(lambda y=y: y, x, *module.parameters())
    return found + list(module.buffers())


@pytest.mark.parametrize("name", MODULES)
@pytest.mark.parametrize("recipe", [*RECIPES.values(), None], ids=[*RECIPES, "none"])
def test_no_bit_changes(recipe, name, device):
    recast = two_steps(name, recipe, recasts=True, recasts_input=True, transposes_gradient=True)
    assert_identical(recast, two_steps(name, recipe))


def mlp(recipe, **fields):
    """Of 512 tokens, 256 features and 1024 gated ones."""

    def rule(x, gamma, up, down):
        linears = tuple(Linear((weight,), (), recipe, **fields) for weight in (up, down))
        norm = layers.Norm(gamma, None, 1e-5, False)
        return layers.dense(x, layers.Dense(linears, norm, "swiglu"), bfloat16)

    shapes = (512, 256), (256,), (2048, 256), (256, 1024)
    return Program(rule, [Spec(shape, bfloat16) for shape in shapes], [True] * 4)


@pytest.mark.parametrize(("name", "amaxes"), [("current", 4), ("block", 0), ("none", 0)])
def test_only_the_activations_input_and_the_statistics_are_saved(name, amaxes):
    def saved_bytes(**fields):
        return mlp(RECIPES.get(name), recasts=True, **fields).forward.outputs[-1].spec.nbytes

    least = 512 * (2048 * 2 + 4) + amaxes * ARENA_ALIGN
    assert saved_bytes(recasts_input=True) == least
    assert saved_bytes() >= least + 512 * (256 + 1024)


def test_a_gradient_that_is_transposed_later_needs_less_scratch():
    def scratch_bytes(**fields):
        backward = mlp(CURRENT, recasts=True, recasts_input=True, **fields).backward
        return lay_out(backward, [{}] * len(backward.calls)).scratch_bytes

    assert scratch_bytes(transposes_gradient=True) < scratch_bytes()


def test_the_backward_pass_measures_only_the_gradients():
    backward = mlp(CURRENT, recasts=True, recasts_input=True).backward
    steps = [step for call, _ in backward.calls for step in call.plan(ARCHITECTURES[90]).steps]
    configs = [step.kernel.config for step in steps if isinstance(step, Launch)]
    assert sum(getattr(config, "amax", False) for config in configs) == 2
