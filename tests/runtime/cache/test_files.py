"""The cache's files: their format, their modes, their limit, and what is never deleted."""

import hashlib
import os
import stat
import time

import pytest

from te_rtc import SetupError
from te_rtc.runtime import cache
from te_rtc.runtime.cache import KERNEL, Settings

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file to another user")
STRANGER = 54321


def key(number):
    return f"{number:064x}"


def put(number, size=100, age=0):
    cache.write(key(number), KERNEL, "a label", bytes([number]) * size)
    path = Settings.now().folder / f"{key(number)}{KERNEL}"
    os.utime(path, (time.time() - age,) * 2)
    return path


def has(number):
    return cache.read(key(number), KERNEL) is not None


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture
def default_folder(tmp_path, monkeypatch):
    monkeypatch.delenv("TE_RTC_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "te_rtc"


@pytest.mark.parametrize("header", [b"", b"te_rtc cache 2: a label\n"], ids=["1", "2"])
def test_each_version_is_read(folder, header):
    folder.mkdir()
    digest = hashlib.sha256(key(1).encode() + header + b"payload").digest()
    (folder / f"{key(1)}.algorithm").write_bytes(header + digest + b"payload")
    assert cache.read(key(1), cache.ALGORITHM) == b"payload"


def test_an_entry_under_another_key_is_ignored(folder):
    put(1).rename(folder / f"{key(2)}{KERNEL}")
    assert not has(2)


def test_what_is_no_file_is_a_miss_and_is_left_alone(folder):
    (folder / f"{key(1)}{KERNEL}").mkdir(parents=True)
    os.mkfifo(folder / f"{key(2)}{KERNEL}")
    assert (has(1), has(2)) == (False, False)
    with pytest.warns(RuntimeWarning, match="cannot write"):
        cache.write_or_warn(key(1), KERNEL, "a label", b"payload")
    assert len(os.listdir(folder)) == 2


def test_the_default_folder_is_private_whatever_the_umask(default_folder):
    previous = os.umask(0)
    try:
        assert (mode(put(1)), mode(default_folder)) == (0o600, 0o700)
        default_folder.chmod(0o777)
        assert mode(put(2)) == 0o600
    finally:
        os.umask(previous)


def test_a_chosen_folder_is_private_until_its_owner_opens_it(folder):
    assert (mode(put(1)), mode(folder)) == (0o600, 0o700)
    folder.chmod(0o775)
    assert mode(put(2)) == 0o644


@as_root
def test_a_strangers_entry_is_loaded_only_from_their_own_folder_named_by_the_user(
    default_folder, monkeypatch
):
    os.chown(put(1), STRANGER, STRANGER)
    assert not has(1)
    monkeypatch.setenv("TE_RTC_CACHE_DIR", str(default_folder))
    assert not has(1)
    os.chown(default_folder, STRANGER, STRANGER)
    assert has(1)
    monkeypatch.delenv("TE_RTC_CACHE_DIR")
    assert not has(1)


def test_the_limit_holds_and_the_longest_unused_go_first(folder, monkeypatch):
    monkeypatch.setenv("TE_RTC_CACHE_LIMIT", "10K")
    for number in range(8):
        put(number, 1000, age=(9 - number) * 86400)
    assert has(0)
    for number in range(8, 12):
        put(number, 1000)
        assert sum(file.stat().st_size for file in folder.iterdir()) <= 10_000
    assert list(filter(has, range(12))) == [0, *range(4, 12)]


def test_an_entry_over_the_limit_evicts_nothing(folder, monkeypatch):
    monkeypatch.setenv("TE_RTC_CACHE_LIMIT", "1k")
    put(1)
    with pytest.warns(RuntimeWarning, match="exceeds TE_RTC_CACHE_LIMIT"):
        cache.write_or_warn(key(2), KERNEL, "a label", bytes(2000))
    assert has(1)


def test_no_file_of_anothers_is_ever_deleted(folder, monkeypatch, invoke):
    ours = put(1, age=9e6)
    theirs = ["notes.txt", "mine.kernel", "x.draft", f"{key(2)}.kernel", f"{key(3)}abcdefgh.draft"]
    for name in theirs:
        (folder / name).write_text("precious" * 500)
        os.utime(folder / name, (0, 0))
    (folder / "copy.kernel").write_bytes(ours.read_bytes())
    (folder / "inner").mkdir()
    (folder / "inner" / ours.name).write_bytes(ours.read_bytes())
    (folder / f"{key(4)}.kernel").symlink_to(folder / "inner" / ours.name)
    before = set(folder.rglob("*")) - {ours}

    monkeypatch.setenv("TE_RTC_CACHE_LIMIT", "1K")
    newest = put(5, 900)
    assert set(folder.rglob("*")) == before | {newest}
    assert "Left 2 files" in invoke("cache", "clear").output
    assert set(folder.rglob("*")) == before


def test_an_abandoned_draft_is_deleted_and_a_fresh_one_is_not(folder, monkeypatch):
    old = put(1, age=7200).rename(folder / f"{key(1)}abcd_123.draft")
    fresh = put(2).rename(folder / f"{key(2)}abcd_123.draft")
    monkeypatch.setenv("TE_RTC_CACHE_LIMIT", "1K")
    put(3, 900)
    assert (old.exists(), fresh.exists()) == (False, True)


@pytest.mark.parametrize(
    ("name", "value"), [("LIMIT", "0"), ("LIMIT", "-1"), ("LIMIT", "lots"), ("MISS", "1")]
)
def test_a_bad_setting_is_named(monkeypatch, name, value):
    monkeypatch.setenv(f"TE_RTC_CACHE_{name}", value)
    with pytest.raises(SetupError, match=f"TE_RTC_CACHE_{name} is '{value}'; use"):
        has(1)
