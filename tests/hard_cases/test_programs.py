"""What a training program needs of every operator: its own arrays back, and nothing slow."""

import builtins
import hashlib
import os
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch

import te_rtc.torch as tet
from te_rtc.runtime import driver
from tests import backends
from tests.calls import MAKERS, arrays_in, assert_right, every_operator, mapped, typical
from tests.ops.arrays import assert_same

KINDS = [
    *backends.REFERENCES,
    *(pytest.param(each, marks=pytest.mark.gpu) for each in backends.GPUS),
]


@every_operator
@pytest.mark.parametrize("kind", KINDS, ids=repr)
def test_results_are_of_the_callers_kind_and_inputs_are_unchanged(kind, name):
    kind.usable()
    call = typical(name)
    arguments = call.on(kind)
    assert_right(kind, call, call(arguments))
    for after, before in zip(arrays_in(arguments), arrays_in(call.arguments), strict=True):
        assert_same(kind.get(after), before)


@every_operator
def test_under_jax_jit(platform, name):
    import jax

    call = typical(name)
    arguments = call.on(platform)
    traced = {name: value for name, value in arguments.items() if arrays_in(value)}
    assert_right(platform, call, jax.jit(lambda given: call(arguments | given))(traced))


@every_operator
def test_each_array_is_refused_if_complex_or_elsewhere(gpu_or_reference, name):
    backend, call = gpu_or_reference, typical(name)
    arguments = call.on(backend)
    call(arguments)
    elsewhere = (ValueError, "one device") if backend.on_gpu else (TypeError, "one kind")
    for argument, value in call.arguments.items():
        if arrays_in(value):
            complex_ = mapped(lambda x: backend.put(np.ones(x.shape, "complex64")), value)
            with pytest.raises(TypeError, match="complex64"):
                call(arguments | {argument: complex_})
        if 0 < len(arrays_in(value)) < len(arrays_in(arguments)):
            with pytest.raises(elsewhere[0], match=elsewhere[1]):
                call(arguments | {argument: value})


def warm_calls(backend, rows, cols):
    calls = [typical(name, rows, cols) for name in MAKERS]
    device = "cuda" if backend.on_gpu else "cpu"
    layer, x = tet.Linear(cols, cols, device=device), torch.ones(rows, cols, device=device)
    steps = [partial(call, call.on(backend)) for call in calls]
    return [*steps, lambda: layer(x).sum().backward()]


def test_a_warm_call_reads_no_file_hashes_nothing_and_never_waits(gpu_or_reference, monkeypatch):
    on_gpu = gpu_or_reference.on_gpu
    steps = warm_calls(gpu_or_reference, *((1024, 1024) if on_gpu else (8, 16)))
    for step in steps:
        step()
    slow = [(builtins, "open"), (os, "open"), (os, "stat"), (hashlib, "sha256")]
    if on_gpu:
        waits = "cuCtxSynchronize", "cuStreamSynchronize", "cuEventSynchronize", "cuMemcpyDtoH"
        slow += [(driver.api(), name) for name in (*waits, "cuMemAlloc", "cuModuleLoadData")]
        torch.cuda.set_sync_debug_mode("error")
    try:
        with monkeypatch.context() as patch:
            for module, name in slow:
                patch.setattr(module, name, mock.Mock(side_effect=AssertionError(name)))
            for step in steps * (1000 if on_gpu else 2):
                step()
    finally:
        if on_gpu:
            torch.cuda.set_sync_debug_mode("default")
