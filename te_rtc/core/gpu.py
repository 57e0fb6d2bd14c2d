"""The capability table: the one place that says which GPU takes which path."""

from dataclasses import dataclass
from enum import Enum

from te_rtc.core import libraries
from te_rtc.core.libraries import CublasFault, Version
from te_rtc.core.matmul import Problem

MIN_CAPABILITY = 80
WARP = 32  # threads
_REGISTERS = 65536  # of an SM
_RESERVED_SHARED = 1024  # bytes that the driver adds to each block
_MOST_BLOCKS = 16  # that every SM can hold
_EVER = 1000  # past every capability


class Feature(Enum):
    """Kernels see each as the macro TE_HAS_<NAME>, 0 or 1."""

    FP8_CONVERSION = 89, "hardware FP8 conversion"
    FP8_GEMM = 89, "FP8 tensor cores"
    TMA = 90, "TMA and mbarrier pipelines"
    CLUSTERS = 90, "thread-block clusters"
    DEPENDENT_LAUNCH = 90, "programmatic dependent launch"
    WARPGROUP_MMA = 90, "warpgroup MMA", False
    E8M0_CONVERSION = 100, "hardware E8M0 conversion"
    E2M1_CONVERSION = 100, "hardware E2M1 conversion"

    def __init__(self, since: int, description: str, lasts: bool = True) -> None:
        self.since = since
        self.description = description
        self.lasts = lasts  # whether newer GPUs have it too


class GemmFeature(Enum):
    """What is left to cuBLASLt: on which capabilities, and from which of its versions.

    A GEMM can go without any of them. Our kernels then do that part, with the same meaning.
    """

    # Otherwise the operands are widened.
    FP8 = "an FP8 GEMM", range(Feature.FP8_GEMM.since, _EVER)
    BLOCK_SCALES = "te.Block", range(90, 91), libraries.MIN_CUBLASLT_FOR_BLOCKS
    MXFP8_SCALES = "MXFP8", range(100, _EVER), libraries.MIN_CUBLASLT_FOR_MXFP8
    NVFP4_SCALES = "NVFP4", range(100, _EVER), libraries.MIN_CUBLASLT_FOR_MXFP8
    # Otherwise an operand is copied: transposed, packed, padded or repeated.
    MXFP8_K_STRIDED = "MXFP8 with k strided", range(100, 120)
    IN_PLACE = "an operand in any layout", range(_EVER)
    THIN = "a GEMM with a short, unaligned side", range(_EVER)
    OVERLAPPING_BATCHES = "a batch whose matrices overlap", range(_EVER)
    # Otherwise the tile kernel runs before or after the GEMM.
    ROW_SCALES = "te.Rowwise", range(90, 91), libraries.MIN_CUBLASLT_FOR_BLOCKS
    BIAS = "a bias", range(_EVER)
    EPILOGUES = "GELU, its gradient or dbias, for 16-bit operands and results", range(_EVER)
    FP8_RESULT = "an FP8 result", range(Feature.FP8_GEMM.since, _EVER)
    # Otherwise the sums are more exact.
    FAST_ACCUMULATION = "fast accumulation", range(Feature.FP8_GEMM.since, _EVER)

    def __init__(
        self, description: str, capabilities: range, floor: Version = libraries.MIN_CUBLASLT
    ) -> None:
        self.description, self.capabilities, self.floor = description, capabilities, floor
        self.lasts = capabilities.stop == _EVER


@dataclass(frozen=True)
class Gpu:
    """All that a plan may depend on."""

    capability: int  # 90 for compute capability 9.0
    sms: int
    shared_bytes: int  # the most that one block can have
    forced: bool = False  # the card is newer than `capability`, and its driver compiles our PTX
    cublaslt: Version | None = None  # None stands for a version with every feature and no fault
    refused: frozenset[Problem] = frozenset()  # for which that library has no sound algorithm
    without: frozenset[GemmFeature] = frozenset()  # what one GEMM gives up, to get round either

    def has(self, feature: Feature) -> bool:
        if feature.lasts:
            return self.capability >= feature.since
        return self.capability == feature.since and not self.forced

    def could_offer(self, feature: GemmFeature) -> bool:
        """Whether this GPU has the feature under a recent enough cuBLASLt.

        A forced GPU has only the features that every newer card has.
        """
        return self.capability in feature.capabilities and (feature.lasts or not self.forced)

    def offers(self, feature: GemmFeature) -> bool:
        recent = self.cublaslt is None or self.cublaslt >= feature.floor
        return recent and self.could_offer(feature) and feature not in self.without

    def suffers(self, fault: CublasFault) -> bool:
        """A forced GPU has the faults of every newer card."""
        if self.cublaslt is None or not fault.since <= self.cublaslt < fault.fixed:
            return False
        if self.forced:
            return self.capability < fault.capabilities.stop
        return self.capability in fault.capabilities

    def resident_blocks(self, threads: int, registers: int, shared_bytes: int) -> int:
        """How many such blocks to count on in one SM; at least one."""
        most_threads = 2048 if self.capability in (80, 90, 100, 103) else 1536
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
        Gpu(87, 16, 163 * 1024),  # Jetson AGX Orin
        Gpu(89, 142, 99 * 1024),  # L40S
        Gpu(90, 132, 227 * 1024),  # H100, H200
        Gpu(100, 148, 227 * 1024),  # B200
        Gpu(103, 148, 227 * 1024),  # B300
        Gpu(110, 20, 227 * 1024),  # Jetson AGX Thor
        Gpu(120, 170, 99 * 1024),  # RTX 5090
        Gpu(121, 48, 99 * 1024),  # DGX Spark
    )
}
