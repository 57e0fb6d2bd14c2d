"""The GPUs of this machine, their contexts, and the kernels loaded in each."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

from te_rtc.core.errors import SetupError
from te_rtc.core.gpu import ARCHITECTURES, MIN_CAPABILITY, Gpu
from te_rtc.core.kernel import Kernel
from te_rtc.core.libraries import dotted
from te_rtc.core.plan import Plan
from te_rtc.runtime import bindings, cublaslt, driver, warmup
from te_rtc.runtime.compiler import compile_kernel, nvrtc_version
from te_rtc.runtime.counters import Counters
from te_rtc.runtime.driver import check

forced_capability: int | None = None  # set by interop.dispatch.forced_capability

_devices: dict[int, "Device"] = {}
_lock = threading.Lock()


def count() -> int:
    """How many GPUs there are: 0 with no driver."""
    try:
        return int(check(driver.api().cuDeviceGetCount()))
    except SetupError:
        return 0


def driver_version() -> tuple[int, int]:
    """The newest CUDA version that the driver supports."""
    version = check(driver.api().cuDriverGetVersion())
    return version // 1000, version % 1000 // 10


def get(ordinal: int) -> "Device":
    with _lock:
        if ordinal not in _devices:
            _devices[ordinal] = Device(ordinal)
        return _devices[ordinal]


class Device:
    def __init__(self, ordinal: int) -> None:
        cuda = driver.api()
        self.ordinal = ordinal
        self._handle = check(cuda.cuDeviceGet(ordinal))
        self._contexts: dict[tuple[int, int], Context] = {}
        self.name: str = check(cuda.cuDeviceGetName(256, self._handle)).split(b"\0")[0].decode()
        major, minor = (self._attribute(f"COMPUTE_CAPABILITY_{x}") for x in ("MAJOR", "MINOR"))
        self.hardware = Gpu(
            capability=10 * major + minor,
            sms=self._attribute("MULTIPROCESSOR_COUNT"),
            shared_bytes=self._attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        )

    def _attribute(self, name: str) -> int:
        cuda = driver.api()
        attribute = getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(check(cuda.cuDeviceGetAttribute(attribute, self._handle)))

    @property
    def gpu(self) -> Gpu:
        """What to plan for: the hardware, unless a lower capability is forced."""
        own, forced = self.hardware, forced_capability
        if own.capability < MIN_CAPABILITY:
            raise SetupError(
                f"{self.name} has compute capability {own.capability / 10}; te_rtc needs "
                f"{MIN_CAPABILITY / 10} (Ampere) or later"
            )
        if forced is None or forced == own.capability:
            return own
        if forced > own.capability:
            raise SetupError(f"{self.name} cannot run compute capability {forced / 10}")
        shared_bytes = min(own.shared_bytes, ARCHITECTURES[forced].shared_bytes)
        return replace(own, capability=forced, shared_bytes=shared_bytes, forced=True)

    def plan(self, planner: Callable[[Gpu], Plan]) -> Plan:
        """The planner's plan for this GPU, in which cuBLASLt can run every Matmul soundly."""
        return self.settle(planner)[1]

    def settle(self, planner: Callable[[Gpu], Plan]) -> tuple[Gpu, Plan]:
        """Returns `plan`'s result and the Gpu that it is for, which adds cuBLASLt's version and
        refusals to `gpu`.

        The planner must be pure. It is called again for the process's first Matmul, which loads
        the library, and whenever the library refuses one.
        """
        gpu = replace(self.gpu, cublaslt=cublaslt.loaded_version())
        plan = planner(gpu)
        if not plan.matmuls:
            return gpu, plan
        if gpu.cublaslt is None:
            gpu = replace(gpu, cublaslt=cublaslt.library().version)
            plan = planner(gpu)
        with self.current() as context, driver.relaxed_capture():
            while True:
                problems = {step.problem for step in plan.matmuls}
                refused = {each for each in problems if not cublaslt.choice(each, context)}
                if not refused:
                    return gpu, plan
                if last_resorts := refused & gpu.refused:
                    raise cublaslt.refusal(last_resorts.pop())
                gpu = replace(gpu, refused=gpu.refused | refused)
                plan = planner(gpu)

    @cached_property
    def primary(self) -> "Context":
        """The context that the frameworks use, unless their caller has chosen another."""
        return self._context(check(driver.api().cuDevicePrimaryCtxRetain(self._handle)))

    @contextmanager
    def current(self) -> Iterator["Context"]:
        """The thread's own context if it is on this GPU, as a green context may be. Otherwise the
        primary context, which is made current for the block."""
        cuda = driver.api()
        handle = check(cuda.cuCtxGetCurrent())
        if int(handle) and int(check(cuda.cuCtxGetDevice())) == int(self._handle):
            yield self._context(handle)
            return
        check(cuda.cuCtxPushCurrent(self.primary.handle))
        try:
            yield self.primary
        finally:
            cuda.cuCtxPopCurrent()

    def _context(self, handle: Any) -> "Context":
        # A new context may get the handle of one that was destroyed, but never its id.
        key = int(handle), int(check(driver.api().cuCtxGetId(handle)))
        return self._contexts.get(key) or self._contexts.setdefault(key, Context(self, handle))


class Context:
    """A CUDA context and what we keep in it. It must be current while it is used."""

    def __init__(self, device: Device, handle: Any) -> None:
        self.device, self.handle = device, handle
        self.counters = Counters()
        self._functions: dict[tuple[Kernel, Gpu], Any] = {}

    def start_first_kernels(self, likely: Callable[[], Iterable[Kernel]], gpu: Gpu) -> None:
        """Compiles them in the background, if the context has not loaded any kernel yet."""
        if not self._functions:
            warmup.start_missing(likely(), gpu)

    def compile(
        self, kernels: Iterable[Kernel], gpu: Gpu, upcoming: Callable[[], Iterable[Kernel]]
    ) -> None:
        """Compiles the missing kernels in parallel, so that `function` has only to load them."""
        if new := [kernel for kernel in kernels if (kernel, gpu) not in self._functions]:
            _require_matching_driver(gpu)
            warmup.compile_missing(new, gpu, upcoming)

    def function(self, kernel: Kernel, gpu: Gpu) -> Any:
        """The loaded kernel."""
        if (kernel, gpu) not in self._functions:
            self._functions.setdefault((kernel, gpu), self._load(kernel, gpu))
        return self._functions[kernel, gpu]

    def _load(self, kernel: Kernel, gpu: Gpu) -> Any:
        _require_matching_driver(gpu)
        cuda, binary = driver.api(), compile_kernel(kernel, gpu)
        module = check(cuda.cuModuleLoadData(binary.image))
        function = check(cuda.cuModuleGetFunction(module, binary.symbol.encode()))
        limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        check(cuda.cuFuncSetAttribute(function, limit, gpu.shared_bytes))
        return function


def _require_matching_driver(gpu: Gpu) -> None:
    """A cubin runs on any driver of its major version; PTX needs one as new as its compiler."""
    have, compiler = driver_version(), nvrtc_version()
    if have < (compiler if gpu.forced else (compiler[0], 0)):
        raise SetupError(
            f"found NVRTC {dotted(compiler)}, but the driver supports only CUDA "
            f"{dotted(have)}; update the driver, or {bindings.install_advice(have[0])}"
        )
