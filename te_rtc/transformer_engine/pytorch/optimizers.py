"""FusedAdam."""

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from te_rtc.core.errors import require_choice
from te_rtc.interop import torch_private
from te_rtc.torch.frozen.trainable import LOSES_UPDATES, QuantizedWeight
from te_rtc.torch.optim import AdamW, first_state
from te_rtc.transformer_engine.arguments import check

__all__ = ["FusedAdam"]


class FusedAdam(AdamW):
    """te_rtc's AdamW with Transformer Engine's defaults: float32 moments, and no weight decay.

    Our kernel keeps float32 moments only beside a float32 copy of a 16-bit parameter. Without
    `master_weights`, each step first sets that copy to the parameter.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        adam_w_mode: bool = True,
        capturable: bool = False,
        master_weights: bool = False,
        **others: Any,
    ) -> None:
        check(**others)
        self.adam_w_mode, self.master_weights = adam_w_mode, master_weights
        options = lr, betas, eps, weight_decay, amsgrad
        super().__init__(params, *options, capturable=capturable, master_weights=True)

    def __getstate__(self) -> dict[str, Any]:
        own = {"adam_w_mode": self.adam_w_mode, "master_weights": self.master_weights}
        return {**super().__getstate__(), **own}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._require_decoupled(self.defaults | param_group)
        check(bias_correction=param_group.get("bias_correction", True))
        super().add_param_group(param_group)

    def _require_decoupled(self, group: dict[str, Any]) -> None:
        if group["weight_decay"] and not self.adam_w_mode:
            raise ValueError(
                "adam_w_mode is False, with a weight_decay; use torch.optim.Adam(fused=True)"
            )

    def _update(self) -> Tensor | None:
        for group in self.param_groups:  # a schedule may have changed it
            self._require_decoupled(group)
            if not self.master_weights and any(map(_needs_master, group["params"])):
                raise ValueError(f"master_weights is False, but {LOSES_UPDATES}")
        if not self.master_weights:
            params = [param for param, state in self.state.items() if "master_param" in state]
            torch_private.copy_each([self.state[p]["master_param"] for p in params], params)
        return super()._update()

    def initialize_state(self, param: Tensor, store_param_remainders: bool = False) -> None:
        """As the first step would, so that `set_scaled_state` can give it a better master."""
        groups = [group for group in self.param_groups if any(x is param for x in group["params"])]
        if not groups:
            raise ValueError("param is not among the optimizer's; give it to add_param_group first")
        self.state[param] = first_state(param, groups[0])

    def get_unscaled_state(self, param: Tensor, state_name: str) -> Tensor:
        """In float32, and not a copy. A plain float32 parameter is its own master."""
        masters = ("master_param",) if self.master_weights else ()
        require_choice("state_name", state_name, ("exp_avg", "exp_avg_sq", *masters))
        if not self.state.get(param):
            self.initialize_state(param)
        return self.state[param].get(state_name, param).detach()

    def set_scaled_state(self, param: Tensor, state_name: str, unscaled_state: Tensor) -> None:
        if unscaled_state.shape != param.shape:
            raise ValueError(
                f"unscaled_state has shape {tuple(unscaled_state.shape)}; use {tuple(param.shape)}"
            )
        self.get_unscaled_state(param, state_name).copy_(unscaled_state.detach())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Transformer Engine counts the steps of a group, and PyTorch those of a parameter."""
        states, groups = dict(state_dict["state"]), []
        for group in state_dict["param_groups"]:
            check(bias_correction=group.get("bias_correction", True))
            groups.append({name: value for name, value in group.items() if name != "step"})
            for key in states.keys() & group["params"] if "step" in group else ():
                states[key] = {"step": group["step"], **states[key]}
        masters = [each["master_param"] for each in states.values() if "master_param" in each]
        if not all(master.is_floating_point() for master in masters):
            raise ValueError(
                "the state dict has master weights as remainders; save it from an optimizer with "
                "store_param_remainders=False"
            )
        super().load_state_dict({**state_dict, "state": states, "param_groups": groups})


def _needs_master(param: Tensor) -> bool:
    return type(param) is QuantizedWeight and param.grad is not None
