"""Races that a stalled stream makes certain. The controls show that they fail with no ordering."""

import sys

import cupy
import jax
import jax.numpy as jnp
import pytest
import torch
import tvm_ffi

import dlhub
from dlhub._cuda import releases
from support.gpu_arrays import FRAMEWORKS, read, stall
from support.gpu_kernels import bare_function, library

pytestmark = pytest.mark.gpu

N = 1 << 16


@pytest.fixture
def add():
    """Loading code and growing a pool may wait for the device, which would hide a race."""
    kernel = library().add
    for x in (torch.zeros(N, device="cuda").fill_(1), cupy.ones(N, "float32"), jnp.ones(N)):
        for to in FRAMEWORKS:
            read(kernel(x, x, to=to))
    stall(0)
    for _ in range(3):  # and so may freeing what those calls have left
        torch.cuda.synchronize()
        releases.collect()
    return kernel


def late_ones():
    """Zeros, until CuPy's current stream gets to them."""
    x = cupy.zeros(N, "float32")
    x.fill(0)
    torch.cuda.synchronize()
    stall(cupy.cuda.get_current_stream().ptr)
    x.fill(1)
    return x


def test_control_a_slow_producer_loses_with_no_ordering(add):
    z = torch.empty(N, device="cuda")
    with cupy.cuda.Stream(non_blocking=True):
        x = tvm_ffi.from_dlpack(late_ones().__dlpack__(stream=-1))
        bare_function(add)(x, x, z)
        assert (read(z) == 0).all()
        torch.cuda.synchronize()


@pytest.mark.parametrize("to", FRAMEWORKS)
def test_a_call_waits_for_a_slow_producer(add, to):
    ones = torch.ones(N, device="cuda")
    with cupy.cuda.Stream(non_blocking=True):
        assert (read(add(ones, late_ones(), to=to)) == 2).all()


@pytest.mark.parametrize("to", ["torch", "jax", "tvm", "numpy"])
def test_a_conversion_waits_for_a_slow_producer(add, to):
    with cupy.cuda.Stream(non_blocking=True) as producer:
        y = dlhub.convert(late_ones(), to)
        assert to == "numpy" or not producer.done  # the host has not waited
    assert ((y if to == "numpy" else read(y)) == 1).all()


def test_a_call_waits_for_a_slow_jax_computation(add):
    # The stand-in finds a race with no need of a long computation, which it would interpret.
    size = 64 if "stand_in.real_frameworks" in sys.modules else 1 << 27

    @jax.jit
    def slow_ones(values):
        product = jax.lax.fori_loop(0, 200, lambda _, each: each * values, values)
        return jnp.full(N, product.max())

    ones = jnp.ones(size)
    slow_ones(2 * ones).block_until_ready()
    with torch.cuda.stream(torch.cuda.Stream()):
        assert (read(add(torch.ones(N, device="cuda"), slow_ones(ones))) == 2).all()


@pytest.mark.parametrize("to", FRAMEWORKS)
def test_a_result_waits_for_a_slow_launch(add, to):
    x, busy = torch.full((N,), 21.0, device="cuda"), torch.cuda.Stream()
    stall(busy.cuda_stream)
    assert (read(add(x, x, to=to, stream=busy)) == 42).all()


def overwritten_after_the_launch(launch):
    """A result whose source went back to torch's pool, and was reused, before the kernel ran."""
    busy, z = torch.cuda.Stream(), torch.empty(N, device="cuda")
    x = torch.ones(N, device="cuda")
    place = x.data_ptr()
    torch.cuda.synchronize()
    stall(busy.cuda_stream)
    launch(x, z, busy)
    del x
    reused = torch.full((N,), 9.0, device="cuda")
    assert reused.data_ptr() == place
    torch.cuda.synchronize()
    return read(z)


def test_control_a_freed_source_loses_with_no_ordering(add):
    def launch(x, z, stream):
        with torch.cuda.stream(stream):
            bare_function(add)(x, x, z)

    assert (overwritten_after_the_launch(launch) == 18).all()


def test_a_source_may_be_freed_right_after_the_launch(add):
    z = overwritten_after_the_launch(lambda x, z, stream: add(x, x, z, stream=stream))
    assert (z == 2).all()


@pytest.mark.parametrize("through", ["jax", "cupy", "tvm"])
def test_a_jax_or_shared_source_may_be_freed_right_after_the_launch(add, through):
    busy, z = torch.cuda.Stream(), torch.empty(N, device="cuda")
    in_jax, shared = jnp.ones(N), dlhub.convert(torch.ones(N, device="cuda"), through)
    stall(busy.cuda_stream)
    add(in_jax, shared, z, stream=busy)
    del in_jax, shared
    dlhub.convert(z, "cupy")  # gives dlhub the chance to let go too early
    nines = [(jnp.full(N, 9.0), torch.full((N,), 9.0, device="cuda")) for _ in range(8)]
    torch.cuda.synchronize()
    assert (read(z) == 2).all()
    del nines
