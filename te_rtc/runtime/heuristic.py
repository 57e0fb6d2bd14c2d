"""The algorithms that cuBLASLt proposes for a problem, less those with known faults."""

import ctypes
from functools import cache
from typing import Any, NamedTuple, TypeAlias

from te_rtc.core.gpu import Gpu
from te_rtc.core.libraries import CublasFault
from te_rtc.core.matmul import Problem
from te_rtc.core.spec import VECTOR_BYTES, round_up
from te_rtc.runtime.matmul_descriptors import Layouts, Operation, set_attribute

Algorithm: TypeAlias = "ctypes.Array[ctypes.c_uint64]"  # a cublasLtMatmulAlgo_t
ALGORITHM = ctypes.c_uint64 * 8

_CANDIDATES = 12
_REFUSALS = 7, 8, 15  # CUBLAS_STATUS_INVALID_VALUE, _ARCH_MISMATCH and _NOT_SUPPORTED
_FAULTY_ID = 66
# The values of k in a stage, by cublasLtMatmulStages_t.
_STAGE_DEPTHS = {
    **{1 + i: 16 << i // 6 for i in range(24)},  # 16x1 to 128x6
    **{32 + i: 8 << i for i in range(6)},  # 8xAUTO to 256xAUTO
}
_LEAST_DEPTH, _MOST_DEPTH = 8, 256


class _Result(ctypes.Structure):
    """A cublasLtMatmulHeuristicResult_t."""

    _fields_ = (
        ("algorithm", ALGORITHM),
        ("workspace_bytes", ctypes.c_size_t),
        ("status", ctypes.c_int),
        ("waves", ctypes.c_float),
        ("reserved", ctypes.c_int * 4),
    )


class Config(NamedTuple):
    id: int
    splits: int  # of k
    stages: int  # a cublasLtMatmulStages_t


def config_of(api: Any, algorithm: Algorithm) -> Config:
    name, value, written = api.MatmulAlgoConfigAttribute, ctypes.c_int32(), ctypes.c_size_t()
    answer = ctypes.addressof(value), ctypes.sizeof(value), ctypes.addressof(written)

    def read(attribute: int) -> int:
        api.matmul_algo_config_get_attribute(ctypes.addressof(algorithm), attribute, *answer)
        return value.value

    return Config(read(name.ID), read(name.SPLITK_NUM), read(name.STAGES_ID))


def sound_splits(k: int, config: Config) -> int:
    """The algorithm's own number of splits if that sums all of k, else the largest fewer that does.

    The remainder of k / splits is lost when the quotient is a whole number of stages. Every stage
    is a multiple of 8 deep, so the test holds even for stages that are not known here.
    """
    depth = _STAGE_DEPTHS.get(config.stages, _MOST_DEPTH)

    def loses_remainder(splits: int) -> bool:
        return k % splits > 0 and k // splits % _LEAST_DEPTH == 0

    def leaves_a_split_empty(splits: int) -> bool:
        return round_up(k // splits, depth) * (splits - 1) >= k

    if config.splits < 2 or not loses_remainder(config.splits):
        return config.splits
    fewer = range(config.splits - 1, 0, -1)
    return next(n for n in fewer if not loses_remainder(n) and not leaves_a_split_empty(n))


@cache  # there are only a few alignments and sizes of workspace
def _preference(api: Any, workspace_bytes: int, a_align: int, b_align: int) -> int:
    name, preference = api.MatmulPreferenceAttribute, api.matmul_preference_create()
    wishes = {
        name.MAX_WORKSPACE_BYTES: ctypes.c_uint64(workspace_bytes),
        # The other schemes would round the parts of a split sum to the result's type.
        name.REDUCTION_SCHEME_MASK: ctypes.c_uint32(api.ReductionScheme.COMPUTE_TYPE),
        name.MIN_ALIGNMENT_A_BYTES: ctypes.c_uint32(b_align),
        name.MIN_ALIGNMENT_B_BYTES: ctypes.c_uint32(a_align),
        name.MIN_ALIGNMENT_C_BYTES: ctypes.c_uint32(VECTOR_BYTES),
        name.MIN_ALIGNMENT_D_BYTES: ctypes.c_uint32(VECTOR_BYTES),
    }
    for attribute, value in wishes.items():
        set_attribute(api.matmul_preference_set_attribute, preference, attribute, value)
    return int(preference)


class Heuristic:
    """`gpu` is the hardware, with the library's version. The handle's context must be current."""

    def __init__(self, api: Any, handle: int, gpu: Gpu, problem: Problem) -> None:
        self._api, self._handle, self.gpu, self.problem = api, handle, gpu, problem
        self.layouts = Layouts(api, problem)
        self._spare: list[Operation] = []

    def take_operation(self) -> Operation:
        """A descriptor of the caller's own: the one that a query has left, if there is one."""
        try:
            return self._spare.pop()
        except IndexError:
            return Operation(self._api, self.problem)

    def first(self) -> "Algorithm | None":
        """cuBLASLt's best algorithm that is free of known faults, or None if it has none."""
        proposed = self._propose(1)
        if not proposed:
            return None
        return self.mended(proposed[0]) or next(iter(self.candidates()), None)

    def candidates(self) -> list[Algorithm]:
        """The likeliest first."""
        return [sound for each in self._propose(_CANDIDATES) if (sound := self.mended(each))]

    def mended(self, algorithm: Algorithm) -> "Algorithm | None":
        """The algorithm, changed in place if that rids it of a known fault. None if it cannot."""
        api, problem = self._api, self.problem
        config = config_of(api, algorithm)
        if config.id != _FAULTY_ID:
            return algorithm
        if problem.longest_pitch_bytes >= 1 << 31 and self.gpu.suffers(CublasFault.LONG_PITCH):
            return None
        splits = sound_splits(problem.k, config)
        if splits == config.splits or not self.gpu.suffers(CublasFault.SPLIT_K):
            return algorithm
        name, setter = api.MatmulAlgoConfigAttribute, api.matmul_algo_config_set_attribute
        address, result = ctypes.addressof(algorithm), _Result()
        set_attribute(setter, address, name.SPLITK_NUM, ctypes.c_int32(splits))
        if splits == 1:
            no_reduction = ctypes.c_uint32(api.ReductionScheme.NONE)
            set_attribute(setter, address, name.REDUCTION_SCHEME, no_reduction)
        runs = self._ask(api.matmul_algo_check, address, ctypes.addressof(result))
        return algorithm if runs and result.workspace_bytes <= problem.workspace_bytes else None

    def _propose(self, most: int) -> list[Algorithm]:
        api, problem = self._api, self.problem
        preference = _preference(api, problem.workspace_bytes, problem.a.align, problem.b.align)
        results, count = (_Result * most)(), ctypes.c_int(0)
        answer = ctypes.addressof(results), ctypes.addressof(count)
        if not self._ask(api.matmul_algo_get_heuristic, preference, most, *answer):
            return []
        return [result.algorithm for result in results[: count.value] if not result.status]

    def _ask(self, query: Any, *rest: int) -> bool:
        """Runs a query about the problem. Returns False if the library refuses the problem."""
        operation, layouts = self.take_operation(), self.layouts
        try:
            query(self._handle, operation.handle, layouts.b, layouts.a, layouts.c, layouts.d, *rest)
        except self._api.cuBLASLtError as error:
            if error.status not in _REFUSALS:
                raise
            return False
        finally:
            self._spare.append(operation)
        return True
