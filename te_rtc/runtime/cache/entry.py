"""One file of the cache: a line that labels it, a SHA-256 checksum, and the payload.

The checksum covers the key too, so a file under another's name is refused. Version 1 has no label.
"""

import hashlib
import os
import stat
from pathlib import Path
from typing import NamedTuple

KERNEL, ALGORITHM, DRAFT = ".kernel", ".algorithm", ".draft"

_MARK = b"te_rtc cache 2: "
_DIGEST_BYTES = hashlib.sha256().digest_size


class Entry(NamedTuple):
    label: str
    payload: bytes | None  # None if it is damaged
    is_ours: bool  # whether its bytes show that te_rtc wrote it
    status: os.stat_result


def _digest(key: str, header: bytes, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + header + payload).digest()


def encode(key: str, label: str, payload: bytes) -> bytes:
    header = _MARK + label.encode() + b"\n"
    return header + _digest(key, header, payload) + payload


def load(path: Path) -> Entry:
    """Raises OSError if there is no file to read."""
    handle = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # a pipe must not hang us
    try:
        status = os.fstat(handle)
        if not stat.S_ISREG(status.st_mode):
            raise FileNotFoundError(f"{path} is not a file")
        with open(handle, "rb", closefd=False) as file:
            content = file.read()
    finally:
        os.close(handle)
    header = content[: content.find(b"\n") + 1] if content.startswith(_MARK) else b""
    start = len(header) + _DIGEST_BYTES
    digest, payload = content[len(header) : start], content[start:]
    whole = digest == _digest(path.stem, header, payload)
    marked = _MARK.startswith(content[: len(_MARK)])  # a crash may leave less than the mark
    label = header[len(_MARK) : -1].decode(errors="replace")
    return Entry(label, payload if whole else None, whole or marked, status)
