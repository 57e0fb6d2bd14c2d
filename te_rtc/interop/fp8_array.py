"""FP8 arrays for CuPy, which has no such dtype. Importing this module does not import CuPy."""

from typing import Any, NoReturn

import numpy as np

from te_rtc.core import dtypes
from te_rtc.core.quantizers import Array
from te_rtc.core.spec import HostArray, Shape
from te_rtc.interop import dlpack

DTYPES = (dtypes.e4m3, dtypes.e5m2, dtypes.e8m0)


class Fp8Array:
    """A CuPy array of `bytes` (uint8), read as E4M3, E5M2 or E8M0.

    It counts as a CuPy array in every te_rtc function, and leaves through DLPack as real float8:
    `torch.from_dlpack(a)`, `jax.numpy.from_dlpack(a)`. It has no arithmetic; see `dequantize`.
    """

    __slots__ = ("__weakref__", "bytes", "dtype")

    bytes: Array
    dtype: np.dtype[Any]  # of ml_dtypes

    def __init__(self, bytes: Array, dtype: object) -> None:
        from te_rtc.interop.cupy import require_bytes

        self.dtype = dtypes.as_dtype(dtype, "dtype", DTYPES).numpy
        require_bytes("bytes", bytes)
        self.bytes = bytes

    @staticmethod
    def from_dlpack(array: Array) -> "Fp8Array":
        """Shares the memory of an FP8 array on a GPU, ready for CuPy's current stream."""
        from te_rtc.interop.foreign import adopt

        adopted = array if isinstance(array, Fp8Array) else adopt("array", array)
        dtypes.as_dtype(adopted.dtype, "the dtype of array", DTYPES)
        if not isinstance(adopted, Fp8Array):
            raise ValueError("array is in host memory; move it to a GPU, or use it as it is")
        return adopted

    @property
    def shape(self) -> Shape:
        return tuple(self.bytes.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return int(self.bytes.size)

    @property
    def nbytes(self) -> int:
        return self.size

    @property
    def device(self) -> Any:
        return self.bytes.device

    @property
    def T(self) -> "Fp8Array":
        return unchecked(self.bytes.T, self.dtype)

    def reshape(self, *shape: Any) -> "Fp8Array":
        return unchecked(self.bytes.reshape(*shape), self.dtype)

    def copy(self) -> "Fp8Array":
        """A dense, row-major copy."""
        return unchecked(self.bytes.copy(), self.dtype)

    def view(self, dtype: object) -> Array:
        """The same bytes as another type: an Fp8Array for FP8, else a CuPy array."""
        target = dtypes.as_dtype(dtype)
        if target in DTYPES:
            return unchecked(self.bytes, target.numpy)
        return self.bytes.view(target.numpy)

    def get(self) -> HostArray:
        """A copy in host memory, as a NumPy array of the ml_dtypes type."""
        return np.asarray(self.bytes.get()).view(self.dtype)

    def __getitem__(self, index: Any) -> "Fp8Array":
        return unchecked(self.bytes[index], self.dtype)

    def __len__(self) -> int:
        return len(self.bytes)

    def __repr__(self) -> str:
        return f"Fp8Array(shape={self.shape}, dtype={self.dtype}, device={self.device.id})"

    def __array__(self, dtype: object = None, copy: bool | None = None) -> NoReturn:
        raise TypeError("an Fp8Array is on a GPU; use .get() to copy it to NumPy")

    def __dlpack_device__(self) -> tuple[int, int]:
        device_type, ordinal = self.bytes.__dlpack_device__()
        return device_type, ordinal

    def __dlpack__(self, **options: Any) -> dlpack.Capsule:
        # CuPy makes the consumer wait for the current stream of whichever device is current.
        with self.device:
            capsule = self.bytes.__dlpack__(**options)
        return dlpack.relabel(capsule, dtypes.as_dtype(self.dtype))


def unchecked(bytes: Array, dtype: np.dtype[Any]) -> Fp8Array:
    """Skips the constructor's checks, which a warm call has no time for."""
    array = object.__new__(Fp8Array)
    array.bytes, array.dtype = bytes, dtype
    return array
