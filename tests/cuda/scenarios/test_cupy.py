"""The CuPy adapter, with CuPy's own arrays, streams, pool and kernels."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal as equal
from stand_in import gpu
from stand_in.frameworks import torchlike
from stand_in.kernels import add, copy2d, pooled
from stand_in.real_cupy import cupy

import dlhub

GRID = np.arange(24, dtype=np.float32).reshape(4, 6)


@pytest.fixture(autouse=True)
def _streams_of_their_own(settle):
    with cupy.cuda.Stream(non_blocking=True), torchlike.on(gpu.Stream()):
        yield
        settle()
        gpu.synchronize()


@pytest.mark.parametrize("layout", [np.s_[:], np.s_[::-1, 1::2], np.s_[1:, ::-1]], ids=str)
def test_arrays_are_shared_both_ways_as_they_lie(layout):
    source = torchlike.array(GRID)[layout]
    shared = dlhub.convert(source, cupy, copy=False)
    assert isinstance(shared, cupy.ndarray)
    assert (shared.data.ptr, shared.strides) == (source.address, GRID[layout].strides)
    equal(shared.get(), GRID[layout])
    back = dlhub.convert(shared, "torchlike", copy=False)
    assert back.address == source.address
    equal(back.get(), GRID[layout])


def test_a_call_runs_on_cupys_stream_and_gives_its_arrays():
    x = cupy.asarray(GRID)
    with gpu.logged() as log:
        z = add(x[0], torchlike.array(GRID[1]))
        copy2d(x[:2], out=x[:1:-1])
    assert set(log.launches) == {(0, cupy.cuda.get_current_stream().ptr)}
    assert isinstance(z, cupy.ndarray)
    equal(z.get(), GRID[0] + GRID[1])
    equal(x.get(), GRID[[0, 1, 1, 0]])


def test_host_arrays_move_to_cupy_and_back():
    there = dlhub.convert(GRID.T, "cupy")
    assert isinstance(there, cupy.ndarray)
    equal(dlhub.convert(there, "numpy"), GRID.T)


def test_convert_casts_into_a_strided_out():
    whole = cupy.zeros((4, 12), np.float16)
    dlhub.convert(torchlike.array(GRID), "cupy", dtype="float16", out=whole[:, ::2])
    equal(whole.get(), np.kron(GRID, [1, 0]))


def test_small_floats_keep_their_names():
    halves = cupy.zeros(4, np.uint16).view(ml_dtypes.bfloat16)
    assert dlhub.convert(dlhub.convert(halves, "tvm"), "cupy").dtype == ml_dtypes.bfloat16
    memory = cupy.zeros(4, np.uint8).data
    tensor = dlhub.convert(cupy.ndarray(4, ml_dtypes.float8_e5m2, memory), "tvm")
    assert str(tensor.dtype) == "float8_e5m2"
    with pytest.raises(
        dlhub.ExchangeError, match="must have a dtype that cupy has, got float8_e5m2"
    ):
        dlhub.convert(tensor, "cupy")


@pytest.mark.filterwarnings("ignore:ExternalStream")
def test_an_external_stream_may_be_destroyed_after_the_call(settle):
    x, stream = torchlike.array(GRID[0]), gpu.Stream()
    with cupy.cuda.ExternalStream(stream.ptr):
        shared = dlhub.convert(x, "cupy")
        y = pooled(shared, to="torchlike")
    stream.destroy()
    del shared
    equal(pooled(y).get(), 4 * GRID[0])
    settle()
