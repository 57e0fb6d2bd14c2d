"""Element types, and the names that users and frameworks have for them."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """One object per type, compared by identity."""

    name: str  # as NumPy, PyTorch and JAX all spell it
    cuda: str  # the type in cuda_src/common/types.cuh
    numpy: np.dtype[Any]

    @property
    def size(self) -> int:
        return self.numpy.itemsize

    @property
    def max(self) -> float:
        """The largest finite value of a floating-point type."""
        return float(ml_dtypes.finfo(self.numpy).max)  # type: ignore[no-untyped-call, unused-ignore]

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return as_dtype, (self.name,)


_BY_NAME: dict[str, DType] = {}


def _define(scalar: Any, cuda: str, *aliases: str) -> DType:
    dtype = DType(np.dtype(scalar).name, cuda, np.dtype(scalar))
    _BY_NAME.update(dict.fromkeys((dtype.name, *aliases), dtype))
    return dtype


float32 = _define(np.float32, "float", "fp32")
float16 = _define(np.float16, "f16", "fp16")
bfloat16 = _define(ml_dtypes.bfloat16, "bf16", "bf16")
e4m3 = _define(ml_dtypes.float8_e4m3fn, "e4m3", "e4m3")
e5m2 = _define(ml_dtypes.float8_e5m2, "e5m2", "e5m2")
e8m0 = _define(ml_dtypes.float8_e8m0fnu, "e8m0", "e8m0")
uint8 = _define(np.uint8, "u8")
uint16 = _define(np.uint16, "u16")
uint32 = _define(np.uint32, "u32")
# Kernels only move these, so their bits are all that matters.
bool_ = _define(np.bool_, "u8")
int8 = _define(np.int8, "u8")
int16 = _define(np.int16, "u16")
int32 = _define(np.int32, "u32")
int64 = _define(np.int64, "u64")

ALL = tuple(dict.fromkeys(_BY_NAME.values()))
FLOATS = (float32, float16, bfloat16)
FP8 = (e4m3, e5m2)
BITS = {1: uint8, 2: uint16, 4: uint32, 8: int64}  # by size


def as_dtype(value: object, name: str = "dtype", allowed: Collection[DType] = ALL) -> DType:
    """Resolve a name, or the dtype object of any framework, to one of `allowed`."""
    spelling = getattr(value, "__name__", None) or str(value).removeprefix("torch.")
    dtype = _BY_NAME.get(spelling)
    if dtype is None or dtype not in allowed:
        raise TypeError(f"{name} is {spelling}; use one of {', '.join(map(repr, allowed))}")
    return dtype
