"""The launches of an AdamW step: the gradients' squares, the coefficients, and the update.

Tensors travel in the kernels' parameters, which hold 4 KB. So nothing is copied to the GPU when a
gradient moves, and a launch takes a fixed number of tensors.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from te_rtc.core.dtypes import DType, float32, uint8
from te_rtc.core.kernel import Kernel
from te_rtc.core.plan import Argument, Launch, Plan, i32, i64
from te_rtc.core.pointer import Pointer
from te_rtc.core.spec import VECTOR_BYTES, Buffer, Spec, ceil_div, pointer_to
from te_rtc.ops.adamw.records import AdamWArgs, Roster, by_parameter

_PARTIAL, _COEFFICIENTS = Pointer("partial_squares"), Pointer("coefficients")
_COEFFICIENT_WORDS = 8
_THREADS = 256
_BLOCK_SUM_BYTES = _THREADS // 32 * float32.size  # or of a block's maximum
_CODES_IN_PACK = 8


@dataclass(frozen=True)
class SumSquaresConfig:
    """Cfg of cuda_src/adamw/sum_squares.cu."""

    grad: DType
    tensors: int = 128
    threads: int = _THREADS
    packs: int = 8  # loads in flight
    chunk: int = 1 << 15


@dataclass(frozen=True)
class PrepareConfig:
    """Cfg of cuda_src/adamw/prepare.cu."""

    tensors: int = 224
    threads: int = _THREADS


@dataclass(frozen=True)
class UpdateConfig:
    """Cfg of cuda_src/adamw/update.cu and update_coded.cu."""

    param: DType
    grad: DType
    moment: DType
    has_master: bool
    count: int  # elements in a pack: 16 bytes of the widest type, or a thread's share of codes
    packs: int = 2  # of each tensor, in flight
    tensors: int = 64
    threads: int = _THREADS
    blocks: int = 4  # to an SM, which then has about 128 KB in flight


_PREPARE = Kernel("adamw/prepare.cu", "prepare", PrepareConfig())


def adamw(args: AdamWArgs[Buffer], roster: Roster, grad_norm: Buffer | None) -> Plan:
    squares = list(_sum_squares(args)) if grad_norm else []
    partials = sum(launch.blocks for launch in squares)
    scratch = {_COEFFICIENTS.buffer: Spec((len(args.params), _COEFFICIENT_WORDS), float32)}
    if partials:
        scratch[_PARTIAL.buffer] = Spec((partials,), float32)
    steps = *squares, *_prepare(args, roster, grad_norm, partials), *_update(args, roster)
    return Plan(steps, scratch)


def likely_kernels(param: DType, moment: DType, has_master: bool, clips: bool) -> list[Kernel]:
    """Those of a step on such a parameter, if its gradient has the same type."""
    update = _update_kernel(param, param, moment, has_master)
    return [update, _PREPARE, *[_squares_kernel(param)] * clips]


def _squares_kernel(grad: DType) -> Kernel:
    return Kernel("adamw/sum_squares.cu", "sum_squares", SumSquaresConfig(grad))


def _update_kernel(param: DType, grad: DType, moment: DType, has_master: bool) -> Kernel:
    types = param, grad, moment, has_master
    if moment is not uint8:
        config = UpdateConfig(*types, VECTOR_BYTES // max(grad.size, moment.size))
        return Kernel("adamw/update.cu", "update", config)
    is_wide = has_master or float32 in (param, grad)
    config = UpdateConfig(*types, _CODES_IN_PACK, packs=1 if is_wide else 2)
    return Kernel("adamw/update_coded.cu", "update_coded", config)


def _sum_squares(args: AdamWArgs[Buffer]) -> Iterator[Launch]:
    partial, places = _PARTIAL, SumSquaresConfig.tensors
    for batch in _batches(args.grads, lambda i: args.grads[i].dtype, places):
        grads = [args.grads[i] for i in batch]
        kernel = _squares_kernel(grads[0].dtype)
        config = kernel.config
        blocks, chunks = _chunks(grads, config.chunk, places)
        pointers = _padded([grad.pointer for grad in grads], None, places)
        members = chunks, pointers, pointer_to(args.grad_scale), partial
        yield Launch(kernel, blocks, config.threads, members, _BLOCK_SUM_BYTES)
        partial += blocks * float32.size


def _prepare(
    args: AdamWArgs[Buffer], roster: Roster, grad_norm: Buffer | None, partials: int
) -> Iterator[Launch]:
    places = PrepareConfig.tensors
    for first in range(0, len(args.params), places):
        batch = slice(first, first + places)
        steps = args.steps[batch]
        members = (
            _padded([step.pointer for step in steps], None, places),
            _padded(list(map(i32, roster.groups[batch])), i32(0), places),
            _padded(list(map(i32, roster.amax_slots[batch])), i32(0), places),
            *map(pointer_to, (args.amaxes, args.settings, args.grad_scale, args.found_inf)),
            _PARTIAL if partials else None,
            pointer_to(grad_norm),
            _COEFFICIENTS,
            i64(partials),
            i32(first),
            i32(len(steps)),
        )
        yield Launch(_PREPARE, 1, _THREADS, members, _BLOCK_SUM_BYTES)


def _update(args: AdamWArgs[Buffer], roster: Roster) -> Iterator[Launch]:
    tensors, places = list(by_parameter(args, roster)), UpdateConfig.tensors

    def kernel_of(index: int) -> Kernel:
        param, grad, moment, _, master = tensors[index]
        return _update_kernel(param.dtype, grad.dtype, moment.dtype, master is not None)

    for batch in _batches(args.params, kernel_of, places):
        kernel = kernel_of(batch[0])
        config = kernel.config
        chunk = config.threads * config.packs * config.count
        blocks, chunks = _chunks([args.params[i] for i in batch], chunk, places)
        pointers = [tuple(map(pointer_to, tensors[i])) for i in batch]
        members = (
            chunks,
            _padded(pointers, (None,) * len(pointers[0]), places),
            _padded([i32(i) for i in batch], i32(0), places),
            _padded([i32(roster.amax_slots[i]) for i in batch], i32(0), places),
            _COEFFICIENTS,
            args.amaxes.pointer,
        )
        yield Launch(kernel, blocks, config.threads, members, _BLOCK_SUM_BYTES)


def _batches(
    tensors: Sequence[Buffer], kernel_of: Callable[[int], Hashable], most: int
) -> Iterator[list[int]]:
    """The indices of the tensors that share a launch. Empty ones are in none."""
    alike = defaultdict(list)
    for index, tensor in enumerate(tensors):
        if tensor.size:
            alike[kernel_of(index)].append(index)
    for indices in alike.values():
        yield from (indices[first : first + most] for first in range(0, len(indices), most))


def _chunks(tensors: Sequence[Buffer], chunk: int, places: int) -> tuple[int, Argument]:
    """The number of blocks, and the Chunks of cuda_src/adamw/chunks.cuh."""
    *firsts, blocks = accumulate((ceil_div(x.size, chunk) for x in tensors), initial=0)
    sizes = _padded([i64(x.size) for x in tensors], i64(0), places)
    return blocks, (sizes, _padded([i32(first) for first in firsts], i32(blocks), places))


def _padded(members: Sequence[Argument], filler: Argument, places: int) -> Argument:
    return (*members, *[filler] * (places - len(members)))
