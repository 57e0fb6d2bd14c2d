"""A call as JAX traces it. One primitive serves every operator."""

from collections.abc import Callable
from dataclasses import replace
from itertools import compress
from typing import Any, NoReturn

import jax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import ManualAxisType

from te_rtc.core.quantizers import Array
from te_rtc.interop.jax import mapping, private, sharding
from te_rtc.interop.kind import Call


class Staged:
    """A call as the primitive's parameter, which JAX hashes and prints."""

    def __init__(self, call: Call, name: str | None = None) -> None:
        def bind(*arrays: Array) -> Any:
            return _primitive.bind(*arrays, staged=self)

        self.call, self._name = call, name or type(call.operator).__name__
        bind.__name__ = self._name  # for profiles
        self.jitted = jax.jit(bind)

    def __repr__(self) -> str:
        return self._name


def _result_types(*args: Any, staged: Staged) -> list[Any]:
    """The results' types, with their sharding along explicit mesh axes and the axes along which
    they vary inside shard_map."""
    call = staged.call
    mesh = max((x.sharding.mesh for x in args), key=lambda mesh: len(mesh.axis_names))
    given = {
        name: [(axes,) if isinstance(axes, str) else tuple(axes or ()) for axes in x.sharding.spec]
        for name, x in zip(call.args, args, strict=True)
    }
    placement = sharding.Placement(call, [])
    if mesh.explicit_axes:
        placement = sharding.Placement.following(call, mesh, given)
    varying = frozenset().union(*(x.manual_axis_type.varying for x in args))
    return [
        ShapedArray(
            spec.shape,
            spec.dtype.numpy,
            sharding=placement.sharding(mesh, name),
            manual_axis_type=ManualAxisType(varying=varying),
        )
        for name, spec in call.outputs.items()
    ]


def _run_without_jit(*arrays: Array, staged: Staged) -> Any:
    with jax.disable_jit(False):
        return staged.jitted(*arrays)


def _refuse_gradient(*args: Any, staged: Staged) -> NoReturn:
    raise NotImplementedError(
        f"JAX cannot differentiate te_rtc's {staged}; use the function of te_rtc.jax, give it a "
        "rule with jax.custom_vjp, or put jax.lax.stop_gradient on its inputs"
    )


def _map(arrays: tuple[Array, ...], axes: tuple[int | None, ...], staged: Staged) -> Any:
    call = staged.call
    named = dict(zip(call.args, arrays, strict=True))
    mapped = {
        name: jax.numpy.moveaxis(named[name], axis, 0)
        for name, axis in zip(call.args, axes, strict=True)
        if axis is not None
    }
    named |= mapped
    call = mapping.call_on(mapping.Mapped(call.operator, tuple(mapped)), named, call.device)
    results = _primitive.bind(*named.values(), staged=Staged(call, repr(staged)))
    return results, [0] * len(results)


def _prune(used: list[bool], equation: Any) -> tuple[list[bool], Any]:
    staged, needed = equation.params["staged"], [any(used)] * len(equation.invars)
    if not any(used):
        return needed, None
    call = staged.call
    operator = mapping.pruned(call.operator, set(compress(call.outputs, used)))
    if operator == call.operator:
        return needed, equation
    smaller = replace(call, operator=operator, outputs=mapping.outputs_of(operator, call.args))
    results = dict(zip(call.outputs, equation.outvars, strict=True))
    return needed, equation.replace(
        outvars=[results[name] for name in smaller.outputs],
        params={"staged": Staged(smaller, repr(staged))},
    )


def _lower(context: Any, *values: Any, staged: Staged) -> Any:
    call = staged.call

    def whole(*arrays: Array) -> list[Array]:
        named = dict(zip(call.args, arrays, strict=True))
        return list(mapping.stage(call.operator, named, call.device).values())

    function: Callable[..., list[Array]] = whole
    if _divides(private.partitioning_mesh(context)) and sharding.usable_rules(call):
        function = sharding.partitioned(call)
    # From here on the sharding is XLA's business, and no longer part of the types.
    with sharding.no_mesh():
        return mlir.lower_fun(function)(private.without_shardings(context), *values)


def _divides(mesh: Any) -> bool:
    """Whether Shardy divides this code among several devices."""
    return bool(mesh is not None and mesh.size > 1 and jax.config.jax_use_shardy_partitioner)


_primitive = Primitive("te_rtc")
_primitive.multiple_results = True
_primitive.def_abstract_eval(_result_types)
_primitive.def_impl(_run_without_jit)
mlir.register_lowering(_primitive, _lower)
ad.primitive_jvps[_primitive] = _refuse_gradient
batching.primitive_batchers[_primitive] = _map
private.register_dead_code_rule(_primitive, _prune)
private.lower_with_devices(_primitive)
