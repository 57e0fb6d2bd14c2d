"""What runs when XLA reaches one of our custom calls: the kernels on a GPU, else the reference.

All that it knows of the call is the request. Lowering prepares each request ahead of its first
run. A process that only loads a program plans and compiles in that run.
"""

import atexit
import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import TypeAlias

import jax
import numpy as np

from te_rtc.core.bounded import BoundedDict
from te_rtc.core.errors import SetupError
from te_rtc.interop.host import array_at, run_reference
from te_rtc.interop.jax import ffi, private, request
from te_rtc.interop.jax.request import Request
from te_rtc.interop.workspace import scratch_offsets
from te_rtc.runtime import devices
from te_rtc.runtime.executable import Executable

TARGET = "te_rtc_call"  # exported programs store this name

Runner: TypeAlias = Callable[[ffi.CallFrame], None]


_runners: BoundedDict[tuple[bytes, int | None], Runner] = BoundedDict(1 << 14)


def prepare(text: bytes, ordinal: int | None) -> Runner:
    """Makes and remembers the request's runner.

    For a GPU this compiles the kernels. `ordinal` is None for the CPU.
    """
    asked = request.read(text)
    runner = _reference(asked) if ordinal is None else _kernels(asked, ordinal)
    return _runners.add((text, ordinal), runner)


def _addresses(asked: Request, frame: ffi.CallFrame) -> list[int]:
    """The addresses of the arguments, the outputs and the scratch. An empty array gets 0."""
    specs = *asked.call.args.values(), *asked.call.outputs.values()
    sizes, given = [*(spec.size for spec in specs), asked.scratch_bytes], frame.addresses()
    if len(given) != (expected := sum(map(bool, sizes))):
        raise ValueError(f"the custom call has {len(given)} buffers, and its request {expected}")
    remaining = iter(given)
    return [next(remaining) if size else 0 for size in sizes]


def _kernels(asked: Request, ordinal: int) -> Runner:
    call, device = asked.call, devices.get(ordinal)
    plan = device.plan(call.plan)
    *offsets, needed = scratch_offsets(plan)
    if needed > asked.scratch_bytes:
        raise SetupError(
            f"{type(call.operator).__name__} needs {needed} bytes of scratch on {device.name}, but "
            f"was lowered with {asked.scratch_bytes}, for another GPU or other libraries; lower "
            "or export it again here, and name the GPU with jax.default_device"
        )
    executable = Executable(plan, ordinal, [*call.args, *call.outputs, *plan.scratch])

    def launch(frame: ffi.CallFrame) -> None:
        *arrays, scratch = _addresses(asked, frame)
        executable(arrays + [scratch + offset for offset in offsets], frame.stream())

    return launch


def _reference(asked: Request) -> Runner:
    call = asked.call

    def compute(frame: ffi.CallFrame) -> None:
        addresses = iter(_addresses(asked, frame))
        args = {name: array_at(next(addresses), spec) for name, spec in call.args.items()}
        with _subnormals_kept():
            results = run_reference(call, args)
        for name, spec in call.outputs.items():
            array_at(next(addresses), spec)[...] = results[name]

    return compute


_libc = ctypes.CDLL(None)


def _float_environment() -> ctypes.Array[ctypes.c_uint64]:
    environment = (ctypes.c_uint64 * 16)()  # more than any platform's fenv_t
    _libc.fegetenv(environment)
    return environment


_IMPORTERS_ENVIRONMENT = _float_environment()


@contextmanager
def _subnormals_kept() -> Iterator[None]:
    """Restores the importing thread's floating-point mode, since XLA's threads flush subnormals to
    zero."""
    own = _float_environment()
    _libc.fesetenv(_IMPORTERS_ENVIRONMENT)
    try:
        yield
    finally:
        _libc.fesetenv(own)


def _run(frame: ffi.CallFrame, ordinal: int | None) -> None:
    text = frame.attribute()
    if (runner := _runners.get((text, ordinal))) is None:
        with _subnormals_kept():
            runner = prepare(text, ordinal)
    runner(frame)


def run_on_gpu(frame: ffi.CallFrame) -> None:
    _run(frame, frame.ordinal())


def _finish_cpu_work() -> None:
    """XLA's CPU threads run behind Python, and one that needs it while it shuts down hangs.

    A new program waits for the earlier ones of its device, or of several if it has several.
    """
    cpus = jax.local_devices(backend="cpu")
    for group in {*((cpu,) for cpu in cpus), tuple(cpus)}:
        with jax.set_mesh(mesh := jax.sharding.Mesh(group, ("cpus",))):
            x = jax.device_put(np.zeros(1, np.float32), jax.NamedSharding(mesh, jax.P()))
            (-x).block_until_ready()


_finish_at_exit = cache(lambda: atexit.register(_finish_cpu_work))


def _load_on_cpu(frame: ffi.CallFrame) -> None:
    _finish_at_exit()


ffi.register(TARGET, "CUDA", execute=run_on_gpu)
ffi.register(TARGET, "cpu", execute=partial(_run, ordinal=None), instantiate=_load_on_cpu)
private.allow_export(TARGET)
