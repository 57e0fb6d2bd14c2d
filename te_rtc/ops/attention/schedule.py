"""How the sequences of a problem are cut into tiles: the host's side of scheduler.cuh."""

from dataclasses import dataclass

from te_rtc.core.dtypes import int32
from te_rtc.core.kernel import Kernel
from te_rtc.core.plan import COUNTER, Argument, Launch, Plan, i32
from te_rtc.core.pointer import Pointer
from te_rtc.core.spec import Spec, ceil_div, pointer_to
from te_rtc.ops.attention.config import SequencesConfig
from te_rtc.ops.attention.problem import Heads, Problem

_TABLE = Pointer("sequence_table")
_SEQUENCE_WORDS = 6
_CACHED_BYTES = 24 << 20  # of L2, for data that every SM reads


@dataclass(frozen=True)
class Schedule:
    problem: Problem
    query_tile: int
    key_tile: int

    @property
    def padded(self) -> bool:
        return bool(self.problem.inputs.cu_seqlens_q or self.problem.inputs.cu_seqlens_kv)

    @property
    def query_slots(self) -> int:
        """The most tiles that one head can have, whatever the lengths."""
        return self._slots(self.problem.q, self.query_tile)

    @property
    def key_slots(self) -> int:
        return self._slots(self.problem.k, self.key_tile)

    def _slots(self, side: Heads, tile: int) -> int:
        if side.ragged:
            return side.tokens // tile + self.problem.sequences
        return self.problem.sequences * ceil_div(side.tokens, tile)

    def section(self, side: Heads, token_bytes: float) -> int:
        """How many heads fit in L2, if each reads `token_bytes` for every token of `side`."""
        fitting = _CACHED_BYTES / max(self.problem.mean_length(side) * token_bytes, 1)
        heads = 1
        while 2 * heads <= fitting:  # a power of two mostly divides the heads
            heads *= 2
        return heads

    def argument(self, heads: int, section: int, run: int = 1, *, draws: bool = False) -> Argument:
        problem = self.problem
        sizes = problem.sequences, problem.q.tokens, problem.k.tokens, heads, max(section, 1), run
        return _TABLE if self.padded else None, COUNTER if draws else None, *map(i32, sizes)

    def plan(self) -> Plan:
        """Fills the table of sequences, if they need one."""
        if not self.padded:
            return Plan()
        problem, config = self.problem, SequencesConfig()
        inputs = problem.inputs
        sides = (
            (problem.q, inputs.cu_seqlens_q, inputs.offsets_q, self.query_tile),
            (problem.k, inputs.cu_seqlens_kv, inputs.offsets_kv, self.key_tile),
        )
        lengths = tuple(
            (
                pointer_to(sums),
                pointer_to(offsets),
                *map(i32, (side.tokens, side.shape[0] * side.tokens, tile, side.ragged)),
            )
            for side, sums, offsets, tile in sides
        )
        launch = Launch(
            Kernel("attention/sequences.cu", "attention_sequences", config),
            blocks=len(sides),
            threads=config.threads,
            args=(*lengths, _TABLE, i32(problem.sequences)),
            shared_bytes=config.threads * int32.size,
        )
        table = Spec((problem.sequences + 1, _SEQUENCE_WORDS), int32)
        return Plan((launch,), {_TABLE.buffer: table})
