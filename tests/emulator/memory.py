"""The emulated GPU's memory: poisoned pages between guards that no access survives."""

import ctypes
import mmap
from dataclasses import dataclass

import numpy as np
from numpy.lib.array_utils import byte_bounds

from te_rtc.core.spec import VECTOR_BYTES, round_up
from tests.emulator import KernelError

GUARD_BYTES = 1 << 26  # only address space; wide, so that a stray row lands in it too

_libc = ctypes.CDLL(None)
_libc.mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


@dataclass(frozen=True)
class Buffer:
    """A named array that is to be copied in. With `poisoned`, only its layout is."""

    name: str
    array: np.ndarray
    writable: bool
    poisoned: bool = False

    @property
    def span(self):
        """The offsets of its first byte and of the one after its last."""
        return tuple(end - self.array.ctypes.data for end in byte_bounds(self.array))


def _bits(array):
    return array.view(f"u{array.itemsize}")


class Region:
    """Pages for buffers that overlap in host memory, and so must here.

    The buffers keep their addresses modulo `align`, and lie as close to one of the guards as that
    allows. Reads of the slack give poison, and writes to it are found by `check`.
    """

    def __init__(self, buffers, poison, at_end, align=VECTOR_BYTES):
        lows, highs = zip(*(byte_bounds(buffer.array) for buffer in buffers), strict=True)
        low = min(lows) - min(lows) % align
        span = round_up(max(highs) - low, align)
        self.buffers, self.nbytes = buffers, round_up(span, mmap.PAGESIZE)
        self.writable = any(buffer.writable for buffer in buffers)
        self.protection = mmap.PROT_READ | mmap.PROT_WRITE * self.writable

        # Unmapped when the last view of it goes.
        self._map = mmap.mmap(-1, self.nbytes + 2 * GUARD_BYTES, mmap.MAP_PRIVATE, prot=0)
        self.start = np.frombuffer(self._map, np.uint8).ctypes.data + GUARD_BYTES
        self._protect(mmap.PROT_READ | mmap.PROT_WRITE)
        self._pages = np.ctypeslib.as_array((ctypes.c_uint8 * self.nbytes).from_address(self.start))
        self._shift = (self.nbytes - span) * at_end - low

        self._pages[:] = poison
        for buffer in buffers:
            if not buffer.poisoned:
                self._view(self._pages, buffer)[...] = _bits(buffer.array)
        self._before = self._pages.copy() if self.writable else None
        self._protect(self.protection)

    def _protect(self, protection):
        if _libc.mprotect(self.start, self.nbytes, protection):
            raise MemoryError(f"could not map {self.nbytes} bytes")

    def _view(self, pages, buffer):
        bits = _bits(buffer.array)
        offset = self.address(buffer) - self.start
        return np.ndarray(bits.shape, bits.dtype, pages, offset, bits.strides)

    def address(self, buffer):
        return self.start + buffer.array.ctypes.data + self._shift

    def read(self, buffer):
        """A copy of the buffer's elements, as unsigned integers."""
        return self._view(self._pages, buffer).copy()

    def check(self):
        """Raises if anything has changed but the writable buffers."""
        if not self.writable:
            return
        for buffer in self.buffers:
            if buffer.writable:
                self._view(self._before, buffer)[...] = self._view(self._pages, buffer)
        if (changed := np.flatnonzero(self._before != self._pages)).size:
            raise KernelError(f"write out of bounds {locate([self], self.start + int(changed[0]))}")


def locate(regions, address):
    """An address in words, by the nearest buffer."""
    places = []
    for region in regions:
        for buffer in region.buffers:
            offset = address - region.address(buffer)
            low, high = buffer.span
            text = f"at byte {offset} of {buffer.name}, which spans [{low}, {high})"
            places.append((max(low - offset, offset - high + 1), text))
    distance, text = min(places, default=(GUARD_BYTES, ""))
    return text if distance < GUARD_BYTES else f"at {address:#x}, far from every buffer"


def allocate(shape, dtype, align=VECTOR_BYTES):
    """An uninitialised dense array at an aligned address."""
    nbytes = np.prod(shape, dtype=int) * np.dtype(dtype).itemsize
    raw = np.empty(nbytes + align, np.uint8)
    return np.ndarray(shape, dtype, raw, -raw.ctypes.data % align)


class Memory:
    """The buffers of one run of a plan. An empty one has a null address, as on the GPU."""

    def __init__(self, buffers, poison, at_end):
        groups, end = [], 0
        for buffer in sorted(buffers, key=lambda buffer: byte_bounds(buffer.array)):
            if buffer.array.size:
                low, high = byte_bounds(buffer.array)
                if low >= end:
                    groups.append([])
                groups[-1].append(buffer)
                end = max(end, high)
        self.regions = [Region(group, poison, at_end) for group in groups]
        self._homes = {b.name: (region, b) for region in self.regions for b in region.buffers}
        self.addresses = {buffer.name: 0 for buffer in buffers}
        self.addresses.update({name: r.address(b) for name, (r, b) in self._homes.items()})

    def address(self, pointer):
        if pointer.buffer not in self.addresses:
            raise KernelError(f"the plan names {pointer.buffer}, which the call does not have")
        return self.addresses[pointer.buffer] + pointer.offset

    def require(self, pointer, nbytes, write=False):
        """Raises unless the bytes lie within the pointer's buffer. None stands for no access."""
        if pointer is None or nbytes == 0:
            return
        _, buffer = self._homes.get(pointer.buffer, (None, None))
        low, high = buffer.span if buffer else (0, 0)
        if not low <= pointer.offset <= pointer.offset + nbytes <= high:
            raise KernelError(f"{nbytes} bytes at {pointer} are out of bounds [{low}, {high})")
        if write and not buffer.writable:
            raise KernelError(f"write to an input at {pointer}")

    def read(self, name):
        region, buffer = self._homes[name]
        return region.read(buffer)
