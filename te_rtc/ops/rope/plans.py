"""How the kernels of cuda_src/rope are configured and launched."""

from dataclasses import dataclass

from te_rtc.core.dtypes import DType, float32
from te_rtc.core.gpu import WARP, Gpu
from te_rtc.core.kernel import Kernel
from te_rtc.core.plan import Argument, Launch, Plan, f32, i64
from te_rtc.core.spec import VECTOR_BYTES, Buffer, ceil_div, common_align, pointer_to
from te_rtc.ops.sum_rows import PARTIAL_SUMS, sum_rows

MAX_HEAD_SIZE = 1024  # a warp holds a head in registers
_THREADS = 128
_LOADS = 8  # that a thread has in flight, besides those of the tables
# QK-norm's gradient spreads heads of this size, which leaves it registers for a fourth block. Wider
# heads, and the other kernels, were no faster for it on an H200.
_SPREAD_BYTES = 128
_SPREAD_GRADIENT_BLOCKS = 4


@dataclass(frozen=True)
class RopeConfig:
    """Cfg of cuda_src/rope, whose head.cuh explains teams and slots."""

    input: DType
    table: DType
    weight: DType
    dim: int
    rotary: int
    interleaved: bool
    transpose: bool
    normalizes: bool
    zero_centered: bool
    width: int  # channels to an access
    lanes: int  # to a team
    slots: int  # to a lane
    spreads: bool  # whether a lane has one pack in place of a slot's two
    heads: int  # to a team
    resident: int  # blocks that an SM must hold, which bounds a thread's registers
    prefetches: bool  # whether QK-norm's gradient copies its next heads to shared memory
    threads: int = _THREADS


@dataclass(frozen=True)
class RopeJob:
    source: Buffer
    target: Buffer
    cos: Buffer
    sin: Buffer
    gamma: Buffer | None
    x: Buffer | None  # of the forward pass, for QK-norm's gradient
    axes: str  # a letter of "bshd" for each axis of the source
    interleaved: bool
    eps: float
    zero_centered: bool
    target_offset: int = 0  # in bytes, where the target is some of the columns of its buffer

    def _strides(self, array: Buffer) -> dict[str, int]:
        """The array's strides by axis letter, without the axes along which it does not vary."""
        is_table = array is self.cos or array is self.sin
        axes = "d" if array is self.gamma else "bsd"[-array.ndim :] if is_table else self.axes
        each = zip(axes, array.shape, array.strides, strict=True)
        return {axis: stride for axis, extent, stride in each if extent != 1}

    @property
    def _order(self) -> str:
        """The axes as the kernels take them, with tokens in the target's order."""
        return "sbhd" if self.axes == "sbhd" else "bshd"

    def operand(self, array: Buffer | None) -> Argument:
        """A Strided."""
        strides = self._strides(array) if array else {}
        pointer = (
            self.target.pointer + self.target_offset if array is self.target else pointer_to(array)
        )
        return (pointer, *(i64(strides.get(a, 0)) for a in self._order))

    def _width(self) -> int:
        """The most channels that one aligned access can take of every array."""
        dim, half = self.source.shape[-1], self.cos.shape[-1] // 2
        width = common_align(VECTOR_BYTES // self.source.dtype.size, dim, half)
        arrays = self.source, self.target, self.cos, self.sin, self.gamma, self.x
        for array in filter(None, arrays):
            strides, size = self._strides(array), array.dtype.size
            if strides.pop("d") != 1:
                return 1
            align = common_align(array.align, *(stride * size for stride in strides.values()))
            if align < VECTOR_BYTES:
                width = min(width, max(1, align // size))
        return int(width)

    def configure(self, transpose: bool) -> RopeConfig:
        dim, width = int(self.source.shape[-1]), self._width()
        rotary, size = int(self.cos.shape[-1]), self.source.dtype.size
        whole_vectors = width * size == VECTOR_BYTES
        spreads = bool(self.x) and whole_vectors and rotary == dim and dim * size == _SPREAD_BYTES
        packs = 1 if spreads else 2
        slots_of_head = ceil_div(dim, packs * width)
        lanes = min(WARP, 1 << (slots_of_head - 1).bit_length())
        slots, inputs = ceil_div(slots_of_head, lanes), 2 if self.x else 1
        weight = (self.gamma or self.source).dtype
        gradient_blocks = _SPREAD_GRADIENT_BLOCKS if spreads else 3
        return RopeConfig(
            input=self.source.dtype,
            table=self.cos.dtype,
            weight=weight,
            dim=dim,
            rotary=rotary,
            interleaved=self.interleaved,
            transpose=transpose,
            normalizes=self.gamma is not None,
            zero_centered=self.zero_centered,
            width=width,
            lanes=lanes,
            slots=slots,
            spreads=spreads,
            heads=max(1, _LOADS // (packs * slots * inputs)),
            resident=1 if slots > 1 else gradient_blocks if self.x else 4,
            prefetches=bool(self.x) and slots == 1 and whole_vectors,
        )

    def operands(self, config: RopeConfig) -> tuple[int, tuple[Argument, ...]]:
        """The blocks that would give each team one piece of work, and a RopeOperands."""
        extents = dict(zip(self.axes, self.source.shape, strict=True))
        outer, inner, heads, _ = (extents.get(axis, 1) for axis in self._order)
        teams_per_token = ceil_div(heads, config.heads)
        teams = outer * inner * teams_per_token
        arrays = self.source, self.target, self.cos, self.sin, self.gamma
        members = (
            (i64(teams), i64(teams_per_token), i64(inner), i64(heads)),
            *map(self.operand, arrays),
            f32(self.eps),
        )
        return ceil_div(teams, config.threads // config.lanes), members


def plan_rotation(job: RopeJob, *, transpose: bool) -> Plan:
    if job.source.size == 0:
        return Plan()
    config = job.configure(transpose)
    blocks, members = job.operands(config)
    kernel = Kernel("rope/rotate.cu", "rope", config)
    return Plan((Launch(kernel, blocks, config.threads, members),))


def plan_norm_backward(gpu: Gpu, job: RopeJob, dgamma: Buffer) -> Plan:
    if job.source.size == 0:
        return sum_rows(0, dgamma.size, (dgamma.pointer,), dgamma.dtype)
    config = job.configure(transpose=True)
    blocks, members = job.operands(config)
    turns = ceil_div(blocks, gpu.sms * max(2, config.resident))
    blocks = ceil_div(blocks, turns)  # so that all of them end together
    sums = config.threads // config.lanes * config.dim * float32.size
    prefetched = config.prefetches * config.threads * _LOADS * VECTOR_BYTES
    launch = Launch(
        Kernel("rope/norm_backward.cu", "rope_norm_backward", config),
        blocks,
        config.threads,
        (members, job.operand(job.x), PARTIAL_SUMS),
        shared_bytes=sums + prefetched,
    )
    return Plan((launch,)) + sum_rows(blocks, config.dim, (dgamma.pointer,), dgamma.dtype)
