"""Attention in NumPy and float64, a block of one head's queries at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias, overload

import numpy as np

from te_rtc.core.spec import Buffer, HostArray
from te_rtc.ops.attention.dropout import kept
from te_rtc.ops.attention.layout import Layout
from te_rtc.ops.attention.problem import Heads, Problem, lse_shape
from te_rtc.ops.attention.records import (
    AttentionArgs,
    AttentionBackwardArgs,
    AttentionGradientsWithSinks,
    AttentionOutputs,
)

_MOST_ROWS = 256  # of a block: few, so that it can leave out most of the keys that a mask hides
_MOST_SCORES = 1 << 22
_LOWEST_SCORE = np.finfo(np.float32).min * np.log(2)  # the kernels hold scores in units of log 2
_LARGE_SCORE = 4096  # in those units: kLargeScore of scores.cuh

_Index: TypeAlias = tuple[int, slice, int]  # batch, tokens, head


@dataclass(frozen=True)
class _Block:
    """Some queries of one sequence and head, and the keys that any of them sees."""

    sequence: int
    head: int
    rows: range  # within the sequence
    cols: range
    shift: int  # query i is level with key i + shift
    queries: _Index
    keys: _Index

    @property
    def positions(self) -> tuple[HostArray, HostArray]:
        return np.array(self.rows, np.int64)[:, None], np.array(self.cols, np.int64)[None, :]


def forward(
    problem: Problem, layout: Layout, args: AttentionArgs[HostArray]
) -> AttentionOutputs[HostArray]:
    out = problem.outputs
    rows = lse_shape(problem.q)
    o, lse, lse_terms = np.zeros(out.o.shape), np.zeros(rows), np.zeros((*rows, 2))
    q, k, v = layout.views(args.q, args.k, args.v)
    o_rows, lse_rows, terms_rows = layout.o.view(o), _rows(problem, lse), _rows(problem, lse_terms)
    for block in _blocks(problem, args):
        scores, _ = _scores(problem, block, q, k, args.bias)
        p, top, log_sum = _softmax(_with_sink(scores, block, args.sinks))
        p = p[:, :-1] * _dropout(problem, block, args.rng_state)
        o_rows[block.queries] = p @ v[block.keys].astype(np.float64)
        lse_rows[block.queries] = (top + log_sum)[:, 0]
        terms = np.hstack([top, log_sum]) / np.log(2)
        terms_rows[block.queries] = np.where(abs(terms[:, :1]) >= _LARGE_SCORE, terms, 0)
    rounded = _rounded(o, out.o)
    return AttentionOutputs(
        rounded,
        _rounded(lse, out.lse),
        _rounded(lse_terms, out.lse_terms),
        _rounded(o - rounded, out.o_low) if out.o_low else None,
        args.rng_state if out.saved_rng_state else None,
    )


def backward(
    problem: Problem,
    layout: Layout,
    args: AttentionBackwardArgs[HostArray],
    out: AttentionGradientsWithSinks[Buffer],
) -> AttentionGradientsWithSinks[HostArray]:
    inputs, saved, scale = args.inputs, args.outputs, np.float32(problem.scale)
    assert saved.lse is not None
    sums = AttentionGradientsWithSinks(
        np.zeros(out.dq.shape), *(np.zeros(x.shape) if x else None for x in out[1:])
    )
    q, k, v = layout.views(inputs.q, inputs.k, inputs.v)
    dq, dk, dv = layout.views(sums.dq, sums.dk, sums.dv)
    o = saved.o if saved.o_low is None else saved.o.astype(np.float64) + saved.o_low
    o, do, lse = layout.o.view(o), layout.o.view(args.do), _rows(problem, saved.lse)
    for block in _blocks(problem, inputs):
        own_q, own_o, own_do, own_lse = (
            x[block.queries].astype(np.float64) for x in (q, o, do, lse)
        )
        own_k, own_v = (x[block.keys].astype(np.float64) for x in (k, v))
        scores, slope = _scores(problem, block, q, k, inputs.bias)
        p = _probabilities(_with_sink(scores, block, inputs.sinks), own_lse[:, None])
        p, sunk = p[:, :-1], p[:, -1]
        dropout = _dropout(problem, block, inputs.rng_state)
        delta = (own_do * own_o).sum(-1)
        if args.dlse is not None:
            delta -= np.where(own_lse == -np.inf, 0, _rows(problem, args.dlse)[block.queries])
        ds = p * (own_do @ own_v.T * dropout - delta[:, None])
        dq[block.queries] = (dproduct := scale * slope * ds) @ own_k
        dk[block.keys] += dproduct.T @ own_q
        dv[block.keys] += (p * dropout).T @ own_do
        if problem.bias and sums.dbias is not None:
            dbias, covered = _bias_over(block, sums.dbias.reshape(problem.bias.shape))
            shared = tuple(axis for axis, n in enumerate(dbias.shape) if n == 1)
            dbias += (dproduct if problem.scales_bias else ds)[covered].sum(shared, keepdims=True)
        if sums.dsinks is not None:
            sums.dsinks[block.head] -= sunk @ delta
    return AttentionGradientsWithSinks(_rounded(sums.dq, out.dq), *map(_rounded, sums[1:], out[1:]))


@overload
def _rounded(x: HostArray, like: Buffer) -> HostArray: ...
@overload
def _rounded(x: HostArray | None, like: Buffer | None) -> HostArray | None: ...
def _rounded(x: HostArray | None, like: Buffer | None) -> HostArray | None:
    return x.astype(np.float32).astype(like.dtype.numpy) if like and x is not None else None


def _rows(problem: Problem, lse: HostArray) -> HostArray:
    """A view of lse or of its terms as [batch, tokens, heads, ...]."""
    return lse[None] if problem.q.ragged else lse.swapaxes(1, 2)


def spans_of(
    heads: Heads, lengths: HostArray | None, offsets: HostArray | None
) -> list[tuple[int, range]]:
    """Each sequence's batch and tokens. Lengths and offsets are clamped as the kernels do."""
    batch, tokens = heads.shape[:2]
    if lengths is None:
        return [(n, range(tokens)) for n in range(batch)]
    sums = np.maximum.accumulate(np.clip(lengths, 0, batch * tokens))
    starts = np.clip(sums if offsets is None else offsets, 0, tokens).tolist()
    return [
        (0, range(starts[n], tokens)[:length]) if heads.ragged else (n, range(tokens)[:length])
        for n, length in enumerate(np.diff(sums).tolist())
    ]


def _blocks(problem: Problem, args: AttentionArgs[HostArray]) -> Iterator[_Block]:
    left, right = problem.window
    spans = zip(
        spans_of(problem.q, args.cu_seqlens_q, args.offsets_q),
        spans_of(problem.k, args.cu_seqlens_kv, args.offsets_kv),
        strict=True,
    )
    for sequence, ((q_batch, queries), (kv_batch, keys)) in enumerate(spans):
        shift = len(keys) - len(queries) if problem.bottom_right else 0
        step = min(_MOST_ROWS, 1 + _MOST_SCORES // (1 + len(keys)))
        for first in range(0, len(queries), step):
            rows = range(len(queries))[first : first + step]
            start = max(rows.start + shift - left, 0) if left >= 0 else 0
            stop = max(rows.stop + shift + right, 0) if right >= 0 else None
            cols = range(len(keys))[start:stop]
            for head in range(problem.q.heads):
                kv_head = head * problem.k.heads // problem.q.heads
                own = q_batch, _slice(rows, queries.start), head
                seen = kv_batch, _slice(cols, keys.start), kv_head
                yield _Block(sequence, head, rows, cols, shift, own, seen)


def _slice(span: range, offset: int = 0) -> slice:
    return slice(span.start + offset, span.stop + offset)


def _scores(
    problem: Problem, block: _Block, q: HostArray, k: HostArray, bias: HostArray | None
) -> tuple[HostArray, HostArray | float]:
    """The scores, which are -inf where the key is hidden, and the cap's slope at each."""
    q, k = q[block.queries].astype(np.float64), k[block.keys].astype(np.float64)
    scale = np.float32(problem.scale)
    scores: HostArray = scale * (q @ k.T)
    slope: HostArray | float = 1.0
    terms, hiding = np.zeros_like(scores), _LOWEST_SCORE
    if problem.bias and bias is not None:
        bias, covered = _bias_over(block, bias.reshape(problem.bias.shape))
        terms[covered], hiding = bias, max(-problem.bias.dtype.max, hiding)
    if problem.scales_bias:
        scores += scale * np.where(terms <= hiding, 0, terms)
    if cap := problem.softcap:
        fraction = np.tanh(scores / cap)
        scores, slope = cap * fraction, 1 - fraction**2
    if problem.bias:
        scores += 0 if problem.scales_bias else terms
        scores[(terms <= hiding) | (scores < _LOWEST_SCORE)] = -np.inf
    i, j = block.positions
    ahead = j - (i + block.shift)
    if problem.alibi:
        scores -= _slope(block.head, problem.q.heads) * np.abs(ahead)
    for bound, distance in zip(problem.window, (-ahead, ahead), strict=True):
        if bound >= 0:
            scores[distance > bound] = -np.inf
    return scores, slope


def _with_sink(scores: HostArray, block: _Block, sinks: HostArray | None) -> HostArray:
    """With one more column, which has no weight if there is no sink."""
    sink = -np.inf if sinks is None else float(sinks[block.head])
    return np.pad(scores, ((0, 0), (0, 1)), constant_values=sink)


def _bias_over(block: _Block, bias: HostArray) -> tuple[HostArray, tuple[slice, ...]]:
    """A view of `bias`, and the part of the block that it broadcasts to."""
    plane = bias[block.sequence % bias.shape[0], block.head % bias.shape[1]]
    axes = list(zip(plane.shape, (block.rows, block.cols), strict=True))
    view = plane[tuple(slice(None) if n == 1 else _slice(span) for n, span in axes)]
    return view, tuple(slice(None if n == 1 else max(n - span.start, 0)) for n, span in axes)


def _slope(head: int, heads: int) -> float:
    power = 1 << (heads.bit_length() - 1)
    exponent = 8 * (head + 1) if head < power else 4 * (2 * (head - power) + 1)
    return float(2 ** (-exponent / power))


def _softmax(scores: HostArray) -> tuple[HostArray, HostArray, HostArray]:
    """The probabilities, and the two terms of each row's log-sum-exp."""
    top = scores.max(-1, keepdims=True, initial=-np.inf)
    top[top == -np.inf] = 0
    weights = np.exp(scores - top)
    total = weights.sum(-1, keepdims=True)
    return weights / np.maximum(total, 1), top, np.log(total)  # zeros if it sees nothing


def _probabilities(scores: HostArray, lse: HostArray) -> HostArray:
    """Free of the rounding of `lse`, unless the caller has replaced that by another."""
    p, top, log_sum = _softmax(scores)
    own = np.isclose(lse, top + log_sum, rtol=1e-6, atol=0) | (lse == -np.inf)
    return np.where(own, p, np.exp(np.minimum(scores - lse, 0)))


def _dropout(problem: Problem, block: _Block, rng_state: HostArray | None) -> HostArray | float:
    """The factor of each probability."""
    if not problem.dropout or rng_state is None:
        return 1.0
    head = block.sequence * problem.q.heads + block.head
    mask = kept(rng_state, problem.dropout, head, *block.positions)
    return mask / (1 - problem.dropout)
