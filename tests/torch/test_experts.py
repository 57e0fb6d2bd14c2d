"""functional.experts against a loop over the experts in float64, and what its passes cost."""

from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch

import te_rtc.torch as tet
from te_rtc.core.dtypes import bfloat16, int32
from te_rtc.core.gpu import ARCHITECTURES
from te_rtc.core.spec import Spec
from te_rtc.interop import dispatch
from te_rtc.torch.functional import experts
from te_rtc.trace.layout import lay_out
from te_rtc.trace.program import Program
from te_rtc.training import experts as rules
from te_rtc.training.linear import Linear
from tests.float64_experts import GPT_OSS, ExpertsOracle, case
from tests.float64_layers import BF16, ON_CPU, ON_GPU, assert_match
from tests.torch.steps import CURRENT, RECIPES, assert_identical, assert_near

BLOCK = RECIPES["block"]
every_recipe = pytest.mark.parametrize("recipe", [CURRENT, BLOCK, None], ids=["one", "block", "no"])
WIDE = {"tokens": 90, "hidden": 256, "inner": 128, "experts": 3}  # whole blocks
CASES = {
    "plain": ({}, {}),
    "whole blocks": (WIDE, {}),
    "gpt-oss": ({"biases": True}, GPT_OSS),
    "biases, odd widths": ({"biases": True, "hidden": 37, "inner": 21}, {}),
    "no gate, top 1": ({"top_k": 1}, {"activation": "srelu"}),
    "one token": ({"tokens": 1, "top_k": 4}, {}),
    "256 experts": ({"experts": 256, "hidden": 16, "inner": 16, "top_k": 8}, {}),
}


def tensor_of(x):
    if x.dtype == BF16:
        return torch.tensor(x.astype("float32")).bfloat16().requires_grad_()
    return torch.tensor(x).long() if x.dtype.kind == "i" else torch.tensor(x, requires_grad=True)


def tensors(**sizes):
    arrays, dy = case(**sizes)
    return {name: tensor_of(x) for name, x in arrays.items()}, tensor_of(dy).detach()


def results(given, dy, function=experts, **options):
    y = function(**given, **options)
    leaves = {name: x for name, x in given.items() if x.requires_grad}
    grads = torch.autograd.grad(y, list(leaves.values()), dy.to(y.dtype))
    return {"y": y.detach(), **dict(zip(leaves, grads, strict=True))}


def program_of(given, **options):
    return experts(**given, **options).grad_fn.program


@every_recipe
@pytest.mark.parametrize("name", CASES)
def test_against_float64(name, recipe, device):
    sizes, options = CASES[name]
    arrays, dy = case(**sizes, **options)
    found = results(*tensors(**sizes, **options), recipe=recipe, **options)
    expected = ExpertsOracle(recipe, arrays).experts(dy, **options)
    actual = {name: x.double().cpu().numpy() for name, x in found.items()}
    assert_match(actual, expected, ON_CPU if device == "cpu" else 2 * ON_GPU[2])
    for name in found.keys() - {"y", "x", "top_k_weights"}:
        assert not found[name][1].any(), "an expert with no tokens"


@pytest.mark.sweep
@pytest.mark.parametrize(("recipe", "name"), [(CURRENT, "gpt-oss"), (BLOCK, "whole blocks")])
def test_the_calls_of_both_passes_on_the_kernels(kernel_backend, recipe, name):
    sizes, options = CASES[name]
    arrays, dy = case(**sizes, **options)
    program = program_of(tensors(**sizes, **options)[0], recipe=recipe, **options)
    order = "x", "top_k_index", "top_k_weights", "gate_up", "gate_up_bias", "down", "down_bias"
    names = [name for name in order if name in arrays]
    inputs = [*program.forward.inputs, program.backward.inputs[-1]]
    given = [arrays[name] for name in names] + [dy]
    known = dict(zip(inputs, map(kernel_backend.put, given), strict=True))
    for call, abstract in program.forward.calls + program.backward.calls:
        found = dispatch.run(call.operator, {name: known[abstract[name]] for name in call.args})
        known |= {abstract[name]: found[name] for name in call.fresh}
    outputs = zip(["y", *names], program.results + program.gradients, strict=True)
    actual = {name: kernel_backend.get(known[x]) for name, x in outputs if x}
    assert_match(actual, ExpertsOracle(recipe, arrays).experts(dy, **options), 2 * ON_GPU[2])


def plain_experts(x, gate_up, down):
    gate, up = (x @ gate_up.mT).chunk(2, -1)
    return (gate * torch.sigmoid(gate) * up) @ down.mT


def gpt_oss_experts(x, gate_up, down, gate_up_bias, down_bias):
    z = x @ gate_up + gate_up_bias[:, None]
    gate, up = z[..., ::2].clamp(max=1.25), z[..., 1::2].clamp(-1.25, 1.25)
    return (gate * torch.sigmoid(1.5 * gate) * (up + 1)) @ down + down_bias[:, None]


@pytest.mark.parametrize(("name", "each"), [("plain", plain_experts), ("gpt-oss", gpt_oss_experts)])
def test_the_oracle_is_the_formula_under_autograd(name, each):
    sizes, options = CASES[name]
    arrays, dy = case(**sizes, **options)

    def formula(x, top_k_index, top_k_weights, gate_up, down, **biases):
        outputs = each(x, gate_up, down, **biases)
        chosen = top_k_index == torch.arange(len(down))[:, None, None]
        return ((chosen * top_k_weights).sum(-1, keepdim=True) * outputs).sum(0)

    given = {
        n: torch.tensor(np.float64(x), requires_grad="index" not in n) for n, x in arrays.items()
    }
    expected = results(given, torch.tensor(np.float64(dy)), formula)
    actual = ExpertsOracle(None, arrays, np.float64).experts(dy, **options)
    assert_near([torch.tensor(actual[name]) for name in expected], expected.values(), 1e-6)


@every_recipe
@pytest.mark.parametrize("biases", [False, True])
def test_a_slot_with_no_expert_is_exact_zeros_whatever_its_weight(biases, recipe, device):
    given, dy = tensors(biases=biases)
    given["top_k_index"][:3] = torch.tensor([5, -1])
    dropped = (given["top_k_index"] < 0) | (given["top_k_index"] >= 5)
    expected = results(given, dy, recipe=recipe)
    given["top_k_weights"].data[dropped] = torch.nan
    found = results(given, dy, recipe=recipe)
    assert_identical(found, expected)
    assert not torch.cat([found["y"][:3], found["x"][:3]]).any()
    assert not found["top_k_weights"][dropped].any()


@every_recipe
@pytest.mark.parametrize("value", [torch.inf, torch.nan])
@pytest.mark.parametrize("where", ["x", "top_k_weights", "gate_up", "down", "dy"])
def test_a_value_that_is_not_finite_gets_through(where, value, recipe, device):
    given, dy = tensors()
    given["top_k_index"][0] = 0
    (given | {"dy": dy})[where].data.view(-1)[0] = value
    found = results(given, dy, recipe=recipe)
    for name in ["gate_up", "x"] + ["y"] * (where != "dy"):
        assert not found[name][0].isfinite().all(), name
    assert not found["gate_up"][1].any()


@every_recipe
@pytest.mark.parametrize("biases", [False, True])
def test_no_tokens(biases, recipe, device):
    found = results(*tensors(tokens=0, biases=biases), recipe=recipe)
    assert found["y"].shape == (0, 48)
    assert not any(x.any() for x in found.values())


@pytest.mark.parametrize(
    ("biases", "trained", "gemms"),
    [
        *((biases, ["x"], 2) for biases in (False, True)),
        *((biases, ["down"], 1) for biases in (False, True)),
        *((biases, ["gate_up"], 2) for biases in (False, True)),
        (False, ["top_k_weights"], 1),
        (True, ["top_k_weights"], 0),
        (True, ["gate_up_bias"], 1),
    ],
)
def test_what_is_frozen_costs_no_gemm(biases, trained, gemms, device):
    given, dy = tensors(biases=biases)
    everything = results(given, dy, recipe=None)
    for name, x in given.items():
        x.requires_grad_(name in trained)
    calls = Counter(type(call.operator).__name__ for call, _ in program_of(given).backward.calls)
    assert calls["GroupedGemm"] + calls["GroupedActivation"] == gemms
    assert_identical(results(given, dy, recipe=None), {n: everything[n] for n in ["y", *trained]})
    assert_near(results(given, dy).values(), [everything[n] for n in ["y", *trained]], 0.2)


def test_no_copy_of_a_weight_or_of_the_gathered_tokens_is_saved():
    given, _ = tensors(tokens=64, top_k=8, hidden=256, inner=128)
    first_result, in_fp8 = 64 * 8 * 2 * 256, 64 * 256 + 64 * 8 * 128
    for needed in first_result + in_fp8, first_result:
        assert needed < program_of(given).forward.outputs[-1].spec.nbytes < needed + 12288
        given |= {name: given[name].detach() for name in ("gate_up", "down")}


@pytest.mark.parametrize("recipe", [CURRENT, BLOCK], ids=["one", "block"])
def test_a_layer_of_qwen3_holds_under_500_mib_beside_its_gradients(recipe):
    """A step's memory peaks in the first layer's backward pass, where all gradients exist."""

    def rule(x, index, weights, *matrices):
        layers = (Linear((each,), recipe=recipe) for each in matrices)
        return rules.experts(x, index, weights, *layers, bfloat16, activation="swiglu")

    shapes = (8192, 2048), (8192, 8), (8192, 8), (128, 1536, 2048), (128, 2048, 768)
    specs = [Spec(shape, int32 if i == 1 else bfloat16) for i, shape in enumerate(shapes)]
    program = Program(rule, specs, [spec.dtype is bfloat16 for spec in specs])
    scratch = [call.plan(ARCHITECTURES[90]).scratch for call, _ in program.backward.calls]
    saved = program.forward.outputs[-1].spec.nbytes
    assert saved + lay_out(program.backward, scratch).scratch_bytes < 500 << 20


@every_recipe
def test_batches_strides_and_float32_under_autocast(recipe, device):
    given, dy = tensors(tokens=36)
    expected = results(given, dy, recipe=recipe)
    odd = {name: x.detach().mT.contiguous().mT for name, x in given.items()}
    odd |= {n: odd[n].unflatten(0, (4, 9)) for n in ("x", "top_k_index", "top_k_weights")}
    odd = {n: x.float().requires_grad_() if x.is_floating_point() else x for n, x in odd.items()}
    with torch.autocast(device, torch.bfloat16):
        found = results(odd, dy.view(4, 9, -1), recipe=recipe)
    assert [x.dtype for x in found.values()] == [torch.bfloat16] + [torch.float32] * 4
    assert_near([found[n].view_as(x) for n, x in expected.items()], expected.values(), 0.01)


def test_compiled_for_any_number_of_tokens(device):
    compiled = torch.compile(experts, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in 37, 40, 9:
        given, dy = tensors(tokens=tokens)
        with torch.compiler.set_stance("default" if tokens == 37 else "fail_on_recompile"):
            assert_identical(results(given, dy, compiled), results(given, dy))


def test_the_optimizers_amaxes_are_used_and_change_nothing(device):
    given, dy = tensors()
    optimizer = tet.optim.AdamW([given["gate_up"], given["down"]], 0.01)
    experts(**given).backward(dy)
    optimizer.step()
    given["down"].data *= 3
    assert len(program_of(given).forward.inputs) == len(given) + 2
    copies = {name: x.detach().requires_grad_(x.requires_grad) for name, x in given.items()}
    assert_identical(results(given, dy), results(copies, dy))


@pytest.mark.gpu
@every_recipe
def test_a_captured_step_follows_new_routing(recipe):
    with torch.device("cuda"):
        given, dy = tensors(**WIDE)
    step = partial(results, given, dy, recipe=recipe)
    (side := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side):
        captured = step()
    for index in given["top_k_index"].flip(0), torch.ones_like(given["top_k_index"]):
        given["top_k_index"].copy_(index)
        graph.replay()
        assert_identical(captured, step())


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"recipe": RECIPES["delayed"]}, ValueError, "recipe is DelayedScaling, which"),
        ({"recipe": RECIPES["mxfp8"]}, ValueError, "recipe is MXFP8BlockScaling, which"),
        ({"recipe": "fp8"}, TypeError, "recipe is 'fp8'"),
        ({"recipe": None, "x": torch.ones(37, 48)}, TypeError, "the dtype is float32"),
        ({"x": torch.ones(36, 48)}, ValueError, r"top_k_index has shape \(37, 2\)"),
        ({"top_k_index": torch.ones(37, 2)}, TypeError, "top_k_index is float32"),
        ({"top_k_weights": torch.ones(37, 3)}, ValueError, "top_k_weights has shape"),
        ({"gate_up": torch.ones(4, 64, 48)}, ValueError, r"gate_up has .* needs \(5, 64, 48\)"),
        ({"gate_up": None}, TypeError, "gate_up is of type NoneType"),
        ({"down": torch.ones(48, 32)}, ValueError, r"use \[experts, hidden, inner\]"),
        ({"down_bias": torch.ones(48)}, ValueError, r"down_bias has .* needs \(5, 48\)"),
        ({"transposed": True}, ValueError, "down has shape .* transposed=True"),
        ({"activation": "swish"}, ValueError, "activation is 'swish'"),
        ({"activation": "gelu", "alternating": True}, ValueError, "gelu has no gate"),
        ({"limit": 3.0}, ValueError, "swiglu has no limit"),
    ],
)
def test_bad_arguments(change, error, words):
    with pytest.raises(error, match=words):
        experts(**tensors()[0] | change)
