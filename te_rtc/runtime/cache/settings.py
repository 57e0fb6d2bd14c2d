"""The environment variables that set the cache up. They are read at each use of the disk."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from te_rtc.core.errors import SetupError

_UNITS = {"": 1, "K": 10**3, "M": 10**6, "G": 10**9}


@dataclass(frozen=True)
class Settings:
    folder: Path  # the one that is written
    is_default: bool  # whether that is the platform's, which no other user may share
    read_only: tuple[Path, ...]
    limit: int  # in bytes
    compiles: bool  # whether a miss is compiled; else it is an error

    @staticmethod
    def now() -> "Settings":
        chosen = os.environ.get("TE_RTC_CACHE_DIR")
        others = os.environ.get("TE_RTC_CACHE_READ_ONLY", "").split(os.pathsep)
        on_miss = os.environ.get("TE_RTC_CACHE_MISS") or "compile"
        if on_miss not in ("compile", "error"):
            raise SetupError(f"TE_RTC_CACHE_MISS is {on_miss!r}; use 'compile' or 'error'")
        return Settings(
            folder=_path(chosen or platformdirs.user_cache_dir("te_rtc")),
            is_default=not chosen,
            read_only=tuple(_path(other) for other in others if other),
            limit=_bytes(os.environ.get("TE_RTC_CACHE_LIMIT") or "1G"),
            compiles=on_miss == "compile",
        )

    @property
    def folders(self) -> tuple[Path, ...]:
        """The cache's folders, in the order in which they are searched."""
        return tuple(dict.fromkeys((self.folder, *self.read_only)))

    def is_lost(self, folder: Path) -> bool:
        """The written folder is made when it is needed, but a read-only one must be there."""
        return folder in self.read_only and not os.path.isdir(folder)

    def is_private(self, folder: Path) -> bool:
        return self.is_default and folder == self.folder


def _path(text: str) -> Path:
    """Resolves links, so that one folder has one name.

    It avoids Path's own methods, which raise in cases where those of os.path do not.
    """
    try:
        return Path(os.path.realpath(os.path.expanduser(text)))
    except FileNotFoundError:  # a relative path, and the working directory is gone
        return Path(text)


def _bytes(text: str) -> int:
    match = re.fullmatch(r"([1-9]\d*)([KMG]?)B?", text.upper())
    if not match:
        raise SetupError(f"TE_RTC_CACHE_LIMIT is {text!r}; use a size such as 500M or 4G")
    return int(match[1]) * _UNITS[match[2]]
