"""The models of the training rows, in BF16 and in FP8, each with one step's work."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import te_rtc.torch as tet
import te_rtc.transformer_engine.pytorch as te
from scripts.benchmarks.cases import COMPATIBLE_LAYERS, Task, extents
from scripts.benchmarks.record import OURS
from scripts.yardstick import inputs
from scripts.yardstick.compile_peer import compiled
from scripts.yardstick.inputs import BF16, rand
from te_rtc.training import Recipe
from te_rtc.transformer_engine.common.recipe import DelayedScaling, Float8CurrentScaling

HEAD_SIZE = 128
# The layers in a stack, by family. One layer alone would mostly time the autograd engine's start.
DEPTHS = {"training": 4, "host_layer": 32, "token_counts": 16, "trainer": 4, "attention_fp8": 2}
# At a hidden size of 2048 these are TinyLlama's, with 1.1 billion parameters.
LLAMA_DEPTH, LLAMA_VOCABULARY = 22, 32000
FASTEST_ATTENTION = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION]


@dataclass(frozen=True)
class Step:
    """A forward and a backward pass. FP8 layers cast their weights anew in each."""

    model: nn.Module
    forward: Callable[[Tensor], Tensor]
    x: Tensor
    dy: Tensor | None = None

    @cached_property
    def leaves(self) -> list[Tensor]:
        return [*self.model.parameters(), self.x]

    def __call__(self) -> None:
        self.run(self.x, self.dy)

    def on_first(self, tokens: int) -> None:
        """The same on the start of each sequence."""
        assert self.dy is not None
        self.run(self.x.detach()[:, :tokens].requires_grad_(), self.dy[:, :tokens])

    def run(self, x: Tensor, dy: Tensor | None) -> None:
        self.forward(x).backward(dy)
        for leaf in self.leaves:  # zero_grad's walk over the modules would pad both sides' times
            leaf.grad = None


class PlainLayer(nn.Module):
    """What a TransformerLayer with no dropout computes."""

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(hidden), nn.LayerNorm(hidden)
        self.qkv, self.proj = nn.Linear(hidden, 3 * hidden), nn.Linear(hidden, hidden)
        self.fc1, self.fc2 = nn.Linear(hidden, 4 * hidden), nn.Linear(4 * hidden, hidden)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.norm1(x)).unflatten(-1, (3, -1, HEAD_SIZE))
        q, k, v = (part.transpose(1, 2) for part in qkv.unbind(2))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.proj(mixed.transpose(1, 2).flatten(2))
        return x + self.fc2(F.gelu(self.fc1(self.norm2(x)), approximate="tanh"))


def _fp8_layer(kind: Callable[..., nn.Module], hidden: int) -> nn.Module:
    return kind(
        hidden,
        4 * hidden,
        hidden // HEAD_SIZE,
        hidden_dropout=0,
        attention_dropout=0,
        attn_input_format="bshd",
        fuse_qkv_params=True,
        qkv_weight_interleaved=False,
        params_dtype=BF16,
    )


def fp8_layer(hidden: int, recipe: Recipe) -> nn.Module:
    return _fp8_layer(partial(tet.TransformerLayer, recipe=recipe), hidden)


def layers(shape: str, recipe: Recipe | None, depth: int) -> Step:
    """With no recipe, plain PyTorch."""
    *_, hidden = sizes = extents(shape)
    x, dy = rand(*sizes).requires_grad_(), rand(*sizes)
    each = (fp8_layer(hidden, recipe) if recipe else PlainLayer(hidden) for _ in range(depth))
    model = nn.Sequential(*each).to(BF16)
    return Step(model, model, x, dy)


def linears(shape: str, recipe: Recipe | None, depth: int) -> Step:
    """Every second layer maps the outputs back to the inputs' width, which is as much work."""
    tokens, *widths = extents(shape)
    x, dy = rand(tokens, widths[1]).requires_grad_(), rand(tokens, widths[1 - depth % 2])
    model = nn.Sequential()
    for i in range(depth):
        model.append(nn.Linear(widths[1 - i % 2], widths[i % 2], bias=False, dtype=BF16))
        nn.init.kaiming_normal_(model[i].weight, nonlinearity="linear")  # values keep their size
    if recipe is not None:
        tet.convert(model, recipe)
    return Step(model, model, x, dy)


def llama(shape: str, recipe: Recipe | None, depth: int) -> Step:
    """Hugging Face's, from the tokens to the loss."""
    from transformers import AutoModelForCausalLM, LlamaConfig

    batch, length, hidden = extents(shape)
    config = LlamaConfig(
        vocab_size=LLAMA_VOCABULARY,
        hidden_size=hidden,
        intermediate_size=hidden * 11 // 4,
        num_hidden_layers=depth,
        num_attention_heads=hidden // 64,
        num_key_value_heads=max(hidden // 512, 1),
        use_cache=False,
    )
    model = AutoModelForCausalLM.from_config(config, dtype=BF16, attn_implementation="sdpa").train()
    tokens = torch.randint(LLAMA_VOCABULARY, (batch, length))
    if recipe is not None:
        tet.convert(model, recipe)
    return Step(model, lambda ids: model(input_ids=ids, labels=ids).loss, tokens)


def _compatible_twin(layer: nn.Module) -> nn.Module:
    if isinstance(layer, nn.Linear):
        twin = te.Linear(layer.in_features, layer.out_features, bias=False, params_dtype=BF16)
    else:
        twin = _fp8_layer(te.TransformerLayer, layer.layernorm_mlp.fc1_weight.shape[1])
    twin.load_state_dict(layer.state_dict(), strict=False)  # ours also stores its fp8_state
    return twin


def compatible(task: Task, side: str, depth: int) -> Step:
    """Transformer Engine's API under its autocast, or as the peer "native" the layers it wraps."""
    recipe = DelayedScaling() if task.case.endswith("_delayed") else Float8CurrentScaling()
    step = _MAKERS[task.model](task.shape, recipe.native, depth)
    if side != OURS:
        return step
    model = nn.Sequential(*map(_compatible_twin, step.model))
    return replace(step, model=model, forward=te.autocast(recipe=recipe)(model))


_MAKERS = {"layer": layers, "llama": llama, "linear": linears}


def depth_of(task: Task) -> int:
    is_tiny_llama = (task.family, task.model) == ("training", "llama")
    return LLAMA_DEPTH if is_tiny_llama else DEPTHS[task.family]


def build(task: Task, side: str, *, shallow: bool = False) -> Step:
    """`side` is OURS, "native", "baseline", or "bf16" or "compile" for plain PyTorch.

    All get the same data. A `shallow` model needs the same kernels, in less memory. torch.compile
    is given the whole stack, so that it can fuse across layers, and so has no shallow form.
    """
    recipe = tet.DelayedScaling() if task.case.endswith("_delayed") else tet.Float8CurrentScaling()
    depth = 2 if shallow and side != "compile" else depth_of(task)
    torch.manual_seed(0)
    with torch.device(inputs.DEVICE):
        if task.case in COMPATIBLE_LAYERS:
            return compatible(task, side, depth)
        if task.family == "attention_fp8":
            return layers(task.shape, replace(recipe, fp8_attention=side == OURS), depth)
        step = _MAKERS[task.model](task.shape, recipe if side == OURS else None, depth)
    if side != "compile":
        return step
    fastest_attention = sdpa_kernel(FASTEST_ATTENTION, set_priority=True)
    return replace(step, forward=fastest_attention(compiled(step.model)))
