"""Times every open choice of te_rtc/ops/grouped/tuning.py in one run, at real models' shapes.

A row has the first variant's time, and each other's speed-up over it, with even and with skewed
groups. `torch` is PyTorch's grouped GEMM, and `cuBLASLt` is a dense layer's GEMM and cast. Every
variant must give the first one's results, and a plain GEMM's error against float32 is printed.
The run ends with each variant's geometric mean over the shapes.
"""

import argparse
import faulthandler
import multiprocessing
import os
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import numpy as np

import te_rtc as te
from scripts.tuning.attention import knobs
from scripts.tuning.grouped_tasks import ACTIVATED, CASES, Task, by_cublaslt, tasks
from scripts.tuning.grouped_variants import Variant, fault_of, plans_of
from scripts.yardstick.turns import MAX_WORKERS
from te_rtc.core.gpu import ARCHITECTURES, Gpu
from te_rtc.runtime import devices

_ROUNDS, _REPEATS = 4, 2
_HUNG_SECONDS = 20

Ready = tuple[Task, dict[str, Variant]]


def compiled(gpu: Gpu, chosen: list[Task], more: dict[str, Variant]) -> Iterator[Ready]:
    """Each task with its usable variants, as soon as they are ready. The rest go on compiling."""
    plans = {task: plans_of(gpu, task, more) for task in chosen}
    workers = max(1, min(MAX_WORKERS, len(os.sched_getaffinity(0))) - 1)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        faults = {}
        for task, own in plans.items():
            others = [call.plan(gpu) for call in task.calls()[:-1]]
            for plan in *(plan for _, plan in own.values()), *others:
                for kernel in set(plan.kernels) - faults.keys():
                    faults[kernel] = pool.submit(fault_of, kernel, gpu)
        print(f"{len(faults)} kernels on {workers} processes", flush=True)
        for task, own in plans.items():
            usable = {}
            for name, (variant, plan) in own.items():
                if fault := next(filter(None, (faults[k].result() for k in plan.kernels)), None):
                    print(*task, f"leaves out {name}: {fault}")
                else:
                    usable[name] = variant
            yield task, usable


def _peer(task: Task, arguments: dict[str, Any]) -> dict[str, Callable[[], Any]]:
    """PyTorch's GEMM has no block scales on Hopper."""
    import torch

    if task.case in ACTIVATED or task.scaling == "block":
        return {"cuBLASLt": partial(by_cublaslt, **arguments)} if task.is_dense else {}
    a, b, offsets = (arguments[name] for name in ("a", "b", "offsets"))
    if task.scaling == "bf16":
        a, b = a.T if task.case == "wgrad" else a, b.mT if task.case == "fwd" else b
        return {"torch": partial(torch._grouped_mm, a, b, offs=offsets)}
    a, b = (x.colwise_data if x.data is None else x.data for x in (a, b))
    b = (b.transpose(0, 1).contiguous() if task.case == "dgrad" else b).mT
    groups, m, n = len(offsets), len(a), b.shape[-1]
    shapes = ((groups * m,), (groups * n,)) if task.case == "wgrad" else ((m,), (groups, n))
    scales = (torch.ones(shape, device=a.device) for shape in shapes)
    options = {"offs": offsets, "out_dtype": torch.bfloat16, "use_fast_accum": True}
    return {"torch": partial(torch._scaled_grouped_mm, a, b, *scales, **options)}


def error_of(task: Task, a: Any, b: Any, ends: Any, d: Any) -> float:
    """In the largest group, against a float32 GEMM of the same values."""
    a, b = (te.dequantize(x) if isinstance(x, te.Quantized) else x for x in (a, b))
    sizes = np.diff(ends, prepend=0)
    group = int(sizes.argmax())
    own = slice(int(ends[group] - sizes[group]), int(ends[group]))
    if task.case == "wgrad":
        exact, d = a[own].float().T @ b[own].float(), d[group]
    else:
        exact, d = a[own].float() @ (b.mT if task.case == "fwd" else b)[group].float(), d[own]
    return float((d - exact).norm() / exact.norm())


def same(x: Any, y: Any) -> bool:
    """To the bit, but for float32: the weights' gradient is summed in another order when fused."""
    import torch

    if isinstance(x, te.Quantized):
        x, y = ((q.data, q.scale_inv, q.colwise_data, q.colwise_scale_inv) for q in (x, y))
    if isinstance(x, tuple):
        return all(map(same, x, y))
    if x is None or x.dtype != torch.float32:
        return x is y or torch.equal(x.view(torch.uint8), y.view(torch.uint8))
    return bool((x - y).abs().max() <= 1e-4 * x.abs().max())


def measure(task: Task, variants: dict[str, Variant]) -> Iterator[tuple[dict[str, float], str]]:
    """Microseconds and a note, with even and then with skewed groups."""
    import torch

    from scripts.yardstick import inputs, timing

    def array(dtype: str, *shape: int) -> Any:
        return torch.randn(shape, dtype=getattr(torch, dtype), device=inputs.DEVICE)

    offsets = torch.from_numpy(task.ends(False)).to(inputs.DEVICE)
    arguments, recordings = task.arguments(array, offsets), {}
    for name, variant in variants.items():
        with variant.applied():
            recordings[name] = timing.record_calls([partial(task.function, **arguments)] * _REPEATS)
    for name, peer in _peer(task, arguments).items():
        try:
            recordings[name] = timing.record_calls([peer] * _REPEATS)
        except RuntimeError as refusal:
            print(f"{name} refuses: {str(refusal).splitlines()[0]}")
    for skewed in (False,) if task.is_dense else (False, True):
        offsets.copy_(torch.from_numpy(ends := task.ends(skewed)))  # the graphs read them
        times = timing.gpu_microseconds(recordings, _ROUNDS)
        first, *others = (recordings[name].outputs[-1] for name in variants)
        names = list(variants)[1:]
        notes = [
            f"WRONG {name}" for name, x in zip(names, others, strict=True) if not same(first, x)
        ]
        if task.case in CASES:
            notes.append(f"error {error_of(task, arguments['a'], arguments['b'], ends, first):.0e}")
        yield times, " ".join(["skewed"] * skewed + notes)


def watched(ready: Iterator[Ready]) -> Iterator[Ready]:
    """Ends the process if a task hangs. The first also pays for starting PyTorch."""
    for i, each in enumerate(ready):
        faulthandler.dump_traceback_later(_HUNG_SECONDS * (1 if i else 3), exit=True)
        yield each
        faulthandler.cancel_dump_traceback_later()


def _listed(speedups: dict[str, float]) -> str:
    """The best first."""
    return ", ".join(
        f"{name} {speedups[name]:.2f}"
        for name in sorted(speedups, key=speedups.__getitem__, reverse=True)
    )


def run(ready: Iterator[Ready]) -> bool:
    """Whether all results agreed."""
    kinds: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    agreed = True
    for task, variants in ready:
        print(*task, flush=True)
        for times, note in measure(task, variants):
            (base, us), *_ = times.items()
            speedups = {name: us / each for name, each in times.items() if name != base}
            print(
                f"  {base} {us:.0f} us, {task.flops / us / 1e6:.0f} TFLOP/s; {_listed(speedups)}",
                note,
            )
            for name, speedup in speedups.items():
                kinds[f"{'dense ' * task.is_dense}{task.case} {task.scaling}"][name].append(speedup)
            agreed &= "WRONG" not in note
    for kind, lists in kinds.items():
        print(
            f"{kind}:", _listed({n: statistics.geometric_mean(each) for n, each in lists.items()})
        )
    return agreed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in Task._fields:
        choices = sorted({getattr(task, name) for task in tasks()})
        parser.add_argument(f"--{name}s", nargs="+", choices=choices, default=choices)
    parser.add_argument(
        "--changes", nargs="+", default=[], help="further variants, such as stages=3,sink_panels=4"
    )
    parser.add_argument("--compile-only", action="store_true", help="fill the cache; needs no GPU")
    args, start = parser.parse_args(), time.perf_counter()

    gpu = ARCHITECTURES[90] if args.compile_only else devices.get(0).gpu
    if gpu.capability != 90:
        parser.error(f"the GPU has compute capability {gpu.capability}; these choices are for 90")
    wanted = args.cases, args.shapes, args.scalings
    chosen = [task for task in tasks() if all(map(list.__contains__, wanted, task))]
    ready = compiled(gpu, chosen, {text: Variant(knobs(text)) for text in args.changes})
    if args.compile_only:
        for task, variants in ready:
            print(*task, ", ".join(variants))
    elif not run(watched(ready)):
        sys.exit("some variants gave other results")
    print(f"{time.perf_counter() - start:.0f} s")


if __name__ == "__main__":
    main()
