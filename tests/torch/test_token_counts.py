"""A new token count is served by templates, and launches just what planning afresh would."""

import copy
import ctypes
import hashlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import te_rtc.torch as tet
from te_rtc.core.bounded import BoundedDict
from te_rtc.core.errors import CudaError
from te_rtc.core.spec import Spec
from te_rtc.interop.gpu import Memory
from te_rtc.interop.kind import Call
from te_rtc.runtime import cublaslt, devices, graphs
from te_rtc.runtime.counters import Counters
from te_rtc.runtime.launch import BoundLaunch
from te_rtc.runtime.tensor_map import BoundTensorMap
from te_rtc.torch import passes as prepared
from te_rtc.trace import family, loading
from te_rtc.trace.replay import pass_runner
from tests.stand_in_driver import cuda  # noqa: F401
from tests.torch.steps import CURRENT, RECIPES, assert_identical, every_recipe, passes

WIDTH, MARK = 256, 23
# Each alignment and size is met twice, since only the second can reuse a template.
COUNTS = [4001, 4003, 4005, 4002, 4006, 4004, 4012, 4008, 4024, 4000, 4016, 4096, 3968, 4095, 4097]
COUNTS += [0, 1, 2, 3, 31, 33, 127, 129, WIDTH, 65535, 65537, 2**24 + 1, 2**28 + 1, 2**31 + 1, 4007]
BF16 = {"params_dtype": torch.bfloat16}


def transformer(recipe, groups=None, **options):
    return tet.TransformerLayer(WIDTH, 512, 4, groups, 1e-5, 0, 0, recipe=recipe, **BF16, **options)


def like(*shape):
    return torch.zeros(shape, dtype=torch.bfloat16, requires_grad=True)


def grouped_attention(batch, heads, key_heads, dim):
    q, k, v = (like(batch, MARK, count, dim) for count in (heads, key_heads, key_heads))
    return tet.functional.attention(q, k, v, causal="top_left")


LAYERS = {
    "linear": lambda r: tet.Linear(WIDTH, 384, recipe=r, **BF16)(like(MARK, WIDTH)),
    "mlp": lambda r: tet.LayerNormMLP(WIDTH, 512, activation="swiglu", recipe=r, **BF16)(
        like(2, MARK, WIDTH)
    ),
    "transformer": lambda r: transformer(r, attn_input_format="bshd")(like(1, MARK, WIDTH)),
}
OTHERS = {
    "unquantized": lambda: transformer(None, 2)(like(MARK, 3, WIDTH)),
    "attention": lambda: tet.functional.attention(*(like(2, MARK, 4, 64) for _ in "qkv")),
    "attention with one head of keys": lambda: grouped_attention(2, 12, 1, 128),
    "attention with as many heads as their size": lambda: grouped_attention(1, 64, 8, 64),
    "experts": lambda: tet.functional.experts(
        like(MARK, WIDTH),
        torch.zeros(MARK, 2, dtype=torch.int64),
        *(like(MARK, 2), like(4, 384, WIDTH), like(4, WIDTH, 192)),
    ),
    "rmsnorm": lambda: tet.functional.rmsnorm(like(MARK, WIDTH), like(WIDTH)),
    "rope": lambda: tet.functional.rope(
        like(2, MARK, 4, 64), *[like(1, MARK, 64).detach()] * 2, gamma=like(64)
    ),
    "softmax": lambda: tet.functional.softmax(like(2, 4, MARK, MARK)),
    "transpose": lambda: tet.functional.transpose(like(MARK, WIDTH)),
}


def forget():
    for cache in prepared._forwards, prepared._backwards, family._families:
        cache.clear()
    prepared.program_of.cache_clear()


@pytest.fixture
def gpu(cuda, monkeypatch):  # noqa: F811
    """A stand-in, with a log of all that is enqueued on it."""
    state = SimpleNamespace(log=[], refuses=lambda problem: False, version=(13, 1, 0), driver=cuda)
    enqueue = BoundLaunch.enqueue

    def launch(self, addresses, stream):
        enqueue(self, addresses, stream)
        grid = self._config.gridDimX, self._config.blockDimX, self._config.sharedMemBytes
        state.log.append((self._function, grid, bytes(self._bytes)))
        cuda.calls.clear()

    def point_at(self, address):
        digest = hashlib.sha512(repr((self._spec, address, self._clears_bit_85)).encode()).digest()
        ctypes.memmove(self._location, digest, len(digest))
        self.address = address

    def bind(step, context, slots):
        return lambda addresses, stream: state.log.append((step, slots, addresses))

    cuda.cuMemsetD8Async = lambda *args: state.log.append(args) or (0,)
    monkeypatch.setattr(Counters, "address", lambda *_: 1 << 60)
    monkeypatch.setattr(BoundLaunch, "enqueue", launch)
    monkeypatch.setattr(BoundTensorMap, "point_at", point_at)
    monkeypatch.setattr(devices.Context, "compile", lambda *_: None)
    monkeypatch.setattr(devices.Context, "start_first_kernels", lambda *_: None)
    monkeypatch.setattr(devices.Context, "function", lambda self, kernel, gpu: kernel)
    monkeypatch.setattr(cublaslt, "library", lambda: SimpleNamespace(version=state.version))
    monkeypatch.setattr(cublaslt, "loaded_version", lambda: state.version)
    monkeypatch.setattr(cublaslt, "choice", lambda problem, context: not state.refuses(problem))
    monkeypatch.setattr(cublaslt, "bind", bind)
    monkeypatch.setattr(graphs, "replaying", lambda launch, *_: launch)
    monkeypatch.setattr(loading, "_fixed", BoundedDict(4096))
    forget()
    yield state
    forget()


def programs(action):
    """From a token count to the action's program: as layers get it, and traced afresh."""
    asked = mock.Mock(side_effect=InterruptedError)
    with mock.patch.object(prepared, "program_of", asked), pytest.raises(InterruptedError):
        action()
    request, specs, _ = asked.call_args.args

    def at(tokens):
        shapes = (tuple(tokens if n == MARK else n for n in spec.shape) for spec in specs)
        return tuple(Spec(shape, spec.dtype) for shape, spec in zip(shapes, specs, strict=True))

    return lambda n: prepared.program_of(request, at(n), False), lambda n: request.trace(at(n))


def runners(program, log, align=16):
    def allocator(spec):
        return lambda: log.append(spec) or len(log) << 44

    memory = Memory(allocator, int, lambda: 0, lambda: 0, None)
    for traced in program.forward, program.backward:
        *specs, last = (x.spec for x in traced.inputs)
        run = pass_runner(traced, [*specs, Spec(last.shape, last.dtype, None, align)], 0, memory)
        yield partial(lambda run, n: run([i << 40 for i in range(1, n + 2)]), run, len(specs))


def launched(gpu, program_at, tokens, align=16):
    gpu.log = []
    try:
        program = program_at(tokens)
        for run in runners(program, gpu.log, align):
            run()
    except (ValueError, CudaError) as error:
        return [*gpu.log, repr(error)]
    views = [x and (x.spec, x.offset, repr(x.select)) for x in program.gradients]
    return [*gpu.log, views, program.saved, program.forward.flops, program.backward.flops]


def assert_as_afresh(gpu, action, counts=COUNTS, **options):
    served, afresh = programs(action)
    for tokens in counts:
        expected = launched(gpu, afresh, tokens, **options)
        assert launched(gpu, served, tokens, **options) == expected, f"at {tokens} tokens"
    return served


def assert_reused(gpu, served, tokens=4009):
    with mock.patch.object(Call, "plan", side_effect=AssertionError("planned again")):
        assert len(launched(gpu, served, tokens)) > 5
    assert served(tokens).forward.origin


@pytest.mark.sweep
@every_recipe
@pytest.mark.parametrize("layer", LAYERS)
def test_layers_launch_what_planning_afresh_gives(layer, recipe, gpu):
    gpu.driver.capability = 100 if recipe is RECIPES["mxfp8"] else 90
    assert_reused(gpu, assert_as_afresh(gpu, partial(LAYERS[layer], recipe)))


@pytest.mark.parametrize("name", OTHERS)
def test_functions_launch_what_planning_afresh_gives(name, gpu):
    assert_reused(gpu, assert_as_afresh(gpu, OTHERS[name]))


def test_a_misaligned_input_gets_plans_of_its_own(gpu):
    for align in 16, 2:
        assert_as_afresh(gpu, partial(LAYERS["linear"], None), COUNTS[:4], align=align)


def test_refusals_are_obeyed_at_each_count(gpu):
    gpu.refuses = lambda p: (p.m in (4005, 4011) and p.a.scaled) or p.m == 4007
    served = assert_as_afresh(gpu, partial(LAYERS["linear"], CURRENT), range(4001, 4015, 2))
    assert "has no algorithm" in launched(gpu, served, 4007)[-1]


def test_known_faults_are_avoided_at_each_count(gpu):
    gpu.version, gpu.driver.capability = (12, 6, 0), 80
    counts = [5, 7, 9, 1, 2**23 - 1, 2**23 + 1, 11]  # a vector's span passes 2^31 between them
    assert_as_afresh(
        gpu, lambda: tet.Linear(WIDTH, 1, recipe=None, **BF16)(like(MARK, WIDTH)), counts
    )


def test_counts_that_share_their_bound_steps_may_take_turns(gpu):
    served, afresh = programs(partial(LAYERS["linear"], CURRENT))
    runs = {n: list(runners(served(n), [])) for n in (4001, 4003, 4005)}
    expected = {n: list(runners(afresh(n), [])) for n in runs}

    def log_of(passes):
        gpu.log = []
        for run in passes:
            run()
        return gpu.log

    for tokens in 4003, 4005, 4003, 4001, 4005:
        assert log_of(runs[tokens]) == log_of(expected[tokens])


def test_a_fixed_shape_makes_no_template(gpu):
    served, _ = programs(partial(LAYERS["linear"], CURRENT))
    assert served(4001).forward.origin is None


def train(layer, counts):
    results = []
    for tokens in counts:
        x = torch.randn(1, tokens, WIDTH, generator=torch.Generator().manual_seed(tokens))
        x = x.to(next(layer.parameters())).requires_grad_()
        results.append(passes(partial(layer, x), x, *layer.parameters()))
    return results


def without_templates(monkeypatch, layer, counts):
    forget()
    monkeypatch.setattr(family, "_MOST_TEMPLATES", 0)
    return train(layer, counts)


def test_gradients_are_the_same_views_with_templates(monkeypatch):
    layer = transformer(None, 2, attn_input_format="bshd")
    assert_identical(train(layer, [3, 5, 6]), without_templates(monkeypatch, layer, [3, 5, 6]))


@pytest.mark.gpu
@every_recipe
def test_templates_give_the_same_bits_on_a_gpu(recipe, monkeypatch):
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    layer = transformer(recipe, attn_input_format="bshd").cuda()
    counts = [301, 303, 1001, 304, 320, 2, 1, 77, 1003, 512, 640, *[303, 305] * 5]
    forget()
    results = train(copy.deepcopy(layer), counts)
    assert any(each.program.forward.origin for each in prepared._forwards.values())
    assert_identical(results, without_templates(monkeypatch, layer, counts))


@pytest.mark.gpu
def test_threads_share_templates_at_different_counts(monkeypatch):
    layer = tet.LayerNormMLP(WIDTH, 512, recipe=CURRENT, **BF16).cuda()
    counts = [range(301 + 2 * i, 400, 6) for i in range(3)]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(partial(train, layer), counts))
    assert_identical(results, [without_templates(monkeypatch, layer, each) for each in counts])
