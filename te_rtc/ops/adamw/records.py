"""The arrays of an AdamW step."""

from collections.abc import Iterator
from typing import Generic, NamedTuple

from te_rtc.core.record import T


class Settings(NamedTuple):
    """A row of `settings`. They are in an array so that a schedule causes no new plan."""

    lr: float
    rate1: float  # 1 - beta, of which float32 would keep few digits if it were given beta
    rate2: float
    eps: float
    weight_decay: float
    sign: float  # -1 to maximize
    max_grad_norm: float


class Roster(NamedTuple):
    """What a step must know of each of its parameters, beside the arrays."""

    groups: tuple[int, ...]  # its row of the settings
    amax_slots: tuple[int, ...]  # its element of the amaxes
    has_master: tuple[bool, ...]


class AdamWArgs(NamedTuple, Generic[T]):
    params: list[T]
    grads: list[T]
    exp_avgs: list[T]  # floats, or the bytes of codes.py
    exp_avg_sqs: list[T]
    steps: list[T]
    masters: list[T]  # of those parameters that have one
    settings: T  # a row for each group
    amaxes: T  # gets that of each updated parameter
    grad_scale: T | None = None  # divides the gradients
    found_inf: T | None = None  # unless it is 0, nothing changes


class AdamWResults(NamedTuple, Generic[T]):
    """All but the norm are the arguments' own."""

    params: list[T]
    exp_avgs: list[T]
    exp_avg_sqs: list[T]
    steps: list[T]
    masters: list[T]
    amaxes: T
    grad_norm: T | None  # before clipping, if there is any


class Tensors(NamedTuple, Generic[T]):
    """One parameter's arrays, in the order of the kernel's struct."""

    param: T
    grad: T
    exp_avg: T
    exp_avg_sq: T
    master: T | None


def by_parameter(args: AdamWArgs[T], roster: Roster) -> Iterator[Tensors[T]]:
    masters, lists = iter(args.masters), (args.params, args.grads, args.exp_avgs, args.exp_avg_sqs)
    for p, g, m, v, has_master in zip(*lists, roster.has_master, strict=True):
        yield Tensors(p, g, m, v, next(masters) if has_master else None)
