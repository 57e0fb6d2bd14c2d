"""FP8 layers and differentiable functions for PyTorch."""

from te_rtc.torch import functional, optim
from te_rtc.torch.attention import DotProductAttention
from te_rtc.torch.convert import convert, unconvert
from te_rtc.torch.fp8_gather import gather_in_fp8
from te_rtc.torch.fp8_module import cached_weights, set_recipe, update_scales
from te_rtc.torch.grouped import GroupedLinear
from te_rtc.torch.inspection import inspect
from te_rtc.torch.linear import LayerNormLinear, LayerNormMLP, Linear
from te_rtc.torch.norms import LayerNorm, RMSNorm
from te_rtc.torch.serving import export, load
from te_rtc.torch.transformer import TransformerLayer
from te_rtc.training import (
    DelayedScaling,
    Float8BlockScaling,
    Float8CurrentScaling,
    Float8RowwiseScaling,
    Format,
    MXFP8BlockScaling,
    NVFP4BlockScaling,
)

__all__ = [
    "DelayedScaling",
    "DotProductAttention",
    "Float8BlockScaling",
    "Float8CurrentScaling",
    "Float8RowwiseScaling",
    "Format",
    "GroupedLinear",
    "LayerNorm",
    "LayerNormLinear",
    "LayerNormMLP",
    "Linear",
    "MXFP8BlockScaling",
    "NVFP4BlockScaling",
    "RMSNorm",
    "TransformerLayer",
    "cached_weights",
    "convert",
    "export",
    "functional",
    "gather_in_fp8",
    "inspect",
    "load",
    "optim",
    "set_recipe",
    "unconvert",
    "update_scales",
]
