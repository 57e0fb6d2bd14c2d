import pytest

from te_rtc.runtime import compiler
from tests.runtime.cache.kernels import SOURCE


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
