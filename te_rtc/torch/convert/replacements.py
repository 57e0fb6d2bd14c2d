"""The classes that `convert` replaces modules' classes with.

A module's new class derives from both the replacement and its original class. So code that holds
the module or one of its parameters, or asks `isinstance` of it, sees no change.
"""

from collections.abc import Sequence
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor, nn

from te_rtc.interop.torch_private import (
    autocasts_to_float32,
    children,
    is_intercepted,
    parameter_of,
)
from te_rtc.torch import functional
from te_rtc.torch.convert.hooks import rebind_forward
from te_rtc.torch.convert.lora import is_lora_of, with_adapters
from te_rtc.torch.convert.patterns import GatedMlpPattern, RmsNormPattern
from te_rtc.torch.convert.skip_reasons import DTYPES
from te_rtc.torch.fp8_module import Fp8Module, Parts, dense
from te_rtc.torch.norms import normalize
from te_rtc.torch.parameters import is_dtensor, result_dtype
from te_rtc.torch.shared_input import SharedInput
from te_rtc.training.layers import Dense, Norm


class Replacement(nn.Module):  # type: ignore[misc]
    _prefix: str  # of the class's name
    _parts: tuple[type["Replacement"], Any]  # the replacement, and the original class
    _state: tuple[str, ...] = ("_parts", "_formula")  # that an instance gains, and pickles

    __repr__ = nn.Module.__repr__

    @classmethod
    def _own_names(cls) -> set[str]:
        return {*dir(cls), *cls._state} - set(dir(nn.Module))

    @classmethod
    def _clash(cls, module: nn.Module) -> str | None:
        """Why `module` cannot take this replacement, if one would hide a name of the other."""
        taken = sorted(n for n in cls._own_names() & set(dir(module)) if not n.startswith("__"))
        return f"te_rtc needs the name of its attribute {taken[0]}" if taken else None

    @classmethod
    def _install(cls, module: nn.Module, **attributes: Any) -> None:
        module.__class__ = _combined((cls, type(module)))  # type: ignore[arg-type]
        vars(module).update(attributes)
        if "forward" in vars(cls):
            rebind_forward(module)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Pickle cannot find the combined class by its name."""
        return _blank, (_lineage(self._parts),), self.__getstate__()


class Disguised(Replacement):
    """Keeps the names of the original class, and the signature of the method that it replaces.

    transformers, accelerate and FSDP find a model's blocks and its inputs by those.
    """

    _method = "forward"  # the one that it replaces


@cache
def _combined(parts: tuple[type[Replacement], Any]) -> type[Replacement]:
    replacement, original = parts
    members: dict[str, Any] = {"_parts": parts, "__module__": __name__}
    if issubclass(replacement, Disguised):
        name = replacement._method

        @wraps(getattr(original, name))
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            # A wrapper, such as accelerate's autocast, still calls this after `unconvert`.
            kind = replacement if isinstance(self, replacement) else original
            return getattr(kind, name)(self, *args, **kwargs)

        names = "__module__", "__qualname__", "__doc__"
        members |= {each: getattr(original, each) for each in names} | {name: method}
        metaclass: type = type(original)
        disguised: type[Replacement] = _kin_of(metaclass)(original.__name__, parts, members)
        return disguised
    return type(replacement._prefix + original.__name__, parts, members)


@cache
def _kin_of(metaclass: type) -> Any:
    """A metaclass under which unconverted modules count as instances of a disguised class.

    FSDP's wrap policies look a block's class up by its name, and may find ours.
    """

    def is_instance(cls: Any, instance: object) -> bool:
        while "_parts" in vars(cls):
            cls = cls._parts[1]
        return type.__instancecheck__(cls, instance)

    return type("Kin", (metaclass,), {"__instancecheck__": is_instance})


def _lineage(parts: tuple[type[Replacement], Any]) -> tuple[Any, ...]:
    """The replacements, the outermost first, and then the original class."""
    replacement, original = parts
    return (replacement, *_lineage(original._parts)) if "_parts" in vars(original) else parts


def _blank(lineage: tuple[Any, ...]) -> Replacement:
    *replacements, kind = lineage
    for replacement in reversed(replacements):
        kind = _combined((replacement, kind))
    blank: Replacement = object.__new__(kind)
    return blank


def _argument(args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> Tensor:
    """The forward's one argument, whatever name the original class gives it."""
    given = [*args, *kwargs.values()]
    if len(given) != 1:
        raise TypeError(f"forward got {len(given)} arguments; give it one tensor")
    return given[0]


class FusedRmsNorm(Replacement):
    _prefix = "Fused"
    _formula: RmsNormPattern

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Any:
        x, (eps, zero_centered, promotes) = _argument(args, kwargs), self._formula
        dtype = torch.promote_types(x.dtype, self.weight.dtype) if promotes else x.dtype
        if is_dtensor(x):
            return normalize(x, self._norm_record(), dtype)
        return functional.rmsnorm(
            x, self.weight, eps=eps, zero_centered_gamma=zero_centered, dtype=dtype
        )

    def _outcome(self) -> str:
        return "fused RMSNorm"

    def _norm_record(self) -> Norm:
        formula = self._formula
        return Norm(parameter_of(self, "weight"), None, formula.eps, formula.zero_centered_gamma)


class FusedNorm(Replacement):
    """Replaces nn.LayerNorm and nn.RMSNorm. Inputs that our kernels refuse go to the original."""

    _prefix = "Fused"

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Any:
        x = _argument(args, kwargs)
        if not (type(x) is Tensor or is_dtensor(x)) or x.dtype not in DTYPES or x.is_nested:
            return super().forward(x)
        operator = "layer_norm" if isinstance(self, nn.LayerNorm) else "rms_norm"
        widens = x.is_cuda and torch.is_autocast_enabled("cuda") and autocasts_to_float32(operator)
        return normalize(x, self._norm_record(), torch.float32 if widens else x.dtype)

    def _outcome(self) -> str:
        return "fused LayerNorm" if isinstance(self, nn.LayerNorm) else "fused RMSNorm"

    def _norm_record(self) -> Norm:
        if not isinstance(self, nn.LayerNorm):
            eps = torch.finfo(torch.float32).eps if self.eps is None else self.eps
            return Norm(self.weight, None, eps, False)
        beta = torch.zeros_like(self.weight) if self.bias is None else self.bias
        return Norm(self.weight, beta, self.eps, False)


class Fp8Replacement(Replacement, Fp8Module):
    _prefix = "Fp8"
    _state = (
        *Replacement._state,
        "_fused",
        "_gemms",
        "_recipe",
        "_literal",
        "_casts",
        "fp8_state",
    )


class Fp8Linear(Fp8Replacement):
    _gemms = 1
    _idle = False  # whether a fused MLP or block does its work
    _shared_input: SharedInput | None = None

    def _gemm_parameters(self) -> list[Parts]:
        bias = parameter_of(self, "bias")
        return [((parameter_of(self, "weight"),), () if bias is None else (bias,))]

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Any:
        x = _argument(args, kwargs)
        if self._shared_input is None or self._recipe is None or torch.compiler.is_compiling():
            return self._run(x)
        trains = torch.is_grad_enabled() and self.weight.requires_grad
        cast = self._shared_input.cast_for(self, x, self._recipe, colwise=trains)
        if cast is None:
            return self._run(x)
        layer = self._dense_record()
        (linear,) = layer.linears
        layer = layer._replace(linears=(linear._replace(input_cast=cast),))
        return dense(x, layer, result_dtype(x))

    def _outcome(self) -> str:
        return self.recipe.precision if self.recipe else "GEMMs with no FP8"

    def _sizes(self) -> tuple[int, int]:
        """The numbers of input and output features."""
        rows, columns = parameter_of(self, "weight").shape
        return (rows, columns) if self.transposed else (columns, rows)

    def _has_bias(self) -> bool:
        return parameter_of(self, "bias") is not None

    def _is_like(self, other: "Fp8Linear") -> bool:
        """Whether one GEMM can do the work of both."""
        alike = self._literal.text == other._literal.text and not (
            self.transposed or other.transposed
        )
        return alike and self._has_bias() == other._has_bias()

    def extra_repr(self) -> str:
        inputs, outputs = self._sizes()
        return f"{inputs}, {outputs}, bias={self.bias is not None}, recipe={self.recipe}"

    def _cast_weights(self) -> None:
        if not self._idle:
            super()._cast_weights()


def stacked_parameters(layers: Sequence[Any]) -> Parts:
    """Of linear layers that share one GEMM."""
    weights = tuple([parameter_of(layer, "weight") for layer in layers])
    if not layers[0]._has_bias():
        return weights, ()
    return weights, tuple([parameter_of(layer, "bias") for layer in layers])


class Fp8GatedMlp(Fp8Replacement):
    """One GEMM for gate and up, whose activation is written straight in FP8.

    It calls no child. So once a child has been hooked, replaced, or wrapped by more than LoRA,
    the original forward runs instead, on linear layers that are in FP8 themselves.
    """

    _prefix = "Fused"
    _gemms = 2
    _formula: GatedMlpPattern
    _fused: dict[str, nn.Module]  # the children that the pattern was read from

    def _layers(self) -> list[Any]:
        return [self._fused[name] for name in self._formula.layers()]

    def _adapted_record(self, norm: Norm | None, activation: str) -> Dense:
        own = children(self)
        gate, up, down = [own[name] for name in self._formula.layers()]
        return with_adapters(self._dense_record(norm, activation), (gate, up), (down,))

    def _is_intact(self) -> bool:
        own = children(self)
        for name, child in self._fused.items():
            changed = is_intercepted(child) or "parametrizations" in children(child)
            holder = own.get(name)
            if changed or not (holder is child or is_lora_of(holder, child)):
                return False
        gate, up, _ = layers = self._layers()
        text = self._literal.text
        for layer in layers:
            if not (isinstance(layer, Fp8Linear) and layer._literal.text == text):
                return False
        return bool(gate._sizes() == up._sizes() and gate._has_bias() == up._has_bias())

    def _gemm_parameters(self) -> list[Parts]:
        gate, up, down = self._layers()
        return [stacked_parameters((gate, up)), *down._gemm_parameters()]

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Any:
        if not self._is_intact():
            return super().forward(*args, **kwargs)
        x = _argument(args, kwargs)
        return dense(x, self._adapted_record(None, self._formula.activation), result_dtype(x))

    def _cast_weights(self) -> None:
        intact = self._is_intact()
        for name in self._formula.layers():
            self._fused[name]._idle = intact
        if intact:
            super()._cast_weights()
