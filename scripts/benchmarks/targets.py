"""The speed that the project holds itself to, judged from rows of the record."""

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from statistics import geometric_mean

from scripts.benchmarks.cases import (
    COMPATIBLE_LAYERS,
    FEW_GROUPS,
    FIRST_STEP,
    FLAX_STEP,
    LARGEST,
    LAYER,
    LLAMA,
    LONG_LAYER,
    PEER_TITLES,
    RAGGED_WIDTH,
    SHORT_LORA_STEP,
    Task,
    select,
)
from scripts.benchmarks.record import OURS, Row, absent_peers, fastest_peer, speedup, task_of

# The least geometric mean of the speed-ups, and the least share of the copy rate.
MEMORY_BOUND = {
    "cast": (1.1, 0.90),
    "activation": (1.3, 0.85),
    "norm": (1.15, 0.85),
    "softmax": (1.15, 0.85),
}
# A family and a peer, with the least geometric mean of each pass, or the least of any row.
ATTENTION_MEANS = (
    ("attention", "cudnn", {"fwd": 1.0, "bwd": 0.9}),
    ("attention_portable", "flash", {"fwd": 0.9, "bwd": 0.9}),
    ("attention_fp8", "cudnn", {"fwd": 1.5, "bwd": 1.25}),
)
ATTENTION_ROWS = (
    ("attention", "cudnn", 0.8),
    ("attention_window", "baseline", 4.0),
    ("attention_ragged", "baseline", 0.9),
    ("attention_sinks", "baseline", 0.971),  # costs 3%
    ("attention_softcap", "baseline", 0.834),  # costs 20%
    ("attention_deterministic", "baseline", 0.834),
    ("attention_decoding", "torch", 0.9),
)
# A row and one of its peers, with the least speed-up.
STEP_ROWS = (
    (Task("step", "llama_8b", "2x4096"), "compile", 1.65),
    (Task("step", "llama_8b", "2x4096"), "torchao", 1.2),
    (FLAX_STEP, "bf16", 1.35),
)
FROZEN_BYTES = {"fp8": 0.52, "nvfp4": 0.3}  # the most, with BF16's as 1
OVER_BF16 = (
    (Task("gemm_scaled", "block", "8192x8192x8192"), "bf16", 1.6),
    (Task("gemm_scaled", "mxfp8", "8192x8192x8192"), "bf16", 0.85),
    (Task("training", "layer_delayed", LAYER), "compile", 1.7),
    (Task("training", "layer_delayed", "1x2048x4096"), "compile", 1.4),
    (Task("training", "layer_delayed", "8x2048x1024"), "compile", 1.15),
    (Task("training", "linear_current", "4096x4096x4096"), "bf16", 1.3),
    (Task("training", "llama_current", LLAMA), "bf16", 1.35),
    (Task("attention_fp8", "layer", LONG_LAYER), "baseline", 1.1),
)
# A model of the host_layer family, with the most that a layer may cost, the eager peer's being 1.
HOST_LAYERS = (("linear", 1.2), ("transformer_layer", 0.5))
UNMEASURED = "not measured"
BOUNDS = {"at least": operator.ge, "at most": operator.le, "under": operator.lt}


@dataclass(frozen=True)
class Verdict:
    what: str
    target: str
    figure: str
    outcome: str  # "met", "missed", "incomplete" or UNMEASURED


def _against_all_peers(row: Row) -> float | None:
    return None if "failed_peers" in row else speedup(row)


def _over(peer: str) -> Callable[[Row], float | None]:
    def gain(row: Row) -> float | None:
        ran = peer in row["peers"] and peer not in row.get("failed_peers", ())
        return row["peers"][peer] / row["us"] if ran else None

    return gain


def _cost(peer: str) -> Callable[[Row], float | None]:
    return lambda row: row["us"] / row["peers"][peer] if peer in row["peers"] else None


def _memory(peer: str) -> Callable[[Row], float | None]:
    def ratio(row: Row) -> float | None:
        peaks = row.get("peak_mib", {})
        return peaks[OURS] / peaks[peer] if peer in peaks else None

    return ratio


def _over_every_peer(row: Row) -> float | None:
    return None if absent_peers(row) else speedup(row)


def _over_leanest(row: Row, peak_mib: int) -> float | None:
    peaks = [row["peak_mib"].get(peer) for peer in task_of(row).peers]
    return peak_mib / min(peaks) if all(peaks) else None


def _memory_over_leanest(row: Row) -> float | None:
    return _over_leanest(row, row["peak_mib"][OURS])


def _memory_without_logits(row: Row) -> float | None:
    return _over_leanest(row, row["no_logits"]["peak_mib"]) if "no_logits" in row else None


def _frozen_bytes(frozen: str) -> Callable[[Row], float | None]:
    return lambda row: row.get("frozen_bytes", {}).get(frozen)


def _not_frozen_over_every_peer(row: Row) -> float | None:
    return _over_every_peer(row | {"us": row["not_frozen"]["us"]}) if "not_frozen" in row else None


def _memory_over_fastest(row: Row) -> float | None:
    return None if absent_peers(row) else _memory(fastest_peer(row))(row)


def _of_dense(row: Row) -> float | None:
    return row["dense_us"] / row["us"] if "dense_us" in row else None


def _first_step(row: Row) -> float | None:
    seconds = row.get("first_step_s", {})
    return seconds["compile"] / seconds[OURS] if {OURS, "compile"} <= seconds.keys() else None


def _of_copy(row: Row) -> float | None:
    return row.get("of_copy")


def _ragged(row: Row) -> float | None:
    return row["ragged"]["of_aligned"] if "ragged" in row else None


def verdicts(rows: list[Row]) -> Iterator[Verdict]:
    """One for each target. Only the standard shapes count."""
    by_task = {task_of(row): row for row in rows}

    def judge(
        what: str,
        tasks: list[Task],
        measure: Callable[[Row], float | None],
        bound: str,
        limit: float,
        *,
        mean: bool = False,
    ) -> Iterator[Verdict]:
        figures = {t: f for t in tasks if t in by_task and (f := measure(by_task[t])) is not None}
        if not figures:
            if tasks:
                yield Verdict(what, f"{bound} {limit:g}", "", UNMEASURED)
            return
        worst = (min if bound == "at least" else max)(figures, key=figures.__getitem__)
        figure = geometric_mean(figures.values()) if mean else figures[worst]
        text = f"{figure:.3f}" + (
            "" if mean or len(tasks) == 1 else f" ({worst.case} {worst.shape})"
        )
        outcome = "met" if BOUNDS[bound](figure, limit) else "missed"
        if len(figures) < len(tasks):
            text += f", from {len(figures)} of {len(tasks)} rows"
            outcome = "incomplete" if mean or outcome == "met" else outcome
        yield Verdict(what, f"{bound} {limit:g}", text, outcome)

    def over(task: Task, peer: str, limit: float) -> Iterator[Verdict]:
        what = f"{task.family}: {task.case} {task.shape} over {PEER_TITLES[peer]}"
        return judge(what, [task], _over(peer), "at least", limit)

    moe, lora, decode = (select(["step"], [case]) for case in ("moe", "lora", "decode"))
    steps = [task for task in select(["step"]) if task not in (*moe, *lora, *decode, FLAX_STEP)]
    yield from judge(
        "step: mean speed-up, dense", steps, _over_every_peer, "at least", 1.3, mean=True
    )
    yield from judge("step: least speed-up, dense", steps, _over_every_peer, "at least", 1.1)
    for task, peer, limit in STEP_ROWS:
        yield from over(task, peer, limit)
    language = [task for task in steps if task.has_vocabulary]
    what = "step: peak memory with no logits over the leanest peer's"
    yield from judge(what, language, _memory_without_logits, "at most", 1)
    what = "step: speed-up of the first step over torch.compile"
    yield from judge(what, [FIRST_STEP], _first_step, "at least", 3)
    yield from judge("step: moe, speed-up", moe, _over_every_peer, "at least", 1.5)
    what = "step: moe, peak memory over the fastest peer's"
    yield from judge(what, moe, _memory_over_fastest, "at most", 1)
    yield from judge("step: lora, least speed-up", lora, _over_every_peer, "at least", 1.3)
    for frozen, limit in FROZEN_BYTES.items():
        what = f"step: lora, bytes of {frozen.upper()} weights over BF16's"
        yield from judge(what, lora, _frozen_bytes(frozen), "at most", limit)
    what = f"step: lora {SHORT_LORA_STEP.shape}, peak memory over the leanest's"
    yield from judge(what, [SHORT_LORA_STEP], _memory_over_leanest, "at most", 0.7)
    for weights, gain in ("frozen", _over_every_peer), ("not frozen", _not_frozen_over_every_peer):
        yield from judge(f"step: decode, least speed-up, {weights}", decode, gain, "at least", 1)
    for family, (mean, of_copy) in MEMORY_BOUND.items():
        tasks = select([family])
        largest = [task for task in tasks if task.shape == LARGEST]
        ragged = [task for task in tasks if task.ragged_shape]
        gain = _against_all_peers
        yield from judge(f"{family}: mean speed-up", tasks, gain, "at least", mean, mean=True)
        yield from judge(f"{family}: least speed-up", tasks, gain, "at least", 0.97)
        what = f"{family}: of the copy rate, {LARGEST}"
        yield from judge(what, largest, _of_copy, "at least", of_copy)
        yield from judge(f"{family}: ragged over aligned", ragged, _ragged, "at least", 0.5)
    odd = select(["widths"], shapes=[RAGGED_WIDTH])
    aligned = [task for task in select(["widths"]) if task not in odd]
    yield from judge("widths: of the copy rate, aligned", aligned, _of_copy, "at least", 0.80)
    yield from judge("widths: of the copy rate, ragged", odd, _of_copy, "at least", 0.50)
    casts = [task for task in select(["formats"]) if task.shape == LARGEST]
    yield from judge("formats: of the copy rate", casts, _of_copy, "at least", 0.85)
    rope = select(["model_ops"], ["rope", "rope_qk_norm", "rope_qk_norm_bwd"])
    yield from judge("model_ops: RoPE, of the copy rate", rope, _of_copy, "at least", 0.85)
    losses = select(["model_ops"], ["cross_entropy", "cross_entropy_bwd"])
    yield from judge("cross_entropy: of the copy rate", losses, _of_copy, "at least", 0.85)
    fused, what = select(["model_ops"], ["linear_cross_entropy"]), "linear_cross_entropy"
    yield from judge(f"{what}: over torch.compile", fused, _over("compile"), "at least", 1)
    yield from judge(f"{what}: peak memory over Liger's", fused, _memory("liger"), "at most", 1)
    adamw, host = (select(["model_ops"], [case]) for case in ("adamw", "adamw_host"))
    yield from judge("model_ops: adamw, of the copy rate", adamw, _of_copy, "at least", 0.85)
    yield from judge("model_ops: adamw, host cost over PyTorch's", host, _cost("torch"), "under", 1)
    yield from judge("gemm: least speed-up", select(["gemm"]), speedup, "at least", 0.98)
    grouped = select(["grouped"])
    for peer in "scaled", "scaled_fast":
        what = f"grouped: least speed-up over {PEER_TITLES[peer]}"
        yield from judge(what, grouped, _over(peer), "at least", 1)
    for peer, limit in ("scaled", 1.15), ("scaled_fast", 1.15), ("bf16", 1.55):
        what = f"grouped: mean speed-up over {PEER_TITLES[peer]}"
        yield from judge(what, grouped, _over(peer), "at least", limit, mean=True)
    few = select(["grouped"], shapes=[FEW_GROUPS])
    yield from judge(f"grouped: of the dense GEMM, {FEW_GROUPS}", few, _of_dense, "at least", 0.95)
    yield from judge("host: cost over `x * 2`", select(["host"]), _cost("torch"), "at most", 2)
    for case, limit in HOST_LAYERS:
        tasks = select(["host_layer"], [case, f"{case}_delayed"])
        yield from judge(
            f"host_layer: {case}, cost over BF16", tasks, _cost("bf16"), "at most", limit
        )
    compatible = select(["host_layer"], list(COMPATIBLE_LAYERS))
    what = "host_layer: the compatible layers' cost over ours"
    yield from judge(what, compatible, _cost("native"), "at most", 1.2)
    for what, growth in ("time", _cost("tenth")), ("memory", _memory("tenth")):
        title = f"scaling: {what} of ten times the rows"
        yield from judge(title, select(["scaling"]), growth, "at most", 11)
    for family, peer, limits in ATTENTION_MEANS:
        for prefix, limit in limits.items():
            tasks = [task for task in select([family]) if task.case.startswith(prefix)]
            what = f"{family}: mean speed-up over {PEER_TITLES[peer]}, {prefix}"
            yield from judge(what, tasks, _over(peer), "at least", limit, mean=True)
    for family, peer, limit in ATTENTION_ROWS:
        what = f"{family}: least speed-up over {PEER_TITLES[peer]}"
        yield from judge(what, select([family]), _over(peer), "at least", limit)
    for task, peer, limit in OVER_BF16:
        yield from over(task, peer, limit)
    layers = [t for t in select(["training"]) if t.model == "layer" and t.shape[:7] == "8x2048x"]
    what = "training: a layer's peak memory over BF16's, 16384 tokens"
    yield from judge(what, layers, _memory("compile"), "at most", 1)
    what = "token_counts: cost over the same steps again"
    yield from judge(what, select(["token_counts"]), _cost("again"), "at most", 1.15)
    for what, attention, limit in ("cold compile", False, 1), ("attention: cold compile", True, 10):
        tasks = [t for t, r in by_task.items() if "compile_s" in r and t.is_attention == attention]
        yield from judge(f"{what}, seconds", tasks, lambda r: r.get("compile_s"), "under", limit)
