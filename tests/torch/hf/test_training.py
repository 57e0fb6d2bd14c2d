"""Fused blocks together with what else a training run uses."""

import copy

import pytest
import torch

import te_rtc.torch as tet
from te_rtc.torch import weight_cache
from tests.torch.hf.models import assert_as_exact, batch, results, rules_run, tiny, transformers
from tests.torch.toy_models import converted, error


def assert_equal(got, expected):
    torch.testing.assert_close(got, expected, atol=0, rtol=0)


@pytest.fixture
def repeatable():
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


def seeded(model, inputs, seed=3):
    torch.manual_seed(seed)
    return results(model, inputs)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("kind", ["qwen3", "gpt2"])
def test_activation_checkpointing_changes_no_bit(device, repeatable, kind, reentrant):
    model, inputs = converted(tiny(kind), logits=False)[0].train(), batch(kind, "left")
    expected = seeded(model, inputs)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with rules_run() as counts:
        assert_equal(seeded(model, inputs), expected)
    assert counts["transformer_block"] == 4


@pytest.mark.sweep
@pytest.mark.parametrize("recipe", [None, tet.Float8CurrentScaling(), tet.DelayedScaling()])
@pytest.mark.parametrize("kind", ["llama", "olmo2", "gpt2"])
def test_with_no_logits_a_block_saves_less_for_the_same_gradients(device, repeatable, kind, recipe):
    def saving(logits):
        model, sizes = converted(tiny(kind), recipe, logits=logits)[0], []

        def note(x):
            sizes.append(0 if isinstance(x, torch.nn.Parameter) else x.nbytes)
            return x

        with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
            y = model.base_model(batch()["input_ids"].repeat(1, 8)).last_hidden_state
        y.square().sum().backward()
        return sum(sizes), [p.grad for p in model.base_model.parameters()]

    (lean, got), (full, expected) = saving(False), saving(True)
    assert lean < 0.95 * full
    assert_equal(got, expected)


@pytest.mark.parametrize("kind", ["gpt2", "bert"])
def test_dropout_has_the_originals_mean_and_spread(device, kind):
    def samples(model):
        block = model.transformer.h[0] if kind == "gpt2" else model.bert.encoder.layer[0]
        return block.train()(x.expand(600, -1, -1).contiguous()).detach().float()

    plain, x = tiny(kind), torch.randn(1, 4, 48).bfloat16()
    with rules_run() as counts:
        got, expected = samples(converted(plain, None)[0]), samples(plain)
    assert counts == {"transformer_block": 1}
    assert error(got.mean(0), expected.mean(0)) < 0.03
    assert abs(got.std(0).mean() / expected.std(0).mean() - 1) < 0.03


@pytest.mark.parametrize("use_cache", [False, True])
def test_dropouts_gradient_has_the_forward_passs_mask(device, use_cache):
    """With one token, a bias before a dropout gets no gradient where the result ignores it."""
    model = converted(tiny("gpt2", resid_pdrop=0.5, attn_pdrop=0.0), None)[0]
    block, x = model.transformer.h[0].train(), torch.randn(1, 1, 48).bfloat16()
    cache, bias = lambda: transformers.DynamicCache() if use_cache else None, block.mlp.c_proj.bias
    torch.manual_seed(0)
    y = block(x, cache())
    y.sum().backward()
    with torch.no_grad():
        bias += 4
        torch.manual_seed(0)
        moved = block(x, cache()) != y
    assert 10 < moved.sum() < 38
    assert_equal(bias.grad, 2 * moved.flatten().bfloat16())


def test_dropout_is_read_at_each_pass(device, repeatable):
    model, inputs = converted(tiny("gpt2"))[0], batch("gpt2")
    expected = results(model, inputs)
    assert seeded(model.train(), inputs)["loss"] != expected["loss"]
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0
    assert_equal(results(model, inputs), expected)


def test_a_model_on_the_meta_device(device, repeatable):
    real = tiny("qwen3", tie_word_embeddings=False)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(copy.copy(real.config))
        assert tet.convert(model).fused["model.layers.0"] == "a whole Qwen3 block"
    model.load_state_dict(real.state_dict(), assign=True)
    model.model.rotary_emb = real.model.rotary_emb
    assert_equal(results(model.eval(), batch()), results(converted(real)[0], batch()))


@pytest.mark.parametrize("kind", ["llama", "bert"])
def test_cached_weights_casts_each_gemms_weight_once(device, repeatable, kind, monkeypatch):
    model, inputs, casts = (
        converted(tiny(kind), skip="cls" * (kind == "bert") or ())[0],
        batch(kind),
        [],
    )
    expected, of = results(model, inputs), weight_cache.CachedWeight.cast_of

    def noting(cached, parts):
        casts.append(of(cached, parts))
        return casts[-1]

    monkeypatch.setattr(weight_cache.CachedWeight, "cast_of", noting)
    with tet.cached_weights(model):
        assert sum(len(getattr(module, "_casts", ())) for module in model.modules()) == 8
        assert_equal(results(model, inputs), expected)
    assert len(casts) == 8
    assert all(casts)


def test_delayed_scales_advance_and_resume(device, repeatable):
    def step(model):
        model(**batch()).loss.backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
        model.zero_grad()

    model, resumed = (converted(tiny("llama"), tet.DelayedScaling())[0].train() for _ in range(2))
    fresh = copy.deepcopy(model.state_dict())
    step(model)
    state = model.state_dict()
    moved = {n for n in state if n.endswith("fp8_state") and not torch.equal(state[n], fresh[n])}
    holders = "self_attn.q_proj", "self_attn.o_proj", "mlp"
    assert moved == {f"model.layers.{i}.{name}.fp8_state" for i in range(2) for name in holders}
    resumed.load_state_dict(state)
    step(model), step(resumed)
    assert_equal(resumed.state_dict(), model.state_dict())


@pytest.mark.parametrize("peft_first", [True, False])
def test_lora_with_a_trained_copy_of_a_norm(device, peft_first):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(0)
        parts = {"target_modules": ["q_proj", "up_proj"], "modules_to_save": ["input_layernorm"]}
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, init_lora_weights=False, **parts))
        for name, parameter in model.named_parameters():
            parameter.data *= 2 if "modules_to_save" in name else 1
        return model

    plain, model = adapted(tiny("llama")), adapted(tiny("llama")) if peft_first else tiny("llama")
    tet.convert(model, None, logits=False)
    model, inputs = model if peft_first else adapted(model), batch(form="left")
    with rules_run() as counts:
        assert_as_exact(model, plain, inputs)
    assert (counts["attention"], counts["linear_loss"]) == (2, 1)
    with model.disable_adapter():
        assert error(model(**inputs).loss, tiny("llama")(**inputs).loss) < 0.002


@pytest.mark.parametrize(("kind", "form"), [("qwen3", "left"), ("gpt2", "full")])
def test_each_block_compiles_to_one_graph(device, repeatable, kind, form):
    torch.compiler.reset()
    model, inputs = converted(tiny(kind))[0], batch(kind, form)
    expected = results(model, inputs)
    for block in model.transformer.h if kind == "gpt2" else model.model.layers:
        block.compile(backend="aot_eager", fullgraph=True)
    assert_equal(results(model, inputs), expected)


@pytest.mark.parametrize("logits", [True, False])
def test_the_whole_model_compiles_to_one_graph(device, logits):
    torch.compiler.reset()
    plain = tiny("gemma3_text", final_logit_softcapping=2.0, num_hidden_layers=2)
    model = converted(plain, None, logits=logits)[0]
    model.compile(backend="aot_eager", fullgraph=True)
    assert_as_exact(model, plain, batch(form="left"))


def test_trainer_with_gradient_accumulation(tmp_path):
    pytest.importorskip("accelerate")

    def losses(model):
        arguments = transformers.TrainingArguments(
            tmp_path,
            max_steps=3,
            per_device_train_batch_size=1,
            gradient_accumulation_steps=3,
            learning_rate=3e-3,
            logging_steps=1,
            bf16=True,
            use_cpu=True,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        rows = [{name: x[i] for name, x in batch(form="right").items()} for i in range(3)]
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        trainer.train()
        logged = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        return torch.tensor([*logged, trainer.evaluate(rows)["eval_loss"]])

    plain = tiny("llama", torch.float32, use_cache=True)
    with rules_run() as counts:
        got = losses(converted(plain, None, logits=False)[0])
    assert counts["transformer_block"] == 2 * counts["linear_loss"] == 20
    torch.testing.assert_close(got, losses(plain), atol=0, rtol=0.01)
