"""The arithmetic of cuda_src/nvfp4/block.cuh and rounding.cuh in NumPy, to the bit.

Arrays of values and of codes have a block of 16 along their last axis.
"""

import numpy as np

from te_rtc.core.dtypes import e2m1, e4m3
from te_rtc.core.philox import philox
from te_rtc.core.spec import HostArray

BLOCK = 16
_VALUES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
_SIGN, _LARGEST = 8, 7
_LEAST_TENSOR_SCALE = np.float32(2**-90)
_DRAWS = 512  # that stochastic rounding chooses among
_TO_FIXED = np.float32(2**-14)  # after which a float16's bits count the codes in 512ths
# Transformer Engine's signs, with the 1 / 4 that makes the transform orthogonal.
_SIGNS = np.array([-0.25 if 0xD7E8 >> i & 1 else 0.25 for i in range(BLOCK)], np.float32)


def tensor_scale(amax: HostArray) -> HostArray:
    """The factor on all block scales.

    It maps amax to the largest E2M1 value under the largest E4M3 scale.
    """
    return np.maximum(amax.reshape(()) / np.float32(e2m1.max * e4m3.max), _LEAST_TENSOR_SCALE)


def nearest(scaled: HostArray) -> HostArray:
    """The codes. A tie goes to the even one, and overflow saturates."""
    m = np.abs(scaled).astype(np.float64)
    position = np.fmin(np.minimum(np.minimum(2 * m, m + 2), m / 2 + 4), _LARGEST)
    return _signed(np.rint(position), scaled)


def stochastic(blocks: HostArray, factor: HostArray, scale: HostArray, seed: int) -> HostArray:
    """The codes of [lines, blocks, 16] values times `factor`, each up or down by lot.

    A block's draws follow from the seed, its place, its scaled values and the tensor's `scale`.
    """
    most = e2m1.max * _TO_FIXED
    scaled = np.clip(blocks * (factor * _TO_FIXED), -most, most)
    fixed = scaled.astype(np.float16).view(np.uint16).astype(np.uint32)
    line, block = np.indices(blocks.shape[:2])
    total = (fixed << np.array([0, 0, 16, 16] * 4, np.uint32)).sum(-1, np.uint32)
    words = philox((block, line, total, scale.view(np.uint32)), (seed & 0xFFFFFFFF, seed >> 32))
    draws = np.stack([word >> shift for word in words for shift in (0, 7, 16, 23)], -1) % _DRAWS
    return _signed(((fixed & 0x7FFF) + draws) // _DRAWS, scaled)


def _signed(magnitudes: HostArray, values: HostArray) -> HostArray:
    return np.asarray(magnitudes + _SIGN * np.signbit(values), np.uint8)


def pack(codes: HostArray) -> HostArray:
    return np.asarray(codes[..., ::2] | codes[..., 1::2] << 4)


def unpack(data: HostArray) -> HostArray:
    """The float32 values of bytes, two for each."""
    codes = np.stack([data & 15, data >> 4], -1).reshape(*data.shape[:-1], 2 * data.shape[-1])
    return np.asarray(np.concatenate([_VALUES, -_VALUES])[codes])


def rotate(values: HostArray) -> HostArray:
    """The random Hadamard transform: values @ diag(signs) @ H / 4."""
    return _butterflies(values * _SIGNS)


def unrotate(values: HostArray) -> HostArray:
    return np.asarray(_butterflies(values) * _SIGNS)


def _butterflies(values: HostArray) -> HostArray:
    index = np.arange(BLOCK)
    for step in 1, 2, 4, 8:
        partner = values[..., index ^ step]
        values = np.where(index & step, partner - values, values + partner)
    return values
