"""The calls that training and evaluating a transformer make, on arrays that have no memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from te_rtc.cli.precompile.passes import spec, swapped, train
from te_rtc.core.quantizers import Layout
from te_rtc.core.spec import Spec
from te_rtc.interop.abstract import Trace
from te_rtc.interop.kind import Call
from te_rtc.ops.activation.functions import ACTIVATIONS
from te_rtc.ops.activation.gradient import activation_rule
from te_rtc.ops.attention.gradient import attention_rule
from te_rtc.ops.cast.dequantize import dequantize
from te_rtc.ops.cast.quantize import quantize
from te_rtc.ops.cast.stacked import quantize_stacked
from te_rtc.ops.norm.gradient import normalized
from te_rtc.training import DelayedScaling, Recipe, state
from te_rtc.training.heads import Heads
from te_rtc.training.layers import Attention, Dense, Norm, ScalingState, dense, transformer_layer
from te_rtc.training.linear import Linear

# No kernel depends on the number of tokens, but whether a GEMM pads or copies an operand does.
# One of each kind: none, one, thin or not, and each alignment of a transposed row.
TOKENS = (0, 1, 2, 4, 8, 16, 31, 33, 34, 36, 40, 48, 64, 128, 256)
BATCHES = 1, 3  # a view of a single sequence has one stride fewer
SOFTCAP = 30.0  # only whether there is one chooses a kernel
_ATTENTION_LENGTHS = (64, 64), (1, 4096)  # of queries and keys; in the second, keys are split
_LAYOUTS: tuple[Layout, ...] = "rowwise", "colwise", "both"

_Gemm = tuple[tuple[int, ...], int]  # the rows of each part of its weight, and the columns


@dataclass(frozen=True)
class Model:
    hidden: int
    ffn: int
    heads: int
    kv_heads: int
    head_size: int
    rotary_size: int  # the channels of a head that RoPE turns
    sinks: bool  # of attention
    softcap: bool
    fp8_attention: bool
    vocab: int
    activation: str
    centers: bool  # LayerNorm; else RMSNorm
    zero_centered_gamma: bool
    bias: bool
    dtype: str  # of the layers' results
    parameter_dtype: str  # also the residual's; float32 under autocast
    recipes: tuple[Recipe | None, ...]

    def calls(self) -> Iterator[Call]:
        for tokens in TOKENS:
            for batch in BATCHES:
                yield from self._unfused(batch, tokens)
            for recipe in self.recipes:
                yield from self._casts(recipe, tokens) if recipe else ()
                yield from self._layers(recipe, tokens)
                for batch in BATCHES:
                    yield from self._views(recipe, batch, tokens)
                    yield from self._whole_layers(recipe, batch, tokens)
        if self.heads:
            yield from self._attention()

    @property
    def fc1(self) -> int:
        return self.ffn * len(ACTIVATIONS[self.activation].functions)

    @property
    def qkv(self) -> tuple[int, int, int]:
        keys = self.kv_heads * self.head_size
        return self.heads * self.head_size, keys, keys

    def norm(self, width: int) -> Any:
        gamma: Any = spec(self.parameter_dtype, width)
        return Norm(gamma, gamma if self.centers else None, 1e-5, self.zero_centered_gamma)

    def _unfused(self, batch: int, tokens: int) -> Iterator[Call]:
        """The norms and the activation as layers of their own, with no cast."""

        def norm(x: Any, weights: Norm, dtype: str, residual: Any = None) -> Any:
            y, summed = normalized(x, *weights, residual, dtype)
            return y if residual is None else (y, summed)

        hidden = spec(self.parameter_dtype, batch, tokens, self.hidden)
        for dtype in {self.dtype, self.parameter_dtype}:
            for x, residual in (hidden, None), (hidden, hidden), (swapped(hidden, 0), None):
                yield from train(norm, x, self.norm(self.hidden), dtype, residual)
            for heads in {self.heads, self.kv_heads} - {0}:
                q_or_k = spec(self.dtype, batch, tokens, heads, self.head_size)
                for x in q_or_k, swapped(q_or_k, 1):
                    yield from train(norm, x, self.norm(self.head_size), dtype)
        wide = spec(self.dtype, batch, tokens, self.fc1)
        for x in wide, swapped(wide, 0):
            yield from train(activation_rule, x, self.activation)

    def _casts(self, recipe: Recipe, tokens: int) -> Iterator[Call]:
        """What a program on the array API does with the recipe's quantizer."""
        trace = Trace()
        x, scale = trace.array(self.dtype, tokens, self.hidden), trace.array("float32", 1)
        for layout in _LAYOUTS:
            for dtype in {self.dtype, "float32"}:
                dequantize(quantize(x, recipe.plain_quantizer("input", layout, scale)), dtype=dtype)
        if isinstance(recipe, DelayedScaling):
            recipe.update("input", trace.array("float32", 2, 1), scale)
        return (call for call, _ in trace.calls)

    def _layers(self, recipe: Recipe | None, tokens: int) -> Iterator[Call]:
        """A TransformerLayer's parts, and the layers of a model after `convert`."""
        queries, keys, _ = self.qkv
        widths = {self.hidden, self.ffn, queries, keys, queries + 2 * keys} - {0}
        mlp = ((self.fc1,), self.hidden), ((self.hidden,), self.ffn)
        halves = ((self.ffn,) * (self.fc1 // self.ffn), self.hidden), mlp[1]
        shapes = {((width,), self.hidden) for width in widths} | set(mlp)
        shapes.add(((self.hidden,), queries or self.ffn))

        for dtype in {self.dtype, self.parameter_dtype}:
            for shape in shapes:
                yield from self._dense(recipe, spec(dtype, tokens, shape[1]), [shape])
            yield from self._dense(recipe, spec(dtype, tokens, self.hidden), list(halves))
        x = spec(self.parameter_dtype, tokens, self.hidden)
        rows = [(width,) for width in widths] + [self.qkv] * bool(self.heads)
        for residual in None, x:
            for each in [[(parts, self.hidden)] for parts in rows] + [list(mlp)]:
                yield from self._dense(recipe, x, each, normed=True, residual=residual)

    def _views(self, recipe: Recipe | None, batch: int, tokens: int) -> Iterator[Call]:
        """Inputs whose rows have two strides, as after a transpose or a slice."""
        plain = spec(self.parameter_dtype, batch, tokens, self.hidden)
        view, square = swapped(plain, 0), [((self.hidden,), self.hidden)]
        for dtype in {self.dtype, self.parameter_dtype}:
            yield from self._dense(recipe, swapped(spec(dtype, *plain.shape), 0), square)
        for x, residual in (view, None), (plain, view), (plain, plain):
            yield from self._dense(recipe, x, square, normed=True, residual=residual)

    def _whole_layers(self, recipe: Recipe | None, batch: int, tokens: int) -> Iterator[Call]:
        if not self.heads or not self.dtype == self.parameter_dtype != "float32":
            return
        plain = spec(self.dtype, batch, tokens, self.hidden)
        layouts = (self.qkv, False), ((sum(self.qkv),), False), ((sum(self.qkv),), True)
        for x, (rows, interleaved) in product((plain, swapped(plain, 0)), layouts):
            parts: tuple[Any, ...] = (
                self.record(recipe, [(rows, self.hidden)], self.bias, normed=True),
                Heads(self.heads, self.kv_heads, interleaved, "bs"),
                Attention(),
                self.record(recipe, [((self.hidden,), self.qkv[0])], self.bias),
                self.record(
                    recipe,
                    [((self.fc1,), self.hidden), ((self.hidden,), self.ffn)],
                    self.bias,
                    normed=True,
                ),
            )
            yield from train(transformer_layer, x, *parts)

    def record(
        self,
        recipe: Recipe | None,
        gemms: Sequence[_Gemm],
        bias: bool,
        normed: bool = False,
        recasts: bool = False,
    ) -> Dense:
        linears = []
        for parts, inputs in gemms:
            weights: Any = tuple(spec(self.parameter_dtype, rows, inputs) for rows in parts)
            biases: Any = tuple(spec(self.parameter_dtype, rows) for rows in parts if bias)
            linears.append(Linear(weights, biases, recipe, recasts=recasts))
        scales = None
        if isinstance(recipe, DelayedScaling):
            vector: Any = spec("int32", state.words(recipe, len(gemms)))
            scales = ScalingState(vector, records=True)
        norm = self.norm(self.hidden) if normed else None
        return Dense(tuple(linears), norm, self.activation if len(gemms) > 1 else None, scales)

    def _dense(
        self,
        recipe: Recipe | None,
        x: Spec,
        gemms: Sequence[_Gemm],
        normed: bool = False,
        residual: Spec | None = None,
    ) -> Iterator[Call]:
        for bias in {False, self.bias}:
            layer = self.record(recipe, gemms, bias, normed)
            sharded = self.record(recipe, gemms, bias, normed, recasts=True)
            yield from train(dense, x, layer, self.dtype, residual)
            yield from train(dense, x, sharded, self.dtype, residual)
            yield from train(dense, x, layer, self.dtype, residual, frozen=0)  # a first layer
        if recipe and recipe.measures_weights:
            yield from _casts_by_guesses(recipe, self.parameter_dtype, gemms)

    def _attention(self) -> Iterator[Call]:
        """Windows and layouts come at run time. Lengths add a kernel, and a mask is a bias."""
        dtype = "bfloat16" if self.dtype == "float32" else self.dtype
        lengths = {"cu_seqlens_q": spec("int32", 2), "cu_seqlens_kv": spec("int32", 2)}
        sinks = [spec(each, self.heads) for each in {dtype, "float32"}] if self.sinks else [None]
        softcap = SOFTCAP if self.softcap else None

        def attention(q: Any, k: Any, v: Any, options: dict[str, Any]) -> Any:
            return attention_rule(q, k, v, **options)

        for queries, keys in _ATTENTION_LENGTHS:
            q = spec(dtype, 1, queries, self.heads, self.head_size)
            kv = spec(dtype, 1, keys, self.kv_heads, self.head_size)
            paddings: tuple[dict[str, Spec], ...] = (
                {},
                lengths,
                {"bias": spec(dtype, 1, 1, 1, keys)},
            )
            for dropout, deterministic, padding, sink in product(
                (0.0, 0.1), (False, True), paddings, sinks
            ):
                options: dict[str, Any] = {**padding, "sinks": sink, "softcap": softcap}
                options |= {"dropout": dropout, "deterministic": deterministic}
                options["rng_state"] = spec("int64", 2) if dropout else None
                yield from train(attention, q, kv, kv, options, frozen=3, odd_gradients=False)
            for deterministic, padding in product((False, True), paddings[:2] * self.fp8_attention):
                options = {**padding, "deterministic": deterministic, "fp8": True}
                yield from train(attention, q, kv, kv, options, frozen=3, odd_gradients=False)


def _casts_by_guesses(recipe: Recipe, dtype: str, gemms: Sequence[_Gemm]) -> Iterator[Call]:
    """Of weights whose amaxes our optimizer leaves for the layers."""
    trace = Trace()
    for (parts, inputs), layout in product(gemms, _LAYOUTS):
        weights = [trace.array(dtype, rows, inputs) for rows in parts]
        guesses = [trace.array("float32", 1) for _ in parts]
        quantize_stacked(weights, recipe.quantizer("weight", layout), guesses)
    return (call for call, _ in trace.calls)
