"""Fits any GEMM to cuBLASLt.

cuBLASLt takes few combinations of types. Its FP8 kernels, and its fast ones of other types, also
want every row to start and end on a 16-byte boundary, and FP8 wants k contiguous in both operands.
Whatever does not fit is copied to scratch that does: transposed, widened and padded with zeros.
"""

import math
from dataclasses import dataclass, replace
from itertools import zip_longest

from te_rtc.core import dtypes
from te_rtc.core.dtypes import DType
from te_rtc.core.gpu import Feature, GemmFeature, Gpu
from te_rtc.core.libraries import dotted
from te_rtc.core.matmul import WORKSPACE_ALIGN, Matmul, bias_dtype
from te_rtc.core.plan import Plan, Zero
from te_rtc.core.spec import VECTOR_BYTES, Buffer, Shape, round_up
from te_rtc.ops.gemm.operand import Operand
from te_rtc.ops.gemm.row_scales import scale_sums
from te_rtc.ops.gemm.staging import Form, Stage
from te_rtc.ops.matrix import Matrix, as_matrix

_MIB = 1 << 20
_ROW_MULTIPLE = 8  # 16 bytes of the narrowest result

# A GEMM with a side shorter than this does little more than pass over its largest matrix once,
# so a padded copy of that matrix would cost more than cuBLASLt's unaligned kernels lose.
THIN = 32


def promote(a: DType, b: DType) -> DType | None:
    """The least type that holds both exactly. None for two narrow types: any 16 bits do."""
    wide = {a, b}.difference(dtypes.NARROW)
    return dtypes.float32 if len(wide) == 2 else next(iter(wide), None)


def _narrowest(result: DType) -> DType:
    return dtypes.float16 if result is dtypes.float16 else dtypes.bfloat16


def _library_gap(gpu: Gpu, feature: GemmFeature) -> str | None:
    if gpu.cublaslt and gpu.cublaslt < feature.floor:
        return (
            f"cuBLASLt is {dotted(gpu.cublaslt)}; {feature.description} needs "
            f"{dotted(feature.floor)} or later (a framework loads its own copy)"
        )
    return None if gpu.offers(GemmFeature.FP8) else "cuBLASLt has no FP8 algorithm for it"


@dataclass(frozen=True)
class PlainGemm:
    """a @ b.T for each matrix of the batch, plus any `bias`."""

    a: Operand
    b: Operand
    bias: Buffer | None
    accumulate: bool
    fast_accumulation: bool

    @property
    def batch(self) -> Shape:
        """The two, broadcast. NumPy's own function stops at 32 axes."""
        pairs = zip_longest(reversed(self.a.batch), reversed(self.b.batch), fillvalue=1)
        return tuple(b if a == 1 else a for a, b in pairs)[::-1]

    @property
    def shape(self) -> Shape:
        return self.batch + self.a.kept + self.b.kept

    @property
    def split(self) -> int:
        """How many of the result's axes are rows."""
        return len(self.batch + self.a.kept)

    def plan(self, gpu: Gpu, d: Matrix) -> Plan:
        """The steps that write `d`, which is dense. The Matmul is the last, if it writes `d`."""
        stage = Stage(gpu, self.batch)
        if 0 in self.shape:
            return Plan()
        if 0 in self.a.summed:
            if not self._start(stage, d, d, self.bias):
                stage.plan += Plan((Zero(d.pointer, d.rows * d.cols * d.dtype.size),))
            return stage.plan
        needed = self._fp8_feature()
        if isinstance(needed, str) or not gpu.could_offer(needed):
            self._without_blocks(stage, d.dtype)._multiply(stage, d, fp8=False)
        elif reason := _library_gap(gpu, needed):
            warning = f"te_rtc widens an FP8 GEMM, which then runs at 16-bit speed: {reason}"
            self._without_blocks(stage, d.dtype)._multiply(stage, d, fp8=False, warning=warning)
        elif rows := self._with_row_scales():
            rows._multiply_rows(stage, d)
        else:
            self._multiply(stage, d, fp8=True)
        return stage.plan

    def only_step_on(self, d: Matrix, plan: Plan) -> Matmul | None:
        """The Matmul of `plan`, if no other step touches `d`."""
        step = plan.steps[-1] if plan.steps else None
        if not isinstance(step, Matmul) or step.d != d.pointer:
            return None
        return step if (step.bias is None) == (self.bias is None) else None

    def why_not_fp8(self, gpu: Gpu) -> str | None:
        """What keeps the GEMM off the FP8 tensor cores."""
        needed = self._fp8_feature()
        if isinstance(needed, str):
            return needed
        if gpu.could_offer(needed):
            return _library_gap(gpu, needed)
        since = needed.capabilities.start / 10
        span = f"{since} or later" if needed.lasts else f"exactly {since}"
        return f"the compute capability is {gpu.capability / 10}; {needed.description} needs {span}"

    def _fp8_feature(self) -> GemmFeature | str:
        """What would multiply these operands in FP8, or why nothing can."""
        types = self.a.data.dtype, self.b.data.dtype
        if dtypes.e2m1 in types:
            if types[0] is not types[1]:
                return f"the operands are {types[0]} and {types[1]}; both must be NVFP4, or neither"
            if self.a.rotated != self.b.rotated:
                return "one operand has the Hadamard transform; both must have it, or neither"
        elif promote(*types) or dtypes.e4m3 not in types:
            return f"the operands are {types[0]} and {types[1]}; both must be FP8, and one E4M3"
        if not (self.a.block or self.b.block):
            return GemmFeature.FP8
        if math.prod(self.batch) != 1:
            return "this is a batch; block scales need single matrices"
        if self._with_row_scales():
            return GemmFeature.FP8
        a, b = self.a.mode, self.b.mode
        if a and b and a.feature is b.feature:
            return a.feature
        return "the operands' scales differ; both must be of one kind, with blocks along k"

    def _with_row_scales(self) -> "PlainGemm | None":
        """This GEMM with a scale for each row of both operands.

        Returns None unless one operand has such scales, and the other has them too or has a single
        scale.
        """
        mode = self.a.mode or self.b.mode
        if not (mode and mode.feature is GemmFeature.ROW_SCALES):
            return None
        a, b = (
            x.with_row_scales(mode) if x.scales and not x.block else x for x in (self.a, self.b)
        )
        return replace(self, a=a, b=b) if a.mode is b.mode else None

    def _multiply_rows(self, stage: Stage, d: Matrix) -> None:
        if stage.gpu.offers(GemmFeature.ROW_SCALES):
            self._multiply(stage, d, fp8=True)
            return
        a, b = (replace(x, scales=None, stored_mode=None) for x in (self.a, self.b))
        sums = stage.scratch("unscaled", dtypes.float32, d.rows, d.cols)
        PlainGemm(a, b, None, False, False)._multiply(stage, sums, fp8=True)
        scale_sums(stage, self.a, self.b, self.bias, sums, d, self.accumulate)

    def _without_blocks(self, stage: Stage, result: DType) -> "PlainGemm":
        """Applies block scales, in bfloat16 unless the other operand's type rules that out.

        NVFP4 is exact in either 16-bit type, and a rotation of k in both operands cancels.
        """
        a, b = self.a, self.b
        wide = promote(a.data.dtype, b.data.dtype)
        dtype = dtypes.bfloat16 if wide in (None, dtypes.bfloat16) else dtypes.float32
        if all(x.packed or not x.block for x in (a, b)):
            dtype = wide or _narrowest(result)
        cancels = all(x.rotated and x.k_last for x in (a, b))

        def plain(operand: Operand) -> Operand:
            plan = Plan()
            if operand.packed:
                operand, plan = operand.unpacked(stage.gpu, dtype, unrotated=not cancels)
            elif operand.block:
                operand, plan = operand.widened(stage.gpu, dtype)
            stage.plan += plan
            return operand

        return replace(self, a=plain(a), b=plain(b))

    def _forms(self, stage: Stage, result: DType, fp8: bool) -> tuple[Form, Form, int]:
        """How a and b are multiplied, and k with its padding."""
        a, b = self.a, self.b
        m, n, k = map(math.prod, (a.kept, b.kept, a.summed))
        a_dtype, b_dtype = a.data.dtype, b.data.dtype
        if not fp8:
            a_dtype = b_dtype = promote(a_dtype, b_dtype) or _narrowest(result)
        thin = not fp8 and a_dtype in (result, dtypes.float32) and min(m, n, k) < THIN
        pads_all = not stage.gpu.offers(GemmFeature.THIN)
        if thin and not pads_all:
            return Form(a_dtype, m, None, 1), Form(b_dtype, n, None, 1), k

        a_mode = a.mode
        if a_mode and a_mode is b.mode:
            a_mode = a_mode.beside_itself or a_mode
        if a_mode:
            m = round_up(m, a_mode.m_multiple)
        if pads_all and m == math.prod(self.batch) == 1:
            m = round_up(m, _ROW_MULTIPLE)
        a_form = Form(a_dtype, m, a_mode, VECTOR_BYTES)
        b_form = Form(b_dtype, round_up(n, _ROW_MULTIPLE), b.mode, VECTOR_BYTES)
        if a_mode and a_mode.k_multiple:
            k = round_up(k, a_mode.k_multiple)
        elif not (stage.in_place(a, a_form, k) and stage.in_place(b, b_form, k)):
            # Any k will do where it is the strided axis of both, as in dy.T @ x.
            k = round_up(k, VECTOR_BYTES // a_dtype.size)
        return a_form, b_form, k

    def _multiply(self, stage: Stage, d: Matrix, fp8: bool, warning: str | None = None) -> None:
        a, b, count = self.a, self.b, math.prod(self.batch)
        a_form, b_form, k = self._forms(stage, d.dtype, fp8)
        m, n = a_form.rows, b_form.rows
        # What cuBLASLt writes.
        dtype = d.dtype if fp8 or d.dtype is a_form.dtype else dtypes.float32
        fits = (d.dtype, d.rows, d.cols, d.align) == (dtype, count * m, n, VECTOR_BYTES)
        sums = d if fits else stage.scratch("sums", dtype, count * m, n)

        bias, taken = self.bias, bias_dtype(a_form.dtype, dtype)
        # The epilogue must not round it to less than the result holds. Batches of FP8 have none.
        fused_bias = bias is not None and taken in (dtype, bias.dtype) and not (fp8 and count > 1)
        fused_bias &= stage.gpu.offers(GemmFeature.BIAS)
        accumulate = self._start(stage, sums, d, None if fused_bias else bias)
        scaled = a.amax or b.amax or (not fp8 and (a.scales or b.scales))
        fast = self.fast_accumulation and fp8 and not a.block
        workspace_bytes = 32 * _MIB if stage.gpu.has(Feature.TMA) else 4 * _MIB  # as NVIDIA advises
        workspace = stage.scratch("workspace", dtypes.uint8, 1, workspace_bytes + WORKSPACE_ALIGN)
        step = Matmul(
            m,
            n,
            k,
            stage.factor(a, a_form, k),
            stage.factor(b, b_form, k),
            sums.pointer,
            dtype,
            workspace.pointer,
            workspace_bytes,
            bias=stage.row(bias, taken, n) if bias and fused_bias else None,
            accumulate=accumulate,
            alpha=stage.alpha(a, b, accumulate) if scaled else None,
            fast_accumulation=fast and stage.gpu.offers(GemmFeature.FAST_ACCUMULATION),
            batch=count,
            warning=warning,
        )
        stage.plan += Plan((step,))
        if sums is not d:
            stage.copy(sums, d)

    def _start(self, stage: Stage, sums: Matrix, d: Matrix, bias: Buffer | None) -> bool:
        """Fills `sums` with whatever the GEMM is to be added to. False if there is nothing."""
        if self.accumulate and sums is not d:
            stage.copy(d, sums)
        if self.accumulate and bias:
            stage.add_bias(sums, bias, sums)
        elif bias:
            repeated = replace(bias, shape=(d.rows, *bias.shape), strided=(0, *bias.strides))
            stage.copy(as_matrix(repeated, 1), sums)
        return self.accumulate or bias is not None
