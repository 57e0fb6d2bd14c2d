"""The casts of a training recipe: they keep Inf and NaN, and verify a delayed scale."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import te_rtc as te
from te_rtc.interop import dispatch
from te_rtc.ops.norm.again import normalize_again
from te_rtc.ops.norm.forward import Normalized
from te_rtc.training import (
    DelayedScaling,
    Float8BlockScaling,
    Float8CurrentScaling,
    MXFP8BlockScaling,
)
from tests.backends import Backend
from tests.ops.arrays import assert_parts, assert_same, normal, parts, scalar
from tests.tracing import first_operator

NUMPY = Backend("reference-numpy")
X, GAMMA = normal(300, 144), normal(144, seed=1)
PRODUCERS = {
    "quantize": lambda x, gamma, how: te.quantize(x, how),
    "dbias": lambda x, gamma, how: te.quantize_dbias(x, how).q,
    "activation": lambda x, gamma, how: te.activation(x, "reglu", quantize=how),
    "backward": lambda x, gamma, how: te.activation_bwd(x, x, "srelu", quantize=how, dbias=True).dx,
    "layernorm": lambda x, gamma, how: te.layernorm(x, gamma, gamma, quantize=how, residual=x).y,
    "rmsnorm": lambda x, gamma, how: te.rmsnorm(x, gamma, quantize=how).y,
}
RECIPES = DelayedScaling(), Float8CurrentScaling(), Float8BlockScaling(), MXFP8BlockScaling()


def assert_cast_with(backend, produce, recipe, role, layout, guess, scale):
    x, gamma = backend.put(X), backend.put(GAMMA)
    q = produce(x, gamma, recipe.quantizer(role, layout, backend.put(scalar(guess))))
    plain = recipe.plain_quantizer(role, layout, backend.put(scalar(scale)))
    assert_parts(backend, q, parts(backend, produce(x, gamma, plain)))


@pytest.mark.parametrize(
    ("name", "layout"), [*((name, "both") for name in PRODUCERS), ("rmsnorm", "colwise")]
)
def test_a_fresh_scale_gives_way_to_the_tensors_own_and_a_good_one_stays(backend, name, layout):
    recipe, produce = DelayedScaling(margin=1), PRODUCERS[name]
    measuring = te.Delayed(backend.put(scalar(1)), layout=layout)
    amax = backend.get(produce(backend.put(X), backend.put(GAMMA), measuring).amax)[0]
    own = np.float32(224) / amax
    assert_cast_with(backend, produce, recipe, "input", layout, 1, own)
    assert_cast_with(backend, produce, recipe, "input", layout, own / 3, own / 3)


@pytest.mark.parametrize(
    ("role", "options", "least", "target", "most"),
    [
        ("input", {}, 7, 448, 896),
        ("input", {"margin": 2}, 1.75, 112, 896),
        ("input", {"margin": -1}, 14, 896, 1792),
        ("gradient", {}, 14, 57344, 114688),
    ],
)
def test_the_edges_of_the_window(backend, role, options, least, target, most):
    def used(guess, **more):
        how = DelayedScaling(**options, **more).quantizer(
            role, "rowwise", backend.put(scalar(guess))
        )
        return 1 / backend.get(te.quantize(backend.put(np.float32([[-4, 1]])), how).scale_inv)[0]

    for edge, outside in (least / 4, least / 4.001), (most / 4, most / 3.999):
        assert used(edge) == pytest.approx(edge)
        assert used(outside) == pytest.approx(target / 4)
        assert used(outside, refit=False) == pytest.approx(outside)
    assert used(1, refit=False) == pytest.approx(target / 4)


def test_the_peak_is_the_largest_finite_amax(kernel_backend):
    put, peak = kernel_backend.put, kernel_backend.put(scalar(0))
    how = DelayedScaling().quantizer("input", "rowwise", put(scalar(1)), peak)
    for value, after in (0, 0), (3, 3), (np.inf, 3), (2, 3), (np.nan, 3), (5, 5):
        q = te.quantize(put(np.full((3, 8), -value, "float32")), how)
        assert kernel_backend.get(q.amax) == (0 if np.isnan(value) else value)
        assert kernel_backend.get(peak) == after


@pytest.mark.parametrize("name", ["dbias", "layernorm"])
def test_a_shard_is_verified_in_place_against_the_whole_tensors_amax(kernel_backend, name):
    backend = kernel_backend
    x, gamma, scale = backend.put(X), backend.put(GAMMA), backend.put(scalar(2))
    how = DelayedScaling().quantizer("input", "both", scale)
    operator, arrays = first_operator(lambda: PRODUCERS[name](x, gamma, how))
    dispatch.run(operator, arrays)
    for amax, used in (448, 2), (896, 0.5):
        dispatch.run(operator, arrays | {"whole_amax": backend.put(scalar(amax))})
        plain = PRODUCERS[name](x, gamma, te.Delayed(backend.put(scalar(used)), layout="both"))
        for part in "data", "colwise_data", "scale_inv":
            assert_same(backend.get(arrays[part]), backend.get(getattr(plain, part)))


@pytest.mark.sweep
@pytest.mark.parametrize("value", [1, np.inf])
@pytest.mark.parametrize("name", ["quantize", "activation", "layernorm"])
@pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: type(recipe).__name__)
def test_a_later_colwise_cast_gives_the_bytes_of_one_made_at_once(
    kernel_backend, recipe, name, value
):
    backend, x, gamma = kernel_backend, X[:40].copy(), GAMMA.copy()
    (gamma if name == "layernorm" else x).flat[7] = value
    x, gamma, scale = map(backend.put, (x, gamma, scalar(1 if name == "quantize" else 30)))
    both, rowwise, colwise = (
        recipe.quantizer("input", layout, scale) for layout in ("both", "rowwise", "colwise")
    )
    at_once, first = (PRODUCERS[name](x, gamma, how) for how in (both, rowwise))
    colwise = colwise._knowing(first.amax)
    if name == "layernorm":
        _, mean, rstd, summed = te.layernorm(x, gamma, gamma, quantize=rowwise, residual=x)
        saved = Normalized(summed, gamma, gamma, rstd, mean)
        later = normalize_again(saved, 1e-5, False, None, colwise)
    else:
        later = PRODUCERS[name](x, gamma, colwise)
    assert later.amax is None
    for part in "colwise_data", "colwise_scale_inv":
        assert_same(backend.get(getattr(later, part)), backend.get(getattr(at_once, part)))


def test_scale_and_peak_may_be_neighbours_in_one_array():
    state = np.float32([9, 1, 0, 9])
    te.quantize(
        np.float32([[7]]), DelayedScaling().quantizer("input", "both", state[1:2], state[2:3])
    )
    assert state.tolist() == [9, 1, 7, 9]


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: type(recipe).__name__)
@pytest.mark.parametrize("value", [np.inf, np.nan])
def test_a_value_that_is_not_finite_reaches_the_gemm(backend, recipe, value):
    x, gamma = X[:64, :128].copy(), GAMMA[:128].copy()
    x[5, 7] = gamma[7] = value
    how = recipe.quantizer("input", "both", backend.put(scalar(20)))
    q = te.quantize(backend.put(x), how)
    assert_parts(
        backend, q, parts(NUMPY, te.quantize(x, recipe.quantizer("input", "both", scalar(20))))
    )
    assert np.isnan(backend.get(te.gemm(q, q, trans_b=True, dtype="float32"))[5]).all()
    assert np.isnan(backend.get(te.gemm(q, q, trans_a=True, dtype="float32"))[7]).all()

    how = recipe.quantizer("input", "rowwise", backend.put(scalar(20)))
    y = te.rmsnorm(backend.put(X[:64, :128].copy()), backend.put(gamma), quantize=how).y
    assert np.isnan(backend.get(te.dequantize(y))[:, 7]).all()


def clamped_swiglu(x):
    a, b = x[:, :1].clamp(max=7), x[:, 1:].clamp(-7, 7)
    return a * torch.sigmoid(1.702 * a) * (b + 1)


FORMULAS = {
    "relu": F.relu,
    "srelu": lambda x: F.relu(x) ** 2,
    "gelu": lambda x: F.gelu(x, approximate="tanh"),
    "swiglu": lambda x: F.silu(x[:, :1]) * x[:, 1:],
    "reglu": lambda x: F.relu(x[:, :1]) * x[:, 1:],
    "clamped_swiglu": clamped_swiglu,
}


@pytest.mark.parametrize("name", FORMULAS)
def test_activations_keep_what_is_not_finite_in_pytorch(backend, name):
    values = np.float32([np.nan, np.inf, -np.inf, -2, 3])
    grid = np.stack(np.meshgrid(values, values, values), -1).reshape(-1, 3)
    x = torch.tensor(grid[:, :2], requires_grad=True)
    y = FORMULAS[name](x)
    dy = np.broadcast_to(grid[:, 2:], y.shape).copy()
    y.backward(torch.tensor(dy))
    ours = backend.put(grid[:, :2].copy())
    pairs = (
        (te.activation(ours, name, keep_nan=True), y.detach()),
        (te.activation_bwd(backend.put(dy), ours, name, keep_nan=True), x.grad),
    )
    for got, want in pairs:
        assert not np.isfinite(backend.get(got)[~want.isfinite().numpy()]).any()


@pytest.mark.parametrize("value", [np.inf, np.nan])
@pytest.mark.parametrize("where", ["x", "gamma", "dy"])
def test_norms_keep_what_is_not_finite_in_pytorch(backend, where, value):
    arrays = {
        n: normal(*s, dtype="float32")
        for n, s in {"x": (3, 40), "gamma": (40,), "dy": (3, 40)}.items()
    }
    arrays[where].flat[7] = value
    x, gamma, dy = map(backend.put, arrays.values())
    for norm, backward, formula, weights in (
        (te.layernorm, te.layernorm_bwd, F.layer_norm, (gamma, gamma)),
        (te.rmsnorm, te.rmsnorm_bwd, F.rms_norm, (gamma,)),
    ):
        leaves = [torch.tensor(arrays[name], requires_grad=True) for name in ("x", "gamma")]
        want = formula(leaves[0], (40,), leaves[1])
        grads = torch.autograd.grad(want, leaves, torch.tensor(arrays["dy"]))
        y, *saved = norm(x, *weights)
        for got, expected in zip(
            (y, *backward(dy, x, gamma, *saved)[:2]), (want, *grads), strict=True
        ):
            assert not np.isfinite(backend.get(got)[~expected.isfinite().numpy()]).any()


def layer_state(records):
    header = np.int32([1, len(records), records.shape[1] - 2])
    return np.concatenate([header, np.float32(records).view("int32").reshape(-1)])


def advanced(backend, recipe, records, after_backward_only=False):
    before = layer_state(np.float32(records))
    state = backend.put(before)
    recipe.advance(state, after_backward_only)
    assert_same(backend.get(state)[:3], before[:3])
    return backend.get(state)[3:].view("float32").reshape(len(records), -1)


@pytest.mark.parametrize("algo", ["max", "most_recent"])
@pytest.mark.parametrize(("scales", "length"), [(2, 1), (2, 2), (4, 1024), (10, 515)])
def test_advance_is_update_scale(kernel_backend, scales, length, algo):
    recipe = DelayedScaling(margin=1, amax_history_len=length, amax_compute_algo=algo, refit=False)
    records = np.abs(normal(scales, length + 2, dtype="float32"))
    records[:, 2], records[2::3, 1], records[3:4, -1] = 0, 0, np.inf
    found = advanced(kernel_backend, recipe, records)
    assert_same(found, advanced(NUMPY, recipe, records))
    for i, (scale, peak, _, *past) in enumerate(records):
        options = {"dtype": ("e4m3", "e5m2")[i % 2], "margin": 1, "algo": algo, "skip_unused": True}
        history, scale = te.update_scale(np.float32([peak, *past]), scalar(scale), **options)
        assert_same(found[i], np.float32([*scale, 0, *history]))


def test_advance_can_wait_for_a_backward_pass(kernel_backend):
    recipe, records = DelayedScaling(amax_history_len=2), [[1, 4, 0, 0], [1, 0, 0, 0]] * 2
    assert advanced(kernel_backend, recipe, records, True).tolist() == records
    records[3] = [1, 7, 0, 0]
    assert advanced(kernel_backend, recipe, records, True)[:, 0].tolist() == [112, 1, 112, 8192]


REFITS = [  # scale, peak and history, before and after
    ([3, 4, 0, 2, 256, 1], [1.75, 0, 0, 256, 1, 4]),
    ([3, 4, 0, 2, 257, 1], [112, 0, 0, 0, 0, 4]),
    ([3, 4, 0, 2, np.inf, 1], [112, 0, 0, 0, 0, 4]),
    ([3, np.inf, 0, 2, 8, 1], [3, 0, 0, 2, 8, 1]),
    ([3, 0, 0, 2, 1e6, 1], [3, 0, 0, 2, 1e6, 1]),
]


@pytest.mark.parametrize(("before", "after"), REFITS)
def test_refit_forgets_outliers_and_overflows(backend, before, after):
    recipe = DelayedScaling(fp8_format="E4M3", amax_history_len=4)
    if backend.mutable:
        assert advanced(backend, recipe, [before] * 2).tolist() == [after] * 2
    history, scale = np.float32([before[1], *before[3:]]), scalar(before[0])
    history, scale = recipe.update("input", backend.put(history), backend.put(scale))
    assert [*backend.get(scale), 0, *backend.get(history)] == after


def test_advance_refuses_a_state_of_another_length():
    with pytest.raises(ValueError, match="3 words and 12 more for each GEMM"):
        DelayedScaling(amax_history_len=4).advance(np.zeros(17, "int32"), False)
