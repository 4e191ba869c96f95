"""TileLang, which brings a TVM of its own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tilelang
import tilelang.language as T

import dlhub

n = T.dynamic("n")


@T.prim_func
def axpy(x: T.Tensor((n,), "float32"), y: T.Tensor((n,), "float32"), z: T.Tensor((n,), "float32")):
    with T.Kernel(1):
        for i in T.serial(n):
            z[i] = 2 * x[i] + y[i]


@pytest.fixture(scope="module")
def compiled():
    tilelang.disable_cache()
    return tilelang.compile(axpy, out_idx=[2], target="c")


def test_its_primfunc_is_refused():
    with pytest.raises(
        dlhub.Error, match=r"got the TVM .*tilelang.*dlhub\.bridge\(tilelang\.compile"
    ):
        dlhub.kernel(axpy)


def test_its_compiled_kernel_is_refused(compiled):
    with pytest.raises(
        dlhub.ArgumentError, match=r"TileLang's JITKernel.*bridge\(source, 'torch'\)"
    ):
        dlhub.kernel(compiled)


@pytest.mark.parametrize("library", [np, jnp], ids=lambda module: module.__name__)
def test_the_remedy_works(compiled, library):
    x = library.arange(3, dtype="float32")
    z = dlhub.bridge(compiled, "torch")(x, x[::-1])
    assert (type(z), z.tolist()) == (type(x), [2, 3, 4])


def test_the_remedy_works_under_jit(compiled):
    x = jnp.arange(3.0)
    assert jax.jit(dlhub.bridge(compiled, "torch"))(x, x).tolist() == [0, 3, 6]


def test_the_remedy_never_reads_a_stepped_array_as_packed(compiled):
    x = np.arange(6, dtype=np.float32)[::2]
    with pytest.raises(ValueError, match=r"stride|contiguous"):
        dlhub.bridge(compiled, "torch")(x, x)
