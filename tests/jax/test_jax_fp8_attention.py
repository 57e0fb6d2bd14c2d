"""FP8 attention under JAX's transformations, and in Flax."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import te_rtc.jax as tej
from tests.jax.checks import mesh_of

in_fp8 = partial(tej.attention, causal="top_left", fp8=True)


def inputs(*batch):
    values = np.random.default_rng(0).standard_normal((4, *batch, 130, 2, 32))
    return [jnp.asarray(x, jnp.bfloat16) for x in values]


def both_passes(attend):
    def run(q, k, v, do):
        o, backward = jax.vjp(attend, q, k, v)
        return o, *backward(do)

    return jax.jit(run)


def errors(got, expected):
    pairs = (np.asarray(pair, "float32") for pair in zip(got, expected, strict=True))
    return [np.linalg.norm(x - y) / np.linalg.norm(y) for x, y in pairs]


def test_it_is_attention_and_maps(platform):
    stacked = inputs(2, 1)
    flat = [x[:, 0] for x in stacked]
    got = both_passes(in_fp8)(*flat)
    found = errors(got, both_passes(partial(in_fp8, fp8=False))(*flat))
    assert 0.01 < min(found) <= max(found) < 0.13
    mapped = jax.vmap(both_passes(in_fp8))(*stacked)
    assert max(errors([x[:, 0] for x in mapped], got)) < 2e-3


@pytest.mark.usefixtures("jax_on_cpu")
def test_it_shards_along_the_batch_and_the_heads():
    whole, step = inputs(2), both_passes(in_fp8)
    mesh = mesh_of(batch=2, heads=2)
    sharded = jax.device_put(whole, jax.NamedSharding(mesh, jax.P("batch", None, "heads")))
    assert "all-gather" not in step.lower(*sharded).compile().as_text()
    assert max(errors(step(*sharded), step(*whole))) == 0


def test_lse_and_its_gradient_with_an_offset_on_the_keys(platform):
    q, k, v, do = inputs(2, 1)

    def run(fp8, q, k, v, do):
        (o, lse), backward = jax.vjp(partial(in_fp8, fp8=fp8, return_lse=True), q, k, v)
        return o, lse, *backward((do, do[..., 0].swapaxes(1, 2).astype(lse.dtype)))

    got, expected = (jax.vmap(partial(run, fp8))(q, k + 20, v, do) for fp8 in (True, False))
    o, lse, *gradients = errors(got, expected)
    assert lse < 0.005
    assert max(o, *gradients) < 0.1


def test_flax(platform):
    pytest.importorskip("flax")
    from te_rtc.jax import flax

    arrays = inputs(1)
    expected = both_passes(in_fp8)(*arrays)
    layer = flax.DotProductAttention(32, 2, recipe=tej.Float8CurrentScaling(fp8_attention=True))
    assert max(errors(both_passes(partial(layer.apply, {}))(*arrays), expected)) < 2e-3
    hook = partial(flax.attention_fn, fp8=True, is_causal=True, deterministic=True)
    forward, *gradients = errors(both_passes(hook)(*arrays), expected)
    assert forward == 0
    assert max(gradients) < 0.1
