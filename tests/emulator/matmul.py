"""A Matmul step in NumPy, on host addresses. It refuses what cuBLASLt's manual rules out."""

import ctypes

import ml_dtypes
import numpy as np

from te_rtc.core.dtypes import FP8, bfloat16, e2m1, e4m3, e5m2, e8m0, float16, float32, uint8
from te_rtc.core.formats import WHOLE_LINE
from te_rtc.core.matmul import BETA_OFFSET, Epilogue

MIXED = (e4m3, e5m2), (e5m2, e4m3)
# (a, b, d) -> bias
TYPES = {
    (bfloat16, bfloat16, bfloat16): bfloat16,
    (bfloat16, bfloat16, float32): float32,
    (float16, float16, float16): float16,
    (float16, float16, float32): float32,
    (float32, float32, float32): float32,
    (e2m1, e2m1, bfloat16): bfloat16,
    (e2m1, e2m1, float16): float16,
    (e2m1, e2m1, float32): bfloat16,
    **{
        (*pair, result): float16 if result is float16 else bfloat16
        for pair in ((e4m3, e4m3), *MIXED)
        for result in (bfloat16, float16, float32, *pair)
    },
}
# The blocks of (a, b) -> the capabilities that take them in FP8
MXFP8, ROWS, SQUARES = (1, 32), (1, 128), (128, 128)
NVFP4, LINES = (1, 16), (1, WHOLE_LINE)
_SCALE_TYPES = {MXFP8: e8m0, NVFP4: e4m3}
_BLOCKS = {
    None: None,
    "VEC16_UE4M3": NVFP4,
    "OUTER_VEC_32F": LINES,
    "VEC32_UE8M0": MXFP8,
    "VEC128_32F": ROWS,
    "BLK128x128_32F": SQUARES,
}
SCALES = {
    (None, None): range(89, 1000),
    (MXFP8, MXFP8): range(100, 1000),
    (NVFP4, NVFP4): range(100, 1000),
    (LINES, LINES): range(90, 91),
    **dict.fromkeys([(ROWS, ROWS), (ROWS, SQUARES), (SQUARES, ROWS)], range(90, 91)),
}


class Refused(AssertionError):
    """cuBLASLt would not run this step."""


def view(address, dtype, rows, cols, pitch):
    """The row-major matrix at a host address."""
    memory = (ctypes.c_char * (((rows - 1) * pitch + cols) * dtype.size)).from_address(address)
    return np.ndarray((rows, cols), dtype.numpy, memory, strides=(pitch * dtype.size, dtype.size))


def scale_positions(block, rows, k):
    """For each value of a [rows, k] factor, the index of its scale; and how many are stored."""
    line, along = np.ogrid[:rows, :k]
    along, count = along // block[1], -(-k // block[1])
    padded = -(-count // 4) * 4
    if block in (ROWS, LINES):
        return along * rows + line, count * rows
    if block == SQUARES:
        return line // 128 * padded + along, -(-rows // 128) * padded
    tile = (along // 4 * 4 + line // 128 * padded) * 128
    return tile + line % 32 * 16 + line % 128 // 32 * 4 + along % 4, -(-rows // 128) * 128 * padded


def gelu(x):
    """The value and the slope of the tanh form."""
    c, cubic = np.sqrt(2 / np.pi), 0.044715
    t = np.tanh(c * (x + cubic * x**3))
    return x * (1 + t) / 2, (1 + t) / 2 + x * (1 - t * t) * c * (1 + 3 * cubic * x * x) / 2


def _tf32(values):
    """Tensor cores may simply drop the 13 low bits."""
    return (values.view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32)


def _broken_rules(step, capability):
    a, b, epilogue = step.a, step.b, step.epilogue
    blocks, sums = (a.block, b.block), {Epilogue.SUM_A: a, Epilogue.SUM_B: b}.get(epilogue)
    rules = {
        "no kernel has these types": (a.dtype, b.dtype, step.dtype) in TYPES,
        "a size is zero": min(step.m, step.n, step.k, step.batch) > 0,
        "only an FP8 result has a scale and an amax": step.dtype in FP8
        or not (step.d_scale or step.amax),
        "an FP8 result cannot be added to": not (step.dtype in FP8 and step.accumulate),
        "the bias and its gradient share a pointer": not (step.bias and step.dbias),
        "no epilogue has a bias and GELU's gradient": not (
            step.bias and epilogue is Epilogue.DGELU
        ),
        "GELU's input has rows of whole 8s": not step.gelu_input or step.n % 8 == 0,
        "a summed operand has k strided": not (sums and sums.k_contiguous),
    }
    if a.dtype in FP8 or a.dtype is e2m1:
        in_bytes = step.k, step.n * step.dtype.size, (step.d_pitch or 0) * step.dtype.size
        lines = [x for f in (a, b) for x in (f.pitch, f.align, f.batch_stride)]
        rules |= {
            "this GPU has no such scales": capability in SCALES.get(blocks, ()),
            "FP8 must be TN": (a.k_contiguous and b.k_contiguous) or 100 <= capability < 120,
            "FP8 sizes must be aligned": all(size % 16 == 0 for size in in_bytes),
            "FP8 rows must be aligned": all(size % 16 == 0 for size in lines),
            "FP8 has no sum of an operand": not sums,
            "the scale modes must name the blocks": all(
                _BLOCKS[x.scale_mode] == x.block for x in (a, b)
            ),
            "blocks have no fast accumulation": not (a.block and step.fast_accumulation),
        }
    else:
        rules |= {
            "only FP8 takes scales": not any((a.scale, b.scale, *blocks)),
            "only FP8 has fast accumulation": not step.fast_accumulation,
        }
    if a.dtype is e2m1 or NVFP4 in blocks:
        rules |= {
            "FP4 and blocks of 16 need each other": (a.dtype, a.block) == (e2m1, NVFP4),
            "FP4 must be TN": a.k_contiguous and b.k_contiguous,
            "FP4 rows must be aligned": all(size % 32 == 0 for size in (step.k, a.pitch, b.pitch)),
        }
    if LINES in blocks:
        rules["row scales give no FP8 result"] = step.dtype not in FP8
    if ROWS in blocks:
        rules |= {
            "blocks of 128 need m and n in whole 8s": step.m % 8 == step.n % 8 == 0,
            "blocks of 128 give no FP8 result": step.dtype not in FP8,
        }
    return [rule for rule, kept in rules.items() if not kept]


def run_matmul(step, addresses, capability=90, check_bounds=lambda pointer, nbytes, write: None):
    def require(condition, rule):
        if not condition:
            raise Refused(f"{rule}: {step}")

    def at(pointer, dtype, rows=1, cols=1, pitch=None, align=16, write=False):
        address, pitch = addresses[pointer.buffer] + pointer.offset, pitch or cols
        require(address % max(align, dtype.size) == 0, f"{pointer} is misaligned")
        require(pitch >= cols, "a leading dimension is too short")
        check_bounds(pointer, ((rows - 1) * pitch + cols) * dtype.size, write)
        return view(address, dtype, rows, cols, pitch)

    def load(factor, rows, index):
        shape = (rows, step.k) if factor.k_contiguous else (step.k, rows)
        pointer = factor.pointer + index * factor.batch_stride * factor.dtype.size
        if factor.dtype is e2m1:
            pairs = at(pointer, uint8, rows, step.k // 2, factor.pitch // 2, factor.align)
            stored = (
                np.dstack([pairs & 15, pairs >> 4]).reshape(shape).view(ml_dtypes.float4_e2m1fn)
            )
        else:
            stored = at(pointer, factor.dtype, *shape, factor.pitch, factor.align)
        values = (_tf32(stored) if factor.dtype is float32 else stored).astype(np.float64)
        values = values if factor.k_contiguous else values.T
        if factor.block:
            positions, count = scale_positions(factor.block, rows, step.k)
            scales = at(factor.scale, _SCALE_TYPES.get(factor.block, float32), 1, count)
            return values * scales[0, positions].astype(np.float64)
        return values * (at(factor.scale, float32).item() if factor.scale else 1)

    def store(pointer, values, pitch=None):
        target = at(pointer, step.dtype, *np.atleast_2d(values).shape, pitch, write=True)
        target[...] = values.astype(np.float32).astype(step.dtype.numpy)

    broken = _broken_rules(step, capability)
    require(not broken, "; ".join(broken))
    alpha, beta = 1.0, float(step.accumulate)
    if step.alpha:
        alpha, beta = (at(step.alpha + offset, float32).item() for offset in (0, BETA_OFFSET))
        require(beta == step.accumulate, "beta in device memory is not the step's")
    with np.errstate(all="ignore"):
        pairs = [(load(step.a, step.m, i), load(step.b, step.n, i)) for i in range(step.batch)]
        z = alpha * np.concatenate([a @ b.T for a, b in pairs])
        if beta:
            z += beta * at(step.c or step.d, step.dtype, *z.shape, step.d_pitch).astype(np.float64)
        if step.bias:
            bias_type = TYPES[step.a.dtype, step.b.dtype, step.dtype]
            z += at(step.bias, bias_type, 1, step.n).astype(np.float64)
        if step.epilogue is Epilogue.GELU:
            store(step.gelu_input, z)
            z, _ = gelu(z)
        elif step.epilogue is Epilogue.DGELU:
            z *= gelu(at(step.gelu_input, step.dtype, *z.shape).astype(np.float64))[1]
        if step.dbias:
            summed = {Epilogue.DGELU: z.T, Epilogue.SUM_A: pairs[0][0], Epilogue.SUM_B: pairs[0][1]}
            store(step.dbias, summed[step.epilogue].sum(1))
        if step.amax:  # the manual does not say that the old value is ignored
            amax = at(step.amax, float32, write=True)
            amax[...] = np.maximum(amax, np.fmax.reduce(np.abs(z), None, initial=0))
        if step.d_scale:
            z = z.astype(np.float32) * at(step.d_scale, float32)
            z = z.clip(-step.dtype.max, step.dtype.max)
        store(step.d, z, step.d_pitch)
