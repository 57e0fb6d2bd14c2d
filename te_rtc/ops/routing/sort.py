"""A stable sort of the tokens' slots by expert, on the device."""

from dataclasses import dataclass
from typing import Generic, NamedTuple

import numpy as np

from te_rtc.core.dtypes import int32
from te_rtc.core.gpu import Gpu
from te_rtc.core.kernel import CudaType, Kernel
from te_rtc.core.operator import Operator
from te_rtc.core.plan import Launch, Plan, Zero, i32
from te_rtc.core.pointer import Pointer
from te_rtc.core.quantizers import Array
from te_rtc.core.record import T
from te_rtc.core.size import Size
from te_rtc.core.spec import (
    VECTOR_BYTES,
    Buffer,
    HostArray,
    Spec,
    ceil_div,
    require_dtype,
    round_up,
)
from te_rtc.interop.dispatch import call
from te_rtc.ops.grouped.operator import MAX_EXTENT
from te_rtc.ops.loss.criterion import TARGET_TYPES
from te_rtc.ops.matrix import as_matrix, axes_argument

MAX_EXPERTS = 4096  # whose starts a block keeps in shared memory


class Routing(NamedTuple, Generic[T]):
    """Int32 arrays, with -1 for a slot that has no expert, and for a row that has no slot.

    There is a row for every slot, and up to 15 more, so that the grouped GEMM can read their
    transpose in FP8 where it lies. Those with no slot come last.
    """

    ends: T  # of each expert's rows
    rows: T  # of each slot, in the shape of the index
    slots: T  # of each row, counted through all tokens
    tokens: T  # of each row


def sort_slots(top_k_index: Array, experts: int) -> Routing:
    """Sorts int32 or int64 expert ids [..., k]. An id outside [0, experts) means no expert."""
    return call(SortSlots, (experts,), SortArgs(top_k_index))


class SortArgs(NamedTuple, Generic[T]):
    top_k_index: T


@dataclass(frozen=True)
class SortConfig:
    """Cfg of cuda_src/routing/sort.cu."""

    id: CudaType
    rank: int
    threads: int = 256


@dataclass(frozen=True)
class SortSlots(Operator[SortArgs, Routing]):
    experts: int

    def __post_init__(self) -> None:
        if not 1 <= self.experts <= MAX_EXPERTS:
            raise ValueError(f"there are {self.experts} experts; use 1 to {MAX_EXPERTS}")

    def outputs(self, args: SortArgs[Buffer]) -> Routing[Spec]:
        ids = args.top_k_index
        require_dtype(ids.name, ids, TARGET_TYPES)
        if isinstance(ids.size, int | Size) and ids.size > MAX_EXTENT:
            raise ValueError(
                f"{ids.name} has {ids.size} elements; split the call, to leave at most {MAX_EXTENT}"
            )
        of_rows = Spec((round_up(ids.size, VECTOR_BYTES),), int32)
        return Routing(Spec((self.experts,), int32), Spec(ids.shape, int32), of_rows, of_rows)

    def reference(self, args: SortArgs[HostArray]) -> Routing[HostArray]:
        shape, ids = args.top_k_index.shape, args.top_k_index.ravel()
        (routed,) = np.nonzero((ids >= 0) & (ids < self.experts))
        order = routed[np.argsort(ids[routed], kind="stable")]
        rows, slots = (
            np.full(n, -1, np.int32) for n in (ids.size, round_up(ids.size, VECTOR_BYTES))
        )
        rows[order], slots[: order.size] = np.arange(order.size), order
        ends = np.bincount(ids[routed], minlength=self.experts).cumsum().astype(np.int32)
        return Routing(ends, rows.reshape(shape), slots, slots // max(shape[-1], 1))

    def plan(self, gpu: Gpu, args: SortArgs[Buffer], out: Routing[Buffer]) -> Plan:
        ids, buckets = args.top_k_index, self.experts + 1
        if ids.size == 0:
            return Plan((Zero(out.ends.pointer, out.ends.nbytes),))
        axes = as_matrix(ids, 0).col_axes
        config = SortConfig(TARGET_TYPES[ids.dtype], len(axes))
        chunks = ceil_div(ids.size, config.threads)
        scratch = {"counts": Spec((chunks, buckets), int32), "totals": Spec((buckets,), int32)}
        members = (
            ids.pointer,
            axes_argument(axes, config.rank),
            *map(Pointer, scratch),
            *(each.pointer for each in out),
            *map(i32, (ids.size, out.slots.size, ids.shape[-1], self.experts, chunks)),
        )
        shared_bytes = (config.threads + buckets) * int32.size

        def launch(name: str, blocks: int) -> Launch:
            kernel = Kernel("routing/sort.cu", name, config)
            return Launch(kernel, blocks, config.threads, members, shared_bytes)

        grids = {"count_slots": chunks, "scan_counts": buckets, "place_slots": chunks}
        return Plan(tuple(map(launch, grids, grids.values())), scratch)
