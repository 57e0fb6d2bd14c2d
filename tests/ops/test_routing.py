"""The operators around the experts' GEMMs, against loops over the slots."""

import numpy as np
import pytest

import te_rtc as te
from te_rtc.core.dtypes import as_dtype, bfloat16, float32
from te_rtc.ops import routing
from te_rtc.ops.routing import Columns
from tests.ops.arrays import VIEWS, assert_parts, assert_same, normal, parts
from tests.ops.formulas import BF16
from tests.ops.gemm_operands import integers

EXPERTS = 5


def ids_of(*shape, experts=EXPERTS, dtype="int32"):
    """Some name no expert, from below and from above."""
    return np.random.default_rng(0).integers(-1, experts + 1, shape).astype(dtype)


def sorted_slots(ids, experts=EXPERTS):
    return [slot for expert in range(experts) for slot in np.flatnonzero(ids.ravel() == expert)]


def rows_of(x, ids, weights=None):
    """In float32, with the rows that have no slot."""
    rows = np.zeros((-(-ids.size // 16) * 16, x.shape[-1]), "float32")
    for row, slot in enumerate(sorted_slots(ids)):
        weight = 1 if weights is None else np.float32(weights.ravel()[slot])
        rows[row] = x.reshape(-1, x.shape[-1])[slot // ids.shape[-1]].astype("float32") * weight
    return rows


def spoiled(weights, ids):
    """With NaN in the slots that must count for nothing."""
    return np.where((ids < 0) | (ids >= EXPERTS), np.nan, weights).astype(weights.dtype)


SORTS = {
    "one token": (np.int32([[2, 0]]), 3),
    "no tokens": (np.zeros((0, 2), "int32"), 3),
    "all to one expert": (np.full((150, 2), 1, "int32"), 3),
    "none to any": (np.full((7, 2), 3, "int32"), 3),
    "more experts than threads": (ids_of(201, 3, experts=260), 260),
    "wide ids, strided": (VIEWS["pitched"](ids_of(2, 70, 3, dtype="int64") * (2**32 + 1)), 2),
}


@pytest.mark.parametrize("case", SORTS)
def test_slots_are_sorted_by_expert_and_then_by_place(backend, case):
    ids, experts = SORTS[case]
    if backend.library == "jax" and ids.dtype == "int64":
        pytest.skip("by default JAX has no int64")
    assert_sorts(backend, ids, experts)


def test_more_chunks_than_a_block_scans_at_once(kernel_backend):
    assert_sorts(kernel_backend, ids_of(8210, 8, experts=3), 3)


def assert_sorts(backend, ids, experts):
    ends, rows, slots, tokens = map(backend.get, routing.sort_slots(backend.put(ids), experts))
    order = sorted_slots(ids, experts)
    spare = [-1] * (-(-ids.size // 16) * 16 - len(order))
    assert ends.tolist() == [np.sum((ids >= 0) & (ids <= expert)) for expert in range(experts)]
    assert slots.tolist() == order + spare
    assert tokens.tolist() == [slot // ids.shape[-1] for slot in order] + spare
    places = {slot: row for row, slot in enumerate(order)}
    assert rows.shape == ids.shape
    assert rows.ravel().tolist() == [places.get(slot, -1) for slot in range(ids.size)]


@pytest.mark.parametrize(
    ("how", "weighted", "cols", "view"),
    [
        (None, False, 136, "dense"),
        (te.Current(dtype="e5m2", layout="both"), True, 136, "dense"),
        (te.Block(layout="both"), True, 131, "transposed"),
    ],
)
def test_gather_is_the_cast_of_the_rows(backend, how, weighted, cols, view):
    x, ids = normal(2, 45, cols), ids_of(2, 45, 3)
    weights = spoiled(normal(2, 45, 3, seed=1), ids) if weighted else None
    found = routing.sort_slots(backend.put(ids), EXPERTS)
    given = routing.by_row(backend.put(VIEWS[view](weights)), found) if weighted else None
    rows = routing.gather(backend.put(VIEWS[view](x)), found, bfloat16, how, given)
    expected = rows_of(x, ids, weights)
    if how is None:
        assert_same(backend.get(rows), expected.astype(BF16))
    else:
        cast = te.quantize(expected.astype(BF16) if isinstance(how, te.Block) else expected, how)
        assert_parts(backend, rows, {n: getattr(cast, n) for n in parts(backend, rows)})
        assert rows.data is not None
        assert rows.colwise_data is not None


@pytest.mark.parametrize(("layout", "cols"), [("rowwise", 264), ("both", 264), ("colwise", 21)])
def test_tokens_that_are_cast_once_give_the_same_bytes(backend, layout, cols):
    x, ids = te.quantize(normal(50, cols), te.Current()), ids_of(50, 3)
    found = routing.sort_slots(backend.put(ids), EXPERTS)
    rows = routing.gather_cast(te.Quantized(backend.put(x.data), None), found, layout)
    expected = rows_of(x.data, ids).astype(x.data.dtype)
    copies = {"rowwise": {"data": expected}, "colwise": {"colwise_data": expected.T}}
    assert_parts(backend, rows, copies.get(layout) or copies["rowwise"] | copies["colwise"])


def test_weights_go_to_their_rows_and_back(backend):
    ids = ids_of(90, 3)
    weights, found = spoiled(normal(90, 3), ids), routing.sort_slots(backend.put(ids), EXPERTS)
    rows = routing.by_row(backend.put(weights), found)
    assert_same(backend.get(rows), rows_of(np.ones((90, 1)), ids, weights)[:, 0])
    back = backend.get(routing.by_slot(rows, found, bfloat16))
    assert_same(back, np.nan_to_num(weights.astype("float32")).astype(BF16))


@pytest.mark.parametrize(
    ("tokens", "top_k", "cols", "dtype", "view"),
    [
        (9, 11, 1032, BF16, "dense"),
        (5, 2, 131, "float32", "stepped"),
        (0, 2, 131, "float32", "dense"),
    ],
)
def test_combine_and_the_gradient_of_its_weights(backend, tokens, top_k, cols, dtype, view):
    ids = ids_of(tokens, top_k)
    order, found = sorted_slots(ids), routing.sort_slots(backend.put(ids), EXPERTS)
    x, dy = integers(found.slots.shape[0], cols).astype(dtype), integers(tokens, cols).astype(dtype)
    x[len(order) :] = np.nan
    weights = spoiled(integers(tokens, top_k).astype("float32") / 4, ids)
    y, plain, dweights = np.zeros(dy.shape), np.zeros(dy.shape), np.zeros(ids.size)
    for row, slot in zip(x.astype("float64"), order, strict=False):
        y[slot // top_k] += row * weights.ravel()[slot]
        plain[slot // top_k] += row
        dweights[slot] = row @ dy[slot // top_k].astype("float64")
    amax = np.abs(rows_of(dy, ids, weights)).max(initial=0)

    x, dy, weights = (backend.put(VIEWS[view](each)) for each in (x, dy, weights))
    got = (
        routing.combine(x, found, as_dtype(np.dtype(dtype)), weights),
        routing.combine(x, found, as_dtype(np.dtype(dtype))),
        *routing.weight_gradients(dy, x, found, weights),
    )
    for actual, expected in zip(got, (y, plain, dweights.reshape(ids.shape), amax), strict=True):
        np.testing.assert_array_equal(backend.get(actual).astype("float64"), expected)


@pytest.mark.parametrize(("columns", "cols"), [(c, n) for c in Columns for n in (2064, 6)])
def test_each_group_gets_its_own_bias(backend, columns, cols):
    x, bias, ends = integers(9, cols), normal(3, cols, dtype="float32"), np.int32([2, 2, 7])
    y = routing.group_bias(*map(backend.put, (x, bias, ends)), columns)
    summed = x.astype("float32")
    summed[:2] += bias[0]
    summed[2:7] += bias[2]
    halves = np.r_[0:cols:2, 1:cols:2]
    order = {Columns.TO_HALVES: halves, Columns.TO_ALTERNATING: np.argsort(halves)}
    assert_same(backend.get(y), summed[:, order.get(columns, slice(None))].astype(BF16))


@pytest.mark.parametrize("cols", [72, 11])
def test_group_sums(backend, cols):
    x, ends = integers(320, cols), [3, 3, 300]
    sums = routing.group_sums(backend.put(x), backend.put(np.int32(ends)), float32)
    expected = [x[own].astype("float64").sum(0) for own in map(slice, [0, *ends], ends)]
    np.testing.assert_array_equal(backend.get(sums), expected)


@pytest.mark.parametrize(
    ("ids", "experts", "error", "words"),
    [
        (np.zeros((2, 2), "float32"), 2, TypeError, "top_k_index is float32; use one of int32"),
        (ids_of(2, 2), 4097, ValueError, "4097 experts; use 1 to 4096"),
        (np.broadcast_to(np.int32(0), (2**30, 2)), 2, ValueError, "split the call"),
    ],
)
def test_bad_ids_are_refused(ids, experts, error, words):
    with pytest.raises(error, match=words):
        routing.sort_slots(ids, experts)
