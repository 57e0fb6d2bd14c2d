"""A norm fused with a cast gives the bytes of te.quantize on the same backend's plain result.

gamma is mostly float32, so that y's type does not decide the size of a chunk.
"""

from dataclasses import replace

import numpy as np
import pytest

import te_rtc as te
from tests.backends import REFERENCES
from tests.ops.arrays import (
    VIEWS,
    assert_close,
    assert_parts,
    normal,
    offset,
    parts,
    scalar,
)
from tests.ops.formulas import BF16
from tests.ops.norms import NORMS, assert_within_a_code, forward, inputs
from tests.ops.regimes import divided, holders, narrowest

LAYOUTS = ("rowwise", "colwise", "both")
QUANTIZERS = {
    "delayed": lambda backend, **options: te.Delayed(backend.put(scalar(37)), **options),
    "current": lambda _, **options: te.Current(**options),
    "mxfp8": lambda _, **options: te.MXFP8(**options),
    "1x128": lambda _, **options: te.Block(**options),
    "128x128": lambda _, **options: te.Block((128, 128), **options),
}
each_quantizer = pytest.mark.parametrize("quantizer", QUANTIZERS)


def operands(*shape):
    return inputs(*shape, weight="float32")


def casts_unrounded(how):
    return isinstance(how, te.Delayed | te.MXFP8)


def cast_of(backend, y, how, dtype):
    """Every backend's cast gives the same bytes, and the reference's needs no compile."""
    if isinstance(how, te.Delayed):
        how = replace(how, scale=backend.get(how.scale))
    return parts(REFERENCES[0], te.quantize(y if casts_unrounded(how) else y.astype(dtype), how))


def check_fused(backend, norm, how, x, gamma, beta, dtype=None, out=None, **options):
    plain = forward(backend, norm, x, gamma, beta, dtype="float32", **options)
    fused = forward(backend, norm, x, gamma, beta, dtype=dtype, quantize=how, out=out, **options)
    assert type(fused) is type(plain)
    cut_alike = True
    for ours, theirs in zip(*(map(backend.get, each[1:]) for each in (fused, plain)), strict=True):
        assert_close(ours, theirs.astype("float64"))
        cut_alike &= np.array_equal(ours, theirs)
    expected = cast_of(backend, backend.get(plain.y), how, dtype or x.dtype)
    (assert_parts if cut_alike else assert_within_a_code)(backend, fused.y, expected)
    return fused.y


@pytest.mark.divided
@each_quantizer
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_quantizer_and_layout(backend, quantizer, layout):
    how = QUANTIZERS[quantizer](backend, layout=layout)
    for norm in divided(backend, NORMS):
        check_fused(backend, norm, how, *operands(2, 75, 264))


def test_ragged_width(backend):
    cases = [*((quantizer, "both") for quantizer in QUANTIZERS), ("mxfp8", "rowwise")]
    for quantizer, layout in divided(backend, cases):
        how = QUANTIZERS[quantizer](backend, layout=layout, dtype="e5m2")
        check_fused(backend, "layernorm", how, *operands(131, 301))


def test_rounding_before_the_cast_would_show():
    y = te.layernorm(*operands(2, 75, 264), dtype="float32").y
    for how in (te.Delayed(scalar(37)), te.Current(), te.MXFP8(), te.Block()):
        assert (te.quantize(y, how).data != te.quantize(y.astype(BF16), how).data).any()


@pytest.mark.divided
@pytest.mark.parametrize("quantizer", ["delayed", "current", "mxfp8", "1x128"])
def test_sink_under_each_holder(kernel_backend, quantizer):
    """All in bfloat16, for the widest chunks. The emulator takes only its widest row."""
    backend, how = kernel_backend, QUANTIZERS[quantizer](kernel_backend)
    found = narrowest("rmsnorm", "vector", backend.capability)
    for cols in found.values() if backend.on_gpu else [found[holders(backend)[-1]]]:
        x, gamma, beta = inputs(2, cols)
        q = forward(backend, "rmsnorm", x, gamma, beta, quantize=how).y
        y = te.rmsnorm(x, gamma, dtype="float32").y
        assert_within_a_code(backend, q, cast_of(backend, y, how, BF16))


@pytest.mark.divided
@pytest.mark.parametrize("rows", [5, 128])
def test_padded_and_swizzled_scales(backend, rows):
    orders = [
        te.MXFP8(scales="padded"),
        te.MXFP8(scales="swizzled"),
        te.MXFP8(scales="swizzled", layout="both"),
        te.Block(scales="padded"),
        te.Block((128, 128), scales="padded", layout="both"),
    ]
    for how in divided(backend, orders):
        check_fused(backend, "layernorm", how, *operands(rows, 264))


def test_options_of_the_scale(backend):
    options = [
        te.Current(power_of_two=True),
        te.Current(epsilon=1000),
        te.Block(power_of_two=False),
        te.Block(power_of_two=False, epsilon=9),
    ]
    for how in divided(backend, options):
        check_fused(backend, "layernorm", how, *operands(5, 264))


def test_dtype_is_what_y_is_rounded_to(backend):
    for how in divided(backend, [te.Current(), te.Block(power_of_two=False)]):
        check_fused(backend, "layernorm", how, *operands(5, 264), dtype="float16")


def test_every_type_of_input(backend):
    for dtype in divided(backend, ["float32", "float16"]):
        x, gamma, beta = inputs(5, 264, dtype=dtype, weight="float32")
        check_fused(backend, "rmsnorm", QUANTIZERS["delayed"](backend), x, gamma, beta)


def test_second_pass_has_the_residual_and_zero_centered_gamma(backend):
    x, gamma, beta = operands(70, 264)
    options = {"residual": normal(70, 264, seed=4), "zero_centered_gamma": True}
    for norm in divided(backend, NORMS):
        check_fused(backend, norm, te.MXFP8(layout="both"), x, gamma, beta, **options)


def test_second_pass_reads_any_layout(backend):
    x, gamma, beta = operands(3, 23, 264)
    gamma, beta = np.repeat(gamma, 2)[::2], beta[::-1].copy()[::-1]
    for view in divided(backend, ["offset", "transposed"]):
        check_fused(backend, "layernorm", te.Current(), VIEWS[view](x), gamma, beta)


@pytest.mark.divided
@each_quantizer
@pytest.mark.parametrize("layout", LAYOUTS)
def test_empty_batch(backend, quantizer, layout):
    how = QUANTIZERS[quantizer](backend, layout=layout)
    for norm in divided(backend, NORMS):
        q = parts(backend, check_fused(backend, norm, how, *operands(0, 264)))
        assert all(np.isfinite(part.astype("float32")).all() for part in q.values())


def test_vector_input(backend):
    for quantizer, layout in divided(backend, ["delayed", "mxfp8"], ["both", "rowwise"]):
        check_fused(
            backend, "rmsnorm", QUANTIZERS[quantizer](backend, layout=layout), *operands(264)
        )


def stale(backend, q, place=np.copy):
    """Arrays like those of `q`, full of what an earlier call might have left."""
    arrays = {
        name: np.full(part.shape, 2).astype(part.dtype) for name, part in parts(backend, q).items()
    }
    return te.Quantized(**{name: backend.put(place(array)) for name, array in arrays.items()})


@pytest.mark.parametrize(
    ("quantizer", "options"),
    [("delayed", {"layout": "both"}), ("current", {}), ("mxfp8", {"scales": "swizzled"})],
    ids=["delayed", "current", "mxfp8"],
)
def test_out_is_filled(backend, quantizer, options):
    how, arrays = QUANTIZERS[quantizer](backend, **options), operands(5, 264)
    out = stale(backend, forward(backend, "layernorm", *arrays, quantize=how).y)
    if backend.mutable:
        assert check_fused(backend, "layernorm", how, *arrays, out=out) is out
    else:
        with pytest.raises(TypeError, match="cannot be written"):
            forward(backend, "layernorm", *arrays, quantize=how, out=out)


def test_out_may_start_anywhere(kernel_backend):
    backend, arrays = kernel_backend, operands(5, 264)
    for quantizer in divided(backend, ["delayed", "mxfp8"]):
        how = QUANTIZERS[quantizer](backend)
        q = check_fused(backend, "layernorm", how, *arrays)
        out = stale(backend, q, offset)
        forward(backend, "layernorm", *arrays, quantize=how, out=out)
        assert_within_a_code(backend, out, parts(backend, q))


@pytest.mark.divided
@pytest.mark.parametrize("layout", ["rowwise", "colwise"])
@pytest.mark.parametrize("before", [0, 1e6])
def test_delayed_accumulates_amax_and_current_replaces_it(kernel_backend, layout, before):
    backend, arrays = kernel_backend, operands(150, 264)
    for norm in divided(backend, NORMS):
        for quantizer, kept in (("delayed", before), ("current", 0)):
            how = QUANTIZERS[quantizer](backend, layout=layout)
            own = backend.get(forward(backend, norm, *arrays, quantize=how).y.amax)
            amax = backend.put(scalar(before))
            forward(backend, norm, *arrays, quantize=how, out=te.Quantized(amax=amax))
            assert 0 < own < 1e6
            assert backend.get(amax) == max(own, kept)


def test_amax_is_of_the_row_alone(backend):
    """Lanes past the row's end, and rows past the last, would give -mean * rstd * gamma + beta."""
    x, gamma, beta = operands(5, 264)
    x = (x.astype("float32") + 200).astype(BF16)
    for quantizer in divided(backend, ["delayed", "mxfp8"]):
        how = QUANTIZERS[quantizer](backend)
        check_fused(backend, "layernorm", how, x, gamma, beta, zero_centered_gamma=True)
