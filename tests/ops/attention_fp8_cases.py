"""Runs a Call of attention_cases.py in FP8."""

from te_rtc.ops.attention_fp8.function import cast_attention
from tests.ops.attention_cases import Case

WHOLE = Case(dims=(128, 128), queries=(130,), keys=(700,))  # the ring of keys comes round


def cast(call, put):
    """The cast call, and do."""
    inputs, options, do = call.placed(put)
    names = "layout", "scale", "causal", "window", *call.arguments
    return cast_attention(*inputs, **{name: options[name] for name in names}), do


def launch(call, put):
    """As Call.launch."""
    attention, do = cast(call, put)
    results = attention.forward()
    if (dlse := call.values.get("dlse")) is not None:
        dlse = put(dlse[0] if "t" in call.q_axes else dlse.swapaxes(1, 2))
    lse = attention.lse(call.placed(put)[0][0], results)
    return results.o, lse, attention.backward(do, results, dlse, call.case.deterministic)
