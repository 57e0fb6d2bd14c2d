"""How a class's methods use a module's children, read from their bytecode.

A trace follows one path, and most `forward` methods cannot be traced at all. Bytecode shows every
path, but not which one runs, so what is found here is evidence and not proof.
"""

import dis
import inspect
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache, lru_cache
from itertools import pairwise
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from torch import nn

UNNAMED = "?"  # stands for a layer that the code holds in a variable, or gets from a call or index

_LAYER_FIELDS = {"weight", "bias", "in_features", "out_features"}
_TENSOR_METADATA = {"device", "dim", "dtype", "is_cuda", "is_meta", "ndim", "shape", "size"}
_NOT_IN_A_PASS = {"merge", "unmerge"}  # PEFT's forward calls them when adapters are switched off


class Uses(NamedTuple):
    names: frozenset[str]  # every attribute and global that is loaded
    read: frozenset[str]  # the layers whose weight's values are used
    called: frozenset[str]  # the attributes that are called, or passed to code that may call them
    passes_self: bool
    branches: bool


class _Routine(NamedTuple):
    function: Any
    is_method: bool  # whether its first argument is the module


class _Load(NamedTuple):
    kind: str  # "self", "attribute", "global", "store", "branch" or "other"
    name: str = ""


@cache
def uses_in_forward(cls: type) -> Uses:
    """In `forward`, and in the methods and the same file's functions that it reaches."""
    methods = _methods(cls)
    pending, reached = [*methods.get("forward", []), *methods.get("__call__", [])], set()
    while pending:
        if (routine := pending.pop()) in reached:
            continue
        reached.add(routine)
        scope = routine.function.__globals__
        for before, (kind, name) in pairwise([_Load("other"), *_loads(routine)]):
            if kind == "attribute" and name not in _NOT_IN_A_PASS:
                is_anothers = name in _LAYER_FIELDS and before.kind != "self"
                pending += [] if is_anothers else methods.get(name, [])
            elif kind == "global" and (helper := _function(scope.get(name))):
                pending += [_Routine(helper, False)] if helper.__globals__ is scope else []
    return _uses(reached)


@cache
def uses_anywhere(cls: type, children: frozenset[str]) -> Uses:
    """In every method but `__init__` that names any of `children`. Most inherited ones do not."""
    routines = (f for name, each in _methods(cls).items() if name != "__init__" for f in each)
    return _uses(f for f in routines if _mentions(f.function.__code__, children))


def _mentions(code: CodeType, names: frozenset[str]) -> bool:
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return not names.isdisjoint(code.co_names) or any(_mentions(each, names) for each in inner)


def _methods(cls: type) -> dict[str, list[_Routine]]:
    found = defaultdict(list)
    for base in cls.__mro__:
        if base is not nn.Module and not base.__module__.startswith("te_rtc."):
            for name, member in vars(base).items():
                if function := _function(member):
                    found[name].append(_Routine(function, not isinstance(member, staticmethod)))
    return dict(found)


def _function(member: object) -> FunctionType | None:
    if isinstance(member, property):
        member = member.fget
    elif isinstance(member, staticmethod | classmethod):
        member = member.__func__
    if not inspect.isfunction(member):
        return None
    return inner if inspect.isfunction(inner := inspect.unwrap(member)) else member


def _uses(routines: Iterable[_Routine]) -> Uses:
    gap = [_Load("other")] * 2
    loads = [load for routine in routines for load in (*gap, *_loads(routine))] + gap
    read, called, passes_self = set(), set(), False
    for before, load, after in zip(loads, loads[1:], loads[2:], strict=False):
        if load.kind == "self":
            passes_self |= after.kind not in ("attribute", "store")
        elif load == ("attribute", "weight"):
            is_metadata = after.kind == "attribute" and after.name in _TENSOR_METADATA
            if before.kind != "self" and not is_metadata:
                read.add(before.name if before.kind == "attribute" else UNNAMED)
        elif load.kind == "attribute" and after.name not in _LAYER_FIELDS:
            called.add(load.name)
    names = frozenset(name for kind, name in loads if kind in ("attribute", "global"))
    branches = any(load.kind == "branch" for load in loads)
    return Uses(names, frozenset(read), frozenset(called), passes_self, branches)


def _loads(routine: _Routine) -> Iterator[_Load]:
    return iter(_known_loads(routine.function.__code__, routine.is_method))


@lru_cache(maxsize=4096)  # a model's blocks are of one class, and most methods are inherited
def _known_loads(code: CodeType, is_method: bool) -> tuple[_Load, ...]:
    return tuple(_code_loads(code, code.co_varnames[0] if is_method and code.co_argcount else None))


def _code_loads(code: CodeType, self_name: str | None) -> Iterator[_Load]:
    for instruction in dis.get_instructions(code):
        op, operand = instruction.opname, instruction.argval
        if op in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"):
            if operand != "data":  # weight.data is the weight
                yield _Load("attribute", operand)
        elif "LOAD_FAST" in op or op == "LOAD_DEREF":
            # From Python 3.13 on, one instruction may handle two variables.
            for variable in operand if isinstance(operand, tuple) else [operand]:
                yield _Load("self" if variable == self_name else "other")
        elif op == "LOAD_GLOBAL":
            yield _Load("global", operand)
        elif op == "STORE_ATTR":
            yield _Load("store")
        elif op != "EXTENDED_ARG":
            yield _Load("branch" if "JUMP" in op else "other")
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _code_loads(inner, self_name)
