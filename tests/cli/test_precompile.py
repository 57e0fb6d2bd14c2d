import os
import re
from contextlib import nullcontext

import pytest
import torch
from torch import nn

import te_rtc as te
import te_rtc.torch as tet
from te_rtc.cli.precompile import build, hugging_face
from te_rtc.cli.precompile import model as precompile_model
from te_rtc.cli.precompile.model import TOKENS
from te_rtc.core.gpu import ARCHITECTURES
from te_rtc.interop import abstract as tracing
from te_rtc.interop import host
from te_rtc.runtime import compiler, devices
from te_rtc.trace import replay
from tests.backends import GPU_TORCH
from tests.interop.cases import run_python
from tests.torch.steps import RECIPES
from tests.tracing import abstract, kernels_of

LLAMA = "--activation", "swiglu", "--norm", "rmsnorm", "--no-bias", "--kv-heads", 1
PLANS = {}  # by options, as planning takes seconds
FEW_TOKENS = 1, 31, 34, 64  # one of the command's counts for each kind that these tests use


def by_capability(kernels):
    return {(kernel, gpu.capability) for kernel, gpu in kernels}


def plan_only(tokens, monkeypatch):
    """Each count is planned alone, so the command compiles all that a part of them needs."""
    assert set(tokens) <= set(TOKENS)
    monkeypatch.setattr(precompile_model, "TOKENS", tokens)


@pytest.fixture
def planned(invoke, monkeypatch):
    """The kernels that the command would compile for some of its token counts."""

    def plan(*options, tokens=FEW_TOKENS):
        if (key := (options, tokens)) not in PLANS:
            plan_only(tokens, monkeypatch)
            monkeypatch.setattr(
                build, "run", lambda found, *_: PLANS.update({key: by_capability(found)})
            )
            assert invoke("precompile", *options).exit_code == 0
        return PLANS[key]

    return plan


@pytest.fixture
def launched(monkeypatch):
    """Gains the kernels that each call on the reference would launch on Hopper and on Ampere."""
    found, gpus, run = set(), [ARCHITECTURES[80], ARCHITECTURES[90]], host.run_reference

    def note(call, arrays):
        found.update(by_capability(tracing.kernels_of([call], gpus)))
        return run(call, arrays)

    for module in host, replay:
        monkeypatch.setattr(module, "run_reference", note)
    return found


def exercise(model, dtype, context=nullcontext):
    for shape in (1, 1), (3, 1), (25, 2), (32, 3):
        x = torch.randn(*shape, 128, dtype=dtype, requires_grad=shape[0] > 3)
        with context():
            model.train()(x).sum().backward()
            with tet.cached_weights(model):
                model(x).square().mean().backward()
            tet.update_scales(model)
            with torch.no_grad():
                model.eval()(x)


@pytest.mark.parametrize("recipe", RECIPES)
def test_it_covers_a_transformer_layer(planned, launched, recipe):
    layer = tet.TransformerLayer(128, 512, 2, params_dtype=torch.bfloat16, recipe=RECIPES[recipe])
    exercise(layer, torch.bfloat16)
    layer.hidden_dropout = 0  # and so it runs as one plan
    optimizer = tet.optim.AdamW(layer.parameters())  # whose amaxes change the weights' casts
    exercise(layer, torch.bfloat16)
    del optimizer
    assert len(launched) > 30
    assert not launched - planned(
        "--hidden", 128, "--heads", 2, "--arch", "80,90", "--recipe", recipe
    )


@pytest.mark.parametrize("autocast", [False, True])
def test_it_covers_llamas_layer_and_a_converted_llama(planned, launched, autocast):
    transformers, dtype = (
        pytest.importorskip("transformers"),
        [torch.bfloat16, torch.float32][autocast],
    )
    context = (lambda: torch.autocast("cpu", torch.bfloat16)) if autocast else nullcontext
    options = {"activation": "swiglu", "normalization": "RMSNorm", "bias": False}
    exercise(tet.TransformerLayer(128, 200, 2, 1, params_dtype=dtype, **options), dtype, context)

    class Llama(nn.Module):
        def __init__(self):
            super().__init__()
            sizes = {"hidden_size": 128, "intermediate_size": 200, "num_hidden_layers": 1}
            heads = {"vocab_size": 8, "num_attention_heads": 2, "num_key_value_heads": 1}
            self.inner = transformers.LlamaModel(transformers.LlamaConfig(**sizes, **heads))

        def forward(self, x):
            return self.inner(inputs_embeds=x).last_hidden_state

    tet.convert(model := Llama().to(dtype))
    exercise(model, dtype, context)
    sizes = "--hidden", 128, "--ffn", 200, "--heads", 2, *LLAMA, *["--autocast"] * autocast
    assert not launched - planned(*sizes, "--arch", "80,90")


def test_it_covers_views_and_a_padding_mask(planned, launched):
    layer = tet.TransformerLayer(128, 512, 2, params_dtype=torch.bfloat16)
    x = torch.randn(3, 17, 128, dtype=torch.bfloat16, requires_grad=True)
    mask = torch.zeros(3, 1, 1, 17, dtype=torch.bool)
    layer(x.transpose(0, 1), mask, "padding").square().mean().backward()
    layer.self_attention.proj(x[:, :-1]).sum(1).square().sum().backward()
    layer(x).transpose(0, 1).contiguous().square().mean().backward()
    tet.LayerNorm(128, params_dtype=x.dtype)(x[:, :-1]).square().mean().backward()
    tet.functional.activation(x.repeat(1, 1, 4).transpose(0, 1), "gelu").square().mean().backward()
    assert not launched - planned("--hidden", 128, "--heads", 2, "--arch", "80,90")


@pytest.mark.parametrize("name", ["Qwen2", "Qwen3", "Bert"])
def test_it_covers_other_converted_models(planned, launched, name):
    """With biases on some GEMMs, with norms of q and k, and with a transposed gradient."""
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 1, "head_dim": 64}
    heads = {"vocab_size": 8, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = getattr(transformers, f"{name}Config")(**sizes, **heads)
    tet.convert(model := getattr(transformers, f"{name}Model")(config).bfloat16())
    for shape in (1, 7), (2, 16):
        model(torch.ones(shape, dtype=torch.long)).last_hidden_state.square().mean().backward()
    gated = LLAMA[:4] if name != "Bert" else ()
    assert not launched - planned("--hidden", 128, "--heads", 2, *gated, "--arch", "80,90")


@pytest.mark.parametrize("option", ["sinks", "softcap"])
def test_it_covers_attentions_options_and_split_keys(planned, launched, monkeypatch, option):
    monkeypatch.setattr(hugging_face, "BLOCK_SHAPES", ((1, 1),))
    for queries, keys in (9, 9), (2, 2100):
        q, k, v = (torch.randn(2, n, 2, 64).bfloat16() for n in (queries, keys, keys))
        for value in {"sinks": (q[0, 0, :, 0].clone(), torch.ones(2)), "softcap": (50,)}[option]:
            tet.functional.attention(q, k, v, **{option: value})
            tet.functional.attention(q.clone().requires_grad_(), k, v, **{option: value}).backward(
                q
            )
    launched = {(k, capability) for k, capability in launched if k.name.startswith("attention")}
    assert "attention_merge" in {kernel.name for kernel, _ in launched}
    options = f"--hidden 128 --heads 2 --arch 80,90 --recipe none --{option}"
    assert not launched - planned(*options.split(), tokens=())


def test_it_covers_fp8_attention(planned, launched):
    q = torch.randn(2, 30, 2, 64, dtype=torch.bfloat16, requires_grad=True)
    tet.functional.attention(q, q, q, fp8=True).backward(torch.ones_like(q))
    options = "--hidden 128 --heads 2 --arch 80,90 --recipe none --fp8-attention"
    needed = {each for each in launched if "attention" in each[0].name}
    assert "attention_fp8_sm90_backward" in {kernel.name for kernel, _ in needed}
    assert not needed - planned(*options.split(), tokens=())


def test_rows_from_1_to_2048_need_nothing_more(planned):
    def calls():
        for rows in range(1, 2049):
            te.quantize(abstract("bfloat16", rows, 4096), te.Current())
            te.rmsnorm(abstract("bfloat16", rows, 4096), abstract("bfloat16", 4096))

    needed = planned("--hidden", 4096, "--norm", "rmsnorm", "--arch", 90, tokens=TOKENS)
    assert by_capability(kernels_of(calls, [ARCHITECTURES[90]])) <= needed


@pytest.fixture
def few_kernels(monkeypatch, tmp_path):
    """Real compiles into an empty cache, of the quickest kernels alone."""
    plan_only((64,), monkeypatch)
    run = build.run
    quick = lambda needed, *rest: run([e for e in needed if e[0].name == "sum_rows"], *rest)  # noqa: E731
    monkeypatch.setattr(build, "run", quick)
    monkeypatch.setenv("TE_RTC_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("TE_RTC_CACHE_MISS", "error")
    return "precompile", "--hidden", 64, "--arch", "80,120"


def test_it_compiles_with_progress_and_only_once(few_kernels, invoke, tmp_path):
    first, second = invoke(*few_kernels), invoke(*few_kernels)
    assert re.search(
        r"Compiled 1 of 2\nCompiled 2 of 2\n2 kernels for sm_80, sm_120a", first.output
    )
    assert "2 compiled into" in first.output
    assert "0 compiled into" in second.output
    assert len(os.listdir(tmp_path / "cache")) == 2


def test_it_fails_if_the_kernels_do_not_stay(few_kernels, invoke, tmp_path, monkeypatch):
    monkeypatch.setattr(compiler, "_compile", lambda *_: compiler.Binary(bytes(900), "", ""))
    monkeypatch.setenv("TE_RTC_CACHE_LIMIT", "1500")
    result = invoke(*few_kernels, "--jobs", 1)
    assert result.exit_code == 1
    assert "raise TE_RTC_CACHE_LIMIT" in result.output
    (tmp_path / "file").touch()
    monkeypatch.setenv("TE_RTC_CACHE_DIR", str(tmp_path / "file"))
    result = invoke(*few_kernels)
    assert result.exit_code == 1
    assert "cannot write to" in result.output


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--arch 75", "--arch: got '75'; use one of 80, 86"),
        ("--recipe current,fp4", "--recipe: got 'fp4'"),
        ("--activation gelu;", "--activation: got 'gelu;'"),
        ("--norm batchnorm", "--norm: got 'batchnorm'"),
        ("--dtype e4m3", "--dtype: got 'e4m3'"),
        ("--heads 3", "--heads: got 3; use a divisor of 64"),
        ("--heads 4 --kv-heads 3", "--kv-heads: got 3; use a divisor of 4"),
        ("--lora", "--heads: give it with"),
        ("--sinks", "--heads: give it with"),
        ("--softcap", "--heads: give it with"),
        ("--heads 2 --frozen int8", "--frozen: got 'int8'; use one of fp8, nvfp4"),
        ("--head-size 64", "--heads: give it with"),
        ("--heads 1 --head-size 512", "head size 512; use one from 1 to 256"),
        ("--heads 2 --norm rmsnorm --rotary-size 7", "--rotary-size: got 7; use an even number"),
        ("--heads 2 --rotary-size 8", "with --norm rmsnorm"),
        ("--hidden 0", "--hidden"),
    ],
)
def test_a_bad_option_compiles_nothing(options, message, invoke, tmp_path, monkeypatch):
    plan_only((64,), monkeypatch)
    monkeypatch.setenv("TE_RTC_CACHE_DIR", str(tmp_path))
    result = invoke("precompile", "--hidden", 64, "--arch", 90, *options.split())
    assert result.exit_code != 0
    assert message in result.output
    assert not os.listdir(tmp_path)


@pytest.mark.gpu
@pytest.mark.timeout(300)
def test_a_layer_then_trains_on_the_gpu_with_no_compile(spawn, tmp_path):
    GPU_TORCH.usable()
    arch, folder = str(devices.get(0).gpu.capability), {"TE_RTC_CACHE_DIR": str(tmp_path)}
    options = "--hidden", "4096", "--heads", "32", "--arch", arch, "--jobs", "4"
    done = spawn("precompile", *options, without=("torch",), CUDA_VISIBLE_DEVICES="", **folder)
    assert done.returncode == 0, done.stderr
    program = """
import torch, te_rtc as te, te_rtc.torch as tet
layer = tet.TransformerLayer(4096, 16384, 32, params_dtype=torch.bfloat16, device="cuda")
x = torch.randn(2048, 1, 4096, dtype=torch.bfloat16, device="cuda")
for rows in range(1, 2049):
    te.quantize(x[:rows], te.Current())
    if rows % 97 == 1 or rows % 512 == 0:
        layer(x[:rows]).square().mean().backward()
assert te.cache_stats().compiled == 0 < te.cache_stats().loaded
"""
    run_python(program, TE_RTC_CACHE_MISS="error", **folder)
