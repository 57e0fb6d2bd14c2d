"""The text to learn, cut into examples: a window of bytes and the byte that follows it."""

from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from te_rtc.core.spec import HostArray

MIN_BYTES = 4096
MAX_BYTES = 4 << 20  # several times what the largest model gets to see
STRETCH = 256  # of every ten stretches of this many bytes, one is held out


def read(path: Path | None) -> bytes:
    """The start of a file, or else the Python language reference, which comes with Python."""
    if path is None:
        paragraphs = "\n\n".join(topics.values()).split("\n\n")
        return "\n\n".join(dict.fromkeys(paragraphs)).encode()  # topics overlap: no repeats
    try:
        with path.open("rb") as file:
            text = file.read(MAX_BYTES)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from error
    if len(text) < MIN_BYTES:
        found = f"has only {len(text):,} bytes" if text else "is empty"
        raise ValueError(f"{path} {found}; use a text of at least {MIN_BYTES:,} bytes")
    return text


def split(text: bytes, window: int) -> tuple[HostArray, HostArray]:
    """Training and held-out examples, shuffled, as rows of `window` + 1 bytes."""
    examples = sliding_window_view(np.frombuffer(text, np.uint8), window + 1)
    order = np.random.default_rng(0).permutation(len(examples))
    held_out = order // STRETCH % 10 == 9
    return examples[order[~held_out]], examples[order[held_out]]


def batches(examples: HostArray, count: int, batch: int) -> HostArray:
    """`count` batches, going round the examples as often as it takes."""
    return np.resize(examples, (count, batch, examples.shape[1])).astype(np.int32)
