"""What PyTorch's profiler and an NVTX tool see of passes and kernels."""

from unittest import mock

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import te_rtc as te
import te_rtc.torch as tet
from te_rtc.core.gpu import ARCHITECTURES
from te_rtc.interop.abstract import Trace, kernels_of
from te_rtc.runtime import compiler, ranges
from tests.stand_in_driver import cuda  # noqa: F401
from tests.torch.test_token_counts import LAYERS, gpu, programs, runners  # noqa: F401


def names_in_profile(device, *activities):
    layer = tet.LayerNormMLP(256, 512, activation="swiglu", device=device).bfloat16()
    x = torch.randn(64, 256, dtype=torch.bfloat16, device=device, requires_grad=True)
    for _ in range(5 * (device == "cuda")):  # so that the passes are replayed as graphs
        layer(x).sum().backward()
    with profile(activities=[ProfilerActivity.CPU, *activities]) as profiler:
        layer(x).sum().backward()
        x.grad.cpu()
    return {event.name for event in profiler.events()}


def test_pytorchs_profiler_names_both_passes():
    assert {"te_rtc::dense", "te_rtc::denseBackward"} <= names_in_profile("cpu")


@pytest.mark.gpu
def test_pytorchs_profiler_names_the_kernels():
    names = "\n".join(names_in_profile("cuda", ProfilerActivity.CUDA))
    for name in "te_rtc::denseBackward", "te::norm_backward<", "te::tile<gated_forward_silu_linear":
        assert name in names


@pytest.mark.parametrize(
    ("how", "labels"),
    [
        (te.Current(layout="both"), ["amax_of_bf16", "cast_bf16_to_e4m3_current_both"]),
        (te.NVFP4(), ["amax_of_bf16", "cast_bf16_to_nvfp4_rowwise"]),
    ],
)
def test_a_casts_kernels_say_what_they_do(how, labels):
    trace = Trace()
    te.quantize(trace.array("bfloat16", 4096, 4096), how)
    kernels = kernels_of([call for call, _ in trace.calls], [ARCHITECTURES[90]])
    assert [kernel.label for kernel, _ in kernels] == labels


def test_a_label_is_part_of_the_symbol():
    pytest.importorskip("cuda.bindings.nvrtc", reason="cuda-bindings is not installed")
    trace = Trace()
    te.transpose(trace.array("bfloat16", 256, 256))
    ((kernel, target),) = kernels_of([trace.calls[0].call], [ARCHITECTURES[90]])
    assert "cast_u16_to_u16_colwise" in compiler.compile_kernel(kernel, target).symbol


def test_with_no_tool_a_range_is_the_function_itself():
    pytest.importorskip("nvtx")
    assert ranges.in_range("name", len) is len


def test_a_tool_sees_each_kernel_within_its_pass(gpu, monkeypatch):  # noqa: F811
    library, stack, seen = pytest.importorskip("nvtx").nvtx, [], []

    def push(attributes, domain):
        stack.append(attributes.message)
        seen.append(tuple(stack))

    domain = mock.Mock(get_event_attributes=lambda message, *_: mock.Mock(message=message))
    monkeypatch.setattr(library, "get_domain", lambda name: domain)
    monkeypatch.setattr(library, "libnvtx_push_range", push)
    monkeypatch.setattr(library, "libnvtx_pop_range", lambda domain: stack.pop())
    program_at, _ = programs(lambda: LAYERS["linear"](tet.Float8CurrentScaling()))
    for tokens in 4096, 4224, 4352:  # the last packs the same launches again
        seen.clear()
        for run in runners(program_at(tokens), gpu.log):
            run()
        assert ("dense forward", "cast_bf16_to_e4m3_current_both") in seen
        assert seen.count(("dense backward", "cuBLASLt matmul")) == 2
        assert not stack
