"""Reads and writes entries. Nothing is locked, so no process waits for one that has died: each
writer renames a whole file into place, and each reader checks what it has read."""

import os
import tempfile
import time
import warnings
from contextlib import suppress
from pathlib import Path

from te_rtc.runtime.cache import entry, folder
from te_rtc.runtime.cache.settings import Settings

_STAMP_SECONDS = 3600  # how stale an entry's time of use may get; each stamp is a write
# A listing of the folder is slow, so it is trimmed to leave room for this share of the limit, and
# listed again only when this process has written that much.
_SLACK = 16

_room: dict[tuple[Path, int], int] = {}  # bytes, for each folder and limit
_unwritable: set[Path] = set()

_NO_FOLDER = "no folder"
_ADVICE = {  # for the faults that building an entry again does not mend
    _NO_FOLDER: "is not a folder: check TE_RTC_CACHE_READ_ONLY, and that it is mounted",
    folder.UNREADABLE: "may not be read: its owner can open it with chmod -R a+rX",
    folder.UNTRUSTED: "has a stranger's entries: only yours, root's and its owner's are loaded",
}


def read(key: str, suffix: str) -> bytes | None:
    """The payload under `key`, from the first folder that has it whole and from a trusted user."""
    settings = Settings.now()
    for place in settings.folders:
        path = place / f"{key}{suffix}"
        with suppress(OSError):
            found = entry.load(path)
            if not folder.fault(settings, path, found):
                if _is_due_a_stamp(settings, place, found):
                    with suppress(OSError):
                        os.utime(path)
                return found.payload
    return None


def keys(suffix: str) -> set[str]:
    """The keys of all folders' entries of one kind, whether or not `read` would accept them."""
    found: set[str] = set()
    for place in Settings.now().folders:
        with suppress(OSError):
            found.update(n.removesuffix(suffix) for n in os.listdir(place) if n.endswith(suffix))
    return found


def miss_reasons(key: str, suffix: str) -> list[str]:
    """After a miss: a sentence for each folder that might have served, had it been set up well."""
    settings = Settings.now()
    faults = {place: _fault(settings, place / f"{key}{suffix}") for place in settings.folders}
    return [f"{place} {_ADVICE[fault]}." for place, fault in faults.items() if fault in _ADVICE]


def _fault(settings: Settings, path: Path) -> str | None:
    try:
        return folder.fault(settings, path, entry.load(path))
    except PermissionError:  # the default folder is private, and a write there has its own warning
        return None if settings.is_private(path.parent) else folder.UNREADABLE
    except OSError:
        return _NO_FOLDER if settings.is_lost(path.parent) else None


def _is_due_a_stamp(settings: Settings, place: Path, found: entry.Entry) -> bool:
    return place not in settings.read_only and time.time() - found.status.st_mtime > _STAMP_SECONDS


def write(key: str, suffix: str, label: str, payload: bytes) -> None:
    """Raises OSError if it cannot."""
    settings, content = Settings.now(), entry.encode(key, label, payload)
    place = settings.folder
    if place in settings.read_only:
        raise OSError("it is in TE_RTC_CACHE_READ_ONLY")
    place.mkdir(mode=0o700, parents=True, exist_ok=True)
    _make_room(place, settings.limit, len(content))
    handle, draft = tempfile.mkstemp(dir=place, prefix=key, suffix=entry.DRAFT)
    try:
        with os.fdopen(handle, "wb") as file:
            file.write(content)
        if not settings.is_default:  # as readable as the folder that the user chose
            with suppress(OSError):  # some file systems have no modes
                os.chmod(draft, 0o600 | place.stat().st_mode & 0o044)
        os.replace(draft, place / f"{key}{suffix}")
    except BaseException:
        with suppress(OSError):
            os.unlink(draft)
        raise


def _make_room(place: Path, limit: int, size: int) -> None:
    if size > limit:
        raise OSError(f"an entry of {size} bytes exceeds TE_RTC_CACHE_LIMIT")
    room = _room.get((place, limit), 0)
    if room < size:
        room = max(size, limit // _SLACK)
        folder.trim(place, limit - room)
    _room[place, limit] = room - size


def write_or_warn(key: str, suffix: str, label: str, payload: bytes) -> None:
    """Warns once for each folder, and tries again at the next write: a full disk may have room."""
    try:
        write(key, suffix, label, payload)
    except OSError as error:
        if (place := Settings.now().folder) not in _unwritable:
            _unwritable.add(place)
            warnings.warn(
                f"te_rtc cannot write its kernel cache in {place} ({error.strerror or error}), so "
                "it keeps kernels in memory and each process compiles its own. Set "
                "TE_RTC_CACHE_DIR to a writable folder with room.",
                RuntimeWarning,
                stacklevel=2,
            )
