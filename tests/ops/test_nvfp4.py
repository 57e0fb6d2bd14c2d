"""te.NVFP4: its cast to the bit, and the way back."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import te_rtc as te
from te_rtc.core.gpu import ARCHITECTURES
from te_rtc.interop.abstract import queried_call
from te_rtc.ops.cast.stacked import quantize_stacked
from tests.ops import nvfp4_formula as formula
from tests.ops.arrays import (
    VIEWS,
    assert_close,
    assert_parts,
    assert_same,
    hostile,
    normal,
    offset,
    parts,
    scalar,
)
from tests.ops.formulas import BF16

pytestmark = pytest.mark.one_arch

PLAIN = te.NVFP4()
WEIGHT = te.NVFP4((16, 16), layout="both", scales="swizzled")
INPUT = te.NVFP4(layout="both", scales="swizzled", hadamard=True)
GRADIENT = replace(INPUT, stochastic_rounding=True, seed=2**40 + 5)
HOWS = {"plain": PLAIN, "weight": WEIGHT, "input": INPUT}


def spread(rows, cols, dtype=BF16):
    """Columns fall by 2^20, so that scales are normal, subnormal and zero."""
    return (normal(rows, cols, dtype="float64") * 2 ** np.linspace(0, -20, cols)).astype(dtype)


def on_host(function, *args, **options):
    with np.errstate(all="ignore"):
        q = function(*args, **options)
    return {name: x for name in te.Quantized.__slots__ if type(x := getattr(q, name)) is np.ndarray}


@pytest.mark.parametrize("how", HOWS.values(), ids=HOWS)
def test_bytes_follow_the_definition(backend, how):
    for shape in (256, 128), (147, 272), (1, 16):  # whole tiles, ragged ones, and one block
        x = spread(*shape)
        assert_parts(backend, te.quantize(backend.put(x), how), formula.expected(x, how))


@pytest.mark.every_arch
def test_every_tie_goes_to_the_even_code(kernel_backend):
    """Under a scale of 1, every bfloat16 up to 6 meets the rounding as it is."""
    magnitudes = np.arange(0x40C1, dtype=np.uint16).view(BF16)
    x = np.full((1120, 32), 6, BF16)
    x[:, 1:16].flat[: magnitudes.size], x[:, 17:].flat[: magnitudes.size] = magnitudes, -magnitudes
    x[-1] = 2688
    expected = formula.expected(x, PLAIN)
    assert (expected["scale_inv"][:-1].view(formula.E4M3) == 1).all()
    assert_parts(kernel_backend, te.quantize(kernel_backend.put(x), PLAIN), expected)


@pytest.mark.parametrize("amax", [2688, 3.5, 4.71875, 1e-20, 3e38])
def test_every_scale_meets_the_values_below_it(kernel_backend, amax):
    """Products come within an ulp of ties, and under subnormal scales they go past 6."""
    rng, top = np.random.default_rng(0), int(np.array(amax, BF16).view(np.uint16))
    largest = top - np.arange(20 * 128).repeat(4)[:, None]  # 20 binades, as bits of bfloat16
    bits = largest - rng.integers(0, 5 * 128, (len(largest), 16)) * (np.arange(16) > 0)
    signed = rng.permuted(bits, axis=1) | rng.integers(0, 2, bits.shape) << 15
    x = signed.astype(np.uint16).view(BF16).reshape(-1, 128)
    before = abs(formula.scaled(x)[0])
    assert before.max() > 8
    assert ((before > 6.5) & (before < 7)).any()
    q = te.quantize(kernel_backend.put(x), PLAIN)
    assert_parts(kernel_backend, q, formula.expected(x, PLAIN))


def test_bytes_and_scales_are_torchaos(backend):
    """It floors a scale at E4M3's least normal value, and the recipe has no floor."""
    from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize, per_tensor_amax_to_scale
    from torchao.prototype.mx_formats.utils import to_blocked

    for seed, gain in enumerate((1, 0.013, 770)):
        x = (gain * normal(256, 512, dtype="float32", seed=seed)).astype(BF16)
        theirs = torch.from_numpy(x.astype("float32")).bfloat16()
        scales, data = nvfp4_quantize(theirs, 16, per_tensor_amax_to_scale(theirs.abs().max()))
        q = te.quantize(backend.put(x), PLAIN)
        assert_same(backend.get(q.data), data.numpy())
        assert_same(backend.get(q.scale_inv), scales.view(torch.uint8).numpy())
    swizzled = te.quantize(x, te.NVFP4(scales="swizzled")).scale_inv
    assert_same(swizzled.ravel(), to_blocked(scales).view(torch.uint8).numpy().ravel())


def test_views_and_wide_types(kernel_backend):
    how = te.NVFP4(layout="both", scales="padded")
    x = spread(37, 48, "float32")
    q = te.quantize(kernel_backend.put(VIEWS["transposed"](x)), how)
    assert_parts(kernel_backend, q, formula.expected(x, how))


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_other_types_are_rotated_and_drawn_alike(kernel_backend, dtype):
    x = spread(147, 272, dtype)
    q = te.quantize(kernel_backend.put(x), GRADIENT)
    assert_parts(kernel_backend, q, on_host(te.quantize, x, GRADIENT))


@pytest.mark.every_arch
@pytest.mark.parametrize("how", [WEIGHT, GRADIENT], ids=["weight", "gradient"])
def test_kernels_match_the_reference_on_extreme_values(kernel_backend, how):
    wild = hostile(136, 256)
    finite = np.where(abs(wild) > 1e37, 0, wild).astype(BF16)
    for x in wild, finite, np.ascontiguousarray(finite[:, :48]), normal(0, 32):
        q = te.quantize(kernel_backend.put(x), how)
        assert_parts(kernel_backend, q, on_host(te.quantize, x, how))


def test_zeros_stay_zero_and_no_scale_is_nan(backend):
    weight = (normal(32, 64, dtype="float32") / 800).clip(-0.01, 0.01).astype(BF16)
    weight[3, :16], weight[4, 16:32] = 0, 1e-12
    for x in weight, np.zeros_like(weight):
        q = te.quantize(backend.put(x), PLAIN)
        back = backend.get(te.dequantize(q))
        assert np.isfinite(backend.get(q.scale_inv).astype("float32")).all()
        assert not back[3, :16].any()
        assert not back[4, 16:32].any()
        assert abs(back - x.astype("float32")).max() <= abs(x.astype("float32")).max() / 5


def test_nan_spoils_its_block_and_infinity_the_tensor(backend):
    x = normal(16, 32)
    x[2, 20] = np.nan
    spoilt = np.isnan(backend.get(te.dequantize(te.quantize(backend.put(x), PLAIN))))
    assert np.argwhere(spoilt).tolist() == [[2, col] for col in range(16, 32)]
    x[2, 20] = -np.inf
    assert np.isnan(backend.get(te.dequantize(te.quantize(backend.put(x), PLAIN)))).all()


def test_stochastic_rounding_picks_a_neighbour_without_bias():
    """On the reference, to whose bytes the kernels are held above."""
    row = np.float32([6, 0.1, -0.3, 0.5, 0.9, 1.2, -1.6, 1.99, 2.25, 2.9, -3.5, 4, 4.2, 5, -5.9, 0])
    x, how = np.tile(row, (8192, 1)), te.NVFP4(stochastic_rounding=True)
    drawn = te.dequantize(te.quantize(x, how))
    grid = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    low, high = (
        grid[np.searchsorted(grid, abs(row), "right") - 1],
        grid[np.searchsorted(grid, abs(row))],
    )
    assert (np.isclose(abs(drawn), low) | np.isclose(abs(drawn), high)).all()
    assert (abs(drawn.mean(0, "float64") - row) <= 0.02 * (high - low) + 1e-6).all()
    assert abs(np.corrcoef(drawn[:, 10], drawn[:, 13])[0, 1]) < 0.04

    def redrawn(x, how):
        return np.mean(te.quantize(x, how).data[:, 5] != first[:, 5])

    first, nudged = te.quantize(x, how).data, x.copy()
    nudged[:, 1] += 0.01
    assert redrawn(x, how) == 0
    for other in (x, replace(how, seed=1)), (nudged, how), (2 * x, how):
        assert 0.45 < redrawn(*other) < 0.55


def test_dequantize(backend):
    x = spread(70, 272)
    q = te.quantize(backend.put(x), PLAIN)
    assert_close(backend.get(te.dequantize(q, dtype="bfloat16")), formula.round_trip(x), atol=0)


def test_dequantize_turns_and_unrotates_the_colwise_copy(backend):
    x = normal(2, 21, 48)
    q = te.quantize(backend.put(x), INPUT)
    lines = formula.round_trip(formula.rotated(x.reshape(42, 48).T).astype("float32").astype(BF16))
    expected = (lines.reshape(48, 3, 16) @ formula.HADAMARD.T).reshape(48, 48).T
    assert_close(backend.get(te.dequantize(replace(q, data=None))), expected, atol=2e-6)
    assert backend.get(te.dequantize(q)).shape == x.shape


def test_parts_may_be_kept_as_bytes_anywhere(backend):
    q = te.quantize(normal(3, 24, 64), PLAIN)
    stored = offset(q.data), VIEWS["pitched"](q.scale_inv.view(np.uint8))
    rebuilt = te.Quantized(*map(backend.put, stored), amax=backend.put(q.amax), how=PLAIN)
    assert_same(backend.get(te.dequantize(rebuilt)), te.dequantize(q))


def test_out_and_noop(kernel_backend):
    put, x = kernel_backend.put, normal(40, 48)
    if not kernel_backend.mutable:
        pytest.skip("its arrays cannot be written to")
    old = on_host(te.quantize, normal(40, 48, seed=1), INPUT)
    out = te.Quantized(**{name: put(offset(part)) for name, part in old.items()})
    assert te.quantize(put(x), INPUT, noop=put(scalar(1)), out=out) is out
    assert_parts(kernel_backend, out, old)
    te.quantize(put(x), INPUT, noop=put(scalar(0)), out=out)
    assert_parts(kernel_backend, out, formula.expected(x, INPUT))


FUSED = {
    "rmsnorm": lambda x, how: te.rmsnorm(x, x[0], quantize=how).y,
    "swiglu": lambda x, how: te.activation(x, "swiglu", quantize=how),
    "swiglu backward": lambda x, how: te.activation_bwd(x[:, :80], x, "swiglu", quantize=how),
}


@pytest.mark.parametrize(
    ("name", "how"), [("rmsnorm", PLAIN), ("swiglu", INPUT), ("swiglu backward", GRADIENT)]
)
def test_a_fused_cast_gives_the_bytes_of_a_separate_one(kernel_backend, name, how):
    x = kernel_backend.put(normal(70, 160))
    plain = kernel_backend.get(FUSED[name](x, None))
    assert_parts(kernel_backend, FUSED[name](x, how), on_host(te.quantize, plain, how))


def test_a_square_may_straddle_the_halves_of_a_gated_gradient():
    """No tile holds such a block, so the values must stop in memory before they are cast."""
    x, how = normal(32, 48), te.NVFP4((16, 16), layout="colwise")
    call = queried_call(te.activation_bwd, x[:, :24], x, "swiglu", quantize=how)
    cast = call.plan(ARCHITECTURES[90]).kernels[-1].config
    assert (cast.scaling.name, cast.transform.cuda) == ("NVFP4", "Identity")


def test_stacked_parts_and_a_known_amax(backend):
    for rows in (128, 128, 40), (48, 16):  # read in place, and through a copy
        pieces = [normal(count, 48, seed=count + i) for i, count in enumerate(rows)]
        q = quantize_stacked([backend.put(piece) for piece in pieces], WEIGHT)
        assert_parts(backend, q, formula.expected(np.concatenate(pieces), WEIGHT))
    again = te.quantize(backend.put(np.concatenate(pieces)), WEIGHT._knowing(q.amax))
    assert_parts(backend, again, parts(backend, q))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: te.quantize(normal(16, 24), PLAIN), r"\(16, 24\).*multiple of 16"),
        (lambda: te.NVFP4((1, 32)), r"shape is \(1, 32\)"),
        (lambda: te.NVFP4(hadamard=True), "layout 'rowwise'"),
        (lambda: te.NVFP4((16, 16), layout="both", hadamard=True), r"shape \(16, 16\)"),
        (lambda: te.NVFP4(seed=3), "needs stochastic_rounding"),
        (lambda: te.NVFP4(stochastic_rounding=True, seed=-1), "seed is -1"),
        (lambda: te.dequantize(changed(amax=None)), "q has no amax"),
        (lambda: te.dequantize(changed(data=None, colwise_amax=None)), "q has no colwise_amax"),
        (lambda: te.dequantize(changed(data=np.zeros((16, 12), "uint8"))), "whole blocks"),
        (lambda: te.dequantize(changed(scale_inv=np.zeros((16, 2), "uint8"))), r"needs \(128, 4\)"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def changed(**changes):
    return replace(te.quantize(normal(16, 32), INPUT), **changes)
