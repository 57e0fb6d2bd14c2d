"""The calls of a Hugging Face model after `convert`: its fused blocks, its loss and our optimizer.

Families differ in a few independent choices, so each is traced alone and no family is named.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

from te_rtc.cli.precompile.model import BATCHES, SOFTCAP, TOKENS, Model
from te_rtc.cli.precompile.passes import spec, train
from te_rtc.core.dtypes import uint8
from te_rtc.core.spec import Spec
from te_rtc.interop.abstract import Trace
from te_rtc.interop.dispatch import call
from te_rtc.interop.kind import Call
from te_rtc.ops.activation.functions import ACTIVATIONS
from te_rtc.ops.adamw import codes
from te_rtc.ops.adamw.operator import AdamWStep
from te_rtc.ops.adamw.records import AdamWArgs, Roster, Settings
from te_rtc.ops.loss.gradient import cross_entropy_rule, linear_loss_rule
from te_rtc.ops.norm.gradient import normalized
from te_rtc.training import Recipe
from te_rtc.training.block import (
    AfterAttention,
    BeforeAttention,
    Join,
    after_attention,
    before_attention,
    transformer_block,
)
from te_rtc.training.heads import Heads
from te_rtc.training.layers import Attention, Dense, Norm
from te_rtc.training.rotary import Rotary

# Batch and tokens. What else a token count changes is in the GEMMs, which Model's layers share.
BLOCK_SHAPES = (1, 1), (1, 31), (3, 64)
_DROPOUT = 0.1


def calls(model: Model) -> Iterator[Call]:
    for recipe, shape in product(model.recipes, BLOCK_SHAPES) if model.heads else ():
        for variant in variants(model):
            yield from _blocks(variant, recipe, *shape)
    many = 4096 + 4 * model.hidden  # enough that the loss without logits has several chunks
    for shape in product(BATCHES, (*TOKENS, many)) if model.vocab else ():
        yield from _losses(model, *shape)
    yield from _norm_in_head(model) if model.centers else ()
    yield from optimizer(model.parameter_dtype)


def variants(model: Model) -> Iterator[Model]:
    yield model
    if (exact := f"{model.activation}_erf") in ACTIVATIONS:  # transformers calls it "gelu"
        yield replace(model, activation=exact)


def _blocks(model: Model, recipe: Recipe | None, batch: int, tokens: int) -> Iterator[Call]:
    """Whole, with and without lengths, and in two halves, as with a KV cache."""
    x = spec(model.parameter_dtype, batch, tokens, model.hidden)
    o = spec(model.dtype, batch, tokens, model.qkv[0])
    second_halves = list(afters(model, recipe))
    for after in second_halves:
        yield from train(after_attention, o, x, after, model.dtype, odd_gradients=False)
    sums: Any = spec("int32", batch + 1)
    lengths = Attention(cu_seqlens_q=sums, cu_seqlens_kv=sums, offsets_q=sums, offsets_kv=sums)
    attentions = [Attention(), lengths] + [Attention(fp8=True)] * model.fp8_attention
    for before in befores(model, recipe, tokens):
        tables = before.rotary[:2] if before.rotary else ()
        yield from train(before_attention, x, before, model.dtype, constants=tables)
        for attention in attentions if model.dtype != "float32" else ():
            whole = x, before, attention, second_halves[0], model.dtype
            yield from train(transformer_block, *whole, constants=tables, odd_gradients=False)


def befores(model: Model, recipe: Recipe | None, tokens: int) -> Iterator[BeforeAttention]:
    heads = Heads(model.heads, model.kv_heads, False, "bs")

    def qkv(
        rows: tuple[int, ...] = model.qkv, bias: bool = model.bias, normed: bool = True
    ) -> Dense:
        return model.record(recipe, [(rows, model.hidden)], bias, normed)

    packed = (sum(model.qkv),)
    for layer in qkv(), qkv(bias=False), qkv(packed), qkv(normed=False):
        yield BeforeAttention(layer, heads)
    yield BeforeAttention(qkv(), heads, lean=True)
    if model.centers:
        yield BeforeAttention(_transposed(qkv(packed)), heads)
        return
    for dtype in {model.parameter_dtype, "float32"} if model.rotary_size else ():
        table: Any = spec(dtype, 1, tokens, model.rotary_size)
        in_heads = [model.norm(model.head_size)] * 2
        across_heads = [model.norm(width) for width in model.qkv[:2]]
        for norms in [], in_heads, across_heads:
            yield BeforeAttention(qkv(), heads, Rotary(table, table, *norms))


def afters(model: Model, recipe: Recipe | None) -> Iterator[AfterAttention]:
    norm, rng_state = model.norm(model.hidden), spec("int64", 2)
    up, down = ((model.fc1,), model.hidden), ((model.hidden,), model.ffn)
    halves = (model.ffn,) * (model.fc1 // model.ffn), model.hidden
    joins: list[tuple[Join, bool]] = [(Join(), True), (Join(_DROPOUT), True)]
    if model.centers:
        joins += [(Join(rate, sum_norm=norm), False) for rate in (0.0, _DROPOUT)]
    else:
        joins += [(Join(branch_norm=norm), normed) for normed in (True, False)]
    for bias, (join, normed) in product({False, model.bias}, joins):
        projection = model.record(recipe, [((model.hidden,), model.qkv[0])], bias)
        mlp = model.record(recipe, [halves, down], bias, normed)
        state: Any = rng_state if join.dropout else None
        yield AfterAttention(projection, join, (mlp,), join, state)
        yield AfterAttention(projection, join, (mlp,), join, state, lean=True)
        if model.centers and normed:
            mlp = _transposed(model.record(recipe, [up, down], bias, normed))
            yield AfterAttention(_transposed(projection), join, (mlp,), join, state)


def _transposed(layer: Dense) -> Dense:
    """With weights of [in, out], as GPT-2 has them."""
    linears = []
    for linear in layer.linears:
        weight: Any = linear.weights[0]
        weights: Any = (Spec(weight.shape[::-1], weight.dtype),)
        linears.append(linear._replace(weights=weights, transposed=True))
    return layer._replace(linears=tuple(linears))


def _losses(model: Model, batch: int, tokens: int) -> Iterator[Call]:
    """On the logits, and without them. "sum" is for gradient accumulation."""
    targets, hidden = spec("int64", batch, tokens), model.hidden
    weight = spec(model.parameter_dtype, model.vocab, hidden)

    x = spec(model.parameter_dtype, batch, tokens, hidden)
    logits = spec(model.dtype, batch, tokens, model.vocab)
    for reduction in "mean", "sum":
        yield from train(partial(cross_entropy_rule, reduction=reduction), logits, targets)
        for softcap, one_chunk in product((None, SOFTCAP), (False, True)):
            options = reduction, -100, 0.0, softcap, model.dtype, one_chunk
            yield from train(linear_loss_rule, x, weight, targets, None, *options)


def _norm_in_head(model: Model) -> Iterator[Call]:
    """BERT's follows a linear layer, so under autocast its input is narrower than its weights."""

    def norm(x: Any, weights: Norm, dtype: str) -> Any:
        return normalized(x, *weights, None, dtype)[0]

    x = spec(model.dtype, *BLOCK_SHAPES[-1], model.hidden)
    for dtype in {model.dtype, model.parameter_dtype}:
        yield from train(norm, x, model.norm(model.hidden), dtype, odd_gradients=False)


def optimizer(dtype: str) -> Iterator[Call]:
    """Its kernels depend on types alone."""
    trace, size = Trace(), 256
    masters = {"float32": [False], "float16": [True], "bfloat16": [False, True]}[dtype]
    for has_master, is_coded in product(masters, (False, True)):
        moment = "float32" if has_master else dtype
        moment_spec = (uint8, codes.nbytes(size)) if is_coded else (moment, size)
        args: AdamWArgs = AdamWArgs(
            params=[trace.array(dtype, size)],
            grads=[trace.array(dtype, size)],
            exp_avgs=[trace.array(*moment_spec)],
            exp_avg_sqs=[trace.array(*moment_spec)],
            steps=[trace.array("float32")],
            masters=[trace.array("float32", size)] * has_master,
            settings=trace.array("float32", 1, len(Settings._fields)),
            amaxes=trace.array("float32", 1),
        )
        call(AdamWStep, (Roster((0,), (0,), (has_master,)), True), args)
    return (each for each, _ in trace.calls)
