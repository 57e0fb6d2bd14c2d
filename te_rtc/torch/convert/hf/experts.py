"""The experts of a model that follows transformers' experts interface, and their routers.

That interface says by a few flags how the weights lie. It picks its implementation by a name in the
config, which other models may share, so the experts get a class of their own like any other layer.
"""

import inspect
from collections.abc import Iterator
from types import NoneType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from te_rtc.interop.torch_private import children, is_intercepted
from te_rtc.ops.grouped.factor import SCALE_BLOCK
from te_rtc.ops.routing.sort import MAX_EXPERTS
from te_rtc.torch.convert.hf.gate import Gate, gate_of
from te_rtc.torch.convert.patterns import NoMatch
from te_rtc.torch.convert.replacements import Fp8Replacement
from te_rtc.torch.convert.skip_reasons import DTYPES, cannot_replace
from te_rtc.torch.fp8_module import Parts
from te_rtc.torch.grouped import run_experts
from te_rtc.torch.parameters import result_dtype
from te_rtc.training import (
    DelayedScaling,
    Float8BlockScaling,
    Float8CurrentScaling,
    Float8RowwiseScaling,
    MXFP8BlockScaling,
    NVFP4BlockScaling,
    Recipe,
)

ROUTER = "it routes tokens to experts, so it stays in its own precision"

_AS_BLOCKS = Float8RowwiseScaling, MXFP8BlockScaling, NVFP4BlockScaling
_FLAGS = "has_gate", "has_bias", "is_transposed"


class ExpertsPattern(NamedTuple):
    gate: Gate
    arguments: tuple[str, ...]  # the forward's own names for x, the index and its weights
    settings: tuple[tuple[str, Any], ...]  # the attributes that the gate may have read


class Fp8Experts(Fp8Replacement):
    """Runs the experts on grouped GEMMs.

    The original forward runs instead for a dtype that those lack, or if the gate has changed.
    """

    _gemms = 2
    _formula: ExpertsPattern
    _fused: dict[str, nn.Module]  # the children that the gate was read from
    _asked: Recipe | None = None  # the user's recipe, which `recipe_for` may have replaced

    def _gemm_parameters(self) -> list[Parts]:
        return [
            ((getattr(self, name),), (getattr(self, f"{name}_bias"),) if self.has_bias else ())
            for name in projections(self)
        ]

    def _adopt(self, recipe: Recipe | None, device: Any) -> None:
        super()._adopt(recipe_for(self, recipe), device)
        self._asked = recipe

    def _is_intact(self) -> bool:
        own = children(self)
        for name, child in self._fused.items():
            if own.get(name) is not child or is_intercepted(child):
                return False
        for name, value in self._formula.settings:
            if getattr(self, name) != value:
                return False
        return "_apply_gate" not in self.__dict__

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Any:
        names = self._formula.arguments
        given = [*args, *[kwargs[name] for name in names[len(args) :] if name in kwargs]]
        if not len(given) == len(args) + len(kwargs) == len(names) or not self._is_intact():
            return super().forward(*args, **kwargs)
        x, dtype = given[0], result_dtype(given[0])
        if x.dtype not in DTYPES or (self._recipe is None and dtype is torch.float32):
            return super().forward(*args, **kwargs)
        gate, layers = self._formula.gate, self._dense_record().linears
        y = run_experts(
            *given,
            *layers,
            dtype,
            activation=gate.activation,
            alternating=gate.alternating,
            alpha=gate.alpha,
            limit=gate.limit,
            offset=gate.offset,
        )
        return y.to(x.dtype)

    def _share_in_fp8(self, name: str) -> float:
        """The share of a projection's three GEMMs that multiply in FP8.

        Under block scaling one of them runs in bfloat16 if a block of scales would span two
        experts.
        """
        is_blocks = isinstance(self.recipe, Float8BlockScaling)
        straddles = is_blocks and getattr(self, name).shape[1] % SCALE_BLOCK
        return 0 if self.recipe is None else 2 / 3 if straddles else 1

    def _outcome(self) -> str:
        if self.recipe is None:
            return "grouped experts with no FP8, when they run in 16 bits"
        outcome = "FP8 experts"
        if self._asked != self.recipe:
            own, asked = type(self.recipe).__name__, type(self._asked).__name__
            outcome += f" under {own}, since grouped GEMMs do not support {asked}"
        if ragged := [name for name in projections(self) if self._share_in_fp8(name) < 1]:
            outcome += (
                f"; one of the three GEMMs of {' and of '.join(ragged)} multiplies in bfloat16, "
                f"since an expert's rows are no multiple of {SCALE_BLOCK}"
            )
        return outcome

    def extra_repr(self) -> str:
        shapes = (f"{name}={tuple(getattr(self, name).shape)}" for name in projections(self))
        return ", ".join([*shapes, self._formula.gate.activation, f"recipe={self.recipe}"])


def recipe_for(layer: nn.Module, recipe: Recipe | None) -> Recipe | None:
    """What a layer does when it is given `recipe`. Experts take the nearest that they support."""
    if isinstance(layer, Fp8Experts) and isinstance(recipe, DelayedScaling):
        fast = recipe.fast_accumulation
        return Float8CurrentScaling(fp8_format=recipe.fp8_format, fast_accumulation=fast)
    if isinstance(layer, Fp8Experts) and isinstance(recipe, _AS_BLOCKS):
        return Float8BlockScaling(fp8_format=recipe.fp8_format)
    return recipe


def is_experts(module: nn.Module) -> bool:
    return hasattr(type(module), "_apply_gate") and all(flag in vars(module) for flag in _FLAGS)


def projections(experts: nn.Module) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def attributes_for(experts: nn.Module) -> dict[str, Any]:
    """The attributes that `Fp8Experts` needs. Raises NoMatch if it cannot replace the module."""
    weights, kind = projections(experts), type(experts)
    if refusal := cannot_replace(experts, weights) or Fp8Experts._clash(experts):
        raise NoMatch(refusal)
    code = getattr(kind.forward, "__code__", None)
    arguments = tuple(inspect.signature(kind.forward).parameters)[1:]
    if code is None or "experts_interface" not in code.co_freevars or len(arguments) != 3:
        raise NoMatch(f"{kind.__name__} has a forward of its own, outside the experts interface")
    if "_apply_gate" in vars(experts) or any(map(is_intercepted, experts.children())):
        raise NoMatch("its gate has been replaced, or has hooks")
    if getattr(experts, "has_post_expert_norm", False):
        raise NoMatch("te_rtc has no kernel for a norm after each expert")
    known = {*weights, *(f"{name}_bias" for name in weights if experts.has_bias)}
    held = dict(experts.named_parameters()).keys() | dict(experts.named_buffers()).keys()
    if others := sorted(held ^ known):
        raise NoMatch(f"its {others[0]} is not as in the experts interface")
    count, *sizes = experts.down_proj.shape
    if count > MAX_EXPERTS:
        raise NoMatch(f"it has more than {MAX_EXPERTS} experts")
    gate = gate_of(experts, inner=sizes[not experts.is_transposed])
    public = (item for item in vars(experts).items() if not item[0].startswith("_"))
    settings = [(name, value) for name, value in public if type(value) in (int, float, NoneType)]
    return {
        "_formula": ExpertsPattern(gate, arguments, tuple(settings)),
        "_fused": dict(experts.named_children()),
        "transposed": bool(experts.is_transposed),
    }


def routers(model: nn.Module) -> Iterator[nn.Module]:
    """The layers that score the experts for each token.

    A router is a sibling of the experts with one output for each of them. A shared expert or an
    attention may have that width by chance, but it also has a layer that leads back to the hidden
    size, which a router lacks.
    """
    for parent in model.modules():
        for experts in filter(_holds_experts, parent.children()):
            count, *sizes = _within(experts).down_proj.shape
            hidden = sizes[bool(_within(experts).is_transposed)]
            for other in parent.children():
                layers = [m for m in other.modules() if _outputs(m) and other is not experts]
                outputs = [_outputs(layer) for layer in layers]
                if count in outputs and (len(layers) == 1 or hidden not in outputs):
                    yield from layers


def _within(module: nn.Module) -> nn.Module:
    """The module inside a PEFT wrapper, or else the module itself."""
    return module.get_base_layer() if hasattr(type(module), "get_base_layer") else module


def _holds_experts(module: nn.Module) -> bool:
    experts = _within(module)
    return is_experts(experts) and getattr(getattr(experts, "down_proj", None), "ndim", 0) == 3


def _outputs(module: nn.Module) -> int:
    """The number of rows of the module's weight, or 0 if that is not a matrix."""
    weight = dict(module.named_parameters(recurse=False)).get("weight")
    is_matrix = weight is not None and not nn.parameter.is_lazy(weight) and weight.ndim == 2
    return int(weight.shape[0]) if weight is not None and is_matrix else 0
