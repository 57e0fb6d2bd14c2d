"""How the backward pass's work is cut and ordered, so that all SMs end together.

In a walk, a tile of keys meets every tile of queries that sees it, in each head of its group. Each
meeting is a step. Under a causal mask, a head's first walk is its longest.
"""

from dataclasses import dataclass

from te_rtc.core.plan import Argument
from te_rtc.core.spec import ceil_div
from te_rtc.ops.attention.schedule import Schedule

_LEAST_STEPS = 16  # of a walk that is worth cutting or moving
_STEPS_OF_A_PART = 3  # what it costs to load k and v once more, and to store and add the sums
_LEAST_QUEUES = 16  # heads in a section, among which a deterministic sum's waits are lost
_MOST_WIDENING = 8  # of a section that fits in L2, to give it that many
_MOST_RUN = 8  # tiles of keys that a head takes in one turn
_SMALL_TAIL = 1 / 8  # a walk that takes less than this share of the pass may as well come last
_NEARLY_ALL = 0.9  # of the places


@dataclass(frozen=True)
class Walks:
    schedule: Schedule
    places: int  # how many walks the GPU runs at a time

    def best_parts(self) -> int:
        """Into how many parts each group of heads is cut, as group_split.cuh describes.

        The pass lasts as long as its longest walk, or as one place's share of all the steps.
        """
        if self._longest < _LEAST_STEPS:
            return 1

        def steps(parts: int) -> float:
            extra = _STEPS_OF_A_PART * ceil_div(self._count * parts, self.places) * (parts > 1)
            return max(self._longest / parts, self._share) + extra

        return min((n for n in range(1, self._group + 1) if self._group % n == 0), key=steps)

    def argument(
        self, head_bytes: int, parts: int = 1, *, draws: bool, in_order: bool = False
    ) -> Argument:
        """The Schedule, if a walk reads and writes `head_bytes` for each query of each head.

        Sections that fit in L2 leave the last head's longest walk for the end. If that would keep
        the other SMs waiting, all heads go together, and each takes a run of tiles in its turn.

        Walks may also queue. Where they add to dq `in_order`, each one of a head starts most of a
        step after the last. If it is also only a step shorter, they all end together, and the SMs
        that they free must not all line up behind the same few heads. A section then gets more
        heads. If those would far outgrow L2, all go together: the walks of a run wait for each
        other too, but such long ones can afford it.

        Sequences that have lengths still go one after another, as the scheduler's table has them.
        """
        schedule, problem = self.schedule, self.schedule.problem
        heads, longest = problem.k.heads * parts, self._longest / parts
        section = schedule.section(problem.q, head_bytes * self._group / parts)
        if not self._is_triangle:
            return schedule.argument(heads, section, draws=draws)
        shortens_by = self._group / parts * schedule.key_tile / schedule.query_tile  # steps
        least = _LEAST_QUEUES if in_order and shortens_by < 2 else 1
        if section * _MOST_WIDENING >= least:
            section = max(section, least)
        tiles = ceil_div(problem.mean_length(problem.k), schedule.key_tile)
        fills_the_gpu = section * tiles >= _NEARLY_ALL * self.places
        is_long = longest >= max(_LEAST_STEPS, _SMALL_TAIL * self._share)
        if section >= least and (fills_the_gpu or not is_long):
            return schedule.argument(heads, section, draws=draws)
        run = min(max(tiles // 4, 1), _MOST_RUN) if section < heads * problem.sequences else 1
        return schedule.argument(heads, heads * problem.sequences, run, draws=draws)

    @property
    def _group(self) -> int:
        return self.schedule.problem.group

    @property
    def _count(self) -> int:
        return self.schedule.key_slots * self.schedule.problem.k.heads

    @property
    def _queries(self) -> int:
        """The most that see one tile of keys."""
        problem = self.schedule.problem
        queries, window = problem.mean_length(problem.q), problem.window
        return min(queries, self.schedule.key_tile + sum(window)) if min(window) >= 0 else queries

    @property
    def _is_triangle(self) -> bool:
        """Whether the walks shorten steadily, as under a causal mask with no narrower window."""
        problem = self.schedule.problem
        return problem.window[1] >= 0 and self._queries == problem.mean_length(problem.q)

    @property
    def _longest(self) -> int:
        """The steps of the longest walk, if its group is not cut."""
        return self._group * ceil_div(self._queries, self.schedule.query_tile)

    @property
    def _share(self) -> float:
        """The steps that each place would take if all were shared out evenly."""
        return self._count * self._longest / (2 if self._is_triangle else 1) / self.places
