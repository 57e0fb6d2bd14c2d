"""What the forward pass keeps for the backward pass."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from te_rtc.core.hooks import creation_hooks
from te_rtc.core.quantizers import Array


@dataclass(frozen=True, eq=False)
class AttentionSaved:
    """The second result of te.attention, for te.attention_bwd. It is a JAX pytree.

    It refers to the call's bias, lengths and offsets, which must keep their values until the
    backward pass has run, and holds its own copy of `rng_state`.
    """

    lse: Array  # float32 [batch, heads, queries], or [tokens, heads] if q is ragged
    _arrays: Mapping[str, Array] = field(repr=False)  # by the backward operator's names
    _options: tuple[Any, ...] = field(repr=False)

    def __post_init__(self) -> None:
        for hook in creation_hooks:
            hook()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.lse, self._arrays, self._options)
