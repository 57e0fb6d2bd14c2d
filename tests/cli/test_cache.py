import os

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
    monkeypatch.setenv("TE_RTC_CACHE_DIR", str(entries[3].parent))
    assert invoke("cache", "clear").exit_code == 1
    assert [entry.exists() for entry in entries] == [False, False, False, True]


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
