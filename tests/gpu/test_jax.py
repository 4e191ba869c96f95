"""What XLA does on a GPU unless it is stopped: change the device, and write over donated memory."""

import cupy
import jax
import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal as equal

import dlhub
from support.gpu_arrays import make, read
from support.gpu_kernels import library

pytestmark = pytest.mark.gpu

X = np.arange(64, dtype=np.float32)
bump = jax.jit(lambda x: x + 1, donate_argnums=0)


def refused(x):
    with pytest.raises(dlhub.Error):
        library().add(x, X)


USES = {
    "call": lambda x: library().add(x, x),
    "planned-call": lambda x: library().add(x, x, stream=0),
    "call-to-torch": lambda x: library().add(x, x, to="torch"),
    "refusal": refused,
    "explained-call": lambda x: library().add.explain(x, x),
    "view": dlhub.view,
    "explain": lambda x: dlhub.explain(x, "torch"),
    "to-torch": lambda x: dlhub.convert(x, "torch"),
    "to-numpy": lambda x: dlhub.convert(x, "numpy"),
    "there-and-back": lambda x: dlhub.convert(dlhub.convert(x, "cupy", readonly=True), "jax"),
    "from-numpy": lambda x: dlhub.convert(X, x),
}


@pytest.mark.parametrize("use", USES)
def test_the_current_device_is_restored_now_and_when_memory_is_released(use):
    x, here = make("jax", X, device=torch.cuda.device_count() - 1), make("torch", X)
    for _ in range(2):  # the second call may be a native one
        cupy.cuda.runtime.setDevice(0)
        USES[use](x)
        for _ in range(3):
            assert cupy.cuda.runtime.getDevice() == 0
            library().add(here, here)


@pytest.mark.parametrize("source", ["torch", "cupy", "tvm", "jax"])
def test_donating_a_shared_array_leaves_its_source(source):
    x = make(source, X)
    shared = dlhub.convert(dlhub.view(x) if source == "jax" else x, "jax")
    with pytest.raises((ValueError, RuntimeError), match="buffer with external reference"):
        bump(shared)
    equal(read(shared + 1), X + 1)
    equal(read(x), X)


def test_a_copy_and_a_kernels_output_may_be_donated():
    x = make("torch", X)
    equal(read(bump(dlhub.convert(x, "jax", copy=True))), X + 1)
    for _ in range(2):
        equal(read(bump(library().add(x, x, to="jax"))), 2 * X + 1)
    equal(read(x), X)


@pytest.mark.parametrize("options", [{}, {"dtype": "float64"}], ids=["plain", "cast"])
def test_an_array_may_be_donated_once_it_is_on_the_host(options):
    x = make("jax", X)
    library().add(x, x)
    on_host = dlhub.convert(x, "numpy", **options)
    equal(read(bump(x)), X + 1)
    equal(on_host, X)
