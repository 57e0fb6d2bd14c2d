"""Decides what becomes of every module first, so that an error leaves the model as it was."""

import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import nn

from te_rtc.torch.convert import skip_reasons
from te_rtc.torch.convert.hf import experts
from te_rtc.torch.convert.hooks import offload_hooks
from te_rtc.torch.convert.likeness import Checks
from te_rtc.torch.convert.multihead import Fp8MultiheadAttention
from te_rtc.torch.convert.patterns import NoMatch, match_linear, match_rmsnorm
from te_rtc.torch.convert.replacements import Fp8Linear, FusedNorm, FusedRmsNorm, Replacement
from te_rtc.torch.convert.selection import select
from te_rtc.torch.convert.skip_reasons import ADAPTER
from te_rtc.torch.fp8_module import Fp8Module
from te_rtc.torch.parents import is_peft
from te_rtc.training.recipes import DelayedScaling, Recipe

ALREADY = "it already runs on te_rtc"


class Change(NamedTuple):
    replacement: type[Replacement]
    attributes: dict[str, Any]


class Plan:
    """Each module with parameters of its own is in `changes` or in `reasons`."""

    def __init__(
        self,
        model: nn.Module,
        recipe: Recipe | None,
        skip: str | Iterable[str],
        include: str | Iterable[str],
    ) -> None:
        self.names = {module: name for name, module in model.named_modules()}
        self.skipped = {
            inner: pattern
            for pattern, matches in select(model, "skip", skip).items()
            for match in matches
            for inner in match.modules()
        }
        self.changes: dict[nn.Module, Change] = {}
        self.reasons: dict[nn.Module, str] = {}
        self.checks = Checks()
        self._recipe = recipe
        self._overridable: dict[nn.Module, Change] = {}
        self._offloaded = offload_hooks(model)
        self._of_place = skip_reasons.cautions_of_place(model)
        self._routers = dict.fromkeys(experts.routers(model), experts.ROUTER)
        self._of_peft = skip_reasons.peft_cautions(model)
        for module in self.names:
            if _linear_base(module) or next(module.parameters(recurse=False), None) is not None:
                self._decide(module)
        for pattern, matches in select(model, "include", include).items():
            self._include(pattern, matches)

    def device(self, module: nn.Module) -> Any:
        """Where `module` computes. Between passes, an offloaded weight is on the meta device."""
        holder = next(m for m in module.modules() if any(True for _ in m.parameters(recurse=False)))
        if hook := self._offloaded.get(holder):
            return hook.execution_device
        return next(holder.parameters()).device

    def is_offloaded(self, module: nn.Module) -> bool:
        return module in self._offloaded

    def _decide(self, module: nn.Module) -> None:
        if module in self.skipped:
            earlier = ", but it already runs on te_rtc" if _is_ours(module) else ""
            self.reasons[module] = f"skip has {self.skipped[module]!r}{earlier}"
            return
        change = self._change(module)
        if isinstance(change, str):
            is_adapter = self._of_peft.get(module) == ADAPTER and change != ALREADY
            self.reasons[module] = ADAPTER if is_adapter else change
        elif caution := self._caution(module):
            self.reasons[module], self._overridable[module] = caution, change
        else:
            self.changes[module] = change
            if change.replacement is Fp8MultiheadAttention:
                skip_reasons.expect_call(module.out_proj, self._of_place)

    def _change(self, module: nn.Module) -> Change | str:
        kind, base = type(module), _linear_base(module)
        has_gemms = base or isinstance(module, nn.MultiheadAttention)
        if _keeps_state_where_offloaded(self._recipe, self._offloaded.get(module)) and has_gemms:
            return "accelerate offloads its buffers, so it cannot keep the state of DelayedScaling"
        if isinstance(module, nn.MultiheadAttention) and not _is_ours(module):
            refusal = Fp8MultiheadAttention._refusal(module)
            refusal = refusal or skip_reasons.ragged_widths(module, self._recipe)
            return refusal or Change(Fp8MultiheadAttention, {})
        ragged = skip_reasons.ragged_widths(module, self._recipe) if has_gemms else None
        if _is_ours(module):
            return f"{ragged}, so it keeps its recipe" if ragged else ALREADY
        if ragged:
            return ragged
        if experts.is_experts(module):
            try:
                return Change(experts.Fp8Experts, experts.attributes_for(module))
            except NoMatch as why:
                return str(why)
        if not base and module in self._routers:
            return experts.ROUTER
        if any(kind.forward is norm.forward for norm in (nn.LayerNorm, nn.RMSNorm)):
            refusal = skip_reasons.cannot_replace(module) or FusedNorm._clash(module)
            return refusal or Change(FusedNorm, {})
        if not base and (kind.__module__.startswith("torch.nn.") or not _has_one_vector(module)):
            return f"{kind.__name__} is not supported yet, so it stays in its own precision"
        replacement = Fp8Linear if base else FusedRmsNorm
        if text := skip_reasons.cannot_replace(module) or replacement._clash(module):
            return text
        try:
            if not base:
                return Change(FusedRmsNorm, {"_formula": self.checks.once(match_rmsnorm, module)})
            if kind.forward is not base.forward:
                match_linear(module, transposed=base is not nn.Linear)
        except NoMatch as why:
            own = f"{kind.__name__} has a forward of its own: " if base else ""
            return f"{own}{why}"
        return Change(Fp8Linear, {"transposed": base is not nn.Linear})

    def _caution(self, module: nn.Module) -> str | None:
        caution = self._of_peft.get(module) or self._routers.get(module)
        if experts.is_experts(module):
            return caution  # its forward is still called, and so are its hooks
        if base := _linear_base(module):
            caution = caution or self._of_place.get(module)
            if type(module).forward is not base.forward:
                caution = caution or skip_reasons.subclass_caution(type(module))
        return caution or skip_reasons.own_caution(module)

    def _include(self, pattern: str, matches: list[nn.Module]) -> None:
        """Overrides the cautions in `matches`. Raises if that leaves a layer that was asked for."""
        within = dict.fromkeys(inner for match in matches for inner in match.modules())
        # To include a block is not to include its adapters: they must be named.
        asked = [m for m in within if self._of_peft.get(m) != ADAPTER or m in matches]
        for module in asked:
            if module in self._overridable:
                self.changes[module] = self._overridable.pop(module)
                del self.reasons[module]
        refused = [m for m in asked if self.reasons.get(m, ALREADY) != ALREADY]
        if any(m in self.changes or self.reasons.get(m) == ALREADY for m in asked):
            refused = [m for m in refused if _linear_base(m) and m not in self.skipped]
        elif not refused:
            raise ValueError(f"include has {pattern!r}, which matches no layer with parameters")
        if refused:
            name, reason = self.names[refused[0]] or "the model", self.reasons[refused[0]]
            raise ValueError(
                f"include has {pattern!r}, but {name} cannot be converted: {reason}. "
                "Use a pattern that leaves it out"
            )


def _is_ours(module: nn.Module) -> bool:
    is_native = type(module).__module__.startswith("te_rtc.")
    return is_native or isinstance(module, Replacement | Fp8Module)


def _keeps_state_where_offloaded(recipe: Recipe | None, hook: Any) -> bool:
    """Accelerate would fetch the state from the checkpoint before each pass, and drop it after."""
    return isinstance(recipe, DelayedScaling) and hook is not None and hook.offload_buffers


def _linear_base(module: nn.Module) -> type[nn.Module] | None:
    if is_peft(module):  # some tuners' wrappers derive from nn.Linear
        return None
    conv1d = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", nn.Linear)
    return next((base for base in (nn.Linear, conv1d) if isinstance(module, base)), None)


def _has_one_vector(module: nn.Module) -> bool:
    match list(module.named_parameters()):
        case [("weight", weight)] if not nn.parameter.is_lazy(weight):
            return bool(weight.ndim == 1 and len(weight) > 1)
    return False
