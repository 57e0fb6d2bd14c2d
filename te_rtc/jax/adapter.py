"""Makes a differentiable JAX function of a rule.

The rule is traced as for PyTorch, but each call of a pass becomes a primitive of its own. XLA then
does for the whole step what a layout and a graph do for one pass, and can shard or map each call.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, wraps
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from te_rtc.core.quantizers import Array
from te_rtc.core.spec import Spec
from te_rtc.interop import dispatch
from te_rtc.interop.abstract import AbstractArray
from te_rtc.interop.kind import dtype_of
from te_rtc.trace.program import Pass, Program, Rule
from te_rtc.trace.signature import array_names


@dataclass(frozen=True)
class Encoded:
    """An input whose cotangent is `encode` of the gradient that the rule gives it."""

    array: Array
    encode: Callable[[Array], Array]


def differentiable(name: str, rule: Rule) -> Callable[..., Any]:
    """`rule`, with JAX arrays in place of its Values."""

    @wraps(rule, assigned=("__doc__",))
    def function(*args: Any, **options: Any) -> Any:
        return _apply(rule, args, options)

    function.__name__ = function.__qualname__ = name
    function.__module__ = "te_rtc.jax"  # where pickle finds a public one
    return function


def _apply(rule: Rule, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """Every gradient is asked for, and jit drops the work for those that nothing reads.

    JAX's `symbolic_zeros` would say which are needed, but it keeps one record of what a call saves,
    and a jitted layer may be differentiated in two ways at once.
    """
    leaves, tree = jax.tree.flatten((args, options))
    places = [i for i, x in enumerate(leaves) if isinstance(x, jax.Array | np.ndarray | Encoded)]

    def arguments(values: Sequence[Any]) -> Any:
        replaced = dict(zip(places, values, strict=True))
        return tree.unflatten(replaced.get(i, leaf) for i, leaf in enumerate(leaves))

    def flat_rule(*values: Any) -> Any:
        args, options = arguments(values)
        return rule(*args, **options)

    names = array_names(rule, arguments, len(places), "a {}; use a JAX array")
    given = [x if isinstance(x := leaves[i], Encoded) else Encoded(x, jnp.asarray) for i in places]
    inputs = _varying_alike([jnp.asarray(each.array) for each in given])
    types = [jax.typeof(x) for x in inputs]
    specs = [Spec(t.shape, dtype_of(n, t.dtype)) for n, t in zip(names, types, strict=True)]

    def trace(differentiates: bool) -> Program:
        floats = (jnp.issubdtype(each.dtype, jnp.inexact) for each in types)
        return Program(flat_rule, specs, [differentiates and is_float for is_float in floats])

    def forward(program: Program, inputs: Sequence[Array]) -> tuple[Any, list[Array]]:
        arrays = _run(program.forward, dict(zip(program.forward.inputs, inputs, strict=True)))
        results = tuple(arrays[y] for y in program.results)
        return results if program.returns_tuple else results[0], [
            arrays[x] for x in program.residuals
        ]

    def backward(residuals: list[Array], grads: Any) -> tuple[Array | None, ...]:
        program = differentiated()
        known = [*program.residuals, *program.backward.inputs[len(program.saved) :]]
        # Constants come as NumPy's, and so does the gradient of integers, which nothing reads.
        saved = jax.tree.leaves((residuals, grads))
        real = (x if jnp.result_type(x) == jax.dtypes.float0 else jnp.asarray(x) for x in saved)
        arrays = _run(program.backward, dict(zip(known, real, strict=True)))
        return tuple(
            grad and _typed(each.encode(grad.within(arrays[grad.root])), like)
            for grad, each, like in zip(program.gradients, given, types, strict=True)
        )

    differentiated = cache(lambda: trace(True))
    function = jax.custom_vjp(lambda *inputs: forward(trace(False), inputs)[0])
    function.defvjp(lambda *inputs: forward(differentiated(), inputs), backward)
    return function(*inputs)


def _run(traced: Pass, arrays: dict[AbstractArray, Array]) -> dict[AbstractArray, Array]:
    """Adds what the pass computes to `arrays`."""
    for call, abstract in traced.calls:
        args = {name: abstract[name].within(arrays[abstract[name].root]) for name in call.args}
        results = dispatch.run(call.operator, args)
        arrays.update((abstract[name], results[name]) for name in call.fresh)
    return arrays


def as_jax(name: str, x: object) -> Array:
    if not isinstance(x, jax.Array | np.ndarray):
        raise TypeError(f"{name} is a {type(x).__name__}; use a JAX array")
    return jnp.asarray(x)


def _varying_alike(arrays: list[Array]) -> list[Array]:
    """Inside shard_map, this sums the gradient of an array over the devices that share it."""
    varying = [jax.typeof(x).manual_axis_type.varying for x in arrays]
    axes = frozenset().union(*varying)
    return [
        jax.lax.pcast(x, tuple(axes - own), to="varying") if axes != own else x
        for x, own in zip(arrays, varying, strict=True)
    ]


def _typed(grad: Array, like: Any) -> Array:
    """The gradient with its input's dtype and, on a mesh with explicit axes, its sharding."""
    grad = grad.astype(like.dtype)
    return jax.reshard(grad, like.sharding) if like.sharding.mesh.explicit_axes else grad
