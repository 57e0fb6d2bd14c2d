"""The benchmark cases in Transformer Engine's C library. It has no MXFP8 kernels for Hopper."""

from collections.abc import Callable
from functools import partial

import torch

from scripts.yardstick import te_c
from scripts.yardstick.inputs import BF16, E4M3, Call, Inputs
from scripts.yardstick.te_c import WORKSPACE, bind, zeros


def te_case(case: str, data: Inputs, *, cudnn: bool = False) -> Call | None:
    te_c.library().nvte_enable_cudnn_norm_fwd(cudnn)
    te_c.library().nvte_enable_cudnn_norm_bwd(cudnn)
    m, n, x = data.m, data.n, data.x
    fp8 = partial(te_c.tensor_scaled, m, n)
    matrix, vector = partial(zeros, m, n, dtype=BF16), partial(zeros, n, dtype=BF16)
    tail = WORKSPACE, torch.cuda.get_device_properties(0).multi_processor_count, False

    def block(mode: int) -> Call:
        return bind("quantize_v2", x, te_c.block_scaled(m, n, mode), te_c.config(power_of_two=True))

    def layernorm(y: object) -> Call:
        return bind("layernorm_fwd", x, data.gamma, data.beta, 1e-5, y, zeros(m), zeros(m), *tail)

    def layernorm_bwd() -> Call:
        saved = x, data.mean, data.rstd, data.gamma
        return bind("layernorm_bwd", data.dy, *saved, matrix(), vector(), vector(), *tail)

    def softmax(name: str, *tensors: torch.Tensor) -> Call:
        batch = () if "upper" in name else (1,)
        return bind(name, *(t.view(*batch, -1, n, n) for t in (*tensors, matrix())), 0.125)

    cases: dict[str, Callable[[], Call]] = {
        "quantize": lambda: bind("quantize", x, fp8()),
        "cast_transpose": lambda: bind("quantize", x, fp8(both=True)),
        "cast_transpose_dbias": lambda: bind(
            "quantize_dbias", x, fp8(both=True), vector(), WORKSPACE
        ),
        "current_scaling": lambda: te_c.bind_current_scaling(x, fp8(), te_c.config()),
        "dequantize": lambda: bind(
            "dequantize", te_c.Tensor(data=data.x_fp8, scale_inv=data.scale), matrix()
        ),
        "transpose_fp8": lambda: bind("transpose", data.x_fp8, zeros(n, m, dtype=E4M3)),
        "block_1x128": lambda: block(te_c.BLOCK_1X128),
        "block_128x128": lambda: block(te_c.BLOCK_128X128),
        "gelu_fp8": lambda: bind("gelu", x, fp8()),
        "swiglu_fp8": lambda: bind("swiglu", x, te_c.tensor_scaled(m, n // 2)),
        "dgelu_dbias_ct": lambda: bind(
            "quantize_dbias_dgelu", data.dy, x, fp8(both=True), vector(), WORKSPACE
        ),
        "dswiglu_ct": lambda: bind("dswiglu_cast_transpose", data.dy_gated, x, fp8(both=True)),
        "layernorm": lambda: layernorm(matrix()),
        "layernorm_fp8": lambda: layernorm(fp8()),
        "layernorm_bwd": layernorm_bwd,
        "rmsnorm": lambda: bind("rmsnorm_fwd", x, data.gamma, 1e-5, matrix(), zeros(m), *tail),
        "rmsnorm_fp8": lambda: bind("rmsnorm_fwd", x, data.gamma, 1e-5, fp8(), zeros(m), *tail),
        "rmsnorm_bwd": lambda: bind(
            "rmsnorm_bwd", data.dy, x, data.rstd, data.gamma, matrix(), vector(), *tail
        ),
    }
    if m % n == 0 and n <= 16384:
        cases |= {
            "softmax": lambda: softmax("scaled_softmax_forward", x),
            "softmax_masked": lambda: softmax(
                "scaled_masked_softmax_forward", x, data.mask.view(torch.uint8)
            ),
            "softmax_bwd": lambda: softmax("scaled_softmax_backward", data.dy, x),
        }
        if (m // n) % (4 if n > 128 else 8) == 0:  # it refuses other numbers of matrices
            name = "scaled_upper_triang_masked_softmax_forward"
            cases["softmax_causal"] = lambda: softmax(name, x)
    return cases[case]() if case in cases else None


def cudnn_case(case: str, data: Inputs) -> Call | None:
    """The norms, with Transformer Engine's cuDNN backend switched on."""
    return te_case(case, data, cudnn=True) if "norm" in case else None
