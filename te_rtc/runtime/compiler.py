"""Turns a kernel into machine code with NVRTC, once per machine. Needs no GPU."""

import hashlib
import json
import re
import threading
import warnings
from collections import Counter, defaultdict
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from te_rtc.core.errors import CudaError, SetupError
from te_rtc.core.gpu import Gpu
from te_rtc.core.kernel import Kernel
from te_rtc.core.libraries import MIN_NVRTC, MIN_NVRTC_FOR_CAPABILITY, dotted
from te_rtc.runtime import bindings
from te_rtc.runtime import cache as disk

# Inside the package when installed from a wheel, beside it in a checkout.
_PACKAGE = Path(__file__).resolve().parents[1]
SOURCE_ROOT = next(p / "cuda_src" for p in (_PACKAGE, _PACKAGE.parent) if (p / "cuda_src").is_dir())

# Kernels ask for each fused multiply-add by name, so that every path rounds alike. They use no
# texture and no device runtime, whose declarations --minimal spares each compile.
_OPTIONS = ("--std=c++20", "--device-as-default-execution-space", "--fmad=false", "--minimal")
_INCLUDE = re.compile(r'^#include "(.+)"', re.MULTILINE)


class Binary(NamedTuple):
    image: bytes  # a cubin, or PTX for a forced capability
    symbol: str
    log: str  # with the assembler's report of registers and spills


class CacheStats(NamedTuple):
    compiled: int  # kernels that this process has compiled
    loaded: int  # kernels that it has read from the disk cache


_binaries: dict[str, Binary] = {}
_locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)
_origins: list[str] = []
_reported: set[str] = set()  # the reasons for a miss that have had their warning


def cache_stats() -> CacheStats:
    """How many kernels this process has compiled, and how many it has loaded from disk."""
    counts = Counter(_origins)
    return CacheStats(counts["compiled"], counts["loaded"])


@cache
def nvrtc_version() -> tuple[int, int]:
    nvrtc, advice = bindings.load("nvrtc"), bindings.install_advice(bindings.major_version())
    try:
        _, major, minor = nvrtc.nvrtcVersion()
    except RuntimeError as error:
        raise SetupError(
            f"cuda-bindings {bindings.major_version()} finds no NVRTC of its version; {advice}"
        ) from error
    if (major, minor) < MIN_NVRTC:
        found, needed = dotted((major, minor)), dotted(MIN_NVRTC)
        raise SetupError(f"found NVRTC {found}, but {needed} or later is needed; {advice}")
    return major, minor


@cache
def _shipped_sources() -> dict[str, str]:
    """Read once, so that a process compiles the very text that it hashes."""
    files = sorted(SOURCE_ROOT.rglob("*.cu*"))
    return {file.relative_to(SOURCE_ROOT).as_posix(): file.read_text("utf-8") for file in files}


def sources_of(source: str) -> dict[str, str]:
    """The text of a file and of all that it includes, by name."""
    shipped, found, pending = _shipped_sources(), {}, [source]
    while pending:
        if (name := pending.pop()) not in found:
            found[name] = shipped[name] if name in shipped else Path(name).read_text("utf-8")
            pending += _INCLUDE.findall(found[name])
    return found


def compile_kernel(kernel: Kernel, gpu: Gpu) -> Binary:
    """The kernel's code for `gpu`: from memory, else from disk, else from NVRTC."""
    key = _key(kernel, gpu)
    with _locks[key]:
        if key in _binaries:
            return _binaries[key]
        if stored := disk.read(key, disk.KERNEL):
            symbol, log, image = stored.split(b"\0", 2)
            _binaries[key] = Binary(image, symbol.decode(), log.decode())
            _origins.append("loaded")
        else:
            _report_miss(kernel, gpu, disk.miss_reasons(key, disk.KERNEL))
            _binaries[key] = _compile(kernel, gpu)
            _origins.append("compiled")
            disk.write_or_warn(key, disk.KERNEL, _label(kernel, gpu), _payload(_binaries[key]))
        return _binaries[key]


def is_cached(kernel: Kernel, gpu: Gpu) -> bool:
    """Whether the kernel is in memory or on disk. It does not wait for a compile in progress."""
    key = _key(kernel, gpu)
    return key in _binaries or disk.read(key, disk.KERNEL) is not None


def is_on_disk(kernel: Kernel, gpu: Gpu) -> bool:
    return disk.read(_key(kernel, gpu), disk.KERNEL) is not None


def compile_to_disk(kernel: Kernel, gpu: Gpu) -> None:
    """Compiles ahead of use, so a miss is no error. Raises OSError if the cache is not writable."""
    disk.write(_key(kernel, gpu), disk.KERNEL, _label(kernel, gpu), _payload(_compile(kernel, gpu)))


def _key(kernel: Kernel, gpu: Gpu) -> str:
    text = [*kernel.labelled_unit(gpu), sources_of(kernel.source)]
    identity = json.dumps([*text, _options(gpu), nvrtc_version()])
    return hashlib.sha256(identity.encode()).hexdigest()


def _label(kernel: Kernel, gpu: Gpu) -> str:
    return f"{kernel.name} for {gpu.target}, NVRTC {dotted(nvrtc_version())}"


def _payload(binary: Binary) -> bytes:
    return f"{binary.symbol}\0{binary.log}\0".encode() + binary.image


def _report_miss(kernel: Kernel, gpu: Gpu, reasons: list[str]) -> None:
    """Raises if a miss may not be compiled, and else warns once of each reason."""
    settings = disk.Settings.now()
    if not settings.compiles:
        advice = (
            "Run te-rtc precompile with this version of te_rtc and of NVRTC, or make the call once "
            "with TE_RTC_CACHE_MISS unset."
        )
        raise SetupError(
            f"TE_RTC_CACHE_MISS is 'error', and {' or '.join(map(str, settings.folders))} has no "
            f"kernel {_label(kernel, gpu)}, with {kernel.config}. " + " ".join([*reasons, advice])
        )
    for reason in set(reasons) - _reported:
        _reported.add(reason)
        warnings.warn(f"te_rtc compiles, as its cache {reason}", RuntimeWarning, stacklevel=2)


def _options(gpu: Gpu) -> list[str]:
    report = [] if gpu.forced else ["--ptxas-options=--verbose"]
    return [*_OPTIONS, *report, f"--gpu-architecture={gpu.target}"]


def _check(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise CudaError(f"NVRTC failed with {result[0].name}")
    return result[-1]


def _fetch(program: Any, what: str) -> bytes:
    nvrtc = bindings.load("nvrtc")
    # Not bytes: those of length 1, as for an empty log, are shared by the whole interpreter.
    buffer = bytearray(_check(getattr(nvrtc, f"nvrtcGet{what}Size")(program)))
    _check(getattr(nvrtc, f"nvrtcGet{what}")(program, buffer))
    return bytes(buffer)


def _compile(kernel: Kernel, gpu: Gpu) -> Binary:
    nvrtc, sources = bindings.load("nvrtc"), sources_of(kernel.source)
    unit, instance = kernel.labelled_unit(gpu)
    if gpu.capability not in _check(nvrtc.nvrtcGetSupportedArchs()):
        floor = MIN_NVRTC_FOR_CAPABILITY.get(gpu.capability)
        wheel = f"NVRTC {dotted(floor)} or later" if floor else "a newer NVRTC wheel"
        raise SetupError(
            f"NVRTC {dotted(nvrtc_version())} cannot compile for {gpu.target}; install {wheel}"
        )
    names, texts = [name.encode() for name in sources], [t.encode() for t in sources.values()]
    program = _check(nvrtc.nvrtcCreateProgram(unit.encode(), b"unit.cu", len(names), texts, names))
    try:
        _check(nvrtc.nvrtcAddNameExpression(program, instance.encode()))
        options = [option.encode() for option in _options(gpu)]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = _fetch(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status:
            raise CudaError(f"NVRTC could not compile {instance} for {gpu.target}:\n{log}\n{unit}")
        symbol = _check(nvrtc.nvrtcGetLoweredName(program, instance.encode())).decode()
        return Binary(_fetch(program, "PTX" if gpu.forced else "CUBIN"), symbol, log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
