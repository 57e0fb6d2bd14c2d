"""Checks one of each set of modules that no forward could tell apart, but by their weights."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from torch import nn

from te_rtc.torch.convert.replacements import Replacement

_Result = TypeVar("_Result")

_UNREAD = {"_shared_input", "_load_state_dict_pre_hooks"}  # convert gives each layer its own
_SCALARS = {bool, int, float, str, type(None)}
_MOST_ITEMS, _MOST_LEVELS = 32, 4  # a container beyond these is like only itself


class Checks:
    """The results of checks that read no parameter's values. It lasts for one conversion."""

    def __init__(self) -> None:
        self._results: dict[Hashable, Any] = {}
        self._held: dict[int, object] = {}  # so that nothing else takes the id of any of them

    def once(
        self, check: Callable[..., _Result], module: nn.Module, *args: Hashable, index: str = ""
    ) -> _Result:
        """`check(module, *args)`, or what it gave for a like module. No error is remembered.

        Like modules may differ in an integer attribute named `index`, which `check` must not use.
        """
        key = check, args, self._likeness(module, index, _MOST_LEVELS)
        if key not in self._results:
            self._results[key] = check(module, *args)
        result: _Result = self._results[key]
        return result

    def _likeness(self, module: nn.Module, index: str, levels: int) -> Hashable:
        found: list[Any] = []
        firsts: dict[int, str] = {}  # shows where one module has several names
        for path, part in module.named_modules(remove_duplicate=False):
            ours = part._state if isinstance(part, Replacement) else ()
            state = vars(part) | part._buffers | {"_buffers": None, "_modules": list(part._modules)}
            found.append((path, firsts.setdefault(id(part), path), type(part)))
            for name, value in state.items():
                if name == index and type(value) is int:
                    found.append(name)
                elif name not in ours and name not in _UNREAD:
                    found.append((name, self._of(value, levels)))
        return tuple(found)

    def _of(self, value: Any, levels: int) -> Hashable:
        kind: Any = type(value)
        if kind in _SCALARS:
            return kind, repr(value)
        if kind is nn.Parameter:
            return kind, value.shape, value.dtype, value.requires_grad
        if levels and isinstance(value, nn.Module) and next(value.parameters(), None) is None:
            return self._likeness(value, "", levels - 1)  # as transformers wraps its RoPE function
        is_plain = kind.__module__ in ("builtins", "collections")
        is_container = is_plain and isinstance(value, tuple | list | set | dict)
        if is_container and levels and len(value) <= _MOST_ITEMS:
            items = value.items() if isinstance(value, dict) else value
            return kind, *[self._of(item, levels - 1) for item in items]
        self._held[id(value)] = value
        return id(value)
