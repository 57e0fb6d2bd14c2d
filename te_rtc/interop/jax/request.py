"""A call as JSON, which a custom call carries so that it means the same in any process.

Exported programs store the names of operators, formats, their fields and their arrays. So a new
field needs a default, and any other change needs a new version that still reads this one.
Reading makes only operators, formats and the types that their fields name, and runs no other code.
"""

import dataclasses
import json
import pkgutil
from enum import Enum
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple, get_args

import numpy as np

from te_rtc.core import flat
from te_rtc.core.dtypes import DType, as_dtype
from te_rtc.core.formats import QuantFormat
from te_rtc.core.operator import Operator
from te_rtc.core.spec import Spec, Specs
from te_rtc.interop.kind import Call

VERSION = 1

_written: dict[str, Any] = {}  # by name, the classes that this process has written


class Request(NamedTuple):
    """The operands are the arguments, and the results are the outputs and then the scratch.

    An array with no elements has no buffer, nor has a scratch of no bytes.
    """

    call: Call
    scratch_bytes: int


def write(request: Request) -> str:
    call = request.call
    fields = {
        "version": VERSION,
        "operator": _write_option(call.operator),
        "args": _write_specs(call.args),
        "outputs": _write_specs(call.outputs),
        "scratch_bytes": request.scratch_bytes,
    }
    return json.dumps(fields, separators=(",", ":"))


def read(text: str | bytes) -> Request:
    """Parses and checks a request. Its call has no device, since XLA chooses that at run time."""
    fields = json.loads(text)
    if fields["version"] != VERSION:
        raise ValueError(
            f"this program's calls have version {fields['version']}, and this te_rtc reads only "
            f"{VERSION}; use the te_rtc that exported it, or export it again"
        )
    operator = _read_option(fields["operator"])
    args, outputs = _read_specs(fields["args"]), _read_specs(fields["outputs"])
    if (found := flat.outputs(operator, args)) != outputs:
        raise ValueError(
            f"this program expects {_write_specs(outputs)} of {type(operator).__name__}, which "
            f"gives {_write_specs(found)}; use the te_rtc that exported it, or export it again"
        )
    return Request(Call(operator, args, outputs, None), fields["scratch_bytes"])


def _write_specs(specs: Specs) -> dict[str, Any]:
    return {name: [spec.dtype.name, *map(int, spec.shape)] for name, spec in specs.items()}


def _read_specs(specs: dict[str, Any]) -> Specs:
    return {name: Spec(tuple(shape), as_dtype(dtype)) for name, (dtype, *shape) in specs.items()}


def _write_option(option: Any) -> Any:
    cls = type(option)
    if _is_named(cls):
        _written[name := _name_of(cls)] = cls
        if isinstance(option, Enum):
            return {name: option.name}
        return {name: {field: _write_option(getattr(option, field)) for field in _fields(cls)}}
    if isinstance(option, np.generic):
        return option.item()
    if option is None or isinstance(option, int | float | str):
        return option
    if isinstance(option, tuple):
        return list(map(_write_option, option))
    return {"dtype": as_dtype(option, "an operator's option").name}


def _read_option(option: Any) -> Any:
    if isinstance(option, list):
        return tuple(map(_read_option, option))
    if not isinstance(option, dict):
        return option
    ((name, content),) = option.items()
    if name == "dtype":
        return as_dtype(content)
    cls = _written.get(name) or {_name_of(cls): cls for cls in own_classes()}.get(name)
    if cls is None:
        raise ValueError(f"this program uses {name}, which this te_rtc lacks; use a newer one")
    if issubclass(cls, Enum):
        return cls[content]
    make = cls.of if issubclass(cls, QuantFormat) else cls
    return make(**{field: _read_option(value) for field, value in content.items()})


def _is_named(cls: Any) -> bool:
    """Whether its instances are written under its name."""
    if not isinstance(cls, type) or cls is DType:
        return False
    return issubclass(cls, Enum) or dataclasses.is_dataclass(cls) or hasattr(cls, "_fields")


def _fields(cls: Any) -> dict[str, Any]:
    """The arguments of its constructor, with their types."""
    if dataclasses.is_dataclass(cls):
        return {field.name: field.type for field in dataclasses.fields(cls) if field.init}
    return {name: cls.__annotations__[name] for name in getattr(cls, "_fields", ())}


def _name_of(cls: type) -> str:
    """The name in a request. te_rtc's own classes leave out their module, so that they can move."""
    return cls.__name__ if _is_own(cls) else f"{cls.__module__}.{cls.__qualname__}"


def _is_own(cls: type) -> bool:
    return cls.__module__.startswith("te_rtc.")


@cache
def own_classes() -> set[Any]:
    """Imports and finds every class that a request may name.

    A process that runs a program without tracing it has not imported them yet.
    """
    for module in pkgutil.walk_packages(import_module("te_rtc.ops").__path__, "te_rtc.ops."):
        import_module(module.name)
    found: set[Any] = set()
    pending: list[Any] = [Operator, QuantFormat]
    while pending:
        cls = pending.pop()
        pending += get_args(cls)
        if (cls is Operator or _is_named(cls)) and _is_own(cls) and cls not in found:
            found.add(cls)
            pending += *cls.__subclasses__(), *_fields(cls).values()
    return found
