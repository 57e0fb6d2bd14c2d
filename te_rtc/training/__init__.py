"""What training needs in any framework: the recipes, and each operator's two passes."""

from te_rtc.training.dense import Dense
from te_rtc.training.recipes import (
    DelayedScaling,
    Float8BlockScaling,
    Float8CurrentScaling,
    Format,
    MXFP8BlockScaling,
    Recipe,
)
from te_rtc.training.rules import (
    Activation,
    Attention,
    Gemm,
    Norm,
    RoundTrip,
    Rule,
    Softmax,
    Transpose,
)

__all__ = [
    "Activation",
    "Attention",
    "DelayedScaling",
    "Dense",
    "Float8BlockScaling",
    "Float8CurrentScaling",
    "Format",
    "Gemm",
    "MXFP8BlockScaling",
    "Norm",
    "Recipe",
    "RoundTrip",
    "Rule",
    "Softmax",
    "Transpose",
]
