"""Producers that have no adapter."""

import array
import ctypes
import mmap
from types import SimpleNamespace

import array_api_strict
import jax.numpy as jnp
import mlx.core as mx
import numpy as np
import pyarrow as pa
import pytest
import tvm_ffi
from PIL import Image

import dlhub
from dlhub._base.ffi import ffi
from support import kernels
from support.arrays import FRAMEWORKS, address, assert_same, filled

EXPECTED = np.float32([1, 2, 3])


class LegacyOnly:
    def __dlpack__(self, stream=None):
        return EXPECTED.copy().__dlpack__()

    def __dlpack_device__(self):
        return 1, 0


class NoKeywords:
    def __dlpack__(self):
        return EXPECTED.copy().__dlpack__()


def interface_only(x):
    return SimpleNamespace(__array_interface__=x.__array_interface__, memory=x)


PRODUCERS = {
    "pyarrow": lambda: pa.array([0, 1, 2, 3], pa.float32())[1:],
    "array-api-strict": lambda: array_api_strict.asarray(EXPECTED.copy()),
    "mlx": lambda: mx.array([1.0, 2, 3]),
    "mlx reversed": lambda: mx.array([3.0, 2, 1])[::-1],
    "legacy only": LegacyOnly,
    "no keywords": NoKeywords,
    "array.array": lambda: array.array("f", EXPECTED),
    "memoryview": lambda: memoryview(np.float32([1, 0, 2, 0, 3]).tobytes()).cast("f")[::2],
    "ctypes": lambda: (ctypes.c_float * 3)(1, 2, 3),
    "big-endian buffer": lambda: (ctypes.c_float.__ctype_be__ * 3)(1, 2, 3),
    "array interface": lambda: interface_only(np.float32([3, 2, 1])[::-1]),
    "big-endian interface": lambda: interface_only(EXPECTED.astype(">f4")),
}


@pytest.mark.parametrize("target", FRAMEWORKS)
@pytest.mark.parametrize("kind", PRODUCERS)
def test_producers_convert(kind, target):
    assert_same(dlhub.convert(PRODUCERS[kind](), target), EXPECTED)


def test_producers_alone_give_tvm_tensors_and_yield_to_any_framework():
    add = dlhub.kernel(kernels.add())
    for make in PRODUCERS.values():
        alone = add(make(), make())
        assert isinstance(alone, tvm_ffi.core.Tensor)
        assert_same(alone, EXPECTED * 2)
        assert add(make(), EXPECTED).tolist() == [2, 4, 6]


@pytest.mark.parametrize("source", [pa.array([1, 2], pa.uint8()), b"\x01\x02"])
def test_read_only_producers_stay_read_only(source):
    assert not dlhub.convert(source, "numpy").flags.writeable
    dlhub.convert(source, "torch").zero_()
    assert dlhub.convert(source, "numpy").tolist() == [1, 2]


def test_writable_buffers_are_shared_and_cannot_move():
    buffer, mapped = bytearray(4), mmap.mmap(-1, 4)
    results = dlhub.convert([buffer, mapped], "torch")
    for result in results:
        result[0] = 9
    assert buffer[0] == mapped[0] == 9
    with pytest.raises(BufferError):
        buffer.extend(bytes(1000))
    with pytest.raises(BufferError):
        mapped.close()


def test_an_image_converts():
    assert dlhub.convert(Image.new("RGB", (2, 1), (1, 2, 3)), "torch").tolist() == [[[1, 2, 3]] * 2]


def test_read_only_memory_of_a_legacy_producer_is_shared():
    class Legacy:
        def __init__(self, values):
            self.values = values

        def __dlpack__(self, stream=None):
            raise BufferError("not this one")

        def __array__(self, dtype=None, copy=None):
            return np.asarray(self.values, dtype, copy=copy)

    values = np.arange(3.0)
    for refused in (values, [1.0]):  # writable, and only to be had by a copy
        with pytest.raises(dlhub.ExchangeError, match="not this one"):
            dlhub.convert(Legacy(refused), "numpy")
    values.flags.writeable = False
    result = dlhub.convert(Legacy(values), "numpy")
    assert np.shares_memory(result, values)
    assert (result.tolist(), result.flags.writeable) == ([0, 1, 2], False)


def test_a_producers_own_refusal_is_passed_on():
    with pytest.raises(
        dlhub.ExchangeError, match=r"x is a DoubleArray that can't be exported.*null"
    ):
        dlhub.convert(pa.array([1.0, None]), "numpy")
    with pytest.raises(dlhub.ExchangeError, match="must give a capsule"):
        dlhub.convert(SimpleNamespace(__dlpack__=lambda **_: 3), "numpy")


def test_a_borrowed_tvm_tensor_is_usable_during_its_callback():
    x, seen = filled([1, 2]), []

    def callback(tensor):
        seen.append((tensor.__chandle__(), address(dlhub.convert(tensor, "torch"))))

    dlhub._native.launch(ffi().convert_func(callback), (dlhub.view(x),), True, None, None)
    assert seen == [(0, address(x))]


class LikePaddle:
    def __dlpack__(self, *, stream=None, max_version=None):
        if max_version is not None:
            raise NotImplementedError
        return EXPECTED.copy().__dlpack__()

    def __dlpack_device__(self):
        return 1, None


def test_a_host_with_no_index_and_no_versioned_capsule_converts():
    for target in FRAMEWORKS:
        assert_same(dlhub.convert(LikePaddle(), target), EXPECTED)


def test_a_legacy_capsule_stays_writable():
    assert dlhub.convert(LegacyOnly(), "numpy").flags.writeable


def test_jaxs_legacy_capsule_is_read_only_whoever_passes_it_on():
    x = jnp.arange(64.0)

    class Wrapper:
        def __dlpack__(self):
            return x.__dlpack__()

    for source in (x.__dlpack__(), Wrapper(), Wrapper()):  # the last goes the native way
        dlhub.convert(source, "torch").add_(1)
    assert x.tolist() == list(range(64))
    assert dlhub.view(x.__dlpack__()).data_ptr == x.unsafe_buffer_pointer()


def test_true_bytes_other_than_one_are_true_everywhere():
    image = Image.new("1", (64, 2), 1)
    raw = filled(np.full((2, 64), 255), "uint8").view(bool)
    assert np.asarray(image).view("uint8").max() == 255
    as_numbers = dlhub.kernel(kernels.identity("bool", 2))
    for mask in (image, raw, raw[:, ::-1], raw.__dlpack__):
        for target in ("jax", "torch", "tvm"):
            result = dlhub.convert(mask() if callable(mask) else mask, target)
            assert_same(result, np.ones((2, 64), bool))
    assert (dlhub.convert(image, "jax") == True).all()  # noqa: E712
    assert_same(as_numbers(raw), np.ones((2, 64), bool))
    assert_same(dlhub.convert(raw, "torch", dtype="uint8"), np.ones((2, 64), "uint8"))
    assert not dlhub.explain(raw, "numpy").copies
    assert not dlhub.explain(filled([1, 0], bool), "jax").copies


def test_a_type_that_was_read_once_takes_the_native_route():
    x = np.ones(3, "f")

    class Offered:
        def __dlpack__(self, **options):
            return x.__dlpack__(**options)

    dlhub.convert(Offered(), "torch")
    assert address(dlhub._native.try_convert(Offered(), "torch")) == address(x)


def test_a_producer_with_only_one_capsule_keeps_it_for_the_plan():
    class Once:
        def __init__(self):
            self.capsule = EXPECTED[::-1].__dlpack__()

        def __dlpack__(self, **options):
            return self.capsule

    for _ in range(2):
        with dlhub.profile():  # so that the native path declines the copy
            assert dlhub.convert(Once(), "torch").tolist() == [3, 2, 1]
