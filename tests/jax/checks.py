"""What the tests of te_rtc.jax share."""

import jax
import jax.numpy as jnp
import numpy as np

import te_rtc.jax as tej

DELAYED = tej.DelayedScaling(amax_history_len=4)
RECIPES = {
    "delayed": DELAYED,
    "current": tej.Float8CurrentScaling(),
    "block": tej.Float8BlockScaling(),
    "mxfp8": tej.MXFP8BlockScaling(),
}


def normal(*shape, seed=0, std=1.0, dtype=np.float32):
    return (std * np.random.default_rng([seed, *shape]).standard_normal(shape)).astype(dtype)


def mesh_of(kind="Auto", **sizes):
    types = (getattr(jax.sharding.AxisType, kind),) * len(sizes)
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), types, devices=jax.devices("cpu"))


def with_gradients(function):
    """Gives the results, and all the arguments' gradients for cotangents that are not uniform."""

    def both(*arguments):
        results, pull_back = jax.vjp(function, *arguments)
        cotangents = jax.tree.map(lambda y: normal(*y.shape, seed=9, dtype=y.dtype), results)
        return results, pull_back(cotangents)

    return jax.jit(both)


def in_float32(function, *arguments):
    """On the CPU, whatever the default device."""
    with jax.default_device(jax.devices("cpu")[0]):
        return function(*jax.tree.map(lambda x: x.astype(np.float32), arguments))


def plain_layernorm(x, gamma, beta):
    return (x - x.mean(-1, keepdims=True)) / jnp.sqrt(
        x.var(-1, keepdims=True) + 1e-5
    ) * gamma + beta


def assert_near(got, want, tolerance):
    """In each leaf, the error's norm is within `tolerance` of the leaf's."""

    def compare(path, got, want):
        got, want = (np.asarray(x).astype(np.float64) for x in (got, want))
        assert got.shape == want.shape, jax.tree_util.keystr(path)
        error, size = np.linalg.norm(got - want), np.linalg.norm(want)
        assert error <= tolerance * size, f"{jax.tree_util.keystr(path)}: {error:g} in {size:g}"

    jax.tree.map_with_path(compare, got, want)


def assert_equal(got, want):
    jax.tree.map(lambda *pair: np.testing.assert_array_equal(*pair, strict=True), got, want)
