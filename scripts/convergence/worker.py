"""One run's process. It is apart from `__main__`, which a spawned process does not import."""

import os
from importlib import import_module

from scripts.convergence.corpus import Size
from scripts.yardstick.isolation import Steps


def work(framework: str, run: str, size: Size, device: str, steps: Steps) -> None:
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # the runs are the parallelism
    gpt = import_module(f"scripts.convergence.{framework}_gpt")
    steps.record(run, gpt.train(run, size, device))
