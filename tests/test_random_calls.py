"""Random calls give the reference's values or a clear error, and leave no memory behind.

`--calls 20000` is the long run.
"""

import gc
import os
from pathlib import Path

import pytest
import torch

from tests import backends
from tests.calls import MAKERS, assert_right
from tests.calls.random import GROUP, is_valid, random_call, spoiled

SHARDS = 8


def check(backend, number, **limits):
    call = random_call(number, **limits)
    try:
        if is_valid(number):
            assert_right(backend, call, call(call.on(backend)))
        else:
            arguments = spoiled(number, call, backend)
            with pytest.raises((TypeError, ValueError), match=r"[;,] "):  # what came; what to do
                call(arguments)
    except BaseException as error:
        error.add_note(f"in random_call({number}), which is {call.name}")
        raise


def resident_mib():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 2**20


def test_on_the_reference():
    for number in range(4 * GROUP * len(MAKERS)):
        if number % GROUP in (0, GROUP - 1):
            check(backends.Torch("reference-torch"), number, widest=257)


@pytest.mark.parametrize("group", range(len(MAKERS) - 2))  # attention is slow to compile for it
def test_on_the_emulator(group):
    for number in range(group * GROUP, group * GROUP + 3):
        check(backends.emulated(90), number, widest=257)


@pytest.mark.gpu
@pytest.mark.timeout(900)
@pytest.mark.parametrize("shard", range(SHARDS))
def test_on_the_gpu(shard, request):
    """The first round fills the caches of kernels and plans. The second may take no more."""
    backend, total = backends.GPU_TORCH, request.config.getoption("--calls")
    backend.usable()
    numbers = [n for n in range(total) if n // (GROUP * len(MAKERS)) % SHARDS == shard]
    cold, held, failures = resident_mib(), torch.cuda.memory_allocated(), []
    for number in numbers:
        try:
            check(backend, number)
        except (Exception, pytest.fail.Exception) as error:
            failures.append(f"{error.__notes__[-1]}: {type(error).__name__}: {error}"[:900])
    assert not failures, f"{len(failures)} of {len(numbers)} failed:\n" + "\n".join(failures)

    warm, reserved = resident_mib(), torch.cuda.memory_reserved()
    for number in filter(is_valid, numbers):
        call = random_call(number)
        call(call.on(backend))
    grown = resident_mib() - warm
    print(f"{len(numbers)} calls: host memory {warm - cold:+.0f} MiB, and again {grown:+.0f} MiB")
    assert torch.cuda.memory_allocated() <= held
    assert torch.cuda.memory_reserved() <= reserved + (64 << 20)
    assert grown < 32
