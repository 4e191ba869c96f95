"""The stand-in refuses what the documented driver refuses."""

import ctypes as c
import functools

import numpy as np
import pytest
from stand_in import gpu
from stand_in.source import Module

INVALID_VALUE, INVALID_PTX, OUT_OF_RESOURCES, NOT_SUPPORTED = 1, 218, 701, 801
STATIC_SHARED, REGISTERS, MAX_DYNAMIC_SHARED = 1, 4, 8
KIB = 1024


def status_of(name, *arguments):
    return getattr(gpu.library, name)(
        *(c.c_void_p(a) if isinstance(a, int) else a for a in arguments)
    )


def module_of(body="", *, parameters="", bounds="", version="8.1"):
    text = f""".version {version}\n.target sm_75\n.address_size 64
    .visible .entry main(.param .u64 address{parameters}) {bounds} {{
      .reg .b64 %at; .reg .b32 %value;
      ld.param.u64 %at, [address];
      {body}
      ret;
    }}"""
    return gpu.create("cuModuleLoadData", text.encode())


def kernel_of(*args, **named):
    return gpu.create("cuModuleGetFunction", module_of(*args, **named), b"main")


def launch(kernel, address=0, *, grid=(1, 1, 1), block=(1, 1, 1), shared=0, stream=0):
    argument = c.c_void_p(address)
    parameters = (c.c_void_p * 1)(c.addressof(argument))
    return status_of("cuLaunchKernel", kernel, *grid, *block, shared, stream, parameters)


def word_at(address):
    return gpu.legacy().download(address, 4).view(np.uint32)[0]


def allocate_on(stream, nbytes=4):
    return gpu.create("cuMemAllocAsync", nbytes, stream.ptr)


def used_bytes(pool=None):
    used = c.c_uint64()
    pool = pool or gpu.create("cuDeviceGetDefaultMemPool", 0)
    gpu.call("cuMemPoolGetAttribute", pool, 7, c.byref(used))
    return used.value


@pytest.mark.parametrize(
    ("architecture", "kib"), [(75, 64), (80, 163), (86, 99), (89, 99), (90, 227), (120, 99)]
)
def test_shared_memory_is_48_kib_until_a_function_opts_in(architecture, kib):
    with gpu.reporting(architecture=architecture):
        kernel = kernel_of(".shared .b8 tile[1000];")
        assert gpu.create("cuDeviceGetAttribute", 97, 0) == kib * KIB
        assert gpu.create("cuFuncGetAttribute", STATIC_SHARED, kernel) == 1000
        assert launch(kernel, shared=48 * KIB - 1000) == 0
        assert launch(kernel, shared=48 * KIB - 999) == INVALID_VALUE
        most = kib * KIB - 1000
        opt_in = functools.partial(status_of, "cuFuncSetAttribute", kernel, MAX_DYNAMIC_SHARED)
        assert (opt_in(most + 1), opt_in(most)) == (INVALID_VALUE, 0)
        assert (launch(kernel, shared=most + 1), launch(kernel, shared=most)) == (INVALID_VALUE, 0)


@pytest.mark.parametrize(
    ("most", "module_with"),
    [
        (48 * KIB, lambda n: module_of(f".shared .b8 tile[{n}];")),
        (32764 - 8, lambda n: module_of(parameters=f", .param .b8 rest[{n}]")),
        (4096 - 8, lambda n: module_of(parameters=f", .param .b8 rest[{n}]", version="8.0")),
    ],
    ids=["static shared memory", "parameters", "parameters before CUDA 12.1"],
)
def test_a_kernel_that_is_too_large_does_not_load(most, module_with):
    for size, status in [(most, 0), (most + 1, INVALID_PTX)]:
        found = c.byref(c.c_void_p())
        assert status_of("cuModuleGetFunction", found, module_with(size), b"main") == status


@pytest.mark.parametrize(
    ("bounds", "sizes"),
    [
        ("", {"grid": (2**31, 1, 1)}),
        ("", {"grid": (1, 65536, 1)}),
        ("", {"grid": (1, 1, 65536)}),
        ("", {"grid": (0, 1, 1)}),
        ("", {"block": (1, 1, 65)}),
        ("", {"block": (33, 32, 1)}),
        ("", {"block": (2**31 + 1, 2, 1)}),
        (".maxntid 64, 2", {"block": (129, 1, 1)}),
        (".reqntid 64, 2", {"block": (128, 1, 1)}),
    ],
)
def test_a_launch_that_is_too_large_is_refused(bounds, sizes):
    kernel = kernel_of(bounds=bounds)
    assert launch(kernel, block=(64, 2, 1)) == 0
    assert launch(kernel, **sizes) == INVALID_VALUE


def test_a_block_has_65536_registers():
    source = """extern "C" __global__ void hungry(volatile float* x) {
      float kept[100];
      x += 100 * threadIdx.x;
      for (int i = 0; i < 100; ++i) kept[i] = x[i];
      for (int i = 0; i < 100; ++i) x[i] = kept[99 - i];
    }""".replace("for", '_Pragma("unroll") for')
    kernel = gpu.create("cuModuleGetFunction", Module(source).handle, b"hungry")
    assert 100 <= gpu.create("cuFuncGetAttribute", REGISTERS, kernel) <= 128
    address = gpu.create("cuMemAlloc_v2", 512 * 400)
    assert launch(kernel, address, block=(512, 1, 1)) == 0
    assert launch(kernel, address, block=(1024, 1, 1)) == OUT_OF_RESOURCES


def test_new_memory_is_not_zero_at_any_size():
    size = (64 << 20) + 12
    for address in gpu.create("cuMemAlloc_v2", size), allocate_on(gpu.legacy(), size):
        assert all(word_at(address + offset) for offset in (0, 20 << 20, size - 4))


@pytest.mark.parametrize("load", [".shared .b32 tile; ld.shared.b32 %value, [tile];", ""])
def test_shared_memory_and_registers_do_not_start_at_zero(load):
    address = gpu.create("cuMemAlloc_v2", 4)
    gpu.legacy().queue("cuMemsetD32Async", address, 0, 1)
    assert launch(kernel_of(load + "st.global.b32 [%at], %value;"), address) == 0
    assert word_at(address)


def test_a_copy_between_gpus_must_name_their_contexts():
    here, there = (gpu.create("stand_in_reserve", 4, index, gpu.DEVICE) for index in range(2))
    first, second = (gpu.create("cuDevicePrimaryCtxRetain", index) for index in range(2))
    assert status_of("cuMemcpyPeerAsync", there, second, here, first, 4, 0) == 0
    assert status_of("cuMemcpyPeerAsync", there, first, here, second, 4, 0) == INVALID_VALUE
    assert status_of("cuMemcpyAsync", there, here, 4, 0) == INVALID_VALUE
    assert len(gpu.take_violations()) == 2


def test_a_pool_counts_what_is_in_use():
    stream, properties = gpu.Stream(), (c.c_int * 22)(1, 0, 1, 0)
    pool = gpu.create("cuMemPoolCreate", properties)
    gpu.call("cuMemPoolSetAttribute", pool, 4, c.byref(c.c_uint64(1 << 20)))
    address = gpu.create("cuMemAllocFromPoolAsync", 100, pool, stream.ptr)
    assert used_bytes(pool) == 100
    stream.queue("cuMemFreeAsync", address)
    assert used_bytes(pool) == 0


def test_a_device_may_have_no_pools():
    with gpu.reporting(pools=0):
        assert not gpu.create("cuDeviceGetAttribute", 115, 0)
        assert status_of("cuMemAllocAsync", c.byref(c.c_void_p()), 4, 0) == NOT_SUPPORTED


def test_stream_ordered_memory_is_used_between_its_allocation_and_its_free():
    own, other = gpu.Stream(), gpu.Stream()
    address = allocate_on(own)
    other.queue("cuMemsetD32Async", address, 1, 1)
    assert gpu.take_violations() == ["a fill is not ordered after a write"]
    own.queue("cuMemFreeAsync", address)
    assert gpu.take_violations() == ["a free is not ordered after a write"]
    own.queue("cuMemsetD32Async", address, 1, 1)
    assert gpu.take_violations() == ["a fill uses freed memory"]


def test_a_graph_allocates_and_frees_at_each_replay():
    stream, result, before = gpu.Stream(), gpu.create("cuMemAlloc_v2", 4), used_bytes()
    with stream.capture() as replay:
        address = allocate_on(stream)
        stream.queue("cuMemcpyAsync", result, address, 4)
        stream.queue("cuMemsetD32Async", address, 0, 1)
        stream.queue("cuMemFreeAsync", address)
    for _ in range(2):
        replay()
        assert stream.download(result, 4).all()
        assert used_bytes() == before


def test_a_graph_frees_its_own_memory_and_no_other():
    stream = gpu.Stream()
    earlier = allocate_on(stream)
    with stream.capture() as replay:
        assert status_of("cuMemFreeAsync", earlier, stream.ptr) == INVALID_VALUE
        allocate_on(stream)
    replay(), replay()
    assert gpu.take_violations() == [
        "a graph frees memory that no graph allocated",
        "an allocation failed: its last replay's is not freed",
    ]


@pytest.mark.parametrize(
    ("store", "violations"),
    [
        ("st.volatile.global.b32 [%at], 7;", []),
        ("atom.exch.b32 %value, [%at], 7;", []),
        ("st.global.b32 [%at], 7;", ["the kernel main is not ordered after a write"]),
    ],
)
def test_only_volatile_and_atomic_writes_to_a_mapped_flag_may_race(store, violations):
    flag, kernel = gpu.create("cuMemHostAlloc", 4, 3), kernel_of(store)
    assert gpu.create("cuMemHostGetDevicePointer_v2", flag, 0) == flag
    for stream in gpu.Stream(), gpu.Stream():
        assert launch(kernel, flag, stream=stream.ptr) == 0
    assert c.c_int.from_address(flag).value == 7
    assert gpu.take_violations() == violations
