"""The capability table: the one place that says which GPU takes which path."""

from dataclasses import dataclass
from enum import Enum

MIN_CAPABILITY = 80
_REGISTERS = 65536  # of an SM
_RESERVED_SHARED = 1024  # bytes that the driver adds to each block
_MOST_BLOCKS = 16  # that every SM can hold


class Feature(Enum):
    """Kernels see each as the macro TE_HAS_<NAME>, 0 or 1."""

    FP8_CONVERSION = 89, "hardware FP8 conversion"
    FP8_GEMM = 89, "FP8 tensor cores"
    TMA = 90, "TMA and mbarrier pipelines"
    CLUSTERS = 90, "thread-block clusters"
    DEPENDENT_LAUNCH = 90, "programmatic dependent launch"
    WARPGROUP_MMA = 90, "warpgroup matrix products", False
    E8M0_CONVERSION = 100, "hardware E8M0 conversion"

    def __init__(self, since: int, description: str, lasts: bool = True) -> None:
        self.since = since
        self.description = description
        self.lasts = lasts  # whether newer GPUs have it too


@dataclass(frozen=True)
class Gpu:
    """All that a plan may depend on."""

    capability: int  # 90 for compute capability 9.0
    sms: int
    shared_bytes: int  # the most that one block can have
    forced: bool = False  # the card is newer than `capability`, and its driver compiles our PTX

    def has(self, feature: Feature) -> bool:
        if feature.lasts:
            return self.capability >= feature.since
        return self.capability == feature.since and not self.forced

    def resident_blocks(self, threads: int, registers: int, shared_bytes: int) -> int:
        """How many such blocks to count on in one SM; at least one."""
        most_threads = 2048 if self.capability in (80, 90, 100) else 1536
        by_shared = (self.shared_bytes + _RESERVED_SHARED) // (shared_bytes + _RESERVED_SHARED)
        by_threads = min(most_threads, _REGISTERS // registers) // threads
        return max(1, min(by_shared, by_threads, _MOST_BLOCKS))

    @property
    def target(self) -> str:
        """NVRTC's name for the architecture."""
        if self.forced:
            return f"compute_{self.capability}"
        return f"sm_{self.capability}{'a' if self.capability >= 90 else ''}"


# A typical card of each architecture, to plan and compile for where there is none.
ARCHITECTURES = {
    gpu.capability: gpu
    for gpu in (
        Gpu(80, 108, 163 * 1024),  # A100
        Gpu(86, 84, 99 * 1024),  # A40
        Gpu(89, 142, 99 * 1024),  # L40S
        Gpu(90, 132, 227 * 1024),  # H100, H200
        Gpu(100, 148, 227 * 1024),  # B200
        Gpu(120, 170, 99 * 1024),  # RTX 5090
    )
}
