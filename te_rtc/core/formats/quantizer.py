"""What every quantizer has: options that are checked when it is made, and the format they name."""

from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar, Self

from te_rtc.core import dtypes
from te_rtc.core.dtypes import DType
from te_rtc.core.errors import require_bool, require_choice, require_number
from te_rtc.core.formats.base import Layout, QuantFormat
from te_rtc.core.hooks import creation_hooks


@dataclass(frozen=True)
class Quantizer(ABC):
    """Pickles hold the options and not the format, so the formats are free to change."""

    _: KW_ONLY
    dtype: Any = "e4m3"
    layout: Layout = "rowwise"
    _keeps_nonfinite: bool = field(default=False, init=False, repr=False)
    _known_amax: Any = field(default=None, init=False, repr=False, compare=False)
    _format: QuantFormat = field(init=False, repr=False, compare=False)

    _dtypes: ClassVar[tuple[DType, ...]] = dtypes.FP8  # that `dtype` may name

    def __post_init__(self) -> None:
        self._resolve()

    @abstractmethod
    def _make_format(self, **common: Any) -> QuantFormat:
        """Checks this class's own options."""

    def _resolve_dtype(self) -> DType:
        """Also spells `dtype` in one way: "e4m3", "e5m2", or a wider type's full name."""
        dtype = dtypes.as_dtype(self.dtype, "dtype", self._dtypes)
        vars(self)["dtype"] = dtype.name if dtype in dtypes.FLOATS else dtype.cuda
        return dtype

    def _resolve(self) -> None:
        dtype = self._resolve_dtype()
        require_choice("layout", self.layout, ("rowwise", "colwise", "both"))
        keeps = self._keeps_nonfinite
        resolved = self._make_format(dtype=dtype, layout=str(self.layout), keeps_nonfinite=keeps)
        vars(self)["_format"] = resolved
        for hook in creation_hooks:
            hook()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_format"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        vars(self).pop("_recipe", None)  # the first release stored its format
        self._resolve()

    def _but(self, **changes: Any) -> Self:
        changed = object.__new__(type(self))
        changed.__setstate__(self.__getstate__() | changes)
        return changed

    def _keeping_nonfinite(self) -> Self:
        """A copy for layers, in which an infinite value makes the inverse scale NaN.

        The GEMM's result is then NaN too, which a loss scaler can see.
        """
        return self._but(_keeps_nonfinite=True)

    def _knowing(self, amax: Any) -> Self:
        """For values whose `amax` an earlier cast measured, which is None under block scales.

        The cast gives that one's bytes, and neither measures nor returns an amax.
        """
        return self if amax is None else self._but(_known_amax=amax)

    @property
    def _state(self) -> tuple[Any, Any]:
        """The arrays that a cast takes from it: the scale and the peak, or None."""
        return None, None


def fitting_options(epsilon: float, power_of_two: bool) -> dict[str, Any]:
    """Checks the options of the formats that fit a float32 scale to an amax."""
    require_bool("power_of_two", power_of_two)
    require_number("epsilon", epsilon, 0, dtypes.float32.max)
    return {"epsilon": float(epsilon), "power_of_two": bool(power_of_two)}


def format_of(name: str, how: Any) -> QuantFormat:
    try:  # every warm call comes here, and isinstance is slow for an abstract class
        fmt: QuantFormat = how._format
    except AttributeError:
        raise TypeError(
            f"{name} is {how!r}; use te.Delayed(scale), te.Current(), te.Rowwise(), te.MXFP8(), "
            "te.Block() or te.NVFP4()"
        ) from None
    return fmt
