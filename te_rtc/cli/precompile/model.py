"""The calls that training and evaluating a transformer make, on arrays that have no memory."""

from dataclasses import dataclass, replace
from itertools import product

from te_rtc.array.cast import dequantize, quantize
from te_rtc.core.quantizers import Layout
from te_rtc.interop.kind import Arrays
from te_rtc.interop.outline import Outline
from te_rtc.ops.activation.functions import ACTIVATIONS
from te_rtc.training import Activation, Attention, DelayedScaling, Dense, Norm, Recipe, Rule
from te_rtc.training.recipes import DELAYED_ROLES

# No kernel depends on the number of tokens, but whether a product pads or copies an operand does.
# One of each kind: none, one, thin or not, and each alignment of a transposed row.
_TOKENS = (0, 1, 2, 4, 8, 16, 31, 33, 34, 36, 40, 48, 64, 128, 256)
_BATCHES = 1, 3  # a view of a single sequence has one stride fewer
_LAYOUTS: tuple[Layout, ...] = "rowwise", "colwise", "both"


@dataclass(frozen=True)
class Model:
    hidden: int
    ffn: int
    heads: int
    kv_heads: int
    head_size: int
    activation: str
    centers: bool  # LayerNorm; else RMSNorm
    zero_centered_gamma: bool
    bias: bool
    dtype: str  # of the layers' results
    parameter_dtype: str  # also the residual stream's; float32 under autocast
    recipes: tuple[Recipe, ...]

    def rehearse(self) -> None:
        for tokens in _TOKENS:
            for batch in _BATCHES:
                self._unfused(batch, tokens)
            for recipe in self.recipes:
                self._casts(recipe, tokens)
                self._layers(recipe, tokens)
                for batch in _BATCHES:
                    self._views(recipe, batch, tokens)
        if self.heads:
            self._attention()

    @property
    def _fc1(self) -> int:
        return self.ffn * len(ACTIVATIONS[self.activation].functions)

    def _norm(self, dtype: str) -> Norm:
        return Norm(zero_centered_gamma=self.zero_centered_gamma, dtype=dtype)

    def _norm_inputs(self, x: Outline, residual: Outline | None = None) -> Arrays:
        gamma = Outline.of(self.parameter_dtype, x.shape[-1])
        optional = {"beta": gamma if self.centers else None, "residual": residual}
        return {"x": x, "gamma": gamma} | {name: a for name, a in optional.items() if a}

    def _unfused(self, batch: int, tokens: int) -> None:
        """The norms and the activation as layers of their own, with no cast."""
        stream = Outline.of(self.parameter_dtype, batch, tokens, self.hidden)
        for dtype in {self.dtype, self.parameter_dtype}:
            for x, residual in (stream, None), (stream, stream), (stream.swapped(0), None):
                _train(self._norm(dtype), self._norm_inputs(x, residual))
            for heads in {self.heads, self.kv_heads} - {0}:
                q_or_k = Outline.of(self.dtype, batch, tokens, heads, self.head_size)
                for x in q_or_k, q_or_k.swapped(1):
                    _train(self._norm(dtype), self._norm_inputs(x))
        wide = Outline.of(self.dtype, batch, tokens, self._fc1)
        for x in wide, wide.swapped(0):
            _train(Activation(self.activation), {"x": x})

    def _casts(self, recipe: Recipe, tokens: int) -> None:
        """What a program on the array API does with the recipe's quantizer."""
        x = Outline.of(self.dtype, tokens, self.hidden)
        for layout in _LAYOUTS:
            how = recipe.quantizer("input", layout, Outline.of("float32", 1))
            for dtype in {self.dtype, "float32"}:
                dequantize(quantize(x, how), dtype=dtype)
        if isinstance(recipe, DelayedScaling):
            recipe.update("input", Outline.of("float32", 2, 1), Outline.of("float32", 1))

    def _layers(self, recipe: Recipe, tokens: int) -> None:
        """A TransformerLayer's products, and those of a model after `convert`."""
        rule, norm = Dense(recipe, self.dtype), self._norm(self.dtype)
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        mlp = (self._fc1, self.hidden), (self.hidden, self.ffn)
        widths = {self.hidden, self.ffn, queries, keys, queries + 2 * keys} - {0}
        shapes = {(width, self.hidden) for width in widths} | {(self.hidden, queries or self.ffn)}

        for dtype in {self.dtype, self.parameter_dtype}:
            for shape in shapes | set(mlp):
                self._dense(rule, {"x": Outline.of(dtype, tokens, shape[1])}, shape)
            x = Outline.of(dtype, tokens, self.hidden)
            self._dense(replace(rule, activation=self.activation), {"x": x}, *mlp)
        stream = Outline.of(self.parameter_dtype, tokens, self.hidden)
        for residual in None, stream:
            inputs = self._norm_inputs(stream, residual)
            for width in widths:
                self._dense(replace(rule, norm=norm), inputs, (width, self.hidden))
            self._dense(replace(rule, norm=norm, activation=self.activation), inputs, *mlp)

    def _views(self, recipe: Recipe, batch: int, tokens: int) -> None:
        """Inputs whose rows have two strides, as after a transpose or a slice."""
        dense = Outline.of(self.parameter_dtype, batch, tokens, self.hidden)
        rule, view = Dense(recipe, self.dtype), dense.swapped(0)
        square = self.hidden, self.hidden
        for dtype in {self.dtype, self.parameter_dtype}:
            self._dense(rule, {"x": Outline.of(dtype, *dense.shape).swapped(0)}, square)
        for x, residual in (view, None), (dense, view), (dense, dense):
            normed = replace(rule, norm=self._norm(self.dtype))
            self._dense(normed, self._norm_inputs(x, residual), square)

    def _dense(self, rule: Dense, inputs: Arrays, *shapes: tuple[int, int]) -> None:
        inputs, biases = dict(inputs), {}
        for i, shape in enumerate(shapes):
            inputs[f"weight{i}"] = Outline.of(self.parameter_dtype, *shape)
            biases[f"bias{i}"] = Outline.of(self.parameter_dtype, shape[0])
            if isinstance(rule.recipe, DelayedScaling):
                inputs |= {f"{role}{i}_scale": Outline.of("float32", 1) for role in DELAYED_ROLES}
        for each in (inputs, inputs | biases) if self.bias else (inputs,):
            _train(rule, each)
            _train(replace(rule, recasts=True), each)  # as under FSDP
            _train(rule, each, frozen=("x",))  # a model's first layer

    def _attention(self) -> None:
        """Windows and layouts come at run time. Lengths add a kernel, and a mask is a bias."""
        dtype = "bfloat16" if self.dtype == "float32" else self.dtype
        q, kv = (Outline.of(dtype, 2, 64, n, self.head_size) for n in (self.heads, self.kv_heads))
        ends, state = Outline.of("int32", 3), Outline.of("int64", 2)
        lengths = {"cu_seqlens_q": ends, "cu_seqlens_kv": ends}
        paddings: tuple[Arrays, ...] = {}, lengths, {"bias": Outline.of(dtype, 2, 1, 1, 64)}
        for dropout, deterministic, padding in product((0.0, 0.1), (False, True), paddings):
            inputs = {"q": q, "k": kv, "v": kv} | padding
            inputs |= {"rng_state": state} if dropout else {}
            _train(Attention(dropout=dropout, deterministic=deterministic), inputs, ("bias",))


def _train(rule: Rule, inputs: Arrays, frozen: tuple[str, ...] = ()) -> None:
    """A forward pass alone, and both passes, with gradients that are dense, of a sum, or views."""
    rule.forward(inputs, {})
    wanted = {name: array.dtype for name, array in inputs.items() if name not in frozen}
    results, saved = rule.forward(inputs, wanted)
    rule.backward(saved, results, wanted)
    if not isinstance(rule, Attention):
        rule.backward(saved, {name: y.broadcast() for name, y in results.items()}, wanted)
        for name, y in results.items():
            for axis in range(2 if y.spec.ndim > 2 else 0):
                rule.backward(saved, results | {name: y.swapped(axis)}, wanted)
