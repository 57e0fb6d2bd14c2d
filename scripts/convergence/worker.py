"""One run's process. It is apart from `__main__`, which a spawned process does not import."""

import os

from scripts.convergence.corpus import Size
from scripts.yardstick.isolation import Steps


def work(run: str, size: Size, device: str, steps: Steps) -> None:
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # the runs are the parallelism
    from scripts.convergence.torch_gpt import train

    steps.record(run, train(run, size, device))
