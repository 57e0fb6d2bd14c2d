"""The training benchmarks and the convergence runs, at tiny sizes on the CPU."""

import math
import subprocess
import sys
import time
from dataclasses import replace
from multiprocessing import Pipe
from pathlib import Path
from types import SimpleNamespace

import pytest

from scripts import bench
from scripts.benchmarks import record, report
from scripts.benchmarks.cases import Task
from scripts.convergence import __main__ as convergence
from scripts.convergence import corpus
from scripts.convergence.__main__ import RECIPES
from scripts.convergence.report import BASELINE, conclude, recorded_table
from scripts.yardstick.isolation import Failure, Result, Steps
from scripts.yardstick.turns import Turn

torch = pytest.importorskip("torch")

from scripts.benchmarks import models, replays, trainer, training, worker  # noqa: E402
from scripts.convergence.torch_gpt import train  # noqa: E402
from scripts.yardstick import inputs, timing  # noqa: E402

LAYER, LINEAR = "1x16x128", "16x32x48"


@pytest.fixture
def run(cpu_for_gpu, monkeypatch, tmp_path):
    """Runs a worker with the CPU for a GPU, and gives its rows and the steps that failed."""
    monkeypatch.setattr(models, "LLAMA_DEPTH", 2)
    monkeypatch.setattr(models, "DEPTHS", dict.fromkeys(models.DEPTHS, 2))
    monkeypatch.setattr(training, "WARM_STEPS", 1)
    monkeypatch.setattr(timing, "_turns", lambda names, rounds: names)
    monkeypatch.setattr(models, "LLAMA_VOCABULARY", 50)
    monkeypatch.setattr(timing, "BURST_SECONDS", 1e-6)
    monkeypatch.setattr(timing, "copy_rate", lambda: 1.0)
    monkeypatch.setattr(training, "installed", lambda peer: True)

    def run(family="training", **shapes):
        rows, (_receiver, sender) = {}, Pipe(duplex=False)
        steps = Steps(sender, set(), set())
        monkeypatch.setattr(steps, "record", rows.__setitem__)
        tasks = [Task(family, case, shape) for case, shape in shapes.items()]
        worker.run(tasks, ["compile", "bf16", "native"], Turn(tmp_path), time.time() + 60, steps)
        assert rows.pop("missing") == []
        return list(rows.values()), steps.failed

    return run


def test_each_model_gives_a_row_with_its_peer_and_its_memory(run):
    pytest.importorskip("transformers")
    rows, failed = run(layer_delayed=LAYER, llama_current="1x16x64", linear_current=LINEAR)
    assert not failed
    assert [list(row["peers"]) for row in rows] == [["compile"], ["bf16"], ["bf16"]]
    assert [row.get("layers") for row in rows] == [2, None, 2]
    assert rows[0]["peak_mib"] == {"te_rtc": 7, "compile": 7}
    assert "BF16's peak MiB" in report.family_table(rows, "training")
    rows[0]["us"], rows[1]["us"] = 1e-3, 1e9
    faster, slower = (line.split("|") for line in report.break_even(rows).splitlines()[2:4])
    assert [cell.strip() for cell in (*faster[2:4], *slower[2:4])] == [LAYER, "", "", "1x16x64"]


def test_the_hosts_cost_is_for_each_layer_with_its_share_of_replays(run, monkeypatch):
    counts = [0, 0]

    def timed(steps, rounds):
        counts[:] = counts[0] + 3, counts[1] + 1
        return dict.fromkeys(steps, 10.0)

    monkeypatch.setattr(timing, "step_microseconds", timed)
    monkeypatch.setattr(replays, "_counts", lambda: tuple(counts))
    rows, failed = run("host_layer", linear_delayed=LINEAR, transformer_layer=LAYER)
    assert not failed
    assert [(r["us"], r["peers"], r["replayed"]) for r in rows] == [(5, {"bf16": 5}, 0.75)] * 2


@pytest.mark.parametrize(
    ("case", "shape"),
    [("compatible_linear", LINEAR), ("compatible_transformer_layer_delayed", LAYER)],
)
def test_the_compatible_layers_are_timed_against_the_same_work_by_ours(run, case, shape):
    (row,), failed = run("host_layer", **{case: shape})
    assert (list(row["peers"]), row["layers"], failed) == (["native"], 2, set())
    steps = [models.build(Task("host_layer", case, shape), side) for side in ("te_rtc", "native")]
    assert ["transformer_engine" in type(s.model[0]).__module__ for s in steps] == [True, False]
    assert torch.equal(*(step.forward(step.x) for step in steps))


def test_each_timed_token_count_is_new_and_is_then_run_again(run, monkeypatch):
    seen, original = [], models.Step.run
    monkeypatch.setattr(training, "TOKEN_COUNTS", 4)
    monkeypatch.setattr(
        models.Step, "run", lambda step, x, dy: (seen.append(x.shape[1]), original(step, x, dy))
    )
    (row,), failed = run("token_counts", layer_current=LAYER)
    assert not failed
    assert list(row["peers"]) == ["again", "fixed"]
    warm_up, first, second, fixed = seen[:-10], seen[-10:-6], seen[-6:-2], seen[-2:]
    assert sorted(first) == [14, 15, 16, 17]
    assert (second, fixed) == (first, [16, 16])
    assert min(warm_up) > max(first)


def test_the_trainer_gives_a_row_for_each_kind_of_length(run, monkeypatch):
    pytest.importorskip("accelerate")
    pytest.importorskip("transformers")
    monkeypatch.setattr(trainer, "WARM_STEPS", 1)
    monkeypatch.setattr(trainer, "TIMED_STEPS", 1)
    rows, failed = run("trainer", fixed_lengths="2x16x64", varying_lengths="2x16x64")
    assert not failed
    assert [list(row["peers"]) for row in rows] == [["bf16"]] * 2
    fixed, varying = (trainer.samples(Task("trainer", r["case"], r["shape"]), 50) for r in rows)
    assert ({*map(len, fixed)}, {*map(len, varying)}) == ({16}, {*range(8, 17)})


def test_a_row_fails_alone(run):
    rows, failed = run(layer_current="1x16x8", linear_current=LINEAR)  # too narrow for a head
    assert [row["case"] for row in rows] == ["linear_current"]
    assert {name.split()[1] for name in failed} == {"layer_current"}


def test_the_layer_and_its_peer_compute_the_same(monkeypatch):
    monkeypatch.setattr(inputs, "DEVICE", "cpu")
    step = models.build(Task("training", "layer_current", "2x16x256"), "te_rtc")
    layer = step.model[0]
    plain = models.PlainLayer(256).bfloat16()
    attention, mlp = layer.self_attention, layer.layernorm_mlp
    for owner, prefix, twin in (
        (attention.layernorm_qkv, "layer_norm_", plain.norm1),
        (attention.layernorm_qkv, "", plain.qkv),
        (attention.proj, "", plain.proj),
        (mlp, "layer_norm_", plain.norm2),
        (mlp, "fc1_", plain.fc1),
        (mlp, "fc2_", plain.fc2),
    ):
        for name, parameter in twin.named_parameters():
            getattr(owner, prefix + name).data.copy_(parameter)
    assert len(list(layer.parameters())) == len(list(plain.parameters()))
    ours, theirs = ((y - step.x).float() for y in (layer(step.x), plain(step.x)))
    assert (ours - theirs).norm() < 0.1 * theirs.norm()


def test_the_tiny_gpt_learns_alike_under_every_recipe():
    baseline = train(BASELINE, corpus.TINY, "cpu")
    assert baseline < train(BASELINE, replace(corpus.TINY, steps=1), "cpu") - 0.1
    for recipe in RECIPES:
        assert 0 < abs(train(recipe, corpus.TINY, "cpu") / baseline - 1) < 0.01, recipe


def test_the_tiny_llama_learns_alike_under_the_trainer():
    pytest.importorskip("accelerate")
    train = pytest.importorskip("scripts.convergence.transformers_gpt").train
    baseline = train(BASELINE, corpus.TINY, "cpu")
    assert baseline < math.log(corpus.VOCABULARY) - 0.1
    assert 0 < abs(train("Float8CurrentScaling", corpus.TINY, "cpu") / baseline - 1) < 0.01


@pytest.mark.slow
def test_the_command_prints_each_loss_as_it_comes(tmp_path):
    command = [sys.executable, "-m", "scripts.convergence", "--tiny", "--recipes", RECIPES[0]]
    command += ["--output", tmp_path / "new" / "losses"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count(", after ") == 2
    (row,) = record.read(tmp_path / "new" / "losses")
    assert f"{RECIPES[0]}: {row['loss']:.3f}"[:-1] in done.stdout


@pytest.fixture
def converge(monkeypatch, tmp_path):
    """Runs the command on made-up events, with a record of its own, and gives the exit status."""
    monkeypatch.setattr(record, "PATH", tmp_path / "record")
    monkeypatch.setattr("te_rtc.runtime.devices.count", lambda: 1)
    monkeypatch.setattr("te_rtc.runtime.devices.get", lambda ordinal: SimpleNamespace(name="A"))

    def run(events, *arguments):
        monkeypatch.setattr(convergence, "isolated", lambda runs, seconds: events)
        monkeypatch.setattr("sys.argv", ["convergence", *map(str, arguments)])
        return convergence.main()

    return run


def test_losses_are_recorded_beside_their_own_baseline_and_merge(converge, tmp_path, monkeypatch):
    first, second, third = RECIPES[:3]
    events = [Result(first, 9.0), Result(BASELINE, 2.0), Result(second, 2.01), Failure(third, "")]
    assert converge(events) == 1
    events = [Result(BASELINE, 4.0), Result(first, 3.98)]
    assert converge(events, "--recipes", first, "--output", tmp_path / "part") == 0
    monkeypatch.setattr("sys.argv", ["bench", "--merge", str(tmp_path / "part")])
    assert bench.main() == 0
    caption, _, _, _, *lines = recorded_table(record.read(record.PATH)).splitlines()
    assert caption == "Held-out loss. A."
    assert [" ".join(line.split()) for line in lines] == [
        f"| PyTorch | 32x64 | {first} | 3.9800 | 4.0000 | -0.50% |",
        f"| PyTorch | 32x64 | {second} | 2.0100 | 2.0000 | +0.50% |",
    ]


def test_a_tiny_run_stays_out_of_the_record(converge):
    events = [Result(BASELINE, 2.0), Result(RECIPES[0], 2.0)]
    converge(events, "--tiny")
    with pytest.raises(SystemExit):
        converge(events, "--tiny", "--output", record.PATH)
    assert not record.PATH.exists()


@pytest.mark.parametrize(("loss", "status"), [(2.019, 0), (2.021, 1), (1.979, 1), (math.nan, 1)])
def test_a_loss_off_by_over_a_hundredth_fails(loss, status):
    assert conclude({BASELINE: 2.0, "near": 2.0, "other": loss}) == status
