"""Fine-tuning pads each batch to another length, which must cost a block no new trace or plan."""

import pytest
import torch

import te_rtc.torch as tet
from te_rtc.torch import functional
from te_rtc.torch.convert.hf import masks
from tests.stand_in_driver import cuda  # noqa: F401
from tests.torch.hf.models import tiny
from tests.torch.test_token_counts import MARK, assert_as_afresh, assert_reused, gpu, like  # noqa: F401
from tests.torch.toy_models import converted

COUNTS = [4001, 4003, 4005, 4002, 4006, 4096, 3968, 2, 129, 4007]


@pytest.mark.parametrize(("kind", "logits"), [("llama", True), ("qwen3", False), ("gpt2", True)])
def test_a_padded_block_launches_what_planning_afresh_gives(kind, logits, gpu):  # noqa: F811
    model = converted(tiny(kind, hidden_size=64), logits=logits)[0].train()
    real = torch.arange(MARK) < torch.tensor([[MARK], [7], [9]])
    extents = {"batch_size": 3, "q_length": MARK, "kv_length": MARK, "dtype": torch.bfloat16}
    inputs = {
        "attention_mask": masks.compact_mask(
            attention_mask=real, allow_is_causal_skip=True, **extents
        )
    }
    assert inputs["attention_mask"].lengths
    if kind != "gpt2":
        inputs["position_embeddings"] = (like(1, MARK, 16).detach(),) * 2
    block = model.transformer.h[0] if kind == "gpt2" else model.model.layers[0]
    assert_reused(gpu, assert_as_afresh(gpu, lambda: block(like(3, MARK, 64), **inputs), COUNTS))


def test_so_does_fp8_attention_with_its_rope(gpu):  # noqa: F811
    model = tiny("qwen3", hidden_size=64, head_dim=64, num_hidden_layers=1).train()
    tet.convert(model, tet.Float8CurrentScaling(fp8_attention=True))
    block, tables = model.model.layers[0], (like(1, MARK, 64).detach(),) * 2
    served = assert_as_afresh(
        gpu, lambda: block(like(3, MARK, 64), position_embeddings=tables), COUNTS
    )
    assert_reused(gpu, served)


@pytest.mark.parametrize("logits", [True, False])
def test_so_does_the_loss(logits, gpu):  # noqa: F811
    def loss():
        targets = torch.zeros(3, MARK, dtype=torch.long)
        if logits:
            return functional.cross_entropy(like(3, MARK, 32000), targets)
        return functional.linear_cross_entropy(like(3, MARK, 2048), like(32000, 2048), targets)

    served = assert_as_afresh(gpu, loss, COUNTS)
    assert served(4009).forward.origin
