"""te.grouped_gemm on small integers, whose sums are exact, against a loop over the groups."""

import numpy as np
import pytest

import te_rtc as te
from tests.ops.arrays import VIEWS, normal
from tests.ops.gemm_operands import BF16, E4M3, E5M2, F16, F32, assert_rounded, integers, wide
from tests.ops.grouped_cases import (
    BLOCK_FORWARD,
    BLOCK_WGRAD,
    DGRAD,
    FORWARD,
    FP8_FORWARD,
    FP8_WGRAD,
    GROUP,
    SQUARE,
    WGRAD,
    looped,
)

# Each has a main loop of its own on some GPU.
LAYERS = {
    "bf16 forward": FORWARD,
    "bf16 dgrad": DGRAD,
    "bf16 wgrad": WGRAD,
    "fp8 forward": FP8_FORWARD,
    "fp8 wgrad": FP8_WGRAD,
    "block forward": BLOCK_FORWARD,
    "block wgrad": BLOCK_WGRAD,
}
SMALL = {"sizes": (5, 0, 70), "tail": 5, "n": 256}
OTHERS = {
    "k round the ring": FP8_FORWARD.but(**SMALL, other=1296),
    "fp8 dgrad from the colwise copy": FP8_FORWARD.but(**SMALL, trans_b=False),
    "fp8 with k strided": FP8_FORWARD.but(**SMALL, trans_b=False, k_contiguous=False),
    "fp8 with k strided and ragged": FP8_FORWARD.but(
        **SMALL, trans_a=True, trans_b=False, k_contiguous=False, other=50
    ),
    "fp8 wgrad of an odd count": FP8_WGRAD.but(tail=3),
    "fast accumulation": FP8_WGRAD.but(a=("group", E4M3), b=E5M2, split_accumulator=False),
    "squares for dgrad": BLOCK_FORWARD.but(**SMALL, trans_b=False),
    "squares for dgrad, from the rowwise copy": BLOCK_FORWARD.but(
        **SMALL, trans_b=False, k_contiguous=False, a=GROUP
    ),
    "squares that groups share along n": BLOCK_FORWARD.but(**SMALL | {"n": 200}, other=144),
    "squares that groups share along k": BLOCK_FORWARD.but(**SMALL, trans_b=False, other=144),
    "blocks beside bf16": DGRAD.but(**SMALL, b=SQUARE, k_contiguous=False),
    "blocks across k": BLOCK_WGRAD.but(**SMALL, k_contiguous=False),
    "mxfp8 beside group scales": FORWARD.but(**SMALL, a=te.MXFP8(), b=GROUP),
    "f16 over contiguous k, to f32": WGRAD.but(a=F16, b=F16, trans_a=False, dtype=F32, n=72),
    "odd everywhere": FORWARD.but(sizes=(9, 30), other=37, n=67, trans_a=True),
}


def check(backend, case):
    arguments, exact = case.made()
    assert_rounded(backend, case.run(backend.put, arguments), exact, case.dtype)


@pytest.mark.parametrize("case", (LAYERS | OTHERS).values(), ids=LAYERS | OTHERS)
def test_exact_sums(backend, case):
    check(backend, case)


@pytest.mark.every_arch
@pytest.mark.parametrize("case", [BLOCK_FORWARD, FP8_WGRAD], ids=["forward", "wgrad"])
def test_fp8_on_every_gpu(kernel_backend, case):
    check(kernel_backend, case.but(**SMALL))


@pytest.mark.gpu
@pytest.mark.parametrize("a", [E4M3, E5M2])
def test_the_other_pairs_of_fp8_types(kernel_backend, a):
    """Each pair has its own asm text."""
    check(kernel_backend, FORWARD.but(**SMALL, a=a, b=E5M2))


@pytest.mark.parametrize("case", LAYERS.values(), ids=LAYERS)
def test_random_group_sizes(kernel_backend, case):
    """On a GPU, also with many more tiles than SMs."""
    rng = np.random.default_rng(0)
    for groups, mean in [(4, 20), *[(40, 200), (300, 9)] * kernel_backend.on_gpu]:
        sizes = rng.geometric(1 / mean, groups) * (rng.random(groups) > 0.2)
        check(kernel_backend, case.but(sizes=tuple(sizes), tail=int(rng.integers(20))))


@pytest.mark.parametrize("case", [FORWARD, WGRAD], ids=["m", "k"])
@pytest.mark.parametrize("sizes", [(0, 0, 0), (0, 130, 0), (1,), (0,) * 31 + (2, 3)])
def test_lopsided_routing(kernel_backend, case, sizes):
    check(kernel_backend, case.but(sizes=sizes, other=8, n=136, tail=8))


def test_256_experts_and_few_tokens(kernel_backend):
    sizes = np.bincount([0, 31, 32, 32, 200, 255], minlength=256)
    check(kernel_backend, FORWARD.but(sizes=tuple(sizes), other=8, n=136, tail=0))


@pytest.mark.parametrize("case", [FORWARD, WGRAD], ids=["m", "k"])
@pytest.mark.parametrize(
    "changes", [{"sizes": (0, 0), "tail": 0}, {"sizes": ()}, {"other": 0}, {"n": 0}], ids=str
)
def test_an_empty_axis(backend, case, changes):
    check(backend, case.but(**changes))


@pytest.mark.parametrize("case", [FORWARD, WGRAD, FP8_WGRAD, BLOCK_FORWARD], ids=range(4))
def test_wild_offsets_count_as_their_running_maximum(backend, case):
    case = case.but(sizes=(0, 90, 0, 0, 54, 0), tail=0, other=16, n=256)
    (a, b, _), exact = case.made()
    wild = np.int32([-(2**31), 90, 7, -1, 2**31 - 1, 100])
    assert_rounded(backend, case.run(backend.put, (a, b, wild)), exact)


@pytest.mark.parametrize("case", [WGRAD, FP8_WGRAD, BLOCK_WGRAD], ids=["bf16", "fp8", "block"])
def test_nan_stays_in_its_group_along_k(backend, case):
    case = case.but(sizes=(5, 3, 17, 110, 1), tail=8, other=16, n=136)
    (a, b, ends), exact = case.made()
    for x in a, b:
        tokens_last = x.colwise_data if isinstance(x, te.Quantized) else x.T
        for others in np.s_[:5], np.s_[8:25], np.s_[135:]:
            tokens_last[:, others] = np.nan
    exact[::2] = np.nan
    assert_rounded(backend, case.run(backend.put, (a, b, ends)), exact)


def test_nan_stays_in_its_group_along_m(backend):
    """The second expert's weights follow the first's along k, where a stage reaches past them."""
    case = DGRAD.but(sizes=(5, 3, 17), tail=7, other=24)
    (a, b, ends), exact = case.made()
    a[5:8] = a[25:] = b[1] = exact[5:8] = np.nan
    assert_rounded(backend, case.run(backend.put, (a, b, ends)), exact)


def test_an_empty_group_is_zero_whatever_its_scale(backend):
    case = FP8_WGRAD.but(sizes=(5, 0, 11), other=16, n=136)
    (a, b, ends), exact = case.made()
    a.colwise_scale_inv[1], b.colwise_scale_inv[1] = np.inf, np.nan
    assert_rounded(backend, case.run(backend.put, (a, b, ends)), exact)


@pytest.mark.parametrize("view", VIEWS)
def test_views(backend, view):
    ends = np.int32([3, 0, 3, 0, 24, 0])[::2]
    a, b = VIEWS[view](integers(24, 40)), VIEWS[view](integers(3, 40, 136))
    d = te.grouped_gemm(backend.put(a), backend.put(b), backend.put(ends))
    assert_rounded(backend, d, looped(wide(a), wide(b), ends))


@pytest.mark.parametrize(
    ("a", "b", "result"), [(F16, F16, F16), (E4M3, F16, F16), (E4M3, E5M2, BF16)]
)
def test_the_default_dtype(a, b, result):
    d = te.grouped_gemm(integers(4, 8, dtype=a), integers(1, 8, 2, dtype=b), np.int32([4]))
    assert d.dtype == result


def test_long_fp8_sums_are_as_exact_as_float32(gpu_backend):
    """Left in the tensor cores, these sums of positive terms would lose several times as much."""
    a, b = (abs(normal(*shape, dtype=F32)).astype(E4M3) for shape in [(64, 16384), (1, 256, 16384)])
    arguments = map(gpu_backend.put, (a, b, np.int32([64])))
    d = gpu_backend.get(te.grouped_gemm(*arguments, trans_b=True, dtype=F32))
    np.testing.assert_allclose(d, wide(a) @ wide(b[0]).T, rtol=2e-3)
