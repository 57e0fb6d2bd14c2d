"""FlopCounterMode counts te_rtc's operators as it counts the same work in plain PyTorch."""

import copy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count

import te_rtc.torch as tet
import te_rtc.torch.functional as TF
from tests.torch.hf.models import TOKENS, adapted, batch, tiny
from tests.torch.hf.test_experts import mixture


def count(function):
    """Of the forward pass, and of both."""
    with FlopCounterMode(display=False) as counter:
        y = function()
        forward = counter.get_total_flops()
        y.float().sum().backward()
    return forward, counter.get_total_flops()


def leaf(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, requires_grad=True)


def of_attention(batch, heads, queries, keys, dim):
    q, kv = (batch, heads, queries, dim), (batch, heads, keys, dim)
    forward = sdpa_flop_count(q, kv, kv)
    return forward, forward + sdpa_backward_flop_count(q, q, kv, kv)


def test_linear_layers(device):
    model, x = nn.Sequential(nn.Linear(128, 128), nn.Linear(128, 128)), torch.randn(32, 128)
    plain = count(lambda: model(x))
    tet.convert(model)
    assert count(lambda: model(x)) == plain == (2_097_152, 5_242_880)


@pytest.mark.parametrize(
    ("layout", "shapes", "keys"),
    [
        ("bshd", [(2, 9, 4, 16), (2, 11, 2, 16), (2, 11, 2, 16)], 11),
        ("sbhd_sb2hd", [(9, 2, 4, 16), (11, 2, 2, 1, 16)], 11),
        ("bsh3d", [(2, 9, 4, 3, 16)], 9),
    ],
)
def test_attention(device, layout, shapes, keys):
    inputs = [leaf(*shape) for shape in shapes]
    expected = of_attention(2, 4, 9, keys, 16)
    assert count(lambda: TF.attention(*inputs, layout=layout)) == expected
    assert count(lambda: TF.attention(*inputs, layout=layout, fp8=True)) == expected


@pytest.mark.parametrize(("layout", "rows"), [("thd", (12,)), ("bshd", (2, 9))])
def test_attention_counts_each_sequence_at_its_own_length(device, layout, rows):
    q, sums = leaf(*rows, 4, 16), torch.tensor([0, 3, 12], dtype=torch.int32)
    found = count(
        lambda: TF.attention(q, q, q, layout=layout, cu_seqlens_q=sums, cu_seqlens_kv=sums)
    )
    short, long = of_attention(1, 4, 3, 3, 16), of_attention(1, 4, 9, 9, 16)
    assert found == (short[0] + long[0], short[1] + long[1])


def test_sequences_with_no_values_count_as_equally_long():
    with torch.device("meta"):
        q, sums = leaf(12, 4, 16), torch.empty(3, dtype=torch.int32)
    found = count(
        lambda: TF.attention(q, q, q, layout="thd", cu_seqlens_q=sums, cu_seqlens_kv=sums)
    )
    assert found == of_attention(2, 4, 6, 6, 16)


def test_gemms():
    a, b, grouped = leaf(2, 8, 16), leaf(16, 32), leaf(3, 16, 32)
    plain, ends = count(lambda: a @ b), torch.tensor([5, 5, 16], dtype=torch.int32)
    assert count(lambda: TF.gemm(a, b)) == plain
    assert count(lambda: TF.grouped_gemm(a.flatten(0, 1), grouped, ends)) == plain
    layer = tet.GroupedLinear(3, 16, 32).bfloat16()
    assert count(lambda: layer(a, [5, 0, 11])) == plain


@pytest.mark.parametrize("tokens", [8, 80], ids=["one chunk", "sums ahead"])
@pytest.mark.parametrize("trains", [True, False])
def test_linear_cross_entropy(tokens, trains):
    x, weight = leaf(tokens, 16), leaf(40, 16).requires_grad_(trains)
    targets = torch.arange(tokens) % 40
    _, plain = count(lambda: F.cross_entropy(x @ weight.T, targets))
    assert count(lambda: TF.linear_cross_entropy(x, weight, targets))[1] == plain


def _with_our_attention(plain):
    """Eager attention's backward pass has four matmuls. A fused one computes the scores again."""
    return plain + of_attention(3, 4, TOKENS, TOKENS, 16)[0] // 2


_ONE_BLOCK = {"attention": "eager", "num_hidden_layers": 1}
MODELS = {
    "llama": lambda: tiny("llama", **_ONE_BLOCK),
    "adapters": lambda: adapted(tiny("llama", **_ONE_BLOCK), r=3),
    "experts": lambda: mixture(**_ONE_BLOCK),
}


@pytest.mark.parametrize("kind", MODELS)
def test_converted_models_part_by_part_and_as_fused_blocks(kind):
    """The counter's own hooks make a block run part by part, but a recorded graph stays fused."""
    plain, inputs = MODELS[kind](), batch()
    model = copy.deepcopy(plain)
    model.set_attn_implementation("sdpa")
    tet.convert(model, logits=False)
    expected = _with_our_attention(count(lambda: plain(**inputs).loss)[1])
    assert count(lambda: model(**inputs).loss)[1] == expected

    trained = [p for p in model.parameters() if p.requires_grad]
    step = make_fx(
        lambda: torch.autograd.grad(model(**inputs).loss, trained),
        _error_on_data_dependent_ops=False,
    )
    graph = step()
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        graph()
    assert torch.ops.te_rtc.transformer_block in counter.get_flop_counts()["Global"]
    assert counter.get_total_flops() == expected


def test_compiled_graphs_with_symbolic_sizes():
    """The compiler weighs operators by these counts."""
    counts = []

    def counting(graph, examples):
        with FlopCounterMode(display=False) as counter:
            graph(*examples)
        counts.append(counter.get_total_flops())
        return make_boxed_func(graph)

    torch.compiler.reset()
    layer, x = tet.TransformerLayer(32, 64, 2).bfloat16().eval(), leaf(9, 3, 32)
    compiled = torch.compile(layer, backend=aot_autograd(fw_compiler=counting), dynamic=True)
    compiled(x).sum().backward()
    linears = 2 * 27 * sum(p.numel() for p in layer.parameters() if p.ndim == 2)
    forward, both = of_attention(3, 2, 9, 9, 16)
    assert (counts[0], sum(counts)) == (linears + forward, 3 * linears + both)


@pytest.mark.gpu
def test_a_compiled_model_is_counted_and_still_runs_afterwards():
    """The compiler then gives up on our frames for good, so this needs a process of its own."""
    script = """
import torch, te_rtc.torch as tet
from torch.utils.flop_counter import FlopCounterMode
layer, x = tet.Linear(32, 16).cuda(), torch.randn(8, 32).cuda()
compiled = torch.compile(layer, backend="eager")
with FlopCounterMode(display=False) as counter:
    compiled(x).sum().backward()
assert counter.get_total_flops() == 2 * 2 * 8 * 32 * 16
assert torch.equal(compiled(x), layer(x))
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[2])
