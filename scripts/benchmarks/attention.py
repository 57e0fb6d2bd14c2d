"""The sides of the attention rows. te_rtc is its own baseline where a row prices an option."""

from functools import partial
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend

import te_rtc as te
from scripts.benchmarks.cases import RAGGED_LENGTHS, WINDOW_KEYS
from scripts.yardstick.inputs import Call, Inputs, Side
from scripts.yardstick.sdpa_peer import sdpa_case
from te_rtc.ops.attention_fp8.function import cast_attention
from te_rtc.torch import functional


def te_rtc_case(family: str, case: str, data: Inputs) -> Call:
    q, k, v, do = data.heads
    if case == "decode":
        return partial(te.attention, q[:, :1], k, v, save=False)
    if case == "decode_host":  # as `convert` would call it
        return partial(functional.attention, q[:, :1], k, v)
    options: dict[str, Any] = {"causal": "top_left" if case.endswith("causal") else None}
    if family == "attention_fp8":
        cast = cast_attention(q, k, v, **options)
        return (
            cast.forward if case.startswith("fwd") else partial(cast.backward, do, cast.forward())
        )
    if family == "attention_window":
        options["window"] = WINDOW_KEYS - 1, 0
    if family == "attention_sinks":
        options["sinks"] = q[0, 0, :, 0].contiguous()
    if family == "attention_softcap":
        options["softcap"] = 50.0
    if family == "attention_ragged":
        q, k, v, do = (x.flatten(0, 1) for x in data.heads)
        sums = torch.tensor([0, *accumulate(RAGGED_LENGTHS)], dtype=torch.int32, device=q.device)
        options |= {"layout": "thd", "cu_seqlens_q": sums, "cu_seqlens_kv": sums}
    forward = partial(te.attention, q, k, v, **options)
    if case.startswith("fwd"):
        return forward
    deterministic = family == "attention_deterministic"
    return partial(te.attention_bwd, do, q, k, v, *forward(), deterministic=deterministic)


def _sdpa_decoding(case: str, data: Inputs) -> Call:
    """On whichever backend PyTorch picks, as under transformers."""
    q, k, v, _ = (x.transpose(1, 2) for x in data.heads)
    return partial(F.scaled_dot_product_attention, q[:, :, :1], k, v)


PEERS: dict[str, Side] = {
    "torch": _sdpa_decoding,
    "cudnn": partial(sdpa_case, SDPBackend.CUDNN_ATTENTION),
    "flash": partial(sdpa_case, SDPBackend.FLASH_ATTENTION),
    "baseline": partial(te_rtc_case, "attention"),
}
