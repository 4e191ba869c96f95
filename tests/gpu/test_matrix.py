"""Every framework, layout and dtype on a real GPU."""

import cupy
import cupyx
import jax
import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal as equal

import dlhub
from support.gpu_arrays import FRAMEWORKS, address, make, read
from support.gpu_kernels import DTYPES, library

pytestmark = pytest.mark.gpu

LAYOUTS = {
    "packed": lambda x: x,
    "transposed": lambda x: x.T,
    "stepped": lambda x: x[::2, ::3],
    "misaligned": lambda x: x.reshape(-1)[1:49].reshape(6, 8),
    "reversed": lambda x: x[::-1, ::-2],
    "empty": lambda x: x[:0],
}
CASES = [(f, name) for f in FRAMEWORKS for name in LAYOUTS if (f, name) != ("torch", "reversed")]


@pytest.fixture(autouse=True)
def _wide_types():
    with jax.enable_x64(True):
        yield


def grid(dtype):
    return (np.arange(96).reshape(8, 12) % (3 if dtype == "bool" else 97)).astype(dtype)


def same(array, expected):
    found = read(array)
    assert found.dtype == expected.dtype
    equal(found.astype(np.float64), expected.astype(np.float64), strict=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("source", "layout"), CASES)
def test_a_conversion_keeps_the_values(source, layout, dtype):
    x, expected = make(source, grid(dtype), LAYOUTS[layout]), LAYOUTS[layout](grid(dtype))
    for target, cls in FRAMEWORKS.items():
        for copy in (None, True):
            y = dlhub.convert(x, target, copy=copy)
            assert isinstance(y, cls)
            same(y, expected)
    equal(dlhub.convert(x, "numpy").astype(np.float64), expected.astype(np.float64))


@pytest.mark.parametrize("target", FRAMEWORKS)
@pytest.mark.parametrize("source", FRAMEWORKS)
def test_a_packed_array_is_shared(source, target):
    x = make(source, grid("float32"))
    assert address(dlhub.convert(x, target, copy=False, readonly=True)) == address(x)
    assert address(dlhub.convert(x, target, copy=True)) != address(x)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("target", FRAMEWORKS)
def test_a_host_array_moves_to_the_device(target, layout):
    values = LAYOUTS[layout](grid("float32"))
    same(dlhub.convert(values, target, device="cuda"), values)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("source", "layout"), CASES)
def test_a_kernel_reads_any_layout(source, layout, dtype):
    x, expected = make(source, grid(dtype), LAYOUTS[layout]), LAYOUTS[layout](grid(dtype))
    kernel = library()[f"copy_{dtype}"]
    for to in (None, None, *FRAMEWORKS):  # the second call may be a native one
        y = kernel(x, to=to)
        assert isinstance(y, FRAMEWORKS[to or source])
        same(y, expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("target", "layout"), [case for case in CASES if case[0] in ("torch", "cupy")]
)
def test_a_kernel_writes_any_layout_and_nothing_beside_it(target, layout, dtype):
    select, expected = LAYOUTS[layout], np.zeros_like(grid(dtype))
    whole = make(target, expected)
    library()[f"copy_{dtype}"](make("jax", grid(dtype), select), out=select(whole))
    select(expected)[...] = select(grid(dtype))
    same(whole, expected)


@pytest.mark.parametrize("framework", ["torch", "cupy", "tvm"])
def test_a_strided_update_goes_there_and_back(framework):
    values = np.arange(8, dtype=np.float32)
    y = make(framework, values, lambda x: x[::2])
    library().axpy(2.0, make("cupy", values[:4]), y)
    equal(read(y), [0, 4, 8, 12])


def test_pinned_and_managed_memory():
    values = np.arange(8, dtype=np.float32)
    pinned = cupyx.empty_pinned(8, np.float32)
    pinned[:] = values
    for host in (pinned, torch.tensor(values).pin_memory()):
        assert str(dlhub.view(host).device) == "cpu"
        equal(read(dlhub.convert(host, "cupy")), values)
    managed = cupy.ndarray(8, np.float32, cupy.cuda.malloc_managed(values.nbytes))
    managed.set(values)
    library().axpy(1.0, make("torch", values), managed)
    shared = dlhub.convert(managed, "numpy", copy=False)
    assert shared.ctypes.data == managed.data.ptr
    equal(shared, 2 * values)


def test_a_producer_with_only_the_cuda_array_interface():
    class Producer:
        array = cupy.arange(8, dtype=np.float32)[::2]
        __cuda_array_interface__ = array.__cuda_array_interface__

    equal(library().add(Producer(), Producer(), to="numpy"), [0, 4, 8, 12])


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_the_last_device_works_and_the_current_one_is_restored(framework):
    values, last = np.arange(8, dtype=np.float32), torch.cuda.device_count() - 1
    x = make(framework, values, device=last)
    for _ in range(2):
        cupy.cuda.runtime.setDevice(0)  # JAX's own calls leave their device current
        z = library().add(x, x)
        assert (torch.cuda.current_device(), cupy.cuda.runtime.getDevice()) == (0, 0)
        assert str(dlhub.view(z).device) == f"cuda:{last}"
        equal(read(z), 2 * values)


def test_bad_devices_and_streams_are_refused():
    x, add = torch.ones(8, device="cuda"), library().add
    with pytest.raises(dlhub.ExchangeError, match="y must be on cuda:0 like x"):
        add(x, x.cpu())
    with pytest.raises(dlhub.ExchangeError, match="runs on cuda, got arrays on cpu"):
        add(x.cpu(), x.cpu())
    with pytest.raises(dlhub.ExchangeError, match="needs cuda:99"):
        dlhub.convert(x, "cupy", device="cuda:99")
    with pytest.raises(dlhub.ArgumentError, match="which no stream has"):
        add(x, x, stream=123456)
