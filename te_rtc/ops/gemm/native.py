"""What is left to cuBLASLt, by compute capability. Our kernels do whatever is not listed.

`range(0)` in any entry is safe: the product is then composed, with the same meaning.
"""

from te_rtc.core.gpu import Gpu

_EVER = 1000

CAPABILITIES = {
    # Otherwise the operands are widened.
    "block scales": range(90, 100),
    "mxfp8 scales": range(100, _EVER),
    "fp8 batches": range(89, _EVER),
    # Otherwise a colwise copy is transposed.
    "mxfp8 with k strided": range(100, 120),
    # Otherwise the tile kernel follows the product. This is for FP8 operands with one scale each,
    "fp8 result": range(89, _EVER),
    # and these are for 16-bit operands with a result of their own type.
    "gelu": range(80, _EVER),
    "dgelu": range(80, _EVER),
    "dgelu with dbias": range(80, _EVER),
    "dbias of an operand": range(80, _EVER),
}


def is_native(gpu: Gpu, work: str) -> bool:
    """A forced GPU stands for some newer card, so it has only what all of those have."""
    capabilities = CAPABILITIES[work]
    return gpu.capability in capabilities and (capabilities.stop == _EVER or not gpu.forced)
