"""Transformer Engine's default device, and its arguments that this package does not act on."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, float32


class Limit(NamedTuple):
    accepts: Callable[[Any], bool]
    advice: str


def _only(*values: object, advice: str) -> Limit:
    return Limit(lambda value: not isinstance(value, Tensor) and value in values, advice)


def _off(advice: str) -> Limit:
    return _only(None, False, advice=advice)


def _alone(advice: str) -> Limit:
    """Of a process group."""
    return Limit(lambda group: group is None or getattr(group, "size", int)() == 1, advice)


_NO_FP8_TENSORS = "layers pass no FP8 tensors to each other, so leave it out"
_BLOCKS = "weights have 128 x 128 blocks and all else 1 x 128, so leave it out"
_FLOAT32_STATE = _only(float32, advice="use te_rtc.torch.optim.AdamW for a smaller state")

LIMITS: dict[str, Limit] = {
    "parallel_mode": _only(None, "column", "row", advice='use "column", "row" or None'),
    "dist_process_group": _alone("gather the whole vocabulary's logits, and leave it out"),
    "delay_wgrad_compute": _off("leave it out, since each backward pass computes all gradients"),
    "fp8_output": _off(_NO_FP8_TENSORS),
    "fp8_grad": _off(_NO_FP8_TENSORS),
    "activation_params": _only(None, {}, advice="leave it out, or call functional.activation"),
    "calibrating": _off("leave it out, since a new scale is taken from the tensor's own amax"),
    "fp8_mha": _off("layers pass no FP8 tensors to each other, so use fp8_dpa alone"),
    "scaling_factor_compute_algo": _off("leave it out, and lower the scales with margin"),
    "x_block_scaling_dim": _only(1, advice=_BLOCKS),
    "w_block_scaling_dim": _only(2, advice=_BLOCKS),
    "grad_block_scaling_dim": _only(1, advice=_BLOCKS),
    "return_max_logit": _off("compute it from q and k"),
    "alibi_slopes": _off("leave it out for the standard slopes, or give core_attention_bias"),
    "inference_params": _off(
        'keep k and v yourself, and give them to DotProductAttention with "causal_bottom_right"'
    ),
    "bias_correction": _only(True, advice="leave it out, since Adam's bias is always corrected"),
    "master_weight_dtype": _FLOAT32_STATE,
    "exp_avg_dtype": _FLOAT32_STATE,
    "exp_avg_sq_dtype": _FLOAT32_STATE,
    "use_decoupled_grad": _off("leave it out, and put each gradient in its parameter's grad"),
    "set_grad_none": _only(None, True, advice="leave it out, and give zero_grad set_to_none"),
    "sample_kwargs": _only(None, {}, advice="wrap the module so that it takes them by position"),
    "cache_quantized_params": _off("leave it out, and the graph casts the weights in each pass"),
}

# They change speed, memory or messages, or matter only beside an argument that LIMITS refuses.
INERT = frozenset(
    (
        *("name", "layer_number", "seq_length", "micro_batch_size", "sm_margin"),
        *("symmetric_ar_type", "distribute_saved_activations"),
        *("ub_name", "ub_tp_comm_overlap", "ub_bulk_dgrad", "ub_bulk_wgrad"),
        *("ub_overlap_ag", "ub_overlap_rs", "ub_overlap_rs_dgrad"),
        *("cp_global_ranks", "cp_stream", "cp_comm_type"),
        *("max_seqlen_q", "max_seqlen_kv", "fast_zero_fill", "pad_between_seqs"),
        *("checkpoint_core_attention", "is_cg_capturable", "store_param_remainders"),
    )
)


def device_for(device: Any) -> Any:
    """By default the GPU if there is one, unless PyTorch's default device has been set."""
    is_unset = device is None and torch.get_default_device().type == "cpu"
    return "cuda" if is_unset and torch.cuda.is_available() else device


def check(**arguments: object) -> None:
    """Raises for any argument that would make Transformer Engine compute something else."""
    for name, value in arguments.items():
        if name in INERT:
            continue
        if name not in LIMITS:
            raise TypeError(f"{name} is not an argument that te_rtc knows here; leave it out")
        if not LIMITS[name].accepts(value):
            came = "a tensor" if isinstance(value, Tensor) else repr(value)
            raise ValueError(f"{name} is {came}; {LIMITS[name].advice}")
