"""te-rtc precompile covers the whole training step of the families that convert fuses."""

import pytest
import torch

import te_rtc.torch as tet
from te_rtc.cli.precompile import fine_tuning, hugging_face
from tests.cli.test_precompile import launched, planned  # noqa: F401
from tests.torch.hf.models import DECODERS, VOCABULARY, adapted, batch, tiny
from tests.torch.steps import RECIPES

GEMMA = "--ffn 64 --kv-heads 2 --head-size 16 --activation geglu --no-bias"
ODD_COUNT = (33,)  # of the same kind as the 39 tokens of a batch
CASES = {
    "gemma3_text": ("current", f"{GEMMA} --norm rmsnorm --zero-centered-gamma"),
    "gpt2": ("none", ""),
    "bert": ("delayed", "--ffn 64 --activation gelu_erf --autocast"),
}


@pytest.mark.parametrize("kind", CASES)
def test_a_step_needs_no_other_kernel(planned, launched, kind):  # noqa: F811
    recipe, own = CASES[kind]
    autocast = "--autocast" in own
    model = tiny(kind, torch.float32 if autocast else torch.bfloat16)
    forms = ["full", "right"] + ["packed"] * (kind in DECODERS)
    for logits in [True] + [False] * (kind in DECODERS):
        tet.convert(model, RECIPES.get(recipe), logits=logits)
        optimizer = tet.optim.AdamW(
            model.parameters(), max_grad_norm=1, master_weights=logits, eight_bit_moments=logits
        )
        for form in forms:
            with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
                loss = model.train()(**batch(kind, form)).loss
                with torch.no_grad():
                    model.eval()(**batch(kind, form), use_cache=form == "right")
            loss.backward()
            optimizer.step()
    assert {"update_coded", "sum_squares"} < {kernel.name for kernel, _ in launched}
    options = f"--hidden 48 --heads 4 --vocab {VOCABULARY} --arch 80,90 --recipe {recipe}"
    assert not launched - planned(*options.split(), *own.split(), tokens=ODD_COUNT)


def test_fine_tuning_needs_no_other_kernel(planned, launched, monkeypatch):  # noqa: F811
    monkeypatch.setattr(fine_tuning, "TOKENS", (3,))
    monkeypatch.setattr(hugging_face, "BLOCK_SHAPES", ((3, 13),))
    some = {"target_modules": ["q_proj", "v_proj"], "lora_dropout": 0.1, "r": 20}
    for frozen, lora in ("fp8", {}), ("nvfp4", some):
        model = adapted(tiny("qwen3"), **lora).train()
        tet.convert(model.bfloat16() if lora else model, frozen=frozen)
        model(**batch()).loss.backward()
        tet.optim.AdamW(model.parameters()).step()
        model.eval().generate(input_ids=batch()["input_ids"], max_new_tokens=2, use_cache=True)
    assert {"assemble", "unpack"} < {kernel.name for kernel, _ in launched}
    options = f"--hidden 48 --heads 4 --vocab {VOCABULARY} --arch 80,90 --frozen fp8,nvfp4 --lora"
    own = GEMMA.replace("geglu", "swiglu --norm rmsnorm")
    assert not launched - planned(*options.split(), *own.split(), tokens=ODD_COUNT)
