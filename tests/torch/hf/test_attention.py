"""transformers' masks, caches and generation on our attention."""

import copy

import pytest
import torch
from torch.overrides import TorchFunctionMode

import te_rtc.torch as tet
from te_rtc.torch.convert.hf import masks
from tests.torch.hf.models import TOKENS, assert_as_exact, batch, rules_run, tiny, transformers
from tests.torch.toy_models import converted, error


def mask_of(model, **inputs):
    """What the first block is given."""
    seen = []

    def note(block, args, kwargs):
        seen.append(kwargs["attention_mask"])

    with model.model.layers[0].register_forward_pre_hook(note, with_kwargs=True):
        model(**inputs)
    return seen[0]


@pytest.mark.parametrize(
    ("form", "lengths", "offsets"),
    [
        ("right", [13, 7, 2], [0, 13, 26]),
        ("left", [13, 7, 2], [0, 19, 37]),
        ("packed", [5, 1, 7, 13, 6, 7, 0, 0], [0, 5, 6, 13, 26, 32, 39, 39]),
    ],
)
def test_attention_is_given_only_the_real_tokens(form, lengths, offsets):
    mask = mask_of(converted(tiny("mistral"))[0], **batch(form=form))
    assert (mask.causal, mask.window) == (True, 4)
    for sums in mask.lengths[:2]:
        assert sums.diff().tolist() == lengths
    for starts in mask.lengths[2:]:
        assert starts[:-1].tolist() == offsets


@pytest.mark.parametrize("kind", ["llama", "mistral", "helium"])
@pytest.mark.parametrize("labelled", [False, True])
def test_padded_positions_are_computed_unless_the_labels_ignore_them(device, kind, labelled):
    plain, inputs = tiny(kind, head_dim=12), batch(form="right")
    inputs["labels"] = inputs["input_ids"] if labelled else None
    got, expected = (each(**inputs).logits for each in (converted(plain, None)[0], plain))
    assert error(got[2, 2:], expected[2, 2:]) < 0.02


def test_a_hook_can_work_on_the_mask():
    def hide_a_key(block, args, kwargs):
        mask = kwargs["attention_mask"].clone() & ~torch.logical_not(kwargs["attention_mask"][:1])
        mask[..., 1:, 0] = False
        return args, kwargs | {"attention_mask": mask}

    plain, inputs = tiny("llama"), batch(form="right")
    model = converted(plain, None)[0]
    for each in plain, model:
        each.model.layers[0].register_forward_pre_hook(hide_a_key, with_kwargs=True)
    assert_as_exact(model, plain, inputs)


def test_the_implementation_keeps_its_name_and_can_be_switched():
    model = converted(tiny("llama", attention="eager"))[0]
    assert model.config._attn_implementation == "eager"
    model.set_attn_implementation("sdpa")
    with rules_run() as counts:
        copy.deepcopy(model)(**batch(form="left"))
    assert counts["transformer_block"] == 2
    assert converted(tiny("llama"))[0].config._attn_implementation == "sdpa"


def test_a_mask_of_all_ones_costs_nothing():
    inputs = batch() | {"attention_mask": torch.ones(3, TOKENS, dtype=torch.long)}
    assert mask_of(converted(tiny("llama"))[0], **inputs) is None


@pytest.mark.parametrize("kind", ["llama", "bert"])
def test_a_row_that_is_all_padding(device, kind):
    plain, inputs = tiny(kind), batch(kind, "right")
    inputs["attention_mask"][2], inputs["labels"][2] = 0, -100
    assert_as_exact(converted(plain, None)[0], plain, inputs)


def test_an_encoder_keeps_its_results_at_padded_tokens(device):
    plain, inputs = tiny("bert"), batch("bert", "right")
    got, expected = (each(**inputs).logits[2, 2:] for each in (converted(plain, None)[0], plain))
    assert error(got, expected) < 0.02


def prefix_mask():
    places = torch.arange(TOKENS)
    return ((places <= places[:, None]) | (places < 6)).expand(3, 1, -1, -1)


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("form", ["holes", "4D"])
def test_any_other_mask_goes_to_sdpa(device, form, use_cache):
    plain = tiny("llama")
    inputs = batch(form=form) if form == "holes" else batch() | {"attention_mask": prefix_mask()}
    with rules_run() as counts:
        assert_as_exact(converted(plain, None)[0], plain, inputs, use_cache=use_cache)
    assert (counts["before_attention"], counts["attention"]) == (2, 0)


@pytest.mark.parametrize("pattern", ["or_mask_function", "and_mask_function"])
def test_a_models_own_pattern_is_kept(pattern):
    model = converted(tiny("llama"))[0]
    arguments = model.config, torch.zeros(3, TOKENS, 48).bfloat16(), None, None
    own = {
        pattern: lambda b, h, q, k: k % 2 == 0,
        "position_ids": batch(form="packed")["position_ids"],
    }
    got = transformers.masking_utils.create_causal_mask(*arguments, **own)
    plain = tiny("llama").config, *arguments[1:]
    assert torch.equal(got, transformers.masking_utils.create_causal_mask(*plain, **own))


def test_a_dense_mask_that_is_written_to_loses_its_lengths():
    mask = mask_of(converted(tiny("helium", head_dim=12))[0], **batch(form="left"))
    assert masks.visibility_of(mask).lengths
    mask[0, 0, 5, 2] = False
    assert masks.visibility_of(mask) is None


@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
def test_a_decoder_made_bidirectional(device, kind):
    plain = tiny(kind)
    plain.config.is_causal = False
    for form in "full", "right":
        assert_as_exact(converted(plain, None)[0], plain, batch(kind, form))


def test_context_parallelism_still_finds_sdpa(monkeypatch):
    model, sdpa, calls = (
        converted(tiny("llama"))[0],
        torch.nn.functional.scaled_dot_product_attention,
        [],
    )

    def replacement(*args, **kwargs):
        calls.append(1)
        return sdpa(*args, **kwargs)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", replacement)
    model(**batch())
    assert len(calls) == 2


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma2", "gemma3_text", "gpt2"])
def test_generate(device, kind, cache):
    plain, inputs = tiny(kind), batch(kind, "left")
    del inputs["labels"]
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    options |= {"cache_implementation": cache, "disable_compile": True, "use_cache": True}
    forced = {"prefix_allowed_tokens_fn": lambda row, ids: [5 + row]}
    got, expected = (
        torch.stack(each.generate(**inputs, **options, **forced).logits)
        for each in (converted(plain, None)[0], plain)
    )
    assert error(got, expected) < 0.03


def test_gradients_pass_through_the_cache(device):
    def gradient(model):
        first = model(ids[:, :8], use_cache=True)
        rest = model(ids[:, 8:], past_key_values=first.past_key_values, use_cache=True)
        weight = model.model.layers[0].self_attn.k_proj.weight
        return torch.autograd.grad(rest.logits.square().sum(), weight)[0]

    plain, ids = tiny("llama"), batch()["input_ids"]
    assert error(gradient(converted(plain, None)[0]), gradient(plain)) < 0.05


@pytest.mark.parametrize("kind", ["llama", "gpt2", "bert"])
def test_output_attentions_and_hidden_states(device, kind):
    plain, inputs = tiny(kind, attention="eager"), batch(kind, "right")
    model, report = converted(plain, None)
    assert sum("convert replaces only 'sdpa'" in why for why in report.unfused.values()) == 2
    got, expected = (
        each(**inputs, output_attentions=True, output_hidden_states=True) for each in (model, plain)
    )
    for name in "attentions", "hidden_states":
        assert error(torch.stack(got[name]), torch.stack(expected[name])) < 0.03


def test_hidden_states_leave_the_blocks_fused(device):
    plain, inputs = tiny("llama"), batch() | {"output_hidden_states": True}
    with rules_run() as counts:
        got = converted(plain, None)[0](**inputs).hidden_states
    assert counts["transformer_block"] == 2
    assert error(torch.stack(got), torch.stack(plain(**inputs).hidden_states)) < 0.02


class NoReads(TorchFunctionMode):
    """Fails on whatever would make the host wait, if the tensors were on a GPU."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        assert func.__name__ not in ("__bool__", "__contains__", "cpu", "item", "tolist"), func
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt2"])
def test_a_step_on_plain_tokens_never_waits_for_the_gpu(device, kind):
    def step():
        model(**inputs).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    model, inputs = converted(tiny(kind))[0].train(), batch(kind)
    optimizer = tet.optim.AdamW(model.parameters(), max_grad_norm=1.0)
    step()
    if device == "cpu":
        with NoReads():
            return step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(5):  # the later passes are replayed as graphs
            step()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_plain_tokens_keep_our_attention_while_a_graph_is_captured(kind, monkeypatch):
    plain, inputs = tiny(kind), batch()
    model, expected = converted(plain, None)[0], plain(**inputs).logits
    monkeypatch.setattr(transformers.utils.import_utils, "is_cuda_stream_capturing", lambda: True)
    with rules_run() as counts:
        assert error(model(**inputs).logits, expected) < 0.02
    assert counts["transformer_block"] == 2
