"""An attention call once it is checked, with its layouts spelled out as strides."""

from dataclasses import dataclass

from te_rtc.core.dtypes import DType
from te_rtc.core.pointer import Pointer
from te_rtc.core.spec import Buffer, Shape
from te_rtc.ops.attention.records import (
    AttentionArgs,
    AttentionGradientsWithSinks,
    AttentionOutputs,
)

MAX_DIM = 256
MAX_SOFTCAP = 1e20  # so that a score divided by it does not underflow
MAX_TOKENS = 1 << 28  # along one axis, so that sums of positions fit in 32 bits
_MAX_SHORT_LENGTH = 1 << 16
_MAX_SHORT_SEQUENCES = 8


@dataclass(frozen=True)
class Heads:
    """q, k, v, o or a gradient, seen as [batch, tokens, heads, dim].

    A ragged one has a batch of 1, which all its sequences share.
    """

    pointer: Pointer  # into the packed array, if it is part of one
    dtype: DType
    shape: tuple[int, int, int, int]
    strides: tuple[int, int, int, int]  # in elements
    align: int  # the largest power of two, up to 16, that divides the address
    ragged: bool

    @property
    def tokens(self) -> int:
        return self.shape[1]

    @property
    def heads(self) -> int:
        return self.shape[2]

    @property
    def dim(self) -> int:
        return self.shape[3]


def lse_shape(q: Heads) -> Shape:
    batch, tokens, heads, _ = q.shape
    return (tokens, heads) if q.ragged else (batch, heads, tokens)


def has_long_sums(q: Heads, k: Heads, sequences: int) -> bool:
    """Whether the kernels are to guard their sums, as long_sums.cuh says.

    Ragged lengths are known only on the device, so their mean has to do, up to a total that could
    hide a very long one.
    """
    sharing = min(sequences, _MAX_SHORT_SEQUENCES)
    return any(s.tokens > _MAX_SHORT_LENGTH * (sharing if s.ragged else 1) for s in (q, k))


@dataclass(frozen=True)
class Problem:
    """What the forward and the backward pass share."""

    q: Heads
    k: Heads
    v: Heads
    o: Heads
    o_low: Heads | None
    sequences: int
    scale: float
    window: tuple[int, int]  # keys to the left and right, causal masks included; -1 for all
    bottom_right: bool
    bias: Buffer | None  # as [sequences or 1, heads or 1, queries or 1, keys or 1]
    scales_bias: bool
    alibi: bool
    softcap: float | None
    dropout: float
    inputs: AttentionArgs[Buffer]  # with no rng_state unless there is dropout
    outputs: AttentionOutputs[Buffer]

    @property
    def group(self) -> int:
        """The heads of queries for each head of keys."""
        return self.q.heads // max(self.k.heads, 1)

    def mean_length(self, side: Heads) -> int:
        """Ragged lengths are known only on the device."""
        return side.tokens // max(self.sequences, 1) if side.ragged else side.tokens


@dataclass(frozen=True)
class Gradients:
    do: Heads
    dlse: Buffer | None
    dq: Heads
    dk: Heads
    dv: Heads
    buffers: AttentionGradientsWithSinks[Buffer]
    deterministic: bool
