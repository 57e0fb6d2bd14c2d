"""Norms and softmaxes against the recorded outputs of Transformer Engine."""

from functools import cache

import numpy as np
import pytest

import te_rtc as te
from tests.ops.formulas import BF16, tensor
from tests.ops.norms import backward, fetch, forward
from tests.ops.regimes import divided
from tests.ops.test_golden import FOLDER, assert_within

NORMS = ("layernorm", "rmsnorm", "layernorm_zero_centered", "rmsnorm_zero_centered")
SOFTMAXES = ("scaled_softmax", "scaled_masked_softmax", "scaled_upper_triang_masked_softmax")
SCALE = 0.6
# Transformer Engine's forward pass rounds the scale to the input's type. te_rtc's does not.
ROUNDED_SCALE = float(BF16.type(SCALE))


@cache
def records():
    cases = {}
    for group in ("norm", "softmax"):
        with np.load(FOLDER / f"{group}.npz") as file:
            for key, array in file.items():
                case, name = key.split("/")
                cases.setdefault(case, {})[name] = array
    return cases


@pytest.mark.divided
@pytest.mark.parametrize("norm", ["layernorm", "rmsnorm"])
def test_norm_and_its_gradients(backend, norm):
    """Transformer Engine allows gradients 5e-4; they are held to 5e-6 here."""
    x, dy, gamma, beta = (records()["norm"][name] for name in ("x", "dy", "gamma", "beta"))
    for case in divided(backend, [case for case in NORMS if case.startswith(norm)]):
        record, options = records()[case], {"zero_centered_gamma": "zero" in case}
        actual = fetch(backend, forward(backend, norm, x, gamma, beta, **options))
        saved = [record[name] for name in ("mean", "rstd") if name in record]
        actual |= fetch(backend, backward(backend, norm, dy, x, gamma, saved, **options))
        assert actual.keys() == record.keys()
        for name in record:
            assert_within(actual[name], record[name], least_atol=5e-6 * name.startswith("d"))


@pytest.mark.parametrize("case", SOFTMAXES)
def test_softmax_and_its_gradient(backend, case):
    record, given = records()[case], records()["softmax"]
    x, dy, y = (backend.put(a.astype(BF16)) for a in (given["x"], given["dy"], record["y"]))
    mask = backend.put(given["mask"]) if case == "scaled_masked_softmax" else None
    # The scores are square, so both alignments are the upper triangular mask.
    for causal in ("top_left", "bottom_right") if "triang" in case else (None,):
        actual = backend.get(te.softmax(x, scale=ROUNDED_SCALE, mask=mask, causal=causal))
        assert_within(actual, record["y"])
        np.testing.assert_array_equal(actual == 0, record["y"] == 0)
        assert_within(backend.get(te.softmax_bwd(dy, y, scale=SCALE, causal=causal)), record["dx"])


def test_the_record_itself_was_made_with_a_rounded_scale():
    x, recorded = records()["softmax"]["x"], records()["scaled_softmax"]["y"]
    rounded, exact = ((tensor(x).double() * s).softmax(-1).numpy() for s in (ROUNDED_SCALE, SCALE))
    np.testing.assert_array_equal(rounded.astype(BF16).astype("float32"), recorded)
    with pytest.raises(AssertionError):
        assert_within(exact.astype(BF16), recorded)


def test_every_record_is_compared():
    assert records().keys() == {"norm", "softmax", *NORMS, *SOFTMAXES}
