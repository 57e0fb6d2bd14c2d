"""Bad arguments raise TypeError or ValueError by name, and nothing runs, cold or warm."""

import enum
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode

import te_rtc as te
from te_rtc.interop import dispatch
from tests.backends import REFERENCES, Torch
from tests.ops import formulas
from tests.ops.arrays import assert_parts, assert_same, normal, parts, scalar

E4M3, E8M0 = "float8_e4m3fn", "float8_e8m0fnu"
SHAPE = (4, 16, 64)
CURRENT = te.Current()


class Array(SimpleNamespace):
    """Stands for an array of ones, which `place` makes in the backend's kind."""

    def __repr__(self):
        return f"{self.dtype}{list(self.shape)}"


def array(*shape, dtype="float32"):
    return Array(shape=shape, dtype=dtype)


def place(backend, value):
    match value:
        case Array():
            return backend.put(np.ones(value.shape, value.dtype))
        case te.Quantized():
            return te.Quantized(*(place(backend, getattr(value, n)) for n in value.__slots__))
        case te.Delayed():
            return replace(value, scale=place(backend, value.scale))
        case tuple():
            return tuple(place(backend, each) for each in value)
    return value


def delayed(*shape, dtype="float32"):
    return te.Delayed(Array(shape=shape, dtype=dtype))


X, DATA, ONE = array(*SHAPE), array(*SHAPE, dtype=E4M3), array(1)
HISTORY, SCALES = array(5, 3), array(3)
Q, MX, BLOCK = te.Quantized, te.MXFP8(), te.Block()

VALID = {
    "quantize": {"x": X, "how": CURRENT, "flatten_axis": 1},
    "quantize_dbias": {"dy": X, "how": CURRENT, "flatten_axis": 1},
    "dequantize": {"q": Q(DATA, ONE)},
    "transpose": {"x": X, "flatten_axis": 1},
    "update_scale": {"history": HISTORY, "scale": SCALES, "margin": 1, "skip_unused": True},
    "activation": {"x": X, "name": "qgelu", "alpha": 1},
    "activation_bwd": {"dy": X, "x": X, "name": "qgelu", "alpha": 1, "dbias": True},
}


def bad_floats(name):
    dtypes = ("int32", "int64", "complex64", "bool", E4M3)
    yield from (({name: array(*SHAPE, dtype=d)}, TypeError, f"dtype of {name} ") for d in dtypes)
    for other in (None, 1.0, [[1.0]], np.float32(1), Q(DATA, ONE)):
        yield {name: other}, TypeError, f"^{name} is of type"


def bad_axes():
    yield from (({"flatten_axis": a}, ValueError, "^flatten_axis") for a in (0, 3, -3))
    for axis in (1.0, True, None, [1], "1", np.float32(1), np.array([1])):
        yield {"flatten_axis": axis}, TypeError, "^flatten_axis"


def bad_quantizers(name):
    yield from (({name: how}, TypeError, f"^{name} is") for how in ("e4m3", te.Current, 1.0, []))
    yield {name: delayed(2)}, ValueError, "^scale has shape"
    yield {name: delayed(0)}, ValueError, "^scale has shape"
    yield {name: delayed(1, dtype="bfloat16")}, TypeError, "dtype of scale"
    yield {name: CURRENT, "out": DATA}, TypeError, "^out is a"
    yield {name: CURRENT, "out": Q(colwise_data=DATA)}, ValueError, "^out has colwise_data"
    yield {name: MX, "out": Q(amax=ONE)}, ValueError, "^out has amax"
    yield {name: CURRENT, "out": Q(amax=0.0)}, TypeError, "amax is of type float"


def bad_activations():
    yield from bad_floats("x")
    yield from bad_quantizers("quantize")
    known = "".join(f"(?=.*'{name}')" for name in [*formulas.PLAIN, *formulas.GATED])
    for name in ("tanh", "GELU", None, ["gelu"], torch.relu):
        yield {"name": name}, ValueError, f"^activation is .*; use one of{known}"
    yield {"name": "qgeglu", "x": array(4, 63)}, ValueError, r"^x has shape.*\[..., 2n\]"
    yield {"name": "qgeglu", "x": array()}, ValueError, "^x has shape"
    yield {"name": "qgeglu", "split_axis": -2}, ValueError, r"^x has shape.*\[..., 2, n\]"
    yield {"split_axis": 0}, ValueError, "^split_axis"
    yield {"split_axis": -1.0}, TypeError, "^split_axis"
    yield {"name": "gelu"}, ValueError, "gelu has no alpha"
    yield {"limit": 7}, ValueError, "qgelu has no limit"
    yield {"name": "clamped_swiglu", "limit": -1}, ValueError, "^limit"
    yield from (({"alpha": a}, ValueError, "^alpha") for a in (np.nan, np.inf, 1e39, 10**400))
    yield from (({"alpha": a}, TypeError, "^alpha") for a in (True, "1", [1], 1j, np.ones(1)))
    yield {"out": Q(DATA)}, ValueError, "^out is given but quantize is None"


BAD = {
    "quantize": [
        *bad_floats("x"),
        *bad_axes(),
        *bad_quantizers("how"),
        ({"noop": True}, TypeError, "^noop is of type bool"),
        ({"noop": array(1, dtype="bool")}, TypeError, "dtype of noop"),
        ({"noop": array(2)}, ValueError, "^noop has shape"),
    ],
    "quantize_dbias": [*bad_floats("dy"), *bad_axes(), *bad_quantizers("how")],
    "dequantize": [
        ({"q": DATA}, TypeError, "^q is a"),
        ({"q": Q()}, ValueError, "^q has no"),
        ({"q": Q(DATA)}, ValueError, "^q has no scale_inv"),
        ({"q": Q(None, ONE, DATA, how=MX)}, ValueError, "^q has no colwise_scale_inv"),
        ({"q": Q(DATA, 1.0)}, TypeError, "^scale_inv is of type float"),
        ({"q": Q(X, ONE)}, TypeError, "dtype of data"),
        ({"q": Q(array(*SHAPE, dtype="uint8"), ONE)}, TypeError, "dtype of data"),
        ({"q": Q(DATA, array(2))}, ValueError, "^scale_inv has shape"),
        ({"q": Q(DATA, array(64, 2, dtype=E8M0))}, TypeError, "dtype of scale_inv"),
        ({"q": Q(DATA, ONE, how="mxfp8")}, TypeError, "^q.how"),
        ({"q": Q(DATA, ONE, flatten_axis=3)}, ValueError, "^flatten_axis"),
        ({"q": Q(DATA, array(64, 2), how=MX)}, TypeError, "dtype of scale_inv"),
        ({"q": Q(DATA, array(64, 3, dtype=E8M0), how=MX)}, ValueError, r"^scale_inv.*\(64, 2\)"),
        ({"q": Q(DATA, array(64, 1), how=BLOCK)}, ValueError, r"^scale_inv.*needs \(1, 64\)"),
        (
            {"q": Q(DATA, array(64, 2, dtype=E8M0), how=te.MXFP8(scales="swizzled"))},
            ValueError,
            r"^scale_inv.*swizzled scales needs \(128, 4\)",
        ),
        (
            {"q": Q(None, None, DATA, array(64, 2, dtype=E8M0), how=MX)},
            ValueError,
            r"^colwise_scale_inv.*needs \(2, 64\)",
        ),
        *(({"dtype": d}, TypeError, "^dtype") for d in ("e4m3", float, None, ["float32"], 4)),
    ],
    "transpose": [
        *bad_axes(),
        ({"x": array(*SHAPE, dtype="complex64")}, TypeError, "dtype of x"),
        ({"x": [[1]]}, TypeError, "^x is of type list"),
    ],
    "update_scale": [
        ({"history": array(5, 3, dtype="bfloat16")}, TypeError, "dtype of history"),
        *(({"history": array(*s)}, ValueError, "^history has") for s in [(), (0, 3), (5, 3, 1)]),
        ({"scale": array(3, dtype="float16")}, TypeError, "dtype of scale"),
        *(({"scale": array(*s)}, ValueError, "^scale has") for s in [(), (5,), (1, 3)]),
        ({"scale": 1.0}, TypeError, "^scale is of type float"),
        *(({"dtype": d}, TypeError, "^dtype") for d in ("float32", None, {})),
        *(({"margin": m}, TypeError, "^margin") for m in (True, "1", [1], None)),
        *(({"margin": m}, ValueError, "^margin") for m in (200, np.nan)),
        *(({"algo": a}, ValueError, "^algo.*'most_recent'") for a in ("mean", max, ["max"])),
        ({"skip_unused": 1}, TypeError, "^skip_unused"),
        *(({"out": out}, TypeError, "^out is a") for out in (HISTORY, (HISTORY,))),
        ({"out": (HISTORY, None)}, TypeError, "scale is of type NoneType"),
    ],
    "activation": [*bad_activations()],
    "activation_bwd": [
        *bad_activations(),
        *bad_floats("dy"),
        ({"dy": array(*SHAPE, dtype="bfloat16")}, TypeError, "dtype of dy"),
        ({"dy": array(64, 64)}, ValueError, "^dy has shape"),
        ({"name": "qgeglu"}, ValueError, r"^dy has shape.*\(4, 16, 32\)"),
        ({"dbias": 1}, TypeError, "^dbias"),
    ],
}


@pytest.fixture
def runs(monkeypatch):
    """Gains an entry whenever a call gets past its checks. The cache of calls starts empty."""
    seen, guard = [], dispatch.refusing_overlap

    def watch(call, runner):
        return guard(call, lambda *args: (seen.append(call), runner(*args)))

    monkeypatch.setattr(dispatch, "refusing_overlap", watch)
    monkeypatch.setattr(dispatch, "_runners", {})
    return seen


@pytest.mark.parametrize("function", VALID)
def test_bad_argument(backend, runs, function):
    def call(changes):
        arguments = VALID[function] | changes
        return getattr(te, function)(**{n: place(backend, v) for n, v in arguments.items()})

    for valid_calls in (0, 1):
        for changes, error, message in BAD[function]:
            with pytest.raises(error, match=message):
                call(changes)
            assert len(runs) == valid_calls, changes
        call({})
        assert len(runs) == valid_calls + 1


@pytest.fixture
def writer(backend):
    if not backend.mutable:
        pytest.skip("JAX arrays cannot be given as out")
    return backend


QUANTIZING = {
    "quantize": lambda x, how, out: te.quantize(x, how, out=out),
    "quantize_dbias": lambda x, how, out: te.quantize_dbias(x, how, out=out).q,
    "activation": lambda x, how, out: te.activation(x, "gelu", quantize=how, out=out),
    "activation_bwd": lambda x, how, out: te.activation_bwd(x, x, "gelu", quantize=how, out=out),
}


@pytest.mark.parametrize("function", QUANTIZING.values(), ids=QUANTIZING)
def test_bad_out_is_left_untouched(writer, backend, runs, function):
    put, x = writer.put, writer.put(normal(32, 64))
    how = te.Delayed(put(scalar(3)), layout="both")
    out = function(put(normal(32, 64, seed=1)), how, None)
    function(put(normal(32, 64, seed=2)), how, out)
    before = parts(writer, out)
    for changes, error, message in [
        ({"data": put(np.ones((32, 64), "float8_e5m2"))}, TypeError, "dtype of out's data"),
        ({"data": put(np.ones((32, 63), E4M3))}, ValueError, "^out's data has shape"),
        ({"data": put(np.ones((64, 32), E4M3).T)}, ValueError, "^out's data has strides"),
        ({"colwise_data": put(np.ones((32, 64), E4M3))}, ValueError, "^out's colwise_data has"),
        ({"scale_inv": put(np.ones(2, "float32"))}, ValueError, "^out's scale_inv has shape"),
        ({"amax": put(np.ones(1, "float16"))}, TypeError, "dtype of out's amax"),
        ({"amax": how.scale}, ValueError, "^out's amax overlaps scale;"),
        ({"scale_inv": how.scale}, ValueError, "^out's scale_inv overlaps scale;"),
        ({"amax": out.scale_inv}, ValueError, "^out's amax overlaps out's scale_inv"),
        ({"colwise_data": out.data.reshape(64, 32)}, ValueError, "overlaps out's data"),
    ]:
        with pytest.raises(error, match=message):
            function(x, how, replace(out, **changes))
    assert len(runs) == 2
    assert_parts(writer, out, before)
    assert writer.get(how.scale) == 3


def test_out_may_lie_between_the_inputs_rows_but_not_on_them(writer, backend):
    values = normal(8, 32, dtype="float32")
    memory = writer.put(values)
    x, expected = memory[:, :16], parts(REFERENCES[0], te.quantize(values[:, :16], CURRENT))
    assert_parts(writer, te.quantize(x, CURRENT, out=Q(amax=memory[3, 16:17])), expected)
    for row, col in (0, 0), (3, 12), (7, 15):
        with pytest.raises(ValueError, match=r"^out's amax overlaps x;"):
            te.quantize(x, CURRENT, out=Q(amax=memory[row, col : col + 1]))
    assert_same(writer.get(memory)[:, :16], values[:, :16])


def test_overlap_with_a_reversed_input():
    memory = np.ones(16, "float32")
    with pytest.raises(ValueError, match="overlaps x"):
        te.quantize(memory[:7:-1], CURRENT, out=Q(amax=memory[8:9]))
    assert te.quantize(memory[:7:-1], CURRENT, out=Q(amax=memory[7:8])).amax == 1


def test_update_scale_works_in_place_only_exactly(writer, backend, runs):
    values = np.abs(normal(12, 4, dtype="float32"))
    memory = writer.put(values)
    history, scale = memory[:4], memory[8]
    te.update_scale(history, scale, out=(history, scale))
    te.update_scale(history, scale, out=(memory[4:8], memory[9]))
    before = writer.get(memory)
    assert_same(before[:4], te.update_scale(values[:4], values[8]).history)
    for given, out, error, message in [
        (history, (memory[1:5], scale), ValueError, "^out's new_history overlaps history"),
        (history.T, (history, scale), ValueError, "^out's new_history overlaps history"),
        (history, (history, memory[0]), ValueError, "^out's new_scale overlaps history"),
        (history, (memory[8:], memory[4]), ValueError, "^out's new_history overlaps scale"),
        (history, (scale, history), ValueError, "^out's new_(history|scale) has shape"),
        (history, (history, writer.put(normal(4))), TypeError, "dtype of out's new_scale"),
    ]:
        with pytest.raises(error, match=message):
            te.update_scale(given, scale, out=out)
    assert len(runs) == 3  # with the reference's
    assert_same(writer.get(memory), before)


def test_noop_cannot_relabel_out(writer, backend, runs):
    x, noop = writer.put(normal(4, 8, 32)), writer.put(scalar(1))
    out = te.quantize(x, CURRENT)
    for how, axis, message in [
        (te.Current(power_of_two=True), -1, "^how is .* but out.how is"),
        (te.Delayed(writer.put(scalar(3))), -1, "^how is .* but out.how is"),
        (CURRENT, 1, "^flatten_axis is 1 but out.flatten_axis is -1"),
    ]:
        with pytest.raises(ValueError, match=message):
            te.quantize(x, how, flatten_axis=axis, noop=noop, out=out)
    assert (len(runs), out.how, out.flatten_axis) == (1, CURRENT, -1)
    assert te.quantize(x, te.Current(), noop=noop, out=out) is out
    assert te.quantize(x, CURRENT, flatten_axis=1, out=out).flatten_axis == 1
    out.how = None
    assert te.quantize(x, CURRENT, noop=noop, out=out).how is CURRENT


def test_read_only_out():
    x = normal(8, 16)
    out = te.quantize(x, CURRENT, out=te.quantize(x, CURRENT))
    out.data.flags.writeable = False
    with pytest.raises(ValueError, match=r"^out's data is read-only"):
        te.quantize(x, CURRENT, out=out)


@pytest.mark.parametrize("function", [name for name in VALID if name != "transpose"])
def test_every_array_must_be_on_the_first_ones_device(backend, runs, function):
    """With all arrays in host memory, it is their kinds that differ."""
    other = REFERENCES[backend.library == "numpy"]
    error, message = (ValueError, "one device") if backend.runs_kernels else (TypeError, "one kind")
    mixed = {
        "quantize": [{"how": delayed(1)}, {"noop": ONE}, {"out": Q(DATA)}],
        "quantize_dbias": [{"how": delayed(1)}, {"out": Q(amax=ONE)}],
        "dequantize": [{"q": Q(place(backend, DATA), ONE)}],
        "update_scale": [{"scale": SCALES}, {"out": (HISTORY, SCALES)}],
        "activation": [{"quantize": delayed(1)}],
        "activation_bwd": [{"x": X}, {"quantize": delayed(1)}],
    }[function]
    valid = {name: place(backend, value) for name, value in VALID[function].items()}
    getattr(te, function)(**valid)
    for changes in mixed:
        with pytest.raises(error, match=message):
            getattr(te, function)(**valid | {n: place(other, v) for n, v in changes.items()})
    assert len(runs) == 1


def freed(x):
    x = x.clone()
    x.untyped_storage().resize_(0)
    return x


ODD_TENSORS = {
    "sparse": (torch.Tensor.to_sparse, TypeError, "sparse_coo"),
    "csr": (torch.Tensor.to_sparse_csr, TypeError, "sparse_csr"),
    "nested": (lambda x: torch.nested.nested_tensor([x, x[1:]]), TypeError, "no strided memory"),
    "jagged": (lambda x: torch.nested.nested_tensor([x], layout=torch.jagged), TypeError, "jagged"),
    "meta": (lambda x: x.to("meta"), ValueError, "on meta"),
    "fake": (lambda x: FakeTensorMode().from_tensor(x), TypeError, "FakeTensor"),
    "freed": (freed, TypeError, "no strided memory"),
    "negated": (torch._neg_view, ValueError, "resolve_neg"),
}
on_each_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)


def ones_on(device):
    if device == "cuda" and (reason := Torch("torch", on_gpu=True).missing()):
        pytest.skip(reason)
    return torch.ones(8, 16, device=device)


@on_each_device
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("make", "error", "message"), ODD_TENSORS.values(), ids=ODD_TENSORS)
def test_tensor_whose_memory_does_not_hold_its_values(runs, device, make, error, message):
    x = ones_on(device)
    te.quantize(x, CURRENT)
    with pytest.raises(error, match=f"^x is .*{message}"):
        te.quantize(make(x), CURRENT)
    assert len(runs) == 1


@on_each_device
def test_a_parameter_is_read_and_results_are_detached(device):
    y = te.activation(torch.nn.Parameter(3 * ones_on(device)), "srelu")
    assert (y == 9).all()
    assert not y.requires_grad


def writes(x):
    """Pairs of an array in `out` and a call that writes it."""
    for function in QUANTIZING.values():
        out = function(x, CURRENT, None)
        for part in (out.data, out.scale_inv, out.amax):
            yield part, partial(function, x, CURRENT, out)
    state = x.clone(), x[0].clone()
    yield from ((part, partial(te.update_scale, *state, out=state)) for part in state)


@on_each_device
def test_autograd_notices_a_write_through_out(device):
    class Save(torch.autograd.Function):
        @staticmethod
        def forward(ctx, weight, saved):
            ctx.save_for_backward(saved)
            return weight.sum()

        @staticmethod
        def backward(ctx, gradient):
            return ctx.saved_tensors[0].float().sum(), None

    x = ones_on(device)
    weight = torch.ones((), device=device, requires_grad=True)
    for written, write in writes(x):
        spoilt, intact = Save.apply(weight, written), Save.apply(weight, x)
        write()
        intact.backward()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            spoilt.backward()


@on_each_device
@pytest.mark.parametrize("inside", [True, False])
def test_out_may_be_an_inference_tensor(device, inside):
    x = ones_on(device)
    with torch.inference_mode():
        out = te.quantize(x, CURRENT)
    assert out.amax.is_inference()
    with torch.inference_mode(inside):
        te.quantize(2 * x, CURRENT, out=out)
    assert out.amax.item() == 2


@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
def test_the_advice_for_float64_works(kind):
    x = np.ones((8, 16))
    with pytest.raises(TypeError, match=r"^the dtype of x is float64.*such as float32") as error:
        te.quantize(kind(x), CURRENT)
    assert "int32" not in str(error.value)
    assert te.quantize(kind(x.astype("float32")), CURRENT).amax == 1


@pytest.mark.parametrize(
    "make",
    [
        lambda x: np.ma.masked_greater(x, 0),
        lambda x: x.astype(x.dtype.newbyteorder()),
        lambda x: x.astype("float64"),
        lambda x: x.astype(object),
    ],
    ids=["masked", "byte-swapped", "float64", "object"],
)
def test_numpy_array_that_would_be_misread(runs, make):
    x = normal(8, 16, dtype="float32")
    te.quantize(x, CURRENT)
    with pytest.raises(TypeError, match=r"\bx is"):
        te.quantize(make(x), CURRENT)
    assert len(runs) == 1


def test_options_may_be_numpy_scalars_or_string_enums():
    state = np.ones((2, 3), "float32"), np.ones(3, "float32")
    options = {"margin": np.uint8(1), "algo": np.str_("max"), "skip_unused": np.True_}
    assert te.update_scale(*state, **options).scale.tolist() == [224] * 3
    x = normal(*SHAPE)
    assert te.transpose(x, flatten_axis=np.int8(1)).shape == (16, 64, 4)
    name = enum.StrEnum("Name", ["qgelu"]).qgelu
    assert_same(te.activation(x, name, alpha=np.float32(2)), te.activation(x, "qgelu", alpha=2))
