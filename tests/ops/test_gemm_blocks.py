"""te.gemm on operands with block scales, against float64 matmuls of their dequantized values."""

from dataclasses import replace

import numpy as np
import pytest

import te_rtc as te
from te_rtc.core import dtypes
from te_rtc.core.gpu import ARCHITECTURES, GemmFeature
from tests.ops.arrays import normal, offset
from tests.ops.gemm_operands import (
    BF16,
    E4M3,
    F16,
    F32,
    assert_rounded,
    assert_rounded_sum,
    in_blocks,
    integers,
    moved,
    planned,
    wide,
)

ROWS, SQUARES = te.Block(scales="padded"), te.Block((128, 128), scales="padded")
SWIZZLED = te.MXFP8(scales="swizzled")
# How a layer casts its input and its weight.
LAYERS = {"block": (ROWS, SQUARES), "mxfp8": (SWIZZLED, SWIZZLED)}


def layer_gemms(recipe, tokens, outputs, inputs):
    """The operands and options of y, dx and dw. Each operand has only the copy that is read."""
    how, weight_how = LAYERS[recipe]
    gradient_how = replace(how, dtype="e5m2")
    x, x_t = (in_blocks(how, tokens, inputs, layout=way) for way in ("rowwise", "colwise"))
    w, w_t = (in_blocks(weight_how, outputs, inputs, layout=way) for way in ("rowwise", "colwise"))
    dy = in_blocks(gradient_how, tokens, outputs)
    dy_t = in_blocks(gradient_how, tokens, outputs, layout="colwise")
    return [
        (x, w, {"trans_b": True, "bias": integers(outputs), "split_accumulator": False}),
        (dy, w_t, {}),
        (dy_t, x_t, {"trans_a": True, "dtype": "float32"}),
    ]


def check(backend, a, b, *, trans_a=False, trans_b=False, bias=None, result=BF16, **options):
    exact = (wide(a).T if trans_a else wide(a)) @ (wide(b).T if trans_b else wide(b))
    operands = moved(backend, a), moved(backend, b)
    d = te.gemm(*operands, trans_a=trans_a, trans_b=trans_b, bias=backend.put(bias), **options)
    addend, dtype = 0 if bias is None else wide(bias), np.dtype(options.get("dtype", result))
    if len(exact) == 1:
        assert_rounded_sum(backend, d, exact, addend, dtype)
    else:
        assert_rounded(backend, d, exact + addend, dtype)


@pytest.mark.every_arch
@pytest.mark.parametrize("recipe", LAYERS)
def test_the_three_gemms_of_a_layer(backend, recipe):
    for a, b, options in layer_gemms(recipe, 160, 288, 544):
        check(backend, a, b, **options)


@pytest.mark.sweep
@pytest.mark.every_arch
@pytest.mark.parametrize("recipe", LAYERS)
@pytest.mark.parametrize("tokens", [0, 1, 50])
def test_ragged_sizes(kernel_backend, recipe, tokens):
    for a, b, options in layer_gemms(recipe, tokens, 131, 203):
        check(kernel_backend, a, b, **options)


@pytest.mark.parametrize(
    ("recipe", "capability", "blocks"),
    [
        ("block", 90, [((1, 128), (128, 128))] * 2 + [((1, 128), (1, 128))]),
        ("mxfp8", 100, [((1, 32), (1, 32))] * 3),
    ],
)
def test_a_layers_gemms_are_one_step_each(recipe, capability, blocks):
    for (a, b, options), pair in zip(layer_gemms(recipe, 160, 288, 544), blocks, strict=True):
        steps, step = planned(capability, a, b, **options)
        assert (steps, step.a.block, step.b.block) == ((step,), *pair)


@pytest.mark.parametrize("capability", [80, 89, 90])
def test_widening_mxfp8_is_one_pass_over_each_operand(capability):
    for a, b, options in layer_gemms("mxfp8", 160, 288, 544):
        steps, step = planned(capability, a, b, **options)
        assert (len(steps), step.a.dtype) == (3, dtypes.bfloat16)


def test_mxfp8_is_transposed_where_fp8_must_have_k_contiguous():
    a, b, options = layer_gemms("mxfp8", 160, 288, 544)[-1]
    _, step = planned(120, a, b, **options)
    assert (step.a.block, step.a.k_contiguous, step.b.k_contiguous) == ((1, 32), True, True)


def test_a_forced_hopper_does_not_count_on_block_scales():
    assert not replace(ARCHITECTURES[90], forced=True).offers(GemmFeature.BLOCK_SCALES)


@pytest.mark.parametrize(
    ("a_how", "b_how"),
    [
        (te.Block(), te.Block()),
        (te.Block((128, 128)), te.Block()),
        (te.Block((128, 128)), te.Block((128, 128))),
    ],
    ids=["rows", "squares-rows", "squares"],
)
def test_every_pair_of_blocks_with_logical_scales(kernel_backend, a_how, b_how):
    a, b = in_blocks(a_how, 264, 272), in_blocks(b_how, 136, 272, seed=1)
    check(kernel_backend, a, b, trans_b=True, dtype="float16")
    assert planned(90, a, b, trans_b=True)[1].a.dtype is dtypes.e4m3


@pytest.mark.every_arch
@pytest.mark.parametrize("order", ["logical", "padded"])
def test_mxfp8_scales_in_any_order(kernel_backend, order):
    how = te.MXFP8(scales=order)
    a, b = in_blocks(how, 136, 160), in_blocks(how, 160, 272, layout="colwise", seed=1)
    check(kernel_backend, a, b)


def test_square_blocks_serve_either_direction_in_fp8(kernel_backend):
    a, b = in_blocks(ROWS, 40, 272), in_blocks(SQUARES, 272, 144)
    check(kernel_backend, a, b)
    assert planned(90, a, b)[1].b.block == (128, 128)


@pytest.mark.parametrize(
    ("other", "result"),
    [
        (in_blocks(ROWS, 160, 144), BF16),
        (in_blocks(SWIZZLED, 160, 144, layout="colwise"), BF16),
        (te.Quantized(integers(160, 144, dtype=E4M3), np.array([0.5], F32)), BF16),
        (integers(160, 144), BF16),
        (integers(160, 144, dtype=F16), F16),
    ],
    ids=["blocks-across-k", "mxfp8", "one-scale", "bfloat16", "float16"],
)
def test_pairs_with_no_fp8_kernel_are_widened(kernel_backend, other, result):
    check(kernel_backend, in_blocks(ROWS, 40, 160), other, result=result)


def test_unaligned_data_and_scales(kernel_backend):
    a, b = in_blocks(ROWS, 40, 272), in_blocks(SQUARES, 144, 272)
    a, b = (replace(q, data=offset(q.data), scale_inv=offset(q.scale_inv)) for q in (a, b))
    check(kernel_backend, a, b, trans_b=True)


def test_leading_axes_are_rows_and_a_both_layout_gives_the_copy_along_k(backend):
    x, dy = (
        in_blocks(ROWS, 2, 80, 144, layout="colwise"),
        in_blocks(ROWS, 2, 80, 48, layout="colwise"),
    )
    exact = np.tensordot(wide(dy), wide(x), [(0, 1), (0, 1)])
    rowwise = in_blocks(ROWS, 2, 80, 144, seed=1)
    x = replace(x, data=rowwise.data, scale_inv=rowwise.scale_inv)
    assert_rounded(backend, te.gemm(moved(backend, dy), moved(backend, x), trans_a=True), exact)


def test_float32_scales_lose_little_to_widening(kernel_backend):
    how = te.Block(power_of_two=False)
    a, b = (te.quantize(normal(rows, 512, seed=rows), how) for rows in (96, 80))
    operands = moved(kernel_backend, a), moved(kernel_backend, b)
    d, exact = te.gemm(*operands, trans_b=True, dtype="float32"), wide(a) @ wide(b).T
    # Two roundings to bfloat16, against 4e-2 for the two casts to E4M3.
    assert np.linalg.norm(kernel_backend.get(d) - exact) < 3e-3 * np.linalg.norm(exact)


def test_scales_must_fit_their_label():
    q = in_blocks(ROWS, 50, 200)
    with pytest.raises(ValueError, match=r"a.scale_inv has shape \(2, 52\).*logical.*\(2, 50\)"):
        te.gemm(replace(q, how=te.Block()), q, trans_b=True)
    with pytest.raises(ValueError, match="b has no scale_inv"):
        te.gemm(q, te.Quantized(None, q.scale_inv, q.data, how=ROWS))
