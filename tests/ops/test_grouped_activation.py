"""A grouped GEMM with an activation. Its epilogue must give the bits of two kernels in a row."""

import re
from unittest import mock

import numpy as np
import pytest

import te_rtc as te
from te_rtc.core.gpu import ARCHITECTURES
from te_rtc.interop import dispatch
from te_rtc.ops.grouped import tuning
from te_rtc.runtime.compiler import compile_kernel
from tests.ops.arrays import assert_close, assert_same, offset, parts
from tests.ops.gemm_operands import F16, F32
from tests.ops.grouped_cases import BLOCK_FORWARD, FORWARD, FP8_FORWARD, Activated
from tests.tracing import first_call

HOPPER = ARCHITECTURES[90]
# A warp's rows end inside it, the second warpgroup has rows in one tile only, and 3 have no group.
ROWS = {"sizes": (5, 0, 70), "tail": 3, "other": 128}
ONE, BLOCK, PLAIN = (case.but(**ROWS) for case in (FP8_FORWARD, BLOCK_FORWARD, FORWARD))
CURRENT, BOTH = te.Current(layout="both"), te.Block(layout="both")
PADDED = te.Block(dtype="e5m2", scales="padded", power_of_two=False)

FUSED = {
    "no cast, backward": Activated(ONE.but(n=384, trans_b=False), None, backward=True),
    "blocks, with x not kept": Activated(BLOCK.but(n=512), PADDED, extra=False),
    "blocks, backward": Activated(BLOCK.but(n=128), PADDED, "geglu", backward=True, extra=False),
    "both copies, backward": Activated(BLOCK, BOTH, backward=True),
    "dense, in f16 with b down": Activated(
        PLAIN.but(a=F16, b=F16, dtype=F16, trans_b=False, n=512, sizes=(17,), tail=0),
        None,
        "clamped_swiglu",
        weighted=False,
        dense=True,
    ),
}
NEVER_FUSED = {
    "one scale": Activated(ONE.but(n=512), CURRENT),
    "one scale, backward": Activated(ONE.but(n=384, trans_b=False), CURRENT, backward=True),
    "no gate, an odd width": Activated(ONE.but(n=21, dtype=F32), None, "gelu", backward=True),
    "no rows": Activated(ONE.but(n=256, sizes=(0, 0), tail=0), CURRENT, backward=True),
}


def results(backend, case, arguments=None, fused=True):
    """In NumPy, by name."""
    with (
        mock.patch.object(tuning, "fuses", return_value=fused),
        mock.patch.object(dispatch, "prepared", {}),
    ):
        values, extra = case.run(backend.put, arguments)
    found = parts(backend, values) if case.how else {"data": backend.get(values)}
    return found if extra is None else found | {"extra": backend.get(extra)}


def launches(case, fused=True):
    arguments = case.made()
    with mock.patch.object(tuning, "fuses", return_value=fused):
        return first_call(lambda: case.run(lambda x: x, arguments)).plan(HOPPER).kernels


def assert_same_values(case, fused, apart):
    assert fused.keys() == apart.keys()
    if case.backward and case.extra:  # the weights' gradient is summed in another order
        np.testing.assert_allclose(fused.pop("extra"), apart.pop("extra"), 1e-5, 1e-3)
    for name, expected in apart.items():
        assert_same(fused[name], expected)


@pytest.fixture
def hopper(kernel_backend):
    """With the marker min_capability(90), it skips only on a newer card."""
    if kernel_backend.capability != 90:
        pytest.skip("only Hopper's kernel has this epilogue")
    return kernel_backend


@pytest.mark.min_capability(90)
@pytest.mark.parametrize("case", FUSED.values(), ids=FUSED)
def test_the_epilogue_changes_no_bit(hopper, case):
    assert [launches(case, fused)[0].config.activates for fused in (True, False)] == [True, False]
    if hopper.on_gpu:  # with many more tiles than SMs, and stages that go round the ring
        sizes = (15001,) if case.dense else (300, 0, 77, 1) * 40
        case = case._replace(gemm=case.gemm.but(sizes=sizes, other=640))
    assert_same_values(case, results(hopper, case), results(hopper, case, fused=False))


@pytest.mark.min_capability(90)
@pytest.mark.parametrize("value", [np.inf, np.nan])
def test_nor_with_a_value_that_is_not_finite(hopper, value):
    case = FUSED["blocks, backward"]._replace(how=PADDED._keeping_nonfinite())
    arguments = case.made()
    arguments["x"][4, -1] = value
    fused, apart = (results(hopper, case, arguments, fused) for fused in (True, False))
    assert np.isnan(fused["scale_inv" if np.isinf(value) else "data"].astype(F32)).any()
    assert_same_values(case, fused, apart)


@pytest.mark.one_arch
@pytest.mark.parametrize("case", NEVER_FUSED.values(), ids=NEVER_FUSED)
def test_against_the_public_functions(backend, case):
    arguments = case.made()
    sums = case.gemm.run(lambda x: x, [arguments[name] for name in ("a", "b", "offsets")])
    x, weights = arguments.get("x", sums).astype(F32), arguments["weights"][:, None]
    y = te.activation(x, case.name)
    values = weights * (te.activation_bwd(sums.astype(F32), x, case.name) if case.backward else y)
    arguments |= {name: offset(arguments[name]) for name in arguments.keys() & {"x", "weights"}}
    found = results(backend, case, arguments)
    if case.how:
        assert_close(found["amax"], np.abs(values).max(initial=0)[None])
        assert_same(found["colwise_data"], found["data"].T)
        values = values / found["scale_inv"]
    assert_close(found["data"], values, 1e-4, 1e-4)
    if case.backward:
        np.testing.assert_allclose(found["extra"], (sums.astype("float64") * y).sum(1), 1e-5, 1e-3)
    else:
        assert_same(found["extra"], sums)


@pytest.mark.one_arch
def test_no_offsets_are_one_group(backend):
    case = FUSED["dense, in f16 with b down"]
    assert_same_values(case, results(backend, case), results(backend, case._replace(dense=False)))


@pytest.mark.parametrize(
    ("name", "fused", "apart"),
    [("blocks, with x not kept", 1, 2), ("blocks, backward", 1, 2)],
)
def test_the_epilogue_saves_a_launch(name, fused, apart):
    assert [len(launches(FUSED[name], each)) for each in (True, False)] == [fused, apart]


def test_the_largest_epilogue_spills_nothing_and_keeps_the_matmuls_asynchronous():
    (kernel, _) = launches(FUSED["blocks, backward"]._replace(extra=True))
    log = compile_kernel(kernel, HOPPER).log
    assert set(re.findall(r"(\d+) bytes (?:spill|stack)", log)) == {"0"}
    assert "Used 168 registers" in log
    assert not re.search("serialized|injected|ignored", log)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"x": np.ones((78, 384), "bfloat16")}, r"x has shape \(78, 384\).* needs \(78, 768\)"),
        ({"x": np.ones((78, 768), F16)}, "the dtype of x is float16"),
        ({"weights": np.ones(77, F32)}, r"weights has shape \(77,\)"),
        ({"weights": None}, "dweights is True, but there are no weights"),
    ],
)
def test_bad_input(change, words):
    case = NEVER_FUSED["one scale, backward"]
    with pytest.raises((TypeError, ValueError), match=words):
        case.run(lambda x: x, case.made() | change)
