import numpy as np
import pytest
import torch
from hypothesis import given, settings

import te_rtc as te
from te_rtc.ops.activation import functions
from tests.ops import formulas
from tests.ops.arrays import (
    VIEWS,
    assert_close,
    assert_parts,
    assert_same,
    every_value,
    extents,
    normal,
    offset,
    parts,
    scalar,
    views,
)
from tests.ops.formulas import BF16, GATED, PLAIN


def inputs(name, rows, cols, dtype=BF16):
    """x and dy, where y is rows x cols."""
    x = normal(rows, cols * (1 + (name in GATED)), dtype=dtype)
    return x, normal(rows, cols, dtype=dtype, seed=1)


def check(backend, name, x, dy, view=lambda x: x, **options):
    y = backend.get(te.activation(backend.put(view(x)), name, **options))
    dx, dbias = te.activation_bwd(
        backend.put(view(dy)), backend.put(view(x)), name, dbias=True, **options
    )
    dx, dbias = backend.get(dx), backend.get(dbias)
    assert y.dtype == dx.dtype == dbias.dtype == x.dtype
    assert_close(y, formulas.activation(name, x, **options))
    want = formulas.activation(name, x, dy, **options)
    # A slope's absolute error grows with the two factors that multiply it.
    assert_close(dx, want, atol=1e-5)
    assert_close(dbias, want.sum(0), atol=1e-4)


@pytest.mark.parametrize("name", [*PLAIN, *GATED])
def test_float32_matches_autograd(backend, name):
    x, dy = inputs(name, 70, 144, "float32")
    x[0, :4] = x[1, -4:] = 0, 7.5, -7.5, -30
    check(backend, name, x, dy)


def test_clamped_swiglu_options_and_the_limit_itself(backend):
    x, dy = inputs("clamped_swiglu", 70, 144, "float32")
    check(backend, "clamped_swiglu", x, dy, alpha=1.25, limit=1.5, offset=-0.5)
    x = backend.put(np.float32([[7, 7.001, 1, 1, 1, 1, -7, 7.001]]))
    dx = backend.get(
        te.activation_bwd(backend.put(np.ones((1, 4), "float32")), x, "clamped_swiglu")
    )
    assert (dx[0, [0, 1, 6, 7]] != 0).tolist() == [True, False, True, False]


@pytest.mark.parametrize("name", ["gelu", "gelu_erf", "silu"])
def test_every_finite_bfloat16(backend, name):
    x = every_value(BF16).copy()
    x[~np.isfinite(x.astype("float32"))] = 0
    ones = np.ones_like(x)
    assert_close(backend.get(te.activation(backend.put(x), name)), formulas.activation(name, x))
    dx = te.activation_bwd(backend.put(ones), backend.put(x), name)
    assert_close(backend.get(dx), formulas.activation(name, x, ones))


@pytest.mark.parametrize("name", ["gelu", "gelu_erf", "silu"])
def test_the_pass_for_amax_finds_what_the_cast_sees(kernel_backend, name):
    """That pass evaluates only the largest inputs where it can, and a delayed cast all of them."""
    put, usual = kernel_backend.put, normal(300, 144)
    dip = -1.28125 if name == "silu" else -0.75
    below_the_dip = np.where(usual > 0, 0.44 if name == "silu" else 0.25, dip / 8).astype(BF16)
    below_the_dip[290, 77] = dip
    with_nan = usual.copy()
    with_nan[::2] = np.nan
    for x in usual, below_the_dip, -abs(usual), usual / 64, with_nan:
        measured, seen = (
            kernel_backend.get(te.activation(put(x.astype(BF16)), name, quantize=how).amax)
            for how in (te.Current(), te.Delayed(put(scalar(1))))
        )
        assert_same(measured, seen)


@pytest.mark.parametrize("name", ["gelu", "gelu_erf", "silu"])
def test_the_order_of_16_bit_inputs_above_zero_is_kept(kernel_backend, name):
    """The pass for amax relies on it."""
    for dtype in BF16, "float16":
        x = every_value(dtype).astype("float32").ravel()
        x = np.sort(np.where(np.isfinite(x), abs(x), 0)).reshape(256, 256)
        y = kernel_backend.get(te.activation(kernel_backend.put(x), name))
        assert (np.diff(y.ravel()) >= 0).all()


def gelu_erf_and_slope(backend, x):
    slope = te.activation_bwd(backend.put(np.ones_like(x)), backend.put(x), "gelu_erf")
    return backend.get(te.activation(backend.put(x), "gelu_erf")), backend.get(slope)


def test_the_exact_gelu_keeps_its_relative_accuracy_in_the_left_tail(backend):
    x = np.linspace(-12.5, -1, 70 * 144, dtype="float32").reshape(70, 144)
    leaf = formulas.tensor(x).double().requires_grad_()
    want = leaf * torch.special.log_ndtr(leaf).exp()  # F.gelu's 1 + erf cancels to 0 here
    want.sum().backward()
    bound = 1e-6 + 1e-7 * x * x  # float32 rounds the exponent, which grows as x squared
    for actual, exact in zip(gelu_erf_and_slope(backend, x), (want, leaf.grad), strict=True):
        assert (np.abs(actual / exact.detach().numpy() - 1) < bound).all()


def test_the_exact_gelu_has_its_limits_at_inf_and_keeps_nan(backend):
    x = np.resize(np.float32([np.inf, -np.inf, np.nan, 0]), (70, 144))
    y, slope = gelu_erf_and_slope(backend, x)
    np.testing.assert_array_equal(y, np.resize([np.inf, 0, np.nan, 0], x.shape))
    np.testing.assert_allclose(slope, np.resize([1, 0, np.nan, 0.5], x.shape), rtol=1e-6)


@pytest.mark.parametrize("name", ["relu", "srelu"])
def test_relus_map_nan_to_zero(backend, name):
    x = np.full((70, 144), np.nan, "float32")
    assert not backend.get(te.activation(backend.put(x), name)).any()


@settings(max_examples=12)
@given(rows=extents, cols=extents, view=views)
def test_any_shape_and_layout(backend, rows, cols, view):
    check(backend, "swiglu", *inputs("swiglu", rows, cols), view)


@pytest.mark.parametrize("shape", [(0, 16), (16, 0)], ids=str)
def test_empty(backend, shape):
    x, dy = inputs("swiglu", *shape)
    assert backend.get(te.activation(backend.put(x), "swiglu")).shape == shape
    dx, dbias = te.activation_bwd(backend.put(dy), backend.put(x), "swiglu", dbias=True)
    assert backend.get(dx).shape == x.shape
    assert_same(backend.get(dbias), np.zeros(x.shape[1], BF16))


@pytest.mark.parametrize("view", ["dense", "swapped"])
@pytest.mark.parametrize("name", ["swiglu", "gelu"])
def test_halves_on_their_own_axis(backend, name, view):
    x, dy = inputs(name, 80, 48)
    split, flat = backend.put(VIEWS[view](x.reshape(80, -1, 48))), backend.put(x)
    dy, how = backend.put(dy), te.Current(layout="both")
    y = te.activation(split, name, split_axis=-2)
    assert_same(backend.get(y), backend.get(te.activation(flat, name)))
    q, dbias = te.activation_bwd(dy, split, name, quantize=how, dbias=True, split_axis=-2)
    want, want_dbias = te.activation_bwd(dy, flat, name, quantize=how, dbias=True)
    assert_same(backend.get(q.data), backend.get(want.data).reshape(80, -1, 48))
    assert_same(backend.get(q.colwise_data), backend.get(want.colwise_data).reshape(-1, 48, 80))
    assert_same(backend.get(dbias), backend.get(want_dbias).reshape(-1, 48))
    assert q.flatten_axis == -2


def run(backend, name, x, dy, **options):
    if dy is None:
        return te.activation(backend.put(x), name, **options)
    return te.activation_bwd(backend.put(dy), backend.put(x), name, **options)


FUSIONS = [("gelu", False), ("swiglu", False), ("gelu", True), ("swiglu", True)]


@pytest.mark.sweep
@pytest.mark.parametrize(("name", "backward"), FUSIONS)
@pytest.mark.parametrize("scaling", ["delayed", "current"])
def test_tensor_scaling_casts_the_unrounded_value(backend, name, backward, scaling):
    x, dy = inputs(name, 1100, 144)
    dy = dy if backward else None
    how = te.Current(layout="both")
    if scaling == "delayed":
        how = te.Delayed(backend.put(scalar(13)), layout="both")
    wide = run(backend, name, x.astype("float32"), dy if dy is None else dy.astype("float32"))
    want = parts(backend, te.quantize(wide, how))
    assert_parts(backend, run(backend, name, x, dy, quantize=how), want)


BLOCKS = {
    "mxfp8": te.MXFP8(layout="both", scales="swizzled"),
    "1x128": te.Block(layout="both", scales="padded"),
    "128x128": te.Block((128, 128), dtype="e5m2", layout="both"),
}


@pytest.mark.sweep
@pytest.mark.parametrize(("name", "backward"), FUSIONS[1:3])
@pytest.mark.parametrize("how", BLOCKS.values(), ids=BLOCKS)
def test_block_scaling_equals_the_two_calls(backend, name, backward, how):
    x, dy = inputs(name, 150, 176)
    dy = dy if backward else None
    want = parts(backend, te.quantize(run(backend, name, x, dy), how))
    assert_parts(backend, run(backend, name, x, dy, quantize=how), want)


RAGGED = {
    "current": te.Current(layout="both"),
    "mxfp8": BLOCKS["mxfp8"],
    "rowwise": te.Rowwise(layout="both"),
}


@pytest.mark.parametrize("how", RAGGED.values(), ids=RAGGED)
def test_shifted_rows_give_the_bytes_of_aligned_ones(kernel_backend, how):
    """Shifted inputs come in batches of rows, and these rows end within a patch's second batch."""
    backend, (x, dy) = kernel_backend, inputs("swiglu", 263, 96)
    want = parts(backend, run(backend, "swiglu", x, dy, quantize=how))
    assert_parts(backend, run(backend, "swiglu", offset(x), offset(dy), quantize=how), want)


@pytest.mark.sweep
@pytest.mark.parametrize("cols", [160, 256, 40], ids=["32s", "128s", "straddling"])
@pytest.mark.parametrize("how", BLOCKS.values(), ids=BLOCKS)
def test_blocks_run_across_both_halves_of_a_gated_gradient(backend, how, cols):
    x, dy = inputs("swiglu", 150, cols)
    q, dbias = run(backend, "swiglu", x, dy, quantize=how, dbias=True)
    assert_parts(backend, q, parts(backend, te.quantize(run(backend, "swiglu", x, dy), how)))
    assert_close(backend.get(dbias), formulas.activation("swiglu", x, dy).sum(0), atol=1e-4)


def test_the_widest_fusion_fits(kernel_backend):
    x, dy = inputs("geglu", 150, 128, "float32")
    how = BLOCKS["1x128"]
    want = parts(kernel_backend, te.quantize(run(kernel_backend, "geglu", x, dy), how))
    q, _ = run(kernel_backend, "geglu", x, dy, quantize=how, dbias=True)
    assert_parts(kernel_backend, q, want)


def test_a_new_activation_that_is_not_zero_at_zero(backend, monkeypatch):
    """Its value past the matrix's edges, a half, must not reach amax."""
    monkeypatch.setitem(functions.ACTIVATIONS, "sigmoid", functions.Activation(functions.SIGMOID))
    x = -1 - np.abs(normal(5, 48, dtype="float32"))
    q = te.activation(backend.put(x), "sigmoid", quantize=te.Current())
    assert_close(backend.get(q.amax), torch.sigmoid(formulas.tensor(x).max()).numpy()[None])


@pytest.mark.one_arch
@pytest.mark.parametrize(
    ("name", "backward", "how"),
    [("gelu", False, te.Current()), ("swiglu", True, BLOCKS["1x128"])],
    ids=["two_passes", "straddling"],
)
def test_noop_of_exactly_one_keeps_out(backend, name, backward, how):
    if not backend.mutable:
        pytest.skip("JAX arrays cannot be given as out")
    x, dy = inputs(name, 150, 40 if backward else 144)
    dy, doubled = dy if backward else None, x * BF16.type(2)
    out = run(backend, name, x, dy, quantize=how)
    before = {part: value.copy() for part, value in parts(backend, out).items()}
    after = parts(backend, run(backend, name, doubled, dy, quantize=how))
    assert not np.array_equal(before["data"], after["data"])
    for flag, expected in (1, before), (0, after):
        noop = backend.put(scalar(flag))
        assert run(backend, name, doubled, dy, quantize=how, noop=noop, out=out) is out
        assert_parts(backend, out, expected)


def test_noop_is_refused_with_dbias():
    x, dy = inputs("gelu", 4, 16)
    with pytest.raises(ValueError, match=r"^noop is given with dbias"):
        te.activation_bwd(dy, x, "gelu", quantize=te.Current(), dbias=True, noop=scalar(0))
