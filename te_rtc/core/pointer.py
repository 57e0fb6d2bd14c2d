"""An address within a plan."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Pointer:
    buffer: str  # an input, an output or a piece of scratch
    offset: int = 0  # in bytes

    def __add__(self, nbytes: int) -> "Pointer":
        return Pointer(self.buffer, self.offset + nbytes)
