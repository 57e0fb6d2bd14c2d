"""A plan with its kernels loaded, ready to run on any stream from any thread."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

from te_rtc.core.cudnn_norm import CudnnNorm
from te_rtc.core.kernel import Kernel
from te_rtc.core.matmul import Matmul
from te_rtc.core.plan import Launch, Plan, Step, Zero
from te_rtc.core.spec import Specs
from te_rtc.runtime import cublaslt, cudnn, devices, driver
from te_rtc.runtime.arguments import lay_out
from te_rtc.runtime.devices import Context
from te_rtc.runtime.driver import check
from te_rtc.runtime.launch import BoundLaunch, SizedLaunch
from te_rtc.runtime.ranges import in_range

BoundStep: TypeAlias = Callable[[list[int], int], None]
_Sizes: TypeAlias = tuple[int, ...]


class SizedPlan(NamedTuple):
    """All of a plan but its choice of kernels."""

    steps: tuple[SizedLaunch | Zero | Matmul | CudnnNorm, ...]
    scratch: Specs


def sized(plan: Plan) -> SizedPlan:
    steps = (
        SizedLaunch(step.blocks, lay_out(step.args)) if isinstance(step, Launch) else step
        for step in plan.steps
    )
    return SizedPlan(tuple(steps), plan.scratch)


class Executable:
    """`names` lists the plan's buffers, scratch included, in the order of a call's addresses.

    The plan must come from the device's `plan`. Whatever can fail ahead of a launch fails here,
    or if it is `deferred`, in `prepare`.
    `resized` gives the plans of other sizes that have the same kernels and buffers.
    """

    def __init__(
        self,
        plan: Plan,
        ordinal: int,
        names: Sequence[str],
        resized: Callable[[_Sizes], SizedPlan | None] | None = None,
        deferred: bool = False,
    ) -> None:
        self._steps, self._kernels, self._resized = plan.steps, plan.kernels, resized
        self._slots = {name: slot for slot, name in enumerate(names)}
        self._device = devices.get(ordinal)
        self._gpu, self._primary = self._device.gpu, self._device.primary
        self._current_context = driver.api().cuCtxGetCurrent
        # Bound steps hold state between calls, so each concurrent caller borrows a set of its own.
        self._idle: defaultdict[Context, list[tuple[_Sizes, list[BoundStep]]]] = defaultdict(list)
        self._is_prepared = False
        if not deferred:
            self.prepare([self])

    @staticmethod
    def prepare(
        executables: Iterable["Executable"], upcoming: Callable[[], Iterable[Kernel]] = tuple
    ) -> None:
        """Compiles at once all the kernels of these, which are for one GPU, and binds their steps.

        If any kernel has to be compiled, the `upcoming` ones follow it in the background.
        """
        if not (new := [each for each in dict.fromkeys(executables) if not each._is_prepared]):
            return
        with new[0]._device.current() as context:
            context.compile((k for each in new for k in each._kernels), new[0]._gpu, upcoming)
            for each in new:
                each._idle[context].append(((), each._bind_all(context)))
                each._is_prepared = True

    def __call__(self, addresses: list[int], stream: int) -> None:
        """Enqueues the steps, and waits for nothing."""
        if self._current_context()[1] == self._primary.handle:
            return self.run(self._primary, (), addresses, stream)
        with self._device.current() as context:
            return self.run(context, (), addresses, stream)

    def run(self, context: Context, sizes: _Sizes, addresses: list[int], stream: int) -> None:
        """Enqueues the steps in `context`, which must be current.

        `sizes` go to `resized`, and are empty if there is none.
        """
        idle = self._idle[context]
        try:
            bound_for, steps = idle.pop()
        except IndexError:
            bound_for, steps = (), self._bind_all(context)
        if bound_for != sizes:
            self._resize(steps, sizes, context)
        for step in steps:
            step(addresses, stream)
        idle.append((sizes, steps))

    def _resize(self, steps: list[BoundStep], sizes: _Sizes, context: Context) -> None:
        plan = self._resized(sizes) if self._resized else None
        assert plan is not None
        for index, (bound, step) in enumerate(zip(steps, plan.steps, strict=True)):
            if isinstance(step, SizedLaunch):
                getattr(bound, "__wrapped__", bound).__self__.resize(step)  # type: ignore[union-attr]
            else:
                with driver.relaxed_capture():
                    steps[index] = self._bind(step, context)

    def _bind_all(self, context: Context) -> list[BoundStep]:
        with driver.relaxed_capture():
            return [self._bind(step, context) for step in self._steps]

    def _bind(self, step: Step, context: Context) -> BoundStep:
        if isinstance(step, Launch):
            bound = BoundLaunch(step, context, self._gpu, self._slots)
            return in_range(step.kernel.label, bound.enqueue)
        if isinstance(step, Zero):
            memset, slot = driver.api().cuMemsetD8Async, self._slots[step.target.buffer]
            return lambda addresses, stream: check(
                memset(addresses[slot] + step.target.offset, 0, step.nbytes, stream)
            )
        if isinstance(step, CudnnNorm):
            return in_range("cuDNN norm", cudnn.bind(step, context, self._slots))
        return in_range("cuBLASLt matmul", cublaslt.bind(step, context, self._slots))
