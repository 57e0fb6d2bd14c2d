"""Transformer Engine's recipes. They are mutable and take positional arguments, unlike ours."""

import warnings
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, NamedTuple

from te_rtc import training
from te_rtc.core.errors import require_bool
from te_rtc.transformer_engine.arguments import check

__all__ = [
    "DelayedScaling",
    "Float8BlockScaling",
    "Float8CurrentScaling",
    "Format",
    "MXFP8BlockScaling",
    "NVFP4BlockScaling",
    "Recipe",
]


class _Largest(NamedTuple):
    max_fwd: float
    max_bwd: float


class Format(Enum):
    """HYBRID is E5M2 for gradients, and E4M3 for the rest. E2M1 is NVFP4's; none takes E5M2."""

    E2M1 = _Largest(6, 6)
    E4M3 = _Largest(448, 448)
    E5M2 = _Largest(57344, 57344)
    HYBRID = _Largest(448, 57344)


class Recipe:
    """`native` is te_rtc's recipe of the same meaning, which follows each change of an option."""

    native: training.Recipe
    fp8_format: Format
    fp8_dpa: bool
    fp8_mha: bool

    def _translate(self, fp8_format: training.Format) -> training.Recipe:
        raise NotImplementedError

    def __post_init__(self) -> None:
        check(fp8_mha=self.fp8_mha)
        require_bool("fp8_dpa", self.fp8_dpa)
        if self.fp8_format not in (Format.E4M3, Format.HYBRID):
            raise ValueError(f"fp8_format is {self.fp8_format}; use Format.HYBRID or Format.E4M3")
        native = self._translate(training.Format(self.fp8_format.name))
        vars(self)["native"] = replace(native, fp8_attention=self.fp8_dpa)

    def __setattr__(self, name: str, value: object) -> None:
        before = dict(vars(self))
        vars(self)[name] = value
        if "native" in before:
            try:
                self.__post_init__()
            except (TypeError, ValueError):
                vars(self).update(before)
                raise

    def delayed(self) -> bool:
        return isinstance(self, DelayedScaling)

    def float8_current_scaling(self) -> bool:
        return isinstance(self, Float8CurrentScaling)

    def float8_per_tensor_scaling(self) -> bool:
        return self.delayed() or self.float8_current_scaling()

    def float8_block_scaling(self) -> bool:
        return isinstance(self, Float8BlockScaling)

    def mxfp8(self) -> bool:
        return isinstance(self, MXFP8BlockScaling)

    def nvfp4(self) -> bool:
        return isinstance(self, NVFP4BlockScaling)


@dataclass
class DelayedScaling(Recipe):
    """One scale for each tensor, from the amaxes of earlier steps. Values beyond it clip."""

    margin: float = 0
    fp8_format: Format = Format.HYBRID
    amax_history_len: int = 1024
    amax_compute_algo: Any = "max"
    scaling_factor_compute_algo: Any = None
    reduce_amax: bool = True
    fp8_dpa: bool = False
    fp8_mha: bool = False

    def _translate(self, fp8_format: training.Format) -> training.Recipe:
        check(scaling_factor_compute_algo=self.scaling_factor_compute_algo)
        return training.DelayedScaling(
            fp8_format=fp8_format,
            margin=self.margin,
            amax_history_len=self.amax_history_len,
            amax_compute_algo=self.amax_compute_algo,
            reduce_amax=self.reduce_amax,
            refit=False,
        )


def _init_with_any_keywords(self: DelayedScaling, *args: Any, **options: Any) -> None:
    """Transformer Engine drops unknown keywords, and callers still pass its old `interval`."""
    for name in [name for name in options if name not in DelayedScaling.__dataclass_fields__]:
        del options[name]
        warnings.warn(f"{name} has no effect, here or in Transformer Engine 2", stacklevel=2)
    _init_fields(self, *args, **options)


_init_fields = DelayedScaling.__init__
DelayedScaling.__init__ = _init_with_any_keywords  # type: ignore[method-assign]


@dataclass
class Float8CurrentScaling(Recipe):
    """One scale for each tensor, from its own amax."""

    use_power_2_scales: bool = False
    fp8_format: Format = Format.HYBRID
    fp8_dpa: bool = False
    fp8_mha: bool = False

    def _translate(self, fp8_format: training.Format) -> training.Recipe:
        return training.Float8CurrentScaling(
            fp8_format=fp8_format, use_power_2_scales=self.use_power_2_scales
        )


@dataclass
class MXFP8BlockScaling(Recipe):
    """One power of two for each 32 values."""

    margin: int = 0
    fp8_format: Format = Format.E4M3
    fp8_dpa: bool = False
    fp8_mha: bool = False

    def _translate(self, fp8_format: training.Format) -> training.Recipe:
        if self.margin != 0:
            raise ValueError(f"margin is {self.margin!r}; use 0, since no MXFP8 block can overflow")
        return training.MXFP8BlockScaling(fp8_format=fp8_format)


@dataclass
class Float8BlockScaling(Recipe):
    """One scale for each 128 x 128 block of a weight, and each 128 values of anything else."""

    use_f32_scales: bool = False
    fp8_format: Format = Format.E4M3
    x_block_scaling_dim: int = 1
    w_block_scaling_dim: int = 2
    grad_block_scaling_dim: int = 1
    fp8_dpa: bool = False
    fp8_mha: bool = False

    def _translate(self, fp8_format: training.Format) -> training.Recipe:
        check(**{name: value for name, value in vars(self).items() if name.endswith("_dim")})
        return training.Float8BlockScaling(
            fp8_format=fp8_format, use_f32_scales=self.use_f32_scales
        )


@dataclass
class NVFP4BlockScaling(Recipe):
    """4-bit values in blocks of 16, with 2D weight scales, the Hadamard transform and stochastic
    rounding."""

    disable_rht: bool = False
    disable_stochastic_rounding: bool = False
    disable_2d_quantization: bool = False
    fp4_format: Format = Format.E2M1
    fp8_format: Format = Format.E4M3
    fp8_dpa: bool = False
    fp8_mha: bool = False

    def _translate(self, fp8_format: training.Format) -> training.Recipe:
        if self.fp4_format is not Format.E2M1:
            raise ValueError(f"fp4_format is {self.fp4_format}; use Format.E2M1")
        return training.NVFP4BlockScaling(
            fp8_format=fp8_format,
            disable_rht=self.disable_rht,
            disable_stochastic_rounding=self.disable_stochastic_rounding,
            disable_2d_quantization=self.disable_2d_quantization,
        )
