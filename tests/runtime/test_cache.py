"""The disk cache, through the real NVRTC."""

import os
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import pytest

import te_rtc as te
from te_rtc.core.gpu import ARCHITECTURES
from te_rtc.core.kernel import Kernel
from te_rtc.runtime import cache, compiler
from tests.interop.cases import run_python

pytest.importorskip("cuda.bindings.nvrtc", reason="cuda-bindings is not installed")

HOPPER = ARCHITECTURES[90]
SOURCE = """#include "value.cuh"
namespace te {
template <class Cfg> __global__ void fill(int* out) { *out = kValue + Cfg::kExtra; }
}
"""


@dataclass(frozen=True)
class Config:
    extra: int = 0


KERNEL = Kernel("fill.cu", "fill", Config())


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty cache, and one small kernel in place of cuda_src."""
    (tmp_path / "fill.cu").write_text(SOURCE)
    (tmp_path / "value.cuh").write_text("constexpr int kValue = 1;")
    monkeypatch.setenv("TE_RTC_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(compiler, "SOURCE_ROOT", tmp_path)
    monkeypatch.setattr(compiler, "_shipped_sources", compiler._shipped_sources.__wrapped__)
    monkeypatch.setattr(compiler, "_binaries", {})
    monkeypatch.setattr(compiler, "_origins", [])
    return tmp_path / "cache"


def as_a_new_process(kernel=KERNEL, gpu=HOPPER):
    compiler._binaries.clear()
    return compiler.compile_kernel(kernel, gpu)


def test_memory_then_disk_then_nvrtc(folder):
    binary = compiler.compile_kernel(KERNEL, HOPPER)
    assert binary.image.startswith(b"\x7fELF")
    assert compiler.compile_kernel(KERNEL, HOPPER) is binary
    assert te.cache_stats() == (1, 0)
    assert as_a_new_process(gpu=replace(HOPPER, sms=114)) == binary
    assert te.cache_stats() == (1, 1)


@pytest.mark.parametrize(("file", "old", "new"), [("fill.cu", "+", "*"), ("value.cuh", "1", "2")])
def test_an_edit_that_keeps_size_and_time_recompiles(folder, file, old, new):
    first, path = as_a_new_process(Kernel("fill.cu", "fill", Config(5))), folder.parent / file
    stat = path.stat()
    path.write_text(path.read_text().replace(old, new))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert as_a_new_process(Kernel("fill.cu", "fill", Config(5))).image != first.image


def test_an_edit_of_a_file_that_is_not_included_compiles_nothing(folder):
    as_a_new_process()
    (folder.parent / "other.cuh").write_text("constexpr int kOther = 1;")
    as_a_new_process()
    assert te.cache_stats() == (1, 1)


def test_configuration_target_options_and_compiler_are_in_the_key(folder, monkeypatch):
    as_a_new_process()
    as_a_new_process(replace(KERNEL, config=Config(1)))
    as_a_new_process(gpu=ARCHITECTURES[80])
    as_a_new_process(gpu=ARCHITECTURES[86])  # has the features of 8.0
    assert b".target sm_90" in as_a_new_process(gpu=replace(HOPPER, forced=True)).image
    monkeypatch.setattr(compiler, "_OPTIONS", ("--std=c++20",))
    as_a_new_process()
    monkeypatch.setattr(compiler, "nvrtc_version", lambda: (99, 0))
    as_a_new_process()
    assert te.cache_stats() == (7, 0)
    assert len(list(folder.iterdir())) == 7


@pytest.mark.parametrize(
    "damage",
    [lambda b: b"", lambda b: b[:32], lambda b: b[:-1], lambda b: b[:-1] + bytes([b[-1] ^ 1])],
    ids=["empty", "digest only", "truncated", "one bit"],
)
def test_a_damaged_entry_is_rebuilt(folder, damage):
    binary = as_a_new_process()
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert as_a_new_process().image == binary.image
    assert as_a_new_process().image == binary.image
    assert te.cache_stats() == (2, 1)


def test_an_entry_under_another_key_is_ignored(folder):
    cache.write("a", b"payload")
    assert cache.read("a") == b"payload"
    (folder / f"a{cache.SUFFIX}").rename(folder / f"b{cache.SUFFIX}")
    assert cache.read("b") is None


def test_an_unwritable_folder_warns_once_and_kernels_stay_in_memory(folder):
    folder.touch()  # a file in its place stops even root
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for extra in (0, 1, 0):
            compiler.compile_kernel(replace(KERNEL, config=Config(extra)), HOPPER)
    (message,) = (str(warning.message) for warning in caught)
    assert str(folder) in message
    assert "TE_RTC_CACHE_DIR" in message
    assert te.cache_stats() == (2, 0)


def test_a_failed_rename_leaves_no_draft(folder):
    (folder / f"a{cache.SUFFIX}").mkdir(parents=True)
    with pytest.warns(RuntimeWarning, match="cannot write"):
        cache.write("a", b"payload")
    assert [entry.name for entry in folder.iterdir()] == [f"a{cache.SUFFIX}"]
    assert cache.read("a") is None


def test_a_compile_error_shows_the_log_and_stores_nothing(folder):
    (folder.parent / "value.cuh").write_text("")
    with pytest.raises(te.CudaError, match='"kValue" is undefined'):
        as_a_new_process()
    assert not folder.exists()


def test_an_empty_log_leaves_the_interpreters_shared_bytes_alone(folder):
    assert as_a_new_process(gpu=replace(ARCHITECTURES[80], forced=True)).log == ""
    assert [bytes([byte])[0] for byte in range(256)] == list(range(256))


def test_racing_threads_compile_once(folder):
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(compiler.compile_kernel, [KERNEL] * 8, [HOPPER] * 8))) == 1
    assert te.cache_stats() == (1, 0)


def test_the_default_folder_is_the_platforms(monkeypatch, tmp_path):
    monkeypatch.delenv("TE_RTC_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache.directory() == tmp_path / "te_rtc"


COMPILE_FOUR = """
import te_rtc as te
from te_rtc.core.gpu import ARCHITECTURES
from te_rtc.core.kernel import Kernel
from te_rtc.ops.update_scale import UpdateScaleConfig
from te_rtc.runtime.compiler import compile_kernel
for lanes in (4, 8, 16, 32):
    kernel = Kernel("scaling/update_scale.cu", "update_scale", UpdateScaleConfig(lanes=lanes))
    assert compile_kernel(kernel, ARCHITECTURES[90]).image.startswith(b"\\x7fELF")
"""


def test_racing_processes_leave_a_cache_from_which_the_next_compiles_nothing(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: run_python(COMPILE_FOUR, TE_RTC_CACHE_DIR=str(tmp_path)), range(4)))
    assert [entry.suffix for entry in tmp_path.iterdir()] == [cache.SUFFIX] * 4
    run_python(COMPILE_FOUR + "assert te.cache_stats() == (0, 4)", TE_RTC_CACHE_DIR=str(tmp_path))


@pytest.mark.gpu
def test_a_second_process_casts_without_compiling_and_without_cublaslt(tmp_path):
    pytest.importorskip("cupy")
    cast = """
import sys
sys.modules["nvmath"] = None
import te_rtc as te
from tests.backends import Cupy
from tests.interop.cases import assert_quantized, normal
backend, x = Cupy("cupy", on_gpu=True), normal(32, 32)
assert_quantized(backend, te.quantize(backend.put(x), te.Current()), x)
assert "te_rtc.runtime.cublaslt" not in sys.modules
"""
    for counts in ((2, 0), (0, 2)):
        check = f"assert te.cache_stats() == {counts}, te.cache_stats()"
        run_python(cast + check, TE_RTC_CACHE_DIR=str(tmp_path))
