"""`View`: the description, the DLPack protocol, and the C exchange table."""

import ctypes as c
import gc
import weakref

import array_api_strict
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import tvm_ffi

import dlhub
from support import dlpack
from support.arrays import address, aligned, assert_same, filled


def test_the_description():
    x = torch.zeros(3, 4).T
    view = dlhub.view(x)
    assert (view.shape, view.strides, view.nbytes) == ((4, 3), (1, 4), 48)
    assert (view.dtype, view.device) == (dlhub.DType("f32"), dlhub.Device("cpu"))
    assert (view.data_ptr, view.framework) == (x.data_ptr(), "torch")
    assert (view.readonly, view.contiguous, view.alignment >= 64) == (False, False, True)
    assert repr(view) == "float32[4, 3] torch cpu strided"
    assert dlhub.view(view) is view
    assert dlhub.view(aligned(4, offset=8)).alignment == 8


@pytest.mark.parametrize(
    ("shape", "strides", "normal"),
    [((4, 0, 6), (1, 1, 1), (0, 6, 1)), ((1, 5, 1), (-7, 1, 9), (5, 1, 1)), ((2, 3), None, (3, 1))],
)
def test_strides_are_normalised(shape, strides, normal):
    view = dlhub.view(dlpack.Producer(aligned(8), shape, strides))
    assert (view.strides, view.contiguous) == (normal, True)


def test_from_dltensor_copies_the_description_and_keeps_the_owner():
    memory = filled([1, 2, 3])
    producer = dlpack.Producer(memory, (2,), byte_offset=4)
    owner = np.ones(1)
    alive = weakref.ref(owner)
    view = dlhub.View.from_dltensor(c.addressof(producer.tensor), owner=owner)
    producer.tensor.shape[0] = 99
    del owner
    assert dlhub.convert(view, "numpy").tolist() == [2, 3]
    assert alive() is not None
    del view
    assert alive() is None
    for wrong in (0, None, 4097, -8):
        with pytest.raises(dlhub.ArgumentError, match="address must be"):
            dlhub.View.from_dltensor(wrong, owner=None)


def test_an_array_that_holds_its_own_view_is_collected():
    class Tagged(np.ndarray):
        pass

    x = np.ones(3).view(Tagged)
    x.description, alive = dlhub.view(x), weakref.ref(x)
    del x
    gc.collect()
    assert alive() is None


def test_view_never_copies():
    with pytest.raises(
        dlhub.ExchangeError, match="x has no view: its bytes are in the other order"
    ):
        dlhub.view(np.ones(3, ">f4"))
    with pytest.raises(TypeError):
        dlhub.View()


@pytest.mark.parametrize("consumer", [np, torch, jnp, tvm_ffi, array_api_strict])
def test_every_consumer_takes_a_view(consumer):
    x = filled([[1, 2], [3, 4]])
    taken = consumer.from_dlpack(dlhub.view(x))
    # NumPy 2.0 makes what it takes read-only, and then won't export it.
    assert address(taken if consumer is tvm_ffi else np.asarray(taken)) == address(x)


def test_the_version_is_negotiated():
    view = dlhub.view(aligned(3))
    assert view.__dlpack_device__() == (1, 0)
    for version, name in [
        (None, b"dltensor"),
        ((0, 8), b"dltensor"),
        ((2, 0), b"dltensor_versioned"),
    ]:
        assert dlpack.capsule_name(view.__dlpack__(max_version=version)) == name


def test_copy_true_gives_fresh_writable_memory_and_says_so():
    x = np.broadcast_to(np.float32(5), (2, 3))
    exported = dlpack.managed(dlhub.view(x).__dlpack__(max_version=(1, 0), copy=True))
    assert exported.flags == dlpack.IS_COPIED
    assert exported.tensor.data != address(x)
    assert_same(dlhub.convert(exported.capsule, "numpy"), x)


def test_read_only_memory_never_leaves_in_a_legacy_capsule():
    view = dlhub.view(jnp.arange(3.0))
    assert dlpack.managed(view.__dlpack__(max_version=(1, 0))).flags == dlpack.READ_ONLY
    assert dlpack.managed(view.__dlpack__()).tensor.data != view.data_ptr
    with pytest.raises(BufferError, match="legacy capsule"):
        view.__dlpack__(copy=False)


@pytest.mark.parametrize(
    "options",
    [
        {"stream": 1},
        {"dl_device": (2, 0), "copy": False},
        {"dl_device": (10, 0)},
        {"dl_device": (99, 0)},
    ],
)
def test_what_dlpack_cannot_do_is_a_buffer_error(options):
    view = dlhub.view(aligned(3))
    assert (
        dlpack.managed(view.__dlpack__(dl_device=(1, 0), copy=False)).tensor.data == view.data_ptr
    )
    with pytest.raises(BufferError):
        view.__dlpack__(**options)


class ExchangeTable(c.Structure):
    _fields_ = (
        ("major", c.c_uint32),
        ("minor", c.c_uint32),
        ("previous", c.c_void_p),
        ("allocate", c.PYFUNCTYPE(c.c_int, c.c_void_p, c.c_void_p, c.c_void_p, c.c_void_p)),
        ("export", c.PYFUNCTYPE(c.c_int, c.py_object, c.c_void_p)),
        ("import_", c.PYFUNCTYPE(c.c_int, c.c_void_p, c.POINTER(c.py_object))),
        ("borrow", c.PYFUNCTYPE(c.c_int, c.py_object, c.c_void_p)),
        ("stream", c.PYFUNCTYPE(c.c_int, c.c_int32, c.c_int32, c.c_void_p)),
    )


def test_the_c_exchange_table():
    capsule = dlhub.View.__dlpack_c_exchange_api__
    table = ExchangeTable.from_address(dlpack.capsule_pointer(capsule, b"dlpack_exchange_api"))
    view, borrowed, exported = dlhub.view(aligned((2, 3)).T), dlpack.DLTensor(), c.c_void_p()
    assert table.major == 1

    assert table.borrow(view, c.byref(borrowed)) == 0
    assert (borrowed.data, borrowed.shape[:2], borrowed.strides[:2]) == (
        view.data_ptr,
        [3, 2],
        [1, 3],
    )

    imported = c.py_object()
    assert table.export(view, c.byref(exported)) == table.import_(exported, imported) == 0
    assert (imported.value.data_ptr, imported.value.strides) == (view.data_ptr, (1, 3))

    assert table.allocate(c.byref(borrowed), c.byref(exported), None, None) == 0
    assert table.import_(exported, imported) == 0
    assert repr(imported.value) == "float32[3, 2] dlpack cpu contiguous"

    stream = c.c_void_p(1)
    assert (table.stream(1, 0, c.byref(stream)), stream.value) == (0, None)
    with pytest.raises(TypeError, match=r"expected a dlhub\.View"):
        table.export("text", c.byref(exported))
