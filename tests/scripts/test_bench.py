from xml.etree import ElementTree

import pytest

from scripts import bench, marked
from scripts.benchmarks import charts, record, report
from scripts.benchmarks.cases import FAMILIES, RAGGED_LENGTHS, Task, select, shares
from scripts.benchmarks.targets import UNMEASURED, verdicts


def row(task, **changes):
    fields = {"gpu": "A", "us": 10.0, "peers": {"te": 20.0, "compile": 15.0}, "software": "x"}
    return vars(task) | fields | changes


def outcomes(rows):
    return {v.what: (v.figure[:5], v.outcome) for v in verdicts(rows) if v.outcome != UNMEASURED}


def test_the_docs_are_in_step_with_the_record():
    for path, text in report.generated().items():
        assert path.read_text("utf-8") == text, "run scripts/bench.py --docs"


def test_the_record_has_one_card_to_a_family():
    rows = record.read(marked.DOCS / "benchmarks.json")
    assert len({(r["family"], r["gpu"]) for r in rows}) == len({r["family"] for r in rows})


def test_selection():
    attention, gemm, training = 24 + 24 + 12 + 4 + 8, 2 * 3 + 2 + 2 * 2, 4 + 1 + 2 + 7 + 4 + 1 + 2
    others = 6 * 3 + 8 * 3 + 3 + 6 * 3 + 4 * 3 + 3 * 4 + 8 * 2 + 3 * 3
    others += 2 * 4 + 1  # cross entropy
    others += 3  # AdamW
    attention += 8 + 8 + 3 + 1  # sinks, softcapping and decoding
    attention += 8 + 1  # FP8
    others += 7 * 2 + 2  # the casts and GEMMs of row scales and NVFP4
    others += 12  # whole steps
    others += 6 * 3  # grouped GEMMs
    others += 4  # the compatible layers
    assert len(select(FAMILIES)) == attention + gemm + training + others
    assert select(["training"], shapes=["8x8x8"]) == [Task("training", "linear_current", "8x8x8")]
    assert select(FAMILIES, ["rmsnorm"], ["8x8"]) == [Task("norm", "rmsnorm", "8x8")]
    assert select(FAMILIES, ["quantize", "fp8_fast"], ["8x8", "8x8x8"]) == [
        Task("cast", "quantize", "8x8"),
        Task("gemm", "fp8_fast", "8x8x8"),
    ]
    with pytest.raises(ValueError, match="no row has gelu_fp8; the cases are quantize, "):
        select(["cast"], ["quantize", "gelu_fp8"])
    with pytest.raises(ValueError, match="no row has 8x8;"):
        select(["gemm"], shapes=["8x8"])


def test_the_linear_loss_is_set_against_liger():
    (task,) = select(["model_ops"], ["linear_cross_entropy"])
    assert task.peers == ("compile", "liger")


def test_an_update_replaces_rows_in_place(tmp_path):
    old = [row(task) for task in select(["cast", "gemm"])]
    new = old[4] | {"us": 1.0}
    rows, removed = record.merged(old, [new])
    record.write(tmp_path / "record.json", rows)
    assert record.read(tmp_path / "record.json") == [*old[:4], new, *old[5:]]
    assert removed == []


def test_parts_measured_elsewhere_merge_in_order(tmp_path, monkeypatch):
    a, b, c = (row(task) for task in select(["host"]))
    files = {"all": [a, b], "first": [b | {"us": 1.0}, c], "second": [c | {"us": 2.0}]}
    for name, rows in files.items():
        record.write(tmp_path / name, rows)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["bench", "--merge", "first", "second", "--output", "all"])
    assert bench.main() == 0
    assert [each["us"] for each in record.read(tmp_path / "all")] == [10.0, 1.0, 2.0]


def test_another_card_displaces_only_its_own_family():
    casts, gemms = ([row(task) for task in select([family])] for family in ("cast", "gemm"))
    new = casts[0] | {"gpu": "B"}
    assert record.merged(casts + gemms, [new]) == ([new, *gemms], casts[1:])


def test_targets_are_judged_against_the_fastest_peer():
    rows = [row(task, of_copy=0.9) for task in select(["cast"])]
    rows[0]["us"] = 16.0
    assert outcomes(rows) == {
        "cast: mean speed-up": (f"{1.5 / 1.6 ** (1 / 18):.3f}", "met"),
        "cast: least speed-up": ("0.938", "missed"),
        "cast: of the copy rate, 16384x16384": ("0.900", "met"),
    }


@pytest.mark.parametrize("gap", [{"peers": {}}, {"failed_peers": ["te"]}, {"shape": "8x8"}])
def test_a_target_is_not_met_with_a_row_or_peer_missing(gap):
    rows = [row(task) for task in select(["activation"])]
    rows[0] |= gap
    assert set(outcomes(rows).values()) == {("1.500", "incomplete")}


def test_other_widths_have_their_own_targets_and_join_no_mean():
    widths = select(["widths"])
    assert min(task.bytes_moved for task in widths) >= 4 << 26
    rows = [row(task, of_copy=0.9) for task in select(["norm"])]
    rows += [row(task, of_copy=0.6, us=99.0) for task in widths]
    assert outcomes(rows) == {
        "norm: mean speed-up": ("1.500", "met"),
        "norm: least speed-up": ("1.500", "met"),
        "norm: of the copy rate, 16384x16384": ("0.900", "met"),
        "widths: of the copy rate, aligned": ("0.600", "missed"),
        "widths: of the copy rate, ragged": ("0.600", "met"),
    }


def test_attention_is_judged_against_cudnn_and_may_compile_for_longer():
    peers = {"cudnn": 9.5, "flash": 5.0}
    rows = [row(task, peers=peers, compile_s=4.0) for task in select(["attention"])]
    rows += [row(task, peers={"baseline": 39.0}) for task in select(["attention_window"])]
    assert outcomes(rows) == {
        "attention: mean speed-up over cuDNN, fwd": ("0.950", "missed"),
        "attention: mean speed-up over cuDNN, bwd": ("0.950", "met"),
        "attention: least speed-up over cuDNN": ("0.950", "met"),
        "attention_window: least speed-up over Baseline": ("3.900", "missed"),
        "attention: cold compile, seconds": ("4.000", "met"),
    }


def test_attention_counts_the_usual_flops():
    task = Task("attention", "bwd_causal", "4x4096x16x128")
    assert task in select(["attention"])
    assert task.flops == 4 * 16 * (4 * 4096**2 * 128) * 2.5 / 2
    measured = row(task, us=task.flops / 500e6, peers={"cudnn": task.flops / 400e6})
    header, _, line = report.family_table([measured], "attention").splitlines()[2:]
    cells = dict(zip(*(map(str.strip, x.split("|")) for x in (header, line)), strict=True))
    assert (cells["TFLOP/s"], cells["cuDNN TFLOP/s"]) == ("500", "400")


def test_the_ragged_batch_is_the_work_of_the_dense_one():
    assert {shape[:7] for shape in FAMILIES["attention_ragged"].shapes} == {"4x4096x"}
    assert sum(RAGGED_LENGTHS) == 4 * 4096
    assert sum(n * n for n in RAGGED_LENGTHS) == pytest.approx(4 * 4096**2, rel=1e-3)


def test_workers_get_every_row_once_and_share_no_attention_case():
    tasks = select(FAMILIES)
    dealt = shares(tasks, 8)
    assert sorted(str(task) for share in dealt for task in share) == sorted(map(str, tasks))
    for share in dealt:
        slow = [t for t in share if t.is_attention and "decode" not in t.case]
        assert len({(t.case, t.shape.split("x")[-1]) for t in slow}) == 1
    assert shares(tasks[:2], 8) == [tasks[:1], tasks[1:2]]


def test_training_is_judged_in_time_and_in_memory():
    rows = [row(task, peers={"compile": 13.5, "bf16": 13.5}) for task in select(["training"])]
    for each in rows:  # only the rows of 16384 tokens are held to BF16's memory
        each["peak_mib"] = {"te_rtc": 99 if each["shape"][:2] == "8x" else 200, "compile": 100}
    assert outcomes(rows) == {
        "training: layer_delayed 8x2048x4096 over torch.compile": ("1.350", "missed"),
        "training: layer_delayed 1x2048x4096 over torch.compile": ("1.350", "missed"),
        "training: layer_delayed 8x2048x1024 over torch.compile": ("1.350", "met"),
        "training: linear_current 4096x4096x4096 over BF16": ("1.350", "met"),
        "training: llama_current 8x2048x2048 over BF16": ("1.350", "met"),
        "training: a layer's peak memory over BF16's, 16384 tokens": ("0.990", "met"),
    }


def test_the_hosts_cost_is_judged_by_the_worse_recipe():
    tasks = select(["host_layer"])
    times = {"bf16": 10.0, "native": 8.0}
    rows = [
        row(t, us=11.0 if "delayed" in t.case else 4.0, peers={p: times[p] for p in t.peers})
        for t in tasks
    ]
    rows += [row(t, us=12.0, peers={"again": 10.0, "fixed": 5.0}) for t in select(["token_counts"])]
    assert outcomes(rows) == {
        "host_layer: linear, cost over BF16": ("1.100", "met"),
        "host_layer: transformer_layer, cost over BF16": ("1.100", "missed"),
        "host_layer: the compatible layers' cost over ours": ("1.375", "missed"),
        "token_counts: cost over the same steps again": ("1.200", "missed"),
    }


def test_grouped_gemms_are_judged_against_both_peers_and_the_dense_gemm():
    peers = {"bf16": 16.0, "scaled": 11.0}
    assert list(
        outcomes([row(t, peers=peers, dense_us=9.0) for t in select(["grouped"])]).values()
    ) == [("1.100", "met"), ("1.100", "missed"), ("1.600", "met"), ("0.900", "missed")]


def test_upper_bounds():
    host = row(select(["host"])[0], us=21.0, peers={"torch": 10.0}, compile_s=0.5)
    assert outcomes([host]) == {
        "host: cost over `x * 2`": ("2.100", "missed"),
        "cold compile, seconds": ("0.500", "met"),
    }


def test_growth_is_judged_in_time_and_in_memory():
    peaks = {"te_rtc": 120, "tenth": 10}
    rows = [row(t, us=105.0, peers={"tenth": 10.0}, peak_mib=peaks) for t in select(["scaling"])]
    assert outcomes(rows) == {
        "scaling: time of ten times the rows": ("10.50", "met"),
        "scaling: memory of ten times the rows": ("12.00", "missed"),
    }


def test_a_headline_is_the_mean_of_all_its_rows_or_is_left_out():
    rows = [row(t, us=1.0, peers={"te": 4.0 ** (i % 2)}) for i, t in enumerate(select(["cast"]))]
    assert [(p.title, p.ours) for p in charts.headlines(rows)] == [("Casts", pytest.approx(2))]
    assert not list(charts.headlines(rows[1:]))


def test_the_chart_draws_te_rtc_and_the_fastest_peer():
    chart = ElementTree.fromstring(charts.copy_rates([row(select(["cast"])[0], of_copy=0.9)]))
    _, ours, peer = chart.iterfind("{*}rect")
    assert int(ours.get("width")) == 1.5 * int(peer.get("width"))
    assert "0.60 torch.compile" in list(chart.itertext())


def test_only_marked_parts_of_a_page_change(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("a\n<!-- t -->\nold\n<!-- /t -->\nb\n")
    assert marked.filled(page, {"t": "new"}) == "a\n<!-- t -->\n\nnew\n\n<!-- /t -->\nb\n"
    with pytest.raises(ValueError, match="needs the lines <!-- other -->"):
        marked.filled(page, {"other": "new"})
