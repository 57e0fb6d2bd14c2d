"""The dropout mask in NumPy, bit for bit the kernels'."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from te_rtc.core.spec import HostArray

_ROUNDS = 7  # the fewest that Philox's authors found to pass BigCrush
_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
_WORD = 0xFFFFFFFF


def philox(counter: Sequence[Any], key: Sequence[int]) -> list[HostArray]:
    """The four words of Philox4x32-7. The counter's four broadcast against each other."""
    words: list[HostArray] = [np.asarray(word, np.uint64) for word in counter]
    a, b, c, d = words
    for turn in range(_ROUNDS):
        k0, k1 = ((word + turn * step) & _WORD for word, step in zip(key, _KEY_STEPS, strict=True))
        first, second = a * _MULTIPLIERS[0], c * _MULTIPLIERS[1]
        a, b, c, d = (second >> 32) ^ b ^ k0, second & _WORD, (first >> 32) ^ d ^ k1, first & _WORD
    return [a, b, c, d]


def kept(state: HostArray, dropout: float, head: int, i: HostArray, j: HostArray) -> HostArray:
    """Whether query i keeps key j. `head` counts through all the sequences.

    One counter serves the four elements that differ in bit 3 of i and of j, because a thread holds
    all four in a tensor core's accumulator, whether the scores are transposed or not.
    """
    seed_low, seed_high, offset_low, offset_high = state.view(np.uint32).tolist()
    words = philox((j & ~8, i & ~8, head & _WORD, offset_low), (seed_low, seed_high ^ offset_high))
    word: HostArray = np.choose(2 * (i >> 3 & 1) + (j >> 3 & 1), words)
    return word >= min(round(dropout * 2**32), _WORD)
