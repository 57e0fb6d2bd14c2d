"""Runs a pure function once on symbolic sizes, and compiles what it did into straight-line code."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import fields, is_dataclass
from functools import cache
from operator import itemgetter, methodcaller
from typing import Any, TypeAlias, TypeVar

from te_rtc.core.size import Record, Size, term

T = TypeVar("T")

Sizes: TypeAlias = tuple[int, ...]
# The function's result for some sizes, or None for those at which it would have gone another way.
Template: TypeAlias = Callable[[Sizes], T | None]

_VARIABLE = re.compile(r"\bv\d+")
_ATOMS = frozenset({int, float, bool, str, type(None)})


def template_of(function: Callable[[Sizes], T], sizes: Sizes, expected: T) -> Template[T] | None:
    """`expected` is `function(sizes)`. None unless the template gives just that.

    The result may be any nest of tuples, lists, dictionaries and dataclasses. Those parts of it
    that hold no size are made once, and shared.
    """
    record = Record()
    symbols: Any = tuple(Size(record, f"s{i}", size) for i, size in enumerate(sizes))
    try:
        template: Template[T] = _Writer(record).compiled(function(symbols), len(sizes))
    except Exception:  # it ran on these values, so some of its code takes nothing but an int
        return None
    finally:
        record.is_open = False
    return template if is_same(template(sizes), expected) else None


@cache
def _field_names(kind: type) -> tuple[list[str], list[str]]:
    """A dataclass's fields that take part in comparisons, and those that do not."""
    own = [field for field in fields(kind) if field.init]
    return [f.name for f in own if f.compare], [f.name for f in own if not f.compare]


def _has_identity(kind: Any) -> bool:
    return kind.__eq__ is object.__eq__


def _parts(item: Any) -> Sequence[Any] | None:
    """The members of a container or a dataclass, or None for any other object."""
    if isinstance(item, tuple | list):
        return item
    if type(item) is dict:
        return [part for pair in item.items() for part in pair]
    if isinstance(item, slice | itemgetter | methodcaller):
        return list(item.__reduce__()[1])
    kind: type = type(item)
    return [getattr(item, n) for n in _field_names(kind)[0]] if is_dataclass(kind) else None


def is_same(one: Any, other: Any) -> bool:
    """Equal part by part, in type too, and with the same sharing of what has an identity."""
    twins: dict[int, Any] = {}

    def same(a: Any, b: Any) -> bool:
        kind = type(a)
        if kind is not type(b):
            return False
        if kind in _ATOMS or (parts := _parts(a)) is None:
            return a is b or bool(a == b)
        if _has_identity(kind):
            if id(a) in twins:
                return twins[id(a)] is b
            twins[id(a)] = b
        others = _parts(b) or ()
        return len(parts) == len(others) and all(map(same, parts, others))

    return same(one, other)


class _Writer:
    def __init__(self, record: Record) -> None:
        self._record = record
        self._scope: dict[str, Any] = {"new": tuple.__new__, "inf": math.inf, "nan": math.nan}
        self._seen: dict[int, tuple[Any, str | None]] = {}

    def compiled(self, result: Any, count: int) -> Any:
        name = self._variable(result) or self._constant(result)
        body, needed = [f"return {name}"], {name}
        for code, variable in reversed(self._record.lines.items()):
            if variable is None or variable in needed:
                body.append(f"{variable} = {code}" if variable else f"if not ({code}): return")
                needed.update(_VARIABLE.findall(code))
        body.append(f"[{', '.join(f's{i}' for i in range(count))}] = sizes")
        exec("\n ".join(["def template(sizes):", *reversed(body)]), self._scope)
        return self._scope["template"]

    def _constant(self, item: Any) -> str:
        self._scope[name := f"c{id(item)}"] = item
        return name

    def _variable(self, item: Any) -> str | None:
        """The one that holds the item, made anew. None if it has no size in it."""
        if type(item) in _ATOMS:
            return None
        if type(item) is Size:
            return term(item, self._record)[0]
        if id(item) not in self._seen:
            self._seen[id(item)] = item, self._rebuilt(item)
        return self._seen[id(item)][1]

    def _rebuilt(self, item: Any) -> str | None:
        parts = _parts(item) or ()
        variables = [self._variable(part) for part in parts]
        if not any(variables):
            return None
        terms = [name or self._constant(part) for name, part in zip(variables, parts, strict=True)]
        kind, listed = type(item), ", ".join(terms)
        if kind is tuple:
            code = f"({listed},)"
        elif kind is list:
            code = f"[{listed}]"
        elif kind is dict:
            code = "{" + ", ".join(map("{}: {}".format, terms[::2], terms[1::2])) + "}"
        elif isinstance(item, tuple):
            code = f"new({self._constant(kind)}, ({listed},))"
        elif is_dataclass(kind):
            compared, carried = _field_names(kind)
            terms += [self._constant(getattr(item, name)) for name in carried]
            keywords = ", ".join(map("{}={}".format, compared + carried, terms))
            code = f"{self._constant(kind)}({keywords})"
        else:
            code = f"{self._constant(kind)}({listed})"
        # Equal lines are merged, which objects that have an identity must not be.
        return self._record.assign(f"{code}  # {id(item)}" if _has_identity(kind) else code)
