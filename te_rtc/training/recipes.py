"""Recipes: immutable values that say how each operand of a layer's GEMMs is cast to FP8."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from enum import StrEnum
from functools import cache
from typing import Literal, TypeAlias

from te_rtc.core.dtypes import as_dtype
from te_rtc.core.errors import require_bool, require_choice, require_int
from te_rtc.core.formats import Window
from te_rtc.core.quantizers import (
    MXFP8,
    NVFP4,
    Array,
    Block,
    Current,
    Delayed,
    Layout,
    Quantizer,
    Rowwise,
)
from te_rtc.interop.dispatch import call
from te_rtc.ops.advance_scales import AdvanceScales, LayerState
from te_rtc.ops.update_scale import ScaleUpdate, UpdateScale, UpdateScaleArgs

Role: TypeAlias = Literal["input", "weight", "gradient"]
# Those with a state under DelayedScaling. PyTorch's checkpoints store them in this order.
DELAYED_ROLES: tuple[Role, ...] = "input", "gradient"

_current, _block, _mxfp8 = cache(Current), cache(Block), cache(MXFP8)  # made on every pass
_rowwise, _nvfp4 = cache(Rowwise), cache(NVFP4)
_keeping_nonfinite = cache(Quantizer._keeping_nonfinite)


class Format(StrEnum):
    """A recipe's FP8 types. HYBRID is E5M2 for gradients, and E4M3 for the rest."""

    E4M3 = "E4M3"
    HYBRID = "HYBRID"

    def __repr__(self) -> str:
        return f"Format.{self.name}"


@dataclass(frozen=True, kw_only=True)
class Recipe(ABC):
    """With `fp8_attention`, attention's matmuls are in FP8 too, cast alike under every recipe."""

    fp8_format: Format = Format.HYBRID
    fp8_attention: bool = False

    fast_accumulation = False  # an option of the recipes with one scale for each tensor
    measures_weights = False  # whether a weight's cast needs the amax of all of it
    feature_multiple = 1  # of a layer's inputs and outputs
    precision = "FP8"  # as a report names it

    def __post_init__(self) -> None:
        require_choice("fp8_format", self.fp8_format, [each.value for each in Format])
        require_bool("fp8_attention", self.fp8_attention)
        require_bool("fast_accumulation", self.fast_accumulation)
        object.__setattr__(self, "fp8_format", Format(self.fp8_format))

    def dtype(self, role: Role) -> str:
        return "e5m2" if role == "gradient" and self.fp8_format is Format.HYBRID else "e4m3"

    @abstractmethod
    def plain_quantizer(self, role: Role, layout: Layout, scale: Array = None) -> Quantizer:
        """One that gives Transformer Engine's bytes. `scale` is as in `quantizer`."""

    def quantizer(
        self, role: Role, layout: Layout, scale: Array = None, peak: Array = None
    ) -> Quantizer:
        """A layer's quantizer, under which an infinity makes every GEMM result it touches NaN.

        `scale` and `peak` are for the inputs and gradients of DelayedScaling, and are float32
        arrays of one element. A cast raises `peak`, in place, to its amax if that is finite.
        """
        how: Quantizer = _keeping_nonfinite(self.plain_quantizer(role, layout))
        return how


@dataclass(frozen=True, kw_only=True)
class DelayedScaling(Recipe):
    """One scale for each tensor, chosen from the amaxes of the last `amax_history_len` steps.

    A cast then reads its input once. Weights are scaled by their own amax, and so have no state.

    The GPU checks each scale against the tensor's own amax, and casts again from that amax if the
    scale has seen no data yet. With `refit` it also does so if the scale is far too large or too
    small, and the history forgets an outlier after one step. Without, such values clip or vanish,
    as in Transformer Engine.

    `reduce_amax` is whether PyTorch's processes agree on each amax, where there are several.
    `fast_accumulation` is as in Float8CurrentScaling.
    """

    margin: float = 0
    amax_history_len: int = 1024
    amax_compute_algo: Literal["max", "most_recent"] = "max"
    reduce_amax: bool = False
    refit: bool = True
    fast_accumulation: bool = False

    measures_weights = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("amax_compute_algo", self.amax_compute_algo, ("max", "most_recent"))
        UpdateScale(margin=self.margin)
        require_bool("reduce_amax", self.reduce_amax)
        require_bool("refit", self.refit)
        require_int("amax_history_len", self.amax_history_len)
        if self.amax_history_len < 1:
            raise ValueError(f"amax_history_len is {self.amax_history_len}; use 1 or more")

    def plain_quantizer(self, role: Role, layout: Layout, scale: Array = None) -> Quantizer:
        if role == "weight":
            return _current(layout=layout)
        return Delayed(scale, dtype=self.dtype(role), layout=layout)

    def quantizer(
        self, role: Role, layout: Layout, scale: Array = None, peak: Array = None
    ) -> Quantizer:
        if role == "weight":
            return super().quantizer(role, layout)
        how = Delayed(scale, dtype=self.dtype(role), layout=layout)
        return how._verified(self._window(role), peak)

    def _window(self, role: Role) -> Window:
        return Window.of(as_dtype(self.dtype(role)), self.margin, self.refit)

    def advance(self, state: Array, after_backward_only: bool) -> None:
        """`update` for all scales of a layer, in place on the int32 vector of its checkpoint.

        With `after_backward_only`, nothing changes unless a gradient was cast since the last time.
        """
        windows = map(self._window, DELAYED_ROLES)
        most_recent = self.amax_compute_algo == "most_recent"
        options = *windows, self.amax_history_len, most_recent, after_backward_only
        call(AdvanceScales, options, LayerState(state))

    def update(self, role: Role, history: Array, scale: Array) -> ScaleUpdate:
        """te.update_scale under this recipe. A tensor with no amax in row 0 is left alone."""
        options = self.dtype(role), self.margin, self.amax_compute_algo, True, self.refit
        return ScaleUpdate(*call(UpdateScale, options, UpdateScaleArgs(history, scale)))


@dataclass(frozen=True, kw_only=True)
class Float8CurrentScaling(Recipe):
    """One scale for each tensor, from its own amax. It has no state.

    `fast_accumulation` leaves the forward GEMM's partial sums in the tensor cores. On Hopper that
    makes that GEMM slightly faster, but 4096 terms of one sign then have a sum 7% off.
    """

    use_power_2_scales: bool = False
    fast_accumulation: bool = False

    measures_weights = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_bool("use_power_2_scales", self.use_power_2_scales)

    def plain_quantizer(self, role: Role, layout: Layout, scale: Array = None) -> Quantizer:
        return _current(dtype=self.dtype(role), layout=layout, power_of_two=self.use_power_2_scales)


@dataclass(frozen=True, kw_only=True)
class Float8RowwiseScaling(Recipe):
    """One scale for each row or column that a GEMM sums along, from its own amax."""

    fp8_format: Format = Format.E4M3
    use_power_2_scales: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require_bool("use_power_2_scales", self.use_power_2_scales)

    def plain_quantizer(self, role: Role, layout: Layout, scale: Array = None) -> Quantizer:
        return _rowwise(dtype=self.dtype(role), layout=layout, power_of_two=self.use_power_2_scales)


@dataclass(frozen=True, kw_only=True)
class Float8BlockScaling(Recipe):
    """One scale for each 128 x 128 block of a weight, and each 128 values of anything else."""

    fp8_format: Format = Format.E4M3
    use_f32_scales: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require_bool("use_f32_scales", self.use_f32_scales)

    def plain_quantizer(self, role: Role, layout: Layout, scale: Array = None) -> Quantizer:
        return _block(
            (128, 128) if role == "weight" else (1, 128),
            dtype=self.dtype(role),
            layout=layout,
            power_of_two=not self.use_f32_scales,
            scales="padded",
        )


@dataclass(frozen=True, kw_only=True)
class MXFP8BlockScaling(Recipe):
    """One power of two for each 32 values. Its GEMMs are FP8 from compute capability 10.0."""

    fp8_format: Format = Format.E4M3

    def plain_quantizer(self, role: Role, layout: Layout, scale: Array = None) -> Quantizer:
        return _mxfp8(dtype=self.dtype(role), layout=layout, scales="swizzled")


@dataclass(frozen=True, kw_only=True)
class NVFP4BlockScaling(Recipe):
    """4-bit values in blocks of 16. Its GEMMs are FP4 from compute capability 10.0.

    Weights have 16 x 16 blocks, so that both passes see the same values. Both operands of the
    weight's gradient go through the random Hadamard transform, and gradients are rounded
    stochastically. Each option turns one of the three off. It has no state.

    A layer's inputs and outputs must be multiples of 16. `fp8_format` is the type of the scales.
    """

    fp8_format: Format = Format.E4M3
    disable_rht: bool = False
    disable_stochastic_rounding: bool = False
    disable_2d_quantization: bool = False

    feature_multiple = 16
    precision = "NVFP4"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.fp8_format is not Format.E4M3:
            raise ValueError(f"fp8_format is {self.fp8_format!r}; NVFP4's scales need Format.E4M3")
        for name in "disable_rht", "disable_stochastic_rounding", "disable_2d_quantization":
            require_bool(name, getattr(self, name))

    def plain_quantizer(self, role: Role, layout: Layout, scale: Array = None) -> Quantizer:
        is_weight = role == "weight"
        return _nvfp4(
            (16, 16) if is_weight and not self.disable_2d_quantization else (1, 16),
            layout=layout,
            scales="swizzled",
            hadamard=not (is_weight or self.disable_rht or layout == "rowwise"),
            stochastic_rounding=role == "gradient" and not self.disable_stochastic_rounding,
        )


DEFAULT_RECIPE = Float8CurrentScaling()


def has_fp8_attention(recipe: Recipe | None) -> bool:
    return recipe is not None and recipe.fp8_attention


def require_recipe(recipe: object) -> None:
    if recipe is not None and not isinstance(recipe, Recipe):
        raise TypeError(
            f"recipe is {recipe!r}; use DelayedScaling(), Float8CurrentScaling(), "
            "Float8RowwiseScaling(), Float8BlockScaling(), MXFP8BlockScaling() or "
            "NVFP4BlockScaling() from te_rtc.torch or te_rtc.jax, or None for no FP8"
        )
