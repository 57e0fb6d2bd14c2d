"""The casts of FP8 attention in NumPy: the rotation, the scales and the layout of v's tiles."""

from collections.abc import Iterator

import numpy as np

from te_rtc.core.dtypes import e4m3
from te_rtc.core.spec import HostArray
from te_rtc.ops.attention_fp8.records import SIDE

# As in rotation.cuh.
_SIGN_WORDS = np.array([0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344], "<u4")
_SIGNS = np.where(np.unpackbits(_SIGN_WORDS.view("u1"), bitorder="little"), -1, 1)
_FACTORS = (_SIGNS * SIDE**-0.5).astype(np.float32)
_STAGES = 1, 2, 4, 32, 64, 8, 16  # in the kernel's order, so that float32 rounds alike
_LEAST_SCALE = 2.0**-60

# Which channel of which token each byte of a tile of v holds.
_CHANNELS, _STORED = np.indices((SIDE, SIDE))
_PLACES = _STORED ^ _CHANNELS % 8 * 16
_TOKENS = _PLACES // 16 * 16 + _PLACES % 16 // 4 * 2 + _PLACES % 2 + _PLACES // 2 % 2 * 8

Spans = list[tuple[int, range]]  # each sequence's batch and tokens


def cast(x: HostArray, spans: Spans, codes: HostArray, scales: HostArray, of_values: bool) -> None:
    """Fills `codes` and `scales`. x, and the codes of q or k, are [batch, tokens, heads, dim]."""
    for slot, batch, tokens in _tiles(spans, scales):
        part = x[batch, tokens]
        count, heads, dim = part.shape
        tile = np.zeros((SIDE, heads, SIDE), np.float32)
        tile[:count, :, :dim] = part
        tile = tile if of_values else _hadamard(tile * _FACTORS)
        scales[:, *slot] = scale = _scales(np.abs(tile).max((0, 2)))
        rounded = (tile / scale[:, None]).astype(e4m3.numpy)
        if of_values:
            codes[:, *slot] = rounded[_TOKENS, :, _CHANNELS].transpose(2, 0, 1)
        else:
            codes[batch, tokens] = rounded[:count]


def widen(x: HostArray, spans: Spans, codes: HostArray, scales: HostArray, of_values: bool) -> None:
    """The reverse of `cast`, which fills x."""
    for slot, batch, tokens in _tiles(spans, scales):
        count, heads, dim = x[batch, tokens].shape
        if of_values:
            tile = np.zeros((SIDE, heads, SIDE))
            tile[_TOKENS, :, _CHANNELS] = codes[:, *slot].transpose(1, 2, 0)
        else:
            tile = _hadamard(codes[batch, tokens].astype(np.float64)) * _FACTORS
        x[batch, tokens] = tile[:count, :, :dim] * scales[:, *slot, None]


def _tiles(spans: Spans, scales: HostArray) -> Iterator[tuple[tuple[int, int], int, slice]]:
    """Each one's place among the scales, its batch and its tokens."""
    tiles = (
        (batch, slice(first, min(first + SIDE, tokens.stop)))
        for batch, tokens in spans
        for first in tokens[::SIDE]
    )
    for slot, (batch, tokens) in enumerate(tiles):
        yield divmod(slot, scales.shape[2]), batch, tokens


def _hadamard(x: HostArray) -> HostArray:
    for apart in _STAGES:
        low, high = np.moveaxis(x.reshape(-1, 2, apart), 1, 0)
        x = np.stack((low + high, low - high), 1).reshape(x.shape)
    return x


def _scales(amax: HostArray) -> HostArray:
    """The least powers of two that bring each amax within range."""
    needed = np.maximum(amax.astype(np.float64) / e4m3.max, _LEAST_SCALE)
    return np.where(np.isfinite(amax), np.exp2(np.ceil(np.log2(needed))), np.nan).astype(np.float32)
