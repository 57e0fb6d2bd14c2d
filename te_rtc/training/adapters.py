"""LoRA beside a linear layer's GEMM, which adds y += scale * dropout(x) @ down.T @ up.T.

All adapters of one GEMM, such as those of q, k and v, multiply together: their `down`s stand one
above another, and their `up`s lie along a diagonal. Their sum is written first and the layer's own
GEMM accumulates onto it, in both passes, so no kernel only adds.
"""

import math
from collections.abc import Sequence
from functools import reduce
from itertools import accumulate
from typing import NamedTuple

from te_rtc.core.dtypes import DType, float32
from te_rtc.core.quantizers import Array
from te_rtc.core.spec import round_up
from te_rtc.interop.autodiff import Value, array_of
from te_rtc.ops.assemble import Place, assemble
from te_rtc.ops.dropout import dropout
from te_rtc.ops.gemm import gemm
from te_rtc.ops.glue import add, common_dtype, concatenate, joined

_RANK_MULTIPLE = 8  # 16 bytes, so that cuBLASLt takes its aligned kernels


class Adapter(NamedTuple):
    down: Value  # [rank, in], which PEFT calls A
    up: Value  # [out, rank], which PEFT calls B
    scale: float
    first: int = 0  # of the GEMM's outputs that it adds to
    dropout: float = 0.0


class _Run(NamedTuple):
    """Ranks that see the same input."""

    start: int
    length: int
    dropout: float


class LowRank:
    """Both passes of `adapters`, with GEMMs in x's dtype. x is needed again for the gradients."""

    def __init__(
        self, x: Array, adapters: Sequence[Adapter], outputs: int, rng_state: Value | None
    ) -> None:
        self._adapters, self._rng_state = adapters, array_of(rng_state)
        ranks = [round_up(each.down.array.shape[0], _RANK_MULTIPLE) for each in adapters]
        *self._starts, total = accumulate(ranks, initial=0)
        self._runs = [_Run(0, total, 0)]
        if any(rates := [each.dropout for each in adapters]):
            self._runs = list(map(_Run, self._starts, ranks, rates))

        downs, shape = _alike([each.down for each in adapters]), (total, x.shape[-1])
        self._down = downs[0]
        if (self._down.shape, self._down.dtype) != (shape, x.dtype):
            self._down = assemble(downs, list(map(Place, self._starts)), shape, x.dtype)
        places = [Place(a.first, at, a.scale) for a, at in zip(adapters, self._starts, strict=True)]
        self._up = assemble(_alike([a.up for a in adapters]), places, (outputs, total), x.dtype)

        hidden = [gemm(self._dropped(x, run), self._downs(run), trans_b=True) for run in self._runs]
        self._hidden = concatenate(hidden, -1) if len(hidden) > 1 else hidden[0]
        for each in adapters:
            self._count(each.down, 1)
            self._count(each.up, 1)

    @property
    def needs_input(self) -> bool:
        return any(each.down.needs_grad for each in self._adapters)

    def result(self, dtype: DType) -> Array:
        return gemm(self._hidden, self._up, trans_b=True, dtype=dtype)

    def backward(self, dy: Array, x: Array | None, dx_dtype: DType | None) -> Array | None:
        """Gives the adapters their gradients, and with a dtype returns their term of x's."""
        for down, up, *_ in self._adapters:
            self._count(down, down.needs_grad + bool(dx_dtype))
            self._count(up, up.needs_grad + (down.needs_grad or bool(dx_dtype)))
        if any(each.up.needs_grad for each in self._adapters):
            self._share_out_ups(gemm(dy, self._hidden, trans_a=True, dtype=float32))
        if x is None and dx_dtype is None:
            return None
        dhidden, terms = gemm(dy, self._up), []
        for run in self._runs:
            own = dhidden.narrow(-1, run.start, run.length)
            if x is not None:
                self._share_out_downs(own, self._dropped(x, run), run)
            if dx_dtype:
                terms.append(self._dropped(gemm(own, self._downs(run), dtype=dx_dtype), run))
        return reduce(add, terms) if terms else None

    def _count(self, matrix: Value, gemms: int) -> None:
        """As PEFT would multiply, with no padding and no zeros beside the diagonal."""
        tokens = math.prod(self._hidden.shape[:-1])
        matrix.tape.flops += gemms * 2 * tokens * matrix.array.spec.size

    def _downs(self, run: _Run) -> Array:
        return self._down.narrow(0, run.start, run.length)

    def _dropped(self, x: Array, run: _Run) -> Array:
        return dropout(x, run.dropout, self._rng_state, site=run.start) if run.dropout else x

    def _share_out_ups(self, whole: Array) -> None:
        """One launch stacks the diagonal's blocks of one rank and dtype. Each gets its rows."""
        alike: dict[tuple[int, DType], list[tuple[Adapter, Array]]] = {}
        for each, start in zip(self._adapters, self._starts, strict=True):
            if each.up.needs_grad:
                rows, rank = each.up.array.shape
                block = whole.narrow(0, each.first, rows).narrow(1, start, rank)
                alike.setdefault((rank, each.up.dtype), []).append((each, block))
        for (rank, dtype), pairs in alike.items():
            adapters, blocks = zip(*pairs, strict=True)
            *tops, total = accumulate((block.shape[0] for block in blocks), initial=0)
            places = [Place(top, 0, each.scale) for each, top in zip(adapters, tops, strict=True)]
            stacked = assemble(blocks, places, (total, rank), dtype)
            for each, top in zip(adapters, tops, strict=True):
                each.up.add_grad(_rows_for(each.up, stacked, top))

    def _share_out_downs(self, dhidden: Array, x: Array, run: _Run) -> None:
        offsets = (start - run.start for start in self._starts)
        placed = zip(self._adapters, offsets, strict=True)
        downs = [(each.down, at) for each, at in placed if 0 <= at < run.length]
        whole = gemm(dhidden, x, trans_a=True, dtype=common_dtype([down for down, _ in downs]))
        for down, at in downs:
            down.add_grad(_rows_for(down, whole, at))


def _rows_for(matrix: Value, gradients: Array, top: int) -> Array:
    """Each view costs the host time in every backward pass, so none is made of all the rows."""
    rows = matrix.array.shape[0]
    return gradients if rows == gradients.shape[0] else gradients.narrow(0, top, rows)


def _alike(parts: Sequence[Value]) -> list[Array]:
    dtype = common_dtype(parts)
    return [joined([part.array], dtype) for part in parts]
