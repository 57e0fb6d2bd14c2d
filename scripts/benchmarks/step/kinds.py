"""The kinds into which a step's kernels are sorted, by their names in PyTorch's profiler."""

import re
from collections.abc import Mapping

# A kernel is of the first kind that matches. In cuBLASLt's names, q and r stand for E4M3 and E5M2.
KINDS = {
    "FP8 GEMMs": r"nvjet_(sm\d+_)?[qr]|gemm_e[45]m|te::grouped_\w*gemm",
    "BF16 GEMMs": r"nvjet_|gemm_bf16",
    "Attention": r"te::attention_",
    "AdamW": r"te::update(_coded)?<",
    "Amax only": r"te::tile<amax_of",
    "Casts and activations": r"te::(tile|cast_rows)<",
    "The rest": "",
}


def shares(times: Mapping[str, float]) -> dict[str, float]:
    """Each kind's share of the sum of `times`, which are by the kernel's name."""
    sums = dict.fromkeys(KINDS, 0.0)
    for name, us in times.items():
        sums[next(kind for kind, pattern in KINDS.items() if re.search(pattern, name))] += us
    return {kind: round(us / sum(times.values()), 3) for kind, us in sums.items()}
