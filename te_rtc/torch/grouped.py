"""Layers on the grouped GEMM: a mixture of experts, and a linear layer for each group of rows."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from te_rtc.core.errors import require_bool, require_int
from te_rtc.torch.fp8_module import Fp8Module, Parts
from te_rtc.torch.operators import differentiable
from te_rtc.torch.optim_step import is_capturing
from te_rtc.torch.parameters import (
    InitMethod,
    ignore_extra_state,
    parameter,
    require_sizes,
    require_tensor,
    reset_linear,
    result_dtype,
)
from te_rtc.torch.weight_amaxes import guesses_for
from te_rtc.training import Recipe
from te_rtc.training import experts as rules
from te_rtc.training.grouped import grouped_dense, require_grouped_recipe
from te_rtc.training.linear import Linear
from te_rtc.training.recipes import DEFAULT_RECIPE

run_experts = differentiable("experts", rules.experts)
run_grouped = differentiable("grouped_dense", grouped_dense)


def experts(
    x: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    *,
    activation: str = "swiglu",
    recipe: Recipe | None = DEFAULT_RECIPE,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    transposed: bool = False,
    alternating: bool = False,
    alpha: float | None = None,
    limit: float | None = None,
    offset: float | None = None,
) -> Tensor:
    """Each token's weighted sum of its experts' MLPs, with all six GEMMs in FP8 under `recipe`.

    x is [..., hidden]. `top_k_index` (int32 or int64) and `top_k_weights` are [..., k]. An id
    outside [0, experts) adds exact zeros in both passes. Nothing waits for the GPU.

    `gate_up` is [experts, 2 * inner, hidden] and `down` is [experts, hidden, inner]; with
    `transposed`, their last two axes trade places. The biases are [experts, 2 * inner] and
    [experts, hidden]. The gate is the first half of `gate_up`'s outputs, or with `alternating` the
    even ones. `activation`, `alpha`, `limit` and `offset` are as in te.activation; one that has no
    gate takes `inner` in place of 2 * inner.

    `recipe` is Float8CurrentScaling, Float8BlockScaling, or None for GEMMs in 16 bits. The result
    has autocast's dtype, or x's. Runs on compute capability 8.0 and later.
    """
    require_grouped_recipe(recipe)
    layers = []
    for name, weight, bias in ("gate_up", gate_up, gate_up_bias), ("down", down, down_bias):
        require_tensor(name, weight)
        biases, guesses = () if bias is None else (bias,), guesses_for((weight,), recipe)
        layers.append(Linear((weight,), biases, recipe, transposed, amax_guesses=guesses))
    return run_experts(
        x,
        top_k_index,
        top_k_weights,
        *layers,
        result_dtype(x),
        activation=activation,
        alternating=alternating,
        alpha=alpha,
        limit=limit,
        offset=offset,
    )


class GroupedLinear(Fp8Module):
    """`layer(inp, m_splits)`: the next m_splits[i] rows of inp times weight{i}.T, plus bias{i}.

    `m_splits` is a list, or a tensor of integers. One on the GPU is never read by the host, and can
    be captured: a negative size then counts as 0, and rows past the last group give zeros.

    `recipe` is as in `functional.experts`. With one scale for each tensor, the groups share it.
    """

    def __init__(
        self,
        num_gemms: int,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        init_method: InitMethod | None = None,
        params_dtype: torch.dtype | None = None,
        device: Any = None,
        recipe: Recipe | None = DEFAULT_RECIPE,
    ) -> None:
        require_sizes(num_gemms=num_gemms, in_features=in_features, out_features=out_features)
        require_bool("bias", bias)
        super().__init__(recipe, device=device)
        self.num_gemms, self.in_features, self.out_features = num_gemms, in_features, out_features
        self.use_bias, self._init_method = bias, init_method
        make = partial(parameter, out_features, dtype=params_dtype, device=device)
        for i in range(num_gemms):
            self.register_parameter(f"weight{i}", make(in_features))
            self.register_parameter(f"bias{i}", make() if bias else None)
        self.register_load_state_dict_pre_hook(ignore_extra_state)
        self.reset_parameters()

    def _each(self, name: str) -> tuple[Any, ...]:
        return tuple([getattr(self, f"{name}{i}") for i in range(self.num_gemms)])

    def _gemm_parameters(self) -> list[Parts]:
        return [(self._each("weight"), self._each("bias") if self.use_bias else ())]

    def _adopt(self, recipe: Recipe | None, device: Any) -> None:
        require_grouped_recipe(recipe)
        super()._adopt(recipe, device)

    def reset_parameters(self) -> None:
        for weight, bias in zip(self._each("weight"), self._each("bias"), strict=True):
            reset_linear(weight, bias, self._init_method)

    def forward(self, inp: Tensor, m_splits: Sequence[int] | Tensor) -> Tensor:
        rows, (layer,) = rows_of(inp, self.in_features), self._dense_record().linears
        y = run_grouped(rows, layer, group_ends(m_splits, self.num_gemms, rows), result_dtype(inp))
        return y.view(*inp.shape[:-1], self.out_features)

    def extra_repr(self) -> str:
        sizes = f"{self.num_gemms}, {self.in_features}, {self.out_features}"
        return f"{sizes}, bias={self.use_bias}, recipe={self.recipe and type(self.recipe).__name__}"


def rows_of(inp: Tensor, features: int) -> Tensor:
    require_tensor("inp", inp)
    if inp.shape[-1:] != (features,):
        raise ValueError(f"inp has shape {tuple(inp.shape)}; use one that ends in {features}")
    return inp.reshape(-1, features)


def group_ends(m_splits: Sequence[int] | Tensor, groups: int, rows: Tensor) -> Tensor:
    if isinstance(m_splits, Tensor):
        if m_splits.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"m_splits is {m_splits.dtype}; use int32 or int64")
        if m_splits.shape != (groups,):
            raise ValueError(f"m_splits has shape {tuple(m_splits.shape)}; use ({groups},)")
        if not m_splits.is_cpu or torch.compiler.is_compiling():
            ends = m_splits.to(rows.device).clamp(0, len(rows)).cumsum(0)
            return ends.clamp(max=len(rows)).int()
    sizes = group_sizes(m_splits, groups, rows)
    if torch.compiler.is_compiling() or is_capturing(rows.device):
        return torch.tensor(sizes, device=rows.device).cumsum(0).int()
    # A blocking copy would wait for all the work that is queued on the GPU.
    ends = torch.tensor([*accumulate(sizes)], dtype=torch.int32, device="cpu")
    return (ends.pin_memory() if rows.is_cuda else ends).to(rows.device, non_blocking=True)


def group_sizes(m_splits: Sequence[int] | Tensor, groups: int, rows: Tensor) -> Sequence[int]:
    """Checks the groups' sizes, and returns them as Python integers."""
    sizes = m_splits.tolist() if isinstance(m_splits, Tensor) else m_splits
    if not isinstance(sizes, list | tuple):
        raise TypeError(f"m_splits is of type {type(sizes).__name__}; use a list or a tensor")
    for size in sizes:
        require_int("a size in m_splits", size)
    if len(sizes) != groups or min(sizes) < 0 or sum(sizes) != len(rows):
        raise ValueError(
            f"m_splits is {sizes}; use {groups} sizes, none negative, that sum to "
            f"the {len(rows)} rows of inp"
        )
    return sizes
