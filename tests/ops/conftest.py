import pytest

from te_rtc.interop import dispatch


@pytest.fixture
def runs(monkeypatch):
    """Gains an entry whenever a call gets past its checks. The cache of calls starts empty."""
    seen, guard = [], dispatch.refusing_overlap

    def watch(call, runner):
        return guard(call, lambda *args: (seen.append(call), runner(*args)))

    monkeypatch.setattr(dispatch, "refusing_overlap", watch)
    monkeypatch.setattr(dispatch, "prepared", {})
    return seen
