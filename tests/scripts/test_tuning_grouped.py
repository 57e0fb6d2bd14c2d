"""The tuning run of the grouped GEMM, on the references and with a stand-in for the clock."""

import pytest

from scripts.tuning import grouped
from scripts.tuning.grouped_tasks import Task, tasks
from scripts.tuning.grouped_variants import FUSION, GEMM, plans_of
from scripts.yardstick import timing
from te_rtc.core.gpu import ARCHITECTURES

SMALL = [
    Task("wgrad", "2x16x128x128", "block"),
    Task("swiglu", "1x16x256x128", "frozen"),
    Task("dswiglu", "1x16x256x128", "bf16"),
    Task("dswiglu", "2x16x256x128", "block"),
]


@pytest.fixture
def replayed(monkeypatch):
    """A replay makes the calls again, and each recording takes half the time of the one before."""

    def microseconds(recordings, _):
        for recording in recordings.values():
            recording.outputs[:] = [recording.calls[0]()]
        return {name: 2.0**-i for i, name in enumerate(recordings)}

    monkeypatch.setattr("scripts.yardstick.inputs.DEVICE", "cpu")
    monkeypatch.setattr(timing, "record_calls", lambda calls: timing.Recording(None, calls, []))
    monkeypatch.setattr(timing, "gpu_microseconds", microseconds)


def ready(task):
    return task, dict(list((GEMM if task.case == "wgrad" else FUSION).items())[:2])


def test_a_run_ends_with_each_variants_mean(replayed, capsys):
    assert grouped.run(map(ready, SMALL))
    assert capsys.readouterr().out.splitlines()[-4:] == [
        "wgrad block: /3/4 2.00",
        "dense swiglu frozen: cuBLASLt 4.00, fused 2.00",
        "dense dswiglu bf16: cuBLASLt 4.00, fused 2.00",
        "dswiglu block: fused 2.00",
    ]


@pytest.mark.parametrize("part", ["colwise_data", "dweights"])
def test_a_variant_with_another_result_fails_the_run(replayed, monkeypatch, capsys, part):
    def spoiled(recordings, rounds, measure=timing.gpu_microseconds):
        times = measure(recordings, rounds)
        ((q, dweights),) = recordings["fused"].outputs
        wrong = dweights if part == "dweights" else q.colwise_data.view(-1)
        wrong[3] = 0
        return times

    monkeypatch.setattr(timing, "gpu_microseconds", spoiled)
    assert not grouped.run([ready(SMALL[-1])])
    assert "WRONG fused" in capsys.readouterr().out


def test_each_activation_is_timed_fused_and_not_and_few_kernels_serve_all_tasks():
    kernels = set()
    for task in tasks():
        plans = {name: plan for name, (_, plan) in plans_of(ARCHITECTURES[90], task, {}).items()}
        kernels.update(*(plan.kernels for plan in plans.values()))
        if task.case.endswith("swiglu"):
            fused = [plans[name].kernels[0].config.activates for name in ("unfused", "fused")]
            assert fused == [False, True], task
    assert len(kernels) < 100
