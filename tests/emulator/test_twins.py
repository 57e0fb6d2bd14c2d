"""The host twins and the real instructions are held to the same bits, by one test body."""

from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Generic, NamedTuple

import ml_dtypes
import numpy as np
import pytest

from te_rtc.core.dtypes import float32, int32, uint8
from te_rtc.core.gpu import ARCHITECTURES, Feature
from te_rtc.core.kernel import Kernel
from te_rtc.core.libraries import MIN_NVRTC_FOR_CAPABILITY
from te_rtc.core.operator import Operator
from te_rtc.core.plan import Launch, Plan, TensorMap, Zero, i32
from te_rtc.core.pointer import Pointer
from te_rtc.core.record import T
from te_rtc.core.spec import Buffer, Spec
from te_rtc.interop import dispatch
from te_rtc.runtime.compiler import compile_kernel
from tests.emulator.probe import Probe, ProbeArgs, ProbeResults


@dataclass(frozen=True)
class Config:
    threads: int = 64
    cluster: int = 1


SOURCE = str(Path(__file__).parent / "kernels/probe.cu")
VALUES, COPIES, RELAY, RUNS, TMA = (
    Kernel(SOURCE, f"probe_{n}", Config()) for n in ("values", "copies", "relay", "runs", "tma")
)
CLUSTERS = {size: Kernel(SOURCE, "probe_cluster", Config(32, size)) for size in (2, 3, 8)}

NAN, INFINITY, LEAST_NORMAL = 0x7FFFFFFF, 0x7F800000, 0x00800000
ULPS = {"exp2": 2, "reciprocal": 1, "square_root": 2}
# The host's payloads are its own.
ANY_NAN = {"exp2", "log2", "reciprocal", "square_root", "fabsf", "sqrtf", "fmaf", "reduce_add"}


class Operands(NamedTuple, Generic[T]):
    a: T
    b: T
    c: T


class Values(NamedTuple, Generic[T]):
    results: T
    totals: T


@dataclass(frozen=True)
class ProbeValues(Probe, Operator[Operands, Values]):
    functions: int

    def outputs(self, args):
        return Values(Spec((self.functions, args.a.size), int32), Spec((6,), int32))

    def plan(self, gpu, args, out):
        count = args.a.size
        words = Buffer((count, 2), int32, name="words")
        pointers = (buffer.pointer for buffer in (*args, out.results, words, out.totals))
        launch = Launch(VALUES, count // Config.threads, Config.threads, (*pointers, i32(count)))
        return Plan((Zero(out.totals.pointer, 24), launch), {words.name: words})


def bits(floats):
    return floats.astype(np.float32).view(np.uint32)


@cache
def operands():
    """Every 16-bit pattern, each format's ties and their neighbours, and pairs of edge cases."""
    rng = np.random.default_rng(0)
    patterns = np.arange(1 << 16, dtype=np.uint32)
    halves = bits(patterns.astype(np.uint16).view(np.float16))
    subnormal_ties = bits((np.arange(1024) + 0.5) * 2.0**-24)
    # The ties of the FP8 formats are among the values of bfloat16.
    points = [patterns << 16, patterns << 16 | 0x8000, halves | 0x1000, subnormal_ties]
    near = [point + np.uint32(step % 2**32) for point in points for step in (-1, 0, 1)]
    edges = np.array([0, 1, LEAST_NORMAL, 0x3F800000, INFINITY - 1, INFINITY, INFINITY + 1, NAN])
    edges = np.concatenate([edges, edges | 1 << 31]).astype(np.uint32)
    random = rng.integers(0, 2**32, 1 << 15, np.uint32)
    singles = np.concatenate([patterns, halves, *near, random, bits(rng.normal(0, 40, 1 << 15))])
    a = np.concatenate([singles, edges.repeat(edges.size)])
    b = np.concatenate([rng.permutation(singles), np.tile(edges, edges.size)])
    return a, b, rng.integers(0, 2**32, a.size, np.uint32)


def narrow(x, dtype, saturate=False):
    size, most = np.dtype(dtype).itemsize, np.float32(ml_dtypes.finfo(dtype).max)
    codes = (x.clip(-most, most) if saturate else x).astype(dtype).view(f"u{size}")
    return np.where(np.isnan(x), (1 << 8 * size - 1) - 1, codes).astype(np.uint32)


def pair(low, high, dtype, saturate=False):
    shift = 8 * np.dtype(dtype).itemsize
    return narrow(low, dtype, saturate) | narrow(high, dtype, saturate) << shift


def canonical(x):
    return np.where(np.isnan(x), np.uint32(NAN), bits(x))


def flush(x):
    return np.where(abs(x) < 2.0**-126, np.copysign(0, x), x)


def extreme(x, y, sign):
    """The larger (+1) or the smaller (-1), with NaN skipped and -0 below +0."""
    first = (sign * x > sign * y) | (x == y) & (np.signbit(x) == (sign < 0)) | np.isnan(y)
    return canonical(np.where(first, x, y))


def each_half(function, dtype, *pairs):
    """`function` takes and gives float32."""
    low, high = (
        function(*((x >> shift).astype(np.uint16).view(dtype).astype(np.float32) for x in pairs))
        for shift in (0, 16)
    )
    return pair(low, high, dtype)


def larger(x, y):
    return extreme(x, y, +1).view(np.float32)


def max_or_nan(x, y):
    return np.where(np.isnan(x) | np.isnan(y), np.uint32(NAN).view(np.float32), larger(x, y))


def fma_in_bfloat16(x, y, z):
    """A term too small for float64's sum can still break a tie, so it is made larger."""
    product = x.astype(np.float64) * y
    least = np.where(np.isfinite(product + z), np.maximum(abs(product), abs(z)) * 2.0**-30, 0)
    total = sum(np.copysign(np.maximum(abs(t), least * (t != 0)), t) for t in (product, z))
    total = np.where(total == 0, product + z, total)
    step = 2.0 ** np.maximum(np.frexp(total)[1] - 8, -133)
    return (np.rint(total / step) * step).astype(np.float32)


def min_magnitude(x, y):
    return np.fmin(abs(x), abs(y)) * np.where(np.signbit(x) == np.signbit(y), 1, np.float32(-1))


def join(high, low):
    return high.astype(np.uint64) << 32 | low


@np.errstate(all="ignore")
def expected_values(gpu):
    a, b, c = operands()
    x, y, z = (operand.view(np.float32) for operand in (a, b, c))
    wide, ba, ab, bc = x.astype(np.float64), join(b, a), join(a, b), join(b, c)
    index = np.arange(a.size)
    vectors = np.stack([a, b, c, ~a, ~b, ~c, a + b, b + c], axis=1).view(np.uint8)
    moved = np.take_along_axis(vectors, index[:, None] % 16 + np.arange(16), 1).view(np.uint32)
    expected = {
        "warp_max": b.reshape(-1, 32).max(axis=1).repeat(32),
        "shuffle_xor": a[index ^ index // 32 % 32],
        "warp_any": (c % 64 == 0).reshape(-1, 32).any(axis=1).repeat(32),
        "uniform": b[::32].repeat(32),
        "permute_bytes": sum((ba >> 8 * (c >> 4 * i & 7) & 0xFF) << 8 * i for i in range(4)),
        "funnel_shift": ba >> c % 32,
        **{f"shift_vectors {word}": moved[:, word] for word in range(4)},
        "blend_bits": a & c | b & ~c,
        "multiply_wide": b.astype(np.uint64) * c >> 16,
        "exp2": bits(flush(np.exp2(flush(wide)))),
        "log2": bits(np.log2(flush(wide))),
        "reciprocal": bits(flush(1 / flush(wide))),
        "square_root": bits(np.sqrt(flush(wide))),
        "fmaxf": extreme(x, y, +1),
        "fminf": extreme(x, y, -1),
        "max_or_nan": bits(max_or_nan(x, y)),
        "saturate": bits(np.where(x > 0, np.minimum(wide, 1), 0)),
        "max_or_nan_bf16x2": each_half(max_or_nan, ml_dtypes.bfloat16, a & 0x7FFF7FFF, b),
        "max_bf16x2": each_half(larger, ml_dtypes.bfloat16, a, b),
        "fma_bf16x2": each_half(fma_in_bfloat16, ml_dtypes.bfloat16, a, b, c),
        "fabsf": a & NAN,
        "sqrtf": bits(np.sqrt(wide)),
        "fmaf": bits(z.astype(np.float64) ** 2 - z * z),
        "to_f16x2": pair(x, y, np.float16),
        "to_bf16x2": pair(x, y, ml_dtypes.bfloat16),
        "from_f16": canonical(a.astype(np.uint16).view(np.float16)),
        "atomic_max 64 returns": a,
        "atomic_max 64 leaves": np.maximum(ab, bc) >> 32,
        "atomic_add leaves": np.maximum(ab, bc) + bc >> 32,
        "atomic_max 32 leaves": np.maximum(a.view("int32"), b.view("int32")).view("uint32"),
        "atomic_max 32 returns": a,
        "reduce_add": bits(flush(flush(x) + flush(y))),
    }
    if gpu.has(Feature.FP8_CONVERSION):
        e4m3 = ml_dtypes.float8_e4m3fn
        low, high = (part.astype(np.uint8).view(e4m3).astype(np.float32) for part in (a, a >> 8))
        expected["min_magnitude_f16x2"] = each_half(min_magnitude, np.float16, a, b & 0xBFFFBFFF)
        expected["to_e4m3x2"] = pair(x, y, e4m3, saturate=True)
        expected["to_e5m2x2"] = pair(x, y, ml_dtypes.float8_e5m2, saturate=True)
        expected["e4m3x2_to_f16x2"] = pair(low, high, np.float16)
    if gpu.has(Feature.TMA):
        expected["lanes that elect_one picks"] = np.ones(a.size)
    if gpu.has(Feature.E2M1_CONVERSION):
        clipped = (np.where(np.isnan(each), 6, each.clip(-6, 6)) for each in (x, y))
        low, high = (each.astype(ml_dtypes.float4_e2m1fn).view(np.uint8) for each in clipped)
        expected["to_e2m1x2"] = low | high << 4
    if gpu.has(Feature.E8M0_CONVERSION):
        exponent = np.ceil(np.log2(abs(wide))).clip(-127, 127)
        expected["to_e8m0_up"] = np.where(np.isnan(x), 0xFF, exponent + 127)
    return {name: values.astype(np.uint32) for name, values in expected.items()}


def agrees(name, got, wanted):
    if name in ANY_NAN:
        got, wanted = (canonical(values.view(np.float32)) for values in (got, wanted))
    if name == "log2":
        x, y = got.view(np.float32), wanted.view(np.float32)
        with np.errstate(invalid="ignore"):  # half an ulp is for the rounding of `wanted`
            near = abs(x - y) <= 2.0**-22 * np.maximum(abs(y), 1) + np.spacing(abs(y)) / 2
        return (got == wanted) | near
    if name not in ULPS:
        return got == wanted
    # An error within the bound may decide whether a result is flushed.
    ranks = [
        np.maximum(values & NAN, LEAST_NORMAL - 1).astype(np.int64) for values in (got, wanted)
    ]
    flushed = (got & NAN == 0) | (got & NAN >= LEAST_NORMAL)
    return (abs(ranks[0] - ranks[1]) <= ULPS[name]) & (got >> 31 == wanted >> 31) & flushed


@pytest.mark.slow("cpu-80", "cpu-89", "cpu-90")  # 10.0 has all of their twins
@pytest.mark.every_arch
def test_values(kernel_backend):
    gpu = replace(ARCHITECTURES[80], capability=kernel_backend.capability)
    expected = expected_values(gpu)
    a, b, c = operands()
    args = Operands(*(kernel_backend.put(v.view(np.int32)) for v in (a, b, c)))
    arrays = dispatch.call(ProbeValues, (len(expected),), args)

    report = []
    results = kernel_backend.get(arrays.results).view(np.uint32)
    for (name, wanted), got in zip(expected.items(), results, strict=True):
        wrong = np.flatnonzero(~agrees(name, got, wanted))
        report += [
            f"{name}({a[i]:#x}, {b[i]:#x}, {c[i]:#x}) is {got[i]:#x}, not {wanted[i]:#x}"
            f" (one of {wrong.size})"
            for i in wrong[:: max(wrong.size // 4, 1)]
        ]
    assert not report, "\n".join(report)
    totals = kernel_backend.get(arrays.totals).view(np.uint64)
    assert totals.tolist() == [c.view("int32").max(), join(b, c).max(), join(b, c).sum()]


@dataclass(frozen=True)
class ProbeRows(Probe):
    kernel: Kernel
    blocks: int

    def outputs(self, args):
        return ProbeResults(Spec(args.x.shape, int32))

    def plan(self, gpu, args, out):
        config, pointers = self.kernel.config, (args.x.pointer, out.y.pointer)
        launch = Launch(self.kernel, self.blocks, config.threads, pointers, 3072, config.cluster)
        return Plan((launch,))


def probe_rows(backend, kernel, blocks, shape):
    x = np.random.default_rng(0).integers(0, 2**31, shape, np.int32)
    return x, backend.get(dispatch.call(ProbeRows, (kernel, blocks), ProbeArgs(backend.put(x))).y)


def test_copies(kernel_backend):
    x, y = probe_rows(kernel_backend, COPIES, 1, (3, Config.threads, 4))
    x[2, 1::2] = 0
    np.testing.assert_array_equal(y, x[:, ::-1])


@dataclass(frozen=True)
class ProbeRelay(Probe):
    def outputs(self, args):
        return ProbeResults(Spec(args.x.shape, int32))

    def plan(self, gpu, args, out):
        counts = Pointer("counts")
        pointers = args.x.pointer, out.y.pointer, counts, counts + 8
        launch = Launch(RELAY, args.x.shape[0], Config.threads, pointers, 132)
        return Plan((Zero(counts, 12), launch), {"counts": Spec((3,), int32)})


def test_named_barriers_and_flags(kernel_backend):
    x = np.random.default_rng(0).integers(0, 2**20, (300, 32), np.int32)
    y = dispatch.call(ProbeRelay, (), ProbeArgs(kernel_backend.put(x))).y
    np.testing.assert_array_equal(kernel_backend.get(y), x[:, ::-1].cumsum(axis=0))


@dataclass(frozen=True)
class ProbeRuns(Probe):
    def outputs(self, args):
        return ProbeResults(Spec(args.x.shape, float32))

    def plan(self, gpu, args, out):
        launch = Launch(RUNS, 1, Config.threads, (args.x.pointer, out.y.pointer), 16 + 256)
        return Plan((Zero(out.y.pointer, args.x.nbytes), launch))


@pytest.mark.min_capability(90)
def test_runs_are_loaded_and_added(kernel_backend):
    x = np.random.default_rng(0).standard_normal((2, Config.threads), np.float32)
    y = dispatch.call(ProbeRuns, (), ProbeArgs(kernel_backend.put(x))).y
    np.testing.assert_array_equal(kernel_backend.get(y), [x[0] + x[1]] * 2)


@pytest.mark.min_capability(90)
@pytest.mark.parametrize("size", CLUSTERS)
def test_cluster_exchange(kernel_backend, size):
    x, y = probe_rows(kernel_backend, CLUSTERS[size], 50 * size, (50, size, size))
    np.testing.assert_array_equal(y, x.swapaxes(1, 2))


BOX, TARGET = (8, 32), (11, 48)


@dataclass(frozen=True)
class ProbeTma(Probe):
    load_at: tuple[int, int]
    store_at: tuple[int, int]

    def outputs(self, args):
        return ProbeResults(Spec(TARGET, args.x.dtype), Spec(BOX, args.x.dtype))

    def plan(self, gpu, args, out):
        x, (y, seen) = args.x, out
        maps = [
            TensorMap(each.pointer, each.dtype, each.shape, (each.strides[0] * x.dtype.size,), BOX)
            for each in (x, y)
        ]
        scalars = map(i32, (*self.load_at, *self.store_at, seen.nbytes))
        launch = Launch(TMA, 1, Config.threads, (*maps, seen.pointer, *scalars), 128 + seen.nbytes)
        return Plan((Zero(out.y.pointer, y.nbytes), launch))


@pytest.mark.min_capability(90)
@pytest.mark.parametrize("dtype", [uint8, int32], ids=repr)
@pytest.mark.parametrize(
    ("load_at", "store_at"),
    [((1, 0), (2, 16)), ((9, 32), (6, 32)), ((-3, -16), (10, 0)), ((13, 48), (11, 48))],
    ids=["inside", "clipped", "negative", "outside"],
)
def test_tma_round_trip(kernel_backend, dtype, load_at, store_at):
    # The rows end within a 16-byte unit, whose rest the load must not show.
    x = np.random.default_rng(0).integers(1, 255, (13, 48)).astype(dtype.numpy)[:, :41]
    arrays = dispatch.call(ProbeTma, (load_at, store_at), ProbeArgs(kernel_backend.put(x)))

    def box(padded, at):
        return padded[at[0] + 64 :, at[1] + 64 :][: BOX[0], : BOX[1]]

    seen = box(np.pad(x, 64), load_at)
    y = np.pad(np.zeros(TARGET, x.dtype), 64)
    box(y, store_at)[...] = ~seen
    np.testing.assert_array_equal(kernel_backend.get(arrays.seen), seen)
    np.testing.assert_array_equal(kernel_backend.get(arrays.y), y[64:-64, 64:-64])


@pytest.mark.parametrize("capability", sorted(ARCHITECTURES.keys() - MIN_NVRTC_FOR_CAPABILITY))
def test_probes_compile_for_the_gpu(capability):
    gpu = ARCHITECTURES[capability]
    kernels = [VALUES, COPIES, RELAY]
    kernels += [RUNS, TMA] * gpu.has(Feature.TMA) + [CLUSTERS[8]] * gpu.has(Feature.CLUSTERS)
    for kernel in kernels:
        assert compile_kernel(kernel, gpu).image.startswith(b"\x7fELF")
