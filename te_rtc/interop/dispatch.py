"""Sends a call to its arrays' kind. A warm call is one dictionary look-up and then its runner."""

import importlib
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import numpy as np

from te_rtc.core.errors import require_choice
from te_rtc.core.gpu import ARCHITECTURES
from te_rtc.core.limits import checked_outputs
from te_rtc.core.operator import Args, Operator, Results
from te_rtc.core.spec import Spec, require_dtype, require_shape
from te_rtc.interop.abstract import AbstractArray, Queried, Trace, checked_call
from te_rtc.interop.kind import Arrays, Call, Device, Kind, Runner
from te_rtc.interop.overlap import refusing_overlap
from te_rtc.interop.workspace import WORKSPACE, supplied
from te_rtc.runtime import devices

# Array classes by (package, name), and the module of this package that holds their KIND.
_FRAMEWORKS = {
    ("numpy", "ndarray"): "numpy",
    ("torch", "Tensor"): "torch",
    ("cupy", "ndarray"): "cupy",
    ("te_rtc", "Fp8Array"): "cupy",
    ("jax", "Array"): "jax",
    ("jax", "Tracer"): "jax",
    ("jaxlib", "ArrayImpl"): "jax",
}
_MAX_PREPARED = 1 << 14  # so that ever-changing shapes cannot fill the host's memory

prepared: dict[Hashable, Runner] = {}
_kinds: dict[type, Kind] = {}
_supplied_workspace = supplied.get


class _Made:
    """An operator behind a key that is hashed by identity, which is quicker than by its options."""

    def __init__(self, make: Callable[..., Operator], *options: Any) -> None:
        self.operator = make(*map(_plain, options))


_made = lru_cache(_MAX_PREPARED, typed=True)(_Made)  # typed, or 1 would pass for True


def register(array_type: type, kind: Kind) -> None:
    _kinds[array_type] = kind


def call(operator: type[Operator[Args, Results]], options: tuple[Any, ...], args: Args) -> Results:
    """Runs `operator(*options)` on `args`. Only a first call makes the operator."""
    arrays = operator.args_schema.flatten(args, {})
    if (workspace := _supplied_workspace()) is not None:
        arrays[WORKSPACE] = workspace
    _run(operator, options, arrays)
    results: Results = operator.results_schema.unflatten(arrays)
    return results


def run(operator: Operator, arrays: Arrays) -> Arrays:
    """Runs an operator that is already made on arrays by flat name, and adds the results."""
    _run(_itself, (operator,), arrays)
    return arrays


def _itself(operator: Operator) -> Operator:
    return operator


def _run(operator: Callable[..., Operator], options: tuple[Any, ...], arrays: Arrays) -> None:
    try:
        made = _made(operator, *options)
    except TypeError:  # the operator explains an option that cannot be hashed
        made = _Made(operator, *options)
    parts: list[Hashable] = [made, *arrays]
    addresses = []
    for name, array in arrays.items():
        kind = _kinds.get(type(array))
        if kind is None:
            if isinstance(array, AbstractArray | Queried):
                return _record(made.operator, array.trace, arrays)
            kind = _discover(name, arrays)
            array = arrays[name]
        signature, address = kind.inspect(array)
        parts.append(signature)
        addresses.append(address)
    key = tuple(parts)
    runner = prepared.get(key) or _prepare(key, made.operator, arrays)
    return runner(arrays, addresses)


def check(operator: Operator, arrays: Arrays) -> Call:
    """Checks a call and does not run it, for a caller that keeps a runner of its own."""
    for name in [name for name, array in arrays.items() if type(array) not in _kinds]:
        _discover(name, arrays)
    return _check(operator, arrays)[1]


def _prepare(key: Hashable, operator: Operator, arrays: Arrays) -> Runner:
    kind, checked = _check(operator, arrays)
    runner = refusing_overlap(checked, kind.prepare(checked))
    if len(prepared) >= _MAX_PREPARED:
        prepared.clear()
    prepared[key] = runner
    return runner


def _record(operator: Operator, trace: Trace, arrays: Arrays) -> None:
    if all(type(array) is AbstractArray for array in arrays.values()):
        checked = checked_call(operator, {name: array.spec for name, array in arrays.items()})
    else:
        real = {n: array.array if type(array) is Queried else array for n, array in arrays.items()}
        checked = check(operator, real)
    trace.record(checked, arrays)


def _plain(option: object) -> object:
    """NumPy's scalars as Python's, whose arithmetic does not wrap round."""
    return option.item() if isinstance(option, np.generic) else option


def _discover(name: str, arrays: Arrays) -> Kind:
    """The kind of an array of a new type. A foreign one is replaced by a view of a known kind."""
    array_type = type(arrays[name])
    for base in array_type.__mro__:
        if framework := _FRAMEWORKS.get((base.__module__.partition(".")[0], base.__name__)):
            register(array_type, importlib.import_module(f"te_rtc.interop.{framework}").KIND)
            return _kinds[array_type]
    from te_rtc.interop import foreign

    arrays[name] = foreign.adopt(name, arrays[name])
    return _kinds.get(type(arrays[name])) or _discover(name, arrays)


def _check(operator: Operator, arrays: Arrays) -> tuple[Kind, Call]:
    kinds = {name: _kinds[type(array)] for name, array in arrays.items()}
    described = {name: kinds[name].describe(name, array) for name, array in arrays.items()}
    first = next(iter(arrays))
    kind = kinds[first]
    device = require_one_device((name, where) for name, (_, where) in described.items())
    for name in arrays:
        if kinds[name] is not kind:
            raise TypeError(
                f"{name} is a {kinds[name].name} array but {first} is a {kind.name} array; "
                "use one kind in a call (from_dlpack converts without a copy)"
            )
    args = {name: spec for name, (spec, _) in described.items()}
    outputs = checked_outputs(operator, args)
    for name in outputs.keys() & args.keys():
        _check_supplied_output(f"out's {name}", kind, arrays[name], args[name], outputs[name])
    if WORKSPACE in args:
        _require_writable(WORKSPACE, kind, arrays[WORKSPACE], args[WORKSPACE], "the workspace")
    return kind, Call(operator, args, outputs, device)


def require_one_device(places: Iterable[tuple[str, Device]]) -> Device:
    (first, device), *others = places
    for name, where in others:
        if where != device:
            raise ValueError(
                f"{name} is {_place(where)} but {first} is {_place(device)}; put them on one device"
            )
    return device


def _place(device: Device) -> str:
    return "in host memory" if device is None else f"on GPU {device}"


def _check_supplied_output(name: str, kind: Kind, array: Any, given: Spec, expected: Spec) -> None:
    _require_writable(name, kind, array, given, "`out`")
    require_dtype(name, given, (expected.dtype,))
    if not given.size == expected.size == 1:
        require_shape(name, given, expected.shape, "this call")


def _require_writable(name: str, kind: Kind, array: Any, given: Spec, argument: str) -> None:
    if not kind.mutable:
        raise TypeError(f"{kind.name} arrays cannot be written to; leave out {argument}")
    if not kind.writable(array):
        raise ValueError(f"{name} is read-only; use a writable array")
    if given.strided:
        raise ValueError(f"{name} has strides {given.strides}; use a contiguous array")


@contextmanager
def forced_capability(capability: int) -> Iterator[None]:
    """Plans and compiles as for an older GPU, in every thread. One card can so test each path."""
    require_choice("capability", capability, ARCHITECTURES)
    previous, devices.forced_capability = devices.forced_capability, capability
    prepared.clear()
    try:
        yield
    finally:
        devices.forced_capability = previous
        prepared.clear()
