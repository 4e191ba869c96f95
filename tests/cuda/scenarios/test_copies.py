"""Staging, write-back and moves. Any device pointer that the host read would be a fault."""

import os
import signal
import sys

import numpy as np
import pytest
import tvm
from numpy.testing import assert_array_equal as equal
from stand_in import gpu, kernels
from stand_in.frameworks import Unknown, cupys, jaxlike, lazy, plain, torchlike
from stand_in.kernels import add, axpy, copy2d

import dlhub
from dlhub._arrays import memory

X = np.arange(8, dtype=np.float32)
GRID = np.arange(48, dtype=np.float32).reshape(6, 8)
LAYOUTS = [np.s_[::2], np.s_[:, 1:4], np.s_[::-1], np.s_[::-2, ::-3], np.s_[1:], np.s_[:0]]


@pytest.fixture(autouse=True)
def _apart():
    with torchlike.on(gpu.Stream()), cupys.on(gpu.Stream()), plain.on(gpu.Stream()):
        yield


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_device_pointer_faults_on_the_host():
    x = torchlike.array(X)
    if (child := os.fork()) == 0:
        signal.signal(signal.SIGSEGV, signal.SIG_DFL)
        os._exit(int(x.outline[0]))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGSEGV


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("stream", [None, gpu.Stream()], ids=["current", "given"])
def test_staging_and_write_back_stay_on_the_device(layout, stream):
    x, y = cupys.array(GRID), plain.array(-GRID)
    copy2d(x[layout], out=plain.array(GRID)[layout], stream=stream)  # CuPy's pool grows
    with gpu.logged() as log:
        copy2d(x[layout], out=y[layout], stream=stream)
    assert log.host_waits + log.of("cuMemAlloc_v2") == []
    del x
    expected = -GRID
    expected[layout] = GRID[layout]
    equal(y.get(), expected)


def test_an_update_goes_there_and_back():
    y = cupys.array(X)
    axpy(10.0, torchlike.array(X[:4]), y[::-2])
    equal(y.get(), [0, 31, 2, 23, 4, 15, 6, 7])


@pytest.mark.parametrize("writer", ["kernel", "bridge"])
def test_an_array_with_no_view_is_written_back_in_order(writer):
    with lazy.on(gpu.Stream()):
        y = lazy.array(X)
        if writer == "kernel":
            axpy(10.0, torchlike.array(X), y)
        else:
            dlhub.bridge(lambda copy: copy.set(11 * X) and None, "cupy")(y)
        equal(y.get(), 11 * X)


def test_an_input_that_overlaps_the_output_is_staged():
    x = torchlike.array(np.arange(32, dtype=np.float32))
    assert "overlaps" in repr(add.explain(x[:24], x[:24], out=x[8:]))
    add(x[:24], x[:24], out=x[8:])
    equal(x.get()[8:], 2 * np.arange(24))


def test_another_framework_repacks_for_one_that_cannot():
    x = dlhub.convert(cupys.array(GRID)[:, ::2], "tvm", contiguous=False, align=1)
    equal(copy2d(x).numpy(), GRID[:, ::2])
    equal(copy2d(Unknown(torchlike.array(GRID)[::-1]), to="jaxlike").get(), GRID[::-1])


def test_with_nothing_to_repack_a_call_is_refused_before_it_runs(monkeypatch):
    monkeypatch.setattr(memory, "loaded_frameworks", list)
    for name in ("cupy", "torch"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    x, z = jaxlike.array(X[:4]), Unknown(cupys.array(X)[::2])
    refusal = pytest.raises(dlhub.ExchangeError, match=r"add: z has strides \(2,\) on cuda:0.*CuPy")
    with gpu.logged() as log, refusal:
        add(x, x, z)
    assert log.launches == []


def test_an_output_that_may_be_left_partly_unwritten_is_zeroed():
    function = kernels.kernels.script("""
@T.prim_func(s_tir=True)
def evens(x: T.Buffer((4,), "float32"), y: T.Buffer((8,), "float32")):
    for i in T.thread_binding(4, "blockIdx.x"):
        y[2 * i] = x[i]
""")
    evens = dlhub.kernel(function, outputs="y")
    for _ in range(2):
        equal(evens(torchlike.array(X[4:]), to="cupy").get(), [4, 0, 5, 0, 6, 0, 7, 0])


def test_a_hidden_frameworks_array_is_never_written():
    x, y = jaxlike.array(X), jaxlike.array(X)
    with pytest.raises(dlhub.ExchangeError, match="z must be writable"):
        add(x, x, out=y)
    with pytest.raises(dlhub.ExchangeError, match="is read-only, and the kernel may write it"):
        dlhub.kernel(kernels.compiled_add())(x, x, torchlike.array(X))
    assert dlhub.convert(y, "torchlike").address != y.address


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("dtype", ["bool", "int16", "float32", "complex128"])
def test_arrays_go_to_the_device_and_back(layout, dtype):
    values = (GRID % 3).astype(dtype)
    with gpu.logged() as log:
        there = dlhub.convert(values[layout], "cupy")
    assert log.host_waits == []
    equal(there.get(), values[layout])
    with gpu.logged() as log:
        back = dlhub.convert(cupys.array(values)[layout], "numpy")
    assert len(log.of("cuStreamSynchronize")) == (back.size > 0)
    equal(back, values[layout])


@pytest.mark.parametrize("layout", [np.s_[:], np.s_[::-1, ::2]], ids=str)
@pytest.mark.parametrize("source", [torchlike, plain], ids=lambda each: each.name)
@pytest.mark.parametrize("stream", [None, gpu.Stream(1)], ids=["current", "given"])
def test_arrays_move_between_devices(layout, source, stream):
    with cupys.on(gpu.Stream(1)):
        y = dlhub.convert(source.array(GRID)[layout], "cupy", device="cuda:1", stream=stream)
        assert y.device.id == 1
        with y.device:  # or CuPy takes the other device's stream
            equal(y.get(), GRID[layout])


def test_results_go_to_host_frameworks():
    x = torchlike.array(X)
    equal(add(x, x, to="numpy"), 2 * X)
    equal(dlhub.convert(x, "torch", device="cpu").numpy(), X)
    equal(np.from_dlpack(dlhub.view(x), device="cpu"), X)


def test_host_results_go_to_a_device_framework():
    for _ in range(2):  # the second tries the native call
        equal(add(X, X, to="cupy").get(), 2 * X)


def test_a_tvm_tensor_goes_to_the_device_and_back():
    tensor = dlhub.convert(GRID.T, "tvm", device="cuda:1")
    assert tensor.device == tvm.cuda(1)
    equal(dlhub.convert(tensor, "numpy"), GRID.T)


def test_a_host_parameter_stays_on_the_host(run):
    seen = []
    kernel = kernels.from_python(lambda x, i: seen.append(i.numpy()[0]), "x: f32[n], cpu i: f32[n]")
    x = torchlike.array(X)
    kernel(x, X + 1), run(kernel, x, dlhub.convert(X + 2, "numpy", align=64))
    assert seen == [1, 2]


def test_explain_touches_no_memory():
    x = torchlike.array(GRID)[::-1]
    with gpu.logged() as log:
        plans = copy2d.explain(x), dlhub.explain(x, "numpy")
    assert [plan.bytes_copied for plan in plans] == [GRID.nbytes] * 2
    assert {entry.name for entry in log} <= {"cuStreamIsCapturing"}
