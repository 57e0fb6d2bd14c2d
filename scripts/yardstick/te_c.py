"""Call Transformer Engine's released C library (2.21) on torch tensors: a peer and an oracle.

The library aborts the process on a call that it refuses: call it under `isolation`.
"""

import ctypes
import importlib.util
import os
import shutil
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch

# NVTEScalingMode, NVTETensorParam and NVTEDType, from transformer_engine.h.
TENSOR_SCALING, BLOCK_1X128, BLOCK_128X128 = 0, 2, 3
PARTS = ("data", "colwise", "scale", "amax", "scale_inv", "colwise_scale_inv")
DTYPES = {
    torch.uint8: 0,
    torch.int32: 2,
    torch.int64: 3,
    torch.float32: 4,
    torch.float16: 5,
    torch.bfloat16: 6,
    torch.float8_e4m3fn: 7,
    torch.float8_e5m2: 8,
}
WORKSPACE = object()  # stands for the workspace among the arguments of `bind`


class _Shape(ctypes.Structure):
    _fields_ = (("data", ctypes.c_size_t * 15), ("ndim", ctypes.c_size_t))


class _BasicTensor(ctypes.Structure):
    _fields_ = (("pointer", ctypes.c_void_p), ("dtype", ctypes.c_int), ("shape", _Shape))


def _installed(package: str, pattern: str) -> list[Path]:
    spec = importlib.util.find_spec(package)
    roots = spec.submodule_search_locations or [] if spec else []
    return sorted(path for root in roots for path in Path(root).glob(pattern))


def library_path() -> Path | None:
    """TE_LIBRARY, else the library of an installed Transformer Engine."""
    if "TE_LIBRARY" in os.environ:
        return Path(os.environ["TE_LIBRARY"])
    return next(iter(_installed("transformer_engine", "**/libtransformer_engine.so")), None)


@cache
def library() -> ctypes.CDLL:
    path = library_path()
    if path is None:
        raise FileNotFoundError("no Transformer Engine: install it, or see yardstick/pack.sh")
    for pattern in ("libnvrtc.so.*", "libnccl.so.2", "libcudnn*.so.9"):
        for dependency in _installed("nvidia", f"*/lib/{pattern}"):
            ctypes.CDLL(str(dependency), ctypes.RTLD_GLOBAL)
    # It compiles some kernels with NVRTC. A toolkit's headers are complete; wheels' may not be.
    nvcc = shutil.which("nvcc")
    toolkit = [Path(nvcc).resolve().parents[1] / "include"] if nvcc else []
    for folder in toolkit + _installed("nvidia", "*/include"):
        if (folder / "cuda_runtime.h").exists():
            os.environ.setdefault("NVTE_CUDA_INCLUDE_DIR", str(folder))
    loaded = ctypes.CDLL(str(path))
    loaded.nvte_create_tensor.restype = ctypes.c_void_p
    loaded.nvte_create_quantization_config.restype = ctypes.c_void_p
    loaded.nvte_get_tensor_param.restype = _BasicTensor
    return loaded


class Tensor:
    """An NVTETensor over torch tensors, which it keeps alive. Keywords are the names in PARTS."""

    def __init__(self, mode: int = TENSOR_SCALING, /, **parts: torch.Tensor) -> None:
        self._as_parameter_ = ctypes.c_void_p(library().nvte_create_tensor(mode))
        self.parts: dict[str, torch.Tensor] = {}
        for name, part in parts.items():
            self.set(name, part)

    def set(self, name: str, part: torch.Tensor) -> None:
        if not part.is_contiguous():
            raise ValueError(f"{name} has strides {part.stride()}; use a contiguous tensor")
        self.parts[name] = part
        shape = _Shape((ctypes.c_size_t * 15)(*part.shape), part.dim())
        basic = _BasicTensor(part.data_ptr(), DTYPES[part.dtype], shape)
        handle = ctypes.byref(self._as_parameter_)
        library().nvte_set_tensor_param(handle, PARTS.index(name), ctypes.byref(basic))


class Vector:
    """A std::vector<NVTETensor> argument: the C++ ABI passes the address of its three pointers."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._tensors = [Tensor(data=tensor) for tensor in tensors]
        self._items = (ctypes.c_void_p * len(tensors))(*(t._as_parameter_ for t in self._tensors))
        begin = ctypes.addressof(self._items)
        end = begin + ctypes.sizeof(self._items)
        self._as_parameter_ = (ctypes.c_void_p * 3)(begin, end, end)


def config(*, power_of_two: bool = False, epsilon: float = 0.0) -> ctypes.c_void_p:
    """An NVTEQuantizationConfig."""
    handle = ctypes.c_void_p(library().nvte_create_quantization_config())
    values: list[Any] = [ctypes.c_bool(power_of_two), ctypes.c_float(epsilon)]
    for attribute, value in enumerate(values):
        size = ctypes.c_size_t(ctypes.sizeof(value))
        library().nvte_set_quantization_config_attribute(
            handle, attribute, ctypes.byref(value), size
        )
    return handle


def bind(name: str, *args: object) -> Callable[[], None]:
    """A closure that runs nvte_<name>(*args, stream) on torch's current stream."""
    workspace = Tensor()

    def convert(arg: object) -> object:
        if isinstance(arg, torch.Tensor):
            return Tensor(data=arg)
        if isinstance(arg, float):
            return ctypes.c_float(arg)
        return workspace if arg is WORKSPACE else arg

    function, converted = getattr(library(), f"nvte_{name}"), [convert(arg) for arg in args]

    def call() -> None:
        function(*converted, ctypes.c_void_p(torch.cuda.current_stream().cuda_stream))

    if any(arg is WORKSPACE for arg in args):
        call()  # with an empty workspace, the call only reports the size that it needs
        need = library().nvte_get_tensor_param(workspace, PARTS.index("data"))
        dtype = next(key for key, code in DTYPES.items() if code == need.dtype)
        workspace.set("data", zeros(*need.shape.data[: need.shape.ndim], dtype=dtype))
    return call


def zeros(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.zeros(shape, dtype=dtype, device="cuda")


def tensor_scaled(
    rows: int,
    cols: int,
    dtype: torch.dtype = torch.float8_e4m3fn,
    *,
    scale: float = 1.0,
    both: bool = False,
) -> Tensor:
    """An output with one scale; `both` adds the transposed copy."""
    data, scale_inv = zeros(rows, cols, dtype=dtype), zeros(1)
    out = Tensor(data=data, scale=zeros(1) + scale, amax=zeros(1), scale_inv=scale_inv)
    if both:
        out.set("colwise", zeros(cols, rows, dtype=dtype))
        out.set("colwise_scale_inv", scale_inv)
    return out


def block_scaled(
    rows: int, cols: int, mode: int, dtype: torch.dtype = torch.float8_e4m3fn, *, both: bool = False
) -> Tensor:
    """An output with a scale for each block; the scales' last axis is padded to a multiple of 4."""

    def scales(m: int, n: int) -> torch.Tensor:
        across, down = -(-n // 128), -(-m // 128)
        outer, inner = (across, m) if mode == BLOCK_1X128 else (down, across)
        return zeros(outer, -(-inner // 4) * 4)

    out = Tensor(mode, data=zeros(rows, cols, dtype=dtype), scale_inv=scales(rows, cols))
    if both:
        out.set("colwise", zeros(cols, rows, dtype=dtype))
        out.set("colwise_scale_inv", scales(cols, rows))
    return out


def bind_current_scaling(
    x: torch.Tensor, out: Tensor, options: ctypes.c_void_p
) -> Callable[[], None]:
    """The three calls of Transformer Engine's current-scaling quantizer."""
    without_amax = Tensor(**{name: part for name, part in out.parts.items() if name != "amax"})
    steps = (
        bind("compute_amax", x, out),
        bind("compute_scale_from_amax", out, options),
        bind("quantize", x, without_amax),
    )

    def call() -> None:
        for step in steps:
            step()

    return call
