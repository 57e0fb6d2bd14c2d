"""The step family's rows, targets and charts, from made-up findings."""

import shutil

import pytest

from scripts import bench, marked
from scripts.benchmarks import charts, record, report
from scripts.benchmarks.cases import FIRST_STEP, FLAX_STEP, select
from scripts.benchmarks.step import plan
from scripts.benchmarks.step.rows import Findings
from scripts.benchmarks.step.ways import (
    GRAPH,
    NO_LOGITS,
    NOT_FROZEN,
    NVFP4,
    FirstStep,
    Profiled,
    Run,
    Timed,
    runs,
)
from scripts.benchmarks.targets import verdicts
from scripts.yardstick.turns import MAX_WORKERS

FROZEN = select(["step"], ["lora", "decode"])
TASKS = [task for task in select(["step"]) if task not in (FLAX_STEP, *FROZEN)]
PEERS = ["eager", "compile", "liger", "torchao"]
FIGURES = {  # microseconds and MiB
    ("te_rtc", ""): (1000, 120),
    ("te_rtc", NO_LOGITS): (1100, 81),
    ("te_rtc", "None"): (1, 1),
    ("eager", ""): (3000, 200),
    ("compile", ""): (2000, 100),
    ("compile", GRAPH): (1600, None),
    ("liger", ""): (2500, 90),
    ("liger", "large chunks"): (2200, 95),
    ("torchao", ""): (1400, 110),
    ("torchao", GRAPH): (1450, None),
}


def rows_without(*lost, peers=PEERS):
    findings = Findings(peers)
    for todo in plan.shares(TASKS, peers, ["None"]).values():
        for run in set(todo) - set(lost):
            findings.add(Timed(run, *FIGURES[run.side, run.way], 1.0, "A", "x"))
    findings.add(FirstStep(Run(FIRST_STEP, "te_rtc"), 10.0))
    findings.add(FirstStep(Run(FIRST_STEP, "compile"), 25.0))
    return list(map(findings.row, TASKS))


def outcomes(rows):
    return [(v.figure[:5], v.outcome) for v in verdicts(rows) if v.what.startswith("step")]


def test_a_process_has_one_side_and_every_run_has_a_process():
    dealt = plan.shares(TASKS, PEERS, []).values()
    assert len(dealt) == MAX_WORKERS
    assert all(len({run.side for run in todo}) == 1 for todo in dealt)
    wanted = [run for task in TASKS for side in ("te_rtc", *task.peers) for run in runs(task, side)]
    assert sorted(str(run) for todo in dealt for run in todo) == sorted(map(str, wanted))


def test_a_peer_gets_its_best_time_and_memory_and_te_rtc_its_plain_ones():
    row = rows_without()[0]
    assert (row["us"], row["tokens_per_s"]) == (1000, 4 * 2048 * 1000)
    assert row["no_logits"] == {"us": 1100, "peak_mib": 81}
    assert row["peers"] == {"eager": 3000, "compile": 1600, "liger": 2200, "torchao": 1400}
    assert list(row["peak_mib"].values()) == [120, 200, 100, 90, 110]
    assert row["fastest_ways"] == {"compile": GRAPH, "liger": "large chunks"}
    assert "1.6, CUDA graph" in report.family_table([row], "step")


def test_the_kernels_of_the_plain_step_are_shared_out_by_kind():
    times = {
        "nvjet_sm90_qrtst_128x128_128x6_2x1_v_bz_coopA_algo2_TNT": 60,
        "void te::grouped_sm90_gemm<te::Config>(te::Sm90GroupedArgs<te::Config>)": 20,
        "nvjet_sm90_tst_192x192_64x4_2x1_v_bz_coopB_TNN": 40,
        "void te::attention_sm90_backward<te::Config>(te::Sm90BackwardArgs<te::Config>)": 30,
        "void te::update<te::Config>(te::UpdateArgs<te::Config>)": 20,
        "void te::tile<amax_of_bf16>(te::Tile<amax_of_bf16>::Args)": 4,
        "void te::tile<cast_u8_to_u8_both>(te::Tile<cast_u8_to_u8_both>::Args)": 16,
        "void te::update_scale<te::Config>(te::UpdateScaleArgs)": 10,
    }
    findings, run = Findings([]), Run(FIRST_STEP, "te_rtc")
    findings.add(Timed(run, 1000, 1, 1.0, "A", "x"))
    findings.add(Profiled(run, 0.2, times, ""))
    findings.add(Profiled(run._replace(way=NO_LOGITS), 0.2, {"another": 1}, ""))
    cells = " ".join(report.shares_table([findings.row(FIRST_STEP)]).split())
    assert cells.endswith("| llama_1b | 4x2048 | 40% | 20% | 15% | 10% | 2% | 8% | 5% |")


def test_the_targets():
    assert outcomes(rows_without()) == [
        *[("1.400", "met")] * 2,
        ("1.600", "missed"),
        ("1.400", "met"),
        ("", "not measured"),
        ("0.900", "met"),
        ("2.500", "missed"),
        ("1.600", "met"),
        ("1.200", "missed"),
        *[("", "not measured")] * 6,
    ]


def frozen_rows(*lost):
    figures = FIGURES | {("eager", GRAPH): (1900, None), ("liger", GRAPH): (1250, None)}
    figures |= {("te_rtc", ""): (1000, 60), ("te_rtc", NVFP4): (1500, 40)}
    figures |= {("te_rtc", NOT_FROZEN): (3200, 300)}
    findings, shares = Findings(PEERS), {"fp8": 0.51, "nvfp4": 0.32}
    for todo in plan.shares(FROZEN, PEERS, []).values():
        for run in set(todo) - set(lost):
            findings.add(
                Timed(run, *figures[run.side, run.way], 1.0, "A", "x", shares.get(run.frozen))
            )
    return list(map(findings.row, FROZEN))


def test_lora_and_decoding_have_targets_of_their_own_and_are_in_no_other():
    assert outcomes(rows_without() + frozen_rows()) == [
        *outcomes(rows_without())[:-6],
        ("1.250", "missed"),
        ("0.510", "met"),
        ("0.320", "missed"),
        ("0.667", "met"),
        ("3.000", "met"),
        ("0.938", "missed"),
    ]
    assert outcomes(frozen_rows(Run(FROZEN[3], "eager")))[-2] == ("3.000", "incomplete")


def test_the_tables_have_every_storage_and_the_chart_only_training():
    rows = frozen_rows()
    cells = " ".join(report.family_table(rows, "step").split())
    assert "| te_rtc | With no logits | NVFP4 | Not frozen | Eager |" in cells
    assert "| lora | 1x1024 | 60 | 81 | 40 | | 200 | 100 | 90 |" in cells
    assert "| lora | 1x1024 | 0.510 | 0.320 |" in cells
    assert [pair.title[-12:] for pair in charts.headlines(rows)] == ["LoRA, 4x2048", "LoRA, 1x1024"]


def test_flax_has_a_target_of_its_own_and_is_in_no_other():
    findings = Findings(["bf16"])
    for side, us in ("te_rtc", 1000), ("bf16", 1300):
        findings.add(Timed(Run(FLAX_STEP, side), us, 10, 1.0, "A", "x"))
    expected = outcomes(rows_without())
    expected[4] = "1.300", "missed"
    assert outcomes([*rows_without(), findings.row(FLAX_STEP)]) == expected


def test_no_target_is_met_without_the_peers_that_it_needs():
    rows = rows_without(Run(TASKS[0], "torchao", GRAPH))
    assert rows[0]["failed_peers"] == ["torchao"]
    assert outcomes(rows)[:2] == [("1.400", "incomplete")] * 2
    rows = rows_without(peers=["eager", "compile", "torchao"])
    assert outcomes(rows)[5] == ("", "not measured")
    assert next(charts.headlines(rows)).peer == "torchao (incomplete: Liger)"


def test_the_readme_shows_the_steps_once_the_record_has_them(tmp_path):
    docs = shutil.copytree(marked.DOCS, tmp_path / "docs")
    readme = shutil.copy(marked.DOCS.parent / "README.md", tmp_path / "README.md")
    others = [row for row in record.read(docs / "benchmarks.json") if row["family"] != "step"]
    record.write(docs / "benchmarks.json", others)
    assert report.UNMEASURED in report.generated(docs)[readme]
    rows = rows_without()
    rows[-2]["us"] = 2800
    record.write(docs / "benchmarks.json", rows + others)
    files = report.generated(docs)
    assert "**0.50 to 1.60 times" in " ".join(files[readme].split())
    for words in "ViT-L, 128x197", "0.50 te_rtc", "1.40 te_rtc", "1.00 torchao":
        assert f">{words}<" in files[docs / "speed.svg"]


@pytest.mark.parametrize(
    ("arguments", "output"),
    [([], record.PATH), (["--recipes", "DelayedScaling,None"], None), (["--kernels", "k"], None)],
)
def test_a_trial_stays_out_of_the_record(arguments, output, monkeypatch):
    monkeypatch.setattr("te_rtc.runtime.devices.count", lambda: 1)
    monkeypatch.setattr(bench, "collect", lambda stream, expected, output: output)
    monkeypatch.setattr("sys.argv", ["bench", "--family", "step", *arguments])
    assert bench.main() == output
