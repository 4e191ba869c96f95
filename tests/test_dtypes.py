"""Names of dtypes and devices, and the dtypes that frameworks store differently."""

import ctypes
import pickle

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch
import tvm_ffi

import dlhub
from dlhub import Device, DType
from dlhub._base.dtypes import SCALARS
from support import dlpack
from support.arrays import address, aligned, assert_same, filled


@pytest.mark.parametrize(
    ("spellings", "name", "encoding"),
    [
        (
            ["f32", " Float32 ", "fp32", np.float32, jnp.float32, torch.float32],
            "float32",
            (2, 32, 1),
        ),
        (["bf16", ml_dtypes.bfloat16, torch.bfloat16, tvm_ffi.bfloat16], "bfloat16", (4, 16, 1)),
        (["i8", np.dtype("int8"), torch.int8], "int8", (0, 8, 1)),
        ([bool, np.bool_, torch.bool], "bool", (6, 8, 1)),
        (["f32x4", tvm_ffi.dtype("float32x4")], "float32x4", (2, 32, 4)),
        ([torch.float4_e2m1fn_x2], "float4_e2m1fnx2", (17, 4, 2)),
        ([torch.cfloat, np.complex64], "complex64", (5, 64, 1)),
    ],
)
def test_spellings_of_a_dtype(spellings, name, encoding):
    for dtype in map(DType, [*spellings, name]):
        assert (str(dtype), (dtype.code, dtype.bits, dtype.lanes)) == (name, encoding)
        assert {dtype} == {pickle.loads(pickle.dumps(dtype))}


@pytest.mark.parametrize("wrong", ["flaot32", "f32x0", "", np.longdouble, object, 3, None])
def test_what_is_no_dtype_is_refused(wrong):
    with pytest.raises(dlhub.ArgumentError, match="dtype"):
        DType(wrong)


def test_devices():
    assert (Device(" CUDA : 1").type, Device("gpu:1").index) == ("cuda", 1)
    assert [str(Device(name)) for name in ("cpu:3", "cuda", "cuda:2")] == [
        "cpu",
        "cuda:0",
        "cuda:2",
    ]
    with pytest.raises(dlhub.ArgumentError, match="cuda:-1"):
        Device("cuda", -1)


def test_the_native_core_and_python_know_the_same_dtypes():
    memory, described = aligned(32), set()
    producer = dlpack.Producer(memory, (1,))
    for code in range(24):
        for bits in range(256):
            producer.tensor.code, producer.tensor.bits = code, bits
            try:
                view = dlhub.View.from_dltensor(ctypes.addressof(producer.tensor), owner=memory)
            except dlhub.ExchangeError:
                continue
            described.add(str(view.dtype))
    assert described == set(SCALARS)
    assert {code for code, _ in SCALARS.values()} == set(range(19))


@pytest.mark.parametrize("kind", dlpack.FLOAT8)
@pytest.mark.parametrize("target", ["jax", "tvm"])
def test_every_float8_is_shared_with_numpy(kind, target):
    x = filled([1, 2, 4], f"float8_{kind}")
    there = dlhub.convert(x, target)
    back = dlhub.convert(there, "numpy")
    assert str(there.dtype) == f"float8_{kind}"
    assert (address(back), back.dtype) == (address(x), x.dtype)


def raw_bytes(tensor, count):
    return list(ctypes.string_at(tensor.data_ptr(), count))


@pytest.mark.parametrize(
    ("dtype", "numbers", "packed"),
    [
        ("int4", [1, -2, 7, -8, 3], [0xE1, 0x87, 0x03]),
        ("uint4", [1, 15, 0], [0xF1, 0x00]),
        ("float4_e2m1fn", [0.5, -6, 1, 1.5], [0xF1, 0x32]),
        ("int2", [1, -1, 0, -2, 1], [0b10001101, 0b01]),
        ("float6_e2m3fn", [0.125, -7.5, 1], [0b11000001, 0b10001111, 0b00]),
    ],
)
def test_small_types_are_packed_low_bits_first(dtype, numbers, packed):
    x = np.array(numbers, dtype)
    for source in (x, x[::-1].copy()[::-1]):
        tensor = dlhub.convert(source, "tvm")
        assert raw_bytes(tensor, len(packed)) == packed
        assert dlhub.convert(tensor, "numpy").tolist() == x.tolist()
    with pytest.raises(dlhub.ExchangeError, match="packed"):
        dlhub.convert(x, "tvm", copy=False)


def test_strided_packed_elements_are_read_where_they_lie():
    memory = filled([0x10, 0x32, 0x54], "uint8")
    transposed = dlpack.Producer(memory, (3, 2), (1, 3), (1, 4, 1))
    assert dlhub.convert(transposed, "numpy").tolist() == [[0, 3], [1, 4], [2, 5]]
    padded = dlpack.Producer(filled([1, 2, 3], "uint8"), (3,), None, (1, 4, 1), flags=dlpack.PADDED)
    assert dlhub.convert(padded, "numpy", copy=False).tolist() == [1, 2, 3]


@pytest.mark.parametrize("dtype", ["int4", "uint4", "float4_e2m1fn"])
def test_4_bit_types_to_and_from_jax(dtype):
    x = np.array([[1, 2, 3], [4, 6, 0], [3, 2, 1]], dtype)
    assert_same(dlhub.convert(dlhub.convert(x, "tvm"), "jax"), x)
    assert_same(dlhub.convert(dlhub.convert(jnp.array(x), "tvm"), "numpy"), x)


def test_torch_counts_float4_in_pairs():
    pairs = torch.tensor([[0xF1, 0x32], [0x01, 0x20]], dtype=torch.uint8)
    x = dlhub.convert(pairs.view(torch.float4_e2m1fn_x2), "numpy")
    assert x.tolist() == [[0.5, -6, 1, 1.5], [0.5, 0, 0, 1]]
    assert dlhub.convert(pairs.view(torch.float4_e2m1fn_x2).T, "numpy")[0].tolist() == [
        0.5,
        -6,
        0.5,
        0,
    ]
    for source in (x, jnp.array(x)):
        assert torch.equal(dlhub.convert(source, "torch").view(torch.uint8), pairs)
    with pytest.raises(dlhub.ExchangeError, match="multiple of 2"):
        dlhub.convert(x[:, :3], "torch")


def test_torch_int4_is_not_mistaken_for_int8():
    x = torch.tensor([1, -2, 7], dtype=torch.int8).view(torch.int4)
    result = dlhub.convert(x, "numpy")
    assert (result.dtype, result.astype(int).tolist()) == (ml_dtypes.int4, [1, -2, 7])
    assert raw_bytes(dlhub.convert(x, "tvm"), 2) == [0xE1, 0x07]
    with pytest.raises(dlhub.ExchangeError, match=r"torch\.int3"):
        dlhub.convert(x.view(torch.int3), "numpy")


@pytest.mark.parametrize("target", ["numpy", "torch", "jax"])
def test_lanes_become_a_trailing_axis(target):
    x = filled(np.arange(24).reshape(6, 4))
    whole = dlhub.convert(dlpack.Producer(x, (6,), None, (2, 32, 4)), target)
    assert address(whole) == address(x)
    assert_same(whole, x)
    assert_same(dlhub.convert(dlpack.Producer(x, (3,), (2,), (2, 32, 4)), target), x[::2])


def test_a_dtype_that_the_target_lacks_is_named():
    handles = dlpack.Producer(aligned(2), (1,), None, (3, 64, 1))
    with pytest.raises(dlhub.ExchangeError, match="a dtype that numpy has, got handle"):
        dlhub.convert(handles, "numpy")
