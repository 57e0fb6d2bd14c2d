"""What the routing operators share: rows that are dense, and rows that are picked by an index."""

import math
from dataclasses import replace

import numpy as np

from te_rtc.core.pointer import Pointer
from te_rtc.core.spec import Buffer, HostArray
from te_rtc.ops.gemm.staging import Stage
from te_rtc.ops.matrix import as_matrix
from te_rtc.ops.tile import Values

_VECTOR = 8


def vector_for(cols: int) -> int:
    """How many elements a thread moves at once, in dense rows of this length."""
    return 1 if cols % _VECTOR else _VECTOR


def dense(stage: Stage, x: Buffer | None) -> Pointer | None:
    """x where it lies, or an aligned and dense copy."""
    if x is None:
        return None
    matrix = as_matrix(x)
    return stage.dense(x.name, matrix, x.dtype, matrix.rows, matrix.cols).pointer


def weighed(values: Values, weights: Pointer | None) -> Values:
    """The values with row i multiplied by the float32 weights[i], if there are weights."""
    if weights is None:
        return values
    transform, options = f"WeighRows<{values.transform}>", (weights, values.options)
    return replace(values, transform=transform, options=options, positional=True)


def picked(x: HostArray, index: HostArray) -> HostArray:
    """The rows of x, all of whose leading axes count them, with zeros for an index of -1."""
    matrix = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    return np.concatenate([matrix, np.zeros((1, x.shape[-1]), x.dtype)])[index]
