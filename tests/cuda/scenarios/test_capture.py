"""Calls inside a CUDA graph capture are replayed, or refused before they can break it."""

import contextlib

import numpy as np
import pytest
import tvm
import tvm_ffi
from numpy.testing import assert_array_equal as equal
from stand_in import gpu, kernels
from stand_in.frameworks import Unknown, cupys, jaxlike, torchlike
from stand_in.kernels import add

import dlhub

X = np.arange(8, dtype=np.float32)
REVERSED = """
@T.prim_func(s_tir=True)
def two_passes(x: T.Buffer((8,), "float32"), y: T.Buffer((8,), "float32")):
    for i in T.thread_binding(8, "threadIdx.x"):
        y[i] = 2 * x[7 - i]
"""


@pytest.fixture
def stream():
    with torchlike.on(gpu.Stream()) as stream:
        yield stream


def test_a_call_is_replayed_on_new_values(run, stream):
    x = torchlike.array(X)
    with stream.capture() as replay, gpu.logged() as log:
        z = run(add, run(add, x, x), x)
    assert log.events == []
    x.set(X + 1)
    replay()
    equal(z.get(), 3 * (X + 1))


def test_the_capturing_stream_is_chosen_over_an_earlier_arguments(stream):
    with cupys.on(gpu.Stream()):
        x, y, z = cupys.array(X), torchlike.array(X), torchlike.array(X)
        tensor = tvm.runtime.tensor(X, tvm.cuda())
        gpu.synchronize()
        with stream.capture() as replay, gpu.logged() as log:
            add(x, add(tensor, dlhub.convert(y, "tvm"), to="torchlike"), out=z)
        assert (log.launches, log.events) == ([(0, stream.ptr)] * 2, [])
        replay()
        equal(z.get(), 3 * X)


def test_tvm_ffis_stream_may_be_the_capturing_one(run, stream):
    x, z = (tvm.runtime.tensor(X, tvm.cuda()) for _ in range(2))
    y = torchlike.array(X)
    with tvm_ffi.use_raw_stream(tvm.cuda(), stream.ptr), stream.capture() as replay:
        run(add, x, run(add, y, x), z)
    replay()
    gpu.synchronize()
    equal(z.numpy(), 3 * X)


def test_a_forked_stream_is_joined(stream):
    x, fork = torchlike.array(X), gpu.Stream()
    with stream.capture() as replay:
        fork.wait(stream.record())
        z = add(add(x, x), x, stream=fork)
    replay()
    equal(z.get(), 3 * X)


def test_staging_is_captured_where_the_pool_belongs_to_the_graph(stream):
    x, z = torchlike.array(X), torchlike.array(0 * X)
    with stream.capture() as replay:
        add(x[::2], x[1::2], out=z[::-2])
    replay()
    equal(z.get(), [0, 13, 0, 9, 0, 5, 0, 1])


def test_nothing_is_released_during_a_capture(run, stream, settle):
    x = torchlike.array(X)
    add(jaxlike.array(X), x, to="tvm")
    releases_due = dlhub.convert(x, "tvm")
    gpu.finish()
    with stream.capture(), gpu.logged() as log:
        run(add, x, x)
        del releases_due
        add(x, x)
    assert log.of("cuEventQuery", "cuEventRecord", "cuMemFree_v2") == []


def test_a_call_on_another_stream_leaves_a_capture_intact(run, stream):
    x, y = torchlike.array(X), cupys.array(X)
    add(y, jaxlike.array(X))
    gpu.finish()
    with stream.capture(), gpu.logged() as log:
        run(add, y, y)
        dlhub.convert(x, "tvm")  # its lease ends on the capturing stream
        add(y, y)
    assert log.of("cuEventQuery")


REFUSED = {
    "add: y comes from a framework whose stream can't": lambda a: add(a.torch, a.jax),
    "add: x comes from a framework whose stream can't": lambda a: add(Unknown(a.cupy), a.torch),
    "add: z would go to jaxlike": lambda a: add(a.torch, a.torch, to="jaxlike"),
    "x would go to jaxlike": lambda a: dlhub.convert(a.torch, "jaxlike"),
    "x would be copied to or from the host": lambda a: dlhub.convert(a.torch, "numpy"),
    "would be copied to or from the host": lambda a: dlhub.convert(X, "torchlike"),
    "add: z needs memory from the driver": lambda a: add(a.torch, a.torch, to="tvm"),
    "x needs memory from the driver": lambda a: dlhub.convert(a.torch[::2], "tvm"),
    "add: y would be staged through a temporary": lambda a: add(a.torch, a.cupy[::-1]),
    "stream must be part of the CUDA graph": lambda a: add(a.torch, a.torch, stream=gpu.Stream()),
    "must be part of the CUDA graph": lambda a: add(a.torch, a.torch, stream=0),
    "be part of the CUDA graph": lambda a: dlhub.view(a.torch).__dlpack__(),
    "calling_back may take memory from TVM's pools": lambda a: kernels.calling_back(a.torch),
    "kernel may take memory from TVM's pools": lambda a: kernels.pooled(a.torch),
    "Call it once before the capture": lambda a: dlhub.kernel(kernels.kernels.add())(
        a.torch, a.torch
    ),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_captured_is_refused(message, stream):
    class arrays:
        torch, cupy, jax = (each.array(X) for each in (torchlike, cupys, jaxlike))

    kernels.calling_back(arrays.torch)
    gpu.synchronize()
    with stream.capture() as replay:
        with pytest.raises(dlhub.Error, match=message):
            REFUSED[message](arrays)
        z = add(arrays.torch, arrays.torch)
    replay()
    equal(z.get(), 2 * X)


@pytest.mark.parametrize("has_workspace", [False, True])
def test_a_foreign_library_is_captured_unless_it_has_a_workspace(tmp_path, stream, has_workspace):
    function = kernels.two_passes() if has_workspace else kernels.kernels.script(REVERSED)
    kernels.built_by_tvm(function).export_library(str(tmp_path / "foreign.so"))
    kernel = dlhub.load(tmp_path / "foreign.so").two_passes
    x, y = torchlike.array(X), torchlike.array(X)
    kernel(x, y)
    refusal = pytest.raises(dlhub.ArgumentError, match="from TVM's pools")
    with stream.capture() as replay, refusal if has_workspace else contextlib.nullcontext():
        kernel(y, x)
    replay()
    equal(x.get(), X if has_workspace else 4 * X)


def test_the_legacy_stream_is_refused_while_a_blocking_one_captures():
    x, y = jaxlike.array(X), cupys.array(X)
    with gpu.Stream(blocking=True).capture(), pytest.raises(dlhub.Error, match="CUDA graph"):
        add(x, y)
