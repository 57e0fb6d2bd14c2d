"""Train a small GPT under BF16 and under each recipe, and compare the losses.

With `--framework transformers` it is Hugging Face's Llama under its Trainer, with te_rtc's loss
and optimizer too. `--framework moe` trains a mixture of experts in the same way. `--fp8-attention`
trains on 1024 tokens at a time, with attention in FP8 too.

Every run has the same first weights and the same batches, and a process of its own. The exit
status is 1 if a run failed, or if its loss is over 1% from that of BF16 (3% in NVFP4).
The losses go into the benchmark record, from which `scripts/bench.py --docs` makes their table.
"""

import argparse
import math
import sys
import time
from functools import partial
from pathlib import Path

from scripts.benchmarks import record
from scripts.convergence import corpus, report
from scripts.convergence.worker import work
from scripts.yardstick.isolation import Failure, isolated

RECIPES = (
    "DelayedScaling",
    "Float8CurrentScaling",
    "Float8RowwiseScaling",
    "Float8BlockScaling",
    "MXFP8BlockScaling",
    "NVFP4BlockScaling",
)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m scripts.convergence", description=__doc__)
    add = parser.add_argument
    add("--framework", choices=report.MODELS, default="torch", help="default: torch")
    add("--tiny", action="store_true", help="a few steps of a tiny model, on the CPU")
    add("--fp8-attention", action="store_true", help="only with --framework torch")
    add("--recipes", nargs="+", choices=RECIPES, default=RECIPES, help="default: all")
    add("--timeout", type=float, default=180, help="seconds for all the runs (default: 180)")
    add(
        "--output",
        type=Path,
        help="the record to update after every run (default: docs/benchmarks.json, or none with "
        "--tiny)",
    )
    args = parser.parse_args()
    output = args.output or (None if args.tiny else record.PATH)
    if args.tiny and output and output.resolve() == record.PATH:
        parser.error("--tiny is no measurement; name another --output than docs/benchmarks.json")
    full, recipes = corpus.FULL, args.recipes
    if args.fp8_attention:
        if args.framework != "torch":
            parser.error(f"--fp8-attention needs --framework torch, not {args.framework}")
        full, recipes = corpus.LONG, [name + report.WITH_ATTENTION for name in recipes]
    size, device = (corpus.TINY, "cpu") if args.tiny else (full, "cuda")

    from te_rtc.runtime import devices

    if device == "cuda" and not devices.count():
        sys.exit("The full size needs an NVIDIA GPU, and there is none. Try --tiny.")
    gpu = "CPU" if args.tiny else devices.get(0).name
    if output:
        output.parent.mkdir(parents=True, exist_ok=True)
    print(f"{size}, on {gpu}", flush=True)
    start, names, losses = time.monotonic(), (report.BASELINE, *recipes), {}
    runs = {run: partial(work, args.framework, run, size, device) for run in names}
    for event in isolated(runs, args.timeout):
        if isinstance(event, Failure):
            print(f"FAILED {event.name}: {event.reason}", flush=True)
        else:
            losses[event.name] = event.value
            seconds = time.monotonic() - start
            print(f"{event.name}: {event.value:.4f}, after {seconds:.0f} s", flush=True)
            if output:
                report.keep(output, args.framework, f"{size.batch}x{size.context}", gpu, losses)
    return report.conclude(dict.fromkeys(names, math.nan) | losses)


if __name__ == "__main__":
    sys.exit(main())
