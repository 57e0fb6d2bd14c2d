"""Any `Rule` as a differentiable JAX function."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from te_rtc.core.quantizers import Array
from te_rtc.interop.kind import Arrays
from te_rtc.training import Rule


def apply(rule: Rule, **arrays: Array) -> Arrays:
    """The results of `rule`.

    Every gradient is asked for, and jit drops the work for those that nothing reads. JAX's
    `symbolic_zeros` would say which are needed, but it keeps one record of what a call saves, and
    a jitted layer may be differentiated in two ways at once.
    """
    inputs = _varying_alike({n: as_jax(n, x) for n, x in arrays.items()})
    types = {name: jax.typeof(x) for name, x in inputs.items()}
    wanted = {n: each.dtype for n, each in types.items() if jnp.issubdtype(each.dtype, jnp.inexact)}

    def backward(saved: Arrays, grads: Arrays) -> tuple[Arrays]:
        saved, grads = jax.tree.map(jnp.asarray, (saved, grads))  # constants come as NumPy's
        found = rule.backward(saved, grads, wanted)
        return ({n: _typed(found[n], types[n]) if n in found else None for n in types},)

    function = jax.custom_vjp(lambda inputs: rule.forward(inputs, {})[0])
    function.defvjp(lambda inputs: rule.forward(inputs, wanted), backward)
    results: Arrays = function(inputs)
    return results


def optional(**arrays: Array | None) -> Arrays:
    return {name: x for name, x in arrays.items() if x is not None}


def as_jax(name: str, x: object) -> Array:
    if not isinstance(x, jax.Array | np.ndarray):
        raise TypeError(f"{name} is a {type(x).__name__}; use a JAX array")
    return jnp.asarray(x)


def _varying_alike(arrays: Arrays) -> Arrays:
    """Inside shard_map, this sums the gradient of an array over the devices that share it."""
    varying = {name: jax.typeof(x).manual_axis_type.varying for name, x in arrays.items()}
    axes = frozenset().union(*varying.values())
    return {
        name: jax.lax.pcast(x, tuple(axes - varying[name]), to="varying")
        if axes != varying[name]
        else x
        for name, x in arrays.items()
    }


def _typed(grad: Array, like: Any) -> Array:
    """With its input's dtype and, on a mesh with explicit axes, its sharding."""
    grad = grad.astype(like.dtype)
    return jax.reshard(grad, like.sharding) if like.sharding.mesh.explicit_axes else grad
