"""Memory stays until the GPU has finished with it, and no longer than the next operation after."""

import weakref

import numpy as np
import pytest
import tvm
import tvm_ffi
from numpy.testing import assert_array_equal as equal
from stand_in import gpu, kernels
from stand_in.frameworks import Interface, Pinned, Unknown, cupys, jaxlike, read, torchlike
from stand_in.kernels import add

import dlhub
from dlhub._cuda import releases, streams

X = np.arange(8, dtype=np.float32)


def test_a_hidden_frameworks_argument_is_held_until_the_launch_ends(run):
    x, y = jaxlike.array(X), torchlike.array(X)
    memory = weakref.ref(x.owner)
    run(add, y, x)
    del x
    run(add, y, y)
    assert memory() is not None
    gpu.finish()
    with gpu.logged() as log:
        run(add, y, y)
    assert (memory(), log.host_waits) == (None, [])


def test_removing_the_hold_is_a_violation(monkeypatch):
    monkeypatch.setattr(streams.Stream, "hold", lambda *_: None)
    add._call_planned(jaxlike.array(X), torchlike.array(X))
    assert "a fill is not ordered after a read" in gpu.take_violations()


def test_shared_memory_outlasts_the_consumers_work(settle):
    with torchlike.on(gpu.Stream()):
        x = torchlike.array(X)
        memory = weakref.ref(x.owner)
        with cupys.on(gpu.Stream()):
            y = dlhub.convert(x, "cupy")
            z = add(y, y)
        with gpu.logged() as log:
            del x, y
    assert log == []  # a deleter only queues
    releases.collect()
    assert memory() is not None
    settle()
    assert memory() is None
    del z


def test_shared_memory_outlasts_a_consumer_that_lets_go_early(settle):
    y = dlhub.convert(torchlike.array(X), "jaxlike")
    gpu.synchronize()
    result = y.start_reading()
    del y
    settle()
    equal(result.get(), X)


def test_a_round_trip_ends_every_lease(settle):
    x = torchlike.array(X)
    memory = weakref.ref(x.owner)
    for to in ["tvm", "cupy", "dlpack", "torchlike", "tvm"]:
        x = dlhub.convert(x, to)
    equal(x.numpy(), X)
    del x
    settle()
    assert memory() is None


def test_a_borrowed_tvm_tensor_outlasts_a_launch_on_tvm_ffis_stream(run, settle):
    x, z = dlhub.convert(torchlike.array(X), "tvm"), tvm.runtime.empty((8,), "float32", tvm.cuda())
    gpu.synchronize()
    stream = gpu.Stream()
    with tvm_ffi.use_raw_stream(tvm.cuda(), stream.ptr):
        run(add, x, x, z)
    del x
    settle()
    equal(read(z, stream), 2 * X)


def test_an_output_from_the_driver_is_freed_after_its_last_use(settle):
    x = torchlike.array(X)
    with gpu.logged() as log:
        z = add(x, x, to="tvm", stream=gpu.Stream())
        del z
        releases.collect()
    assert (len(log.of("cuMemAlloc_v2")), log.host_waits) == (1, [])
    with gpu.logged() as log:
        settle()
    assert len(log.of("cuMemFree_v2")) == 1


def test_a_bare_handle_is_never_used_after_its_call(settle):
    stream, x = gpu.Stream(), torchlike.array(X)
    kept = [dlhub.convert(x, to, stream=stream.ptr) for to in ("cupy", "plain", "jaxlike", "tvm")]
    kept += [kernels.pooled(x, stream=stream.ptr), add(x, x, stream=stream.ptr, to="tvm")]
    with tvm_ffi.use_raw_stream(tvm.cuda(), stream.ptr):
        kept += [dlhub.view(kept[3]), dlhub.convert(x, "tvm"), kernels.pooled(x)]
    stream.destroy()
    for array in kept:
        kernels.pooled(array, to="torchlike")
    del kept, array
    settle()


UPLOADS = {
    "convert": lambda x: dlhub.convert(x, "torchlike"),
    "container": lambda x: dlhub.convert({"x": x}, "cupy")["x"],
    "stream": lambda x: dlhub.convert(x, "jaxlike", stream=gpu.Stream()),
    "out": lambda x: dlhub.convert(x, "torchlike", out=torchlike.array(-X)),
    "strided out": lambda x: dlhub.convert(x, "torchlike", out=torchlike.array(-X)[::-1]),
    "export": lambda x: dlhub.convert(
        dlhub.view(x).__dlpack__(dl_device=(2, 0), max_version=(1, 0)), "torchlike"
    ),
    "kernel result": lambda x: kernels.from_python(lambda x: x, "x: f32[n]")(x, to="torchlike"),
}


@pytest.mark.parametrize("upload", UPLOADS)
def test_pinned_memory_may_be_refilled_right_after_its_copy(upload):
    x = Pinned(X)
    with torchlike.on(gpu.Stream()):
        y = UPLOADS[upload](x)
        gpu.call("stand_in_host_access", x.address, 1)
        np.asarray(x)[:] = -1
        equal(y.get(), X)


@pytest.mark.parametrize("kind", [gpu.PINNED, gpu.MANAGED])
def test_the_host_shares_memory_that_it_can_reach_after_a_wait(kind):
    x = Interface(X, gpu.Stream(), kind)
    y = dlhub.convert(x, "numpy", copy=False)
    gpu.call("stand_in_host_access", y.ctypes.data, 0)
    assert y.ctypes.data == x.block.address
    equal(y, X)


def test_managed_memory_is_its_gpus_in_a_call(run):
    x = Interface(X, gpu.Stream(), gpu.MANAGED)
    assert str(dlhub.view(x).device) == "cuda:0"
    y = dlhub.convert(x, "torchlike")
    y.code = 13  # as CuPy's managed arrays say
    equal(run(add, y, y).get(), 2 * X)


def test_a_failing_kernel_is_still_ordered_and_restores_the_device(run):
    def add_then_fail(x, y, z):
        kernels.compiled_add(1)(x, y, z)
        raise ValueError("on purpose")

    kernel = kernels.from_python(add_then_fail, "x: f32[n], y: f32[n], out z: f32[n]")
    with torchlike.on(gpu.Stream(1)), cupys.on(gpu.Stream(1)):
        with pytest.raises(ValueError, match="on purpose"):
            kernel(torchlike.array(X, 1), cupys.array(X, 1))
        with pytest.raises(ValueError, match="on purpose"):
            run(kernel, torchlike.array(X, 1), jaxlike.array(X, 1))
    assert gpu.current_device() == 0
    assert tvm_ffi.get_raw_stream(tvm.cuda(1)) == 0


def test_a_failing_driver_call_is_an_error_and_frees_nothing(settle):
    x = torchlike.array(X)
    memory = weakref.ref(x.owner)
    dlhub.convert(x, "cupy")
    del x
    gpu.call("stand_in_fail_once", b"cuEventRecord")
    with pytest.raises(dlhub.Error, match="cuEventRecord failed with STAND_IN_ERROR"):
        releases.collect()
    settle()
    assert memory() is not None


def test_a_failing_hold_skips_no_join():
    x, y = Unknown(jaxlike.array(X)), cupys.array(X)

    def add_then_break_the_driver(x, y):
        kernels.compiled_add()(x, x, y)
        gpu.call("stand_in_fail_once", b"cuEventRecord")

    kernel = kernels.from_python(add_then_break_the_driver, "x: f32[n], inout y: f32[n]")
    with pytest.raises(dlhub.Error, match="cuEventRecord failed"):
        kernel(x, y, stream=gpu.Stream())
    equal(y.get(), 2 * X)


@pytest.mark.parametrize("to", ["torchlike", "cupy", "jaxlike", "tvm"])
def test_a_function_allocates_its_result_in_the_outputs_framework(to):
    def doubled(x):
        z = kernels.allocate_like(x)
        kernels.compiled_add()(x, x, z)
        return z

    kernel = kernels.from_python(doubled, "x: f32[n]")
    with torchlike.on(gpu.Stream()), cupys.on(gpu.Stream()):
        x = dlhub.convert(torchlike.array(X), to, copy=True)
        for source in (torchlike.array(X), x, x):  # the last is a native call
            z = kernel(source, to=to)
            equal(z.numpy() if to == "tvm" else z.get(), 2 * X)
