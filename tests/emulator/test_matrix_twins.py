"""The tensor cores and their twins multiply small integers, whose sums no rounding touches."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from te_rtc.core.dtypes import DType, bfloat16, float16, float32
from te_rtc.core.gpu import ARCHITECTURES, Feature
from te_rtc.core.kernel import Kernel
from te_rtc.core.plan import Launch, Plan, TensorMap, i32
from te_rtc.core.spec import Spec
from te_rtc.interop import dispatch
from te_rtc.runtime.compiler import compile_kernel
from tests.emulator.probe import Probe, ProbeArgs, ProbeResults


@dataclass(frozen=True)
class Config:
    element: DType
    cols: int = 16


SOURCE = str(Path(__file__).parent / "kernels/probe_matrix.cu")
WARPS = [Kernel(SOURCE, "probe_warp", Config(dtype)) for dtype in (float16, bfloat16)]
# Each width has its own asm text.
WIDTHS = {64: float16, 128: bfloat16, 192: float16, 256: bfloat16}
WARPGROUPS = [Kernel(SOURCE, "probe_warpgroup", Config(t, cols)) for cols, t in WIDTHS.items()]


def name_of(kernel):
    return f"{kernel.config.element!r}-{kernel.config.cols}"


def integers(*shape):
    return np.random.default_rng(shape).integers(-100, 100, shape).astype(np.float32)


def probe(backend, operator, kernel, x, *old):
    args = ProbeArgs(backend.put(x.astype(kernel.config.element.numpy)), *map(backend.put, old))
    return backend.get(dispatch.call(operator, (kernel,), args).y)


@dataclass(frozen=True)
class ProbeWarp(Probe):
    kernel: Kernel

    def outputs(self, args):
        return ProbeResults(Spec((2, 16, 16), float32))

    def plan(self, gpu, args, out):
        return Plan((Launch(self.kernel, 1, 32, (args.x.pointer, out.y.pointer), 1024),))


@pytest.mark.parametrize("kernel", WARPS, ids=name_of)
def test_warp_matmuls(kernel_backend, kernel):
    a, b = x = integers(2, 16, 16)
    y = probe(kernel_backend, ProbeWarp, kernel, x)
    np.testing.assert_array_equal(y, np.stack([a @ b.T, a @ b]) + np.arange(256).reshape(16, 16))


BATCH, TOKENS, HEADS = 2, 330, 3
START, END, LONGEST = 7, 307, 1024  # of a sequence, which stops short of five tiles


@dataclass(frozen=True)
class ProbeWarpgroup(Probe):
    kernel: Kernel

    def outputs(self, args):
        return ProbeResults(Spec(args.y.shape, float32))

    def plan(self, gpu, args, out):
        # As in attention, an offset that wraps round puts the sequence's end at the map's edge.
        batch, token, head, _ = (2 * stride for stride in args.x.strides)
        shape, pitches = (2**30, 2**30, HEADS, LONGEST, 64), (2**34, 16, head, token)
        box = 1, 1, 1, 64, 64
        x = TensorMap(args.x.pointer, args.x.dtype, shape, pitches, box, swizzled=True)
        high, low = divmod((batch + (END - LONGEST) * token) % 2**64, 2**34)
        at = tuple(map(i32, (high, low // 16, 2, LONGEST - (END - START), 0)))
        return Plan((Launch(self.kernel, 1, 384, (x, out.y.pointer, at), 6 * 8192 + 8),))


@pytest.mark.min_capability(90)
@pytest.mark.parametrize("kernel", WARPGROUPS, ids=name_of)
def test_warpgroup_matmuls(kernel_backend, kernel):
    if not ARCHITECTURES[kernel_backend.capability].has(Feature.WARPGROUP_MMA):
        pytest.skip("no wgmma")
    x, old = integers(BATCH, TOKENS, HEADS, 64), integers(2, 3, 2, 64, kernel.config.cols)
    y = probe(kernel_backend, ProbeWarpgroup, kernel, x, old)
    a, *tiles = np.pad(x[1, START:END, 2], ((0, 320 - (END - START)), (0, 0))).reshape(5, 64, 64)
    forms_of_b = np.stack([np.vstack(tiles).T, np.hstack(tiles)])[..., : kernel.config.cols]
    matmuls = np.stack([a, a.T, a])[:, None] @ forms_of_b
    np.testing.assert_array_equal(y, [matmuls, matmuls + old[1]])


@pytest.mark.slow
def test_probes_compile_for_the_gpu():
    for kernel in WARPS:
        assert compile_kernel(kernel, ARCHITECTURES[80]).image.startswith(b"\x7fELF")
    for kernel in WARPGROUPS:
        log = compile_kernel(kernel, ARCHITECTURES[90]).log
        assert "Used 168 registers" in log  # with fewer, its claim of more would never be met
        assert "serialized" not in log  # or no matmul would be in flight beside another
