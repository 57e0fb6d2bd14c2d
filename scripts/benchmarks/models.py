"""The models of the training rows, in BF16 and in FP8, each with one step's work."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import te_rtc.torch as tet
from scripts.benchmarks.cases import Task, extents
from scripts.yardstick import inputs
from scripts.yardstick.compile_peer import compiled
from scripts.yardstick.inputs import BF16, rand
from te_rtc.training import Recipe

HEAD_SIZE = 128
# At a hidden size of 2048 these are TinyLlama's, with 1.1 billion parameters.
LLAMA_DEPTH, LLAMA_VOCABULARY = 22, 32000
FASTEST_ATTENTION = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION]


@dataclass(frozen=True)
class Step:
    """A forward and a backward pass. FP8 layers cast their weights anew in each."""

    model: nn.Module
    forward: Callable[[], Tensor]
    x: Tensor | None = None  # an input that needs its gradient, as a hidden layer's does
    dy: Tensor | None = None
    delayed: bool = False

    def __call__(self) -> None:
        self.forward().backward(self.dy)
        if self.delayed:
            tet.update_scales(self.model)
        self.model.zero_grad()
        if self.x is not None:
            self.x.grad = None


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


def layer(shape: str, recipe: Recipe | None) -> Step:
    """With no recipe, plain PyTorch under torch.compile."""
    *_, hidden = sizes = extents(shape)
    x, dy = rand(*sizes).requires_grad_(), rand(*sizes)
    if recipe is None:
        plain = PlainLayer(hidden).to(BF16)
        forward = partial(compiled(plain), x)
        return Step(plain, sdpa_kernel(FASTEST_ATTENTION, set_priority=True)(forward), x, dy)
    model = tet.TransformerLayer(
        hidden,
        4 * hidden,
        hidden // HEAD_SIZE,
        hidden_dropout=0,
        attention_dropout=0,
        attn_input_format="bshd",
        fuse_qkv_params=True,
        qkv_weight_interleaved=False,
        params_dtype=BF16,
        recipe=recipe,
    )
    return Step(model, partial(model, x), x, dy, isinstance(recipe, tet.DelayedScaling))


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
    return Step(model, lambda: model(input_ids=tokens, labels=tokens).loss)


def linear(shape: str, recipe: Recipe | None) -> Step:
    tokens, width, depth = extents(shape)
    x, dy = rand(tokens, depth).requires_grad_(), rand(tokens, width)
    model = nn.Linear(depth, width, bias=False, dtype=BF16)
    if recipe is not None:
        tet.convert(model, recipe)
    return Step(model, partial(model, x), x, dy)


RECIPES = {"delayed": tet.DelayedScaling(), "current": tet.Float8CurrentScaling()}


def build(task: Task, *, fp8: bool, shallow: bool = False) -> Step:
    """Both sides get the same data. A `shallow` model needs the same kernels, in less memory."""
    model, recipe = task.case.split("_")
    depth = 1 if shallow else LLAMA_DEPTH
    makers = {"layer": layer, "llama": partial(llama, depth=depth), "linear": linear}
    torch.manual_seed(0)
    with torch.device(inputs.DEVICE):
        return makers[model](task.shape, RECIPES[recipe] if fp8 else None)
