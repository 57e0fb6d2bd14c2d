"""A weight that is stored quantized and may train, as `quantized_model_init` makes them.

It never thaws. New values are rounded into it, and arithmetic in place is refused, because rounding
would undo most of a small step. The optimizer steps a float32 copy, and calls `round_in`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from te_rtc.interop import torch_private
from te_rtc.torch.frozen.operators import aten, dispatch
from te_rtc.torch.frozen.parts import Parts
from te_rtc.torch.frozen.weight import FrozenWeight, plain
from te_rtc.training import Recipe
from te_rtc.training.frozen import storage_for

LOSES_UPDATES = (
    "this weight is stored quantized, and rounding would undo most of a small update; train it "
    "with FusedAdam(master_weights=True), or build its layer outside quantized_model_init. To "
    "replace its values, set its grad to None and use copy_"
)
_SCALE_ERROR = 2**-7  # of values that were saved dequantized, and whose scales were found again
_COPIES = {aten.clone, aten._to_copy, aten.empty_like}
_OVERWRITES = {aten.copy_, aten._foreach_copy_, aten.fill_, aten.zero_, aten.normal_, aten.uniform_}


class QuantizedWeight(FrozenWeight):
    """Its gradient has its nominal dtype. Copies of it, as by `clone` or `float`, are plain."""

    recipe: Recipe | None = None  # whose cast it is; None only in the compiler's stand-ins
    _mastered: object = None  # the stamp of its codes when an optimizer's master last stood for it

    requires_grad = Tensor.requires_grad
    requires_grad_ = Tensor.requires_grad_

    @staticmethod
    def under(recipe: Recipe, values: Tensor) -> "QuantizedWeight":
        parts = Parts.nearest(values.detach(), *storage_for(recipe))
        return _weight(FrozenWeight.from_parts(parts, values.dtype), recipe)

    def round_in(self, values: Tensor) -> None:
        """By way of its dtype, so that it holds what a layer would cast a plain weight to."""
        self.parts.copy_from(self._rounded(values))

    def _rounded(self, values: Tensor) -> Parts:
        return Parts.nearest(values.to(self.dtype), *storage_for(self.recipe))

    def note_master(self) -> None:
        """An optimizer's master stands for the weight from now until something writes to it."""
        self._mastered = torch_private.stamp(self.codes)

    def pass_writes_to(self, master: Tensor) -> None:
        """After a write, the master takes each of the weight's values that it does not round to."""
        if self._mastered != torch_private.stamp(self.codes):
            values, rounded = self.dequantize(), self._rounded(master).values(self.dtype)
            master.copy_(master.where(torch.isclose(rounded, values, _SCALE_ERROR, 0), values))

    def like(self, values: Tensor) -> "QuantizedWeight":
        """A new weight of `values`, stored as this one is."""
        if not (isinstance(values, FrozenWeight) and self.parts.takes(values.parts)):
            parts = Parts.of(plain(values).detach(), *storage_for(self.recipe))
            values = FrozenWeight.from_parts(parts, values.dtype)
        return _weight(values, self.recipe)

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def moved(self, move: Callable[[Tensor], Tensor]) -> "QuantizedWeight":
        """As for a plain parameter, it is the same object unless it enters or leaves `meta`."""
        if (held := move(own := self.as_frozen())) is own:
            return self
        if not isinstance(held, FrozenWeight):
            raise TypeError(f"a quantized weight cannot be {held.dtype}; use 16 or 32 bits")
        grad = None if self.grad is None else move(self.grad)
        if held.is_meta == self.is_meta:
            weight = self
            super()._assign(held)
        else:
            weight = _weight(held, *self._settings())
            weight.__dict__.update(vars(self) | vars(held))
        weight.grad = grad
        return weight

    def as_frozen(self) -> FrozenWeight:
        """It shares the parts, and stays quantized where it is copied or moved."""
        return FrozenWeight.from_parts(self.parts, self.dtype, self.is_copy, self.shape)

    def _alias(self, parts: Parts, shape: Any = None) -> Any:
        alias: Any = super()._alias(parts, shape)
        alias.recipe, alias._owner = self.recipe, self._parameter()
        return alias

    def _parameter(self) -> FrozenWeight | None:
        """The one that it is, or whose memory it shares."""
        return self if isinstance(self, nn.Parameter) else self._owner

    def _write(self, values: Tensor) -> None:
        if self.is_copy or self.is_cut or self.is_meta:
            return super()._write(values)
        if not (isinstance(values, FrozenWeight) and self.parts.takes(values.parts)):
            values = plain(values).detach().to(self.device, self.dtype).expand(self.shape)
            if torch.equal(self.dequantize(), values):
                return None
            values = self._successor(values)
        self.parts.copy_from(values.parts)
        torch.autograd.graph.increment_version(self.codes)  # which a backward pass checks
        return None

    def _successor(self, values: Tensor) -> "QuantizedWeight":
        """While there is a gradient, values that need rounding may be an optimizer's step."""
        fresh = self.like(values)
        has_gradient = getattr(self._parameter(), "grad", None) is not None
        if has_gradient and not torch.equal(fresh.dequantize(), plain(values)):
            raise RuntimeError(LOSES_UPDATES)
        return fresh

    def _assign(self, values: Tensor) -> None:
        """Whoever assigns a piece of a flat buffer means to update the weight through that."""
        is_piece = not isinstance(values, FrozenWeight) and (
            values.untyped_storage().nbytes() > values.nbytes
        )
        if values.shape != self.shape or (is_piece and self.requires_grad):
            raise RuntimeError(LOSES_UPDATES)
        super()._assign(self._successor(values))

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return memo.setdefault(id(self), _weight(self.as_frozen().clone(), *self._settings()))

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """An entry of a state dict is saved as a frozen weight, which `weights_only` admits."""
        if not isinstance(self, nn.Parameter):
            return super().__reduce_ex__(protocol)
        return _weight, (self.as_frozen(), *self._settings())

    def _settings(self) -> tuple[Recipe | None, bool | None]:
        return self.recipe, self.requires_grad if isinstance(self, nn.Parameter) else None

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket
        if name in _COPIES:
            return func(plain(args[0]), *args[1:], **kwargs)
        overwrites = name in _OVERWRITES or func.namespace == "c10d"
        updated = () if overwrites else torch_private.written_arguments(func, args, kwargs)
        if any(isinstance(x, cls) for x in updated):
            raise RuntimeError(LOSES_UPDATES)
        return dispatch(func, args, kwargs)


def _weight(
    held: FrozenWeight, recipe: Recipe | None, requires_grad: bool | None = None
) -> QuantizedWeight:
    """A parameter, unless `requires_grad` is None. Pickles name this function."""
    weight: Any = QuantizedWeight.from_parts(held.parts, held.dtype)
    weight.recipe = recipe
    made: QuantizedWeight = weight if requires_grad is None else nn.Parameter(weight, requires_grad)
    return made
