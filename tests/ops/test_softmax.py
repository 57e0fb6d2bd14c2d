"""The scaled, masked and causal softmaxes, and their gradients."""

import numpy as np
import pytest
import torch

import te_rtc as te
from tests.ops.arrays import VIEWS, assert_close, assert_same, normal
from tests.ops.formulas import BF16, tensor
from tests.ops.norms import assert_near
from tests.ops.regimes import WIDTHS, divided, few_rows, widths

CAUSAL = ("top_left", "bottom_right")
SCALE = 0.6
each_chunk = pytest.mark.parametrize("chunks", WIDTHS)
each_causal = pytest.mark.parametrize("causal", CAUSAL)


def hidden(shape, causal):
    if causal is None:
        return np.zeros(shape, bool)
    query, key = np.indices(shape[-2:])
    shift = shape[-1] - shape[-2] if causal == "bottom_right" else 0
    return np.broadcast_to(key > query + shift, shape)


def formula(x, scale, mask, causal):
    """Of a float64 tensor. A row that sees nothing is a softmax of zeros, times zero."""
    unseen = torch.from_numpy(hidden(x.shape, causal) | (mask is not None and mask == 1))
    blind = unseen.all(-1, keepdim=True)
    z = (x * float(np.float32(scale))).masked_fill(unseen, -torch.inf).masked_fill(blind, 0)
    return z.softmax(-1) * ~blind


def softmax(backend, x, mask=None, scale=SCALE, causal=None):
    return backend.get(
        te.softmax(backend.put(x), scale=scale, mask=backend.put(mask), causal=causal)
    )


def softmax_bwd(backend, dy, y, scale=SCALE, causal=None):
    return backend.get(te.softmax_bwd(backend.put(dy), backend.put(y), scale=scale, causal=causal))


def check_forward(backend, x, mask=None, scale=SCALE, causal=None):
    y = softmax(backend, x, mask, scale, causal)
    exact = formula(tensor(x).double(), scale, mask, causal).numpy()
    assert y.dtype == x.dtype
    assert_close(y, exact, atol=1e-37)
    assert not y[exact == 0].view(f"u{y.itemsize}").any()
    return y


def check_backward(backend, dy, y, scale=SCALE, causal=None):
    """Against PyTorch's backward step on the same saved y."""
    dx, unseen = softmax_bwd(backend, dy, y, scale, causal), hidden(y.shape, causal)
    g, p = (tensor(np.where(unseen, 0, each.astype("float32"))).double() for each in (dy, y))
    exact = scale * torch._softmax_backward_data(g, p, -1, torch.float64)
    terms = abs(scale) * p * (g.abs() + (g.abs() * p).sum(-1, keepdim=True))
    assert_near(dx, exact.numpy(), terms.numpy(), y.dtype)
    assert not dx[unseen].view(f"u{dx.itemsize}").any()
    return dx


def check_both_ways(backend, x, mask=None, **options):
    y = check_forward(backend, x, mask, **options)
    return y, check_backward(backend, normal(*x.shape, dtype=x.dtype, seed=1), y, **options)


def random_mask(*shape, dtype=bool):
    return np.asarray(np.random.default_rng(2).random(shape) < 0.4).astype(dtype)


@each_chunk
def test_forward_at_every_width(backend, chunks):
    for cols in widths(backend, "softmax", chunks):
        check_forward(backend, normal(few_rows(cols), cols))


@each_chunk
def test_backward_at_every_width(backend, chunks):
    for cols in widths(backend, "softmax_bwd", chunks):
        y = te.softmax(normal(few_rows(cols), cols))
        check_backward(backend, normal(*y.shape, seed=1), y)


def test_masked_and_causal_at_every_width(backend):
    """From the top left, most threads of a wide row see nothing."""
    for chunks in divided(backend, WIDTHS):
        for cols in widths(backend, "softmax", chunks):
            x, mask = normal(2, 2, cols), random_mask(2, cols)
            for causal in CAUSAL:
                check_both_ways(backend, x, mask, causal=causal)


def test_types(backend):
    for dtype, keys in divided(backend, ["float16", "float32"], [72, 50]):
        x = normal(2, 3, 9, keys, dtype=dtype)
        check_both_ways(backend, x)
        check_both_ways(backend, x, random_mask(2, 1, 9, keys), causal="bottom_right")


def test_rows_of_half_a_vector(backend):
    check_both_ways(backend, normal(2, 9, 68), random_mask(9, 68), causal="bottom_right")


def test_gradient_is_autograds(backend):
    x, dy = (normal(2, 3, 80, 72, dtype="float32", seed=seed) for seed in (0, 1))
    for mask, causal in divided(backend, [(None, None), (random_mask(80, 72), "bottom_right")]):
        leaf = tensor(x).double().requires_grad_()
        formula(leaf, SCALE, mask, causal).backward(tensor(dy).double())
        y = softmax(backend, x, mask, causal=causal)
        assert_close(softmax_bwd(backend, dy, y, causal=causal), leaf.grad.numpy())


@pytest.mark.parametrize("scale", [1, 0, -0.75, 2.0**-20])
def test_scale(backend, scale):
    check_both_ways(backend, normal(5, 72), scale=scale)
    check_both_ways(backend, normal(5, 72), random_mask(72), scale=scale, causal="bottom_right")


@pytest.mark.parametrize("size", [1e4, 1e12, 1e36])
def test_huge_scores_do_not_overflow(backend, size):
    """The largest z less itself must be 0, even where scale * x is not exact."""
    x = np.tile(np.linspace(1, 3, 72) * size, (2, 1)).astype(BF16)
    x[1] *= -1
    expected = np.zeros_like(x)
    expected[0, -1] = expected[1, 0] = 1
    np.testing.assert_allclose(
        softmax(backend, x).astype("float32"), expected.astype("float32"), atol=1e-30
    )


def test_minus_infinity_is_zero_and_nan_stays_in_its_row(backend):
    x = normal(9, 72)
    x[:, 3:40] = -np.inf
    clean = check_forward(backend, x)
    x[4, 70] = np.nan
    y = softmax(backend, x)
    assert np.isnan(y[4]).all()
    assert_same(np.delete(y, 4, 0), np.delete(clean, 4, 0))


@pytest.mark.parametrize(("cols", "causal"), [(5120, None), (9000, "bottom_right")])
def test_warps_whose_parts_have_far_apart_maxima(backend, cols, causal):
    """A warp holds runs of 256 keys. On Hopper the second case keeps its row packed."""
    x, runs = normal(4, cols), np.arange(cols) // 256
    x[0, runs != 1] = -np.inf
    x[1, runs == 2] += 3000
    x[2] += (5 * (runs % 4)).astype(x.dtype)
    check_forward(backend, x, scale=0.5, causal=causal)
    x[3] = -np.inf
    assert np.isnan(softmax(backend, x, causal=causal)[3]).all()


@pytest.mark.parametrize("rows", [(), (1,), (2, 1, 3, 2, 5)], ids=str)
def test_any_rank(backend, rows):
    check_both_ways(backend, normal(*rows, 72))
    check_forward(backend, normal(*rows, 72), random_mask(*rows, 72))


@pytest.mark.parametrize("shape", [(0, 4096), (2, 0, 4, 8), (2, 3, 0, 8), (4, 0)], ids=str)
@pytest.mark.parametrize("causal", [None, "bottom_right"])
def test_empty(backend, shape, causal):
    x = normal(*shape)
    assert_same(softmax(backend, x, random_mask(shape[-1]), causal=causal), x)
    assert_same(softmax_bwd(backend, x, x, causal=causal), x)


@pytest.mark.divided
@pytest.mark.parametrize("view", VIEWS)
def test_each_input_in_another_layout(backend, view):
    x, dy, mask = normal(3, 5, 72), normal(3, 5, 72, seed=1), random_mask(3, 5, 72)
    for causal in divided(backend, [None, "bottom_right"]):
        y = check_forward(backend, VIEWS[view](x), mask, causal=causal)
        check_forward(backend, x, VIEWS[view](mask), causal=causal)
        check_backward(backend, VIEWS[view](dy), y, causal=causal)
        check_backward(backend, dy, VIEWS[view](y), causal=causal)


@pytest.mark.parametrize("source", [(), (1, 72), (5, 1)], ids=["scalar", "row", "column"])
def test_broadcast_input(backend, source):
    spread = np.broadcast_to(normal(*source), (5, 72))
    check_forward(backend, spread)
    check_backward(backend, spread, te.softmax(normal(5, 72, seed=1)))


def test_mask_broadcasts_along_any_axes(backend):
    x = normal(2, 3, 5, 72)
    for kept in np.ndindex(2, 2, 2, 2):
        check_forward(backend, x, random_mask(*np.where(kept, x.shape, 1)))
    for axis in range(1, 5):
        check_forward(backend, x, random_mask(*x.shape[axis:]))
    check_forward(backend, x, np.broadcast_to(random_mask(2, 1, 5, 72), x.shape))


def test_mask_with_more_axes_than_attention_has(backend):
    check_forward(backend, normal(2, 3, 2, 3, 2, 8), random_mask(2, 1, 2, 1, 2, 8))


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_only_the_byte_1_masks(backend, dtype):
    mask = np.resize(np.arange(256, dtype="uint8"), (4, 72)).view(dtype)
    y = check_forward(backend, normal(4, 72), mask)
    np.testing.assert_array_equal(y == 0, mask == 1)


def test_masked_scores_are_replaced(backend):
    x, mask = normal(5, 72), random_mask(5, 72)
    y = check_forward(backend, x, mask)
    for planted in (np.nan, np.inf, 1e30):
        assert_same(softmax(backend, np.where(mask, BF16.type(planted), x), mask), y)


@pytest.mark.parametrize("causal", [None, *CAUSAL])
def test_row_that_sees_nothing_is_zero(backend, causal):
    mask = random_mask(2, 1, 9, 72)
    mask[0, 0, 4] = True
    mask[1, 0, 2] = ~hidden((9, 72), causal)[2]  # what the mask leaves is in the future
    for result in check_both_ways(backend, normal(2, 3, 9, 72), mask, causal=causal):
        assert not result[0, :, 4].any()
        assert not result[1, :, 2].any()
        assert result[:, :, -1].any()


@each_causal
@pytest.mark.parametrize(
    "lengths", [(1, 1), (2, 5), (5, 2), (72, 72), (1, 72), (19, 72), (100, 72), (301, 301)], ids=str
)
def test_causal_does_not_read_hidden_keys(backend, causal, lengths):
    x, dy = (normal(2, *lengths, seed=seed) for seed in (0, 1))
    y = check_forward(backend, x, causal=causal)
    dx = check_backward(backend, dy, y, causal=causal)
    for planted in (np.nan, np.inf):
        bad_x, bad_dy, bad_y = (
            np.where(hidden(x.shape, causal), BF16.type(planted), each) for each in (x, dy, y)
        )
        assert_same(softmax(backend, bad_x, causal=causal), y)
        assert_same(softmax_bwd(backend, bad_dy, bad_y, causal=causal), dx)


@each_causal
def test_hidden_keys_are_zero_even_in_a_row_of_nan(backend, causal):
    x = normal(19, 72)
    x[:, 0] = np.nan
    unseen, y = hidden(x.shape, causal), softmax(backend, x, causal=causal)
    for result in (y, softmax_bwd(backend, x, y, causal=causal)):
        assert np.isnan(result[~unseen]).all()
        assert not result[unseen].any()


def test_causal_alignment_by_example(backend):
    x = np.zeros((2, 4), BF16)
    assert softmax(backend, x, causal="top_left").tolist() == [[1, 0, 0, 0], [0.5, 0.5, 0, 0]]
    assert softmax(backend, x, causal="bottom_right")[1].tolist() == [0.25] * 4
    tall = softmax(backend, x.T.copy(), causal="bottom_right")
    assert tall.tolist() == [[0, 0], [0, 0], [1, 0], [0.5, 0.5]]
