"""Sixteen processes compile the same eight kernels into one empty cache, while things go wrong."""

import pytest

from tests.interop.cases import run_python

# One process forks the sixteen, so that they need not each import te_rtc.
CROWD = """
import errno, multiprocessing, os, random, resource, signal, warnings
from pathlib import Path
import te_rtc as te
from te_rtc.runtime import cache, compiler
from tests.runtime.cache.kernels import HOPPER, KERNEL, Config, Kernel

folder = cache.Settings.now().folder
compiler.SOURCE_ROOT = folder.parent
kernels = [Kernel(KERNEL.source, KERNEL.name, Config(extra)) for extra in range(8)]
compiler._compile(KERNEL, HOPPER)  # loads NVRTC
die = lambda *_: os.kill(os.getpid(), signal.SIGKILL)

def killed(rank):
    if rank == 0:  # inside NVRTC
        compiler.disk.read = lambda *_: None
        compiler._fetch = die
    if rank == 1:  # with a draft written
        compiler.disk.read = lambda *_: None
        os.replace = die

def disk_full(rank):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))  # every write stops short, and fails

def flaky(rank):
    def sometimes(real):
        def call(path, *args, **options):
            if str(folder) in str(path) and rng.random() < 0.3:
                code = rng.choice([errno.EBUSY, errno.ENOENT, errno.ESTALE, errno.ENOSPC])
                raise OSError(code, os.strerror(code))
            return real(path, *args, **options)
        return call
    rng = random.Random(rank)
    os.open, os.replace, os.scandir = map(sometimes, (os.open, os.replace, os.scandir))

def work(rank):
    FAULT(rank)
    start.wait(60)
    with warnings.catch_warnings(record=True, action="always") as caught:
        images = {compiler.compile_kernel(kernels[(rank + i) % 8], HOPPER).image for i in range(8)}
    assert len(images) == 8 and all(image.startswith(b"\\x7fELF") for image in images)
    assert len(caught) in {killed: [0], disk_full: [1], flaky: [0, 1]}[FAULT], caught

context = multiprocessing.get_context("fork")
start = context.Barrier(16)
crowd = [context.Process(target=work, args=(rank,)) for rank in range(16)]
for each in crowd: each.start()
for each in crowd: each.join()
assert [each.exitcode for each in crowd] == [-9 * (FAULT is killed)] * 2 + [0] * 14

entries = sorted(folder.glob("*.kernel"))
assert all(cache.read(entry.stem, cache.KERNEL) for entry in entries)
assert len(list(folder.glob("*.draft"))) == (FAULT is killed)
assert len(entries) in {killed: [8], disk_full: [0], flaky: range(1, 9)}[FAULT]
for entry in entries[:1]:
    os.truncate(entry, entry.stat().st_size // 2)
for kernel in kernels:
    compiler.compile_kernel(kernel, HOPPER)
whole = len(entries[1:])
assert te.cache_stats() == (8 - whole, whole)
assert sum(bool(cache.read(entry.stem, cache.KERNEL)) for entry in folder.glob("*.kernel")) == 8
"""


@pytest.mark.parametrize("fault", ["killed", "disk_full", "flaky"])
def test_all_that_live_succeed_and_a_truncated_entry_is_rebuilt(folder, fault):
    run_python(CROWD.replace("FAULT", fault), OPENBLAS_NUM_THREADS="1")
