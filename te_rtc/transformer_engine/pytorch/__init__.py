"""Transformer Engine's PyTorch API."""

from te_rtc.torch.frozen.trainable import QuantizedWeight as QuantizedTensor
from te_rtc.transformer_engine.pytorch import fp8, optimizers
from te_rtc.transformer_engine.pytorch.attention import (
    DotProductAttention,
    MultiheadAttention,
    RotaryPositionEmbedding,
)
from te_rtc.transformer_engine.pytorch.cross_entropy import parallel_cross_entropy
from te_rtc.transformer_engine.pytorch.distributed import checkpoint
from te_rtc.transformer_engine.pytorch.graph import make_graphed_callables
from te_rtc.transformer_engine.pytorch.module import (
    GroupedLinear,
    LayerNorm,
    LayerNormLinear,
    LayerNormMLP,
    Linear,
    RMSNorm,
)
from te_rtc.transformer_engine.pytorch.quantization import (
    autocast,
    fp8_autocast,
    fp8_model_init,
    get_default_recipe,
    is_bf16_available,
    is_fp8_available,
    is_fp8_block_scaling_available,
    is_mxfp8_available,
    is_nvfp4_available,
    quantized_model_init,
)
from te_rtc.transformer_engine.pytorch.transformer import TransformerLayer

__all__ = [
    "DotProductAttention",
    "GroupedLinear",
    "LayerNorm",
    "LayerNormLinear",
    "LayerNormMLP",
    "Linear",
    "MultiheadAttention",
    "QuantizedTensor",
    "RMSNorm",
    "RotaryPositionEmbedding",
    "TransformerLayer",
    "autocast",
    "checkpoint",
    "fp8",
    "fp8_autocast",
    "fp8_model_init",
    "get_default_recipe",
    "is_bf16_available",
    "is_fp8_available",
    "is_fp8_block_scaling_available",
    "is_mxfp8_available",
    "is_nvfp4_available",
    "make_graphed_callables",
    "optimizers",
    "parallel_cross_entropy",
    "quantized_model_init",
]
