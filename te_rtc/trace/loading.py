"""Plans and binds the calls of a pass. Calls that differ only in their sizes share that work."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from te_rtc.core.bounded import BoundedDict
from te_rtc.core.cudnn_norm import CudnnNorm
from te_rtc.core.errors import SetupError
from te_rtc.core.gpu import Gpu
from te_rtc.core.kernel import Kernel
from te_rtc.core.matmul import Matmul
from te_rtc.core.plan import Launch, Plan
from te_rtc.core.spec import Specs
from te_rtc.interop.kind import Call
from te_rtc.runtime import cublaslt, devices, driver
from te_rtc.runtime.devices import Context
from te_rtc.runtime.executable import Executable, SizedPlan, sized
from te_rtc.trace.program import Origin, Pass
from te_rtc.trace.template import Sizes, template_of

_MOST_TEMPLATES = 32  # of one call: one for each class of alignments and thresholds


class Loaded(NamedTuple):
    executable: Executable
    sizes: Sizes  # to run it with
    scratch: Specs
    steps: int


# Each call is held, so that no other takes its id.
_fixed: BoundedDict[tuple[int, int, Gpu], tuple[Call, Loaded]] = BoundedDict(4096)


def load(traced: Pass, calls: Sequence[Call], ordinal: int, following: Pass | None) -> list[Loaded]:
    """`calls` are those of the pass, for its inputs' strides and alignments.

    Its missing kernels compile at once, and then those of the `following` pass in the background.
    A context's first pass starts both before it plans, so they compile while cuBLASLt starts.
    """
    device, origin, loaded = devices.get(ordinal), traced.origin, []
    gpu, later = device.gpu, [call for call, _ in following.calls] if following else []
    with device.current() as context, driver.relaxed_capture():
        context.start_first_kernels(partial(_likely_kernels, [*calls, *later], gpu), gpu)
        for index, call in enumerate(calls):
            varies = origin and index in origin.plans and call is traced.calls[index].call
            found = _load_sized(origin, index, call, context, gpu) if origin and varies else None
            loaded.append(found or _load_fixed(call, ordinal, gpu))
        upcoming = partial(_likely_kernels, later, gpu)
        Executable.prepare([each.executable for each in loaded], upcoming)
    return loaded


def _likely_kernels(calls: Sequence[Call], gpu: Gpu) -> Iterator[Kernel]:
    """The kernels that the calls will need if cuBLASLt refuses nothing."""
    gpu = replace(gpu, cublaslt=cublaslt.likely_version())
    for call in calls:
        with suppress(ValueError, SetupError):  # the pass raises it, if it is ever run
            yield from call.plan(gpu).kernels


def _names(call: Call, plan: Plan) -> list[str]:
    return [*call.args, *call.fresh, *plan.scratch]


def _load_fixed(call: Call, ordinal: int, gpu: Gpu) -> Loaded:
    key = id(call), ordinal, gpu
    if found := _fixed.get(key):
        return found[1]
    plan = devices.get(ordinal).plan(call.plan)
    executable = Executable(plan, ordinal, _names(call, plan), deferred=True)
    loaded = Loaded(executable, (), plan.scratch, len(plan.steps))
    return _fixed.add(key, (call, loaded))[1]


def _load_sized(
    origin: Origin, index: int, call: Call, context: Context, gpu: Gpu
) -> Loaded | None:
    """Loads a call through a template that other sizes share.

    Returns None if the call needs a plan of its own, as when cuBLASLt refuses one of its GEMMs.
    """
    device, sizes = context.device, origin.sizes
    known = origin.plans[index].setdefault((device, gpu), [])
    for template, executable in filter(None, known):
        if found := template(sizes):
            steps, scratch = found
            if all(cublaslt.choice(s.problem, context) for s in steps if type(s) is Matmul):
                return Loaded(executable, sizes, scratch, len(steps))
            return None
    if len(known) >= _MOST_TEMPLATES:
        return None
    settled, plan = device.settle(call.plan)
    if settled.refused or any(isinstance(step, CudnnNorm) for step in plan.steps):
        return None

    def planned(sizes: Sizes) -> SizedPlan:
        symbolic = origin.at(sizes).calls[index].call.plan(settled)
        if _kept(symbolic) != _kept(plan):  # the comparison leaves guards
            raise ValueError("a symbolic size chose other kernels")
        return sized(symbolic)

    template = template_of(planned, sizes, sized(plan))
    executable = Executable(plan, device.ordinal, _names(call, plan), template, deferred=True)
    known.append(template and (template, executable))
    return Loaded(executable, sizes if template else (), plan.scratch, len(plan.steps))


def _kept(plan: Plan) -> list[object]:
    """What a bound launch keeps at every size."""
    launches = (step for step in plan.steps if isinstance(step, Launch))
    return [(each.kernel, each.threads, each.shared_bytes, each.cluster) for each in launches]
