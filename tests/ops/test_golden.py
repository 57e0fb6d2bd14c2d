"""te_rtc against the recorded outputs of Transformer Engine (see tests/data/README.md)."""

from functools import cache
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import te_rtc as te
from tests.ops import formulas
from tests.ops.arrays import assert_same, every_value, parts

FOLDER = Path(__file__).parents[1] / "data/golden"
DTYPES = {
    "fp32": np.float32,
    "fp16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
}
# (atol, rtol) of Transformer Engine's own C++ tests. An element passes if it meets either.
TOLERANCES = {"float32": (1e-6, 5e-6), "bfloat16": (1e-5, 1e-2), "float8_e4m3fn": (1e-2, 1e-2)}
# Transformer Engine's 1 - tanh^2 cancels in float32, which puts its own gradients up to 1.8e-6 off.
TANH_FORMS, TANH_GRADIENT_ATOL = ("gelu", "geglu"), 2e-6
INPUTS_ONLY = {"activation", "update_scale", "bulk_update", "block", "special"}


@cache
def records():
    cases = {}
    for group in ("cast", "activation", "recipe", "block"):
        with np.load(FOLDER / f"{group}.npz") as file:
            for key, array in file.items():
                case, name = key.split("/")
                cases.setdefault(case, {})["colwise_data" if name == "colwise" else name] = array
    return cases


COMPARED = []


def cases(wanted):
    names = [name for name in records() if name not in INPUTS_ONLY and wanted(name)]
    COMPARED.extend(names)
    return pytest.mark.parametrize("case", names)


def starting(*prefixes):
    return cases(lambda name: name.startswith(prefixes))


def tag(case, *choices):
    """Which of `choices` the case's name mentions; by default the first."""
    return next((choice for choice in choices if choice in case.split("_")), choices[0])


def put(backend, array, dtype="bf16"):
    return backend.put(array.astype(DTYPES[dtype]))


def recorded_parts(record):
    return {name: record[name] for name in record.keys() - {"x", "dy", "scale", "dbias"}}


def assert_exact(backend, q, record):
    actual, expected = parts(backend, q), recorded_parts(record)
    assert actual.keys() == expected.keys()
    for name, part in expected.items():
        assert_same(actual[name], part)


def assert_within(actual, recorded, slack=1, least_atol=0):
    """Below float32, the code next to the recorded one passes too."""
    assert actual.shape == recorded.shape
    as_bytes = recorded.dtype == np.uint8
    expected = recorded.view(actual.dtype) if as_bytes else recorded.astype(actual.dtype)
    atol, rtol = TOLERANCES[actual.dtype.name]
    ours, theirs = actual.astype("float64"), expected.astype("float64")
    near = abs(ours - theirs) <= np.maximum(max(atol, least_atol), slack * rtol * abs(theirs))
    if actual.itemsize < 4:
        codes = [array.view(f"u{actual.itemsize}").astype(int) for array in (actual, expected)]
        near |= abs(codes[0] - codes[1]) == 1
    assert near.all(), f"at {np.argwhere(~near).tolist()}: {ours[~near]}, not {theirs[~near]}"


@starting("cast_")
def test_cast_of_every_16_bit_value(backend, case):
    record, x = records()[case], every_value(DTYPES[tag(case, "bf16", "fp16")])
    layout = "both" if "transpose" in case else "rowwise"
    how = te.Delayed(backend.put(record["scale"]), dtype=tag(case, "e4m3", "e5m2"), layout=layout)
    assert_exact(backend, te.quantize(backend.put(x), how), record)


@starting("current_")
def test_current_scaling(backend, case):
    how = te.Current(
        dtype=tag(case, "e4m3", "e5m2"),
        power_of_two="power_of_two" in case,
        epsilon=100 * ("epsilon_100" in case),
    )
    record = records()[case]
    assert_exact(backend, te.quantize(put(backend, record["x"]), how), record)


@starting("quantize_dbias")
def test_cast_with_dbias(backend, case):
    record = records()[case]
    how = te.Delayed(backend.put(record["scale"]), layout="both")
    q, dbias = te.quantize_dbias(put(backend, record["dy"]), how)
    assert_exact(backend, q, record)
    assert_within(backend.get(dbias), record["dbias"], slack=4)


@starting("dequantize_")
def test_dequantize_of_every_code(backend, case):
    record, (_, fp8, dtype) = records()[case], case.split("_")
    q = te.Quantized(*map(backend.put, (record["data"].view(DTYPES[fp8]), record["scale_inv"])))
    y = backend.get(te.dequantize(q, dtype=dtype))
    assert y.dtype == DTYPES[dtype]
    nan = np.isnan(record["y"])  # the record does not keep a NaN's bits
    assert_same(np.isnan(y), nan)
    assert_same(y[~nan].astype("float32"), record["y"][~nan])


@starting("update_scale_", "bulk_update_")
def test_scale_update(backend, case):
    kind = "bulk_update" if "bulk" in case else "update_scale"
    before, after = records()[kind], records()[case]
    history, scale = te.update_scale(
        backend.put(before["history"]),
        backend.put(before["scale"]),
        margin=1,
        algo=case.removeprefix(f"{kind}_"),
        skip_unused=kind == "bulk_update",
    )
    assert_same(backend.get(history), after["history"])
    assert_same(backend.get(scale), after["scale"])


@cases(lambda name: "dx" in records()[name])
def test_activation_and_its_gradient(backend, case):
    record, inputs, name = records()[case], records()["activation"], case.removesuffix("_tight")
    given = record.get("options", np.empty(0)).tolist()
    options = dict(zip(("limit", "alpha", "offset"), given, strict=False))
    x, dy = backend.put(inputs["x"]), backend.put(inputs["dy"][:, : record["y"].shape[1]].copy())
    assert_within(backend.get(te.activation(x, name, **options)), record["y"])
    dx = backend.get(te.activation_bwd(dy, x, name, **options))
    assert_within(dx, record["dx"], least_atol=TANH_GRADIENT_ATOL * (name in TANH_FORMS))


@pytest.mark.parametrize("name", TANH_FORMS)
def test_the_record_itself_needs_the_wider_tolerance(name):
    record, inputs = records()[name], records()["activation"]
    exact = formulas.activation(name, inputs["x"], inputs["dy"][:, : record["y"].shape[1]])
    with pytest.raises(AssertionError):
        assert_within(exact.astype("float32"), record["dx"])


@cases(lambda name: name.endswith(("_fp8", "_cast_transpose", "_bwd_dbias")))
def test_activation_fused_with_the_cast(backend, case):
    record, name = records()[case], case.split("_")[0].removeprefix("d")
    layout = "both" if "colwise_data" in record else "rowwise"
    x, how = put(backend, record["x"]), te.Delayed(backend.put(record["scale"]), layout=layout)
    if "dbias" in record:
        q, dbias = te.activation_bwd(put(backend, record["dy"]), x, name, quantize=how, dbias=True)
        assert_within(backend.get(dbias), record["dbias"], slack=4)
    elif "dy" in record:
        q = te.activation_bwd(put(backend, record["dy"]), x, name, quantize=how)
    else:
        q = te.activation(x, name, quantize=how)
    actual, expected = parts(backend, q), recorded_parts(record)
    assert actual.keys() == expected.keys()
    for part in expected:
        assert_within(actual[part], expected[part])


@starting("block_", "special_")
def test_block_scaling(backend, case):
    record, (source, shape, *_) = records()[case], case.split("_")
    how = te.Block(
        tuple(map(int, shape.split("x"))),
        dtype=tag(case, "e4m3", "e5m2"),
        layout="both" if "colwise_data" in record else "rowwise",
        power_of_two="exact" not in case,
        epsilon=1 * ("epsilon_1" in case),
        scales="padded",
    )
    x = put(backend, records()[source]["x"], tag(case, "bf16", "fp32"))
    assert_exact(backend, te.quantize(x, how), record)


def test_every_record_is_compared_once():
    assert sorted(COMPARED) == sorted(records().keys() - INPUTS_ONLY)
