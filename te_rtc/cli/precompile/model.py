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
            self._unfused(tokens)
            for recipe in self.recipes:
                self._casts(recipe, tokens)
                self._layers(recipe, tokens)
        if self.heads:
            self._attention()

    @property
    def _fc1(self) -> int:
        return self.ffn * len(ACTIVATIONS[self.activation].functions)

    def _stream(self, tokens: int) -> Outline:
        return Outline.of(self.parameter_dtype, tokens, self.hidden)

    def _norm_inputs(self, tokens: int, residual: bool) -> Arrays:
        x, gamma = self._stream(tokens), Outline.of(self.parameter_dtype, self.hidden)
        optional = {"beta": gamma if self.centers else None, "residual": x if residual else None}
        return {"x": x, "gamma": gamma} | {name: a for name, a in optional.items() if a}

    def _unfused(self, tokens: int) -> None:
        """The norm and the activation as layers of their own, with no cast."""
        for dtype, residual in product({self.dtype, self.parameter_dtype}, (False, True)):
            norm = Norm(zero_centered_gamma=self.zero_centered_gamma, dtype=dtype)
            _train(norm, self._norm_inputs(tokens, residual))
        _train(Activation(self.activation), {"x": Outline.of(self.dtype, tokens, self._fc1)})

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
        rule = Dense(recipe, self.dtype)
        norm = Norm(zero_centered_gamma=self.zero_centered_gamma, dtype=self.dtype)
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        mlp = (self._fc1, self.hidden), (self.hidden, self.ffn)
        widths = {self.hidden, self.ffn, queries, keys, queries + 2 * keys} - {0}
        shapes = {(width, self.hidden) for width in widths} | {(self.hidden, queries or self.ffn)}

        for dtype in {self.dtype, self.parameter_dtype}:
            for shape in shapes | set(mlp):
                self._dense(rule, {"x": Outline.of(dtype, tokens, shape[1])}, shape)
            x = Outline.of(dtype, tokens, self.hidden)
            self._dense(replace(rule, activation=self.activation), {"x": x}, *mlp)
        for residual in False, True:
            inputs = self._norm_inputs(tokens, residual)
            for width in widths:
                self._dense(replace(rule, norm=norm), inputs, (width, self.hidden))
            self._dense(replace(rule, norm=norm, activation=self.activation), inputs, *mlp)

    def _dense(self, rule: Dense, inputs: Arrays, *shapes: tuple[int, int]) -> None:
        inputs = dict(inputs)
        for i, shape in enumerate(shapes):
            inputs[f"weight{i}"] = Outline.of(self.parameter_dtype, *shape)
            if self.bias:
                inputs[f"bias{i}"] = Outline.of(self.parameter_dtype, shape[0])
            if isinstance(rule.recipe, DelayedScaling):
                inputs |= {f"{role}{i}_scale": Outline.of("float32", 1) for role in DELAYED_ROLES}
        _train(rule, inputs)
        _train(replace(rule, recasts=True), inputs)  # as under FSDP
        _train(rule, inputs, frozen=("x",))  # a model's first layer

    def _attention(self) -> None:
        """Masks, lengths and layouts come at run time, but lengths add a kernel that reads them."""
        dtype = "bfloat16" if self.dtype == "float32" else self.dtype
        q, kv = (Outline.of(dtype, 2, 64, n, self.head_size) for n in (self.heads, self.kv_heads))
        ends, state = Outline.of("int32", 3), Outline.of("int64", 2)
        for dropout, deterministic, padded in product((0.0, 0.1), (False, True), (False, True)):
            inputs = {"q": q, "k": kv, "v": kv}
            inputs |= {"rng_state": state} if dropout else {}
            inputs |= {"cu_seqlens_q": ends, "cu_seqlens_kv": ends} if padded else {}
            _train(Attention(dropout=dropout, deterministic=deterministic), inputs)


def _train(rule: Rule, inputs: Arrays, frozen: tuple[str, ...] = ()) -> None:
    """A forward pass alone, and both passes."""
    rule.forward(inputs, {})
    wanted = {name: array.dtype for name, array in inputs.items() if name not in frozen}
    results, saved = rule.forward(inputs, wanted)
    rule.backward(saved, results, wanted)
    if not isinstance(rule, Attention):
        rule.backward(saved, {name: y.broadcast() for name, y in results.items()}, wanted)
