"""What te.grouped_gemm refuses, what it plans, and what the assembler makes of its kernels."""

import re

import numpy as np
import pytest

import te_rtc as te
from scripts.tuning.grouped_tasks import ACTIVATED, CASES, FROZEN, SCALINGS, SHAPES, Task
from te_rtc.core.dtypes import bfloat16, e4m3
from te_rtc.core.gpu import ARCHITECTURES
from te_rtc.interop.abstract import Trace
from te_rtc.ops.grouped.operator import MAX_EXTENT, MAX_GROUPS
from te_rtc.runtime.compiler import compile_kernel
from te_rtc.trace.template import template_of
from tests.ops.gemm_operands import E4M3, F16, F32, integers
from tests.tracing import abstract, calls_of, kernels_of

HOPPER = ARCHITECTURES[90]
A, B, ENDS = integers(6, 32), integers(2, 32, 4), np.int32([2, 6])
ONES = np.ones(3, F32)

FAULTS = {
    r"a has shape \(1, 6, 32\); use a matrix": {"a": A[None]},
    r"b has shape \(32,\); use a matrix for each group": {"b": B[0, :, 0]},
    r"offsets has shape \(1, 2\); use a vector": {"offsets": ENDS[None]},
    "offsets is of type NoneType": {"offsets": None},
    "the dtype of offsets is int64": {"offsets": ENDS.astype("int64")},
    "b has 2 matrices but offsets has 3 elements.*no 0 in front": {"offsets": np.int32([0, 2, 6])},
    r"op\(a\) has 32 columns but op\(b\) has 4 rows": {"trans_b": True},
    "the dtype of a is float32": {"a": A.astype(F32)},
    "the dtype of a is bfloat16": {"a": te.Quantized(A, ONES[:1])},
    "a is float16 but b is bfloat16": {"a": A.astype(F16)},
    r"b.scale_inv has shape \(3,\); use one element, or one for each group: \(2,\)": {
        "b": te.Quantized(B.astype(E4M3), ONES)
    },
    "the dtype of b.scale_inv is float16": {"b": te.Quantized(B.astype(E4M3), F16([1, 1]))},
    r"a.scale_inv has shape \(3,\).*1 x 128 blocks": {
        "a": te.Quantized(A.astype(E4M3), ONES, how=te.Block())
    },
    "b.flatten_axis is 1": {"b": te.quantize(B, te.Current(), flatten_axis=1)},
    "b is float16, but the blocks of a": {"a": te.quantize(A, te.MXFP8()), "b": B.astype(F16)},
    "dtype is": {"dtype": "int32"},
    "trans_a is": {"trans_a": "yes"},
}


@pytest.mark.parametrize("message", FAULTS)
def test_bad_input_is_refused_before_anything_runs(runs, message):
    with pytest.raises((TypeError, ValueError), match=f"^{message}"):
        te.grouped_gemm(**{"a": A, "b": B, "offsets": ENDS} | FAULTS[message])
    assert not runs


@pytest.mark.parametrize(
    ("what", "most"),
    [("m", MAX_EXTENT), ("n", MAX_EXTENT), ("k", MAX_EXTENT), ("groups", MAX_GROUPS)],
)
def test_limits(what, most):
    def kernels(m=8, n=8, k=8, groups=2):
        arrays = (
            abstract(bfloat16, m, k),
            abstract(bfloat16, groups, k, n),
            abstract("int32", groups),
        )
        return kernels_of(lambda: te.grouped_gemm(*arrays), ARCHITECTURES.values())

    assert kernels(**{what: most})
    with pytest.raises(ValueError, match=f"{what} is {most + 1}; split the call"):
        kernels(**{what: most + 1})


@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("case", CASES)
def test_a_layers_gemm_is_one_launch_of_one_kernel_for_any_token_count(case, scaling):
    plans = [Task(case, f"8x{rows}x1536x2048", scaling).call().plan(HOPPER) for rows in (2, 4098)]
    assert [(len(plan.steps), plan.scratch) for plan in plans] == [(1, {})] * 2
    assert plans[0].kernels == plans[1].kernels


@pytest.mark.parametrize("case", CASES)
def test_one_template_plans_for_other_token_counts(case):
    def plan(tokens):
        x, w = abstract(bfloat16, tokens, 256), abstract(bfloat16, 8, 256, 256)
        b, offsets = x if case == "wgrad" else w, abstract("int32", 8)
        options = {"trans_a": case == "wgrad", "trans_b": case == "fwd"}
        (call,) = calls_of(lambda: te.grouped_gemm(x, b, offsets, **options))
        return call.plan(HOPPER).steps[0].args

    template = template_of(lambda sizes: plan(*sizes), (1000,), plan(1000))
    assert template((1777,)) == plan(1777)


@pytest.mark.parametrize("scaling", ["tensor", FROZEN])
@pytest.mark.parametrize("case", ACTIVATED)
def test_so_does_one_with_an_activation(case, scaling):
    def plan(rows):
        trace, task = Trace(), Task(case, "8x2x256x256", scaling)

        def array(dtype, first, *rest):
            return trace.array(dtype, first if len(rest) == 2 else rows, *rest)

        task.function(**task.arguments(array, trace.array("int32", 8)))
        return [
            step.args for step in trace.calls[-1].call.plan(HOPPER).steps if hasattr(step, "args")
        ]

    template = template_of(lambda sizes: plan(*sizes), (40016,), plan(40016))
    assert template((47792,)) == plan(47792)


def test_operands_that_tma_cannot_address_are_copied_and_stay_in_fp8():
    x = te.Quantized(colwise_data=abstract(e4m3, 256, 1001), scale_inv=abstract(F32, 1))
    (call,) = calls_of(lambda: te.grouped_gemm(x, x, abstract("int32", 8), trans_a=True))
    plan = call.plan(HOPPER)
    assert [(spec.shape, spec.dtype) for spec in plan.scratch.values()] == [((256, 1008), e4m3)] * 2
    assert (plan.kernels[-1].name, plan.kernels[-1].config.a) == ("grouped_sm90_gemm", e4m3)


def test_the_rowwise_squares_of_a_weight_serve_the_input_gradient_after_one_transposition():
    dy = te.quantize(abstract(bfloat16, 64, 256), te.Block())
    weight = te.quantize(abstract(bfloat16, 8, 256, 384), te.Block((128, 128)))
    (call,) = calls_of(lambda: te.grouped_gemm(dy, weight, abstract("int32", 8)))
    plan = call.plan(HOPPER)
    assert [(spec.shape, spec.dtype) for spec in plan.scratch.values()] == [((384, 8 * 256), e4m3)]
    assert [kernel.name for kernel in plan.kernels] == ["tile", "grouped_sm90_gemm"]


@pytest.mark.parametrize("capability", ARCHITECTURES)
def test_fp8_is_multiplied_as_it_is_from_capability_89(capability):
    gpu = ARCHITECTURES[capability]
    launch = Task("fwd", SHAPES[0], "block").call().plan(gpu).steps[-1]
    assert launch.kernel.config.a is (e4m3 if capability >= 89 else bfloat16)
    assert launch.shared_bytes <= gpu.shared_bytes


@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("case", ["fwd", "wgrad"])
def test_hoppers_kernels_spill_nothing_and_keep_their_matmuls_asynchronous(case, scaling):
    (kernel,) = Task(case, SHAPES[0], scaling).call().plan(HOPPER).kernels
    log = compile_kernel(kernel, HOPPER).log
    assert set(re.findall(r"(\d+) bytes spill", log)) == {"0"}
    # With fewer, its consumers' claim of more would never be met.
    assert f"Used { {384: 168, 512: 128}[kernel.config.threads] } registers" in log
    assert not re.search("serialized|injected|ignored", log)
