"""Computes any of the arrays that a trace has met, for tools that look inside a rule."""

import time
from collections.abc import Callable, Hashable, Sequence
from functools import cache

from te_rtc.core.quantizers import Array
from te_rtc.core.spec import Spec
from te_rtc.interop.abstract import AbstractArray
from te_rtc.interop.autodiff import Tape
from te_rtc.interop.gpu import Memory
from te_rtc.interop.kind import Device
from te_rtc.runtime import devices, stopwatch
from te_rtc.trace.program import Pass, made_by, roots_of
from te_rtc.trace.replay import pass_runner


class Evaluator:
    """Rules record their calls on `tape`, and each method runs the new calls as one pass.

    The device must be current. `times` holds the milliseconds of each kind of pass that has been
    timed, so that evaluators which share it time like layers only once.
    """

    def __init__(self, device: Device, memory: Memory, times: dict[Hashable, float]) -> None:
        self.tape = Tape(recomputing=True)  # so that no delayed scale advances
        self._device, self._memory, self._times = device, memory, times
        self._known: dict[AbstractArray, tuple[Array, Spec]] = {}

    def given(self, array: Array, spec: Spec) -> AbstractArray:
        """The abstract array that stands for a real one."""
        abstract = self.tape.array(spec.dtype, *spec.shape)
        self._known[abstract] = array, spec
        return abstract

    def keep(self, arrays: Sequence[AbstractArray]) -> None:
        """Computes them for later passes to read."""
        traced = self._take_pass(arrays)
        outputs = self._runner(traced)(self._memory.stream())
        self._known |= {x: (real, x.spec) for x, real in zip(traced.outputs, outputs, strict=True)}

    def compute(self, arrays: Sequence[AbstractArray]) -> list[Array]:
        traced = self._take_pass(arrays)
        return self._views(arrays, traced, self._runner(traced)(self._memory.stream()))

    def timed(self, arrays: Sequence[AbstractArray]) -> tuple[list[Array], float]:
        """As `compute`, with the milliseconds for which the pass keeps the device busy."""
        traced, stream = self._take_pass(arrays), self._memory.stream()
        run, start = self._runner(traced), time.perf_counter()
        outputs = run(stream)
        key = self._device, *((call.operator, *call.args.items()) for call, _ in traced.calls)
        if self._device is None:
            self._times.setdefault(key, 1000 * (time.perf_counter() - start))
        elif key not in self._times:
            with devices.get(self._device).current():
                (self._times[key],) = stopwatch.milliseconds([run], stream)
        return self._views(arrays, traced, outputs), self._times[key]

    def _take_pass(self, wanted: Sequence[AbstractArray]) -> Pass:
        calls, self.tape.calls = self.tape.calls, []
        made, touched = made_by(calls), roots_of(x for _, each in calls for x in each.values())
        inputs = [x for x in touched if x not in made]
        return Pass("inspect", calls, inputs, [x for x in roots_of(wanted) if x in made], {})

    def _runner(self, traced: Pass) -> Callable[[int], list[Array]]:
        """A function that runs the pass on a given stream.

        Every run writes to the same buffers, so it can be captured in a graph.
        """
        own, streams = self._memory, [0]
        memory = own._replace(
            allocator=lambda spec: cache(own.allocator(spec)), stream=lambda: streams[0]
        )
        inputs = [self._known[x] for x in traced.inputs]
        runner = pass_runner(traced, [spec for _, spec in inputs], self._device, memory)

        def run(stream: int) -> list[Array]:
            streams[0] = int(stream)
            return runner([own.address(array) for array, _ in inputs])

        return run

    def _views(
        self, arrays: Sequence[AbstractArray], traced: Pass, outputs: list[Array]
    ) -> list[Array]:
        made = dict(zip(traced.outputs, outputs, strict=True))
        return [
            x.within(made[x.root] if x.root in made else self._known[x.root][0]) for x in arrays
        ]
