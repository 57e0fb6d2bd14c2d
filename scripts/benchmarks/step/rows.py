"""From what the workers have reported so far to a row of the record."""

from dataclasses import dataclass, field
from math import prod

from scripts.benchmarks.cases import Task, extents
from scripts.benchmarks.record import OURS, Row
from scripts.benchmarks.step import kinds
from scripts.benchmarks.step.ways import (
    NO_LOGITS,
    NOT_FROZEN,
    NVFP4,
    FirstStep,
    Profiled,
    Run,
    Timed,
    runs,
)

OUR_OTHER_WAYS = {NO_LOGITS: "no_logits", NVFP4: "nvfp4", NOT_FROZEN: "not_frozen"}  # keys of Row


@dataclass
class Findings:
    peers: list[str]  # those that were started
    timed: dict[Run, Timed] = field(default_factory=dict)
    profiled: dict[Run, Profiled] = field(default_factory=dict)
    first_steps: dict[Run, FirstStep] = field(default_factory=dict)

    def add(self, finding: Timed | Profiled | FirstStep) -> None:
        by_type = {Timed: self.timed, Profiled: self.profiled, FirstStep: self.first_steps}
        by_type[type(finding)][finding.run] = finding

    def row(self, task: Task) -> Row | None:
        """None until te_rtc has run. A peer counts as failed until each of its ways has run."""
        if (ours := self.timed.get(Run(task, OURS))) is None:
            return None
        row = Row(
            family=task.family,
            case=task.case,
            shape=task.shape,
            gpu=ours.gpu,
            us=round(ours.us, 2),
            peers={},
            software=ours.software,
            tokens_per_s=round(1e6 * prod(extents(task.shape)) / ours.us),
            peak_mib={OURS: ours.peak_mib},
        )
        for peer in task.peers:
            if peer in self.peers:
                self._add_peer(row, peer, runs(task, peer))
        for each in filter(None, map(self.timed.get, runs(task, OURS))):
            if key := OUR_OTHER_WAYS.get(each.run.way):
                row[key] = {"us": round(each.us, 2), "peak_mib": each.peak_mib}
            if each.frozen_bytes:
                row.setdefault("frozen_bytes", {})[each.run.frozen] = round(each.frozen_bytes, 4)
        if profile := self.profiled.get(ours.run):
            row["busy"] = round(profile.busy, 3)
            if task.is_training_step:
                row["kernel_shares"] = kinds.shares(profile.times)
        for run, first in self.first_steps.items():
            if run.task == task:
                row.setdefault("first_step_s", {})[run.side] = round(first.seconds, 2)
        return row

    def _add_peer(self, row: Row, peer: str, ways: list[Run]) -> None:
        """It gets the time of its fastest way, and the memory of its leanest."""
        done = [self.timed[run] for run in ways if run in self.timed]
        if len(done) < len(ways):
            row.setdefault("failed_peers", []).append(peer)
        if fastest := min(done, key=lambda each: each.us, default=None):
            row["peers"][peer] = round(fastest.us, 2)
            if fastest.run.way:
                row.setdefault("fastest_ways", {})[peer] = fastest.run.way
        if peaks := [each.peak_mib for each in done if each.peak_mib is not None]:
            row["peak_mib"][peer] = min(peaks)
