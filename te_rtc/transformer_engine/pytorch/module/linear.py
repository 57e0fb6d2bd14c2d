"""Linear, LayerNormLinear and LayerNormMLP.

Further keywords of their constructors are those of te_rtc.transformer_engine.arguments.
"""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

import te_rtc.torch as tet
from te_rtc.torch.linear import Normalization
from te_rtc.torch.parameters import InitMethod, require_sizes
from te_rtc.transformer_engine.arguments import check, device_for
from te_rtc.transformer_engine.pytorch import distributed
from te_rtc.transformer_engine.pytorch.module.base import GemmModule
from te_rtc.transformer_engine.pytorch.module.quantized_weights import quantize_if_asked
from te_rtc.transformer_engine.pytorch.parallel import TensorParallel

Split: TypeAlias = Mapping[str, int] | Sequence[str] | None


def _sizes(split: Split, rows: int, tp: TensorParallel) -> dict[str, int] | None:
    """This process's rows of each part. Bare names share all the `rows` equally."""
    if split is None:
        return None
    sizes = split if isinstance(split, Mapping) else {name: rows // len(split) for name in split}
    return {n.rstrip("_"): tp.share("a size in parameters_split", x) for n, x in sizes.items()}


class _OneGemm(GemmModule):
    def forward(
        self,
        inp: Tensor,
        is_first_microbatch: bool | None = None,
        fp8_output: bool = False,
        fp8_grad: bool = False,
    ) -> Any:
        if fp8_output or fp8_grad:
            check(fp8_output=fp8_output, fp8_grad=fp8_grad)
        return self._pass(inp, None, is_first_microbatch)


class Linear(_OneGemm):
    """y = inp @ weight.T + bias.

    It is no nn.Linear, or the libraries that replace those would replace it too.
    """

    def __init__(
        self,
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
        parameters_split: Split = None,
        device: Any = None,
        *,
        save_original_input: bool = False,
        **others: Any,
    ) -> None:
        self._tp = tp = TensorParallel.of(
            tp_group, tp_size, sequence_parallel, get_rng_state_tracker
        )
        check(parallel_mode=parallel_mode, **others)
        require_sizes(in_features=in_features, out_features=out_features)
        super().__init__(None, 1, params_dtype, device_for(device))
        columns, self.rng_tracker_name = tp.along("column", parallel_mode), rng_tracker_name
        split = _sizes(parameters_split, out_features, columns)
        in_features = tp.along("row", parallel_mode).share("in_features", in_features)
        out_features = columns.share("out_features", out_features)
        self.in_features, self.out_features = in_features, out_features
        self.save_original_input = save_original_input
        self._add_parts(split, out_features, in_features, bias, init_method)
        self._configure(return_bias, fuse_wgrad_accumulation)
        self._parallelize(parallel_mode)
        self.reset_parameters()
        quantize_if_asked(self)


class LayerNormLinear(_OneGemm, tet.LayerNormLinear):  # type: ignore[misc]
    """A norm whose kernel casts its result, and a Linear."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        eps: float = 1e-5,
        sequence_parallel: bool = False,
        fuse_wgrad_accumulation: bool = False,
        tp_group: Any = None,
        tp_size: int = 1,
        get_rng_state_tracker: Any = None,
        init_method: InitMethod | None = None,
        bias: bool = True,
        normalization: Normalization = "LayerNorm",
        return_bias: bool = False,
        params_dtype: torch.dtype | None = None,
        parallel_mode: str | None = None,
        return_layernorm_output: bool = False,
        return_layernorm_output_gathered: bool = False,
        parameters_split: Split = None,
        zero_centered_gamma: bool = False,
        device: Any = None,
        **others: Any,
    ) -> None:
        self._tp = tp = TensorParallel.of(
            tp_group, tp_size, sequence_parallel, get_rng_state_tracker
        )
        check(parallel_mode=parallel_mode, **others)
        if tp.along("row", parallel_mode).size > 1:
            raise ValueError("parallel_mode is 'row', but a norm needs whole rows; use 'column'")
        columns = tp.along("column", parallel_mode)
        super().__init__(
            in_features,
            columns.share("out_features", out_features),
            eps,
            bias=bias,
            normalization=normalization,
            zero_centered_gamma=zero_centered_gamma,
            parameters_split=_sizes(parameters_split, out_features, columns),
            init_method=init_method,
            params_dtype=params_dtype,
            device=device_for(device),
            recipe=None,
        )
        self.return_layernorm_output = return_layernorm_output
        self.return_layernorm_output_gathered = return_layernorm_output_gathered
        self._configure(return_bias, fuse_wgrad_accumulation)
        self._parallelize(parallel_mode)
        quantize_if_asked(self)


class LayerNormMLP(GemmModule, tet.LayerNormMLP):
    """A norm, a Linear, an activation and a Linear. With `checkpoint` it saves only its input."""

    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        eps: float = 1e-5,
        sequence_parallel: bool = False,
        return_bias: bool = False,
        get_rng_state_tracker: Any = None,
        tp_group: Any = None,
        tp_size: int = 1,
        init_method: InitMethod | None = None,
        bias: bool = True,
        normalization: Normalization = "LayerNorm",
        activation: str = "gelu",
        *,
        output_layer_init_method: InitMethod | None = None,
        fuse_wgrad_accumulation: bool = False,
        params_dtype: torch.dtype | None = None,
        return_layernorm_output: bool = False,
        zero_centered_gamma: bool = False,
        device: Any = None,
        checkpoint: bool = False,
        set_parallel_mode: bool = False,
        return_layernorm_output_gathered: bool = False,
        **others: Any,
    ) -> None:
        self._tp = tp = TensorParallel.of(
            tp_group, tp_size, sequence_parallel, get_rng_state_tracker
        )
        check(**others)
        tp.require_mode(set_parallel_mode)
        super().__init__(
            hidden_size,
            tp.share("ffn_hidden_size", ffn_hidden_size),
            eps,
            bias=bias,
            normalization=normalization,
            zero_centered_gamma=zero_centered_gamma,
            activation=activation,
            init_method=init_method,
            output_layer_init_method=output_layer_init_method,
            params_dtype=params_dtype,
            device=device_for(device),
            recipe=None,
        )
        self.return_layernorm_output, self.checkpoint = return_layernorm_output, checkpoint
        self.return_layernorm_output_gathered = return_layernorm_output_gathered
        self._configure(return_bias, fuse_wgrad_accumulation)
        self._parallelize("column", "row")
        quantize_if_asked(self)

    def forward(self, inp: Tensor, is_first_microbatch: bool | None = None) -> Any:  # type: ignore[override]
        args = inp, self.activation, is_first_microbatch
        if self.checkpoint:
            return distributed.checkpoint(self._pass, *args, use_reentrant=False)
        return self._pass(*args)
