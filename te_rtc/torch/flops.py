"""The FLOPs of a pass, for PyTorch's FlopCounterMode."""

from collections.abc import Sequence

from torch import Tensor

from te_rtc.interop.abstract import AbstractArray
from te_rtc.trace.program import Pass


def flops_of(traced: Pass, tensors: Sequence[Tensor]) -> int:
    """Sequences count as equally long where their lengths have no values, as while compiling."""
    known = {
        array: tensor
        for array, tensor in zip(traced.inputs, tensors, strict=True)
        if type(tensor) is Tensor and not tensor.is_meta
    }

    def lengths(sums: AbstractArray | None, tokens: int, sequences: int) -> Tensor | int:
        if sums and sums.root in known:
            return sums.within(known[sums.root]).long().clamp(0, tokens).diff().clamp(min=0)
        return tokens // max(sequences, 1)

    total = traced.flops
    for of_pair, sequences, sums, tokens in traced.ragged_flops:
        pairs = lengths(sums[0], tokens[0], sequences) * lengths(sums[1], tokens[1], sequences)
        total += of_pair * (int(pairs.sum()) if isinstance(pairs, Tensor) else sequences * pairs)
    return total
