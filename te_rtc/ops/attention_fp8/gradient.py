"""FP8 attention as a differentiable rule, and which of attention's options it lacks."""

from functools import partial
from typing import Any

from te_rtc.core.errors import require_bool
from te_rtc.core.quantizers import Array
from te_rtc.interop.autodiff import Value, array_of, backward_of, computed
from te_rtc.ops.attention import flops
from te_rtc.ops.attention_fp8.function import cast_attention
from te_rtc.ops.attention_fp8.records import SIDE, Lengths


def unsupported(
    dim: int = SIDE,
    *,
    bias: object = None,
    alibi: bool = False,
    sinks: object = None,
    softcap: float | None = None,
    dropout: float = 0.0,
    **_: object,
) -> str | None:
    """The first thing that FP8 attention lacks, of a head size and te.attention's options."""
    lacking = {
        f"heads over {SIDE} wide": dim > SIDE,
        "bias or mask array": bias is not None,
        "ALiBi": alibi,
        "sinks": sinks is not None,
        "softcap": softcap is not None,
        "dropout": dropout,
    }
    return next((f"FP8 attention has no {name}" for name, given in lacking.items() if given), None)


def fp8_attention_rule(
    inputs: tuple[Value, Value | None, Value | None],
    lengths: Lengths[Value],
    *,
    deterministic: bool,
    return_lse: bool,
    **options: Any,
) -> Any:
    """It saves q, k and v only as they were cast. `options` are those of `cast_attention`."""
    require_bool("deterministic", deterministic)
    require_bool("return_lse", return_lse)
    if return_lse and options.get("rope"):
        raise ValueError("FP8 attention cannot both apply RoPE and return lse; apply RoPE first")
    q, k, v = qkv = tuple(map(array_of, inputs))
    options |= {name: array_of(value) for name, value in lengths._asdict().items()}
    attention = cast_attention(q, k, v, **options)
    out = attention.forward()
    count = partial(flops.count, inputs[0].tape, options["layout"], qkv, attention.lengths[:2])
    count(backward=False)
    arrays = (out.o, attention.lse(q, out)) if return_lse else (out.o,)
    results = tuple(computed(x, *inputs) for x in arrays)

    @backward_of(*results)
    def _(do: Array, dlse: Array | None = None) -> None:
        count(backward=True)
        grads = attention.backward(do, out, dlse, deterministic)
        for value, grad in zip(inputs, grads, strict=True):
            if value is not None:
                value.add_grad(grad)

    return results if return_lse else results[0]
