import os
import re
from pathlib import Path

import pytest

from te_rtc.runtime import cache


@pytest.fixture
def entries(tmp_path, monkeypatch):
    """Three in the writable folder, and one in a read-only one."""
    for number, (place, label) in enumerate(zip("baaa", "wxxy", strict=True)):
        monkeypatch.setenv("TE_RTC_CACHE_DIR", str(tmp_path / place))
        cache.write(f"{number:064x}", cache.KERNEL, f"{label} for sm_80", bytes(940))
    monkeypatch.setenv("TE_RTC_CACHE_READ_ONLY", str(tmp_path / "b"))
    return sorted(tmp_path.glob("*/*"))


def test_list(entries, invoke, tmp_path):
    assert [" ".join(line.split()) for line in invoke("cache", "list").output.splitlines()] == [
        f"{tmp_path}/a (limit 1.0 GB): 3 entries, 3.0 kB",
        "2 2.0 kB x for sm_80",
        "1 1.0 kB y for sm_80",
        f"{tmp_path}/b (read-only): 1 entry, 1.0 kB",
        "1 1.0 kB w for sm_80",
    ]


def test_verify_names_the_damaged_and_changes_nothing(entries, invoke):
    result = invoke("cache", "verify")
    assert (result.exit_code, result.output) == (0, "4 entries checked, 0 bad.\n")
    os.truncate(entries[0], 0)
    entries[3].write_bytes(entries[3].read_bytes()[:-1] + b"!")
    result = invoke("cache", "verify")
    assert result.exit_code == 1
    assert result.output.splitlines() == [
        *(f"damaged: {entries[index]}" for index in (0, 3)),
        "4 entries checked, 2 bad.",
    ]
    assert all(entry.exists() for entry in entries)


def test_clear_takes_damaged_entries_too_but_no_read_only_one(entries, invoke, monkeypatch):
    os.truncate(entries[0], 5)
    assert invoke("cache", "clear").output.startswith("Deleted 3 files, 2.0 kB")
    monkeypatch.chdir(entries[3].parents[1])
    os.symlink("b", "link")
    for spelling in str(entries[3].parent), "b", "link":
        monkeypatch.setenv("TE_RTC_CACHE_DIR", spelling)
        assert invoke("cache", "clear").exit_code == 1
    assert [entry.exists() for entry in entries] == [False, False, False, True]


def test_clear_goes_past_what_it_may_not_delete_and_names_it(entries, invoke, monkeypatch):
    def unlink(path):
        if path == entries[0]:
            raise PermissionError
        os.remove(path)

    monkeypatch.setattr(Path, "unlink", unlink)
    result = invoke("cache", "clear")
    assert result.exit_code == 1
    assert result.output.endswith(f"cannot delete:\n  {entries[0]}\n")
    assert [entry.exists() for entry in entries] == [True, False, False, True]


def test_a_read_only_folder_must_be_there_and_may_hold_links(
    entries, invoke, tmp_path, monkeypatch
):
    monkeypatch.setenv("TE_RTC_CACHE_READ_ONLY", str(place := tmp_path / "c"))
    result = invoke("cache", "verify")
    assert (result.exit_code, result.output.splitlines()[0]) == (1, f"no such folder: {place}")
    assert f"{place} (read-only): no such folder" in invoke("cache", "list").output
    place.mkdir()
    (place / entries[3].name).symlink_to(entries[3])
    assert invoke("cache", "verify").output == "4 entries checked, 0 bad.\n"
    assert re.search(rf"Read-only +{place} *\n +1 kernel", invoke("info").output)


@pytest.mark.parametrize("command", ["list", "verify", "clear"])
def test_an_absent_folder_is_empty_and_a_file_in_its_place_an_error(
    command, invoke, tmp_path, monkeypatch
):
    monkeypatch.setenv("TE_RTC_CACHE_DIR", str(place := tmp_path / "cache"))
    assert invoke("cache", command).exit_code == 0
    assert not place.exists()
    place.touch()
    result = invoke("cache", command)
    assert (result.exit_code, result.output[:6]) == (1, "error:")
