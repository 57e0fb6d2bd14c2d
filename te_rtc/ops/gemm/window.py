"""A GEMM whose result is some of the columns of a wider matrix. Only a traced pass asks for one."""

from dataclasses import replace

from te_rtc.core.gpu import GemmFeature, Gpu
from te_rtc.core.plan import Plan
from te_rtc.core.spec import VECTOR_BYTES, Buffer
from te_rtc.ops.gemm.plan import PlainGemm
from te_rtc.ops.gemm.staging import Stage
from te_rtc.ops.matrix import as_matrix
from te_rtc.ops.tile import copy


def plan_into_window(gpu: Gpu, plain: PlainGemm, d: Buffer) -> Plan:
    """cuBLASLt writes the columns itself if no other step touches the result.

    Otherwise the result goes through dense scratch.
    """
    window, stage = as_matrix(d, plain.split), Stage(gpu)
    dense = stage.scratch("window", d.dtype, window.rows, window.cols)
    plan = plain.plan(gpu, dense)
    step = plain.only_step_on(dense, plan)
    is_aligned = window.pitch is not None and window.row_align == VECTOR_BYTES
    if step and step.batch == 1 and step.n > 1 and is_aligned and gpu.offers(GemmFeature.IN_PLACE):
        direct = replace(step, d=window.pointer, d_pitch=window.pitch)
        return Plan((*plan.steps[:-1], direct), plan.scratch)
    before = copy(gpu, window, dense) if plain.accumulate else Plan()
    return stage.plan + before + plan + copy(gpu, dense, window)
