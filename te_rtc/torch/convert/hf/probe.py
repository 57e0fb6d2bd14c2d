"""Checks a block's own forward against its family's formula, with no use of the block's weights.

A copy of the block runs a few tokens on the CPU in float64, with a small random function in the
place of each part. Equal results and gradients show that the parts are wired as the family says.
A few tokens cannot show a clamp, or a term for far positions, so between its parts the forward may
use only the operations that the formula has.
"""

import copy
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from te_rtc.interop import torch_private
from te_rtc.ops.activation.functions import ACTIVATIONS, LINEAR, Options
from te_rtc.torch.convert.hf import attention
from te_rtc.torch.convert.hf.families import Family, JoinParts
from te_rtc.torch.convert.likeness import Checks
from te_rtc.torch.convert.patterns import NoMatch
from te_rtc.training.heads import Heads

_BATCH, _TOKENS = 2, 5
_DROPOUT = 0.25
_INDEX = "layer_idx"
_TOLERANCE = 1e-5  # a forward may pass through float32
_OPERATIONS = {
    *("add", "mul", "neg", "cat", "chunk", "split", "__getitem__", "__get__", "dim", "size"),
    *("contiguous", "flatten", "permute", "reshape", "transpose", "unflatten", "unsqueeze", "view"),
    *("float", "to", "type_as"),
}
ATTENTION_OPTIONS = {"scaling", "sliding_window", "softcap", "is_causal"}


class Reading(NamedTuple):
    parameters: tuple[str, ...]  # of the forward, in their order
    heads: Heads
    head_size: int
    activation: str | None
    options: dict[str, Any]  # that the block gives to the attention interface


def read(block: nn.Module, family: Family, checks: Checks) -> Reading:
    """Raises NoMatch unless `block` computes the formula, in training and with a KV cache.

    Blocks that differ only in their index share one check, unless their forward looks at it.
    """
    shared = checks.once(_read_at_any_index, block, family, index=_INDEX)
    return shared or _read(block, family, hides_index=False)


def _read_at_any_index(block: nn.Module, family: Family) -> Reading | None:
    try:
        return _read(block, family, hides_index=True)
    except NoMatch:
        return None


def _read(block: nn.Module, family: Family, hides_index: bool) -> Reading:
    try:
        with torch.inference_mode(False), torch.enable_grad(), torch.device("cpu"):
            activation = None if family.own_mlp else _activation_name(block, family, hides_index)
            probe = _Probe(block, family, hides_index)
            training, evaluating = probe.run(training=True), probe.run(training=False)
    except NoMatch:
        raise
    except Exception as error:  # whatever the block's own code makes of the stand-ins
        raise NoMatch(f"its forward cannot be checked ({type(error).__name__})") from error
    if training != evaluating:
        raise NoMatch("its attention differs between training and evaluation")
    return Reading(probe.parameters, probe.heads, probe.dim, activation, training)


def _activation_name(block: nn.Module, family: Family, hides_index: bool) -> str:
    """Identifies it by its values, so a formula that is written out matches, and clipping fails."""
    x = np.concatenate([np.linspace(-12, 12, 97), [-200, -50, 50, 200, 1e4]])
    twin = torch_private.bare_copy(block.get_submodule(family.activation))
    if hides_index:
        _hide_index(twin)
    expected_gate = LINEAR if family.gated else None
    with torch.random.fork_rng([]):
        values = [twin.train(mode)(torch.tensor(x)).numpy() for mode in (True, False)]
    for name, (function, gate) in ACTIVATIONS.items():
        with np.errstate(over="ignore"):
            expected = function.at(x, Options())[0]
        if gate is expected_gate and np.allclose(values, expected, 1e-6, 1e-6):
            return name
    raise NoMatch(f"te_rtc has no kernel for its activation, {type(twin).__name__}")


class _Census(TorchFunctionMode):  # type: ignore[misc]
    """Refuses any operation outside _OPERATIONS before it runs, so none draws random numbers."""

    watches = True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.watches and func.__name__ not in _OPERATIONS:
            raise NoMatch(f"its forward also computes {func.__name__}")
        return func(*args, **kwargs or {})

    @contextmanager
    def paused(self) -> Iterator[None]:
        watched, self.watches = self.watches, False
        yield
        self.watches = watched


class _HiddenIndex:
    """A layer's index, which can be handed to the KV cache but not looked at."""

    def _refuse(self, *_: object) -> NoReturn:
        raise NoMatch("its forward depends on its index")

    __getattribute__ = __eq__ = __hash__ = __bool__ = __repr__ = _refuse


def _hide_index(twin: nn.Module) -> None:
    for module in twin.modules():
        if type(vars(module).get(_INDEX)) is int:
            vars(module)[_INDEX] = _HiddenIndex()


class _StandIn(nn.Module):  # type: ignore[misc]
    """A random function in the place of one part of the block.

    Each result depends on the whole last axis and is not linear, so any other order of the parts
    gives other results.
    """

    def __init__(self, probe: "_Probe", outputs: int | None = None) -> None:
        super().__init__()
        self.probe, self.outputs = probe, outputs
        self.weights: list[Tensor] = []

    def forward(self, x: Tensor) -> Tensor:
        with self.probe.census.paused():
            if not self.weights:
                inputs, draw = x.shape[-1], self.probe.draw
                self.weights += draw(inputs, 1) * inputs**-0.5, *draw(2, self.outputs or inputs)
            mixing, slopes, phases = self.weights
            return torch.sin(x.double() @ mixing * slopes + phases)


class _Probe:
    """Runs a copy of the block on stand-ins. It also plays the KV cache and attention itself."""

    def __init__(self, block: nn.Module, family: Family, hides_index: bool) -> None:
        self.family, self.census = family, _Census()
        self._generator = torch.Generator().manual_seed(0)
        self.parameters = tuple(inspect.signature(type(block).forward).parameters)[1:]

        sizes = {path: block.get_submodule(path)._sizes() for path in family.linears}
        self._features, inner = sizes[family.projection][::-1]
        self.dim = getattr(block.get_submodule(family.attention), family.head_size)
        keys = (sum(sizes[path][1] for path in family.qkv) - inner) // 2
        self.heads = Heads(inner // self.dim, keys // self.dim, interleaved=False, tokens="bs")
        self._norms_heads = {
            path: block.get_submodule(path).weight.shape == (self.dim,)
            for path in filter(None, (family.q_norm, family.k_norm))
        }

        others = *family.norms, *family.dropouts, *(family.called or [family.activation])
        self._parts = {path: _StandIn(self, sizes[path][1]) for path in family.linears}
        self._parts |= {path: _StandIn(self) for path in others}
        self._cached = _StandIn(self), _StandIn(self)
        self._twin = self._twin_of(block, "")
        if hides_index:
            _hide_index(self._twin)
        self._attention = self._twin.get_submodule(family.attention)
        self._attention.config = config = copy.copy(self._attention.config)
        config._attn_implementation = {"": "sdpa"}
        attention.wrap_sdpa()
        setattr(self._attention, attention.FUNCTION, self._attend)
        owner, _, name = family.attention_dropout.rpartition(".")
        setattr(self._twin.get_submodule(owner), name, _DROPOUT)
        self._mask = object()
        self._options: list[dict[str, Any]] = []

    def draw(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32).double()

    def _twin_of(self, module: nn.Module, prefix: str) -> nn.Module:
        """A copy with no hooks, so that nothing that the forward does reaches the model."""
        twin = torch_private.bare_copy(module)
        for name, child in torch_private.children(module).items():
            if child is not None:
                path = prefix + name
                twin.add_module(name, self._parts.get(path) or self._twin_of(child, f"{path}."))
        return twin

    def run(self, training: bool) -> dict[str, Any]:
        """Gives the options that attention was called with."""
        family, twin = self.family, self._twin.train(training)
        twin.gradient_checkpointing = False
        x = self.draw(_BATCH, _TOKENS, self._features).requires_grad_()
        turning = self.dim // 4 * 2 if family.rotary == "partial" and training else self.dim
        tables = tuple(self.draw(2, _BATCH, _TOKENS, turning))
        offered = {
            "attention_mask": self._mask,
            "position_embeddings": tables,
            "position_ids": torch.arange(_TOKENS)[None],
            **dict.fromkeys(attention.CACHE_NAMES, None if training else self),
        }
        given = {name: value for name, value in offered.items() if name in self.parameters}
        caches = any(value is self for value in given.values())

        before, self._options = _attributes(twin), []
        with self.census:
            y = type(twin).forward(twin, x, **given)
        if _attributes(twin) != before:
            raise NoMatch("its forward stores something in the block")
        if len(self._options) != 1:
            raise NoMatch("its forward does not call transformers' attention interface once")
        if not (isinstance(y, Tensor) and self._agree(y, self._formula(x, tables, caches), x)):
            raise NoMatch(f"its forward differs from that of a {family.name} block")
        return _constant_options(self._options[0], _DROPOUT if training else 0)

    def _agree(self, y: Tensor, expected: Tensor, x: Tensor) -> bool:
        if y.shape != expected.shape:
            return False
        dy = self.draw(*y.shape)
        gradients = (torch.autograd.grad(each, x, dy)[0] for each in (y, expected))
        pairs = (y, expected), tuple(gradients)
        return all((a - b).norm() <= _TOLERANCE * b.norm() for a, b in pairs)

    def update(self, k: Tensor, v: Tensor, layer: int, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        if layer is not self._attention.layer_idx and layer != self._attention.layer_idx:
            raise NoMatch("its forward uses the KV cache of another layer")
        return self._cached[0](k), self._cached[1](v)

    def _attend(
        self, module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, **options: Any
    ) -> tuple[Tensor, None]:
        if attention_mask is not self._mask:
            raise NoMatch("its forward changes the attention mask")
        self._options.append(options)
        with self.census.paused():
            return _mixed(q, k, v), None

    def _part(self, path: str | None, x: Tensor) -> Tensor:
        return self._parts[path](x) if path else x

    def _formula(self, x: Tensor, tables: tuple[Tensor, ...], caches: bool) -> Tensor:
        """What training/block.py computes."""
        family, part = self.family, self._part

        def side_by_side(paths: tuple[str, ...], x: Tensor) -> Tensor:
            return torch.cat([part(path, x) for path in paths], -1)

        def heads(x: Tensor, norm: str | None = None) -> Tensor:
            if norm and self._norms_heads[norm]:
                return part(norm, x.unflatten(-1, (-1, self.dim))).transpose(1, 2)
            return part(norm, x).unflatten(-1, (-1, self.dim)).transpose(1, 2)

        def join(y: Tensor, x: Tensor, paths: JoinParts) -> Tensor:
            return part(paths.sum_norm, x + part(paths.branch_norm, part(paths.dropout, y)))

        queries, groups, *_ = self.heads
        qkv = side_by_side(family.qkv, part(family.attention_norm, x))
        q, k, v = qkv.split([count * self.dim for count in (queries, groups, groups)], -1)
        q, k, v = heads(q, family.q_norm), heads(k, family.k_norm), heads(v)
        if family.rotary:
            q, k = _rotated(q, *tables), _rotated(k, *tables)
        if caches:
            k, v = self.update(k, v, self._attention.layer_idx)
        x = join(part(family.projection, _mixed(q, k, v).flatten(2)), x, family.first_join)

        if family.own_mlp:
            return x + part(family.own_mlp, part(family.mlp_norm, x))
        up = side_by_side(family.up, part(family.mlp_norm, x))
        gate, factor = up.chunk(2, -1) if family.gated else (up, 1)
        return join(
            part(family.down, part(family.activation, gate) * factor), x, family.second_join
        )


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = cos.shape[-1] // 2
    a, b, rest = x.split([half, half, x.shape[-1] - 2 * half], -1)
    turned = torch.cat([a, b], -1) * cos[:, None] + torch.cat([-b, a], -1) * sin[:, None]
    return torch.cat([turned, rest], -1)


def _mixed(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    weights = F.softmax(q.double() @ k.mT * q.shape[-1] ** -0.5, -1)
    return (weights @ v).transpose(1, 2).contiguous()


def _attributes(module: nn.Module) -> list[tuple[str, int]]:
    return [(name, id(value)) for each in module.modules() for name, value in vars(each).items()]


def _constant_options(options: dict[str, Any], dropout: float) -> dict[str, Any]:
    if options.pop("dropout", 0) != dropout:
        raise NoMatch("its attention takes its dropout from elsewhere")
    handed_on = "position_ids", "use_cache"
    options = {n: value for n, value in options.items() if value is not None and n not in handed_on}
    for name, value in options.items():
        if name not in ATTENTION_OPTIONS or not isinstance(value, int | float):
            raise NoMatch(f"its attention takes {name}")
    return options
