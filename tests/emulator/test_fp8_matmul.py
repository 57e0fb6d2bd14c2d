"""FP8 wgmma and its twin multiply small integers, whose sums even 14 bits hold exactly."""

from dataclasses import dataclass
from pathlib import Path
from typing import Generic, NamedTuple

import numpy as np
import pytest

from te_rtc.core.dtypes import DType, e4m3, e5m2, float32
from te_rtc.core.gpu import ARCHITECTURES, Feature
from te_rtc.core.kernel import Kernel
from te_rtc.core.operator import Operator
from te_rtc.core.plan import Launch, Plan, TensorMap
from te_rtc.core.record import T
from te_rtc.core.spec import Spec
from te_rtc.interop import dispatch
from te_rtc.runtime.compiler import compile_kernel

ROWS, STAGE_DEPTH, DEPTH = 128, 256, 768
FORMS = "shared", "loaded", "rounded", "interleaved", "stored"


@dataclass(frozen=True)
class Config:
    a: DType
    b: DType
    cols: int
    threads: int = 384
    registers: int = 232


# Each width and each pair of types has its own asm text.
KERNELS = [
    Kernel(str(Path(__file__).parent / "kernels/probe_fp8.cu"), "probe_fp8", Config(*config))
    for config in ((e4m3, e4m3, 128), (e4m3, e5m2, 64), (e5m2, e4m3, 256), (e5m2, e5m2, 192))
]
every_kernel = pytest.mark.parametrize(
    "kernel", KERNELS, ids=lambda k: f"{k.config.a.cuda}-{k.config.b.cuda}-{k.config.cols}"
)


class ProbeArgs(NamedTuple, Generic[T]):
    a: T
    b: T
    wide: T


class ProbeResults(NamedTuple, Generic[T]):
    y: T


@dataclass(frozen=True)
class Probe(Operator[ProbeArgs, ProbeResults]):
    kernel: Kernel

    def outputs(self, args):
        return ProbeResults(Spec((len(FORMS), ROWS, args.b.shape[0]), float32))

    def reference(self, args):
        a, b = args.wide, args.b.astype("float32")
        place = np.arange(DEPTH)
        t, i = place % 16 // 4, place % 4
        interleaved = a[:, place // 16 * 16 + 2 * t + i % 2 + i // 2 * 8]
        return ProbeResults(
            np.stack([interleaved if f == "interleaved" else a for f in FORMS]) @ b.T
        )

    def plan(self, gpu, args, out):
        maps = (
            TensorMap(x.pointer, x.dtype, x.shape, (DEPTH,), (x.shape[0], 128), swizzled=True)
            for x in (args.a, args.b)
        )
        shared_bytes = (3 * ROWS + 2 * args.b.shape[0]) * STAGE_DEPTH + 32
        arguments = *maps, args.wide.pointer, out.y.pointer
        return Plan((Launch(self.kernel, 1, self.kernel.config.threads, arguments, shared_bytes),))


@pytest.mark.min_capability(90)
@every_kernel
def test_each_way_to_feed_the_left_operand(kernel_backend, kernel):
    if not ARCHITECTURES[kernel_backend.capability].has(Feature.WARPGROUP_MMA):
        pytest.skip("no wgmma")
    config, rng = kernel.config, np.random.default_rng(0)
    a, b = (rng.integers(-3, 4, (rows, DEPTH)).astype("float32") for rows in (ROWS, config.cols))
    args = ProbeArgs(a.astype(config.a.numpy), b.astype(config.b.numpy), a)
    y = dispatch.call(Probe, (kernel,), ProbeArgs(*map(kernel_backend.put, args))).y
    expected = Probe(kernel).reference(args).y
    for form, actual, exact in zip(FORMS, kernel_backend.get(y), expected, strict=True):
        np.testing.assert_array_equal(actual, exact, err_msg=form)


@pytest.mark.slow
@every_kernel
def test_the_probe_compiles_for_the_gpu(kernel):
    log = compile_kernel(kernel, ARCHITECTURES[90]).log
    assert "Used 168 registers" in log  # with fewer, its claim of more would never be met
    assert "serialized" not in log
