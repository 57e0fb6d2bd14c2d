"""Times attention's candidate tunings beside a peer, at the benchmark's shapes.

The winners go first among the candidates of te_rtc/ops/attention/tuning.py.
"""

import argparse
import json
import multiprocessing
import os
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, replace
from itertools import product, repeat
from typing import Any

from scripts.benchmarks.cases import FAMILIES, Task, extents, select
from scripts.tuning import space
from te_rtc.core.gpu import ARCHITECTURES, Gpu
from te_rtc.core.plan import Plan
from te_rtc.interop.kind import Call
from te_rtc.ops.attention.tuning import Tuning
from te_rtc.runtime import devices

_ROUNDS = 4


def _candidates(start: Tuning, forward: bool, hopper: bool) -> Iterator[Tuning]:
    if forward and hopper:
        tiles = (128, 128), (128, 192), (192, 64), (192, 128), (192, 192)
        for (queries, keys), keeps in product(tiles, (False, True)):
            shaped = replace(start, query_tile=queries, key_tile=keys, warps=queries // 16)
            shaped = replace(shaped, registers=240 if queries == 128 else 160, keeps_queries=keeps)
            yield replace(shaped, stages=2, outer_stages=1 if keeps or keys > 128 else 2)
        yield replace(start, takes_turns=not start.takes_turns)
        yield from (replace(start, stages=n, outer_stages=m) for n, m in ((3, 1), (4, 2)))
    elif hopper:
        yield from (replace(start, stages=n, outer_stages=m) for n, m in product((2, 3), (2, 3)))
    elif forward:
        for queries, keys, warps in product((64, 128, 256), (32, 64, 128), (4, 8)):
            if queries // warps in (16, 32):
                yield replace(start, query_tile=queries, key_tile=keys, warps=warps)
    else:
        for queries, keys, stages in product((32, 64, 128), (64, 128), (1, 2)):
            yield replace(start, query_tile=queries, key_tile=keys, warps=keys // 16, stages=stages)


def _plans(gpu: Gpu, task: Task, call: Call, changes: list[dict[str, Any]]) -> dict[Tuning, Plan]:
    """Those that fit, from the current choice on."""
    start, hopper = space.default_of(gpu, call), task.family == "attention"
    asked = [replace(start, **each) for each in changes]
    tunings = start, *(asked or _candidates(start, task.case.startswith("fwd"), hopper))
    plans = {tuning: space.plan_with(gpu, call, tuning) for tuning in tunings}
    return {
        tuning: plan
        for tuning, plan in plans.items()
        if all(getattr(step, "shared_bytes", 0) <= gpu.shared_bytes for step in plan.steps)
    }


def _is_usable(plan: Plan, gpu: Gpu) -> bool:
    return all(space.is_usable(kernel, gpu) for kernel in plan.kernels)


def _time(task: Task, call: Call, plans: dict[Tuning, Plan]) -> None:
    import torch

    import te_rtc as te
    from scripts.benchmarks.attention import PEERS
    from scripts.yardstick.inputs import Inputs
    from scripts.yardstick.timing import gpu_microseconds, record_calls
    from te_rtc.runtime.executable import Executable

    data, peer = Inputs(task.shape), FAMILIES[task.family].peers[0]
    q, k, v, do = data.heads
    o, saved = te.attention(q, k, v, causal="top_left" if "causal" in task.case else None)
    given = {"q": q, "k": k, "v": v, "do": do, "o": o, "lse": saved.lse}

    def launcher(plan: Plan) -> Any:
        buffers = {name: given[name] for name in call.args}
        for name, spec in {**call.fresh, **plan.scratch}.items():
            buffers[name] = torch.empty(spec.nbytes, dtype=torch.uint8, device="cuda")
        execute = Executable(plan, 0, list(buffers))
        return lambda: execute(
            [x.data_ptr() for x in buffers.values()], torch.cuda.current_stream().cuda_stream
        )

    start = asdict(next(iter(plans)))
    sides = {peer: PEERS[peer](task.case, data)}
    for tuning, plan in plans.items():
        changes = (f"{knob}={v}" for knob, v in asdict(tuning).items() if v != start[knob])
        sides[" ".join(changes) or "current"] = launcher(plan)
    repeats = max(2, 8192 // extents(task.shape)[1])
    recordings = {name: record_calls([side] * repeats) for name, side in sides.items() if side}
    print(task)
    for name, us in sorted(gpu_microseconds(recordings, _ROUNDS).items(), key=lambda row: row[1]):
        print(f"  {task.flops / us / 1e6:4.0f} TFLOP/s  {name}")


def knobs(text: str) -> dict[str, Any]:
    pairs = (pair.split("=") for pair in text.split(","))
    return {knob: json.loads(value.lower()) for knob, value in pairs}


def main() -> None:
    families = "attention", "attention_portable"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--family", nargs="+", choices=families, default=families)
    parser.add_argument("--cases", nargs="+", choices=FAMILIES["attention"].cases)
    parser.add_argument("--shapes", nargs="+")
    parser.add_argument(
        "--changes", nargs="+", type=knobs, default=[], help="such as stages=3,warps=8"
    )
    parser.add_argument("--compile-only", action="store_true", help="fill the cache; needs no GPU")
    args = parser.parse_args()

    own = ARCHITECTURES[90] if args.compile_only else devices.get(0).gpu
    workers = min(7, os.cpu_count() or 1)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        for task in select(args.family, args.cases, args.shapes):
            capability = FAMILIES[task.family].capability
            gpu = (
                replace(ARCHITECTURES[capability], sms=own.sms, forced=True) if capability else own
            )
            call = space.call_of(task.case, task.shape)
            plans = _plans(gpu, task, call, args.changes)
            usable = pool.map(_is_usable, plans.values(), repeat(gpu))
            plans = {t: plan for (t, plan), fits in zip(plans.items(), usable, strict=True) if fits}
            if args.compile_only:
                print(task, *plans, sep="\n  ")
            else:
                _time(task, call, plans)


if __name__ == "__main__":
    main()
