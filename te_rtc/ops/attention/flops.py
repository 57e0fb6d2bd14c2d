"""Attention's FLOPs as PyTorch counts them: every query meets every key, whatever the mask."""

from te_rtc.core.quantizers import Array
from te_rtc.interop.autodiff import RaggedFlops, Tape
from te_rtc.ops.attention.layout import LAYOUTS


def count(
    tape: Tape, layout: str, qkv: tuple[Array, ...], sums: tuple[Array, Array], backward: bool
) -> None:
    """`sums` are the call's cu_seqlens. The backward pass computes the scores again."""
    q, k, v = (
        dict(zip(part.axes, holder.shape, strict=True))
        for part, holder in LAYOUTS[layout].holders(*qkv)
    )
    of_pair = 2 * q["h"] * (3 * q["d"] + 2 * v["d"] if backward else q["d"] + v["d"])
    if given := sums[0] or sums[1]:
        sequences = given.shape[0] - 1
        queries, keys = ((side["b"] * side["s"] if "b" in side else side["t"]) for side in (q, k))
        tape.ragged_flops.append(RaggedFlops(of_pair, sequences, sums, (queries, keys)))
    else:
        tape.flops += of_pair * q["b"] * q["s"] * k["s"]
