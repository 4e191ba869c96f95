"""Casts, pinned sources, numbers, unknown producers and donation, with the real frameworks."""

import gc
import sys
import weakref

import cupy
import cupyx
import jax
import numpy as np
import pytest
import torch
import tvm_ffi
from numpy.testing import assert_array_equal as equal

import dlhub
from dlhub._arrays.casts import kind_of
from dlhub._base.dtypes import DType
from dlhub._cuda import driver, releases
from support.cast_values import assert_same_bits, edges
from support.gpu_arrays import FRAMEWORKS, make, read, stall
from support.gpu_kernels import library

pytestmark = pytest.mark.gpu

X = np.arange(64, dtype=np.float32)
# With one of each kind of source, these take every branch of the casts' code.
WANTED = ("int4", "uint8", "int32", "float4_e2m1fn", "float6_e2m3fn", "float8_e4m3fn", "float16")
WANTED += ("bfloat16", "float32", "float64", "complex64")
GIVEN = ("bool", "int4", "int32", "int64", "uint64", "float6_e3m2fn", "float8_e5m2", "float16")
GIVEN += ("bfloat16", "float32", "float64", "complex128")
bump = jax.jit(lambda x: x + 1, donate_argnums=0)


def settle():
    """Let go of all that can be. JAX drops its references to Python objects in a collection."""
    for _ in range(4):
        gc.collect(0)
        torch.cuda.synchronize()
        releases.collect()


@pytest.fixture
def busy():
    """A stream that is torch's current one, with nothing left to free, which may wait."""
    stream = torch.cuda.Stream()
    stall(stream.cuda_stream)
    settle()
    with torch.cuda.stream(stream):
        yield stream


@pytest.mark.parametrize("given", GIVEN)
def test_a_cast_gives_the_hosts_bits(given):
    for wanted in WANTED:
        if kind_of(DType(wanted)) >= kind_of(DType(given)):
            values = edges(given, wanted)
            cast = dlhub.convert(dlhub.convert(values, "tvm", device="cuda"), "tvm", dtype=wanted)
            expected = dlhub.convert(values, "numpy", dtype=wanted)
            assert_same_bits(dlhub.convert(cast, "numpy"), expected)


@pytest.mark.parametrize("target", FRAMEWORKS)
@pytest.mark.parametrize("source", FRAMEWORKS)
def test_a_strided_array_is_cast_for_any_framework(source, target):
    values = np.arange(96 * 50, dtype=np.int32).reshape(96, 50)
    x = make(source, values, lambda x: x.T[::2, 1:])
    for dtype in ("bfloat16", "int16"):
        y = dlhub.convert(x, target, dtype=dtype)
        assert isinstance(y, FRAMEWORKS[target])
        assert_same_bits(read(y), values.T[::2, 1:].astype(dtype))


def test_a_long_array_is_cast_and_checked_to_its_end():
    # Past 4 Mi elements a thread has several turns. The stand-in would take minutes over those.
    size = 5001 if "stand_in.real_frameworks" in sys.modules else (5 << 20) + 1
    values = np.arange(size) % 30000
    x = make("torch", values)
    equal(read(dlhub.convert(x, "torch", dtype="int16")), values)
    x[-1] = 2**15
    out = torch.zeros(size, dtype=torch.int16, device="cuda")
    for options in ({}, {"out": out}):
        with pytest.raises(dlhub.ExchangeError, match="has int64 values that don't fit int16"):
            dlhub.convert(x, "torch", dtype="int16", **options)
    assert not read(out).any()


def test_a_cast_with_no_check_does_not_make_the_host_wait(busy):
    x = make("torch", X)
    dlhub.convert(x, "torch", dtype="bfloat16")
    stall(busy.cuda_stream)
    y = dlhub.convert(x, "torch", dtype="bfloat16")
    assert not busy.query()
    assert_same_bits(read(y), X.astype("bfloat16"))


def test_a_cast_is_captured():
    x, graph = make("torch", X), torch.cuda.CUDAGraph()
    dlhub.convert(x, "torch", dtype="float64")
    with torch.cuda.graph(graph):
        y = dlhub.convert(x, "torch", dtype="float64")
    x.fill_(3)
    graph.replay()
    equal(read(y), np.full(64, 3.0))


@pytest.mark.parametrize("way", [*FRAMEWORKS, "out"])
@pytest.mark.parametrize("owner", ["torch", "cupy"])
def test_pinned_memory_may_be_refilled_right_after_its_copy(busy, owner, way):
    pinned = torch.empty(64).pin_memory() if owner == "torch" else cupyx.empty_pinned(64, X.dtype)
    options = (
        {"to": way, "device": "cuda"} if way != "out" else {"to": "torch", "out": make("torch", X)}
    )
    np.asarray(pinned)[:] = X
    dlhub.convert(pinned, stream=busy, **options)  # growing a pool may wait, and hide the race
    stall(busy.cuda_stream)
    y = dlhub.convert(pinned, stream=busy, **options)
    np.asarray(pinned)[:] = -1
    equal(read(y), X)


def test_pageable_memory_may_be_refilled_right_after_its_copy(busy):
    values = X.copy()
    dlhub.convert(values, "torch", device="cuda")
    stall(busy.cuda_stream)
    y = dlhub.convert(values, "torch", device="cuda")
    values[:] = -1
    equal(read(y), X)


def copy_number(number, y):
    """On the call's stream, as a kernel would read it."""
    stream = tvm_ffi.get_raw_stream(y.device)
    driver.copy(y.data_ptr(), number.data_ptr(), 8, stream)


store = dlhub.kernel(tvm_ffi.convert(copy_number), "number: f64[], inout y: f64[1]")


def test_numbers_in_flight_keep_their_values_and_the_host_does_not_wait(busy):
    y = torch.zeros(20, 32, dtype=torch.float64, device="cuda")
    store(0.0, y[0, :1])
    stall(busy.cuda_stream)
    for i in range(20):
        store(i / 10, y[i, :1])
    assert not busy.query()
    equal(read(y)[:, 0], np.arange(20) / 10)


def test_a_graph_keeps_its_number():
    y, graph = torch.zeros(1, dtype=torch.float64, device="cuda"), torch.cuda.CUDAGraph()
    store(0.0, y)
    with torch.cuda.graph(graph):
        store(0.7, y)
    for other in range(3):
        store(other, y)
        graph.replay()
        equal(read(y), [0.7])


class Unknown:
    """A DLPack producer with no adapter."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_an_unknown_producer_sees_a_write_on_its_own_stream(busy):
    x = make("torch", X)
    with cupy.cuda.Stream(non_blocking=True):
        y = make("cupy", X)
        library().axpy(1.0, x, Unknown(y))
        stall(busy.cuda_stream)
        library().axpy(1.0, x, Unknown(y))
        equal(read(y), 3 * X)


def test_jax_outputs_are_not_filled_first_and_each_has_its_own_memory():
    from dlhub.adapters._jax._adapter import _allocator

    program = _allocator((64,), DType("float32"), jax.devices("cuda")[0]).as_text()
    assert "AllocateBuffer" in program
    assert "broadcast" not in program
    inputs = [make("jax", i * X) for i in range(4)]
    equal([read(y) for y in [library().add(x, x) for x in inputs]], np.outer(range(4), 2 * X))


def assembled(x):
    mesh = jax.sharding.Mesh(np.array([x.device]), "batch")
    sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("batch"))
    return jax.make_array_from_single_device_arrays(x.shape, sharding, [x])


ALIASES = {
    "device_put": lambda x: jax.device_put(x, x.device),
    "shard": lambda x: x.addressable_data(0),
    "assembled": assembled,
}


@pytest.mark.parametrize("alias", ALIASES)
def test_an_alias_of_a_shared_array_is_not_donated_and_frees_the_source(alias):
    x = make("cupy", X)
    shared, source = dlhub.convert(x, "jax"), weakref.ref(x)
    for _ in range(2):  # and then an alias of the alias
        shared = ALIASES[alias](shared)
        settle()
        with pytest.raises((ValueError, RuntimeError), match="buffer with external reference"):
            bump(shared)
        equal(read(x), X)
    del x, shared
    settle()
    assert source() is None


def test_two_shares_of_one_array_do_not_keep_each_other():
    x = make("cupy", X)
    shares, source = [dlhub.convert(x, "jax") for _ in range(2)], weakref.ref(x)
    aliases = list(map(assembled, shares))
    del x, shares
    settle()
    equal(read(aliases[0]), X)
    del aliases
    settle()
    assert source() is None


def test_jaxs_own_array_may_be_donated_after_a_round_trip():
    x = make("jax", X)
    dlhub.convert(dlhub.convert(x, "cupy", readonly=True), "jax")
    settle(), settle()
    equal(read(bump(x)), X + 1)


def test_an_array_moves_between_gpus():
    last = torch.cuda.device_count() - 1
    for source in FRAMEWORKS:
        y = dlhub.convert(make(source, X), "cupy", device=f"cuda:{last}", copy=True)
        assert y.device.id == last
        equal(read(y), X)
