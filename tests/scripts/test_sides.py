"""A comparison is fair only if both sides compute the same thing. Here they do so on the CPU."""

import numpy as np
import pytest

import te_rtc as te
from scripts.benchmarks.cases import FAMILIES, Task, extents
from scripts.benchmarks.targets import MEMORY_BOUND
from tests.tracing import first_call

torch = pytest.importorskip("torch")

from scripts.benchmarks import attention, grouped, linear_loss  # noqa: E402
from scripts.benchmarks.ours import te_rtc_case  # noqa: E402
from scripts.yardstick import compile_peer, inputs  # noqa: E402
from scripts.yardstick.peers import PEERS  # noqa: E402


@pytest.fixture
def data(monkeypatch):
    monkeypatch.setattr(inputs, "DEVICE", "cpu")
    torch.manual_seed(0)
    return inputs.Inputs("256x128")


def large_arrays(result):
    if isinstance(result, te.Quantized):
        result = result.data, result.colwise_data
    if isinstance(result, tuple):
        return [array for part in result for array in large_arrays(part)]
    return [result] if result is not None and result.numel() >= 128 * 128 else []


@pytest.mark.parametrize("case", [case for name in MEMORY_BOUND for case in FAMILIES[name].cases])
def test_te_rtc_and_the_compiled_formula_agree(case, data):
    function, *arguments = compile_peer.formula(case, data)
    ours, theirs = large_arrays(te_rtc_case(case, data)()), large_arrays(function(*arguments))
    assert ours
    for mine, other in zip(ours, theirs, strict=True):
        assert mine.dtype == other.dtype
        assert (mine.float().flatten() == other.float().flatten()).float().mean() > 0.99


@pytest.mark.parametrize("case", ["cross_entropy", "cross_entropy_bwd"])
def test_the_losses_agree(case, data):
    function, *arguments = compile_peer.formula(case, data)
    torch.testing.assert_close(te_rtc_case(case, data)()[:], function(*arguments))


def test_the_linear_losses_agree(data):
    small = inputs.Inputs("64x48x32")
    ours, theirs = (
        linear_loss.step(loss, *small.factors, small.targets)
        for loss in (linear_loss.linear_cross_entropy, linear_loss.formula)
    )
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=0.02)


@pytest.mark.parametrize("case", [*FAMILIES["gemm_scaled"].cases, "block_tuned"])
def test_block_scaled_gemms_agree_with_bf16(case, data):
    factors = inputs.Inputs("64x48x256")
    ours, theirs = (side(case, factors)().float() for side in (te_rtc_case, PEERS["bf16"]))
    assert (ours - theirs).norm() < (0.15 if case == "fp4" else 0.05) * theirs.norm()


@pytest.mark.parametrize("case", FAMILIES["grouped"].cases)
def test_grouped_gemms_agree_with_pytorchs(case, data):
    task = Task("grouped", case, "3x48x32x64")
    calls = grouped.calls(task)
    ours, theirs = calls["te_rtc"]().float(), calls["bf16"]().float()
    assert (ours - theirs).norm() < 0.05 * theirs.norm()
    dense = calls[grouped.DENSE]
    assert 2 * dense().numel() * dense.args[0].data.shape[1] == task.flops
    for peer in calls["scaled"], calls["scaled_fast"]:  # no CPU kernel, but the meta device checks
        assert peer.func(*(x.to("meta") for x in peer.args), **peer.keywords).shape == ours.shape


@pytest.mark.parametrize("shape", FAMILIES["grouped"].shapes)
def test_skewed_groups_have_as_many_rows_as_even_ones(shape):
    groups, rows, *_ = extents(shape)
    even, skewed = (np.diff([0, *grouped.group_ends(groups, rows, skewed=s)]) for s in (0, 1))
    assert set(even) == {rows}
    assert skewed.sum() == groups * rows
    assert skewed.max() > 7 * skewed.min() > 0
    assert not (skewed % 16).any()


@pytest.mark.parametrize("case", FAMILIES["attention"].cases)
def test_te_rtc_and_flash_attention_agree(case, data):
    heads = inputs.Inputs("2x48x4x64")
    ours, peer = (
        attention.te_rtc_case("attention", case, heads)(),
        attention.PEERS["flash"](case, heads),
    )
    for theirs in peer(), peer():  # a backward call must leave what it saved
        pairs = zip(ours[:3], theirs, strict=True) if "bwd" in case else [(ours.o, theirs)]
        for mine, other in pairs:
            torch.testing.assert_close(mine, other.transpose(1, 2), atol=0.03, rtol=0.02)


@pytest.mark.parametrize("case", ["decode", "decode_host"])
def test_te_rtc_and_pytorch_decode_alike(case, data):
    heads = inputs.Inputs("1x48x4x64")
    ours = attention.te_rtc_case("attention_decoding", case, heads)()
    theirs = attention.PEERS["torch"](case, heads)().transpose(1, 2)
    torch.testing.assert_close(getattr(ours, "o", ours), theirs, atol=0.03, rtol=0.02)


def test_no_other_backend_stands_in_for_cudnn(data):
    with pytest.raises(RuntimeError, match=r"No (available kernel|viable backend)"):
        attention.PEERS["cudnn"]("fwd", inputs.Inputs("2x48x4x64"))()


def test_each_attention_option_reaches_the_call(data, monkeypatch):
    monkeypatch.setattr(attention, "RAGGED_LENGTHS", (70, 26))
    monkeypatch.setattr(attention, "WINDOW_KEYS", 5)
    heads = inputs.Inputs("2x48x4x64")
    heads.heads[0].zero_()  # so that exp(lse) counts a query's keys

    def most_keys(family):
        return attention.te_rtc_case(family, "fwd_causal", heads)().saved.lse.max().exp().round()

    assert [most_keys(f"attention{end}") for end in ("", "_window", "_ragged")] == [48, 5, 70]
    backward = attention.te_rtc_case("attention_deterministic", "bwd", heads)
    assert first_call(backward).operator.deterministic


def test_preparing_compiles_but_does_not_run(data, monkeypatch):
    events = []

    def backend(graph, examples):
        events.append("compile")
        return lambda *args: events.append("run") or graph(*args)

    monkeypatch.setattr(torch._dynamo, "lookup_backend", lambda name: backend)
    compile_peer.prepare(compile_peer.compile_case("transpose_fp8", data))
    assert events == ["compile"]
    compile_peer.compile_case("transpose_fp8", inputs.Inputs("256x128"))()
    assert events == ["compile", "run"]
