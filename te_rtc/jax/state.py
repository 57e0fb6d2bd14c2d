"""The state of DelayedScaling, and how a step's amaxes reach it.

Only cotangents leave a backward pass, so the amaxes leave as the gradient of the state. But JAX
adds gradients up, over a scan, a vmap, devices and every use of a weight, and a sum of amaxes is
not their maximum. So an amax leaves as a count of one in a histogram, whose highest bin in use is
the same after any sum or mean.

A state and its gradient have the same keys, shapes and dtypes, so they are easily swapped. Their
values tell them apart, since only a gradient has scales of zero. But to raise for a value under
jit would make each step wait for the GPU. So a gradient's counts are also weakly typed, which shows
while tracing. Where arithmetic has removed that mark, the device puts the two back in order.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.core import Tracer

from te_rtc.core.quantizers import Array
from te_rtc.interop.kind import Arrays
from te_rtc.jax.adapter import Encoded
from te_rtc.training import DelayedScaling, Recipe
from te_rtc.training.linear import Scale
from te_rtc.training.recipes import DELAYED_ROLES, Role, require_recipe

# {version: {role: {"scale": [], "history": [steps], "counts": [bins]}}}, all float32.
# The version is a key, which any checkpoint keeps and which can be read while tracing.
State: TypeAlias = Mapping[str, Mapping[Role, Arrays]]

_PREFIX = "fp8_state_v"
_VERSION = f"{_PREFIX}1"

# Bin i is the float32 whose bits are i << _SHIFT, so each doubling has four. Amaxes round up.
_SHIFT = 21
_BINS = 1 << (31 - _SHIFT)


def init_state(recipe: Recipe | None, weights: Any) -> Any:
    """The pytree `weights`, with each array replaced by the scaling state of its GEMM.

    A stack of weights, [..., in, out], gets a stack of states, to scan or map beside it. Arrays
    with fewer axes get None, as do all under a recipe other than DelayedScaling.
    """
    require_recipe(recipe)

    def fresh(weight: Array) -> State | None:
        if not isinstance(recipe, DelayedScaling) or jnp.ndim(weight) < 2:
            return None
        stack = weight.shape[:-2]
        return {
            _VERSION: {
                role: {
                    "scale": jnp.ones(stack, jnp.float32),
                    "history": jnp.zeros((*stack, recipe.amax_history_len), jnp.float32),
                    "counts": jnp.zeros((*stack, _BINS), jnp.float32),
                }
                for role in DELAYED_ROLES
            }
        }

    return jax.tree.map(fresh, weights)


def update_state(recipe: Recipe | None, state: Any, grads: Any) -> Any:
    """The next step's state. `state` is a pytree of states, and `grads` the loss's gradient of it.

    `grads` may be a sum or a mean over microbatches or devices. A state that no layer has used is
    left as it is. Swapping the two raises ValueError or, where jit hides it, does no harm.
    """
    require_recipe(recipe)

    def advance(old: State, grad: State) -> State:
        if not isinstance(recipe, DelayedScaling):
            raise ValueError(f"recipe is {recipe}, but this is DelayedScaling's state")
        parts, seen = _opened(old, recipe), _opened(grad, recipe)
        if _is_gradient(parts["input"]):
            raise ValueError(
                "state is a state's gradient, whose scales are 0; "
                "use update_state(recipe, state, grads), in that order"
            )
        new = {r: _advance(recipe, r, *_in_order(parts[r], seen[r])) for r in DELAYED_ROLES}
        return {_VERSION: new}

    return jax.tree.map(advance, state, grads, is_leaf=lambda node: bool(_version_of(node)))


def _is_gradient(part: Arrays) -> bool:
    if jax.typeof(part["counts"]).weak_type:
        return True
    with jax.ensure_compile_time_eval():
        return not isinstance(part["scale"], Tracer) and bool((part["scale"] == 0).any())


def _in_order(first: Arrays, second: Arrays) -> tuple[Arrays, Array]:
    """The one that is the state, and the other's counts."""
    swapped = jnp.asarray(first["scale"] == 0)

    def pick(name: str, usual: Arrays, other: Arrays) -> Array:
        return jnp.where(
            swapped if name == "scale" else swapped[..., None], other[name], usual[name]
        )

    return {name: pick(name, first, second) for name in first}, pick("counts", second, first)


def _weakly_typed(_: None, counts: Array) -> tuple[Array]:
    weak = jnp.where(counts > 0, 1.0, 0.0)
    return (weak if weak.dtype == counts.dtype else counts,)  # in 64-bit mode it is a float64


_marking_gradient = jax.custom_vjp(lambda counts: counts)
_marking_gradient.defvjp(lambda counts: (counts, None), _weakly_typed)


def _advance(recipe: DelayedScaling, role: Role, old: Arrays, counts: Array) -> Arrays:
    highest = jnp.where(counts > 0, jnp.arange(_BINS, dtype=jnp.int32), 0).max(-1)
    amax = (highest << _SHIFT).view(jnp.float32)
    history = jnp.concatenate([amax[..., None], old["history"][..., 1:]], -1)
    update = jnp.vectorize(partial(recipe.update, role), signature="(steps),()->(steps),()")
    history, scale = update(history, old["scale"])
    return {"scale": scale, "history": history, "counts": old["counts"]}


def _counted(amax: Array) -> Array:
    rounded_up = (amax.view(jnp.int32) + (1 << _SHIFT) - 1) >> _SHIFT
    return (jnp.arange(_BINS, dtype=jnp.int32) == rounded_up).astype(jnp.float32)


def _version_of(node: object) -> str | None:
    keys = map(str, node) if isinstance(node, Mapping) else ()
    return next((key for key in keys if key.startswith(_PREFIX)), None)


def _opened(state: Any, recipe: DelayedScaling) -> Mapping[Role, Arrays]:
    version = _version_of(state)
    if version is None:
        raise TypeError(
            f"state is a {type(state).__name__}; DelayedScaling needs what init_state gives "
            "for one weight"
        )
    if version != _VERSION:
        raise ValueError(
            f"state has version {version}, and this te_rtc reads only {_VERSION}; "
            "use the te_rtc that saved it, or start again from init_state"
        )
    parts: Mapping[Role, Arrays] = state[version]
    if (steps := parts["input"]["history"].shape[-1]) != recipe.amax_history_len:
        raise ValueError(
            f"state has a history of {steps} steps, but amax_history_len is "
            f"{recipe.amax_history_len}; use the recipe that made it"
        )
    return parts


def scales_of(state: State | None, recipe: Recipe | None) -> list[Scale]:
    """The scales of one GEMM's input and gradient.

    Each amax becomes the cotangent of its counts.
    """
    if not isinstance(recipe, DelayedScaling):
        if state is not None:
            raise ValueError(f"state is given, but recipe is {recipe}, which has none; use None")
        return []
    parts = _opened(state, recipe)
    if stack := parts["input"]["scale"].shape:
        raise ValueError(f"state is a stack of shape {stack}; index it, or scan or map over it")
    counts: Any = {r: Encoded(_marking_gradient(parts[r]["counts"]), _counted) for r in parts}
    return [Scale(parts[role]["scale"], sink=counts[role]) for role in DELAYED_ROLES]
