"""Kernels and algorithms on disk: a file for each key, checked on reading, written atomically."""

import hashlib
import os
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path

import platformdirs

SUFFIX = ".kernel"
_DIGEST_BYTES = hashlib.sha256().digest_size
_unwritable: set[Path] = set()


def directory() -> Path:
    chosen = os.environ.get("TE_RTC_CACHE_DIR")
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("te_rtc")


def _digest(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


def read(key: str, suffix: str = SUFFIX) -> bytes | None:
    """The payload stored under `key`, or None if it is missing, unreadable or damaged."""
    try:
        entry = (directory() / f"{key}{suffix}").read_bytes()
    except OSError:
        return None
    digest, payload = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    return payload if digest == _digest(key, payload) else None


def write(key: str, payload: bytes, suffix: str = SUFFIX) -> None:
    """Racing writers are harmless: each renames a whole file into place."""
    folder, draft = directory(), None
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        handle, draft = tempfile.mkstemp(dir=folder, prefix=key, suffix=".draft")
        with os.fdopen(handle, "wb") as file:
            file.write(_digest(key, payload) + payload)
        os.replace(draft, folder / f"{key}{suffix}")
    except OSError as error:
        if draft:
            with suppress(OSError):
                os.unlink(draft)
        if folder not in _unwritable:
            _unwritable.add(folder)
            warnings.warn(
                f"te_rtc cannot write its kernel cache in {folder} ({error.strerror}), so it keeps "
                "kernels in memory and each process compiles its own. Set TE_RTC_CACHE_DIR to a "
                "writable folder.",
                RuntimeWarning,
                stacklevel=2,
            )
