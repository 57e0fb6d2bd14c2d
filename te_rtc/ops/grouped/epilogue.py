"""Plans a grouped GEMM whose epilogue takes the activation, and what that leaves undone."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial

from te_rtc.core.dtypes import DType, float32
from te_rtc.core.formats import Scaling
from te_rtc.core.gpu import Feature, Gpu
from te_rtc.core.kernel import CudaType
from te_rtc.core.plan import Plan, Zero
from te_rtc.core.spec import Buffer, pointer_to
from te_rtc.ops.cast.stored import NO_CAST_ARGS, Stored
from te_rtc.ops.grouped.activation import RowActivation, Rows
from te_rtc.ops.grouped.factor import SCALE_BLOCK
from te_rtc.ops.grouped.plan import Epilogue, GroupedConfig, Problem
from te_rtc.ops.grouped.tuning import Fusion
from te_rtc.ops.matrix import as_matrix
from te_rtc.ops.scaling import grid_argument, options_argument
from te_rtc.ops.sum_rows import PARTIAL_SUMS, sum_rows
from te_rtc.ops.tile import Values


class Emit(Enum):
    """As in cuda_src/grouped/activation_sink.cuh."""

    PLAIN = auto()
    BLOCKS = auto()


@dataclass(frozen=True)
class ActivatedConfig(GroupedConfig):
    function: CudaType
    gradient: CudaType
    output: DType
    backward: bool
    emit: Emit
    keeps_sums: bool
    dots: bool


def fusion_for(
    gpu: Gpu, problem: Problem, activation: RowActivation, rows: Rows[Buffer]
) -> Fusion | None:
    """How the GEMM's epilogue could take the activation, or None if it cannot.

    It needs Hopper, a gated activation, and 16-bit sums in whole blocks.
    """
    sums, fmt = rows.sums, activation.format
    if not gpu.has(Feature.WARPGROUP_MMA) or activation.halves != 2 or sums.dtype.size != 2:
        return None
    if (rows.x or sums).shape[1] % (2 * SCALE_BLOCK) or 0 in (
        sums.size,
        problem.a.k,
        problem.groups,
    ):
        return None
    if fmt is None:
        return Fusion.PLAIN
    if fmt.policy is not Scaling.BLOCK:  # an epilogue that only measured the amax was slower
        return None
    # A tile starts where its group does, so it holds no whole block of a column.
    in_rows = fmt.block == (1, SCALE_BLOCK) and not fmt.colwise
    return Fusion.BLOCKS if in_rows else Fusion.BEFORE_CAST


def plan_fused(
    gpu: Gpu,
    plan_gemm: Callable[[Epilogue], Plan],
    fusion: Fusion,
    activation: RowActivation,
    rows: Rows[Buffer],
    keeps_sums: bool,
    out: Stored[Buffer],
    dots: Buffer | None,
) -> Plan:
    (sums, x, weights), fmt = rows, activation.format
    sinks, before, after = activation.sinks(sums, x), Plan(), Plan()
    emit, values, grid = Emit.PLAIN, out.data, None
    if fusion is Fusion.BLOCKS:
        emit, grid = Emit.BLOCKS, sinks.job(Values(()), NO_CAST_ARGS, out).rowwise_scales
        if grid and out.scale_inv and grid.shape[0] > sums.shape[0]:  # clears its padding
            before = Plan((Zero(out.scale_inv.pointer, out.scale_inv.nbytes),))
    elif fusion is Fusion.BEFORE_CAST:
        # Blocks are scaled from values rounded to 16 bits, so a stop in memory changes no byte.
        values = Buffer(sinks.shape, sums.dtype, name="grouped.values")
        after = Plan(scratch={values.name: values})
        after += sinks.plan(gpu, Values((as_matrix(values),)), NO_CAST_ARGS, out)
    if dots:
        after += sum_rows(sums.shape[1] // SCALE_BLOCK, dots.size, (dots.pointer,), float32)

    function, gradient = activation.cuda_types
    configured = partial(
        ActivatedConfig,
        function=function,
        gradient=gradient,
        output=(values or sums).dtype,
        backward=x is not None,
        emit=emit,
        keeps_sums=keeps_sums,
        dots=dots is not None,
    )
    argument = (
        *map(pointer_to, (sums if keeps_sums else None, x, values)),
        grid_argument(grid),
        options_argument(fmt),
        PARTIAL_SUMS if dots else None,
        pointer_to(weights),
        activation.argument,
    )
    return before + plan_gemm(Epilogue(1 if x else 2, configured, argument)) + after
