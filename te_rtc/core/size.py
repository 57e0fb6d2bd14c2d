"""A size that stands for many: it has one example's value, and records what is done with it.

Arithmetic becomes a line of Python, and a comparison a guard. It is no int, so every other use
must ask for its value, which pins it with a guard. That can cost reuse, but never soundness.
"""

import operator
from collections.abc import Callable
from typing import Any


class Record:
    """Straight-line code, in the order in which it ran."""

    def __init__(self) -> None:
        self.lines: dict[str, str | None] = {}  # each expression's variable, or None for a guard
        self.is_open = True

    def assign(self, expression: str) -> str:
        return self.lines.setdefault(expression, f"v{len(self.lines)}") or expression

    def guard(self, condition: str) -> None:
        if self.is_open:
            self.lines.setdefault(condition, None)


def _arithmetic(symbol: str, apply: Callable[[Any, Any], Any], reflected: bool = False) -> Any:
    neutral = {"+": 0, "*": 1, "|": 0} | ({} if reflected else {"-": 0, "//": 1})

    def method(self: "Size", other: Any) -> Any:
        if not isinstance(other, int | float | Size):
            return NotImplemented
        if type(other) is int and type(self.value) is int and other == neutral.get(symbol):
            return self
        left, right = (other, self) if reflected else (self, other)
        if symbol in ("//", "%", "/") and not right:
            raise ZeroDivisionError
        (a, x), (b, y) = term(left, self.record), term(right, self.record)
        return self._derived(f"{a} {symbol} {b}", apply(x, y))

    return method


def _both_ways(symbol: str, apply: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    return _arithmetic(symbol, apply), _arithmetic(symbol, apply, reflected=True)


def _comparison(symbol: str, apply: Callable[[Any, Any], bool]) -> Any:
    def method(self: "Size", other: Any) -> Any:
        if not isinstance(other, int | float | Size):
            return NotImplemented
        name, value = term(other, self.record)
        holds = apply(self.value, value)
        if name != self.name:
            self.record.guard(f"{'' if holds else 'not '}{self.name} {symbol} {name}")
        return holds

    return method


class Size:
    """Once its record is closed it acts as its value, in case some cache has kept it."""

    __slots__ = ("name", "record", "value")

    def __init__(self, record: Record, name: str, value: Any) -> None:
        self.record, self.name, self.value = record, name, value

    def _derived(self, expression: str, value: Any) -> Any:
        record = self.record
        return Size(record, record.assign(expression), value) if record.is_open else value

    def pinned(self) -> Any:
        self.record.guard(f"{self.name} == {self.value!r}")
        return self.value

    __add__, __radd__ = _both_ways("+", operator.add)
    __sub__, __rsub__ = _both_ways("-", operator.sub)
    __mul__, __rmul__ = _both_ways("*", operator.mul)
    __truediv__, __rtruediv__ = _both_ways("/", operator.truediv)
    __floordiv__, __rfloordiv__ = _both_ways("//", operator.floordiv)
    __mod__, __rmod__ = _both_ways("%", operator.mod)
    __and__, __rand__ = _both_ways("&", operator.and_)
    __or__, __ror__ = _both_ways("|", operator.or_)
    __eq__, __ne__ = _comparison("==", operator.eq), _comparison("!=", operator.ne)
    __lt__, __le__ = _comparison("<", operator.lt), _comparison("<=", operator.le)
    __gt__, __ge__ = _comparison(">", operator.gt), _comparison(">=", operator.ge)

    def __neg__(self) -> Any:
        return self._derived(f"-{self.name}", -self.value)

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __index__(self) -> int:
        return operator.index(self.pinned())

    def __int__(self) -> int:
        return int(self.pinned())

    def __float__(self) -> float:
        return float(self.pinned())

    def __hash__(self) -> int:
        return hash(self.pinned())

    def bit_length(self) -> int:
        return int(self._derived(f"{self.name}.bit_length()", self.value.bit_length()))

    def __repr__(self) -> str:
        """Hides the value while recording.

        Checks format their messages before they fail, and that must not pin the size.
        """
        return "<size>" if self.record.is_open else repr(self.value)


def term(number: Any, record: Record) -> tuple[str, Any]:
    """How a number is written in `record`, and its value."""
    if type(number) is Size:
        if number.record is record:
            return number.name, number.value
        number = number.pinned()
    return f"({(float if isinstance(number, float) else int)(number)!r})", number
