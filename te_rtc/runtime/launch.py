"""A launch made ready for the driver, so that a warm call only writes addresses."""

import ctypes
from collections.abc import Mapping
from typing import Any

from te_rtc.core.gpu import Feature, Gpu
from te_rtc.core.plan import TALLY, Launch, TensorMap
from te_rtc.runtime import driver
from te_rtc.runtime.arguments import POINTER_BYTES, TENSOR_MAP_BYTES, lay_out
from te_rtc.runtime.devices import Device
from te_rtc.runtime.driver import check

_STRUCT_ALIGN = 128


class BoundLaunch:
    """Owns its argument struct, so one thread at a time may call it."""

    def __init__(self, launch: Launch, device: Device, gpu: Gpu, slots: Mapping[str, int]) -> None:
        self._cuda = driver.api()
        self._function = device.function(launch.kernel, gpu)
        self._config = _launch_config(launch, gpu)
        self._tallies = device.tallies
        self._stream: int | None = None
        self._handle: Any = None

        layout = lay_out(launch.args)
        self._memory = ctypes.create_string_buffer(len(layout.image) + _STRUCT_ALIGN)
        skip = -ctypes.addressof(self._memory) % _STRUCT_ALIGN
        struct = ctypes.addressof(self._memory) + skip
        ctypes.memmove(struct, bytes(layout.image), len(layout.image))
        self._table = ctypes.c_void_p(struct)  # the driver takes a table of one parameter
        self._table_address = ctypes.addressof(self._table)

        whole_words = len(layout.image) - len(layout.image) % POINTER_BYTES
        self._words = memoryview(self._memory).cast("B")[skip : skip + whole_words].cast("Q")
        words = [(offset // POINTER_BYTES, pointer) for offset, pointer in layout.pointers]
        self._pointers = [(w, slots[p.buffer], p.offset) for w, p in words if p != TALLY]
        self._tally_word = next((word for word, pointer in words if pointer == TALLY), None)
        self._maps = [
            _MapSlot(spec, struct + offset, slots[spec.base.buffer])
            for offset, spec in layout.tensor_maps
        ]

    def __call__(self, addresses: list[int], stream: int) -> None:
        words = self._words
        for word, slot, offset in self._pointers:
            words[word] = addresses[slot] + offset
        for tensor_map in self._maps:
            if addresses[tensor_map.slot] != tensor_map.address:
                tensor_map.point_at(addresses[tensor_map.slot])
        if stream != self._stream:
            self._config.hStream = self._handle = self._cuda.CUstream(stream)
            self._stream = stream
        if self._tally_word is not None:
            words[self._tally_word] = self._tallies.address(stream, self._handle)
        result = self._cuda.cuLaunchKernelEx(self._config, self._function, self._table_address, 0)
        if result[0]:
            check(result)


def _launch_config(launch: Launch, gpu: Gpu) -> Any:
    cuda = driver.api()
    config = cuda.CUlaunchConfig()
    config.gridDimX, config.blockDimX = launch.blocks, launch.threads
    config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
    config.sharedMemBytes = launch.shared_bytes
    attributes = []

    def add(name: str) -> Any:
        attributes.append(cuda.CUlaunchAttribute())
        attributes[-1].id = getattr(cuda.CUlaunchAttributeID, f"CU_LAUNCH_ATTRIBUTE_{name}")
        return attributes[-1].value

    if gpu.has(Feature.DEPENDENT_LAUNCH):
        add("PROGRAMMATIC_STREAM_SERIALIZATION").programmaticStreamSerializationAllowed = 1
    if launch.cluster > 1:
        size = add("CLUSTER_DIMENSION").clusterDim
        size.x, size.y, size.z = launch.cluster, 1, 1
    if attributes:
        config.attrs, config.numAttrs = attributes, len(attributes)
    return config


class _MapSlot:
    """A tensor map inside an argument struct: encoded once, then only moved to new addresses."""

    def __init__(self, spec: TensorMap, location: int, slot: int) -> None:
        self.slot = slot
        self.address: int | None = None
        self._spec, self._location = spec, location
        self._cuda = driver.api()
        self._map = self._cuda.CUtensorMap(_ptr=location)

    def point_at(self, address: int) -> None:
        base = address + self._spec.base.offset
        if self.address is None:
            encoded = _encode(self._spec, base)
            ctypes.memmove(self._location, encoded.getPtr(), TENSOR_MAP_BYTES)
        else:
            check(self._cuda.cuTensorMapReplaceAddress(self._map, base))
        self.address = address


def _encode(spec: TensorMap, base: int) -> Any:
    cuda = driver.api()
    element = f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * spec.dtype.size}"  # TMA only moves bits
    swizzle = f"CU_TENSOR_MAP_SWIZZLE_{'128B' if spec.swizzled else 'NONE'}"
    return check(
        cuda.cuTensorMapEncodeTiled(
            getattr(cuda.CUtensorMapDataType, element),
            len(spec.shape),
            base,
            [cuda.cuuint64_t(extent) for extent in reversed(spec.shape)],
            [cuda.cuuint64_t(pitch) for pitch in reversed(spec.pitches)],
            [cuda.cuuint32_t(extent) for extent in reversed(spec.box)],
            [cuda.cuuint32_t(1) for _ in spec.shape],
            cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(cuda.CUtensorMapSwizzle, swizzle),
            cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )
