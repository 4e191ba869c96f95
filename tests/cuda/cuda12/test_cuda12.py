"""CuPy's build for CUDA 12 and pip's 12.8 compiler, on a stand-in that reports 12.8."""

import operator
import pickle
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from numpy.testing import assert_array_equal as equal
from stand_in import gpu
from stand_in.real_cupy import cupy

import dlhub
from dlhub._compiler.cuda.toolkits import find_compiler
from support import kernels, loops
from support.models import dense
from support.training import check_training

X = np.arange(8, dtype=np.float32)


@pytest.fixture(autouse=True)
def _verdict():
    yield
    assert gpu.take_violations() == []


def replayed(function, *arrays):
    """What a graph gives that was captured while the arrays held zeros."""
    gpu.synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        function(*(held := [cupy.zeros_like(array) for array in arrays]))
        stream.begin_capture()
        result = function(*held)
        graph = stream.end_capture()
        for place, array in zip(held, arrays, strict=True):
            place[...] = array
        graph.launch()
        stream.synchronize()
    return result


def test_everything_is_for_cuda_12():
    assert cupy.cuda.runtime.driverGetVersion() == 12080
    assert cupy.cuda.nvrtc.getVersion() == find_compiler().version == (12, 8)


@pytest.mark.parametrize("device", [0, 1])
def test_a_kernel_compiles_and_runs(device):
    with cupy.cuda.Device(device), cupy.cuda.Stream(non_blocking=True):
        x = cupy.asarray(X)
        equal(dlhub.kernel(kernels.add())(x[::-1], 2 * x).get(), X[::-1] + 2 * X)


@pytest.mark.parametrize("types", [("float32",) * 2, ("float16", "float32"), ("int8", "int32")])
def test_a_matmul(types):
    a = (np.arange(1200).reshape(30, 40) % 5).astype(types[0])
    product = dlhub.kernel(kernels.matmul(*types))(cupy.asarray(a), cupy.asarray(a.T))
    equal(product.get(), a.astype(types[1]) @ a.T)


def test_a_scatter():
    function, arrays, expected = loops.CASES["scatter"]
    equal(dlhub.kernel(function)(*map(cupy.asarray, arrays)).get(), expected)


@pytest.mark.parametrize("driver", [12080, 13000])
def test_a_library_and_a_pickle_run_on_this_driver_and_the_next(tmp_path, driver):
    add, x = dlhub.kernel(kernels.add(), target="cuda:sm_80"), cupy.asarray(X)
    dlhub.save(tmp_path / "add.so", {"add": add})
    pickled = pickle.dumps(add)
    with gpu.reporting(version=driver):
        for saved in (dlhub.load(tmp_path / "add.so").add, pickle.loads(pickled)):
            equal(saved(x, x).get(), 2 * X)


@pytest.mark.parametrize("is_saved", [False, True])
def test_a_model_runs_and_is_replayed(tmp_path, is_saved):
    weights = np.eye(8, dtype=np.float32)[::-1] / 4
    model = dense(weights, weights)
    if is_saved:
        dlhub.save(tmp_path / "saved.so", {"net": model}, target="cuda:sm_90")
        model = dlhub.load(tmp_path / "saved.so").net
    y = replayed(model, cupy.asarray(X[None]))
    assert_allclose(y.get()[0], np.tanh(np.tanh(X @ weights) @ weights), atol=1e-6)


@pytest.mark.parametrize("run", [operator.call, replayed])
def test_a_kernel_trains_through_its_derived_gradient(run):
    check_training(cupy.asarray, run)


def test_what_needs_tvms_runtime_is_refused_before_any_launch():
    path = Path(__file__).parents[2] / "kernels/libraries/released/266e208-cuda-x86_64.so"
    x, message = cupy.asarray(X), "the driver is for CUDA 12.8. Update"
    with gpu.logged() as log, pytest.raises(dlhub.Error, match=message):
        dlhub.load(path).model(x)
    assert log.launches == []
