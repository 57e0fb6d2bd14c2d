"""d = op(a) @ op(b) + bias: its checks, its result and its reference."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from te_rtc.core import dtypes
from te_rtc.core.dtypes import DType
from te_rtc.core.errors import require_bool
from te_rtc.core.gpu import Gpu
from te_rtc.core.plan import Plan
from te_rtc.core.spec import (
    HostArray,
    HostArrays,
    Shape,
    Spec,
    Specs,
    require_dtype,
    require_scalar,
    require_shape,
)
from te_rtc.ops.gemm.plan import Side, plan_product, promote
from te_rtc.ops.matrix import Matrix, split_at


@dataclass(frozen=True)
class _Operand:
    """An argument's array, whose axes are cut in two: those summed over and those kept."""

    buffer: str
    scale: str | None
    shape: Shape  # as stored
    split: int
    k_last: bool  # whether the axes from `split` on are the ones summed over

    @staticmethod
    def of(name: str, args: Specs | HostArrays, flatten_axis: int, k_last: bool) -> "_Operand":
        colwise = name not in args
        buffer = f"{name}.colwise_data" if colwise else name
        shape = args[buffer].shape
        ndim = len(shape)
        if ndim == 0:
            raise ValueError(f"{buffer} has shape (); use an array with at least one axis")
        split = split_at(flatten_axis, shape)
        scale = f"{name}.scale_inv" if f"{name}.scale_inv" in args else None
        return _Operand(buffer, scale, shape, ndim - split if colwise else split, k_last != colwise)

    @property
    def kept(self) -> Shape:
        return self.shape[: self.split] if self.k_last else self.shape[self.split :]

    @property
    def summed(self) -> Shape:
        return self.shape[self.split :] if self.k_last else self.shape[: self.split]

    def summing_a_vector(self) -> "_Operand":
        return replace(self, k_last=self.split == 0) if len(self.shape) == 1 else self

    def values(self, args: HostArrays) -> HostArray:
        """The scaled float64 matrix [kept, summed]."""
        rows, cols = math.prod(self.shape[: self.split]), math.prod(self.shape[self.split :])
        matrix = args[self.buffer].astype(np.float64).reshape(rows, cols)
        if self.scale:
            matrix *= args[self.scale].item()
        return matrix if self.k_last else matrix.T

    def side(self, args: Specs) -> Side:
        matrix = Matrix.of(self.buffer, args[self.buffer], self.split)
        scale = Matrix.of(self.scale, args[self.scale], 0) if self.scale else None
        return Side(matrix if self.k_last else matrix.T, scale)


@dataclass(frozen=True)
class Gemm:
    """Takes a (or a.colwise_data), b (or b.colwise_data), and optionally a.scale_inv, b.scale_inv
    and bias. Gives d."""

    trans_a: bool = False
    trans_b: bool = False
    dtype: Any = None
    split_accumulator: bool = True
    a_flatten_axis: int = -1
    b_flatten_axis: int = -1

    def __post_init__(self) -> None:
        require_bool("trans_a", self.trans_a)
        require_bool("trans_b", self.trans_b)
        require_bool("split_accumulator", self.split_accumulator)
        if self.dtype is not None:
            object.__setattr__(self, "dtype", dtypes.as_dtype(self.dtype, "dtype", dtypes.FLOATS))

    def _operands(self, args: Specs | HostArrays) -> tuple[_Operand, _Operand]:
        a = _Operand.of("a", args, self.a_flatten_axis, k_last=not self.trans_a)
        b = _Operand.of("b", args, self.b_flatten_axis, k_last=self.trans_b)
        if not a.summed and not b.summed:  # two vectors as rows: the weight gradient of one token
            return a, b
        return a.summing_a_vector(), b.summing_a_vector()

    def _result_dtype(self, a: DType, b: DType) -> DType:
        return self.dtype or promote(a, b) or dtypes.bfloat16

    def outputs(self, args: Specs) -> Specs:
        a, b = self._operands(args)
        for operand in (a, b):
            allowed = dtypes.FP8 if operand.scale else dtypes.FLOATS + dtypes.FP8
            require_dtype(operand.buffer, args[operand.buffer], allowed)
            if operand.scale:
                require_scalar(operand.scale, args[operand.scale])
        self._require_product(a, b)
        if "bias" in args:
            require_dtype("bias", args["bias"], dtypes.FLOATS)
            require_shape("bias", args["bias"], b.kept, "a row of this product")
        dtype = self._result_dtype(args[a.buffer].dtype, args[b.buffer].dtype)
        return {"d": Spec(a.kept + b.kept, dtype)}

    def _require_product(self, a: _Operand, b: _Operand) -> None:
        if not self.trans_a and not self.trans_b and len(b.shape) > 2 and not b.scale:
            raise ValueError(
                f"b has shape {b.shape}, but gemm has no batches; reshape it to a matrix"
            )
        # One side may have merged the summed axes, but (2, 3) against (3, 2) is a mistake.
        merged = len(a.summed) != len(b.summed) and math.prod(a.summed) == math.prod(b.summed)
        if a.summed != b.summed and not merged:
            raise ValueError(
                f"the columns of op(a) are {a.summed} but the rows of op(b) are {b.summed}, with "
                f"trans_a={self.trans_a} and trans_b={self.trans_b}; they must match"
            )
        if not self.trans_a and self.trans_b and len(a.kept) > 1 and len(b.kept) > 1:
            raise ValueError(
                f"a has leading axes {a.kept} and b has {b.kept}, but gemm has no batches; "
                "reshape one of them to a matrix"
            )

    def reference(self, args: HostArrays) -> HostArrays:
        a, b = self._operands(args)
        dtype = self._result_dtype(*(dtypes.as_dtype(args[x.buffer].dtype) for x in (a, b)))
        with np.errstate(all="ignore"):
            d = a.values(args) @ b.values(args).T
            if "bias" in args:
                d += args["bias"].astype(np.float64).ravel()
            return {"d": d.reshape(a.kept + b.kept).astype(dtype.numpy)}

    def plan(self, gpu: Gpu, args: Specs) -> Plan:
        a, b = (operand.side(args) for operand in self._operands(args))
        dtype = self.outputs(args)["d"].dtype
        d = Matrix.dense("d", dtype, a.matrix.rows, b.matrix.rows)
        return plan_product(gpu, a, b, args.get("bias"), d, not self.split_accumulator)
