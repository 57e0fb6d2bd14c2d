"""The axes that vmap adds to a call.

They stay leading axes of its arrays until it is lowered, so that each can still be divided among
devices. Then an axis is folded into the rows or the batch, if a sharding rule says that this
changes no result, and is otherwise looped over.
"""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp

from te_rtc.core import flat
from te_rtc.core.quantizers import Array
from te_rtc.core.sharding import ShardingRule
from te_rtc.core.spec import Shape, Spec, Specs
from te_rtc.interop.jax import custom_call
from te_rtc.interop.kind import Arrays, Call, Device, dtype_of


@dataclass(frozen=True)
class Mapped:
    """`operator` for each example. The arrays in `names` and all results have a leading axis."""

    operator: Any
    names: tuple[str, ...]

    def example(self, args: Specs) -> Specs:
        return {
            name: replace(spec, shape=spec.shape[1:]) if name in self.names else spec
            for name, spec in args.items()
        }


def outputs_of(operator: Any, args: Specs) -> Specs:
    """The specs of the results of an operator, which may be a `Mapped` one."""
    if not isinstance(operator, Mapped):
        return flat.outputs(operator, args)
    count = args[operator.names[0]].shape[0]
    outputs = outputs_of(operator.operator, operator.example(args))
    return {name: Spec((count, *spec.shape), spec.dtype) for name, spec in outputs.items()}


def rules_of(operator: Any, args: Specs) -> list[ShardingRule]:
    """The sharding rules of an operator, mapped or not."""
    if not isinstance(operator, Mapped):
        return flat.sharding_rules(operator, args)
    outputs = outputs_of(operator, args)
    leading = dict.fromkeys((*operator.names, *outputs), 0)
    return [ShardingRule(leading, args[operator.names[0]].shape[0])] + [
        replace(rule, axes={name: axis + (name in leading) for name, axis in rule.axes.items()})
        for rule in rules_of(operator.operator, operator.example(args))
        if outputs.keys() <= rule.axes.keys() and not rule.new_axis
    ]


def pruned(operator: Any, read: set[str]) -> Any:
    """An operator, mapped or not, that may skip the results whose names are not in `read`."""
    if not isinstance(operator, Mapped):
        return flat.pruned(operator, read)
    return replace(operator, operator=pruned(operator.operator, read))


def call_on(operator: Any, arrays: Arrays, device: Device) -> Call:
    args = {name: Spec(x.shape, dtype_of(name, x.dtype)) for name, x in arrays.items()}
    return Call(operator, args, outputs_of(operator, args), device)


def stage(operator: Any, arrays: Arrays, device: Device) -> Arrays:
    """The results of an operator, mapped or not, on one device."""
    call = call_on(operator, arrays, device)
    if not isinstance(operator, Mapped):
        return custom_call.stage(call, arrays)

    def inner(changed: Arrays) -> Arrays:
        return stage(operator.operator, arrays | changed, device)

    count, example = len(arrays[operator.names[0]]), operator.example(call.args)
    for rule in rules_of(operator.operator, example):
        if {*operator.names, *call.outputs} <= rule.axes.keys():
            divided = {name: x for name, x in arrays.items() if name in rule.axes}
            for name in divided.keys() - operator.names:
                divided[name] = jnp.broadcast_to(divided[name], (count, *divided[name].shape))
            folded = inner({name: _fold(x, rule, rule.axes[name]) for name, x in divided.items()})
            return {n: _unfold(folded[n], rule.axes[n], s.shape) for n, s in call.outputs.items()}
    results = jax.lax.map(inner, {name: arrays[name] for name in operator.names})
    return {name: results[name] for name in call.outputs}


def _fold(x: Array, rule: ShardingRule, axis: int) -> Array:
    """The examples end to end along `axis`."""
    moved, (count, *shape) = jnp.moveaxis(x, 0, axis), x.shape
    if rule.new_axis:
        return moved
    shape[axis] *= count
    return moved.reshape(shape)


def _unfold(x: Array, axis: int, shape: Shape) -> Array:
    count, *own = shape
    return jnp.moveaxis(x.reshape(*own[:axis], count, *own[axis:]), axis, 0)
