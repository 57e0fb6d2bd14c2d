"""A small GPT in plain PyTorch, trained under BF16 autocast, with or without `convert`."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import te_rtc.torch as tet
from scripts.convergence import corpus
from scripts.convergence.corpus import VOCABULARY, Size
from scripts.convergence.report import BASELINE, WITH_ATTENTION


class Attention(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.heads = size.heads
        self.qkv = nn.Linear(size.width, 3 * size.width)
        self.proj = nn.Linear(size.width, size.width)
        self.core: nn.Module | None = None  # te_rtc's, in the place of PyTorch's

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(x).unflatten(-1, (3, self.heads, -1))
        if self.core:
            return self.proj(self.core(*qkv.unbind(2)))
        q, k, v = qkv.permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.proj(mixed.transpose(1, 2).flatten(2))


class Mlp(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.gate = nn.Linear(size.width, 3 * size.width, bias=False)
        self.up = nn.Linear(size.width, 3 * size.width, bias=False)
        self.down = nn.Linear(3 * size.width, size.width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Gpt(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, size.width)
        self.positions = nn.Parameter(torch.empty(size.context, size.width))
        self.branches = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(size.width), branch(size))
            for _ in range(size.depth)
            for branch in (Attention, Mlp)
        )
        self.norm = nn.LayerNorm(size.width)
        self.head = nn.Linear(size.width, VOCABULARY, bias=False)
        self.head.weight = self.tokens.weight
        for parameter in self.parameters():
            if parameter.ndim == 2:
                nn.init.normal_(parameter, std=0.02)

    def forward(self, batch: Tensor) -> Tensor:
        """The loss on each token after the first, in nats."""
        with torch.autocast(batch.device.type, torch.bfloat16):
            x = self.tokens(batch[:, :-1]) + self.positions
            for branch in self.branches:
                x = x + branch(x)
            logits = self.head(self.norm(x))
        return F.cross_entropy(logits.flatten(0, 1).float(), batch[:, 1:].flatten())


def train(run: str, size: Size, device: str) -> float:
    """The held-out loss at the end. `run` is BASELINE, or the name of a recipe."""
    torch.manual_seed(0)
    model = Gpt(size).to(device)
    if run != BASELINE:
        name, suffix, _ = run.partition(WITH_ATTENTION)
        recipe = getattr(tet, name)(fp8_attention=bool(suffix))
        for layer in [m for m in model.modules() if isinstance(m, Attention) and suffix]:
            dim = size.width // size.heads
            layer.core = tet.DotProductAttention(size.heads, dim, qkv_format="bshd", recipe=recipe)
        tet.convert(model, recipe=recipe)
    batches, held_out = (torch.tensor(x, device=device).long() for x in corpus.batches(size))
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)
    for step, batch in enumerate(batches):
        optimizer.param_groups[0]["lr"] = corpus.rate(step, size)
        model(batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        return float(torch.stack([model(batch) for batch in held_out]).mean())
