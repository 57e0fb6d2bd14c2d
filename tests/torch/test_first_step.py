"""On an empty cache, a layer asks for all of a pass's kernels at once."""

import threading
from types import SimpleNamespace

import pytest
import torch

import te_rtc as te
import te_rtc.torch as tet
from te_rtc.core.bounded import BoundedDict
from te_rtc.runtime import compiler, cublaslt, devices, progress, warmup
from te_rtc.torch import optim, optim_step, passes
from te_rtc.trace import loading
from te_rtc.trace.replay import pass_runner


@pytest.fixture
def batches(cuda, monkeypatch, tmp_path):
    """The kernels of each request that is waited for, with layers loaded on a stand-in GPU."""
    asked, start = [], warmup._pool.start
    waited, wait, finish = threading.Event(), progress.wait, warmup.finish

    def noted(jobs, urgent):
        asked.extend([jobs] * urgent)
        return start(jobs, urgent=urgent)

    def compile_(*_):
        waited.wait(30)  # so that what was started early is still missing when a pass asks for it
        return compiler.Binary(b"image", "symbol", "")

    def on_gpu(traced, specs, device, memory, *following):
        pass_runner(traced, specs, 0, memory, *following)
        return pass_runner(traced, specs, device, memory)

    monkeypatch.setenv("TE_RTC_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compiler, "_binaries", {})
    monkeypatch.setattr(compiler, "_origins", [])
    monkeypatch.setattr(compiler, "_compile", compile_)
    monkeypatch.setattr(progress, "wait", lambda futures: (waited.set(), wait(futures)))
    monkeypatch.setattr(warmup, "finish", lambda: (waited.set(), finish()))
    monkeypatch.setattr(cublaslt, "library", lambda: SimpleNamespace(version=(13, 1, 0)))
    monkeypatch.setattr(cublaslt, "loaded_version", lambda: (13, 1, 0))
    monkeypatch.setattr(cublaslt, "choice", lambda *_: True)
    monkeypatch.setattr(cublaslt, "bind", lambda *_: None)
    monkeypatch.setattr(warmup._pool, "start", noted)
    monkeypatch.setattr(loading, "_fixed", BoundedDict(4096))
    monkeypatch.setattr(passes, "_forwards", BoundedDict(16))
    monkeypatch.setattr(passes, "_backwards", BoundedDict(16))
    monkeypatch.setattr(passes, "pass_runner", on_gpu)
    yield asked
    warmup.finish()


def forward():
    options = {"hidden_dropout": 0, "attention_dropout": 0, "params_dtype": torch.bfloat16}
    layer = tet.TransformerLayer(128, 256, 2, **options)
    return layer(torch.randn(48, 2, 128, dtype=torch.bfloat16, requires_grad=True))


def test_the_forward_pass_also_compiles_for_the_backward_pass(batches, cuda):
    y = forward()
    (first,) = batches
    assert len(first) == len(cuda.made("cuModuleLoadData")) > 3
    warmup.finish()
    compiled = te.cache_stats().compiled
    y.backward(torch.randn_like(y))
    assert len(batches) == 1
    assert te.cache_stats().compiled == compiled == len(cuda.made("cuModuleLoadData")) > len(first)


def test_a_pass_that_failed_to_compile_fails_again_before_any_launch(batches, monkeypatch):
    monkeypatch.setenv("TE_RTC_CACHE_MISS", "error")
    for _ in range(2):
        with pytest.raises(te.SetupError, match="has no kernel"):
            forward()
    monkeypatch.delenv("TE_RTC_CACHE_MISS")
    forward()
    assert len(batches) == 1


def test_the_first_pass_starts_its_slowest_kernels_before_it_asks_cublaslt(batches, monkeypatch):
    events, start = [], warmup._pool.start
    monkeypatch.setattr(cublaslt, "choice", lambda *_: events.append("cuBLASLt") or True)
    monkeypatch.setattr(
        warmup._pool, "start", lambda j, urgent: events.append(j) or start(j, urgent)
    )
    forward()
    slowest = [kernel.name for kernel, _ in events[0][:2]]
    assert slowest == ["attention_sm90_backward", "attention_sm90_forward"]
    assert events[1] == "cuBLASLt"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    "options", [{}, {"master_weights": True}, {"eight_bit_moments": True, "max_grad_norm": 1.0}]
)
def test_the_optimizer_starts_just_the_kernels_of_its_step(batches, monkeypatch, dtype, options):
    planned, runner_of, gpu = set(), optim_step.runner_of, devices.get(0).gpu
    monkeypatch.setattr(optim, "_ordinal", lambda _: 0)
    monkeypatch.setattr(
        optim_step, "runner_of", lambda c: planned.update(c.plan(gpu).kernels) or runner_of(c)
    )
    weight = torch.nn.Parameter(torch.ones(16, 16, dtype=dtype))
    optimizer = optim.AdamW([weight], **options)
    warmup.finish()
    weight.grad = torch.ones_like(weight)
    optimizer.step()
    assert te.cache_stats().compiled == len(planned) > 1
    assert all(compiler.is_cached(kernel, gpu) for kernel in planned)


@pytest.mark.parametrize("on_miss", ["error", "junk"])
def test_the_optimizer_leaves_errors_to_its_step(batches, monkeypatch, on_miss):
    monkeypatch.setenv("TE_RTC_CACHE_MISS", on_miss)
    monkeypatch.setattr(optim, "_ordinal", lambda _: 0)
    optim.AdamW([torch.nn.Parameter(torch.ones(4, dtype=x)) for x in (torch.float, torch.half)])
    warmup.finish()
    assert te.cache_stats() == (0, 0)
