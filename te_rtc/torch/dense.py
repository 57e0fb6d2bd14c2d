"""The custom operator of the FP8 layers, and the dtype that they compute in."""

from dataclasses import fields
from typing import Any, TypeAlias

import torch
from torch import Tensor

from te_rtc import training
from te_rtc.interop.kind import Arrays
from te_rtc.torch.operators import CustomOperator, dtype_name
from te_rtc.torch.parameters import require_tensor
from te_rtc.training.recipes import require_recipe

RecipeLiteral: TypeAlias = tuple[str, dict[str, Any]]


def recipe_literal(recipe: training.Recipe | None) -> RecipeLiteral | None:
    require_recipe(recipe)
    if recipe is None:
        return None
    name = type(recipe).__name__
    if not hasattr(training, name):  # a compiled graph knows a recipe by its name alone
        raise TypeError(f"recipe is a {name}; use one of te_rtc's own classes, not a subclass")
    options = {field.name: getattr(recipe, field.name) for field in fields(recipe)}
    return name, options | {"fp8_format": recipe.fp8_format.value}


def recipe_of(literal: RecipeLiteral) -> training.Recipe:
    name, options = literal
    recipe: training.Recipe = getattr(training, name)(**options)
    return recipe


def _rule(
    recipe: RecipeLiteral | None, dtype: str, norm: dict[str, Any] | None = None, **options: Any
) -> training.Dense:
    first = None if norm is None else training.Norm(**norm, dtype=dtype)
    return training.Dense(recipe_of(recipe) if recipe else None, dtype, first, **options)


_dense = CustomOperator("dense", _rule, "x", "weight0")


def result_dtype(x: Tensor) -> torch.dtype:
    """Autocast's where it is on, and else x's own."""
    require_tensor("x", x)
    device = x.device.type
    autocast = device != "meta" and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if autocast else x.dtype


def dense(recipe: RecipeLiteral | None, inputs: Arrays, **options: Any) -> Arrays:
    """The results of te_rtc.training.Dense. FP8 is cast from the inputs as they are."""
    dtype = result_dtype(inputs["x"])
    if recipe is None:
        operands = ("weight0", "weight1") if "gamma" in inputs else ("x", "weight0", "weight1")
        inputs = {n: t.to(dtype) if n in operands else t for n, t in inputs.items()}
    results = ["y"] if inputs.get("residual") is None else ["y", "stream"]
    results += [f"input{i}_amax" for i in range(2) if f"input{i}_scale" in inputs]
    options = {"recipe": recipe, "dtype": dtype_name(dtype), **options}
    return dict(zip(results, _dense(options, inputs, tuple(results)), strict=True))
