"""Optimizers for PyTorch."""

import math
from collections.abc import Callable
from contextlib import suppress
from itertools import compress, count
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from te_rtc.core.dtypes import as_dtype, uint8
from te_rtc.core.errors import SetupError, require_bool, require_number
from te_rtc.interop import torch_private
from te_rtc.ops.adamw.plan import likely_kernels
from te_rtc.ops.adamw.records import AdamWArgs, Roster, Settings
from te_rtc.runtime import devices, warmup
from te_rtc.torch import optim_codes
from te_rtc.torch.frozen import plain
from te_rtc.torch.frozen.trainable import LOSES_UPDATES, QuantizedWeight
from te_rtc.torch.optim_step import Stepper, is_capturing
from te_rtc.torch.weight_amaxes import PITCH, WeightAmaxes

__all__ = ["AdamW"]

_STATE_VERSION = 1  # of what a state dict holds beyond torch.optim.AdamW's
_REFUSED = {"amsgrad": True, "differentiable": True, "foreach": True, "fused": False}
# How this optimizer runs, which a loaded state dict does not change.
_OWN_OPTIONS = (
    "foreach",
    "fused",
    "capturable",
    "master_weights",
    "eight_bit_moments",
    "max_grad_norm",
)
_MOMENTS = {"exp_avg": True, "exp_avg_sq": False}  # whether each has a sign


class AdamW(torch.optim.Optimizer):  # type: ignore[misc]
    """torch.optim.AdamW in a few launches, with unscaling and clipping, and no wait for the GPU.

    BF16 parameters have BF16 moments, and all three are rounded stochastically. With
    `master_weights`, which FP16 parameters need, a 16-bit parameter has a float32 copy and float32
    moments. `eight_bit_moments` keeps each moment in a byte, whatever the parameter's type.

    `max_grad_norm` clips the norm of all the gradients together, and leaves that norm in
    `grad_norm`. Gradients are never written. `amsgrad`, `differentiable`, `foreach=True` and
    `fused=False` are refused. State dicts go to and from torch.optim.AdamW.
    """

    _step_supports_amp_scaling = True  # GradScaler then sets `grad_scale` and `found_inf`

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        max_grad_norm: float | None = None,
        master_weights: bool = False,
        eight_bit_moments: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "foreach": foreach,
            "capturable": capturable,
            "differentiable": differentiable,
            "fused": True if fused is None else fused,  # PyTorch then leaves `step` on the GPU
            "decoupled_weight_decay": True,
            "max_grad_norm": max_grad_norm,
            "master_weights": master_weights,
            "eight_bit_moments": eight_bit_moments,
            "state_version": _STATE_VERSION,
        }
        super().__init__(params, defaults)
        self._start()
        for group in self.param_groups:
            _compile_ahead(group)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.defaults, *self.param_groups:
            group.setdefault("eight_bit_moments", False)
        self._start()

    def _start(self) -> None:
        """Publishes the amaxes now, so that the first step runs the same kernels as the rest."""
        self._stepper = Stepper()
        self.grad_norm: Tensor | None = None
        self._amaxes: WeightAmaxes = vars(self).get("_amaxes") or WeightAmaxes()
        if params := _params_of(self.param_groups):
            self._amaxes.publish(params, params[0].device)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        try:
            _require_valid(self.param_groups[-1])
            self._clips()
        except (TypeError, ValueError):
            self.param_groups.pop()
            raise

    @torch_private.hidden_from_compiler
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            self.grad_norm = self._update()
        return loss

    def _update(self) -> Tensor | None:
        params: list[Tensor] = []
        grads: list[Tensor] = []
        groups: list[int] = []
        slots: list[int] = []
        every_slot = count(0, PITCH)
        for index, group in enumerate(self.param_groups):
            for param, slot in zip(group["params"], every_slot, strict=False):
                if (grad := param.grad) is not None:
                    params.append(param)
                    grads.append(grad)
                    slots.append(slot)
            groups += [index] * (len(params) - len(groups))
        if not params:
            return None
        states = [self.state[param] for param in params]
        if not all(states):
            for param, index, state in zip(params, groups, states, strict=True):
                state.update(state or first_state(param, self.param_groups[index]))
        rows = [_settings(group) for group in self.param_groups]
        has_master = ["master_param" in state for state in states]
        quantized = {i: x for i, x in enumerate(params) if type(x) is QuantizedWeight}
        for i, weight in quantized.items():  # the kernel sees only the master, as the parameter
            params[i], has_master[i] = states[i]["master_param"], False
            weight.pass_writes_to(params[i])
        args: AdamWArgs = AdamWArgs(
            params,
            grads,
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
            [state["step"] for state in states],
            [state["master_param"] for state in compress(states, has_master)],
            self._stepper.settings(rows, params[0].device),
            self._amaxes.publish(_params_of(self.param_groups), params[0].device),
            getattr(self, "grad_scale", None),
            getattr(self, "found_inf", None),
        )
        roster = Roster(tuple(groups), tuple(slots), tuple(has_master))
        norm = self._stepper(roster, self._clips(), args)
        for i, weight in quantized.items():
            weight.round_in(params[i])
            weight.note_master()
        return norm

    def _clips(self) -> bool:
        first, *others = limits = {group["max_grad_norm"] for group in self.param_groups}
        if others:
            raise ValueError(f"max_grad_norm takes the values {limits}; use one for all groups")
        return first is not None

    def state_dict(self) -> dict[str, Any]:
        """Moments of 8 bits come out in BF16, which holds them exactly and which PyTorch loads."""

        def decode(_: object, saved: dict[str, Any]) -> None:
            keys, states = _params_of(saved["param_groups"]), saved["state"]
            for key, param in zip(keys, _params_of(self.param_groups), strict=True):
                if (state := states.get(key)) and state["exp_avg"].dtype == torch.uint8:
                    states[key] = state | {
                        name: optim_codes.decoded(state[name], param.detach(), signed)
                        for name, signed in _MOMENTS.items()
                    }

        with self.register_state_dict_post_hook(decode, prepend=True):
            saved: dict[str, Any] = super().state_dict()
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """PyTorch would round float32 state to each parameter's type, so it gets none to load."""
        states = {}

        def take(_: object, saved: dict[str, Any]) -> dict[str, Any]:
            own, theirs = self.param_groups, saved["param_groups"]
            if [len(g["params"]) for g in own] != [len(g["params"]) for g in theirs]:
                return saved  # for PyTorch to refuse
            groups = [_loaded_group(*pair) for pair in zip(own, theirs, strict=True)]
            rest = dict(saved["state"])
            for group, loaded in zip(own, groups, strict=True):
                for param, key in zip(group["params"], loaded["params"], strict=True):
                    if state := rest.pop(key, None):
                        states[param] = _loaded_state(param, group, state)
            return {**saved, "state": rest, "param_groups": groups}

        with (
            self.register_load_state_dict_pre_hook(take),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(states), True),
        ):
            super().load_state_dict(state_dict)


def _params_of(groups: list[dict[str, Any]]) -> list[Any]:
    return [param for group in groups for param in group["params"]]


def _require_valid(group: dict[str, Any]) -> None:
    pytorchs = "amsgrad", "maximize", "capturable", "differentiable"
    for name in *pytorchs, "master_weights", "eight_bit_moments":
        require_bool(name, group[name])
    for name, refused in (*_REFUSED.items(), ("decoupled_weight_decay", False)):
        if group[name] == refused:
            raise ValueError(f"{name} is {refused}; leave it out, or use torch.optim for that")
    lr, betas = group["lr"], group["betas"]
    if not isinstance(lr, Tensor):
        require_number("lr", lr, 0)
    elif lr.numel() != 1:
        raise ValueError(f"lr has shape {tuple(lr.shape)}; use a number or a tensor of one element")
    if not isinstance(betas, tuple | list) or len(betas) != 2:
        raise TypeError(f"betas is {betas!r}; use a pair of numbers")
    for index, beta in enumerate(betas):
        require_number(f"betas[{index}]", beta, 0, 1)
        if beta == 1:
            raise ValueError(f"betas[{index}] is {beta}; use a number under 1")
    require_number("eps", group["eps"], 0)
    require_number("weight_decay", group["weight_decay"], 0)
    if (limit := group["max_grad_norm"]) is not None and limit != math.inf:
        require_number("max_grad_norm", limit, 0)
        if limit == 0:
            raise ValueError("max_grad_norm is 0; use a positive number, or None not to clip")


def _settings(group: dict[str, Any]) -> Settings:
    lr: Any = group["lr"]
    beta1, beta2 = group["betas"]
    return Settings(
        lr=lr.reshape(()) if isinstance(lr, Tensor) and lr.is_cuda else float(lr),
        rate1=1 - float(beta1),
        rate2=1 - float(beta2),
        eps=float(group["eps"]),
        weight_decay=float(group["weight_decay"]),
        sign=-1.0 if group["maximize"] else 1.0,
        max_grad_norm=float(group["max_grad_norm"] or math.inf),
    )


def _state_dtype(param: Tensor, group: dict[str, Any]) -> torch.dtype:
    if param.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise TypeError(f"a parameter is {param.dtype}; use float32, bfloat16 or float16")
    if param.dtype == torch.float16 and not group["master_weights"]:
        raise TypeError(
            "a parameter is float16, in which the moments would underflow; use master_weights=True"
        )
    if isinstance(param, QuantizedWeight) and not group["master_weights"]:
        raise ValueError(f"master_weights is False, but {LOSES_UPDATES}")
    return torch.float32 if group["master_weights"] else param.dtype


def _ordinal(param: Tensor) -> int | None:
    """The GPU of a plain parameter that trains. A fake tensor may name a GPU that is absent."""
    trains_on_gpu = type(param) is nn.Parameter and param.is_cuda and param.requires_grad
    return param.device.index if trains_on_gpu else None


def _compile_ahead(group: dict[str, Any]) -> None:
    """Starts the kernels of the group's first step, which also raises whatever is wrong."""
    for (ordinal, _), param in {(_ordinal(p), p.dtype): p for p in group["params"]}.items():
        if ordinal is not None:
            with suppress(TypeError, SetupError):
                dtype = _state_dtype(param, group)
                types = (
                    as_dtype(param.dtype),
                    uint8 if group["eight_bit_moments"] else as_dtype(dtype),
                )
                clips = group["max_grad_norm"] is not None
                kernels = likely_kernels(*types, _has_master(param, dtype), clips)
                warmup.start_missing(kernels, devices.get(ordinal).gpu)


def _has_master(param: Tensor, state_dtype: torch.dtype) -> bool:
    return state_dtype != param.dtype or isinstance(param, QuantizedWeight)


def first_state(param: Tensor, group: dict[str, Any]) -> dict[str, Tensor]:
    if is_capturing(param.device):
        raise RuntimeError("a CUDA graph would reset the state; take one step before the capture")
    dtype = _state_dtype(param, group)
    state = {"step": torch.zeros((), dtype=torch.float32, device=param.device)}
    for name in _MOMENTS:
        is_coded = group["eight_bit_moments"]
        state[name] = optim_codes.zeros(param) if is_coded else torch.zeros_like(param, dtype=dtype)
    if _has_master(param, dtype):
        state["master_param"] = plain(param.detach()).to(dtype)
    if isinstance(param, QuantizedWeight):
        param.note_master()
    return state


def _loaded_group(own: dict[str, Any], saved: dict[str, Any]) -> dict[str, Any]:
    if (version := saved.get("state_version", _STATE_VERSION)) > _STATE_VERSION:
        raise ValueError(
            f"the state dict's state_version is {version}, and this te_rtc reads up to "
            f"{_STATE_VERSION}; upgrade te_rtc"
        )
    group = {**own, **saved, **{name: own[name] for name in _OWN_OPTIONS}}
    if group["weight_decay"] == 0:  # torch.optim.Adam's is then the same algorithm
        group["decoupled_weight_decay"] = True
    _require_valid(group)
    return group


def _loaded_state(param: Tensor, group: dict[str, Any], saved: dict[str, Any]) -> dict[str, Tensor]:
    dtype = _state_dtype(param, group)
    state = {"step": torch.as_tensor(saved["step"]).to(param.device, torch.float32, copy=True)}
    for name in *_MOMENTS, *["master_param"] * _has_master(param, dtype):
        value = saved.get(name, param.detach()) if name == "master_param" else saved[name]
        if value.shape != param.shape:
            raise ValueError(
                f"the state dict has an {name} of shape {tuple(value.shape)} for a parameter of "
                f"{tuple(param.shape)}; give the optimizer its parameters in the saved order"
            )
        if name in _MOMENTS and group["eight_bit_moments"]:
            state[name] = optim_codes.encoded(value, param.detach(), _MOMENTS[name])
        else:
            state[name] = plain(value).to(param.device, dtype)
    if isinstance(param, QuantizedWeight):
        param.note_master()
    return state
