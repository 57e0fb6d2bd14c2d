"""Weights that are stored quantized: what they compute, and how other code sees them."""

import copy
import io
import pickle
import weakref

import pytest
import torch
from torch import nn

import te_rtc.torch as tet
from te_rtc.torch.frozen import FrozenWeight
from tests.torch.steps import RECIPES, assert_identical
from tests.torch.toy_models import Mlp, block, converted, error, passes

BLOCKS = RECIPES["block"]
KINDS = [("fp8", RECIPES["current"]), ("fp8", BLOCKS), ("nvfp4", None)]
every_kind = pytest.mark.parametrize(("frozen", "recipe"), KINDS, ids=["tensor", "block", "nvfp4"])


def frozen_block(frozen="fp8", recipe=RECIPES["current"], seed=0):
    torch.manual_seed(seed)
    return converted(block().bfloat16().requires_grad_(False), recipe, frozen=frozen)[0]


def stored(model):
    """The bytes that hold its frozen weights."""
    weights = (p for p in model.parameters() if isinstance(p, FrozenWeight))
    tensors = (x for weight in weights for x in weight.parts[1:4] if x is not None)
    return [x.flatten().view(torch.uint8).clone() for x in tensors]


def inputs(width=32):
    return torch.randn(24, width, generator=torch.Generator("cpu").manual_seed(1), device="cpu").to(
        torch.empty(0).device, torch.bfloat16
    )


def wide_mlp(inner):
    mlp = Mlp()
    mlp.up, mlp.gate, mlp.down = nn.Linear(160, inner), nn.Linear(160, inner), nn.Linear(inner, 160)
    mlp.gate.weight.data *= 5  # so that the two parts' scales differ
    return mlp.bfloat16().requires_grad_(False)


@pytest.mark.parametrize("recipe", [*RECIPES.values(), None], ids=[*RECIPES, "none"])
@pytest.mark.parametrize("frozen", ["fp8", "nvfp4"])
@pytest.mark.parametrize("inner", [128, 144], ids=["whole blocks", "ragged"])
def test_it_computes_as_the_dequantized_weights_do(device, recipe, frozen, inner):
    model, report = converted(plain := wide_mlp(inner), recipe, frozen=frozen)
    assert set(report.frozen.values()) == {f"stored in {frozen.upper()}"}
    assert error(model.up.weight, plain.up.weight) < (0.04 if frozen == "fp8" else 0.12)
    before = stored(model)
    plain.load_state_dict(model.state_dict(), strict=False)
    for got, exact in zip(
        passes(model, inputs(160)), passes(plain.float(), inputs(160).float()), strict=True
    ):
        assert error(got, exact) < (0.11 if recipe else 0.01)
    assert_identical(stored(model), before)


@pytest.mark.parametrize("recipe", [RECIPES["current"], RECIPES["delayed"], BLOCKS], ids=str)
def test_fp8_storage_changes_no_bit_of_a_lone_layer(device, recipe):
    recipe = tet.Float8BlockScaling(use_f32_scales=True) if recipe is BLOCKS else recipe
    layer = nn.Linear(160, 272).bfloat16().requires_grad_(False)
    got, expected = (converted(layer, recipe, frozen=x)[0] for x in ("fp8", None))
    assert_identical(passes(got, inputs(160)), passes(expected, inputs(160)))


@pytest.mark.parametrize(
    ("frozen", "recipe", "share"), [(*k, s) for k, s in zip(KINDS, (0.52, 0.52, 0.3), strict=True)]
)
def test_the_original_is_freed_even_if_an_optimizer_has_it(frozen, recipe, share):
    layer = nn.Linear(256, 256).bfloat16()
    optimizer, weight = tet.optim.AdamW(layer.parameters()), layer.weight.requires_grad_(False)
    original = weakref.ref(weight.untyped_storage())
    tet.convert(layer, recipe, frozen=frozen)
    assert original() is None
    assert layer.weight is weight
    assert sum(map(len, stored(layer))) <= share * 2 * 256 * 256
    before, bias = stored(layer), layer.bias.clone()
    layer(inputs(256)).sum().backward()
    optimizer.step()
    assert_identical(stored(layer), before)
    assert not torch.equal(layer.bias, bias)


def test_parts_that_train_beside_parts_that_do_not(device):
    plain = wide_mlp(128)
    plain.up.requires_grad_(True)
    model, report = converted(plain, None, frozen="fp8")
    assert list(report.frozen) == ["gate.weight", "down.weight"]
    plain.load_state_dict(model.state_dict())
    for got, expected in zip(passes(model, inputs(160)), passes(plain, inputs(160)), strict=True):
        assert got.dtype == expected.dtype
        assert error(got, expected) < 0.01


def test_it_cannot_be_made_trainable():
    model = frozen_block()
    with pytest.raises(RuntimeError, match="stored quantized and cannot train"):
        model.requires_grad_(True)
    with pytest.raises(RuntimeError, match="stored quantized and cannot train"):
        model[0].weight.requires_grad = True


def test_what_cannot_be_stored_is_refused_or_reported():
    model = nn.Sequential(nn.Linear(40, 32), nn.Linear(32, 32))
    with pytest.raises(ValueError, match="frozen is 'int8'"):
        tet.convert(model, frozen="int8")
    with pytest.raises(ValueError, match=r"requires a gradient; first call model.requires_grad_"):
        tet.convert(model, frozen="fp8")
    model[0].requires_grad_(False)
    with pytest.raises(ValueError, match=r"0.weight has 40 columns"):
        tet.convert(model, frozen="nvfp4")
    assert type(model[0]) is nn.Linear
    report = tet.convert(model.requires_grad_(False), frozen="nvfp4")
    assert "40 columns" in report.frozen["0.weight"]
    assert report.frozen["1.weight"] == "stored in NVFP4"


@every_kind
def test_copies_moves_and_checkpoints_keep_its_bytes(device, frozen, recipe):
    def reloaded(item, **options):
        torch.save(item, file := io.BytesIO())
        return torch.load(io.BytesIO(file.getvalue()), **options)

    def loading(state, target=None, **options):
        target = target or frozen_block(frozen, recipe, seed=1)
        target.load_state_dict(state, **options)
        return target

    def on_meta():
        with torch.device("meta"):
            return frozen_block(frozen, recipe)

    model = frozen_block(frozen, recipe)
    torch.manual_seed(0)
    original, expected = block().bfloat16().state_dict(), passes(model, inputs())
    for twin in (
        copy.deepcopy(model),
        copy.deepcopy(model).cpu().float().to(device, torch.bfloat16),
        pickle.loads(pickle.dumps(model)),
        reloaded(model, weights_only=False),
        loading(reloaded(model.state_dict(), map_location="cpu")),
        loading(original),
        loading(original, on_meta(), assign=True),
        loading(original, on_meta().to_empty(device=device)),
        loading({name: x * 1 for name, x in model.state_dict().items()}),
    ):
        assert_identical(stored(twin), stored(model))
        assert_identical(passes(twin, inputs()), expected)
        assert all(isinstance(p, nn.Parameter) for p in twin.parameters())


def test_safetensors_gets_its_values(tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    model = frozen_block()
    safetensors.save_model(model, tmp_path / "model")
    safetensors.save_file(model.state_dict(), tmp_path / "state")
    for name in "model", "state":
        safetensors.load_model(twin := frozen_block(seed=1), tmp_path / name)
        assert_identical(stored(twin), stored(model))


@pytest.mark.filterwarnings("ignore:a weight that was stored quantized")
def test_inference_mode_and_swapping_data_leave_it_usable():
    model = frozen_block(recipe=None)
    weight, expected = model[0].weight, passes(model, inputs())
    with torch.inference_mode():
        assert torch.equal(model.state_dict()["0.weight"].t()[:3], weight.dequantize().t()[:3])
        assert weight.to(torch.float32).storage_name == "block"
        weight.data += 0
    old = weight.data
    weight.data = torch.rand_like(weight.dequantize())
    with torch.inference_mode():
        weight.data += 0.01
    assert error(passes(model, inputs())[1], expected[1]) > 0.5
    weight.data = old
    assert_identical(passes(model, inputs()), expected)


def test_it_compiles_and_then_still_moves():
    torch.compiler.reset()
    model = frozen_block()
    expected = passes(model, inputs())
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert_identical(passes(compiled, inputs()), expected)
    assert model.to("cpu").float()[0].weight.dtype == torch.float32
    assert_identical(passes(model.bfloat16(), inputs()), expected)


def test_a_later_version_is_refused():
    restore, (_, *rest) = frozen_block()[0].weight.__reduce_ex__(2)
    with pytest.raises(ValueError, match="has version 2"):
        restore(2, *rest)


WRITES = {
    "add": lambda weight, delta: setattr(weight, "data", weight.data.__iadd__(delta)),
    "copy": lambda weight, delta: weight.data.copy_(weight + delta),
    "data": lambda weight, delta: setattr(weight, "data", weight + delta),
    "index": lambda weight, delta: weight.__setitem__(slice(None), weight + delta),
    "out": lambda weight, delta: torch.add(weight, delta, out=weight),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write_thaws_it_and_is_not_rounded(device, write):
    model = frozen_block(recipe=None)
    weight = model[2].up.weight
    plain, delta = block().bfloat16(), 0.01 * torch.randn_like(weight) * weight.abs().mean()
    plain.load_state_dict(model.state_dict())
    plain[2].up.weight.data += delta
    with pytest.warns(UserWarning, match="takes its full size again"):
        write(weight, delta)
    assert torch.equal(model[2].up.weight, plain[2].up.weight)
    assert error(model(inputs()), plain(inputs())) < 0.01


def test_a_write_that_it_can_hold_keeps_it_quantized_and_one_to_a_view_is_refused(recwarn):
    model, other = frozen_block(), frozen_block(seed=1)[0].weight
    weight = model[0].weight
    weight.copy_(other.dequantize())
    assert (weight.storage_name, len(recwarn)) == ("tensor", 0)
    for view in weight.T, weight[:4], weight[0], weight.view(-1), weight.detach():
        with pytest.raises(RuntimeError, match="write to the whole parameter"):
            view.add_(0.001)
    assert torch.equal(weight, other)
    assert torch.equal(weight.T[1:3], other.dequantize().T[1:3])


@every_kind
@pytest.mark.filterwarnings("ignore:a weight that was stored quantized")
@pytest.mark.parametrize("reloaded", [False, True])
def test_a_small_change_survives_being_stored_again(frozen, recipe, reloaded):
    layer = nn.Linear(256, 256).requires_grad_(False)
    tet.convert(layer, recipe, frozen=frozen)
    before = layer.weight.dequantize()
    delta = 0.01 * before.abs() * torch.randn_like(before).sign() * (before.abs() < 0.04)
    layer.weight.add_(delta)
    x = torch.eye(256)
    assert error((layer(x) - layer.bias).T - before, delta) < 0.01
    if reloaded:
        state, layer = layer.state_dict(), nn.Linear(256, 256).requires_grad_(False)
        layer.load_state_dict(state)
    tet.convert(layer, recipe, frozen=frozen)
    assert layer.weight.storage_name
    kept = ((layer.weight - before) * delta).sum() / delta.square().sum()
    assert kept == pytest.approx(1, abs=0.15)


@every_kind
def test_a_weight_that_is_not_finite_stays_so(frozen, recipe):
    layer = nn.Linear(32, 32).bfloat16().requires_grad_(False)
    layer.weight[3, 4] = torch.inf
    assert not converted(layer, recipe, frozen=frozen)[0](inputs()).isfinite().all()


@pytest.mark.parametrize(
    "recipe",
    [RECIPES["current"], tet.Float8RowwiseScaling(), tet.Float8BlockScaling(use_f32_scales=True)],
    ids=["tensor", "row", "block"],
)
@pytest.mark.filterwarnings("error")
def test_convert_warns_if_its_casts_would_round_a_merged_update_away(device, recipe):
    original = nn.Linear(256, 256).bfloat16().requires_grad_(False)
    nn.init.normal_(original.weight, std=0.02)
    converted(original, recipe)
    stored_once = tet.unconvert(converted(original, recipe, frozen="fp8")[0])
    converted(stored_once, recipe)
    stored_once.weight += 2e-4 * torch.randn_like(original.weight)
    with pytest.warns(UserWarning, match="would round most of that update away"):
        converted(stored_once, recipe)
    converted(stored_once, recipe, frozen="fp8")
    converted(stored_once, None)


@pytest.mark.parametrize("recipe", [tet.Float8BlockScaling(), tet.MXFP8BlockScaling()], ids=repr)
@pytest.mark.filterwarnings("error")
def test_a_scale_that_is_nearly_a_power_of_two_is_no_update(recipe):
    layer = nn.Linear(128, 128).bfloat16().requires_grad_(False)
    stored = (100 * torch.randn(128, 128)).clamp(-440, 440).to(torch.float8_e4m3fn).float()
    for percent in range(-12, 13):
        layer.weight.copy_(stored * 2**-12 * (1 + percent / 100))
        assert tet.convert(copy.deepcopy(layer), recipe).converted


@pytest.mark.filterwarnings("error")
def test_an_update_to_a_transposed_weight_is_lost_only_if_each_output_had_its_own_scale():
    layer = pytest.importorskip("transformers.pytorch_utils").Conv1D(256, 256).requires_grad_(False)
    recipe, values = tet.Float8RowwiseScaling(), 0.02 * torch.randn(256, 256)
    scales = values.abs().amax(1, keepdim=True) / 448
    merged = (values / scales).to(torch.float8_e4m3fn).float() * scales + 1e-4 * torch.randn(256)
    layer.weight.copy_(merged)
    converted(layer, recipe)
    layer.weight.copy_(merged.T)
    with pytest.warns(UserWarning, match="would round most of that update away"):
        converted(layer, recipe)
