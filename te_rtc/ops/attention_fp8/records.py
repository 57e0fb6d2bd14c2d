"""The arrays of FP8 attention's operators."""

from typing import Generic, NamedTuple

from te_rtc.core.record import T, inlined

SIDE = 128  # the tokens of a tile, and the channels to which a head is padded
LSE_LIMIT = 2.0**17  # kLseLimit of tiles.cuh


@inlined
class Lengths(NamedTuple, Generic[T]):
    """As in te.attention."""

    cu_seqlens_q: T | None = None
    cu_seqlens_kv: T | None = None
    offsets_q: T | None = None
    offsets_kv: T | None = None


@inlined
class Rope(NamedTuple, Generic[T]):
    """As in te.rope, for q and k of the same tokens."""

    cos: T
    sin: T
    q_gamma: T | None = None
    k_gamma: T | None = None


class CastArgs(NamedTuple, Generic[T]):
    q: T
    k: T | None
    v: T | None
    lengths: Lengths[T]
    rope: Rope[T] | None = None


@inlined
class Fp8Heads(NamedTuple, Generic[T]):
    """q, k and v in E4M3. A sequence's tiles follow those of the one before, with no gap."""

    q_codes: T  # rotated, in q's layout but unpacked, and with SIDE channels
    k_codes: T
    v_tiles: T  # like v_scales, and then [SIDE, SIDE]: transposed, as tiles.cuh says
    q_scales: T  # float32 [heads, batch, tiles]; a ragged side has a batch of 1
    k_scales: T
    v_scales: T
    k_centres: T  # float32 [heads, sequences, SIDE], subtracted before the cast
    v_centres: T


class ForwardArgs(NamedTuple, Generic[T]):
    heads: Fp8Heads[T]
    lengths: Lengths[T]


@inlined
class ForwardResults(NamedTuple, Generic[T]):
    o: T
    lse: T  # of the centred keys


class LseArgs(NamedTuple, Generic[T]):
    q: T  # the array that held it before the cast
    heads: Fp8Heads[T]
    lengths: Lengths[T]
    centred: T


class LseResult(NamedTuple, Generic[T]):
    lse: T


class BackwardArgs(NamedTuple, Generic[T]):
    do: T
    heads: Fp8Heads[T]
    lengths: Lengths[T]
    results: ForwardResults[T]
    dlse: T | None = None


class Fp8Gradients(NamedTuple, Generic[T]):
    dq: T
    dk: T | None
    dv: T | None
