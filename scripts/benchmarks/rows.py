"""From the times of a task's sides to its row of the record."""

import torch

from scripts.benchmarks.cases import Task
from scripts.benchmarks.record import OURS, Row
from scripts.yardstick.isolation import Steps


def new_row(task: Task, times: dict[str, float], peers: list[str], steps: Steps) -> Row | None:
    """None if te_rtc did not run."""
    theirs = {peer: round(times[peer], 2) for peer in peers if peer in times}
    if OURS not in times:
        if theirs:
            print(f"{task}: only peers ran, in microseconds: {theirs}")
        return None
    row = Row(
        family=task.family,
        case=task.case,
        shape=task.shape,
        gpu=torch.cuda.get_device_name(),
        us=round(times[OURS], 2),
        peers=theirs,
        software=f"PyTorch {torch.__version__}",
    )
    if failed := [peer for peer in peers if f"{task}: {peer}" in steps.failed]:
        row["failed_peers"] = failed
    return row
