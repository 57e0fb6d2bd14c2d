"""A block that is not just its family's formula runs its own forward, on converted parts."""

import copy

import pytest
import torch
from torch import nn

import te_rtc.torch as tet
from tests.torch.hf.models import assert_as_exact, batch, results, rules_run, tiny, transformers
from tests.torch.toy_models import converted, error

FIRST = "model.layers.0"


def subclassed(module, change):
    """`change` takes the original forward, and then the call's arguments."""

    class Changed(type(module)):
        pass

    original = type(module).forward

    def forward(self, *args, **kwargs):
        return change(lambda *a, **k: original(self, *a, **k), *args, **kwargs)

    forward.__wrapped__ = original
    Changed.forward, module.__class__ = forward, Changed


CHANGES = {
    "scaled": ("", lambda f, x, **k: 1.01 * f(x, **k), "differs from that of a Llama block"),
    "clamped": ("", lambda f, x, **k: f(x.clamp(-1e3, 1e3), **k), "also computes clamp"),
    "no gradient": ("mlp", lambda f, x: torch.no_grad()(f)(x), "differs|also computes"),
    "other angles": (
        "self_attn",
        lambda f, position_embeddings, **k: f(position_embeddings=position_embeddings[::-1], **k),
        "differs",
    ),
    "no mask": (
        "self_attn",
        lambda f, attention_mask, **k: f(attention_mask=None, **k),
        "changes the attention mask",
    ),
    "clipped activation": ("mlp.act_fn", lambda f, x: f(x).clamp(max=30), "its activation"),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_changed_forward_is_found_and_kept(name):
    path, change, reason = CHANGES[name]
    plain = tiny("llama")
    subclassed(plain.model.layers[0].get_submodule(path), change)
    model, report = converted(plain, None)
    assert any(part in report.unfused[FIRST] for part in reason.split("|")), report
    assert report.fused["model.layers.1"] == "a whole Llama block"
    assert f"{FIRST}.self_attn.q_proj" in report.converted
    ids = batch()["input_ids"]
    assert error(model(ids).logits, plain(ids).logits) < 0.03


@pytest.mark.parametrize(
    ("kind", "options", "reason"),
    [
        ("granite", {"residual_multiplier": 0.5}, "differs from that of a Llama block"),
        ("helium", {"head_dim": 12}, "also computes"),
        ("ministral3", {}, "also computes"),
        ("gpt_neox", {}, "no family"),
    ],
)
@pytest.mark.parametrize("form", ["left", "packed"])
def test_another_model_still_gets_our_attention(device, kind, options, reason, form):
    plain = tiny(kind, **options)
    model, report = converted(plain, None)
    assert sum(reason in text for text in report.unfused.values()) == 2, report
    with rules_run() as counts:
        assert_as_exact(model, plain, batch(kind, form))
    assert (counts["attention"], counts["transformer_block"]) == (2, 0)


def test_checking_leaves_the_model_and_the_generator_alone():
    model, calls = tiny("gpt2").train(), []
    model.transformer.h[0].attn.register_forward_hook(lambda *_: calls.append(1))
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with torch.inference_mode():
        report = tet.convert(model)
    assert report.fused["transformer.h.0"] == "a whole GPT-2 block"
    assert torch.equal(torch.get_rng_state(), state)
    assert not calls
    assert all(module.training for module in model.modules())
    assert model.transformer.h[0].attn.attn_dropout.p == 0.1
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


def doubled(module, args, output):
    return (2 * output[0], *output[1:]) if isinstance(output, tuple) else 2 * output


class Doubling(nn.Module):
    def forward(self, weight):
        return 2 * weight


LATER = {
    "hook on a layer": lambda b: b.self_attn.k_proj.register_forward_hook(doubled),
    "hook on attention": lambda b: b.self_attn.register_forward_hook(doubled),
    "hook on the activation": lambda b: b.mlp.act_fn.register_forward_hook(doubled),
    "another norm": lambda b: setattr(b, "input_layernorm", nn.Identity()),
    "another scale": lambda b: setattr(b.self_attn, "scaling", 2.0),
    "another class": lambda b: subclassed(b.self_attn, lambda f, **k: doubled(0, 0, f(**k))),
    "one bias": lambda b: setattr(
        b.self_attn.v_proj, "bias", nn.Parameter(torch.ones(32, dtype=torch.bfloat16))
    ),
    "parametrized": lambda b: nn.utils.parametrize.register_parametrization(
        b.self_attn.o_proj, "weight", Doubling()
    ),
}


@pytest.mark.parametrize("name", LATER)
def test_a_change_after_convert_counts(name):
    plain, ids = tiny("llama"), batch()["input_ids"]
    model, unchanged = converted(plain, None)[0], plain(ids).logits
    for each in plain, model:
        LATER[name](each.model.layers[0])
    with rules_run() as counts:
        assert (
            error(model(ids).logits, plain(ids).logits)
            < 0.03
            < error(unchanged, plain(ids).logits) / 2
        )
    assert counts["transformer_block"] == 1


def test_the_block_is_fused_again_once_a_hook_is_gone():
    model, ids = converted(tiny("llama"))[0], batch()["input_ids"]
    with rules_run() as counts:
        with model.model.layers[0].mlp.register_forward_hook(doubled):
            model(ids)
        model(ids)
    assert counts["transformer_block"] == 3


def test_skip_leaves_a_blocks_attention_alone_too():
    plain = tiny("mistral")
    model, report = converted(plain, None, skip="layers.0")
    assert not any(name.startswith(FIRST) for name in report.converted | report.fused)
    inputs = batch(form="left")
    with rules_run() as counts:
        got = model(**inputs, output_hidden_states=True).hidden_states
    assert torch.equal(got[1], plain(**inputs, output_hidden_states=True).hidden_states[1])
    assert (counts["transformer_block"], counts["attention"]) == (1, 0)


def test_a_model_that_shares_the_config_is_unchanged():
    model, inputs = tiny("mistral"), batch(form="packed")
    other = type(model)(model.config).to(torch.bfloat16).eval()
    before = results(other, inputs)
    tet.convert(model)
    torch.testing.assert_close(results(other, inputs), before, atol=0, rtol=0)


def test_rope_tables_that_train_get_their_gradient():
    layer = converted(tiny("llama"), None)[0].model.layers[0]
    x, cos = torch.randn(1, 5, 48).bfloat16(), torch.randn(1, 5, 16).bfloat16().requires_grad_()
    layer(x, position_embeddings=(cos, cos)).sum().backward()
    assert cos.grad.norm() > 0


def test_heads_that_are_pruned_later():
    plain = tiny("bert")
    model = converted(plain, None)[0]
    for each in plain, model:
        attention = each.bert.encoder.layer[0].attention
        for layer in attention.self.query, attention.self.key, attention.self.value:
            layer.weight, layer.bias = (
                nn.Parameter(layer.weight[:24]),
                nn.Parameter(layer.bias[:24]),
            )
        attention.output.dense.weight = nn.Parameter(attention.output.dense.weight[:, :24])
    assert_as_exact(model, plain, batch("bert"))


@pytest.mark.parametrize("path", ["", "self_attn"])
def test_a_class_that_is_patched_later(path, monkeypatch):
    plain, ids = tiny("llama"), batch()["input_ids"]
    model, kind = converted(plain, None)[0], type(plain.model.layers[0].get_submodule(path))
    forward = kind.forward
    monkeypatch.setattr(kind, "forward", lambda *a, **k: doubled(0, 0, forward(*a, **k)))
    with rules_run() as counts:
        assert error(model(ids).logits, plain(ids).logits) < 0.03
    assert not counts["transformer_block"]


def test_a_branch_for_eager_attention_is_taken(monkeypatch):
    model = converted(tiny("gpt2", attention="eager", reorder_and_upcast_attn=True))[0]
    kind, calls = type(model.transformer.h[0].attn), []
    upcast = kind._upcast_and_reordered_attn
    monkeypatch.setattr(
        kind, "_upcast_and_reordered_attn", lambda *a: calls.append(1) or upcast(*a)
    )
    model(**batch())
    assert len(calls) == 2


@pytest.mark.parametrize(("keyword", "fused"), [("token_type_ids", 2), ("is_causal", 0)])
def test_only_a_keyword_that_may_be_read_unfuses_a_block(keyword, fused):
    plain = tiny("llama")
    with rules_run() as counts:
        assert_as_exact(converted(plain, None)[0], plain, batch(), **{keyword: False})
    assert counts["transformer_block"] == fused


def test_a_wrapping_policy_that_finds_blocks_by_name_gets_them_all():
    fused, skipped = converted(tiny("llama"), skip="layers.1")[0].model.layers
    assert type(fused).__name__ == type(skipped).__name__
    assert isinstance(skipped, type(fused))
    assert not isinstance(skipped.mlp, type(fused))


def test_converting_again_reports_which_blocks_are_still_fused():
    model = converted(tiny("llama"))[0]
    model.model.layers[1].mlp.register_forward_hook(lambda *_: None)
    report = tet.convert(model, tet.Float8BlockScaling())
    assert report.fused[FIRST] == "a whole Llama block"
    assert "has changed since it was fused" in report.unfused["model.layers.1"]
    assert "model.layers.1" not in report.fused


def test_converting_again_after_an_adapter_is_merged_fuses_the_blocks():
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(tiny("llama"), peft.IA3Config())
    assert "PEFT has wrapped" in str(tet.convert(model))
    assert tet.convert(model.merge_and_unload()).fused[FIRST] == "a whole Llama block"


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_block_fills_its_cache_under_either_name():
    model, x = converted(tiny("llama"))[0].model, torch.randn(1, 3, 48).bfloat16()
    cache, tables = transformers.DynamicCache(), model.rotary_emb(x, torch.arange(3)[None])
    model.layers[0](x, position_embeddings=tables, past_key_values=cache)
    assert cache.get_seq_length() == 3


def test_like_blocks_are_checked_once(monkeypatch):
    from te_rtc.torch.convert.hf import probe

    probed, read = [], probe._read
    monkeypatch.setattr(probe, "_read", lambda *a, **k: probed.append(a[0]) or read(*a, **k))
    model, report = converted(tiny("llama"), tet.DelayedScaling())
    assert probed == [model.model.layers[0]]
    assert report.fused["model.layers.1"] == "a whole Llama block"


SECOND_ONLY = {
    "index": lambda attention: attention.layer_idx,
    "equal index": lambda attention: attention.layer_idx == 1,
    "type of index": lambda attention: isinstance(attention.layer_idx, int) and attention.layer_idx,
    "attribute": lambda attention: attention.settings["doubles"],
    "buffer": lambda attention: attention.flag.data_ptr() == attention.second_flag,
}


@pytest.mark.parametrize("name", SECOND_ONLY)
def test_a_block_that_differs_from_an_earlier_one_of_its_class_is_found(name):
    model, flags = tiny("llama"), [torch.zeros(1), torch.zeros(1)]

    class Block(type(model.model.layers[0])):
        def forward(self, x, attention_mask=None, position_embeddings=None):
            y = super().forward(x, attention_mask, position_embeddings=position_embeddings)
            with torch._C.DisableTorchFunction():
                doubles = bool(SECOND_ONLY[name](self.self_attn))
            return 2 * y if doubles else y

    for index, block in enumerate(model.model.layers):
        block.__class__, attention = Block, block.self_attn
        if name == "attribute":
            attention.settings = {"doubles": index == 1}
        if name == "buffer":
            attention.register_buffer("flag", flags[index])
            attention.second_flag = flags[1].data_ptr()
    report = tet.convert(model)
    assert report.fused[FIRST] == "a whole Llama block"
    assert "differs from that of a Llama block" in report.unfused["model.layers.1"]


def test_each_norm_and_mlp_keeps_its_own_formula():
    model = tiny("llama")
    model.model.layers[1].input_layernorm.variance_epsilon = 0.5
    model.model.layers[1].mlp.act_fn = nn.ReLU()
    tet.convert(model)
    first, second = model.model.layers
    assert first.input_layernorm._formula.eps < second.input_layernorm._formula.eps == 0.5
    assert [block.mlp._formula.activation for block in (first, second)] == ["swiglu", "reglu"]
