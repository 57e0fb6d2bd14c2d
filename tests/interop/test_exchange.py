"""GPU memory passing between libraries."""

import gc

import numpy as np
import pytest

import te_rtc as te
from tests.backends import GPUS
from tests.interop.cases import (
    FP8,
    InterfaceProducer,
    LegacyProducer,
    Producer,
    assert_quantized,
    assert_same,
    normal,
    patterns,
)

pytestmark = pytest.mark.gpu
cupy = pytest.importorskip("cupy")
torch = pytest.importorskip("torch")
jnp = pytest.importorskip("jax.numpy")

TORCH, CUPY, JAX = GPUS
IMPORTERS = {TORCH: torch.from_dlpack, CUPY: te.Fp8Array.from_dlpack, JAX: jnp.from_dlpack}


@pytest.fixture(autouse=True)
def all_on_the_gpu():
    for backend in GPUS:
        backend.usable()


def address(array):
    if isinstance(array, te.Fp8Array):
        return array.bytes.data.ptr
    return array.data_ptr() if torch.is_tensor(array) else array.unsafe_buffer_pointer()


@pytest.mark.parametrize("dtype", FP8)
@pytest.mark.parametrize("source", GPUS, ids=repr)
@pytest.mark.parametrize("target", GPUS, ids=repr)
def test_fp8_results_pass_between_frameworks_without_a_copy(source, target, dtype):
    result = te.transpose(source.put(patterns(dtype)))
    arrived = IMPORTERS[target](result)
    assert address(arrived) == address(result)
    assert_same(target.get(arrived), patterns(dtype).T)
    assert_same(target.get(te.transpose(arrived)), patterns(dtype))


def test_fp8_array_on_the_host_and_in_views():
    x = patterns("float8_e4m3fn")
    a = CUPY.put(x)
    assert_same(a.get(), x)
    assert_same(a.T.copy().get(), x.T)
    assert_same(TORCH.get(torch.from_dlpack(a[1:, ::2])), x[1:, ::2])
    with pytest.raises(ValueError, match="in host memory"):
        te.Fp8Array.from_dlpack(torch.zeros(4).to(torch.float8_e4m3fn))


@pytest.mark.parametrize("producer", [Producer, LegacyProducer])
def test_exported_fp8_lives_as_long_as_its_consumer(producer):
    pool = cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(pool.malloc):
        tensor = torch.from_dlpack(producer(te.Fp8Array(cupy.empty(64, "uint8"), "e5m2")))
    gc.collect()
    assert tensor.dtype == torch.float8_e5m2
    assert pool.used_bytes() > 0
    del tensor
    assert pool.used_bytes() == 0


@pytest.mark.parametrize("producer", [Producer, LegacyProducer])
@pytest.mark.parametrize("source", GPUS, ids=repr)
def test_dlpack_producer_gets_cupy_results(source, producer):
    x, fp8 = normal(50, 96)[1:, ::2], patterns("float8_e4m3fn")
    foreign = producer(source.put(x)), producer(source.put(fp8))
    assert_quantized(CUPY, te.quantize(foreign[0], te.Current()), x)
    assert_same(CUPY.get(te.transpose(foreign[1])), fp8.T)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_interface_producer_gets_cupy_results(dtype):
    x = normal(50, 96, dtype=dtype)[1:, ::2]
    foreign = InterfaceProducer(CUPY.put(x), dtype)
    assert_quantized(CUPY, te.quantize(foreign, te.Current()), x)


def test_out_reaches_a_foreign_producer_unless_it_is_read_only():
    x, other = normal(16, 32), normal(16, 32, seed=1)
    q = te.quantize(TORCH.put(np.zeros_like(x)), te.Current())
    out = te.Quantized(Producer(q.data), Producer(q.scale_inv), amax=Producer(q.amax))
    te.quantize(CUPY.put(x), te.Current(), out=out)
    assert_quantized(TORCH, q, x)

    out.amax = InterfaceProducer(q.amax, data=(q.amax.data_ptr(), True))
    with pytest.raises(ValueError, match="amax is read-only"):
        te.quantize(CUPY.put(other), te.Current(), out=out)
    assert_quantized(TORCH, q, x)


def test_jax_memory_in_an_fp8_array_is_not_out():
    q = te.quantize(CUPY.put(normal(16, 32)), te.Current())
    q.data = te.Fp8Array.from_dlpack(JAX.put(CUPY.get(q.data)))
    with pytest.raises(ValueError, match="data is read-only"):
        te.quantize(CUPY.put(normal(16, 32, seed=1)), te.Current(), out=q)


def test_managed_memory_runs_the_kernels():
    x = normal(50, 96)
    with cupy.cuda.using_allocator(cupy.cuda.malloc_managed):
        managed = CUPY.put(x)
    for given in managed, Producer(managed):
        assert_quantized(CUPY, te.quantize(given, te.Current()), x)


def test_host_memory_posing_as_cuda_memory_is_refused():
    x = normal(4, 4, dtype=np.float32)
    foreign = InterfaceProducer(CUPY.put(x), data=(x.ctypes.data, False))
    with pytest.raises(ValueError, match="not CUDA memory"):
        te.quantize(foreign, te.Current())
