"""A plan: the steps of one call as plain data, with arrays named rather than addressed."""

from dataclasses import dataclass, field
from typing import TypeAlias

from te_rtc.core.cudnn_norm import CudnnNorm
from te_rtc.core.dtypes import DType
from te_rtc.core.kernel import Kernel
from te_rtc.core.matmul import Matmul
from te_rtc.core.pointer import Pointer
from te_rtc.core.spec import Specs

_MAX_BLOCKS = (1 << 31) - 1

# A 64-bit word that the runtime lends to any launch. It is zero on entry, the kernel leaves it
# zero, and no launch that could run at the same time has the same one.
COUNTER = Pointer("counter")


@dataclass(frozen=True, slots=True)
class Scalar:
    code: str  # of the struct module
    value: float


def i32(value: int) -> Scalar:
    return Scalar("i", value)


def i64(value: int) -> Scalar:
    return Scalar("q", value)


def f32(value: float) -> Scalar:
    return Scalar("f", value)


@dataclass(frozen=True)
class TensorMap:
    """An array of up to five axes as the TMA unit sees it, with zeros past the edges.

    Axes may overlap in memory, and only the elements that a kernel moves need lie in the buffer.
    So must `base`, which a load reads in place of the elements that are past an edge.
    The map of an empty array is left blank, and must not be used.
    """

    base: Pointer
    dtype: DType
    shape: tuple[int, ...]  # the outermost axis first
    pitches: tuple[int, ...]  # the strides in bytes of all axes but the last, which is dense
    box: tuple[int, ...]
    # Whether a box has rows of 128 bytes, with vector v of row r in the place v ^ (r % 8).
    swizzled: bool = False


# A member of a kernel's argument struct. None is a null pointer; a tuple is a struct or an array.
Argument: TypeAlias = "Pointer | Scalar | TensorMap | tuple[Argument, ...] | None"


@dataclass(frozen=True)
class Launch:
    """One kernel, on a one-dimensional grid. Every kernel takes a single struct, here `args`.

    Where the GPU has dependent launch, the kernel may start before the one ahead of it has ended:
    it must call ptx::grid_dependency_wait() before it touches global memory.
    """

    kernel: Kernel
    blocks: int
    threads: int
    args: tuple[Argument, ...]
    shared_bytes: int = 0
    cluster: int = 1  # blocks to a cluster, at most 8; it divides `blocks`

    def __post_init__(self) -> None:
        if self.blocks > _MAX_BLOCKS:
            raise ValueError(
                f"these arrays need {self.blocks} thread blocks; split the rows or columns over "
                f"several calls, so that each needs at most {_MAX_BLOCKS}"
            )


@dataclass(frozen=True)
class Zero:
    """Clears memory."""

    target: Pointer
    nbytes: int


Step: TypeAlias = Launch | Zero | Matmul | CudnnNorm


@dataclass(frozen=True)
class Plan:
    """Steps run in order on one stream. Scratch comes uninitialised from the caller's allocator."""

    steps: tuple[Step, ...] = ()
    scratch: Specs = field(default_factory=dict)

    def __add__(self, then: "Plan") -> "Plan":
        """Scratch of one name is shared, at the larger of the two sizes."""
        scratch = {**self.scratch, **then.scratch}
        for name, spec in self.scratch.items():
            if spec is not scratch[name] and spec.nbytes > scratch[name].nbytes:
                scratch[name] = spec
        return Plan(self.steps + then.steps, scratch)

    @property
    def kernels(self) -> list[Kernel]:
        return [step.kernel for step in self.steps if isinstance(step, Launch)]

    @property
    def matmuls(self) -> list[Matmul]:
        return [step for step in self.steps if isinstance(step, Matmul)]
