"""A folder of the cache: whom it trusts, what is in it, and what may be deleted from it."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from te_rtc.runtime.cache import entry
from te_rtc.runtime.cache.entry import ALGORITHM, DRAFT, KERNEL, Entry
from te_rtc.runtime.cache.settings import Settings

_NAME = re.compile(rf"[0-9a-f]{{64}}(\{KERNEL}|\{ALGORITHM}|\w{{8}}\{DRAFT})")
_ABANDONED_SECONDS = 3600  # a draft lives for milliseconds, unless its writer is killed

DAMAGED, UNREADABLE, UNTRUSTED = "damaged", "unreadable", "owned by another user"


class File(NamedTuple):
    used: float  # when it was last written or read
    size: int
    path: Path

    @property
    def is_draft(self) -> bool:
        return self.path.suffix == DRAFT

    @property
    def is_abandoned(self) -> bool:
        return self.is_draft and time.time() - self.used > _ABANDONED_SECONDS


def fault(settings: Settings, path: Path, found: Entry | None) -> str | None:
    """Why an entry is not loaded. None stands for one that cannot be read."""
    if found is None:
        return UNREADABLE
    if found.payload is None:
        return DAMAGED
    return None if _trusts(settings, path, found) else UNTRUSTED


def _trusts(settings: Settings, path: Path, found: Entry) -> bool:
    """An entry is code. To name a folder is to trust its owner, but not all who can write there."""
    owner = found.status.st_uid
    if owner in (0, os.geteuid()):
        return True
    return not settings.is_private(path.parent) and owner == path.parent.stat().st_uid


def files(folder: Path, *, links: bool = False) -> list[File]:
    """The plain files, or also links to such, with names like ours; the longest unused first."""
    found = []
    with suppress(FileNotFoundError), os.scandir(folder) as listing:
        for each in listing:
            with suppress(FileNotFoundError):  # another process may be deleting
                if _NAME.fullmatch(each.name) and each.is_file(follow_symlinks=links):
                    status = each.stat()
                    found.append(File(status.st_mtime, status.st_size, Path(each.path)))
    return sorted(found)


def entries(folder: Path) -> Iterator[tuple[File, Entry | None]]:
    """All but the drafts, each read and checked. None stands for one that cannot be read."""
    for file in files(folder, links=True):
        if not file.is_draft:
            try:
                yield file, entry.load(file.path)
            except FileNotFoundError:
                continue
            except OSError:
                yield file, None


def remove(file: File) -> bool:
    """The only deletion of a file that was found, and only if its bytes show that it is ours."""
    try:
        if not entry.load(file.path).is_ours:
            return False
        file.path.unlink()
    except OSError as error:  # in a shared folder, it may be another user's
        return isinstance(error, FileNotFoundError)
    return True


def trim(folder: Path, limit: int) -> None:
    """Deletes abandoned drafts, and the longest unused entries that are over `limit`."""
    found = files(folder)
    size = sum(file.size for file in found)
    for file in found:
        if file.is_abandoned or (size > limit and not file.is_draft):
            size -= file.size * remove(file)
