"""JAX arrays and tracers.

A call is one primitive, which lowers to a buffer callback. XLA so allocates the outputs and the
scratch, and the launch goes onto XLA's stream or into its command buffer. A tracer does not say
where it will run, so the kernels or the reference are chosen only when the platform is known.
"""

from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, NoReturn, TypeAlias

import jax
import numpy as np
from jax.core import ShapedArray, Tracer
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from te_rtc.core.errors import SetupError
from te_rtc.core.quantizers import Array
from te_rtc.core.spec import HostArray, Spec, Specs
from te_rtc.interop import dlpack, pytrees
from te_rtc.interop.host import run_reference
from te_rtc.interop.kind import Arrays, Call, Device, Kind, Runner, dtype_of
from te_rtc.runtime import devices
from te_rtc.runtime.executable import Executable

Buffers: TypeAlias = dict[str, Any]  # XLA's, by name; an empty array has none


class JaxKind(Kind):
    name = "JAX"
    mutable = False

    def inspect(self, array: Array) -> tuple[Hashable, int]:
        place = jax.config.jax_default_device if isinstance(array, Tracer) else array.sharding
        return (self, array.aval, place), 0

    def describe(self, name: str, array: Array) -> tuple[Spec, Device]:
        spec = Spec(tuple(array.shape), dtype_of(name, array.dtype))
        traced = isinstance(array, Tracer)
        count = array.aval.sharding.mesh.size if traced else array.sharding.num_devices
        if count > 1:
            raise ValueError(f"{name} is spread over {count} devices; put it on one")
        (device,) = (_default_device(),) if traced else array.devices()
        if device.platform == "cpu":
            return spec, None
        if device.platform != "gpu":
            raise ValueError(f"{name} is on {device}; use a CUDA GPU or the CPU")
        if not traced and array.sharding.memory_kind != "device":
            raise ValueError(f"{name} is in {array.sharding.memory_kind} memory; use device memory")
        return spec, device.local_hardware_id

    def prepare(self, call: Call) -> Runner:
        staged = _Staged(call)

        def run(arrays: Arrays, addresses: list[int]) -> None:
            arrays.update(zip(call.outputs, staged.jitted(*arrays.values()), strict=True))

        return run


KIND = JaxKind()


def _default_device() -> Any:
    chosen = jax.config.jax_default_device  # a device, a platform's name or None
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


class _Staged:
    """A call as the primitive's parameter, which JAX hashes and prints."""

    def __init__(self, call: Call) -> None:
        def bind(*arrays: Array) -> Any:
            return _primitive.bind(*arrays, staged=self)

        self.call = call
        bind.__name__ = repr(self)  # for profiles
        self.jitted = jax.jit(bind)

    def __repr__(self) -> str:
        return type(self.call.operator).__name__


def _stage(
    body: Callable[[Any, Buffers], None], call: Call, scratch: Specs, arrays: tuple[Array, ...]
) -> list[Array]:
    """The outputs that `body(context, buffers)` will write. XLA turns what it raises into an error.

    Inside a command buffer `body` runs under stream capture, and again only if an address changes.
    """
    inputs = {name: array for name, array in zip(call.args, arrays, strict=True) if array.size}
    written = {
        name: jax.ShapeDtypeStruct(spec.shape, spec.dtype.numpy)
        for name, spec in {**call.outputs, **scratch}.items()
        if spec.size
    }

    def callback(context: Any, outputs: Buffers, inputs: Buffers) -> None:
        body(context, inputs | outputs)

    results = {}
    if written:
        results = buffer_callback(callback, written, command_buffer_compatible=True)(inputs)
    return [
        results[name] if spec.size else jax.numpy.zeros(spec.shape, spec.dtype.numpy)
        for name, spec in call.outputs.items()
    ]


def _stage_kernels(*arrays: Array, staged: _Staged) -> list[Array]:
    call = staged.call
    expected = call.device
    if expected is None:
        expected = jax.local_devices(backend="gpu")[0].local_hardware_id
    planned = devices.get(expected)
    plan = call.plan(planned.gpu)
    names = [*call.args, *call.outputs, *plan.scratch]

    @cache
    def executable(ordinal: int) -> Executable:
        if (device := devices.get(ordinal)).hardware != planned.hardware:
            raise SetupError(
                f"traced for {planned.name} but run on {device.name}; "
                "name the GPU with jax.default_device"
            )
        return Executable(plan, ordinal, names)

    def launch(context: Any, buffers: Buffers) -> None:
        _, ordinal = next(iter(buffers.values())).__dlpack_device__()
        # Through DLPack, because __cuda_array_interface__ has no spelling for FP8.
        found = {name: dlpack.address_of(buffer.__dlpack__()) for name, buffer in buffers.items()}
        executable(ordinal)([found.get(name, 0) for name in names], context.stream)

    executable(expected)  # compiles now, so that errors reach the caller as they are
    return _stage(launch, call, plan.scratch, arrays)


@cache
def _ieee_thread() -> ThreadPoolExecutor:
    """XLA's threads flush subnormals to zero, as does any thread that they start."""
    executor = ThreadPoolExecutor(max_workers=1, thread_name_prefix="te_rtc")
    executor.submit(int).result()  # starts the thread from this one
    return executor


def _stage_reference(*arrays: Array, staged: _Staged) -> list[Array]:
    call, thread = staged.call, _ieee_thread()

    def compute(context: Any, buffers: Buffers) -> None:
        def view(name: str, spec: Spec) -> HostArray:
            empty = not spec.size
            return np.empty(spec.shape, spec.dtype.numpy) if empty else np.asarray(buffers[name])

        args = {name: view(name, spec) for name, spec in call.args.items()}
        for name, result in thread.submit(run_reference, call, args).result().items():
            view(name, call.outputs[name])[...] = result

    return _stage(compute, call, {}, arrays)


def _result_types(*arrays: Array, staged: _Staged) -> list[Any]:
    return [ShapedArray(spec.shape, spec.dtype.numpy) for spec in staged.call.outputs.values()]


def _run_without_jit(*arrays: Array, staged: _Staged) -> Any:
    with jax.disable_jit(False):
        return staged.jitted(*arrays)


def _refuse_gradient(*args: Any, staged: _Staged) -> NoReturn:
    raise NotImplementedError(
        f"JAX cannot differentiate te_rtc's {staged}; give it a rule with jax.custom_vjp, "
        "or put jax.lax.stop_gradient on its inputs"
    )


def _refuse_vmap(*args: Any, staged: _Staged) -> NoReturn:
    raise NotImplementedError(
        f"jax.vmap cannot map te_rtc's {staged}; pass the whole batch, or use jax.lax.map"
    )


_primitive = Primitive("te_rtc")
_primitive.multiple_results = True
_primitive.def_abstract_eval(_result_types)
_primitive.def_impl(_run_without_jit)
mlir.register_lowering(_primitive, mlir.lower_fun(_stage_kernels), platform="cuda")
mlir.register_lowering(_primitive, mlir.lower_fun(_stage_reference), platform="cpu")
ad.primitive_jvps[_primitive] = _refuse_gradient
batching.primitive_batchers[_primitive] = _refuse_vmap
pytrees.register()
