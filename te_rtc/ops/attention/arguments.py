"""A problem's parts as the structs of cuda_src/attention."""

import math

from te_rtc.core.dtypes import float16
from te_rtc.core.plan import Argument, Scalar, TensorMap, f32, i32, i64
from te_rtc.core.spec import VECTOR_BYTES, Buffer, pointer_to
from te_rtc.ops.attention.problem import MAX_TOKENS, Heads, Problem, has_long_sums

_PANEL_BYTES = 128  # of a row of a box
_HIGH_BYTES = 1 << 34  # a step of a HeadsMap's first axis
_UNBOUNDED = 2 * MAX_TOKENS  # further than any key is from any query's diagonal

_TANH_TERMS = 1, -0.33315445, 0.12683149  # of x, x^3 and x^5, with the least relative error
_TANH_REACH = 0.3
_MOST_SHORT_SCORE = 38  # a weight's error grows with its score
# From this cap on, the weight of a score below the reach is off by less than 2^-12.8 of the weight
# at the reach. With the margin, that is less than 2^-25 of the row's sum.
_LEAST_SHORT_CAP = 20
_FLOOR_MARGIN = 13


def strides(heads: Heads) -> tuple[int, ...]:
    """With 0 for an axis of one element, whose stride addresses nothing."""
    return tuple(s * (n > 1) for n, s in zip(heads.shape, heads.strides, strict=True))


def heads_argument(heads: Heads) -> Argument:
    return heads.pointer, *map(i64, strides(heads))


def parts_argument(parts: Buffer | None) -> Argument:
    """A Heads<float> of scratch."""
    batch, *others = parts.strides if parts else (0,) * 4
    if parts and parts.shape[0] == 1:
        batch = 0  # ragged sequences share it
    return pointer_to(parts), *map(i64, (batch, *others))


def map_argument(heads: Heads, rows: int) -> Argument:
    """A HeadsMap, whose boxes have `rows` tokens."""
    batch, token, head = ((s or heads.dim) * heads.dtype.size for s in strides(heads)[:3])
    digits = 2**64 // _HIGH_BYTES, _HIGH_BYTES // VECTOR_BYTES
    rows_of_map = 0 if 0 in heads.shape else MAX_TOKENS  # an empty array's map stays blank
    tensor_map = TensorMap(
        heads.pointer,
        heads.dtype,
        shape=(*digits, heads.heads, rows_of_map, heads.dim),
        pitches=(_HIGH_BYTES, VECTOR_BYTES, head, token),
        box=(1, 1, 1, rows, _PANEL_BYTES // heads.dtype.size),
        swizzled=True,
    )
    return tensor_map, i64(0 if heads.ragged else batch), i64(token)


def lse_argument(problem: Problem, lse: Buffer | None) -> Argument:
    """Of lse or its gradient."""
    if lse is None:
        return None, *(i64(0),) * 4
    batch, head, token = (0, *reversed(lse.strides)) if problem.q.ragged else lse.strides
    return lse.pointer, i64(batch), i64(token), i64(head), i64(0)


def window_argument(problem: Problem) -> Argument:
    bounds = (i32(_UNBOUNDED if n < 0 else min(n, _UNBOUNDED)) for n in problem.window)
    return *bounds, i32(problem.bottom_right)


def scores_argument(problem: Problem, parts: int = 1) -> Argument:
    """Each of a group's `parts` counts as a group of its own."""
    threshold = min(round(problem.dropout * 2**32), 2**32 - 1)
    return (
        i32(problem.q.heads),
        i32(problem.group // parts),
        f32(problem.scale),
        window_argument(problem),
        _bias_argument(problem),
        (
            pointer_to(problem.inputs.rng_state),
            pointer_to(problem.outputs.saved_rng_state),
            Scalar("I", threshold),
            f32(1 / (1 - problem.dropout)),
        ),
        _cap_argument(problem),
        sinks_argument(problem),
    )


def sinks_argument(problem: Problem) -> Argument:
    sinks = problem.inputs.sinks
    return pointer_to(sinks), i64(sinks.strides[0] if sinks else 0)


def _cap_argument(problem: Problem) -> Argument:
    cap = problem.softcap or 1
    return f32(cap), f32(1 / cap), f32(problem.scale / cap), _short_cap_argument(problem, cap)


def _short_cap_argument(problem: Problem, cap: float) -> Argument:
    """A ShortCap. No tile takes it if the cap or the scale is one that it cannot serve."""
    unit, log_cap = problem.scale / cap, cap / math.log(2)
    if cap < _LEAST_SHORT_CAP or not 2**-24 <= unit <= 2**10:  # so its terms fit in float32
        return tuple(map(f32, (*(0,) * 6, -math.inf, math.inf, -math.inf)))
    fraction = [term * unit ** (2 * n + 1) for n, term in enumerate(_TANH_TERMS)]
    log = [term * log_cap for term in fraction]
    reach = min(_TANH_REACH, _MOST_SHORT_SCORE / cap)
    ceiling = log_cap * math.tanh(reach)
    floor = _FLOOR_MARGIN - ceiling
    if problem.q.dtype is float16 and has_long_sums(problem.q, problem.k, problem.sequences):
        ceiling = -math.inf  # the backward pass's lse lacks the lift, and so bounds no score
    return tuple(map(f32, (*fraction, *log, reach / unit, floor, ceiling)))


def _bias_argument(problem: Problem) -> Argument:
    bias = problem.bias
    axes = list(zip(bias.shape, bias.strides, strict=True)) if bias else [(1, 0)] * 4
    return (
        pointer_to(bias),
        *(i64(stride * (extent > 1)) for extent, stride in axes),
        *(i32(_UNBOUNDED if extent == 1 else min(extent, _UNBOUNDED)) for extent, _ in axes[2:]),
        f32(problem.scale if problem.scales_bias else 1),
    )
