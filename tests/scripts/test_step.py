"""The step family's sides and workers, on tiny models on the CPU."""

import os
from multiprocessing import Pipe
from types import SimpleNamespace

import pytest

from scripts import bench
from scripts.benchmarks import record
from scripts.benchmarks.cases import Task
from scripts.benchmarks.step import plan
from scripts.benchmarks.step.ways import GRAPH, Run
from scripts.yardstick.isolation import Failure, Result, Steps
from tests.ops.arrays import normal

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")
pytest.importorskip("peft")

from scripts.benchmarks.step import models, sides, worker  # noqa: E402
from scripts.yardstick import timeline, timing  # noqa: E402

LLAMA, QWEN, VIT, MOE = (Task("step", case, "2x16") for case in ("llama_1b", "qwen3", "vit", "moe"))
LORA, DECODE = Task("step", "lora", "2x16"), Task("step", "decode", "2x3")
SMALL = {"num_key_value_heads": 1, "head_dim": 32, "vocab_size": 96, "image_size": 32}
SMALL |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


@pytest.fixture
def tiny(cpu_for_gpu, monkeypatch):
    for case, sizes in models.SIZES.items():
        others = {name: SMALL.get(name, value) for name, value in sizes.others.items()}
        monkeypatch.setitem(models.SIZES, case, models.Sizes(sizes[0], 2, 64, 128, 2, others))


def in_this_process(workers, seconds):
    for work in workers.values():
        receiver, sender = Pipe(duplex=False)
        work(Steps(sender, set(), set()))
        while receiver.poll():
            if isinstance(message := receiver.recv(), Result | Failure):
                yield message


@pytest.fixture
def bench_run(tiny, monkeypatch, tmp_path):
    """Gives the exit status and the rows."""
    monkeypatch.setattr(plan, "isolated", in_this_process)
    monkeypatch.setattr(plan, "Turn", lambda folder: SimpleNamespace(wait=lambda: None))
    monkeypatch.setattr(plan, "find_spec", lambda name: name != "liger_kernel")
    monkeypatch.setattr(plan, "FIRST_STEP", LLAMA)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(os, "sched_setaffinity", lambda process, cores: None)
    for name, value in {"WARM_STEPS": 0, "BURSTS": 1, "BURST_STEPS": 1, "BURST_SECONDS": 0}.items():
        monkeypatch.setattr(worker, name, value)
    monkeypatch.setattr(worker, "_release", lambda: None)
    monkeypatch.setattr(timeline, "spans", lambda call, calls: [timeline.Span(0, 100, "a_kernel")])

    def record_calls(calls):
        return timing.Recording(SimpleNamespace(replay=lambda: None), calls, [torch.ones(())])

    def run(task, peers, **options):
        stream = plan.events([task], peers, tmp_path, 60, **options)
        return bench.collect(stream, 1, tmp_path / "rows"), record.read(tmp_path / "rows")

    monkeypatch.setattr(timing, "record_calls", record_calls)
    return run


def test_a_run_gives_a_whole_row(bench_run, tmp_path, capsys):
    options = {"cold": True, "recipes": ["DelayedScaling"], "kernels": tmp_path / "kernels.md"}
    status, (row,) = bench_run(LLAMA, ["eager", "compile", "liger"], **options)
    printed = capsys.readouterr().out
    assert status == 0, printed
    assert row["peak_mib"] == {"te_rtc": 7, "eager": 7, "compile": 7}
    assert row["fastest_ways"] == {"compile": "CUDA graph"}
    assert row["busy"] == pytest.approx(100 / row["us"], abs=1e-3)
    assert row["kernel_shares"]["The rest"] == 1
    assert (list(row["first_step_s"]), row["no_logits"]["peak_mib"]) == (["te_rtc", "compile"], 7)
    assert "not installed: liger" in printed
    assert "te_rtc, DelayedScaling: " in printed
    assert (tmp_path / "kernels.md").read_text().count("a_kernel") == 3


def test_lora_gives_a_row_with_both_storages(bench_run, capsys):
    status, (row,) = bench_run(LORA, ["eager"])
    assert status == 0, capsys.readouterr().out
    assert row["frozen_bytes"] == pytest.approx({"fp8": 0.5, "nvfp4": 4.5 / 16}, abs=0.002)
    assert (row["nvfp4"]["peak_mib"], row["fastest_ways"]) == (7, {"eager": GRAPH})


def test_every_side_trains_the_same_bf16_adapters_and_nothing_else(tiny):
    def gradients(*how):
        model, batch = models.build(LORA)
        step = sides.step_of(Run(LORA, *how), model, batch)
        step.forward().backward()
        (group,) = step.optimizer.param_groups
        assert [(min(p.shape), p.dtype) for p in group["params"]] == [(16, torch.bfloat16)] * 28
        return torch.cat([p.grad.float().flatten() for p in group["params"]])

    theirs = gradients("eager")
    assert torch.equal(gradients("eager", GRAPH), theirs)
    assert (gradients("te_rtc") - theirs).norm() < 0.2 * theirs.norm()


def test_decoding_gives_a_row_with_weights_frozen_and_not(bench_run, capsys):
    status, (row,) = bench_run(DECODE, ["eager", "compile"])
    assert status == 0, capsys.readouterr().out
    assert (list(row["peers"]), list(row["frozen_bytes"])) == (["eager"], ["fp8"])
    assert row["not_frozen"]["peak_mib"] == 7


def test_decoding_uses_the_cache_and_never_stops_early(tiny):
    model, batch = models.build(DECODE)
    model.generation_config.eos_token_id, lengths = list(range(SMALL["vocab_size"])), []
    model.base_model.embed_tokens.register_forward_hook(lambda *x: lengths.append(x[2].shape[1]))
    sides.step_of(Run(DECODE, "eager"), model, batch)()
    assert lengths == [3, 1, 1]


def test_flax_gives_a_row_and_its_sides_attend_alike(bench_run, jax_on_cpu, monkeypatch):
    pytest.importorskip("flax")
    from scripts.benchmarks.step import flax_gpt

    monkeypatch.setattr(flax_gpt, "SIZES", flax_gpt.Sizes(1, 32, 2, 96))
    for name, value in {"PEERS_ATTENTION": "xla", "WARM_STEPS": 1, "BURSTS": 1}.items():
        monkeypatch.setattr(flax_gpt, name, value)
    status, (row,) = bench_run(task := Task("step", "flax", "2x16"), ["eager", "bf16"])
    assert (status, list(row["peers"]), row["software"][:3]) == (0, ["bf16"], "JAX")
    q = normal(1, 4, 2, 16)
    hooks = (flax_gpt.hooks_of(Run(task, side)) for side in ("te_rtc", "bf16"))
    ours, theirs = (flax_gpt.jax.jit(each.attention_fn)(q, q, q).astype("f4") for each in hooks)
    assert abs(ours - theirs).max() < 0.05


def test_a_peer_whose_loss_is_not_finite_has_failed(bench_run, monkeypatch):
    monkeypatch.setattr(models, "head_loss", lambda model, x, labels: x.sum() * torch.nan)
    status, (row,) = bench_run(VIT, ["eager", "compile"])
    assert (status, list(row["peers"]), row["failed_peers"]) == (1, ["eager"], ["compile"])


@pytest.mark.parametrize("task", [LLAMA, QWEN, VIT, MOE, LORA], ids=str)
def test_the_compiled_parts_are_the_models_own_pass_and_compile_ahead(task, tiny):
    def gradients(side):
        model, batch = models.build(task)
        assert task != MOE or model.config._experts_implementation == "grouped_mm"
        sides.step_of(Run(task, side), model, batch).forward().backward()
        return torch.cat([p.grad.float().flatten() for p in model.parameters() if p.requires_grad])

    sides.compile_ahead(Run(task, "compile"))
    with torch.compiler.set_stance("fail_on_recompile"):
        ours, theirs = gradients("compile"), gradients("eager")
    assert (ours - theirs).norm() < 0.01 * theirs.norm()


def test_overlapping_kernels_count_once():
    work = [timeline.Span(*span) for span in [(8, 30, "b"), (0, 10, "a"), (9, 12, "a")]]
    assert timeline.kernels(work, 2) == [(10, 0.5, "b"), (5, 1, "a")]
