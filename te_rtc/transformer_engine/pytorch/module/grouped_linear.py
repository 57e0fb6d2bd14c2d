"""A linear layer for each group of rows, as for the experts of a mixture."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from te_rtc.torch.fp8_module import Parts
from te_rtc.torch.frozen import FrozenWeight
from te_rtc.torch.grouped import group_ends, group_sizes, rows_of, run_grouped
from te_rtc.torch.parameters import InitMethod, parameter, require_sizes, result_dtype
from te_rtc.training import Float8BlockScaling, Float8CurrentScaling
from te_rtc.training.layers import Dense
from te_rtc.transformer_engine.arguments import check, device_for
from te_rtc.transformer_engine.pytorch.module.base import GemmModule
from te_rtc.transformer_engine.pytorch.module.quantized_weights import quantize_if_asked
from te_rtc.transformer_engine.pytorch.parallel import TensorParallel


class GroupedLinear(GemmModule):
    """Parameters: weight0, bias0, weight1 and so on.

    It is one grouped GEMM where that kernel has the recipe and the dtype. Otherwise each group has
    a GEMM of its own, as in Transformer Engine.
    """

    def __init__(
        self,
        num_gemms: int,
        in_features: int,
        out_features: int,
        sequence_parallel: bool = False,
        fuse_wgrad_accumulation: bool = False,
        tp_group: Any = None,
        tp_size: int = 1,
        get_rng_state_tracker: Any = None,
        rng_tracker_name: str | None = None,
        init_method: InitMethod | None = None,
        bias: bool = True,
        return_bias: bool = False,
        params_dtype: torch.dtype | None = None,
        parallel_mode: str | None = None,
        device: Any = None,
        *,
        save_original_input: bool = False,
        **others: Any,
    ) -> None:
        self._tp = tp = TensorParallel.of(
            tp_group, tp_size, sequence_parallel, get_rng_state_tracker
        )
        check(parallel_mode=parallel_mode, **others)
        require_sizes(num_gemms=num_gemms, in_features=in_features, out_features=out_features)
        if tp.along("row", parallel_mode).size > 1 and bias and not return_bias:
            raise ValueError("bias is True, and every process would add it; use return_bias=True")
        super().__init__(None, num_gemms, params_dtype, device_for(device))
        in_features = tp.along("row", parallel_mode).share("in_features", in_features)
        out_features = tp.along("column", parallel_mode).share("out_features", out_features)
        self.rng_tracker_name = rng_tracker_name
        self.num_gemms, self.in_features, self.out_features = num_gemms, in_features, out_features
        self.save_original_input = save_original_input
        for i in map(str, range(num_gemms)):
            setattr(self, f"weight{i}", parameter(out_features, in_features, **self._made_as))
            setattr(self, f"bias{i}", parameter(out_features, **self._made_as) if bias else None)
            self._init_methods[i] = init_method
        self._configure(return_bias, fuse_wgrad_accumulation)
        self._parallelize(*[parallel_mode] * num_gemms)
        self._gathers = self._reduces = False  # the caller moves the tokens
        self.reset_parameters()
        quantize_if_asked(self)

    def _each(self, name: str) -> list[Any]:
        return [getattr(self, name + suffix) for suffix in self._init_methods]

    def _gemm_parameters(self) -> list[Parts]:
        pairs = zip(self._each("weight"), self._each("bias"), strict=True)
        return [((weight,), () if bias is None else (bias,)) for weight, bias in pairs]

    def _all_parameters(self) -> Parts:
        return tuple(self._each("weight")), tuple(self._each("bias")) if self.use_bias else ()

    def _returns_bias_of(self, index: int) -> bool:
        return True

    def _is_one_gemm(self, dtype: torch.dtype | None) -> bool:
        if isinstance(self.weight0, FrozenWeight):  # each has its own scales, and is read in place
            return False
        has_recipe = isinstance(self._recipe, Float8CurrentScaling | Float8BlockScaling)
        has_kernel = has_recipe if self.fp8 else dtype != torch.float32
        return has_kernel and not (self.fuse_wgrad_accumulation or self.save_original_input)

    def _cast_weights(self) -> None:
        is_one = self._is_one_gemm(None)
        self._cache_casts([self._all_parameters()] if is_one else self._gemm_parameters())

    def forward(
        self, inp: Tensor, m_splits: Sequence[int] | Tensor, is_first_microbatch: bool | None = None
    ) -> Any:
        """`m_splits` has each group's number of rows. `return_bias` adds a list of the biases."""
        dtype, x = result_dtype(inp), rows_of(inp, self.in_features)
        sizes = group_sizes(m_splits, self.num_gemms, x)
        self._begin(is_first_microbatch)
        if self._is_one_gemm(dtype):
            (linear,) = self._dense_record(parameters=[self._all_parameters()]).linears
            y = run_grouped(x, linear, group_ends(sizes, self.num_gemms, x), dtype)
        else:
            y = self._group_by_group(x.split(sizes), dtype)
        self._end(y, is_first_microbatch)
        y = y.view(*inp.shape[:-1], self.out_features)
        if self.return_bias:
            return y, [None if bias is None else bias.to(dtype) for bias in self._each("bias")]
        return y

    def _group_by_group(self, groups: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        """The groups share one vector of delayed scales, all of which the first GEMM advances."""
        linears, _, _, state = self._dense_record()
        results = []
        for i, (x, linear) in enumerate(zip(groups, linears, strict=True)):
            own = state and state._replace(place=(i, len(groups)), is_due=state.is_due and i == 0)
            results.append(self._dense(x, Dense((linear,), state=own), dtype))
        return torch.cat(results)
