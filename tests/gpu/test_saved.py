"""One of each kind of code that dlhub compiles, from a library, so that it needs no compiler."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import dlhub
from support.gpu_arrays import FRAMEWORKS, make, read
from support.gpu_kernels import library

pytestmark = pytest.mark.gpu


def numbers(dtype, *shape):
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(dtype)


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_plain_kernel(framework):
    x = make(framework, values := numbers("float32", 1000))
    assert_array_equal(read(library().add(x, x)), 2 * values)


@pytest.mark.parametrize(("dtype", "total"), [("float16", "float32"), ("int8", "int32")])
def test_a_matmul_for_tensor_cores(dtype, total):
    a, b = numbers(dtype, 130, 70), numbers(dtype, 70, 33)
    product = library()[f"matmul_{dtype}"](make("torch", a), make("cupy", b))
    assert_array_equal(read(product), a.astype(total) @ b)


def test_a_cumsum_model():
    """TVM's own kernel for this counts on a warp's lockstep."""
    values = numbers("float32", 3, 1300)
    assert_array_equal(read(library("derived").cumsum(make("torch", values))), values.cumsum(1))


def torch_gradient(function, x, *rest):
    x = make("torch", x).requires_grad_()
    function(x, *(make("torch", each) for each in rest)).sum().backward()
    return read(x.grad)


def jax_gradient(function, *values):
    gradient = jax.jit(jax.grad(lambda *arrays: function(*arrays).sum()))
    return read(gradient(*(make("jax", each) for each in values)))


@pytest.mark.parametrize("gradient", [torch_gradient, jax_gradient])
def test_a_generic_kernels_derived_gradient(gradient):
    x, w = numbers("float32", 5, 300), numbers("float32", 300)
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.grad(lambda x: (jax.nn.softmax(x) * w).sum())(jnp.asarray(x))
    assert_allclose(gradient(library("derived").weighted_softmax, x, w), expected, atol=1e-5)


@pytest.mark.parametrize("gradient", [torch_gradient, jax_gradient])
def test_a_gathers_gradient_is_a_scatter(gradient):
    table, ids = numbers("float32", 4, 300), np.int32([3, 0, 3, 3, 1])
    expected = np.broadcast_to([[1], [1], [0], [3]], table.shape)
    assert_array_equal(gradient(library("derived").gather, table, ids), expected)


@pytest.mark.parametrize("target", FRAMEWORKS)
@pytest.mark.parametrize("source", FRAMEWORKS)
def test_convert_casts_on_the_way(source, target):
    values = numbers("float32", 6, 8) / 3
    cast = dlhub.convert(make(source, values, lambda x: x[:, ::2]), target, dtype="float16")
    assert str(dlhub.view(cast).device) == "cuda:0"
    assert_array_equal(read(cast), values[:, ::2].astype(np.float16), strict=True)
    with pytest.raises(dlhub.ExchangeError, match="don't fit int8"):
        dlhub.convert(make(source, np.int32([1, 300])), target, dtype="int8")


@pytest.mark.parametrize("dtype", [None, "float64"])
@pytest.mark.parametrize("target", ["torch", "cupy"])
@pytest.mark.parametrize("source", [*FRAMEWORKS, "numpy"])
def test_convert_fills_a_strided_out(source, target, dtype):
    values, expected = numbers("float32", 6, 4), np.zeros((6, 8), dtype or "float32")
    x, whole = values if source == "numpy" else make(source, values), make(target, expected)
    out = whole[:, 1::2]
    assert dlhub.convert(x, target, dtype=dtype, out=out) is out
    expected[:, 1::2] = values
    assert_array_equal(read(whole), expected)


@pytest.mark.parametrize("source", FRAMEWORKS)
def test_convert_fills_an_out_on_the_host_and_on_the_last_device(source):
    x, last = make(source, values := numbers("float32", 6, 4)), torch.cuda.device_count() - 1
    assert_array_equal(dlhub.convert(x, "numpy", out=np.zeros((4, 6), np.float32).T), values)
    out = make("cupy", np.zeros((4, 6), np.float32), lambda x: x.T, device=last)
    assert_array_equal(read(dlhub.convert(x, "cupy", out=out)), values)


def test_convert_fills_an_out_that_overlaps_its_source():
    x = make("torch", values := np.arange(5000, dtype=np.float32))
    dlhub.convert(x[:-1], "torch", out=x[1:])
    assert_array_equal(read(x)[1:], values[:-1])
