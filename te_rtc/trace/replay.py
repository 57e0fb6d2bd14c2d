"""Runs a pass that is laid out: a few allocations, and one replay of all its steps."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from te_rtc.core import dtypes
from te_rtc.core.quantizers import Array
from te_rtc.core.spec import Spec
from te_rtc.interop.gpu import Memory
from te_rtc.interop.host import array_at, run_reference
from te_rtc.interop.kind import Call, Device
from te_rtc.runtime import devices, driver, graphs
from te_rtc.runtime.devices import Context
from te_rtc.runtime.ranges import in_range
from te_rtc.trace.layout import Layout, calls_on, lay_out
from te_rtc.trace.loading import load
from te_rtc.trace.program import Pass

# From the addresses of a pass's inputs, which it appends to, to its outputs.
PassRunner: TypeAlias = Callable[[list[int]], list[Array]]


def pass_runner(
    traced: Pass,
    inputs: Sequence[Spec],
    device: Device,
    memory: Memory,
    following: Pass | None = None,
) -> PassRunner:
    """Checks, plans and compiles everything, so that nothing can fail between two launches.

    `following` is a pass that is likely to run later, and whose kernels may compile meanwhile.
    """
    calls = calls_on(traced, inputs)
    layout, replay = (
        _on_host(traced, calls) if device is None else _on_gpu(traced, calls, device, following)
    )
    specs = [array.spec for array in traced.outputs]
    if layout.scratch_bytes:
        specs.append(Spec((layout.scratch_bytes,), dtypes.uint8))
    allocators, outputs = list(map(memory.allocator, specs)), len(traced.outputs)
    _, address, stream, current_device, on_device = memory

    def run(addresses: list[int]) -> list[Array]:
        if current_device() != device:
            with on_device(device):
                return run(addresses)
        arrays = [allocate() for allocate in allocators]
        replay((*addresses, *map(address, arrays), 0), stream())  # 0 stands for an empty arena
        return arrays[:outputs]  # the allocator reuses the scratch only in stream order

    return in_range(traced.name, run)


def _on_gpu(
    traced: Pass, calls: list[Call], ordinal: int, following: Pass | None
) -> tuple[Layout, graphs.Launcher]:
    loaded = load(traced, calls, ordinal, following)
    layout = lay_out(traced, [each.scratch for each in loaded])
    executables, sizes = [each.executable for each in loaded], [each.sizes for each in loaded]
    device, current_context = devices.get(ordinal), driver.api().cuCtxGetCurrent
    primary = device.primary

    def launch_in(context: Context, bases: tuple[int, ...], stream: int) -> None:
        for each, size, addresses in zip(executables, sizes, layout.addresses(bases), strict=True):
            each.run(context, size, addresses, stream)

    def launch(bases: tuple[int, ...], stream: int) -> None:
        if current_context()[1] == primary.handle:
            return launch_in(primary, bases, stream)
        with device.current() as context:
            return launch_in(context, bases, stream)

    return layout, graphs.replaying(launch, sum(each.steps for each in loaded), ordinal)


def _on_host(traced: Pass, calls: list[Call]) -> tuple[Layout, graphs.Launcher]:
    """The references, in the memory that the kernels would use."""
    layout = lay_out(traced, [{}] * len(calls))

    def launch(bases: tuple[int, ...], stream: int) -> None:
        for call, addresses in zip(calls, layout.addresses(bases), strict=True):
            specs = {**call.args, **call.fresh}
            arrays = {
                name: array_at(address, spec)
                for (name, spec), address in zip(specs.items(), addresses, strict=True)
            }
            results = run_reference(call, {name: arrays[name] for name in call.args})
            for name, result in results.items():
                arrays[name][...] = result.reshape(arrays[name].shape)

    return layout, launch
