"""Divides a call among the devices of a mesh.

Where the arguments are sharded as a rule allows, each device computes its piece, and only sums
and maxima cross devices. Along any other axis XLA gathers them first.
"""

import hashlib
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.custom_partitioning import (
    ArrayMapping,
    CompoundFactor,
    SdyShardingRule,
    custom_partitioning,
)
from jax.experimental.xla_metadata import set_xla_metadata

from te_rtc.core import dtypes
from te_rtc.core.formats import DelayedFormat, QuantFormat
from te_rtc.core.quantizers import Array
from te_rtc.core.sharding import ShardingRule
from te_rtc.interop.jax import mapping
from te_rtc.interop.kind import Arrays, Call
from te_rtc.ops.cast import Quantize
from te_rtc.ops.cast.stored import Stored
from te_rtc.ops.gemm import Gemm
from te_rtc.ops.norm import NormForward
from te_rtc.ops.update_scale import UpdateScale

MeshAxes: TypeAlias = tuple[str, ...]
Stage: TypeAlias = Callable[[Any, Arrays], Arrays]  # runs an operator on one device

_EXPONENT_BITS = 0x7F800000
_VERIFIED_IN_PLACE = {*Stored._fields, "mean", "rstd", "summed"}


def no_mesh() -> Any:
    """A context for tracing one device's code, whose types must not take the caller's mesh."""
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ()))


def usable_rules(call: Call) -> list[ShardingRule]:
    if not all(spec.size for spec in (*call.args.values(), *call.outputs.values())):
        return []
    found = mapping.rules_of(call.operator, call.args)
    return [rule for rule in found if not rule.new_axis and rule.pieces > 1]


@dataclass(frozen=True)
class Placement:
    """The rules that are applied, each with the mesh axes that its pieces go along."""

    call: Call
    applied: list[tuple[ShardingRule, MeshAxes]]

    @staticmethod
    def following(call: Call, mesh: Any, given: Mapping[str, list[MeshAxes]]) -> "Placement":
        """`given` has the mesh axes along each axis of each argument. Earlier ones prevail."""
        applied: list[tuple[ShardingRule, MeshAxes]] = []
        for rule in usable_rules(call):
            taken = {name for _, names in applied for name in names}
            for along in (given[name][axis] for name, axis in rule.axes.items() if name in given):
                free = tuple(name for name in along if name not in taken)
                if free and rule.pieces % math.prod(mesh.shape[n] for n in free) == 0:
                    applied.append((rule, free))
                    break
        return Placement(call, applied)

    def sharding(self, mesh: Any, name: str) -> Any:
        along = {rule.axes[name]: names for rule, names in self.applied if name in rule.axes}
        ndim = {**self.call.args, **self.call.outputs}[name].ndim
        return jax.NamedSharding(mesh, jax.P(*map(along.get, range(ndim))))

    def compute(self, stage: Stage, arrays: Arrays) -> Arrays:
        """One device's share of the results, from its share of the arguments."""
        operator, outputs = self.call.operator, self.call.outputs
        if isinstance(operator, Gemm) and self._across("d"):
            operator = replace(operator, dtype=dtypes.float32)  # so that d is rounded once
        for rule, names in self.applied:
            for name in rule.addends:
                arrays[name] = jnp.where(jax.lax.axis_index(names) == 0, arrays[name], 0)
        if across := self._across("amax"):
            results = _with_one_scale(stage, operator, arrays, across)
        else:
            results = stage(operator, arrays)
        for name in outputs:
            if across := tuple(
                n for rule, names in self.applied if name in rule.sums for n in names
            ):
                results[name] = jax.lax.psum(results[name].astype(jnp.float32), across)
        return {name: results[name].astype(spec.dtype.numpy) for name, spec in outputs.items()}

    def _across(self, output: str) -> MeshAxes:
        """The mesh axes along which every device has a whole `output`, of its own piece."""
        if output not in self.call.outputs:
            return ()
        return tuple(n for rule, names in self.applied if output not in rule.axes for n in names)


def _with_one_scale(stage: Stage, operator: Any, arrays: Arrays, across: MeshAxes) -> Arrays:
    """A quantizing operator whose amax, and so whose current scale, is that of all the pieces."""
    how: QuantFormat = operator.format
    if not (how.takes_scale or how.measures_first):  # no byte depends on the amax
        results = stage(operator, arrays)
        return results | {"amax": jax.lax.pmax(results["amax"], across)}
    delayed = replace(operator, format=DelayedFormat.of(how.dtype, how.layout))
    if how.takes_scale:
        results = stage(delayed, arrays)
        amax = jax.lax.pmax(results["amax"], across)
        if how.window:  # verifies the scale in place, so values are read again only if it misses
            kept = {name: x for name, x in results.items() if name in _VERIFIED_IN_PLACE}
            verified = stage(operator, arrays | kept | {"whole_amax": amax})
            results |= {name: verified[name] for name in kept}
        return results | {"amax": amax}
    if isinstance(operator, NormForward):  # it rounds y before a current cast, but not a delayed
        plain = stage(replace(operator, format=None), arrays)
        return plain | _with_one_scale(stage, Quantize(how), {"x": plain["data"]}, across)
    one = {"scale": jnp.ones(1, jnp.float32)}
    amax = _with_one_scale(stage, delayed, arrays | one, across)["amax"]
    history = {"history": jnp.maximum(amax, how.epsilon) if how.epsilon else amax}
    scale = stage(UpdateScale(how.dtype), history | one)["new_scale"]
    if how.power_of_two:
        scale = (scale.view(jnp.uint32) & _EXPONENT_BITS).view(jnp.float32)
    results = stage(delayed, arrays | {"scale": scale}) | {"amax": amax}
    if how.keeps_nonfinite:
        for name in results.keys() & {"scale_inv", "colwise_scale_inv"}:
            results[name] = jnp.where(jnp.isinf(amax), jnp.nan, results[name])
    return results


def partitioned(call: Call) -> Callable[..., list[Array]]:
    """`call` as a function that XLA divides, once it has settled the arguments' shardings."""
    stage = partial(mapping.stage, device=call.device)

    def compute(placement: Placement, *arrays: Array) -> list[Array]:
        named = dict(zip(call.args, arrays, strict=True))
        with no_mesh():
            return list(placement.compute(stage, named).values())

    def partition(mesh: Any, args: tuple[Any, ...], results: Any) -> tuple[Any, ...]:
        given = {name: _mesh_axes(mesh, x) for name, x in zip(call.args, args, strict=True)}
        placement = Placement.following(call, mesh, given)
        sharding = partial(placement.sharding, mesh)
        shardings = list(map(sharding, call.outputs)), tuple(map(sharding, call.args))
        return mesh, partial(compute, placement), *shardings

    function = custom_partitioning(lambda *arrays: compute(Placement(call, []), *arrays))
    function.def_partition(partition, decode_shardings=False, sharding_rule=_shardy_rule(call))

    def labelled(*arrays: Array) -> list[Array]:
        """The module would not say what is computed, and JAX's cache takes its text for a key."""
        what = repr((call.operator, list(call.args), list(call.outputs)))
        with set_xla_metadata(te_rtc=f"call_{hashlib.sha256(what.encode()).hexdigest()}"):
            return list(function(*arrays))

    return labelled


def _mesh_axes(mesh: Any, x: Any) -> list[MeshAxes]:
    """The mesh axes along each axis of x, found by taking a step along each.

    JAX's own decoding raises for a sharding that splits a mesh axis, as one after a reshape may.
    Here that only gives a near miss, to which XLA reshards.
    """
    slices = x.sharding.devices_indices_map((mesh.size,) * x.ndim)
    steps: list[list[tuple[int, str]]] = [[] for _ in x.shape]
    for name, index in zip(mesh.axis_names, np.eye(mesh.devices.ndim, dtype=int), strict=True):
        if mesh.shape[name] > 1:
            for axis, part in enumerate(slices[mesh.devices[tuple(index)]]):
                if part.start:
                    steps[axis].append((part.start, name))
    return [tuple(name for _, name in sorted(found, reverse=True)) for found in steps]


def _shardy_rule(call: Call) -> Any:
    """Tells XLA which axes go together: each rule is a factor that leads all of its axes."""
    specs, sizes = {**call.args, **call.outputs}, {}
    factors = {
        name: [f"array{i}_{axis}" for axis in range(spec.ndim)]
        for i, (name, spec) in enumerate(specs.items())
    }
    for i, rule in enumerate(usable_rules(call)):
        shared, pieces = f"rule{i}", rule.pieces
        rests = {name: specs[name].shape[axis] // pieces for name, axis in rule.axes.items()}
        if 1 not in rests.values():  # Shardy wants just the sizes that no axis gives
            sizes[shared] = pieces
        for name, axis in rule.axes.items():
            own = factors[name][axis]
            factors[name][axis] = shared if rests[name] == 1 else CompoundFactor(shared, own)
            if rests[name] > 1:
                sizes[own] = rests[name]
    mappings = (tuple(ArrayMapping(*factors[n]) for n in ns) for ns in (call.args, call.outputs))
    return SdyShardingRule(*mappings, **sizes)
