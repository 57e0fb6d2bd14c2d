"""Capsules and foreign producers, in host memory."""

import gc
import weakref

import numpy as np
import pytest

from te_rtc.core.dtypes import as_dtype
from te_rtc.interop import dlpack
from te_rtc.interop.foreign import adopt
from tests.backends import Jax, Torch
from tests.interop.cases import FP8, LegacyProducer, Producer, assert_same, copy, patterns

TYPES = [*FP8, "bfloat16", "float16", "float32", "uint8", "int16", "int32"]
producers = pytest.mark.parametrize("producer", [Producer, LegacyProducer])


@pytest.fixture(params=[Torch("torch"), Jax("jax")], ids=repr)
def library(request):
    pytest.importorskip(request.param.library)
    return request.param


class Relabelled(Producer):
    """NumPy's bytes, leaving as Fp8Array's do."""

    def __init__(self, array, dtype):
        self._array, self._dtype = array, as_dtype(dtype)

    def __dlpack__(self, **options):
        return dlpack.relabel(super().__dlpack__(**options), self._dtype)


@producers
@pytest.mark.parametrize("dtype", FP8)
def test_relabelled_bytes_arrive_as_fp8(library, producer, dtype):
    module = pytest.importorskip("jax.numpy" if library.library == "jax" else "torch")
    arrived = module.from_dlpack(producer(Relabelled(patterns(np.uint8), dtype)))
    assert_same(library.get(arrived), patterns(dtype))


def test_relabelled_capsule_claims_the_version_that_has_fp8():
    capsule = Relabelled(patterns(np.uint8), "e4m3").__dlpack__(max_version=(1, 0))
    _, header = dlpack._open(capsule)
    assert (header.major, header.minor) >= (1, 1)


@producers
@pytest.mark.parametrize("dtype", TYPES)
def test_every_type_comes_in_without_a_copy(library, producer, dtype):
    array = library.put(patterns(dtype))
    view = adopt("x", producer(array))
    assert_same(view, patterns(dtype))
    address = array.unsafe_buffer_pointer() if library.library == "jax" else array.data_ptr()
    assert view.ctypes.data == address


@pytest.mark.parametrize(
    "index",
    [np.s_[1:, ::2], np.s_[::-1], np.s_[:0], np.s_[2, 3, ...], np.s_[None, :, 1]],
    ids=["strided", "reversed", "empty", "scalar", "new-axis"],
)
def test_layouts_survive(index):
    x = patterns("float32")[index]
    y = copy(Producer(x))
    assert type(y) is np.ndarray
    assert_same(y, x)


def test_byte_offset_and_absent_strides():
    class Offset(Producer):
        def __dlpack__(self, **options):
            capsule = super().__dlpack__(**options)
            tensor, _ = dlpack._open(capsule)
            tensor.data, tensor.byte_offset, tensor.strides = tensor.data - 24, 24, None
            return capsule

    x = patterns("float32")
    assert_same(adopt("x", Offset(x)), x)


@producers
def test_memory_lives_as_long_as_its_view(producer):
    x = np.ones(4, np.float32)
    alive, view = weakref.ref(x), adopt("x", producer(x))[1:]
    del x
    gc.collect()
    assert alive() is not None
    del view
    gc.collect()
    assert alive() is None


@producers
def test_out_writes_through_to_the_producer(producer):
    x, y = patterns("int32"), np.zeros((8, 8), np.int32)
    copy(x, y=producer(y))
    assert_same(y, x)


def test_read_only_producer_is_input_but_not_out():
    frozen = np.zeros(4, np.float32)
    frozen.flags.writeable = False
    assert_same(copy(Producer(frozen)), frozen)
    with pytest.raises(ValueError, match="read-only"):
        copy(np.ones(4, np.float32), y=Producer(frozen))
    assert not frozen.any()


def test_producer_of_copies_is_not_out():
    class Copying(Producer):
        def __dlpack__(self, **options):
            return super().__dlpack__(**options, copy=True)

    with pytest.raises(ValueError, match="read-only"):
        copy(np.ones(4, np.float32), y=Copying(np.zeros(4, np.float32)))


def test_jax_memory_is_never_writable():
    pytest.importorskip("jax")
    assert not adopt("x", Jax("jax").put(patterns("float32"))).flags.writeable


@pytest.mark.parametrize("dtype", ["complex64", "float64", "uint64"])
def test_unsupported_types_are_named(dtype):
    with pytest.raises(TypeError, match=f"dtype of x is {dtype}"):
        copy(Producer(np.zeros(4, dtype)))


@pytest.mark.parametrize("x", [[1.0], (1.0,), 1.0, np.float32(1), "1", None, b"1"], ids=repr)
def test_what_is_no_array_is_refused(x):
    with pytest.raises(TypeError, match=f"x is of type {type(x).__name__}; use an array"):
        copy(x)


def test_other_accelerators_are_refused():
    class Rocm(Producer):
        def __dlpack_device__(self):
            return 10, 0

    with pytest.raises(TypeError, match="x is on DLPack's device type 10"):
        copy(Rocm(np.ones(4, np.float32)))


def test_failed_export_names_the_argument():
    class Broken(Producer):
        def __dlpack__(self, **options):
            return "capsule"

    for x in Broken(np.ones(4, np.float32)), Producer(np.ones(4, ">f4")):
        with pytest.raises(TypeError, match="x cannot be read through DLPack"):
            copy(x)


def test_int64_comes_in():
    x = patterns("int64")  # not among TYPES, because JAX narrows it
    assert_same(copy(Producer(x)), x)
