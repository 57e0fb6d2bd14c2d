"""A call with NumPy arguments, and ways to reach the arrays inside arguments and results."""

from dataclasses import dataclass, replace

import te_rtc as te
from tests.ops.arrays import PARTS


def mapped(function, value):
    """`value`, with `function` applied to each array in it."""
    match value:
        case dict():
            return {name: mapped(function, each) for name, each in value.items()}
        case tuple() if hasattr(value, "_fields"):
            return type(value)(**mapped(function, value._asdict()))
        case te.Quantized():
            parts = {name: getattr(value, name) for name in (*PARTS, "how")}
            return replace(value, **mapped(function, parts))
        case te.Delayed():
            return replace(value, scale=function(value.scale))
        case te.AttentionSaved():
            return replace(value, lse=function(value.lse), _arrays=mapped(function, value._arrays))
    return function(value) if hasattr(value, "ndim") else value


def arrays_in(value):
    found = []
    mapped(lambda array: found.append(array) or array, value)
    return found


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict
    error: float = 1e-5  # of the arithmetic, as a share of the largest result. 0 is bit for bit.
    terms: float = 0.0  # the size of what may cancel, which counts if the results are smaller

    def __call__(self, arguments):
        return getattr(te, self.name)(**arguments)

    def on(self, backend):
        return mapped(backend.put, self.arguments)

    def with_arguments(self, **changes):
        return replace(self, arguments=self.arguments | changes)
