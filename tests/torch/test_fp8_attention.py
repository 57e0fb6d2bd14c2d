"""A recipe's fp8_attention in PyTorch's layers, converted models and Transformer Engine's API."""

import pickle
from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import te_rtc.torch as tet
import te_rtc.transformer_engine.pytorch as te
from te_rtc.ops.attention_fp8 import gradient
from te_rtc.torch import functional
from te_rtc.torch.convert import fp8_attention
from te_rtc.transformer_engine.common import recipe as te_recipe
from tests.torch.hf import models
from tests.torch.toy_models import error

BF16 = torch.bfloat16
FP8, PLAIN = tet.Float8CurrentScaling(fp8_attention=True), tet.Float8CurrentScaling()
NO_DROPOUT = {"hidden_dropout": 0, "attention_dropout": 0, "params_dtype": BF16}


def heads():
    return [torch.randn(2, 20, 2, 32, dtype=BF16, requires_grad=True) for _ in range(3)]


def with_gradients(function, *inputs):
    y = function(*inputs)
    return y, *torch.autograd.grad(
        y, inputs, torch.linspace(-1, 1, y.numel()).sin().view_as(y).to(y)
    )


def assert_same(got, expected):
    """But for the order of dq's sums."""
    for x, y in zip(got, expected, strict=True):
        assert error(x, y) < 2e-3


def assert_rounded_more(got, expected):
    errors = [error(x, y) for x, y in zip(got, expected, strict=True)]
    assert 0 < min(errors) <= max(errors) < 0.2


@contextmanager
def fused_ropes():
    """Says of each FP8 attention that is traced whether its cast takes RoPE."""
    found, cast = [], gradient.cast_attention

    def noting(*args, rope, **options):
        found.append(rope is not None)
        return cast(*args, rope=rope, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gradient, "cast_attention", noting)
        yield found


def in_fp8(q, k, v):
    return functional.attention(q, k, v, causal="top_left", fp8=True).flatten(-2)


def test_the_layer_follows_its_recipe(device):
    layer, inputs = tet.DotProductAttention(2, 32, qkv_format="bshd"), heads()
    plain = with_gradients(layer, *inputs)
    tet.set_recipe(layer, FP8)
    got = with_gradients(pickle.loads(pickle.dumps(layer)), *inputs)
    assert_same(got, with_gradients(in_fp8, *inputs))
    assert_rounded_more(got, plain)


def test_compiled_and_deterministic(device):
    inputs = heads()
    expected = with_gradients(in_fp8, *inputs)
    layer = tet.DotProductAttention(2, 32, qkv_format="bshd", recipe=FP8)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert_same(with_gradients(compiled, *inputs), expected)
    torch.use_deterministic_algorithms(True)
    try:
        first, second = (with_gradients(layer, *inputs) for _ in range(2))
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(map(torch.equal, first, second))
    assert max(map(error, first, expected)) < 0.1


def test_compiled_lse_keeps_an_offset_on_the_keys(device):
    def lse(q, k, v, fp8=True):
        return functional.attention(q, k + 20, v, return_lse=True, fp8=fp8)[1]

    inputs = heads()
    got = with_gradients(torch.compile(lse, fullgraph=True, backend="aot_eager"), *inputs)
    expected = with_gradients(lambda *inputs: lse(*inputs, fp8=False), *inputs)
    for x, y, limit in zip(got, expected, (0.005, 0.02, 0.1), strict=False):
        assert error(x, y) < limit


def test_it_saves_half_of_q_k_and_v():
    def saved_bytes(fp8):
        inputs, sizes = (
            [torch.randn(1, 256, 1, 128, dtype=BF16).requires_grad_() for _ in "qkv"],
            [],
        )
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes), print):
            functional.attention(*inputs, fp8=fp8)
        return sum(sizes)

    assert saved_bytes(False) - saved_bytes(True) >= 3 * 256 * 128


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bias": torch.zeros(20, 20)}, "has no bias or mask array"),
        ({"alibi": True}, "has no ALiBi"),
        ({"sinks": torch.zeros(2)}, "has no sinks"),
        ({"softcap": 30.0}, "has no softcap"),
        ({"dropout": 0.1}, "has no dropout"),
        ({"scale": -1.0}, "scale is -1.0"),
        ({"layout": "bsd"}, "layout is 'bsd'"),
        ({"causal": True}, "causal is True"),
    ],
)
def test_what_it_lacks_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        functional.attention(*heads(), fp8=True, **options)


def test_wide_heads_and_odd_flags_are_refused():
    with pytest.raises(ValueError, match="head size 192; FP8 attention takes up to 128"):
        functional.attention(*[torch.zeros(1, 4, 1, 192, dtype=BF16)] * 3, fp8=True)
    with pytest.raises(TypeError, match="fp8_attention"):
        tet.Float8BlockScaling(fp8_attention="yes")


def test_a_transformer_layer_whole_and_by_parts(device):
    layer = tet.TransformerLayer(64, 64, 2, recipe=FP8, **NO_DROPOUT)
    with torch.no_grad():
        layer.self_attention.proj.weight.normal_(std=0.2)
    x = torch.randn(16, 2, 64, dtype=BF16, requires_grad=True)
    whole = with_gradients(layer, x)
    with layer.self_attention.register_forward_hook(lambda *_: None):
        by_parts = with_gradients(layer, x)
    layer.recipe = PLAIN
    plain = with_gradients(layer, x)
    assert_rounded_more(whole, plain)
    assert error(by_parts[0], whole[0]) < error(plain[0], whole[0]) / 2


def test_fp8_dpa_holds_inside_autocast_and_for_a_recomputation(device):
    layer, inputs = te.DotProductAttention(2, 32, qkv_format="bshd"), heads()

    @te.autocast(recipe=te_recipe.DelayedScaling(fp8_dpa=True))
    def forward(*inputs):
        return checkpoint(layer, *inputs, use_reentrant=False)

    got = with_gradients(forward, *inputs)
    assert_same(got, with_gradients(in_fp8, *inputs))
    assert_rounded_more(got, with_gradients(layer, *inputs))


@pytest.mark.parametrize(
    ("kind", "size", "form", "fuses_rope"),
    [
        ("llama", 128, "full", True),
        ("qwen3", 64, "packed", True),  # with QK-norm
        ("gemma3_text", 64, "left", True),  # with a window, and a gamma about zero
        ("phi3", 32, "right", False),  # whose RoPE turns 16 channels
        ("olmo2", 64, "full", False),  # whose norms span all heads
    ],
)
def test_a_fused_block(device, monkeypatch, kind, size, form, fuses_rope):
    """With 16-bit GEMMs, whose own casts would hide what attention does."""
    options = {"query_pre_attn_scalar": size} if "gemma" in kind else {"num_hidden_layers": 1}
    model, inputs = models.tiny(kind, head_dim=size, **options), models.batch(kind, form)
    tet.convert(model, None)
    expected = models.results(model, inputs)
    monkeypatch.setattr(fp8_attention, "has_fp8_attention", lambda _: True)
    with fused_ropes() as fused, models.rules_run() as rules:
        got = models.results(model, inputs)
    assert rules["transformer_block"]
    assert set(fused) == {fuses_rope}
    assert 0.01 < max(error(value, expected[name]) for name, value in got.items()) < 0.2


def test_a_converted_model_follows_its_recipe():
    model, inputs = models.tiny("qwen3", head_dim=64, num_hidden_layers=1), models.batch()
    assert tet.convert(model, FP8).attention == {"model.layers.0.self_attn": "in FP8"}
    for recipe, expected in (FP8, {True}), (PLAIN, set()):
        tet.set_recipe(model, recipe)
        with fused_ropes() as fused:
            models.results(model, inputs)
        assert set(fused) == expected


def test_a_model_with_a_cache_prefills_in_fp8_and_generates():
    model = models.tiny("llama", num_hidden_layers=1, use_cache=True)
    tet.convert(model, FP8)
    with fused_ropes() as fused:
        model.generate(models.batch()["input_ids"][:, :11], max_new_tokens=2, do_sample=False)
    assert set(fused) == {False}


@pytest.mark.parametrize(
    ("kind", "outcome"),
    [
        ("gemma2", "not in FP8, because FP8 attention has no softcap"),
        ("gpt2", "in FP8 only in eval mode, because FP8 attention has no dropout"),
    ],
)
def test_convert_says_what_stays_in_16_bits(kind, outcome):
    model = models.tiny(kind).train()
    report = tet.convert(model, FP8)
    assert set(report.attention.values()) == {outcome}
    assert outcome in repr(report)
    with pytest.warns(UserWarning, match=outcome.partition("because ")[2]):
        model(**models.batch(kind))


def test_multihead_attention(device):
    layer, x = nn.MultiheadAttention(64, 2, dtype=BF16), torch.randn(16, 2, 64, dtype=BF16)
    assert tet.convert(layer, FP8).attention == {"": "in FP8"}
    got, _ = layer(x, x, x, need_weights=False)
    with pytest.warns(UserWarning, match="needs the weights"):
        plain, _ = layer(x, x, x)
    assert 0.01 < error(got, plain) < 0.15


def test_convert_warns_if_it_finds_no_attention():
    with pytest.warns(UserWarning, match="found no attention layer"):
        tet.convert(nn.Sequential(nn.Linear(64, 64)), FP8)
