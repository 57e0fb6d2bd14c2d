"""Small calls that together reach every kernel, every source, scaling and sink of the tile kernel,
and every way of holding a row. The architecture matrix compiles them, and the sanitizer runs them.

In those named "many", a persistent kernel has more tiles than blocks on an H100 or H200.
Each takes `put`, which moves a NumPy array to the backend.
"""

from dataclasses import replace
from functools import cache, partial

import ml_dtypes
import numpy as np

import te_rtc as te
from te_rtc.core.dtypes import bfloat16
from te_rtc.interop.dispatch import call
from te_rtc.ops import routing
from te_rtc.ops.assemble import Place, assemble
from te_rtc.ops.attention_fp8.function import FusedRope, cast_attention
from te_rtc.ops.attention_fp8.records import Rope
from te_rtc.ops.cast.stacked import quantize_stacked
from te_rtc.ops.dropout import dropout
from te_rtc.ops.gemm import gemm_plus
from te_rtc.ops.glue import add, column_sums
from te_rtc.ops.loss.linear import LinearCrossEntropy, LinearLossArgs
from te_rtc.ops.loss.reduce import ReduceArgs, ReduceLosses, Rescale, RescaleArgs
from te_rtc.ops.routing.top_k import TopK, TopKArgs, TopKBackward, TopKBackwardArgs
from te_rtc.training import DelayedScaling
from tests.ops import adamw_cases, arrays, attention_fp8_cases, grouped_cases
from tests.ops.arrays import VIEWS, scalar
from tests.ops.attention_cases import (
    CAPPED,
    CAUSAL,
    DECODING,
    FEW_KEY_HEADS,
    LOADED,
    UNALIGNED,
    WIDE,
    WIDEST,
    Call,
)
from tests.ops.regimes import WIDTHS, narrowest

normal = cache(arrays.normal)  # `put` copies, and each sample is planned for every GPU

E4M3 = ml_dtypes.float8_e4m3fn
ALIGNED, RAGGED = (304, 288), (131, 203)  # neither is whole tiles
_TARGETS = np.array([0, 2499, -100, 7, 1000], "int32")


def _delayed(put, **options):
    return te.Delayed(put(scalar(3)), **options)


def _cast(quantizer, shape, view="dense", dtype=ml_dtypes.bfloat16):
    def sample(put):
        how = quantizer(put) if callable(quantizer) else quantizer
        return te.quantize(put(VIEWS[view](normal(*shape, dtype=dtype))), how)

    return sample


def _round_trip(how, shape):
    return lambda put: te.dequantize(te.quantize(put(normal(*shape)), how), dtype="bfloat16")


def _backward(name, how, rows, cols):
    def sample(put):
        dy, x = put(normal(rows, cols)), put(normal(rows, cols * (1 + ("glu" in name))))
        return te.activation_bwd(dy, x, name, quantize=how, dbias=True)

    return sample


def _both(put):
    return _delayed(put, layout="both")


def _verified(put):
    return DelayedScaling().quantizer("input", "both", put(scalar(1)), put(scalar(0)))


def _advance_scales(put):
    state = put(np.abs(normal(3 + 6 * 42, dtype="float32")).view("int32"))
    DelayedScaling(amax_history_len=40).advance(state, after_backward_only=True)
    return state


def _update_scale(put):
    state = put(np.abs(normal(300, 11, dtype="float32"))), put(np.ones(11, "float32"))
    return te.update_scale(*state, out=state)


def _widened_gemm(put):
    a = te.quantize(put(normal(50, 72)), te.Current(dtype="e5m2"))
    return te.gemm(a, a, trans_b=True)


def _block_gemm(how, rows):
    def sample(put):
        a, b = (te.quantize(put(normal(count, 160)), how) for count in (rows, 48))
        return te.gemm(a, b, trans_b=True)

    return sample


def _fp8_result_gemm(put):
    a = put(normal(48, 64, dtype=E4M3))
    return te.gemm(a, a, trans_b=True, quantize=_delayed(put))


def _weight_gradient(put):
    dy = te.quantize(put(normal(64, 48)), te.MXFP8(layout="colwise", scales="swizzled"))
    return te.gemm(dy, dy, trans_a=True, dbias="a")


def _residual_gemm(put):
    a, bias = put(normal(48, 64, dtype=E4M3)), put(normal(48, dtype="float32"))
    return gemm_plus(put(normal(48, 48, dtype="float32")), a, a, trans_b=True, bias=bias)


def _wild_offsets(a_shape, b_shape):
    offsets = np.int32([-9, 50, 3, 2**31 - 1])
    return lambda put: te.grouped_gemm(put(normal(*a_shape)), put(normal(*b_shape)), put(offsets))


def _norm(name, shape, quantizer=None, residual=False, dtype=ml_dtypes.bfloat16):
    def sample(put):
        x, gamma = put(normal(*shape, dtype=dtype)), put(normal(shape[-1], dtype=dtype))
        how = quantizer(put) if callable(quantizer) else quantizer
        weights = (gamma, gamma) if name == "layernorm" else (gamma,)
        return getattr(te, name)(x, *weights, quantize=how, residual=x if residual else None)

    return sample


def _norm_bwd(name, shape, residual=False):
    def sample(put):
        x, gamma = put(normal(*shape)), put(normal(shape[-1]))
        saved = [put(np.ones(shape[:-1], "float32"))] * (1 + (name == "layernorm_bwd"))
        return getattr(te, name)(x, x, gamma, *saved, residual=x if residual else None)

    return sample


def _rope(dim, rotary, backward=False, normalizes=False, tokens=19, **options):
    def call(put):
        x, table = put(normal(2, tokens, 5, dim)), put(normal(1, tokens, rotary))
        norm = {"gamma": put(normal(dim))} if normalizes else {}
        if backward:
            return te.rope_bwd(x, table, table, x=x if norm else None, **norm, **options)
        return te.rope(x, table, table, **norm, **options)

    return call


def _softmax(shape, mask_shape=None, causal=None):
    def sample(put):
        mask = put(normal(*mask_shape) > 1) if mask_shape else None
        return te.softmax(put(normal(*shape)), mask=mask, causal=causal)

    return sample


def _softmax_bwd(shape, causal=None):
    return lambda put: te.softmax_bwd(put(normal(*shape)), put(normal(*shape)), causal=causal)


def _loss(cols, view="dense", dtype=ml_dtypes.bfloat16, **options):
    def sample(put):
        logits, targets = put(VIEWS[view](normal(5, cols, dtype=dtype))), put(_TARGETS)
        loss, lse = te.cross_entropy(logits, targets, **options)
        dlogits = te.cross_entropy_bwd(loss, logits, targets, lse, **options)
        return dlogits, call(ReduceLosses, (-100, True), ReduceArgs(loss, targets))

    return sample


def _linear_loss(put):
    """The logits' gradient takes their place."""
    x, weight, bias = put(normal(5, 64)), put(normal(2501, 64)), put(normal(2501))
    options = -100, 0.0, None, bfloat16, (True, True, True)
    return call(LinearCrossEntropy, options, LinearLossArgs(x, weight, bias, put(_TARGETS)))


def _rescale(put):
    args = RescaleArgs(put(normal(*RAGGED, dtype="float32")), None, None)
    return call(Rescale, (0.5, bfloat16), args)


def _routed(cols):
    def sample(put):
        ids = np.random.default_rng(0).integers(-1, 6, (99, 3))
        x, weights, bias = put(normal(99, cols)), put(normal(99, 3)), put(normal(5, cols))
        found, how = routing.sort_slots(put(ids.astype("int32")), 5), te.Current(layout="both")
        rows = routing.gather(x, found, bfloat16, None)
        rows = routing.group_bias(rows, bias, found.ends, routing.Columns.TO_HALVES)
        return (
            routing.gather(x, found, bfloat16, how, routing.by_row(weights, found)),
            routing.gather_cast(te.quantize(x, te.Current()), found, "both"),
            routing.combine(rows, found, bfloat16, weights),
            routing.weight_gradients(x, rows, found, weights),
            routing.group_sums(rows, found.ends, bfloat16),
        )

    return sample


def _top_k(experts, *options):
    def sample(put):
        logits = put(normal(9, experts))
        index, weights = call(TopK, options, TopKArgs(logits, put(normal(experts))))
        return call(TopKBackward, options, TopKBackwardArgs(logits, index, weights))

    return sample


def _each_holder(call, chunks, make):
    """Named for who holds the row on Hopper."""
    found = narrowest(call, chunks).items()
    return {f"{call} {chunks}, {holder}": make((3, cols)) for holder, cols in found}


def _row_samples():
    samples = {}
    for chunks, norm in zip(WIDTHS, ("rmsnorm", "layernorm"), strict=True):
        samples |= _each_holder(norm, chunks, partial(_norm, norm))
        samples |= _each_holder(f"{norm}_bwd", chunks, partial(_norm_bwd, f"{norm}_bwd"))
        samples |= _each_holder("softmax", chunks, _softmax)
        samples |= _each_holder("softmax_bwd", chunks, _softmax_bwd)
    return samples


def _attention(case, **changes):
    return Call(replace(case, queries=(300, 37), keys=(410, 90), **changes)).launch


def _fp8_attention(**changes):
    return partial(attention_fp8_cases.launch, Call(replace(attention_fp8_cases.WHOLE, **changes)))


def _fp8_attention_with_rope(put):
    q, table, gamma = put(normal(2, 70, 2, 128)), put(normal(2, 70, 64)), put(normal(128))
    return cast_attention(q, q, q, rope=FusedRope(Rope(table, table, gamma, gamma)))


# More tiles of queries than two for each SM, and more walks than one.
_MANY = {"heads": (280, 140), "queries": (20,), "keys": (20,)}

SAMPLES = {
    "quantize": _cast(_delayed, ALIGNED),
    "quantize long strips": _cast(_both, (200_000, 16)),
    "quantize ragged": _cast(_both, RAGGED),
    "quantize float32 offset": _cast(_both, ALIGNED, "offset", np.float32),
    "quantize float16 stepped": _cast(_both, RAGGED, "stepped", np.float16),
    "quantize empty": _cast(_both, (0, 288)),
    "current and back": _round_trip(te.Current(dtype="e5m2"), ALIGNED),
    "current colwise and back": _round_trip(te.Current(layout="colwise"), RAGGED),
    "mxfp8 and back": _round_trip(te.MXFP8(layout="both", scales="swizzled"), ALIGNED),
    "mxfp8 colwise and back": _round_trip(te.MXFP8(layout="colwise"), RAGGED),
    "block 1x128 and back": _round_trip(te.Block(layout="both"), ALIGNED),
    "block 128x128": _cast(te.Block((128, 128), layout="both", scales="padded"), RAGGED),
    "nvfp4 and back": _round_trip(te.NVFP4(), ALIGNED),
    "nvfp4 squares": _cast(te.NVFP4((16, 16), layout="both", scales="swizzled"), (131, 208)),
    "nvfp4 rotated and back": _round_trip(
        te.NVFP4(layout="colwise", hadamard=True, stochastic_rounding=True), (131, 208)
    ),
    "nvfp4 float32 offset": _cast(te.NVFP4(layout="both"), ALIGNED, "offset", np.float32),
    "nvfp4 swiglu backward": _backward(
        "swiglu", te.NVFP4(layout="both", scales="swizzled", hadamard=True), 144, 208
    ),
    "rowwise long and ragged": _cast(te.Rowwise(), (3, 20_001)),
    "rowwise": _cast(te.Rowwise(), ALIGNED),
    "rowwise both": _cast(te.Rowwise(layout="both"), RAGGED),
    "dbias": lambda put: te.quantize_dbias(put(normal(*ALIGNED)), _both(put)),
    "stacked mxfp8": lambda put: quantize_stacked(
        [put(normal(128, 288)), put(normal(*ALIGNED))], te.MXFP8(layout="both", scales="swizzled")
    ),
    "stacked by a guess": lambda put: quantize_stacked(
        [put(normal(*ALIGNED))] * 2, te.Current(layout="both"), [put(scalar(3))] * 2
    ),
    "add and sum": lambda put: column_sums(add(put(normal(*ALIGNED)), put(normal(*ALIGNED)))),
    "dropout": lambda put: dropout(put(normal(*ALIGNED)), 0.1, put(np.arange(4, dtype="int32"))),
    "assemble": lambda put: assemble(
        [put(normal(9, 3))] * 2, [Place(), Place(9, 8)], (20, 16), bfloat16
    ),
    "transpose 1": lambda put: te.transpose(put(normal(*ALIGNED, dtype=E4M3))),
    "transpose 4": lambda put: te.transpose(put(normal(*RAGGED, dtype="float32"))),
    "update_scale": _update_scale,
    "advance_scales": _advance_scales,
    "adamw": lambda put: adamw_cases.step(put, adamw_cases.mixed(), clips=True),
    "quantize and recast": _cast(_verified, ALIGNED),
    "layernorm and recast": _norm("layernorm", RAGGED, _verified),
    "rmsnorm with amax": _norm("rmsnorm", RAGGED, te.Unscaled()),
    "gelu": lambda put: te.activation(put(normal(*ALIGNED)), "gelu"),
    "gelu current": lambda put: te.activation(put(normal(*ALIGNED)), "gelu", quantize=te.Current()),
    "swiglu": lambda put: te.activation(put(normal(*ALIGNED)), "swiglu", quantize=_delayed(put)),
    "gelu backward": _backward("gelu", te.Current(layout="both"), *ALIGNED),
    "swiglu backward": _backward("swiglu", te.MXFP8(layout="both"), *ALIGNED),
    "clamped_swiglu backward": _backward("clamped_swiglu", te.Current(layout="both"), *RAGGED),
    "widened gemm": _widened_gemm,
    "gemm of ragged squares": _block_gemm(te.Block((128, 128)), 50),
    "gemm of logical mxfp8": _block_gemm(te.MXFP8(), 64),
    "gemm of nvfp4": _block_gemm(te.NVFP4(), 50),
    "gemm of row scales": _block_gemm(te.Rowwise(), 50),
    "gemm to fp8": _fp8_result_gemm,
    "gemm with dbias": _weight_gradient,
    "gemm with residual": _residual_gemm,
    "grouped dgrad": grouped_cases.DGRAD.run,
    "grouped wgrad": grouped_cases.WGRAD.but(n=67).run,
    "grouped fp8, round the ring": grouped_cases.FP8_FORWARD.but(other=1296).run,
    "grouped fp8 wgrad, many tiles": grouped_cases.FP8_WGRAD.but(sizes=(5, 0, 41) * 24).run,
    "grouped fp8, fast sums in float32": grouped_cases.FP8_FORWARD.but(
        split_accumulator=False, dtype=np.float32
    ).run,
    "grouped blocks": grouped_cases.BLOCK_FORWARD.but(other=1296).run,
    "grouped blocks wgrad": grouped_cases.BLOCK_WGRAD.run,
    "grouped swiglu": grouped_cases.Activated(grouped_cases.BLOCK_FORWARD, te.Block()).run,
    "grouped swiglu, no cast": grouped_cases.Activated(grouped_cases.FORWARD.but(n=256), None).run,
    "grouped swiglu backward": grouped_cases.Activated(
        grouped_cases.BLOCK_FORWARD, te.Block(), backward=True
    ).run,
    "grouped swiglu backward, one scale": grouped_cases.Activated(
        grouped_cases.FP8_FORWARD.but(n=384), te.Current(layout="both"), backward=True
    ).run,
    "grouped wild offsets": _wild_offsets((70, 256), (4, 256, 272)),
    "grouped wgrad, wild offsets": _wild_offsets((144, 72), (72, 272)),
    "routing": _routed(288),
    "routing ragged": _routed(202),
    "top_k": _top_k(200, 6, "sigmoid", True, 2.5, 8, 4),
    "top_k softmax": _top_k(7, 2, "softmax", False),
    **_row_samples(),
    "layernorm float32 residual": _norm("layernorm", ALIGNED, residual=True, dtype=np.float32),
    "layernorm delayed": _norm("layernorm", ALIGNED, _both),
    "layernorm current": _norm("layernorm", RAGGED, te.Current(layout="both")),
    "layernorm mxfp8": _norm("layernorm", ALIGNED, te.MXFP8(scales="swizzled")),
    "layernorm empty": _norm("layernorm", (0, 288), te.MXFP8(layout="both")),
    "rmsnorm rowwise": _norm("rmsnorm", ALIGNED, te.Rowwise()),
    "rmsnorm block 1x128": _norm("rmsnorm", ALIGNED, te.Block()),
    "rmsnorm mxfp8 both": _norm("rmsnorm", ALIGNED, te.MXFP8(layout="both"), residual=True),
    "rmsnorm_bwd round the ring": _norm_bwd("rmsnorm_bwd", (3001, 5120), residual=True),
    "rope": _rope(128, 128),
    "rope with qk-norm": _rope(128, 128, normalizes=True),
    "rope ragged interleaved": _rope(67, 22, normalizes=True, interleaved=True),
    "rope_bwd partial": _rope(128, 96, backward=True),
    "rope_bwd with qk-norm": _rope(128, 128, backward=True, normalizes=True),
    "rope_bwd with qk-norm, many tokens": _rope(
        272, 64, backward=True, normalizes=True, tokens=270
    ),
    "rope_bwd with qk-norm, ragged": _rope(67, 22, backward=True, normalizes=True),
    "softmax masked": _softmax((2, 3, 19, 264), (2, 1, 19, 264)),
    "softmax masked causal ragged": _softmax((2, 3, 19, 301), (301,), "top_left"),
    "softmax causal": _softmax((2, 100, 72), causal="bottom_right"),
    "softmax causal packed": _softmax((3, 9000), causal="bottom_right"),
    "softmax_bwd causal": _softmax_bwd((2, 100, 72), "bottom_right"),
    "cross_entropy ragged": _loss(9001),
    "cross_entropy smoothed capped": _loss(9001, dtype="float16", label_smoothing=0.1, softcap=3.0),
    "cross_entropy strided": _loss(2500, "transposed", "float32"),
    "cross_entropy of a linear layer": _linear_loss,
    "rescale": _rescale,
    "attention": _attention(CAUSAL),
    "attention ragged deterministic": _attention(WIDE, layout="thd", padding="gaps"),
    "attention bias alibi dropout": _attention(LOADED, padding="tail"),
    "attention sinks softcap": _attention(CAPPED, layout="thd"),
    "attention short cap": _attention(CAPPED, layout="thd", softcap=50.0),
    "attention wide short cap": _attention(WIDE, softcap=50.0),
    "attention widest": _attention(WIDEST, deterministic=True),
    "attention many tiles": Call(replace(CAUSAL, **_MANY)).launch,
    "attention many tiles, deterministic": Call(
        replace(CAUSAL, heads=(70, 70), queries=(20,), keys=(140,), deterministic=True)
    ).launch,
    "attention split keys": Call(DECODING).launch,
    "attention split groups": Call(FEW_KEY_HEADS).launch,
    "attention unaligned": _attention(UNALIGNED),
    "fp8 attention": _fp8_attention(queries=(300, 300), keys=(700, 700), causal="bottom_right"),
    "fp8 attention, with the gradient of lse": _fp8_attention(dlse=True),
    "fp8 attention ragged": _fp8_attention(layout="thd", padding="gaps", deterministic=True),
    "fp8 attention many tiles": _fp8_attention(**_MANY),
    "fp8 attention unaligned": _fp8_attention(dims=(19, 7), keys=(140,), dlse=True),
    "fp8 attention's cast with rope": _fp8_attention_with_rope,
}
