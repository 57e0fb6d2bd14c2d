"""The options of te-rtc precompile."""

from collections.abc import Collection
from dataclasses import replace
from itertools import chain
from typing import Annotated

from typer import BadParameter, Option

from te_rtc import training
from te_rtc.cli.output import console, failing_on
from te_rtc.cli.precompile import build, fine_tuning, hugging_face
from te_rtc.cli.precompile.model import Model
from te_rtc.core.errors import CudaError, SetupError
from te_rtc.core.gpu import ARCHITECTURES
from te_rtc.interop.abstract import kernels_of
from te_rtc.ops.activation.functions import ACTIVATIONS
from te_rtc.runtime import cublaslt
from te_rtc.runtime.pool import default_workers

_GPUS = {str(capability): gpu for capability, gpu in ARCHITECTURES.items()}
_RECIPES = {
    "delayed": training.DelayedScaling(),
    "current": training.Float8CurrentScaling(),
    "rowwise": training.Float8RowwiseScaling(),
    "block": training.Float8BlockScaling(),
    "mxfp8": training.MXFP8BlockScaling(),
    "nvfp4": training.NVFP4BlockScaling(),
    "none": None,
}
_NORMS = "layernorm", "rmsnorm"
_FROZEN = "fp8", "nvfp4"
_DTYPES = "bfloat16", "float16", "float32"


def _one(option: str, word: str, choices: Collection[str]) -> str:
    if word not in choices:
        raise BadParameter(f"got {word!r}; use one of {', '.join(choices)}", param_hint=option)
    return word


def _several(option: str, text: str, choices: Collection[str]) -> list[str]:
    return [_one(option, word.strip(), choices) for word in text.split(",")]


def precompile(
    hidden: Annotated[int, Option(min=1, help="The hidden size.")],
    arch: Annotated[str, Option(help=f"With commas, any of {' '.join(_GPUS)}.")],
    ffn: Annotated[int | None, Option(min=1, help="The MLP's size; else 4 x hidden.")] = None,
    heads: Annotated[int | None, Option(min=1, help="Without it, no attention.")] = None,
    kv_heads: Annotated[int | None, Option(min=1, help="Else as many as --heads.")] = None,
    head_size: Annotated[int | None, Option(min=1, help="Else hidden / heads.")] = None,
    rotary_size: Annotated[int | None, Option(min=2, help="What RoPE turns; else a head.")] = None,
    sinks: Annotated[bool, Option("--sinks", help="Attention has sinks, as in gpt-oss.")] = False,
    softcap: Annotated[
        bool, Option("--softcap", help="Attention caps its scores, as in Gemma 2.")
    ] = False,
    fp8_attention: Annotated[
        bool, Option("--fp8-attention", help="The recipe has fp8_attention.")
    ] = False,
    vocab: Annotated[int | None, Option(min=1, help="Without it, no loss.")] = None,
    recipe: Annotated[str, Option(help=f"With commas, any of {' '.join(_RECIPES)}.")] = "current",
    activation: Annotated[str, Option(help="A name of te.activation.")] = "gelu",
    norm: Annotated[str, Option(help=" or ".join(_NORMS) + ".")] = "layernorm",
    zero_centered_gamma: Annotated[
        bool, Option("--zero-centered-gamma", help="Norms scale by 1 + gamma.")
    ] = False,
    bias: Annotated[bool, Option(help="Whether any GEMM has a bias.")] = True,
    dtype: Annotated[str, Option(help="What the layers compute in.")] = "bfloat16",
    autocast: Annotated[bool, Option("--autocast", help="The parameters are float32.")] = False,
    frozen: Annotated[
        str | None, Option(help=f"As in convert; with commas, any of {' '.join(_FROZEN)}.")
    ] = None,
    lora: Annotated[bool, Option("--lora", help="PEFT's adapters in the fused blocks.")] = False,
    jobs: Annotated[
        int | None, Option(min=1, help="Compiles at once; else one a core, up to 8.")
    ] = None,
) -> None:
    """Compile a transformer's kernels into the cache, for any number of tokens. Needs no GPU."""
    of_heads = kv_heads, head_size, rotary_size, sinks, softcap, fp8_attention, frozen, lora
    if not heads and any(of_heads):
        advice = "give it with --kv-heads, --head-size, --rotary-size, --sinks, --softcap, "
        advice += "--fp8-attention, --frozen and --lora"
        raise BadParameter(advice, param_hint="--heads")
    if heads and not head_size and hidden % heads:
        raise BadParameter(
            f"got {heads}; use a divisor of {hidden}, or give --head-size", param_hint="--heads"
        )
    if heads and heads % (kv_heads or heads):
        raise BadParameter(f"got {kv_heads}; use a divisor of {heads}", param_hint="--kv-heads")
    version = cublaslt.likely_version()  # an old one needs kernels to widen block scales
    gpus = [replace(_GPUS[name], cublaslt=version) for name in _several("--arch", arch, _GPUS)]
    head_size = head_size or hidden // (heads or 1)
    if rotary_size and (rotary_size % 2 or rotary_size > head_size or norm.lower() != "rmsnorm"):
        advice = f"got {rotary_size}; use an even number up to {head_size}, with --norm rmsnorm"
        raise BadParameter(advice, param_hint="--rotary-size")
    model = Model(
        hidden=hidden,
        ffn=ffn or 4 * hidden,
        heads=heads or 0,
        kv_heads=kv_heads or heads or 0,
        head_size=head_size,
        rotary_size=rotary_size or head_size // 2 * 2,
        sinks=sinks,
        softcap=softcap,
        fp8_attention=fp8_attention,
        vocab=vocab or 0,
        activation=_one("--activation", activation, ACTIVATIONS),
        centers=_one("--norm", norm.lower(), _NORMS) == "layernorm",
        zero_centered_gamma=zero_centered_gamma,
        bias=bias,
        dtype=_one("--dtype", dtype, _DTYPES),
        parameter_dtype="float32" if autocast else dtype,
        recipes=tuple(_RECIPES[name] for name in _several("--recipe", recipe, _RECIPES)),
    )
    storages = [] if frozen is None else _several("--frozen", frozen, _FROZEN)
    calls = model.calls(), hugging_face.calls(model), fine_tuning.calls(model, storages, lora)
    with failing_on(ValueError, SetupError, CudaError):
        with console().status("Planning"):
            needed = kernels_of(chain(*calls), gpus)
        build.run(needed, jobs or default_workers(), console())
