"""Times a plan in a few milliseconds: a short graph over buffers that are allocated once."""

import statistics
from functools import cache

import torch

from te_rtc.core.dtypes import DType
from te_rtc.core.plan import Plan
from te_rtc.core.spec import Spec, round_up
from te_rtc.interop.kind import Call
from te_rtc.runtime.executable import Executable

_ARENA_BYTES = 1 << 30  # for each buffer: many times the L2 cache, and two of the largest array
_GRAPH_BYTES = 1 << 30
_REPLAYS = 5


@cache
def _arena(name: str, dtype: DType) -> torch.Tensor:
    values = torch.randn(_ARENA_BYTES // dtype.size, device="cuda", dtype=torch.bfloat16)
    return values.to(getattr(torch, dtype.name)).view(torch.uint8)


def _slot(name: str, spec: Spec, index: int) -> int:
    step = round_up(spec.nbytes, 512)
    return int(_arena(name, spec.dtype).data_ptr()) + index % (_ARENA_BYTES // step) * step


def measure(call: Call, plan: Plan) -> tuple[float, int]:
    """Microseconds a call, and a checksum of the results that every tuning must share."""
    results = {f"out {name}": spec for name, spec in call.fresh.items()}
    buffers = {**call.args, **results, **plan.scratch}
    execute = Executable(plan, 0, [*call.args, *call.fresh, *plan.scratch])
    calls = min(max(_GRAPH_BYTES // next(iter(buffers.values())).nbytes, 4), 32)
    addresses = [[_slot(name, spec, i) for name, spec in buffers.items()] for i in range(calls)]
    checked = [
        _arena(name, spec.dtype)[: spec.nbytes // 4 * 4].view(torch.int32).zero_()
        for name, spec in results.items()
        if name != "out dbias"  # the order of its sum follows the tuning
    ]
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    for each in addresses:
        execute(each, torch.cuda.current_stream().cuda_stream)
    graph.capture_end()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(_REPLAYS + 1)]
    for event in events:
        graph.replay()
        event.record()
    checksum = int(sum(part.sum() for part in checked))  # waits for the replays
    milliseconds = statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:]))
    return 1e3 * milliseconds / calls, checksum
