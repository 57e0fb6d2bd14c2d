"""The emulator passes right kernels, and names each fault that is planted in them."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from enum import Enum
from pathlib import Path

import numpy as np
import pytest

from te_rtc.core.dtypes import float32
from te_rtc.core.gpu import ARCHITECTURES
from te_rtc.core.kernel import Kernel
from te_rtc.core.matmul import WORKSPACE_ALIGN, Factor, Matmul
from te_rtc.core.plan import COUNTER, Launch, Plan, TensorMap, Zero, i32
from te_rtc.core.pointer import Pointer
from te_rtc.core.spec import Spec
from tests.emulator import KernelError, launch
from tests.emulator.machine import run_plan

SOURCE = str(Path(__file__).parent / "kernels/faults.cu")
HOPPER = ARCHITECTURES[90]
BLOCKS, THREADS = 3, 64

REVERSE_FAULTS = {
    "read_past_end": r"out of bounds at byte 3088 of x, which spans \[0, 3076\)",
    "read_before_start": "out of bounds at byte -4 of x",
    "read_slack": r"y\[768\] (depends on|was never)",
    "write_past_end": "out of bounds at byte 3088 of y",
    "write_slack": "write out of bounds at byte 3076 of y",
    "write_input": "write to an input at byte 12 of x",
    "null_pointer": "out of bounds at 0x8, far from every buffer",
    "misaligned_load": "misaligned access: it needs 16 bytes of alignment at byte 4 of x",
    "misaligned_store": "misaligned access: it needs 16 bytes of alignment at byte 8 of y",
    "local_overrun": "index 5 is outside its array",
    "wide_shift": "shift by 32 bits",
    "divide_by_zero": "division by zero",
    "shared_overrun": "out of bounds at byte 2048 of shared memory",
    "shared_slack": "write out of bounds at byte 1028 of shared memory",
    "max_of_poison": r"maxima\[0, 0\] depends on",
    "unwritten_output": r"y\[768\] was never written",
    "unwritten_scratch": r"y\[768\] depends on",
    "no_barrier": r"y\[0\] depends on",
    "early_exit": "deadlock: 48 at sync_block, 16 exited",
    "partial_warp": "deadlock: 31 at warp_max, 33 exited",
    "block_race": r"maxima\[0, 0\] depends on",
    "dirty_counter": "left the counter at 0x3",
    "no_await": "never called grid_dependency_wait",
    "late_await": "access before grid_dependency_wait at byte 0 of x",
}
TMA_FAULTS = {
    "no_init_barrier": "mbarrier has not been initialized",
    "no_init_fence": "mbarrier was written after the last fence_async_proxy",
    "no_wait": r"y\[0, 1\] depends on",
    "stale_parity": "more arrivals than",
    "too_many_bytes": "deadlock: 64 at an mbarrier whose bytes do not add up",
    "too_few_bytes": "deadlock: 64 at an mbarrier whose bytes do not add up",
    "misaligned_box": "not aligned to 128 bytes",
    "misaligned_column": "column 1 is not aligned to 16 bytes",
    "box_overrun": "outside the 640 bytes of shared memory",
    "no_read_fence": "thread 0 has read the box since its last fence_async_proxy",
    "early_read_fence": "thread 0 has read the box since its last fence_async_proxy",
    "leader_read_fence": "thread 1 has read the box since its last fence_async_proxy",
    "late_read_fence": "thread 1 has read the box since its last fence_async_proxy",
    "no_store_fence": "box was written after the last fence_async_proxy",
    "no_store_barrier": r"y\[0, 1\] depends on",
    "no_commit": "ended before a TMA store had read its box",
    "early_reuse": "box changed before its TMA store had read it",
    "unread_store": "ended before a TMA store had read its box",
    "unlanded_load": "ended with this thread's TMA load or cluster_send in flight",
}
COPY_FAULTS = {
    "shallow_wait": r"y\[0, 0\] was never written, or is a copy",
    "open_group": "ended with a copy_async in flight",
    "early_refill": r"y\[0, 0\] was never written, or is a copy",
    "foreign_copy": r"y\[0, 0\] depends on",
    "misaligned_source": "misaligned source of a copy at byte 8 of x",
    "misaligned_target": "target of a copy at 8 is not aligned to 16 bytes",
    "copy_past_end": "out of bounds at byte 5120 of x",
    "unlanded_copy": "ended with a copy_async in flight",
}
CLUSTER_FAULTS = {
    "no_cluster_wait": "cluster_send before the cluster barrier",
    "no_cluster_arrival": "cluster_wait with no arrival",
    "double_arrival": "cluster_arrive twice",
    "absent_block": "deadlock: 192 at cluster_wait, 64 exited",
    "late_init": "cluster_send before the cluster barrier",
    "partial_shuffle": "deadlock: 128 at shuffle_xor, 128 exited",
    "wrong_rank": "a cluster of 4 has no block 4",
    "one_slot": "depends on the order",
    "one_barrier": "depends on the order",
    "no_send_wait": "depends on the order",
    "unlanded_send": "ended with this thread's TMA load or cluster_send in flight",
}
FAULTS = [*REVERSE_FAULTS, *TMA_FAULTS, *COPY_FAULTS, *CLUSTER_FAULTS]
Fault = Enum("Fault", ["none", "endless_loop", *FAULTS])


@dataclass(frozen=True)
class Config:
    fault: Fault


X = np.arange(1, BLOCKS * THREADS * 4 + 2, dtype=np.float32)
MATRIX = X[:240].reshape(4, 60)


def reverse(fault="none", gpu=HOPPER, clear=None, arrays=None, **changes):
    pointers = map(Pointer, ("x", "y", "maxima", "scratch"))
    kernel = Kernel(SOURCE, "reverse", Config(Fault[fault]))
    step = Launch(kernel, BLOCKS, THREADS, (*pointers, COUNTER, i32(0)), THREADS * 16 + 4)
    clear = clear or Zero(Pointer("scratch"), 0 if fault == "unwritten_scratch" else 4)
    plan = Plan((clear, replace(step, **changes)), {"scratch": Spec((1,), float32)})
    outputs = {"y": Spec(X.shape, float32), "maxima": Spec((BLOCKS, 2), float32)}
    return run_plan(plan, gpu, arrays or {"x": X}, outputs)


def increment(fault="none", gpu=HOPPER, **changes):
    x, y = (TensorMap(Pointer(name), float32, MATRIX.shape, (240,), (1, THREADS)) for name in "xy")
    kernel = Kernel(SOURCE, "tma_increment", Config(Fault[fault]))
    step = Launch(kernel, 1, THREADS, (replace(x, **changes), y, i32(len(MATRIX))), 640)
    return run_plan(Plan((step,)), gpu, {"x": MATRIX}, {"y": Spec(MATRIX.shape, float32)})


def by_rows(name, fault, blocks, x, **options):
    kernel = Kernel(SOURCE, name, Config(Fault[fault]))
    step = Launch(kernel, blocks, THREADS, (Pointer("x"), Pointer("y"), i32(len(x))), **options)
    return run_plan(Plan((step,)), HOPPER, {"x": x}, {"y": Spec(x.shape, float32)})["y"]


def copy_rows(fault="none"):
    return by_rows("copy_rows", fault, 1, ROWS[:, :256].copy(), shared_bytes=2048)


def cluster_sum(fault="none"):
    return by_rows("cluster_sum", fault, 8, ROWS, shared_bytes=80, cluster=4)


ROWS = np.arange(5 * 512, dtype=np.float32).reshape(5, 512)
SUMS = ROWS.reshape(5, 2, 256).sum(axis=-1).repeat(256, axis=-1)
REVERSED = np.append(X[:-1].reshape(BLOCKS, THREADS, 4)[:, ::-1], X[-1])


def test_right_kernels_pass():
    results = reverse()
    np.testing.assert_array_equal(results["y"], REVERSED)
    np.testing.assert_array_equal(results["maxima"], X[:-1:4].reshape(BLOCKS, 2, 32).max(axis=-1))
    np.testing.assert_array_equal(increment()["y"], MATRIX + 1)


def test_an_output_may_be_an_input():
    x = X.copy()
    reverse(arrays={"x": x, "y": x})
    np.testing.assert_array_equal(x, REVERSED)


@pytest.mark.parametrize("fault", REVERSE_FAULTS)
def test_fault_is_caught(fault):
    with pytest.raises(KernelError, match=REVERSE_FAULTS[fault]):
        reverse(fault)
    np.testing.assert_array_equal(reverse()["y"], REVERSED)


@pytest.mark.parametrize("fault", TMA_FAULTS)
def test_tma_fault_is_caught(fault):
    with pytest.raises(KernelError, match=TMA_FAULTS[fault]):
        increment(fault)
    np.testing.assert_array_equal(increment()["y"], MATRIX + 1)


@pytest.mark.parametrize("fault", COPY_FAULTS)
def test_copy_fault_is_caught(fault):
    with pytest.raises(KernelError, match=COPY_FAULTS[fault]):
        copy_rows(fault)
    np.testing.assert_array_equal(copy_rows(), ROWS[:, :256])


@pytest.mark.parametrize("fault", CLUSTER_FAULTS)
def test_cluster_fault_is_caught(fault):
    with pytest.raises(KernelError, match=CLUSTER_FAULTS[fault]):
        cluster_sum(fault)
    np.testing.assert_array_equal(cluster_sum(), SUMS)


def test_python_threads_may_launch_at_once():
    def attempt(fault):
        try:
            return reverse(fault)["y"].tolist()
        except KernelError:
            return None

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(attempt, ["none", "read_past_end"] * 8))
    assert results == [REVERSED.tolist(), None] * 8


def test_gemm_past_its_operand_is_refused():
    def matmul(rows):
        x = Factor(Pointer("x"), float32, k_contiguous=True, pitch=60, align=16)
        step = Matmul(rows, 4, 60, x, x, Pointer("d"), float32, Pointer("workspace"), 0)
        plan = Plan((step,), {"workspace": Spec((WORKSPACE_ALIGN,), float32)})
        return run_plan(plan, HOPPER, {"x": MATRIX}, {"d": Spec((rows, 4), float32)})["d"]

    np.testing.assert_array_equal(matmul(4), MATRIX @ MATRIX.T)
    with pytest.raises(KernelError, match="out of bounds"):
        matmul(5)


def test_endless_loop_is_stopped(monkeypatch):
    monkeypatch.setattr(launch, "TIME_LIMIT", 0.1)
    with pytest.raises(KernelError, match="still running after 100 ms"):
        reverse("endless_loop")


@pytest.mark.parametrize(
    ("fault", "text"),
    [
        ("write_input", "args.x[3] ="),
        ("early_exit", "!= kNoBarrier"),
        ("misaligned_load", "mine = Floats::load("),
    ],
)
def test_report_names_the_source_line(fault, text):
    lines = Path(SOURCE).read_text().splitlines()
    (number,) = (number for number, line in enumerate(lines, 1) if text in line)
    with pytest.raises(KernelError, match=rf"faults.cu:{number}\b"):
        reverse(fault)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"blocks": 0}, "blocks, not 0"),
        ({"threads": 1056}, "threads, not 1056"),
        ({"gpu": ARCHITECTURES[89], "shared_bytes": 100 << 10}, "shared memory, not 102400"),
        ({"cluster": 2}, "whole clusters of 1 to 8 blocks, not 3 / 2"),
        ({"blocks": 9, "cluster": 9}, "whole clusters of 1 to 8 blocks, not 9 / 9"),
        ({"gpu": ARCHITECTURES[89], "cluster": 3}, "whole clusters of 1 to 1 blocks"),
        ({"args": (Pointer("x"),)}, "takes 48 bytes of arguments, not 8"),
        ({"args": (Pointer("z"),)}, "names z, which the call does not have"),
        ({"clear": Zero(Pointer("scratch", 1), 4)}, "out of bounds"),
        ({"clear": Zero(Pointer("x"), 4)}, "write to an input"),
    ],
)
def test_bad_step_is_refused(changes, message):
    with pytest.raises(KernelError, match=message):
        reverse(**changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"gpu": ARCHITECTURES[80]}, "a GPU with TMA"),
        ({"base": Pointer("x", 4)}, "a base aligned"),
        ({"shape": (2**32 + 1, 60)}, "extents from 1 to 2"),
        ({"pitches": (248,)}, "pitches that are multiples"),
        ({"pitches": (0,)}, "a pitch of at least a row"),
        ({"pitches": (-240,)}, "pitches from 0 to"),
        ({"pitches": (240, 240)}, "2 to 5 axes"),
        ({"swizzled": True}, "box rows of 128 bytes to swizzle"),
        ({"box": (1, 260)}, "box extents"),
        ({"box": (1, 62)}, "box rows"),
        ({"shape": (0, 60)}, "tensor map is blank"),
        ({"pitches": (256,)}, "out of bounds at byte 1007 of x"),
    ],
)
def test_bad_tensor_map_is_refused(changes, message):
    with pytest.raises(KernelError, match=message):
        increment(**changes)
