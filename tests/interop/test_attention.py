"""Attention under jax.jit, and in CUDA graphs."""

import pickle
from dataclasses import FrozenInstanceError, replace

import numpy as np
import pytest

import te_rtc as te
from tests.backends import Jax
from tests.interop.cases import Producer, assert_same
from tests.interop.test_streams import both
from tests.ops.attention_cases import LOADED, Call
from tests.ops.attention_formula import assert_accurate

EVERYTHING = replace(LOADED, layout="thd_t2hd", padding="gaps")


@pytest.fixture(
    params=[Jax("cpu"), pytest.param(Jax("gpu", on_gpu=True), marks=pytest.mark.gpu)], ids=repr
)
def jax_backend(request):
    return request.param.usable()


def test_saved_crosses_jit(jax_backend):
    import jax

    call = Call(EVERYTHING)
    inputs, options, do = call.placed(jax_backend.put)
    arrays = {name: options.pop(name) for name in ("bias", *call.arguments)}
    with jax.default_device(jax_backend.device):
        o, saved = jax.jit(lambda inputs, arrays: te.attention(*inputs, **arrays, **options))(
            inputs, arrays
        )
        grads = jax.jit(te.attention_bwd)(do, *inputs, o, saved)
    assert_accurate(call, call.fetched(jax_backend, o, saved.lse, grads))


def test_saved_is_frozen_and_survives_pickling():
    inputs, options, do = Call(EVERYTHING).placed(lambda array: array)
    o, saved = te.attention(*inputs, **options)
    with pytest.raises(FrozenInstanceError):
        saved.lse = None
    copy = pickle.loads(pickle.dumps(saved))
    assert_same(*(te.attention_bwd(do, *inputs, o, each).dbias for each in (copy, saved)))


def test_foreign_arrays_are_saved_too():
    call = Call(replace(EVERYTHING, dtype=np.float16))
    call.arguments["rng_state"] = call.arguments["rng_state"].view("int64")
    foreign = call.launch(lambda array: None if array is None else Producer(array))
    assert_same(foreign[2].dbias, call.launch(lambda array: array)[2].dbias)


@pytest.mark.gpu
@both
def test_a_graph_replays_with_new_lengths_and_a_new_seed(streams):
    library, call = streams(), Call(EVERYTHING)
    backend = library.backend
    inputs, options, do = call.placed(backend.put)

    def step():
        o, saved = te.attention(*inputs, **options)
        return o, saved.lse, te.attention_bwd(do, *inputs, o, saved, deterministic=True)

    step()
    library.synchronize()
    with library.capture("thread_local"):
        results = step()
    for shorter in (0, 20):
        for name in "cu_seqlens_q", "cu_seqlens_kv":
            call.arguments[name][-1] -= shorter
        call.arguments["rng_state"] += 1
        sources = {name: backend.put(array) for name, array in call.arguments.items()}
        for name, source in sources.items():
            library.assign(options[name], source)
        library.synchronize()
        library.replay()
        library.synchronize()
        replayed, fresh = (call.fetched(backend, *each) for each in (results, step()))
        for name, result in replayed.items():
            assert_same(result, fresh[name])
