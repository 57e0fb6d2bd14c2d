"""What `convert` changes, what it leaves, and what must go on working afterwards."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune

import te_rtc.torch as tet
from te_rtc.training import dense

WIDTH = 32
RECIPES = "DelayedScaling", "Float8CurrentScaling", "Float8BlockScaling", "MXFP8BlockScaling"


class Norm(nn.Module):
    def __init__(self, formula=lambda norm, x: (norm.unit(x) * norm.weight).type_as(x)):
        super().__init__()
        self.weight, self.formula = nn.Parameter(torch.rand(WIDTH) + 0.5), formula

    def unit(self, x):
        return x.float() * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 0.25)

    def forward(self, x):
        return self.formula(self, x)


class Mlp(nn.Module):
    def __init__(self, act=None):
        super().__init__()
        self.up, self.gate = nn.Linear(WIDTH, 48), nn.Linear(WIDTH, 48)
        self.down, self.act = nn.Linear(48, WIDTH), act or nn.SiLU()

    def forward(self, hidden):
        return self.down(self.up(hidden) * self.act(self.gate(hidden)))


def block():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(inplace=True), Mlp())


@pytest.fixture
def x():
    torch.manual_seed(0)
    return 3 * torch.randn(3, 7, WIDTH)


def error(got, expected):
    return float((got - expected).detach().norm() / expected.detach().norm())


def passes(model, x):
    """The result, and every gradient."""
    x = x.clone().requires_grad_()
    y = model(x)
    wanted = [x, *(parameter for parameter in model.parameters() if parameter.requires_grad)]
    return [y, *torch.autograd.grad(y.square().sum(), wanted)]


def converted(model, *args, **options):
    twin = copy.deepcopy(model)
    return twin, tet.convert(twin, *args, **options)


def without_fp8(model):
    tet.set_recipe(model, None)
    return model


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_model_computes_the_same_but_for_rounding(x, recipe):
    plain = nn.Sequential(Norm(), nn.Linear(WIDTH, WIDTH), Mlp())
    model, _ = converted(plain, getattr(tet, recipe)())
    errors = list(map(error, passes(model, x), passes(plain, x)))
    assert 1e-3 < errors[0] < 0.1
    assert max(errors) < 0.2
    torch.testing.assert_close(
        passes(without_fp8(model), x), passes(plain, x), atol=1e-4, rtol=1e-4
    )


def test_the_report(x):
    model = nn.Sequential(block(), block(), Norm(), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2))
    assert str(tet.convert(model, skip="1.0")).splitlines() == [
        "Converted: 10",
        "  0.0: FP8",
        "  *.*.up (2): FP8",
        "  *.*.gate (2): FP8",
        "  *.*.down (2): FP8",
        "  2: fused RMSNorm",
        "  *.* (2): fused gated MLP",
        "Left alone: 3",
        "  1.0: skip has '1.0'",
        "  3: convert has no form for LayerNorm",
        "  4: it has fewer than 16 inputs or outputs",
    ]
    assert set(tet.convert(model[0]).skipped.values()) == {"it already runs on te_rtc"}


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Reader(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.inner = layer

    def forward(self, x):
        return F.linear(x, self.inner.weight, self.inner.bias)


def changed(change):
    def make():
        layer = nn.Linear(WIDTH, WIDTH)
        change(layer)
        return layer

    return make


def tied():
    pair = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH))
    pair[1].weight = pair[0].weight
    return pair


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: Doubled(WIDTH, WIDTH), "Doubled has a forward of its own"),
        (lambda: Reader(nn.Linear(WIDTH, WIDTH)), "Reader reads its weight and never calls it"),
        (lambda: nn.LazyLinear(WIDTH), "hooks"),
        (tied, "its weight is tied to "),
        (changed(lambda layer: layer.register_forward_hook(lambda *call: -call[2])), "hooks"),
        (changed(lambda layer: setattr(layer, "forward", torch.neg)), "has been replaced"),
        (changed(lambda layer: setattr(layer, "recipe", "soup")), "its attribute recipe"),
        (changed(lambda layer: prune.random_unstructured(layer, "weight", 0.5)), "hooks"),
        (changed(parametrizations.weight_norm), "parametrized"),
        (lambda: Norm(lambda n, x: n.unit(x - x.mean(-1, True)) * n.weight), "forward is not"),
        (lambda: Norm(lambda n, x: n.unit(x) * (n.weight + 2)), "forward is not"),
        (lambda: Norm(lambda n, x: n.unit(x) * n.weight), "its input's dtype"),
        (lambda: Norm(lambda n, x: x * n.weight if x.sum() > 0 else x), "cannot be traced"),
        (lambda: Norm(lambda n, x: setattr(n, "seen", x) or x * n.weight), "stores something"),
    ],
)
def test_a_layer_left_alone_has_its_reason_and_its_results(x, make, reason):
    model = nn.Sequential(make(), nn.Linear(WIDTH, WIDTH))
    kinds = [type(module) for module in model[0].modules()]
    report = tet.convert(model)
    assert list(report.converted) == ["1"]
    assert reason in next(iter(report.skipped.values()))
    assert [type(module) for module in model[0].modules()] == kinds
    assert model(x).shape == x.shape


def test_attention_that_reads_its_projection_and_other_dtypes_are_left():
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 64)
    layer.linear2.double()
    report = tet.convert(layer)
    assert list(report.converted) == ["linear1"]
    assert "never calls it" in report.skipped["self_attn.out_proj"]
    assert "float32, float16 or bfloat16" in report.skipped["linear2"]


@pytest.mark.parametrize(
    "formula",
    [
        lambda norm, x: norm.weight * norm.unit(x).to(x.dtype),
        lambda norm, x: (norm.unit(x) * (1.0 + norm.weight.float())).type_as(x),
    ],
    ids=["llama", "gemma"],
)
@pytest.mark.parametrize(("dtype", "most"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
def test_a_norm_keeps_its_formula_and_its_dtype(x, formula, dtype, most):
    plain = Norm(formula)
    model, report = converted(nn.Sequential(plain, nn.Linear(WIDTH, WIDTH)))
    assert report.converted["0"] == "fused RMSNorm"
    for got, expected in zip(
        passes(model[0], x.to(dtype)), passes(plain, x.to(dtype)), strict=True
    ):
        assert got.dtype == expected.dtype
        assert error(got, expected) < most


class Frozen(Mlp):
    def forward(self, x):
        with torch.no_grad():
            gate = self.gate(x)
        return self.down(self.act(gate) * self.up(x))


class Residual(Mlp):
    def forward(self, x):
        return x + super().forward(x)


@pytest.mark.parametrize(
    ("make", "fused"),
    [
        (lambda: Mlp(nn.ReLU()), True),
        (lambda: Mlp(nn.GELU("tanh")), True),
        (lambda: Mlp(nn.GELU()), False),
        (lambda: Mlp(nn.PReLU()), False),
        (lambda: Mlp(nn.Sequential(nn.SiLU(), nn.Dropout(0))), False),
        (Frozen, False),
        (Residual, False),
    ],
)
def test_an_mlp_is_fused_only_if_that_is_its_formula(x, make, fused):
    plain = make()
    model, report = converted(plain)
    assert {"gate", "up", "down", *([""] if fused else [])} == report.converted.keys()
    torch.testing.assert_close(without_fp8(model)(x), plain(x))


@pytest.mark.parametrize(
    "change",
    [
        lambda mlp: mlp.gate.register_forward_hook(lambda *call: -call[2]),
        lambda mlp: setattr(mlp, "up", nn.Sequential(mlp.up, nn.Tanh())),
        lambda mlp: setattr(mlp, "act", nn.Sigmoid()),
        lambda mlp: setattr(mlp.gate, "bias", None),
        lambda mlp: torch.manual_seed(0) and parametrizations.spectral_norm(mlp.up),
    ],
)
def test_a_fused_mlp_heeds_later_changes_to_its_children(x, change):
    plain = Mlp()
    model, _ = converted(plain)
    change(plain)
    change(model)
    assert error(model(hidden=x), plain(x)) < 0.1
    torch.testing.assert_close(without_fp8(model)(x), plain(x))


def test_a_fused_mlps_own_recipe_leaves_its_childrens_stored_state_as_it_was():
    mlp, _ = converted(Mlp(), tet.DelayedScaling())
    before = mlp.state_dict()
    mlp.recipe = tet.DelayedScaling(amax_history_len=16)
    changed = [key for key, value in mlp.state_dict().items() if not value.equal(before[key])]
    assert changed == ["fp8_state"]


def test_parameters_and_an_earlier_optimizer_live_on(x):
    model = block()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    before = [*model.named_parameters(), *model.named_modules()]
    keys = list(model.state_dict())
    tet.convert(model)
    assert list(model.state_dict()) == keys
    after = [*model.named_parameters(), *model.named_modules()]
    assert [(name, id(each)) for name, each in after] == [(name, id(each)) for name, each in before]
    assert isinstance(model[0], nn.Linear)
    losses = []
    for _ in range(20):
        losses.append(F.mse_loss(model(x), x))
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < losses[0] / 2


def pickled(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def rebuilt(model):
    with torch.device("meta"):
        twin = block()
    tet.convert(twin, model[0].recipe)
    twin.to_empty(device="cpu").load_state_dict(model.state_dict())
    return twin


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled, rebuilt])
def test_a_duplicate_trains_alike_and_apart(x, duplicate):
    def step(model):
        model(x).square().mean().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
        model.zero_grad()
        return model(x)

    model, _ = converted(block(), tet.DelayedScaling())
    first = step(model)
    twin = duplicate(model)
    second = step(twin)
    assert torch.equal(model(x), first)
    assert torch.equal(step(model), second)


def test_an_unknown_state_version_is_refused_before_anything_loads():
    model, other = (converted(block(), tet.DelayedScaling())[0] for _ in range(2))
    stored, weight = other.state_dict(), model[0].weight.clone()
    stored["2.fp8_state"][0] = 99
    with pytest.raises(ValueError, match=r"2\.fp8_state has version 99"):
        model.load_state_dict(stored)
    assert torch.equal(model[0].weight, weight)
    model.load_state_dict(block().state_dict())


@pytest.mark.parametrize("hooked", [False, True])
def test_cached_weights_are_cast_once(x, monkeypatch, hooked):
    def counted(array, how):
        if array.ndim == 2:
            cast.append(array.numel())
        return quantize(array, how)

    model, _ = converted(block())
    if hooked:
        model[2].up.register_forward_hook(lambda *_: None)
    expected, cast, quantize = passes(model, x), [], dense.quantize
    monkeypatch.setattr(dense, "quantize", counted)
    with tet.cached_weights(model):
        for _ in range(2):
            torch.testing.assert_close(passes(model, x), expected, atol=0, rtol=0)
    assert sum(cast) == sum(weight.numel() for weight in model.parameters() if weight.ndim == 2)


def test_a_converted_model_compiles_whole_under_autocast(x):
    model, _ = converted(nn.Sequential(Norm(), *block()))
    with torch.autocast("cpu", torch.bfloat16):
        compiled = passes(torch.compile(model, fullgraph=True, backend="aot_eager"), x)
        torch.testing.assert_close(compiled, passes(model, x), atol=0, rtol=0)
    assert compiled[0].dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": {}}, "model is a dict"),
        ({"recipe": "fp8"}, "recipe is 'fp8'"),
        ({"recipe": None}, "recipe is None"),
        ({"recipe": type("Mine", (tet.DelayedScaling,), {})()}, "not a subclass"),
        ({"skip": ["0", "head"]}, "'head', which matches no name"),
        ({"skip": nn.Linear}, "skip has a type"),
    ],
)
def test_bad_arguments_change_nothing(options, message):
    model = block()
    with pytest.raises((TypeError, ValueError), match=message):
        tet.convert(**{"model": model} | options)
    assert type(model[0]) is nn.Linear


def test_converting_nothing_warns():
    with pytest.warns(UserWarning, match="(?s)no layer to run in FP8.*no form for Conv2d"):
        tet.convert(nn.Conv2d(3, 3, 1))
