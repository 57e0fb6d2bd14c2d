"""d = op(a) @ op(b) + bias: its options, its checks and its reference."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from te_rtc.core import dtypes, flat
from te_rtc.core.dtypes import as_dtype
from te_rtc.core.errors import require_bool, require_choice
from te_rtc.core.formats import QuantFormat
from te_rtc.core.gpu import Gpu
from te_rtc.core.operator import Operator
from te_rtc.core.plan import Plan
from te_rtc.core.sharding import ShardingRule
from te_rtc.core.spec import Buffer, HostArray, Spec, require_dtype, require_shape
from te_rtc.ops.gemm.epilogue import FusedGemm
from te_rtc.ops.gemm.fallback import first_sound_plan
from te_rtc.ops.gemm.operand import Operand
from te_rtc.ops.gemm.plan import PlainGemm, promote
from te_rtc.ops.gemm.records import GemmArgs, GemmResults
from te_rtc.ops.gemm.sharding import along_k, along_result
from te_rtc.ops.gemm.window import plan_into_window


@dataclass(frozen=True)
class Gemm(Operator[GemmArgs, GemmResults]):
    trans_a: bool = False
    trans_b: bool = False
    dtype: Any = None
    split_accumulator: bool = True
    a_flatten_axis: int = -1
    b_flatten_axis: int = -1
    a_format: QuantFormat | None = None  # of an operand with block scales
    b_format: QuantFormat | None = None
    batched: bool = False
    accumulate: bool = False
    gelu: bool = False
    dbias: str | None = None
    format: QuantFormat | None = None  # of a quantized result

    def __post_init__(self) -> None:
        for name in ("trans_a", "trans_b", "split_accumulator", "batched", "accumulate", "gelu"):
            require_bool(name, getattr(self, name))
        require_choice("dbias", self.dbias, (None, "a", "b", "d"))
        if self.dtype is not None:
            object.__setattr__(self, "dtype", as_dtype(self.dtype, "dtype", dtypes.FLOATS))

    def _operands(self, args: GemmArgs[Buffer]) -> tuple[Operand, Operand]:
        a = Operand.of("a", args.a, self.a_format, self.a_flatten_axis, not self.trans_a)
        b = Operand.of("b", args.b, self.b_format, self.b_flatten_axis, self.trans_b)
        for name, operand in ("a", args.a), ("b", args.b):
            if self.batched and operand.amax and not operand.data:
                raise ValueError(
                    f"batched is True, but {name} has only a colwise copy, in which te.NVFP4 "
                    "merges the batch with the rows; quantize it with layout='rowwise' or 'both'"
                )
        if self.batched or self._can_only_be_batches(a, b):
            a, b = a.as_batch(), b.as_batch()
        if not a.summed and not b.summed:  # two vectors as rows: the weight gradient of one token
            return a, b
        return a.summing_a_vector(), b.summing_a_vector()

    def _can_only_be_batches(self, a: Operand, b: Operand) -> bool:
        """Otherwise leading axes are rows: of a, of a transposed b, or of a Quantized."""
        if self.trans_a or len(b.row_axes) < 2:
            return False
        if self.trans_b:
            return len(a.row_axes) > 1
        return not b.scales or math.prod(a.summed) != math.prod(b.summed)

    def plain(self, args: GemmArgs[Buffer]) -> PlainGemm:
        a, b = self._operands(args)
        return PlainGemm(a, b, args.bias, self.accumulate, not self.split_accumulator)

    def _fused(self, args: GemmArgs[Buffer]) -> FusedGemm:
        plain, alike = self.plain(args), args.d or args.gelu_input
        promoted = promote(plain.a.data.dtype, plain.b.data.dtype)
        dtype = self.dtype or (alike.dtype if alike else promoted)
        epilogue = self.gelu, args.gelu_input, self.dbias, self.format
        return FusedGemm(plain, dtype or dtypes.bfloat16, *epilogue)

    def outputs(self, args: GemmArgs[Buffer]) -> GemmResults[Spec]:
        fused = self._fused(args)
        a, b = fused.plain.a, fused.plain.b
        a.check()
        b.check()
        self._require_matching(a, b)
        self._require_epilogue(fused, args)
        if args.bias:
            require_dtype("bias", args.bias, dtypes.FLOATS)
            require_shape("bias", args.bias, b.kept, "a row of this GEMM")
        if args.d:
            require_dtype("out", args.d, dtypes.FLOATS)
        if args.gelu_input:
            require_dtype("gelu_input", args.gelu_input, dtypes.FLOATS)
            require_dtype("gelu_input", args.gelu_input, (fused.dtype,))
            require_shape("gelu_input", args.gelu_input, fused.plain.shape, "this GEMM")
        return fused.outputs(args.cast)

    def _require_matching(self, a: Operand, b: Operand) -> None:
        # One side may have merged the summed axes, but (2, 3) against (3, 2) is a mistake.
        merged = len(a.summed) != len(b.summed) and math.prod(a.summed) == math.prod(b.summed)
        if a.summed != b.summed and not merged:
            raise ValueError(
                f"the columns of op(a) are {a.summed} but the rows of op(b) are {b.summed}, with "
                f"trans_a={self.trans_a} and trans_b={self.trans_b}; they must match"
            )
        pairs = zip(reversed(a.batch), reversed(b.batch), strict=False)
        if any(one != other and 1 not in (one, other) for one, other in pairs):
            raise ValueError(
                f"a is a batch of {a.batch} matrices but b of {b.batch}; they must broadcast"
            )

    def _require_epilogue(self, fused: FusedGemm, args: GemmArgs[Buffer]) -> None:
        a, b, dgelu = fused.plain.a, fused.plain.b, args.gelu_input is not None
        if self.accumulate and fused.needs_whole_sums:
            raise ValueError("accumulate adds a plain GEMM; omit gelu, gelu_input and quantize")
        if self.accumulate and args.d is None:
            raise ValueError("accumulate is True but out is None; give the array to add to")
        if self.gelu and (dgelu or self.dbias):
            raise ValueError("gelu is for the forward pass; omit it, or gelu_input and dbias")
        if self.dbias == "d" and not dgelu:
            raise ValueError("dbias is 'd', which needs gelu_input; give it, or use 'a' or 'b'")
        if self.dbias in ("a", "b") and (a.batch or b.batch):
            raise ValueError(f"dbias is {self.dbias!r}, which is not for batches; use matrices")
        if self.format and len(b.kept) != 1:
            raise ValueError(
                f"the columns of op(b) are {b.kept}; to quantize the result, make them one axis"
            )

    def reference(self, args: GemmArgs[HostArray]) -> GemmResults[HostArray]:
        fused = self._fused(flat.buffers_of(self, args))
        a, b, shape = fused.plain.a, fused.plain.b, fused.plain.shape
        with np.errstate(all="ignore"):
            exact = (a.values(args.a) @ b.values(args.b).swapaxes(-1, -2)).reshape(shape)
            if args.bias is not None:
                exact += args.bias.astype(np.float64)
            if self.accumulate and args.d is not None:
                exact += args.d.astype(np.float64).reshape(shape)
            return fused.reference(exact, args)

    def plan(self, gpu: Gpu, args: GemmArgs[Buffer], out: GemmResults[Buffer]) -> Plan:
        fused = self._fused(args)
        if args.d and args.d.strided:
            return first_sound_plan(gpu, partial(plan_into_window, plain=fused.plain, d=args.d))[1]
        return first_sound_plan(gpu, partial(fused.plan, cast=args.cast, out=out))[1]

    def why_not_fp8(self, gpu: Gpu, args: GemmArgs[Buffer], out: GemmResults[Buffer]) -> str | None:
        fused = self._fused(args)
        gpu, _ = first_sound_plan(gpu, partial(fused.plan, cast=args.cast, out=out))
        return fused.plain.why_not_fp8(gpu)

    def sharding_rules(
        self, args: GemmArgs[Buffer], out: GemmResults[Buffer]
    ) -> list[ShardingRule]:
        fused = self._fused(args)
        a_is_one_row = args.a.data is not None and args.a.data.ndim == 1 and not self.trans_a
        return [*along_result(fused, out, a_is_one_row), *along_k(fused, out)]
