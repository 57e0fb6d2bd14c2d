import math
import re
import sys
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from te_rtc.cli import machine
from te_rtc.cli.demo import kernels, model, text, train
from te_rtc.cli.demo.precision import Bf16, Fp8
from te_rtc.core.gpu import ARCHITECTURES
from te_rtc.interop import host
from te_rtc.runtime import devices

SMALL = model.Size(window=3, width=32, depth=2, batch=64, steps=1)
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def results(process):
    """The loss and the speed of BF16, then of FP8."""
    assert process.returncode == 0, process.stderr
    rows = re.findall(r"(?:BF16|FP8) +(\d\.\d{4}) +([\d,]+)", process.stdout)
    return [(float(loss), int(speed.replace(",", ""))) for loss, speed in rows]


def unigram_entropy():
    corpus = text.read(None)
    return -sum(n / len(corpus) * math.log(n / len(corpus)) for n in Counter(corpus).values())


def some_batch(size):
    return text.batches(text.split(text.read(None), size.window)[0], 1, size.batch)[0]


def test_with_no_gpu_it_learns_on_the_reference_and_compiles_for_hopper(spawn, tmp_path):
    frameworks = ("cupy", "torch", "jax", "nvmath")
    process = spawn("demo", without=frameworks, TE_RTC_CACHE_DIR=str(tmp_path), **NO_GPU)
    (bf16, _), (fp8, _) = results(process)
    assert "No NVIDIA GPU found" in process.stdout
    assert bf16 < 0.8 * unigram_entropy()
    assert 0 < abs(fp8 / bf16 - 1) < 0.02
    stored = len(list(tmp_path.glob("*.kernel")))
    assert stored > 0
    assert re.search(rf"{stored} Hopper kernels \(sm_90a.*: {stored} compiled", process.stdout)


@pytest.mark.gpu
def test_on_the_gpu_fp8_keeps_up_with_bf16(spawn):
    pytest.importorskip("cupy")
    process = spawn("demo", without=("torch", "jax"))
    (bf16, _), (fp8, _) = results(process)
    assert f"Training on {devices.get(0).name}" in process.stdout
    assert bf16 < 0.6 * unigram_entropy()
    assert 0 < abs(fp8 / bf16 - 1) < 0.02


@pytest.fixture
def on_the_shortest(spawn, tmp_path):
    def run(content):
        path = tmp_path / "[red] notes.txt"
        path.write_bytes(content[: text.MIN_BYTES])
        process = spawn("demo", path, without=("cuda.bindings.nvrtc",), **NO_GPU)
        assert path.name in process.stdout, process.stderr
        assert "short text" in process.stdout
        assert re.search("not compiled: .*cu12 or cu13", process.stdout)
        return process

    return run


@pytest.mark.slow
def test_the_shortest_text_trains(on_the_shortest):
    process = on_the_shortest(text.read(None))
    assert [loss < math.log(256) for loss, _ in results(process)] == [True, True]


def test_a_text_that_is_learned_perfectly_gets_a_result(on_the_shortest):
    process = on_the_shortest(b"a" * text.MIN_BYTES)
    assert [loss for loss, _ in results(process)] == [0, 0]
    assert "loss +0.0000 nats/byte" in process.stdout


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent", "No such file"),
        (".", "Is a directory"),
        ("empty", "is empty"),
        ("short", "has only 5 bytes; use a text of at least 4,096"),
    ],
)
def test_a_bad_file_is_refused(invoke, tmp_path, name, message):
    (tmp_path / "empty").touch()
    (tmp_path / "short").write_text("hello")
    result = invoke("demo", tmp_path / name)
    assert result.exit_code == 1
    assert message in result.output


@pytest.mark.parametrize("bindings_work", [True, False], ids=["cupy", "cuda-bindings"])
def test_a_gpu_without_its_packages_is_an_error(invoke, monkeypatch, bindings_work):
    monkeypatch.setattr(machine, "driver_major", lambda: 13)
    monkeypatch.setattr(machine, "framework_major", lambda: None)
    monkeypatch.setattr(devices, "count", lambda: int(bindings_work))
    card = SimpleNamespace(name="H100", gpu=ARCHITECTURES[90])
    monkeypatch.setattr(devices, "get", lambda ordinal: card)
    monkeypatch.setitem(sys.modules, "cupy", None)
    result = invoke("demo")
    assert result.exit_code == 1
    assert "'.[cu13]'" in result.output
    assert "Training" not in result.output


def test_held_out_examples_are_never_trained_on():
    corpus = np.random.default_rng(0).bytes(20_000)
    seen, held_out = ({row.tobytes() for row in part} for part in text.split(corpus, 8))
    assert not seen & held_out
    assert len(seen | held_out) == len(corpus) - 8
    assert 0.08 < len(held_out) / len(corpus) < 0.11


def test_sizes_suit_the_memory_and_the_default_text():
    assert [train.gpu_size(gib << 30).width for gib in (80, 8, 3, 1)] == [4096, 2048, 1024, 512]
    for size in (*train.GPU_SIZES, train.HOST_SIZE):
        assert train.fit_to_text(size, text.read(None)) == size


@pytest.mark.parametrize(("precision", "tolerance"), [(Bf16, 0.02), (Fp8, 0.15)])
def test_the_backward_pass_agrees_with_autograd(monkeypatch, precision, tolerance):
    torch = pytest.importorskip("torch")
    grads = {}
    monkeypatch.setattr(model.Parameter, "update", lambda self, grad, _: grads.update({self: grad}))
    net, batch = model.Model(np, SMALL, precision), some_batch(SMALL)
    for _ in range(3):
        net.step(batch, 0)
    leaves = {each: torch.tensor(each.value, requires_grad=True) for each in grads}
    assert len(leaves) == 2 + 4 * SMALL.depth

    def linear(layer, x):
        return x @ leaves[layer.weight] + leaves.get(layer.bias, 0)

    functional, ids = torch.nn.functional, torch.tensor(batch).long()
    x = linear(net.embed, functional.one_hot(ids[:, :-1], 256).flatten(1).float())
    for block in net.blocks:
        x = x + linear(block.down, functional.gelu(linear(block.up, x), approximate="tanh"))
    loss = functional.cross_entropy(linear(net.head, x), ids[:, -1], reduction="sum")
    loss.backward()
    assert net.loss(batch) == pytest.approx(loss.item() / len(batch), rel=2e-3)
    for each, leaf in leaves.items():
        error = grads[each].astype(np.float32) - leaf.grad.numpy()
        assert np.linalg.norm(error) < tolerance * np.linalg.norm(leaf.grad)


def test_the_listed_kernels_are_those_that_the_model_calls(monkeypatch):
    size, hopper = replace(SMALL, width=128), ARCHITECTURES[90]
    called, run_reference = set(), host.run_reference

    def spy(call, args):
        called.update(call.plan(hopper).kernels)
        return run_reference(call, args)

    monkeypatch.setattr(host, "run_reference", spy)
    for precision in (Bf16, Fp8):
        model.Model(np, size, precision).step(some_batch(size), 0)
    assert set(kernels.needed(size, hopper)) == called


def test_the_gpu_path_waits_only_around_the_timed_steps(invoke, monkeypatch):
    """With NumPy standing in for CuPy, on a card that has no FP8 tensor cores."""
    waits = []
    runtime = SimpleNamespace(memGetInfo=lambda: (0, 0), deviceSynchronize=lambda: waits.append(1))
    cupy = SimpleNamespace(**vars(np), fuse=lambda f: f, cuda=SimpleNamespace(runtime=runtime))
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    card = SimpleNamespace(name="A100", gpu=ARCHITECTURES[80])
    monkeypatch.setattr(machine, "gpus", lambda: [card])
    monkeypatch.setattr(train, "GPU_SIZES", [replace(SMALL, steps=5)])
    output = invoke("demo").output
    assert "Training on A100.\nIt has no FP8 tensor cores" in output
    assert "FP8 against BF16" in output
    assert len(waits) == 4
