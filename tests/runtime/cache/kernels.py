"""One small kernel that stands in for cuda_src."""

from dataclasses import dataclass

from te_rtc.core.gpu import ARCHITECTURES
from te_rtc.core.kernel import Kernel
from te_rtc.runtime import compiler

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


def as_a_new_process(kernel=KERNEL, gpu=HOPPER):
    compiler._binaries.clear()
    return compiler.compile_kernel(kernel, gpu)
