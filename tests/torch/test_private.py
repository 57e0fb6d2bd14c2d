"""Each of PyTorch's private interfaces still means what te_rtc takes it to."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from te_rtc.interop import torch_private

# tests/torch/test_distributed.py and test_parallel.py cover what concerns FSDP, DDP and DTensor,
# and test_frozen.py what a tensor subclass needs.


@pytest.mark.gpu
def test_memory_stream_and_device():
    x = torch_private.cuda_allocator((2, 3), (3, 1), torch.int8)()
    assert (x.shape, x.dtype, x.device.index) == (
        (2, 3),
        torch.int8,
        torch_private.device_getter()(),
    )
    with torch.cuda.stream(side := torch.cuda.Stream()):
        assert torch_private.stream_getter(0)() == side.cuda_stream


def test_copy_each():
    targets = [torch.zeros(2), torch.zeros(3)]
    torch_private.copy_each(targets, [torch.ones(2).bfloat16(), torch.ones(3).half()])
    torch_private.copy_each([], [])
    assert torch.cat(targets).tolist() == [1] * 5


def test_dispatch_modes():
    with FlopCounterMode(display=False):
        assert torch_private.dispatch_modes() == 1
    assert torch_private.dispatch_modes() == 0


def test_what_needs_autograd_where_no_gradient_does():
    for context in torch.autograd.forward_ad.dual_level(), torch.profiler.profile():
        with context:
            assert torch_private.needs_autograd()
        assert not torch_private.needs_autograd()


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no torch.jit.trace")
def test_torch_jit_trace_needs_autograd():
    seen = []
    torch.jit.trace(lambda x: seen.append(torch_private.needs_autograd()) or -x, torch.ones(()))
    assert seen[0]


def test_a_parameter_is_found_even_if_it_is_computed():
    layer = nn.Linear(2, 2, bias=False)
    assert torch_private.parameter_of(layer, "weight") is layer.weight
    assert torch_private.parameter_of(layer, "bias") is None
    nn.utils.parametrize.register_parametrization(layer, "weight", nn.ReLU())
    assert torch.equal(torch_private.parameter_of(layer, "weight"), layer.weight)


def test_the_backward_pass_and_its_end():
    seen = []

    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return 2 * x

        @staticmethod
        def backward(ctx, dy):
            torch_private.after_backward_pass(lambda: seen.append(x.grad.item()))
            seen.append(torch_private.backward_pass() >= 0)
            return 2 * dy

    x = torch.ones((), requires_grad=True)
    torch_private.applier(Double)(x).backward()
    assert (seen, torch_private.backward_pass()) == ([True, 2], -1)


def test_a_constant_to_the_compiler_is_computed_once():
    calls = []
    constant = torch_private.constant_to_compiler(lambda: len(calls.append(0) or calls))
    compiled = torch.compile(lambda x: x * constant(), fullgraph=True, backend="eager")
    assert [compiled(torch.ones(())).item() for _ in range(2)] == [1, 1]


def test_a_modules_own_tables():
    norm, (before, after) = nn.BatchNorm1d(1), (mock.Mock(), mock.Mock())
    assert torch_private.buffers(norm)["running_mean"] is norm.running_mean
    assert torch_private.children(nn.Sequential(norm, norm)) == {"0": norm, "1": norm}
    norm.register_forward_hook(after)
    norm.register_forward_pre_hook(before)
    assert torch_private.forward_hooks(norm) == [before, after]


def test_persistence():
    norm = nn.BatchNorm1d(1)
    norm.register_buffer("scratch", None, persistent=False)
    assert torch_private.is_persistent(norm, "running_mean")
    assert not torch_private.is_persistent(norm, "scratch")


def test_stamps():
    x = torch.ones(1)
    assert torch_private.stamp(x) != torch_private.stamp(x.add_(1))


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_hooks(kind):
    module = nn.Identity()
    with getattr(module, f"register_{kind}_hook")(print):
        assert torch_private.is_intercepted(module)
    with getattr(nn.modules.module, f"register_module_{kind}_hook")(print):
        assert torch_private.has_global_module_hooks()
    assert not torch_private.is_intercepted(module)
    assert not torch_private.has_global_module_hooks()


def test_compiling_is_told_from_exporting():
    class Probe(torch.nn.Module):
        def forward(self, x):
            return x + int(torch_private.is_exporting())

    x = torch.zeros(())
    assert torch.compile(Probe(), fullgraph=True, backend="eager")(x) == 0
    for strict in (False, True):
        assert torch.export.export(Probe(), (x,), strict=strict).module()(x) == 1


def test_the_base_of_a_view():
    x = torch.ones(4)
    assert torch_private.base_of(x[1:].view(1, 3)) is x
    assert torch_private.base_of(x) is None


def test_unwatched():
    with FlopCounterMode(display=False), torch_private.unwatched():
        assert torch_private.dispatch_modes() == 0


def test_accumulation_hooks():
    x = torch.ones(1, requires_grad=True)
    assert not torch_private.accumulation_hooks(x)
    x.register_post_accumulate_grad_hook(print)
    assert list(torch_private.accumulation_hooks(x).values()) == [print]


def test_never_compiled_covers_what_the_function_calls():
    def inner(x):
        return x + torch.compiler.is_compiling()

    outer = torch_private.never_compiled(lambda x: inner(x))
    assert torch.compile(outer, backend="eager")(torch.zeros(())) == 0
    assert torch.compile(inner, backend="eager")(torch.zeros(())) == 1
