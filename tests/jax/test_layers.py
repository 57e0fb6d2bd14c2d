"""dense and mlp under each recipe, against the same layers in float32."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import te_rtc.jax as tej
from examples import jax_training
from te_rtc.interop.jax import callback
from tests.jax.checks import (
    DELAYED,
    RECIPES,
    assert_equal,
    assert_near,
    in_float32,
    normal,
    plain_layernorm,
    with_gradients,
)

on_cpu = pytest.mark.usefixtures("jax_on_cpu")
X, WEIGHT = normal(2, 25, 48, dtype=jnp.bfloat16), normal(48, 40)


def stack_of_layers(depth=2, width=128):
    return {
        "weights": (
            normal(depth, width, 2 * width, std=width**-0.5),
            normal(depth, width, width, std=width**-0.5),
        ),
        "biases": (normal(depth, 2 * width, std=0.1), normal(depth, width, std=0.1)),
        "gamma": 1 + normal(depth, width, seed=1, std=0.1),
        "beta": normal(depth, width, seed=2, std=0.1),
    }


def plain_mlp(x, weights, biases, gamma, beta):
    gate, up = jnp.split(plain_layernorm(x, gamma, beta) @ weights[0] + biases[0], 2, -1)
    return (jax.nn.silu(gate) * up) @ weights[1] + biases[1]


@with_gradients
def plain_stack(x, layers):
    return jax.lax.scan(lambda x, layer: (x + plain_mlp(x, **layer), None), x, layers)[0]


@pytest.mark.parametrize("recipe", [*RECIPES.values(), None], ids=[*RECIPES, "bf16"])
def test_a_scan_over_mlps(platform, recipe):
    x, layers = normal(2, 64, 128, dtype=jnp.bfloat16), stack_of_layers()
    state = tej.init_state(recipe, layers["weights"])

    def ours(x, layer):
        return x + tej.mlp(x, **layer[0], activation="swiglu", recipe=recipe, state=layer[1]), None

    step = with_gradients(lambda x, layers: jax.lax.scan(ours, x, (layers, state))[0])
    step(np.ones_like(x), layers)  # so that the next call replays, on other values
    y, grads = step(x, layers)
    assert jax.tree.map(lambda x: x.dtype, grads) == jax.tree.map(lambda x: x.dtype, (x, layers))
    assert_near((y, grads), in_float32(plain_stack, x, layers), 0.15 if recipe else 0.02)


@on_cpu
@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
def test_all_three_products_are_fp8(recipe):
    """Each is off by about a rounding of E4M3 or E5M2: not by more, and not by much less."""
    layer = partial(tej.dense, recipe=recipe, state=tej.init_state(recipe, WEIGHT), dtype="float32")
    got, want = with_gradients(layer)(X, WEIGHT), in_float32(with_gradients(jnp.matmul), X, WEIGHT)
    for ours, exact in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        ours, exact = np.float32(ours), np.float32(exact)
        assert 0.02 < np.linalg.norm(ours - exact) / np.linalg.norm(exact) < 0.08


@on_cpu
def test_backward_keeps_fp8():
    _, pull_back = jax.vjp(tej.dense, X, WEIGHT)
    assert {x.dtype.name for x in jax.tree.leaves(pull_back) if x.size > 1} == {"float8_e4m3fn"}


@on_cpu
@pytest.mark.parametrize("shape", [(48,), (0, 48)], ids=["vector", "no-tokens"])
def test_odd_inputs(shape):
    x, bias = normal(*shape), normal(40)
    want = with_gradients(lambda x, weight, bias: x @ weight + bias)(x, WEIGHT, bias)
    assert_near(with_gradients(tej.dense)(x, WEIGHT, bias), want, 0.1)


@on_cpu
def test_gradients_of_each_example():
    grad = jax.jit(jax.grad(lambda weight, x: (tej.dense(x, weight) ** 2).sum()))
    assert_equal(jax.vmap(grad, (None, 0))(WEIGHT, X), np.stack([grad(WEIGHT, x) for x in X]))


@on_cpu
def test_one_jitted_layer_differentiated_in_two_ways_and_rematerialized():
    def loss(layer, weight):
        return layer(layer(X, weight), weight).sum()  # the first input is a constant

    grads = [
        jax.jit(jax.grad(partial(loss, layer)))(normal(48, 48))
        for layer in (tej.dense, jax.jit(tej.dense), jax.checkpoint(tej.dense))
    ]
    assert_equal(grads[1:], grads[:1] * 2)


@on_cpu
def test_a_frozen_weight_costs_no_product_and_no_transposed_input(monkeypatch):
    calls, stage = [], callback.stage
    monkeypatch.setattr(callback, "stage", lambda *args: calls.append(args[0]) or stage(*args))
    step = jax.jit(jax.value_and_grad(lambda x: tej.dense(x, WEIGHT).sum()))
    _, got = step(X)
    assert sum("d" in call.outputs for call in calls) == 2
    transposed = [call.args["x"].shape for call in calls if "colwise_data" in call.outputs]
    assert transposed == [WEIGHT.shape]
    assert_equal(got, jax.grad(lambda x, weight: tej.dense(x, weight).sum(), (0, 1))(X, WEIGHT)[0])


@on_cpu
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: tej.dense(X, WEIGHT.T), ValueError, "the weight needs one that ends in 40"),
        (lambda: tej.dense(X, WEIGHT[None]), ValueError, "use a matrix"),
        (lambda: tej.dense(X, WEIGHT, recipe="fp8"), TypeError, "recipe is 'fp8'"),
        (lambda: tej.dense(X, WEIGHT, recipe=DELAYED), TypeError, "needs what init_state gives"),
        (lambda: tej.dense(X, WEIGHT, beta=normal(48)), ValueError, "beta is given without gamma"),
        (lambda: tej.dense(X, WEIGHT, dtype="int8"), TypeError, "dtype is int8"),
        (lambda: tej.mlp(X, WEIGHT), TypeError, "weights is a ndarray; use a pair"),
        (lambda: tej.mlp(X, [WEIGHT]), ValueError, "weights has length 1"),
        (lambda: tej.mlp(X, [WEIGHT, WEIGHT.T], activation=None), ValueError, "activation is None"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(call)


def test_the_example_learns(platform):
    losses = jax_training.train(steps=40)
    assert losses[-1] < losses[0] / 4
