"""A warm pass is replayed, and computes what the first did."""

import weakref
from unittest import mock

import pytest
import torch

import te_rtc as te
import te_rtc.torch as tet
from te_rtc.interop import dispatch
from te_rtc.torch.tape import replayed
from tests.torch.steps import assert_identical, batch, every_recipe, passes, small_model


@every_recipe
def test_a_replay_on_new_data_equals_a_first_run(recipe, device):
    def run(step):
        return passes(lambda: model(batch(step)), *model.parameters())

    model = small_model(recipe)
    run(0)
    with mock.patch.object(dispatch, "find", side_effect=AssertionError("not replayed")):
        replay = run(1)
    dispatch.prepared.clear()
    assert_identical(replay, run(1))


@pytest.mark.parametrize("same_first", [False, True])
def test_one_tensor_under_two_names(same_first, device):
    x, other, gamma = batch(0), batch(1), batch(2)[0]
    dispatch.prepared.clear()
    for residual in (x, other, x) if same_first else (other, x, other):
        _, summed = tet.functional.rmsnorm(x, gamma, residual=residual)
        assert_identical(summed, x + residual)


def test_what_pytorch_computes_within_a_pass_is_computed_anew(device):
    layer = tet.Linear(64, 8, recipe=None)
    for step in range(3):
        dy = batch(step)[:, :8]
        (dbias,) = torch.autograd.grad(layer(batch(0)), layer.bias, dy)
        assert_identical(dbias, dy.sum(0))


def test_a_new_layout_is_not_replayed(device):
    square = batch(0)[:, :24].contiguous()
    for x in square, square.T, square[:1].expand(24, 24):
        assert_identical(tet.functional.transpose(x), x.T)


def test_a_result_is_freed_after_its_last_reader(device, monkeypatch):
    def chain(arrays):
        return ({"y": te.transpose(te.transpose(te.transpose(arrays["x"])))},)

    def watched(call, runner):
        def run(arrays, addresses):
            alive.append(sum(each() is not None for each in made))
            runner(arrays, addresses)
            made.append(weakref.ref(arrays["xt"]))

        return run

    monkeypatch.setattr(dispatch, "refusing_overlap", watched)
    monkeypatch.setattr(dispatch, "prepared", {})
    for _ in "recorded", "replayed":
        made, alive = [], []
        replayed(chain, chain, {"x": batch(0)})
        assert alive == [0, 1, 1]
        assert not any(each() is not None for each in made)
