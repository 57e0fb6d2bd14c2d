"""An attention call described by its sequences, and the arrays that hold it in any layout."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

import ml_dtypes
import numpy as np

import te_rtc as te
from tests.emulator.machine import summed_in_any_order
from tests.ops.arrays import VIEWS

FORMATS = ("bshd", "sbhd", "bhsd", "thd")
SEPARATE = tuple(f"{q}_{kv}_{kv}" for q in FORMATS for kv in FORMATS)
PACKED_KV = ("bshd_bs2hd", "bshd_bsh2d", "sbhd_sb2hd", "sbhd_sbh2d", "thd_t2hd", "thd_th2d")
PACKED_QKV = ("bs3hd", "bsh3d", "sb3hd", "sbh3d", "t3hd", "th3d")
RNG_STATE = (0x1234_5678_9ABC_DEF0, -0x0FED_CBA9_8765_4321)


@dataclass(frozen=True)
class Side:
    """Where the queries or the keys lie in an array [batch, tokens, ...]."""

    batch: int
    tokens: int
    spans: list  # the index of each sequence
    lengths: list
    arguments: dict

    @staticmethod
    def of(name, lengths, ragged, padding, least_tokens=0):
        count, spare = len(lengths), 3 if padding else 0
        gap = 7 if ragged and padding == "gaps" else 0
        starts = list(accumulate((n + gap for n in lengths), initial=gap))
        tokens = max((starts[-1] if ragged else max(lengths, default=0)) + spare, least_tokens)
        if ragged:
            spans = [np.s_[0, start : start + n] for start, n in zip(starts, lengths, strict=False)]
        else:
            lengths = lengths if padding else [tokens] * count
            spans = [np.s_[index, :n] for index, n in enumerate(lengths)]
        arguments = {}
        if ragged or padding:
            arguments[f"cu_seqlens_{name}"] = np.cumsum([0, *lengths], dtype="int32")
        if gap:
            arguments[f"offsets_{name}"] = np.array(starts, "int32")
        return Side(1 if ragged else count, tokens, spans, lengths, arguments)

    @property
    def real(self):
        real = np.zeros((self.batch, self.tokens), bool)
        for span in self.spans:
            real[span] = True
        return real


@dataclass(frozen=True)
class Case:
    dtype: type = ml_dtypes.bfloat16
    dims: tuple = (64, 64)  # of q and k, and of v
    heads: tuple = (2, 1)  # of q, and of k and v
    queries: tuple = (70, 37)  # in each sequence. Unpadded batches take the longest for all.
    keys: tuple = (53, 90)
    layout: str = "bshd"
    padding: str | None = None  # "tail", or "gaps" between ragged sequences too. It holds NaN.
    view: str = "dense"
    scale: float | None = None
    causal: str | None = None
    window: tuple = (-1, -1)
    bias: str | None = None  # its axes: the end of "bhqk", with 1 where it broadcasts
    bias_dtype: type | None = None
    bias_type: str = "post_scale"
    bias_excess: int = 0  # over the longest sequence, on a ragged side
    alibi: bool = False
    sinks: type | None = None  # their dtype
    softcap: float | None = None
    dropout: float = 0.0
    deterministic: bool = False
    dlse: bool = False  # whether lse has a gradient


# Each kernel is slow to compile for the CPU, so these are all that it runs.
PLAIN = Case()
CAUSAL = Case(causal="bottom_right")
WIDE = Case(dims=(128, 128), causal="top_left", deterministic=True)
BIASED = Case(np.float16, (40, 24), bias="bhqk", causal="bottom_right")
LOADED = Case(bias="1hqk", bias_dtype=np.float32, alibi=True, dropout=0.25, causal="bottom_right")
UNALIGNED = Case(np.float16, (19, 7), scale=-0.3, causal="top_left")
WIDEST = Case(dims=(256, 256), causal="top_left")
CAPPED = Case(causal="bottom_right", softcap=5.0, sinks=np.float32, dlse=True)
# On a GPU with SMs to spare, its keys are split. So it has a forward kernel of its own.
DECODING = replace(CAPPED, queries=(3,), keys=(2100,))
# And its backward pass cuts each group of heads into parts.
FEW_KEY_HEADS = Case(heads=(16, 2), queries=(130,), keys=(140,), causal="bottom_right")


class Call:
    """`values` has q, k, v and do as [batch, tokens, heads, dim], and the bias. Tests may edit
    them, and `arguments`, before the call runs."""

    def __init__(self, case):
        self.case = case
        axes = case.layout.split("_")
        self.q_axes, self.kv_axes = axes[0], axes[-1]
        self.o_axes = self.q_axes.replace("3", "")
        self.packed = "3" in case.layout
        self.queries, self.keys = self._sides()
        if self.packed:
            self.queries, self.keys = self._sides(max(self.queries.tokens, self.keys.tokens))
        self.arguments = self.queries.arguments | self.keys.arguments
        if case.dropout:  # as words, which JAX can hold too
            self.arguments["rng_state"] = np.array(RNG_STATE, "int64").view("uint32")

    def _sides(self, least_tokens=0):
        case = self.case
        return (
            Side.of("q", case.queries, "t" in self.q_axes, case.padding, least_tokens),
            Side.of("kv", case.keys, "t" in self.kv_axes, case.padding, least_tokens),
        )

    @cached_property
    def values(self):
        case, rng = self.case, np.random.default_rng(0)

        def draw(side, heads, dim):
            x = rng.standard_normal((side.batch, side.tokens, heads, dim), "float32")
            x[~side.real] = np.nan
            return x.astype(case.dtype)

        heads, (dim, v_dim) = case.heads[0], case.dims
        kv_heads = heads if self.packed else case.heads[1]
        v_dim = dim if self.packed or "2" in case.layout else v_dim
        values = {
            "q": draw(self.queries, heads, dim),
            "k": draw(self.keys, kv_heads, dim),
            "v": draw(self.keys, kv_heads, v_dim),
            "do": draw(self.queries, heads, v_dim),
        }
        if case.bias is not None:
            extents = {"1": 1, "b": len(case.queries), "h": heads}
            for letter, side, axes in (
                ("q", self.queries, self.q_axes),
                ("k", self.keys, self.kv_axes),
            ):
                longest = max(side.lengths, default=0)
                extents[letter] = longest + case.bias_excess if "t" in axes else side.tokens
            bias = rng.standard_normal([extents[letter] for letter in case.bias])
            values["bias"] = bias.astype(case.bias_dtype or case.dtype)
        if case.sinks:
            values["sinks"] = (3 + 2 * rng.standard_normal(heads)).astype(case.sinks)
        if case.dlse:
            dlse = rng.standard_normal(values["q"].shape[:3], "float32")
            values["dlse"] = np.where(self.queries.real[..., None], dlse, np.nan)
        return values

    def inputs(self):
        """q, k and v as the layout has them."""
        q, k, v = (self.values[name] for name in "qkv")
        if self.packed:
            return pack(self.q_axes, q, k, v), None, None
        if "2" in self.kv_axes:
            return pack(self.q_axes, q), pack(self.kv_axes, k, v), None
        return pack(self.q_axes, q), pack(self.kv_axes, k), pack(self.kv_axes, v)

    def placed(self, put):
        """(q, k, v), the options and do, on a backend."""

        def viewed(x):
            return put(x if x is None or x.ndim < 2 else VIEWS[self.case.view](x))

        names = "layout", "scale", "causal", "window", "bias_type", "alibi", "softcap", "dropout"
        options = {name: getattr(self.case, name) for name in names}
        options |= {name: put(array) for name, array in self.arguments.items()}
        options["bias"] = viewed(self.values.get("bias"))
        options["sinks"] = put(self.values.get("sinks"))
        do = viewed(pack(self.o_axes, self.values["do"]))
        return tuple(map(viewed, self.inputs())), options, do

    def launch(self, put):
        inputs, options, do = self.placed(put)
        o, saved = te.attention(*inputs, **options)
        more = {"deterministic": self.case.deterministic}
        if (dlse := self.values.get("dlse")) is not None:
            more["dlse"] = put(dlse[0] if "t" in self.q_axes else dlse.swapaxes(1, 2))
        grads = te.attention_bwd(do, *inputs, o, saved, **more)
        return o, saved.lse, grads

    def run(self, backend):
        with summed_in_any_order(*[] if self.case.deterministic else ["dq"]):
            return self.fetched(backend, *self.launch(backend.put))

    def fetched(self, backend, o, lse, grads):
        """The results in the form of `values`, and lse as [batch, tokens, heads]."""
        others = {n: backend.get(x) for n, x in zip(("dbias", "dsinks"), grads[3:], strict=False)}
        o, lse, *grads = map(backend.get, (o, lse, *grads[:3]))
        for grad, given in zip(grads, self.inputs(), strict=True):
            assert getattr(grad, "shape", None) == getattr(given, "shape", None)
        arrays = zip((self.q_axes, self.kv_axes, self.kv_axes), grads, strict=True)
        dq, dk, dv = (x for axes, grad in arrays if grad is not None for x in unpack(axes, grad))
        (o,) = unpack(self.o_axes, o)
        lse = lse[None] if "t" in self.q_axes else lse.swapaxes(1, 2)
        results = {"o": o, "lse": lse, "dq": dq, "dk": dk, "dv": dv}
        return results | {name: x for name, x in others.items() if x is not None}


def _letters(axes):
    """`axes` with p for the parts, and the same in the order part, batch, tokens, heads, dim."""
    own = axes.replace("t", "s").replace("2", "p").replace("3", "p")
    return own, "".join(letter for letter in "pbshd" if letter in own)


def pack(axes, *parts):
    own, plain = _letters(axes)
    stacked = np.stack(parts)[tuple(slice(None) if letter in own else 0 for letter in "pb")]
    return stacked.transpose([plain.index(letter) for letter in own]).copy()


def unpack(axes, array):
    own, plain = _letters(axes)
    ordered = array.transpose([own.index(letter) for letter in plain])
    return ordered[tuple(slice(None) if letter in own else None for letter in "pb")]
