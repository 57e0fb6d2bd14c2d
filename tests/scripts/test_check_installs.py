"""What scripts/check_installs.py refuses, with no network."""

import pytest

from scripts import check_installs
from scripts.check_installs import Failure
from te_rtc.interop.versions import JAX_FLOOR

CUDA_12 = {"torch": "2.10.0", "nvidia-cublas-cu12": "12.8.4.1", "nvidia-cudnn-cu12": "9.10.2.21"}
CUDA_13 = {"torch": "2.11.0", "nvidia-cublas": "13.1.0.3", "nvidia-cudnn-cu13": "9.19.0.56"}


def test_only_additions_of_the_same_cuda_pass():
    check_installs.require_undisturbed(CUDA_12, CUDA_12 | {"cupy-cuda12x": "14.2.0"})
    with pytest.raises(Failure, match=r"replaces nvidia-cudnn-cu12 9\.10\.2\.21 -> 9\.19"):
        check_installs.require_undisturbed(CUDA_12, CUDA_12 | {"nvidia-cudnn-cu12": "9.19"})
    with pytest.raises(Failure, match="a second CUDA version"):
        check_installs.require_undisturbed(CUDA_12, CUDA_13 | CUDA_12)


def test_the_readmes_first_command_is_for_cuda_13():
    check_installs.require_readme_suits(CUDA_13)
    with pytest.raises(Failure, match="needs cu12"):
        check_installs.require_readme_suits(CUDA_12)


def test_the_checks_start_at_the_floor_of_jax():
    assert check_installs.FLOORS["jax[cuda13]"] == check_installs.FLOORS["jax[cuda12]"] == JAX_FLOOR


def test_each_pattern_of_smoke_tests_finds_some():
    tests = check_installs.ROOT / "tests"
    assert [pattern for pattern in check_installs.SMOKE_TESTS if not any(tests.glob(pattern))] == []


def test_numpy_may_step_back_only_to_cupys_limit(monkeypatch):
    monkeypatch.setattr(check_installs, "resolve", lambda *_: {"numpy": "2.5.5"})
    expected = check_installs.within_cupys_limit(CUDA_13 | {"numpy": "2.6.0"}, "3.13")
    check_installs.require_undisturbed(expected, CUDA_13 | {"numpy": "2.5.5"})
    with pytest.raises(Failure, match="replaces numpy"):
        check_installs.require_undisturbed(expected, CUDA_13 | {"numpy": "2.4.6"})
