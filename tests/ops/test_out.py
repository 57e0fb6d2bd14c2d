"""`out=` is checked before anything is written, and autograd notices what is."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

import te_rtc as te
from tests.backends import REFERENCES
from tests.ops.arguments import CURRENT, E4M3, on_each_device, ones_on
from tests.ops.arrays import assert_parts, assert_same, normal, parts, scalar

pytestmark = pytest.mark.every_kind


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
    assert_parts(writer, te.quantize(x, CURRENT, out=te.Quantized(amax=memory[3, 16:17])), expected)
    for row, col in (0, 0), (3, 12), (7, 15):
        with pytest.raises(ValueError, match=r"^out's amax overlaps x;"):
            te.quantize(x, CURRENT, out=te.Quantized(amax=memory[row, col : col + 1]))
    assert_same(writer.get(memory)[:, :16], values[:, :16])


def test_overlap_with_a_reversed_input():
    memory = np.ones(16, "float32")
    with pytest.raises(ValueError, match="overlaps x"):
        te.quantize(memory[:7:-1], CURRENT, out=te.Quantized(amax=memory[8:9]))
    assert te.quantize(memory[:7:-1], CURRENT, out=te.Quantized(amax=memory[7:8])).amax == 1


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
