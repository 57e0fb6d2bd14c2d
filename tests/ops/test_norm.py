"""LayerNorm and RMSNorm, forward and backward, without quantization."""

import numpy as np
import pytest

from te_rtc.runtime import devices
from tests.ops.arrays import VIEWS, assert_same, normal, offset
from tests.ops.formulas import BF16, tensor
from tests.ops.norms import (
    NORMS,
    backward,
    check_backward,
    check_forward,
    each_norm,
    fetch,
    formula,
    forward,
    inputs,
    saved_for,
)
from tests.ops.regimes import WIDTHS, config_of, divided, few_rows, widths

F32, F16 = "float32", "float16"
each_chunk = pytest.mark.parametrize("chunks", WIDTHS)


def gradient(x, dtype=None, seed=3):
    return normal(*x.shape, dtype=dtype or x.dtype, seed=seed)


def check_both_ways(backend, norm, x, gamma, beta, **options):
    results = check_forward(backend, norm, x, gamma, beta, **options)
    saved = [results[name] for name in ("mean", "rstd") if name in results]
    check_backward(backend, norm, gradient(x), x, gamma, saved, **options)


@each_norm
@each_chunk
def test_forward_at_every_width(backend, norm, chunks):
    for cols in widths(backend, norm, chunks):
        check_forward(backend, norm, *inputs(few_rows(cols), cols))


def test_the_longest_sums_of_squares(kernel_backend):
    cols = WIDTHS["scalar"][-1]
    check_forward(kernel_backend, "rmsnorm", *inputs(few_rows(cols), cols))


@each_norm
@each_chunk
def test_backward_at_every_width(backend, norm, chunks):
    for cols in widths(backend, f"{norm}_bwd", chunks):
        x, gamma, _ = inputs(few_rows(cols), cols)
        check_backward(backend, norm, gradient(x), x, gamma)


def test_forward_types(backend):
    """Of x, gamma and y."""
    types = [
        (F32, F32, None),
        (F16, F16, None),
        (F32, F32, F16),
        (F32, F32, BF16),
        (BF16, F32, F32),
    ]
    for (dtype, weight, output), norm in divided(backend, types, NORMS):
        check_forward(backend, norm, *inputs(19, 264, dtype=dtype, weight=weight), dtype=output)


def test_backward_types(backend):
    """Of x, and of gamma and dy."""
    types = [(F32, F32), (F16, F16), (F32, F16), (F32, BF16)]
    for (dtype, weight), norm in divided(backend, types, NORMS[::-1]):
        x, gamma, _ = inputs(19, 264, dtype=dtype, weight=weight)
        check_backward(backend, norm, gradient(x, weight), x, gamma)


def test_rows_of_half_a_vector(backend):
    for norm in divided(backend, NORMS):
        check_both_ways(backend, norm, *inputs(19, 1004))


def test_zero_centered_gamma_is_not_rounded_after_adding_one(backend):
    for norm in divided(backend, NORMS):
        x, gamma, beta = inputs(19, 264, dtype=F32, weight=BF16)
        gamma = (gamma / 1024).astype(BF16)
        check_both_ways(backend, norm, x, gamma, beta, zero_centered_gamma=True)


@each_norm
@pytest.mark.parametrize("rows", [(), (1,), (2, 3), (2, 1, 3, 5)], ids=str)
def test_any_rank(backend, norm, rows):
    check_both_ways(backend, norm, *inputs(*rows, 72))


def test_residual(backend):
    for norm, chunks in divided(backend, [("layernorm", "scalar"), ("rmsnorm", "vector")]):
        for cols in widths(backend, f"{norm}_bwd", chunks):
            x, gamma, beta = inputs(few_rows(cols), cols)
            residual = gradient(x, seed=4)
            summed = check_forward(backend, norm, x, gamma, beta, residual)["summed"]
            check_backward(backend, norm, gradient(x), summed, gamma, residual=residual)


def spaced(array, step):
    """The same values, `step` apart along the last axis."""
    return np.repeat(array[..., :: np.sign(step)], abs(step), -1)[..., ::step]


@pytest.mark.divided
@pytest.mark.parametrize("view", VIEWS)
def test_each_matrix_in_another_layout(backend, view):
    x, gamma, beta = inputs(3, 5, 72)
    plain = {"dy": gradient(x), "x": x, "residual": gradient(x, seed=4)}
    for norm in divided(backend, NORMS):
        for name in plain:
            dy, x, residual = (plain | {name: VIEWS[view](plain[name])}).values()
            check_forward(backend, norm, x, gamma, beta, residual)
            check_backward(backend, norm, dy, x, gamma, residual=residual)


VECTOR_VIEWS = {
    "offset": offset,
    "stepped": lambda vector: spaced(vector, 3),
    "reversed": lambda vector: spaced(vector, -1),
    "broadcast": lambda vector: np.broadcast_to(vector[:1], vector.shape),
}


@pytest.mark.parametrize("view", VECTOR_VIEWS.values(), ids=VECTOR_VIEWS)
def test_weights_in_another_layout(backend, view):
    x, gamma, beta = inputs(15, 72)
    check_both_ways(backend, "layernorm", x, gamma, beta)  # an aligned call comes first
    check_both_ways(backend, "layernorm", x, view(gamma), beta)
    check_forward(backend, "layernorm", x, gamma, view(beta))


@pytest.mark.parametrize("view", VIEWS)
def test_statistics_in_another_layout(backend, view):
    x, gamma, _ = inputs(3, 5, 72)
    mean, rstd = saved_for("layernorm", x)
    for saved in ([VIEWS[view](mean), rstd], [mean, VIEWS[view](rstd)]):
        check_backward(backend, "layernorm", gradient(x), x, gamma, saved)


@pytest.mark.parametrize("source", [(), (1, 72), (15, 1)], ids=["scalar", "row", "column"])
def test_broadcast_gradient(backend, source):
    x, gamma, _ = inputs(15, 72)
    check_backward(backend, "layernorm", np.broadcast_to(normal(*source), x.shape), x, gamma)


def test_broadcast_input_and_statistics(backend):
    row, gamma, beta = inputs(1, 72)
    x = np.broadcast_to(row, (15, 72))
    check_forward(backend, "layernorm", x, gamma, beta)
    saved = [np.broadcast_to(each, 15) for each in saved_for("layernorm", row)]
    check_backward(backend, "layernorm", gradient(x), x, gamma, saved)


@each_norm
@pytest.mark.parametrize("shape", [(0, 72), (2, 0, 72)], ids=str)
def test_empty_batch(backend, norm, shape):
    x, gamma, beta = inputs(*shape)
    y, *saved = fetch(backend, forward(backend, norm, x, gamma, beta)).values()
    assert (y.shape, {each.shape for each in saved}) == (shape, {shape[:-1]})
    dx, *sums = fetch(backend, backward(backend, norm, x, x, gamma, saved)).values()
    assert dx.shape == shape
    for total in sums:
        assert_same(total, np.zeros_like(gamma))


@each_norm
@pytest.mark.parametrize("cols", [20488, 32776])
def test_clusters_keep_their_weights_from_row_to_row(kernel_backend, norm, cols):
    """No thread's last chunk is sure to be in the row. LayerNorm's wider rows leave no ring."""
    backend = kernel_backend
    config = config_of(norm, 90, cols)
    assert config.keeps_weights
    assert config.stages == (norm == "rmsnorm" or cols == 20488)
    margin = (devices.get(0).gpu.sms if backend.on_gpu else backend.sms) - 1
    check_forward(backend, norm, *inputs(3, cols), sm_margin=margin)


def test_blocks_that_stay_go_round_the_ring(kernel_backend):
    """A margin leaves one SM, whose blocks then take many groups of rows, the last one partial."""
    backend = kernel_backend
    margin = (devices.get(0).gpu.sms if backend.on_gpu else backend.sms) - 1
    for cols in widths(backend, "layernorm_bwd", "vector"):
        config = config_of("layernorm_bwd", backend.capability, cols)
        rows = (config.stages + 2) * config.min_blocks * config.rows + 1
        check_both_ways(backend, "layernorm", *inputs(rows, cols), sm_margin=margin)


@each_norm
def test_margin_changes_only_the_order_of_sums(backend, norm):
    x, gamma, beta = inputs(700, 72)
    whole, less = (check_forward(backend, norm, x, gamma, beta, sm_margin=m) for m in (0, 1))
    for name in whole:
        assert_same(less[name], whole[name])
    dy = gradient(x)
    whole, less = (check_backward(backend, norm, dy, x, gamma, sm_margin=m) for m in (0, 1))
    assert_same(less["dx"], whole["dx"])


@pytest.mark.parametrize("cols", [264, 4099, 65536])
@each_norm
def test_sums_are_repeatable(gpu_backend, norm, cols):
    """The emulator asks this of every call, in three orders of threads. float32 hides no bit."""
    x, gamma, _ = inputs(2**22 // cols, cols, dtype=F32)
    dy, saved = gradient(x), saved_for(norm, x)
    first = check_backward(gpu_backend, norm, dy, x, gamma, saved)
    for _ in range(20):
        again = fetch(gpu_backend, backward(gpu_backend, norm, dy, x, gamma, saved))
        for name in first:
            assert_same(again[name], first[name])


def test_small_variance_about_a_large_mean(backend):
    x = (100 + 0.001 * np.arange(16)).astype(F32)
    gamma, beta = np.ones(16, F32), np.zeros(16, F32)
    for eps in (1e-5, 0):
        y = check_forward(backend, "layernorm", x, gamma, beta, eps=eps)["y"]
        exact = formula("layernorm", *(tensor(each).double() for each in (x, gamma, beta)), eps)
        # Rounding the mean to float32 moves y by up to 2^-18 / 0.0046.
        np.testing.assert_allclose(y, exact.numpy(), rtol=0, atol=1e-3)


def test_warps_whose_parts_have_far_apart_means(backend):
    """Most of the variance lies between the parts, and the last chunks are past the width."""
    x, gamma, beta = inputs(3, 5000, dtype=F32)
    steps = np.arange(5000) // 128 % 8
    check_forward(
        backend, "layernorm", (x + 1000 * (steps == 0) + 50 * steps).astype(F32), gamma, beta
    )


@pytest.mark.parametrize("cols", [1, 264, 1001, 5000])
def test_constant_row_gives_beta(backend, cols):
    _, gamma, beta = inputs(1, cols, dtype=F32)
    values = np.float32([0, 0.1, -1 / 3, 100.001, 12345.678, -1e10])
    x = np.repeat(values[:, None], cols, 1)
    results = fetch(backend, forward(backend, "layernorm", x, gamma, beta))
    np.testing.assert_array_equal(results["y"], np.broadcast_to(beta, x.shape))
    np.testing.assert_array_equal(results["mean"], values)
    np.testing.assert_allclose(results["rstd"], 1e-5**-0.5, rtol=1e-6)


@each_norm
@pytest.mark.parametrize(("eps", "size"), [(0, 1), (0, 1e-12), (1e-5, 1e-3), (3, 1), (0.0, 1e12)])
def test_eps(backend, norm, eps, size):
    x, gamma, beta = inputs(5, 72)
    check_forward(backend, norm, (x * size).astype(BF16), gamma, beta, eps=eps)


@each_norm
def test_nan_stays_in_its_row(backend, norm):
    x, gamma, beta = inputs(9, 72)
    dy, saved = gradient(x), saved_for(norm, x)

    def results():
        y, dx = (
            forward(backend, norm, x, gamma, beta).y,
            backward(backend, norm, dy, x, gamma, saved).dx,
        )
        return backend.get(y), backend.get(dx)

    clean = results()
    x[4, 70] = np.nan
    for before, after in zip(clean, results(), strict=True):
        assert np.isnan(after[4]).all()
        assert_same(np.delete(after, 4, 0), np.delete(before, 4, 0))
