"""The choices of te_rtc/ops/grouped/tuning.py that a task may take. Needs no GPU."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple
from unittest import mock

from scripts.tuning import space
from scripts.tuning.grouped_tasks import ACTIVATED, Task
from te_rtc.core.gpu import Gpu
from te_rtc.core.kernel import Kernel
from te_rtc.core.plan import Launch, Plan
from te_rtc.interop import dispatch
from te_rtc.ops.grouped import tuning
from te_rtc.runtime.compiler import compile_kernel

_REGISTERS = 1 << 16  # of an SM


class Variant(NamedTuple):
    changes: dict[str, Any]  # to the tuning that is chosen
    fused: bool = True

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Calls are planned anew inside."""
        choose = tuning.choose
        with (
            mock.patch.object(tuning, "choose", lambda *job: replace(choose(*job), **self.changes)),
            mock.patch.object(tuning, "fuses", return_value=self.fused),
            mock.patch.object(dispatch, "prepared", {}),
        ):
            yield


# Named rows x columns / stages / panels of the sink. Results are compared with the first one's.
_WIDE = {"tile_rows": 128, "tile_cols": 256, "registers": 232}
_NARROW = _WIDE | {"tile_cols": 128, "stages": 6, "sink_panels": 1}
_TALL = {"tile_rows": 192, "tile_cols": 128, "stages": 4, "sink_panels": 2, "registers": 152}
GEMM = {
    "current": Variant({}),
    "/3/4": Variant(_WIDE | {"stages": 3, "sink_panels": 4}),
    "/4/2": Variant(_WIDE | {"stages": 4, "sink_panels": 2}),
    "/4/1": Variant(_WIDE | {"stages": 4, "sink_panels": 1}),
    "x128/5/2": Variant(_NARROW | {"stages": 5, "sink_panels": 2}),
    "192x128": Variant(_TALL),
    **{f"band {band}": Variant({"band": band}) for band in (4, 8, 32)},
}
FUSION = {
    "unfused": Variant({}, fused=False),
    "fused": Variant({}),
    "/3/2": Variant({"stages": 3, "sink_panels": 2}),
    "x128/6/1": Variant(_NARROW),
    "band 8": Variant({"band": 8}),
}


def plans_of(gpu: Gpu, task: Task, more: dict[str, Variant]) -> dict[str, tuple[Variant, Plan]]:
    """Those that fit in shared memory, and that differ from the ones before them."""
    call, found = task.call(), dict[str, tuple[Variant, Plan]]()
    for name, variant in ((FUSION if task.case in ACTIVATED else GEMM) | more).items():
        if task.case == "swiglu" and variant.changes.get("tile_cols", 256) < 256:
            continue  # a tile needs a block of each half
        with variant.applied():
            plan = call.plan(gpu)
        fits = all(s.shared_bytes <= gpu.shared_bytes for s in plan.steps if isinstance(s, Launch))
        if fits and all(plan != other for _, other in found.values()):
            found[name] = variant, plan
    return found


def fault_of(kernel: Kernel, gpu: Gpu) -> str | None:
    """Compiles it, and says why it must not be timed."""
    is_usable = space.is_usable(kernel, gpu)
    if kernel.name != "grouped_sm90_gemm":  # the others are timed as a layer would have them
        return None
    if not is_usable:
        return "it spills or does not compile"
    log = compile_kernel(kernel, gpu).log
    if re.search("serialized|injected|ignored", log):
        return "its matmuls are serialized"
    if f"Used {_REGISTERS // kernel.config.threads // 8 * 8} registers" not in log:
        return "it would wait for ever for registers that its block does not have"
    return None
