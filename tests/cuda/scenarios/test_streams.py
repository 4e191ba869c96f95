"""Which stream a call runs on, and the ordering between frameworks on different ones."""

import itertools
import threading

import numpy as np
import pytest
import tvm
import tvm_ffi
from stand_in import gpu, kernels
from stand_in.frameworks import (
    Interface,
    Unknown,
    address,
    cupys,
    framework_of,
    jaxlike,
    plain,
    read,
    torchlike,
)
from stand_in.kernels import add, axpy

import dlhub

X = np.arange(8, dtype=np.float32)
FRAMEWORKS = [torchlike, cupys, plain, jaxlike]
each_pair = pytest.mark.parametrize(
    ("first", "second"), list(itertools.product(FRAMEWORKS, repeat=2)), ids=lambda each: each.name
)


def equal(actual, expected):
    np.testing.assert_array_equal(actual, expected)


def ffi_stream(stream):
    return tvm_ffi.use_raw_stream(tvm_ffi.device("cuda", stream.device), stream.ptr)


@pytest.fixture
def apart():
    """Each framework on a non-blocking stream of its own."""
    with torchlike.on(gpu.Stream()), cupys.on(gpu.Stream()), plain.on(gpu.Stream()):
        yield


@pytest.mark.parametrize("make", [gpu.legacy, gpu.Stream, lambda: gpu.Stream(handle=2)])
def test_one_stream_needs_no_event(run, make):
    stream = make()
    with torchlike.on(stream), cupys.on(stream):
        x, y = torchlike.array(X), cupys.array(X)
        with gpu.logged() as log:
            z = run(add, x, y)
            assert run(add, z, z, out=y) is y
        assert (log.launches, log.events, log.host_waits) == ([(0, stream.ptr)] * 2, [], [])
        assert z.framework is torchlike
        equal(y.get(), 4 * X)


def test_tvm_tensors_need_no_event(run):
    x, z = (tvm.runtime.tensor(X, tvm.cuda()) for _ in range(2))
    stream = gpu.Stream()
    with ffi_stream(stream), gpu.logged() as log:
        run(add, x, x, z)
    assert (log.launches, log.events) == ([(0, stream.ptr)], [])
    equal(read(z, stream), 2 * X)


@each_pair
@pytest.mark.parametrize("to", [None, "cupy", "jaxlike"])
@pytest.mark.usefixtures("apart")
def test_a_call_is_ordered_both_ways(first, second, to):
    with gpu.logged() as log:
        z = add(first.array(X), second.array(2 * X), to=to)  # both are freed at once
    reachable = [each.stream().ptr for each in (first, second) if each is not jaxlike]
    assert (log.launches, log.host_waits) == ([(0, [*reachable, 0][0])], [])
    assert framework_of(z).name == (to or first.name)
    equal(z.get(), 3 * X)


@each_pair
@pytest.mark.parametrize("copy", [None, True])
@pytest.mark.usefixtures("apart")
def test_a_conversion_is_ordered_with_no_host_wait(first, second, copy):
    x = first.array(X)
    with gpu.logged() as log:
        y = dlhub.convert(x, second.name, copy=copy, readonly=True)
    assert (address(y) == address(x), log.host_waits) == (not copy, [])
    del x
    equal(y.get(), X)


def test_a_framework_with_no_stream_is_called_natively(run):
    x = jaxlike.array(X)
    with gpu.logged() as log:
        z = run(add, x, jaxlike.array(X))
    assert (log.launches, log.host_waits) == ([(0, 0)], [])
    equal(z.get(), 2 * X)
    with torchlike.on(gpu.Stream()) as stream, gpu.logged() as log:
        equal(run(add, x, z, out=torchlike.array(X)).get(), 3 * X)
    assert log.launches == [(0, stream.ptr)]


@pytest.mark.usefixtures("apart")
def test_the_stream_is_the_given_one_then_tvm_ffis_then_the_first_arguments():
    given, env = gpu.Stream(), gpu.Stream()
    x, y = cupys.array(X), torchlike.array(X)
    tensor = tvm.runtime.tensor(X, tvm.cuda())
    with gpu.logged() as log:
        with ffi_stream(env):
            results = [add(x, y, stream=given), add(x, y, stream=given.ptr), add(x, y), add(x, x)]
            assert tvm_ffi.get_raw_stream(tvm_ffi.device("cuda", 0)) == env.ptr
        results += [add(x, y), add(tensor, y), add(x, y, stream=0)]
    streams = [given, given, env, env, cupys.stream(), torchlike.stream(), gpu.legacy()]
    assert log.launches == [(0, stream.ptr) for stream in streams]
    for z in results:
        equal(z.get(), 2 * X)


def test_a_stream_parameter_is_the_calls_stream(run):
    seen = []
    kernel = kernels.from_python(lambda x, s: seen.append(s.value), "x: f32[n], s: stream")
    given = gpu.Stream()
    with torchlike.on(gpu.Stream()) as current:
        x = torchlike.array(X)
        kernel(x, given), kernel(x, None), run(kernel, x, None)
    assert seen == [given.ptr, current.ptr, current.ptr]


@pytest.mark.parametrize("to", ["torchlike", "cupy", "tvm"])
@pytest.mark.usefixtures("apart")
def test_a_conversion_is_ready_on_the_given_stream(to):
    stream = gpu.Stream()
    y = dlhub.convert(torchlike.array(X), to, stream=stream)
    equal(read(y, stream) if to == "tvm" else read(dlhub.view(y.__dlpack__(stream=-1)), stream), X)


@pytest.mark.usefixtures("apart")
def test_an_update_is_seen_by_its_own_framework():
    x, y = torchlike.array(X), cupys.array(X)
    axpy(2.0, x, y)
    x.set(0 * X)
    equal(y.get(), 3 * X)


@pytest.mark.usefixtures("apart")
def test_unknown_producers_are_ordered_and_give_tvm_tensors():
    writer = gpu.Stream()
    z = add(Unknown(cupys.array(X)), Interface(X, writer))
    assert isinstance(z, tvm_ffi.Tensor)
    equal(read(z, gpu.legacy()), 2 * X)


@pytest.mark.parametrize("wrap", [lambda x: x, dlhub.view], ids=["itself", "its view"])
@pytest.mark.usefixtures("apart")
def test_an_unknown_producer_may_use_its_array_right_after_a_call(wrap):
    x, y = cupys.array(X), cupys.array(X)
    axpy(1.0, torchlike.array(X), wrap(Unknown(y)))
    equal(y.get(), 2 * X)
    z = add(torchlike.array(X), wrap(Unknown(x)))
    x.fill(0)
    equal(z.get(), 2 * X)


@pytest.mark.usefixtures("apart")
def test_an_unknown_producer_may_refill_its_array_right_after_a_copy():
    x = cupys.array(X)
    with gpu.logged() as log:
        dlhub.convert(Unknown(x), "torchlike")
    assert log.host_waits == []  # sharing queues nothing
    y = dlhub.convert(Unknown(x), "torchlike", copy=True)
    x.fill(0)
    equal(y.get(), X)


@pytest.mark.usefixtures("apart")
def test_an_adapter_with_no_current_stream_sees_a_write(monkeypatch):
    y = plain.array(X)
    monkeypatch.setattr(plain, "current_stream", lambda device: None)
    axpy(1.0, torchlike.array(X), y)
    equal(y.get(), 2 * X)


@pytest.mark.usefixtures("apart")
def test_an_array_interfaces_stream_waits_for_a_write():
    writer = gpu.Stream()
    y = Interface(X, writer)
    axpy(1.0, torchlike.array(X), y)
    equal(writer.download(y.block.address, X.nbytes).view(np.float32), 2 * X)


@pytest.mark.parametrize("framework", FRAMEWORKS, ids=lambda each: each.name)
@pytest.mark.usefixtures("apart")
def test_a_view_is_ordered_on_any_later_stream(framework):
    view = dlhub.view(framework.array(X))
    assert repr(view).startswith(f"float32[8] {framework.name} cuda:0")
    for stream in (gpu.Stream(), gpu.Stream()):
        equal(add(view, view, stream=stream, to="plain").get(), 2 * X)
    consumer = gpu.Stream()
    capsule = view.__dlpack__(stream=consumer.ptr, max_version=(1, 0))
    equal(read(dlhub.view(capsule), consumer), X)


@pytest.mark.usefixtures("apart")
def test_a_write_through_a_view_is_seen_on_another_stream():
    view = dlhub.view(Unknown(cupys.array(X)))
    axpy(1.0, torchlike.array(X), view)
    equal(add(plain.array(X), view).get(), 3 * X)


@pytest.mark.usefixtures("apart")
def test_tvm_ffi_takes_a_view_in_order():
    x, z = dlhub.view(cupys.array(X)), tvm.runtime.empty((8,), "float32", tvm.cuda())
    kernels.compiled_add()(x, x, z)
    equal(z.numpy(), 2 * X)


def test_a_per_thread_stream_is_followed_from_another_thread():
    views = []

    def produce():
        with torchlike.on(gpu.Stream(handle=2)):
            views.append(dlhub.view(torchlike.array(X)))

    thread = threading.Thread(target=produce)
    thread.start(), thread.join()
    with torchlike.on(gpu.Stream()):
        equal(add(views[0], views[0]).get(), 2 * X)
    gpu.synchronize()


def test_tvms_pool_is_ordered_between_streams(run):
    for stream in (gpu.Stream(), gpu.Stream()):
        with torchlike.on(stream):
            x = torchlike.array(X)
            kernels.pooled(x)
            with gpu.logged() as log:
                y = run(kernels.pooled, x)
            assert log.events == []
    with torchlike.on(stream):
        equal(y.get(), 2 * X[::-1])


def call_across_streams():
    with torchlike.on(gpu.Stream()), plain.on(gpu.Stream()):
        add(torchlike.array(X), plain.array(X))


def convert_across_streams():
    with torchlike.on(gpu.Stream()), cupys.on(gpu.Stream()):
        dlhub.convert(torchlike.array(X), "cupy").get()


def share_the_pool():
    """On the device whose pool has one block, since it takes turns among several."""
    for _ in range(2):
        with torchlike.on(gpu.Stream(1)):
            kernels.pooled(torchlike.array(X, 1))


@pytest.mark.parametrize(
    ("scenario", "waits"),
    [(call_across_streams, [0, 1]), (convert_across_streams, [0]), (share_the_pool, [1])],
)
def test_removing_a_wait_is_a_violation(scenario, waits, settle):
    with gpu.logged() as log:
        scenario()
    assert (len(log.of("cuStreamWaitEvent")), gpu.take_violations()) == (waits[-1] + 1, [])
    for position in waits:
        settle()
        gpu.call("stand_in_set", b"dropped_wait", position)
        scenario()
        assert any("is not ordered" in violation for violation in gpu.take_violations())


@pytest.mark.usefixtures("apart")
def test_the_same_call_through_tvm_ffi_alone_is_a_violation():
    x, z = cupys.array(X), cupys.array(X)
    kernels.compiled_add()(x, x, z)  # on the legacy stream, which CuPy never waits for
    z.get()
    del x, z
    assert "a copy is not ordered after a write" in gpu.take_violations()
