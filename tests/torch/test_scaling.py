"""Delayed scaling: when scales change, and how they are stored."""

import copy
import io
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

import te_rtc.torch as tet
from tests.interop.cases import run_python
from tests.torch.steps import (
    CURRENT,
    DELAYED,
    WIDTH,
    assert_identical,
    batch,
    every_recipe,
    small_model,
    train,
)

# Version 1 of a Linear with a history of 2: the header, then scale, amax and history of each role.
VERSION_1 = [1, 2, 2, 0x42E00000, 0, 0, 0x40800000, 0x46E00000, 0, 0, 0x40000000]


def scales(layer):
    return [scale.scale.item() for scale in layer.fp8_state.scales.values()]


def run(layer, x, dy):
    """Both passes, with these amaxes."""
    y = layer(torch.full((3, 8), float(x)))
    y.backward(torch.full_like(y, dy))


def delayed(**options):
    return tet.Linear(8, 8, recipe=tet.DelayedScaling(**options))


def test_each_step_updates_the_scales_from_all_its_passes(device):
    layer = delayed(amax_history_len=2, margin=1)
    optimizer, seen = torch.optim.SGD(layer.parameters(), 0), []
    for step in ([(4, -1), (-2, 2)], [(1, 1)], [], [(1, 1)]):
        for amaxes in step:
            run(layer, *amaxes)
        seen.append(scales(layer))
        optimizer.step()
    expected = [[1, 1], *[[224 / 4, 28672 / 2]] * 3, [224, 28672]]
    assert [*seen, scales(layer)] == expected


def test_an_optimizer_updates_its_own_layers_and_frozen_ones():
    own, other, frozen = delayed(), delayed(), delayed().requires_grad_(False)
    for layer in (own, other, frozen):
        layer(torch.full((3, 8), 2.0))
    torch.optim.SGD(own.parameters(), 0).step()
    assert [scales(layer)[0] for layer in (own, other, frozen)] == [224, 1, 224]
    tet.update_scales(other)
    assert scales(other)[0] == 224


def test_evaluation_leaves_no_trace():
    layer = delayed().eval()
    layer.load_state_dict(before := layer.state_dict())
    with torch.inference_mode(), pytest.warns(UserWarning, match="scales are still 1"):
        layer(torch.ones(3, 8))
    assert_identical(layer.state_dict(), before)


@pytest.mark.filterwarnings("error")
def test_updated_or_loaded_scales_are_evaluated_with_no_warning():
    layer, loaded, x = delayed(), delayed(), torch.full((3, 8), 4000.0)
    layer(x)
    tet.update_scales(layer)
    loaded.load_state_dict(layer.state_dict())
    with torch.no_grad():
        assert_identical(loaded.eval()(x), layer.eval()(x))


def test_a_step_may_come_between_the_passes():
    layer = delayed()
    y = layer(torch.ones(3, 8))
    tet.update_scales(layer)
    y.sum().backward()
    assert_identical(layer.weight.grad, torch.full((8, 8), 3.0))


def test_scales_that_nothing_updates_are_reported():
    layer, x = delayed(), torch.ones(1, 8)
    with pytest.warns(UserWarning, match="call te_rtc.torch.update_scales"):
        [layer(x) for _ in range(256)]


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))]
)
def test_copies_have_scales_of_their_own(duplicate):
    layer = delayed()
    twin = duplicate(layer)
    run(twin, 2, 2)
    torch.optim.SGD([*layer.parameters(), *twin.parameters()], 0).step()
    assert (scales(layer), scales(twin)) == ([1, 1], [224, 28672])


def test_scales_follow_the_device_and_stay_float32(device):
    with torch.device("cpu"):
        layer = delayed()
        run(layer, 3, 1)
    tet.update_scales(layer)
    stored = layer.state_dict()["fp8_state"]
    assert_identical(layer.to(device, torch.bfloat16).state_dict()["fp8_state"], stored.to(device))


def test_the_recipe_can_be_changed():
    layer = tet.Linear(8, 8)
    for recipe, has_state in (DELAYED, True), (None, False):
        layer.recipe = recipe
        assert ("fp8_state" in layer.state_dict()) == has_state
    x = torch.randn(3, 8)
    torch.testing.assert_close(layer(x), x @ layer.weight.T)


def test_a_new_recipe_reaches_every_part():
    layer = tet.TransformerLayer(16, 16, 2)
    tet.set_recipe(layer, DELAYED)
    assert sum(key.endswith("fp8_state") for key in layer.state_dict()) == 3


def stored(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@every_recipe
def test_training_resumes_bit_for_bit(recipe, device):
    model, resumed = small_model(recipe), small_model(recipe)
    optimizer, later = (torch.optim.Adam(each.parameters(), 0.01) for each in (model, resumed))
    train(model, optimizer, range(5))
    model(batch(50) * 9)  # an amax that no update has taken yet
    resumed.load_state_dict(stored(model.state_dict()))
    later.load_state_dict(stored(optimizer.state_dict()))
    train(model, optimizer, range(5, 8))
    train(resumed, later, range(5, 8))
    assert_identical(resumed.state_dict(), model.state_dict())


def test_training_resumes_in_a_new_process(tmp_path):
    model, path = trained_model(), str(tmp_path / "checkpoint")
    torch.save(model.state_dict(), path)
    run_python(f"""
import torch
from tests.torch.steps import DELAYED, small_model, train
model = small_model(DELAYED)
model.load_state_dict(torch.load({path!r}))
train(model, torch.optim.SGD(model.parameters(), 0.1), range(2, 5))
torch.save(model.state_dict(), {path!r})
""")
    train(model, torch.optim.SGD(model.parameters(), 0.1), range(2, 5))
    assert_identical(torch.load(path), model.state_dict())


def test_version_1_is_written_and_read():
    layer, fresh = delayed(amax_history_len=2), delayed(amax_history_len=2)
    run(layer, 4, 2)
    tet.update_scales(layer)
    assert layer.state_dict()["fp8_state"].tolist() == VERSION_1
    fresh.load_state_dict({"fp8_state": torch.tensor(VERSION_1, dtype=torch.int32)}, strict=False)
    assert scales(fresh) == [448 / 4, 57344 / 2]


@pytest.mark.parametrize("recipe", [DELAYED, CURRENT], ids=["delayed", "current"])
def test_plain_checkpoints_and_transformer_engines_load(recipe):
    plain, layer = nn.Linear(8, 8).state_dict(), tet.Linear(8, 8, recipe=recipe)
    layer.load_state_dict(plain)
    layer.load_state_dict(plain | {"_extra_state": torch.zeros(5, dtype=torch.uint8)})
    layer.load_state_dict(
        plain | {"fp8_state": tet.Linear(8, 8, recipe=DELAYED).state_dict()["fp8_state"]}
    )
    assert_identical(dict(layer.named_parameters()), plain)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda state: state.index_fill(0, torch.tensor(0), 2),
            "version 2, and this te_rtc reads 1",
        ),
        (lambda state: state[:0], "version None"),
        (lambda state: state[:-1], "has 14 words, .* this layer needs 15"),
        (lambda state: state.float(), r"is torch.float32 \[15\]; use the int32 vector"),
        (lambda _: delayed().state_dict()["fp8_state"], r"= \[2, 1024\]; .* for \[2, 4\]"),
    ],
)
def test_bad_state_is_refused_before_anything_changes(damage, message):
    model, other = (nn.ModuleDict({"outer": small_model(DELAYED)}) for _ in range(2))
    before, state = copy.deepcopy(model.state_dict()), other.state_dict()
    state["outer.0.bias"] += 1
    state["outer.2.fp8_state"] = damage(state["outer.2.fp8_state"])
    with pytest.raises(ValueError, match=f"^outer.2.fp8_state .*{message}"):
        model.load_state_dict(state)
    assert_identical(model.state_dict(), before)


def trained_model():
    model = small_model(DELAYED)
    train(model, torch.optim.SGD(model.parameters(), 0.1), range(2))
    return model


def test_a_model_on_the_meta_device_takes_the_state_by_assignment():
    model = trained_model()
    with torch.device("meta"):
        empty = small_model(DELAYED)
    empty.load_state_dict(model.state_dict(), assign=True)
    assert_identical(empty.state_dict(), model.state_dict())
    assert empty(batch(0)).shape == (24, WIDTH)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_distributed_checkpoints_hold_the_state(tmp_path):
    model, fresh = trained_model(), small_model(DELAYED)
    dcp.save(get_model_state_dict(model), checkpoint_id=tmp_path)
    dcp.load(state := get_model_state_dict(fresh), checkpoint_id=tmp_path)
    set_model_state_dict(fresh, state)
    assert_identical(fresh.state_dict(), model.state_dict())
