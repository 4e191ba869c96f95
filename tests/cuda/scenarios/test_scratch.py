"""Where kernels and models get their scratch memory, and that they need no order between calls."""

import gc
import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal as equal
from stand_in import gpu, kernels
from stand_in.frameworks import cupys, jaxlike, plain, torchlike
from tvm import te

import dlhub
from dlhub import _native
from dlhub._compiler.ops.loops import recurrence
from dlhub._kernels.kernel import core_of
from support.kernels import named, size
from support.training import check_training

X = np.arange(8, dtype=np.float32)
CASES = {"kernel": (kernels.with_scratch, 2 * X[::-1]), "model": (kernels.model, 3 * X + 1)}
FROM_THE_DRIVER = ("cuMemAllocFromPoolAsync", "cuMemFreeAsync")


@pytest.fixture(params=CASES)
def case(request):
    """A kernel over flat arrays that has run on both devices, and its result for X."""
    member, expected = CASES[request.param]
    for device in range(2):
        member(torchlike.array(X, device))
    return getattr(member, "_kernel", member), expected


@pytest.mark.parametrize("device", [0, 1])
@pytest.mark.parametrize("source", [torchlike, cupys], ids=lambda each: each.name)
def test_it_comes_from_the_frameworks_pool_on_any_stream_with_no_wait(run, case, source, device):
    kernel, expected = case
    for stream in (gpu.Stream(device), gpu.Stream(device)):
        with source.on(stream), gpu.on_device(device):
            x = source.array(X, device)
            kernel(x)
            with gpu.logged() as log:
                y = run(kernel, x)
            assert set(log.launches) == {(device, stream.ptr)}
            assert log.events + log.host_waits + log.of(*FROM_THE_DRIVER) == []
            equal(y.get(), expected)


def test_with_no_such_pool_it_comes_from_the_driver_and_goes_back(run, case):
    kernel, expected = case
    x = jaxlike.array(X)
    with gpu.logged() as log:
        y = run(kernel, x)
    assert [call.name for call in log.of(*FROM_THE_DRIVER)] == list(FROM_THE_DRIVER)
    assert log.host_waits == []
    equal(y.get(), expected)


def test_a_stream_of_the_callers_choice_has_the_drivers(case):
    (kernel, expected), stream = case, gpu.Stream()
    with gpu.logged() as log:
        y = kernel(plain.array(X), stream=stream)
    assert {call.stream for call in log.of(*FROM_THE_DRIVER)} == {stream.ptr}
    equal(y.get(), expected)


@pytest.mark.parametrize("source", [torchlike, cupys], ids=lambda each: each.name)
def test_a_graph_keeps_its_own(run, case, source):
    """CuPy's pool would give the memory to another array between replays."""
    kernel, expected = case
    with source.on(gpu.Stream()) as stream:
        x, y = source.array(0 * X), source.array(0 * X)
        kernel(x, y)
        with gpu.logged() as log, stream.capture() as replay:
            run(kernel, x, y)
        assert bool(log.of(*FROM_THE_DRIVER)) == (source is cupys)
        x.set(X) if source is torchlike else x.set(X, cupys.Stream(stream.ptr, 0))
        for _ in range(2):
            replay()
        equal(y.get(), expected)


def test_threads_run_one_model_on_their_own_streams():
    results, together = [], threading.Barrier(3)

    def run():
        with torchlike.on(gpu.Stream()):
            together.wait()
            results.append(kernels.model(torchlike.array(X)))

    threads = [threading.Thread(target=run) for _ in range(3)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    gpu.synchronize()
    equal([result.get() for result in results], [3 * X + 1] * 3)


def test_buffers_take_turns_by_lifetime():
    n = size("n")
    x = y = te.placeholder((n,), name="x")
    for _ in range(6):
        y = recurrence(y, 0, y, lambda before, i, terms=y: terms[i] - before, "steps")
    build = core_of(dlhub.kernel(named("sums", [x, y]))).build_for(dlhub.Device("cuda"))
    for count in (64, 6400):
        view = dlhub.view(torchlike.array(np.zeros(count, np.float32)))
        with gpu.logged() as log:
            assert _native.measure_scratch(build.function, (view, view)) == 2 * view.nbytes
        assert log.launches == []


def test_a_models_weights_are_freed_with_it(settle):
    model = dlhub.model(kernels.chain())
    equal(model(torchlike.array(X)).get(), 3 * X + 1)
    gc.unfreeze()
    settle()
    with gpu.logged() as log:
        del model
        settle()
    assert len(log.of("cuMemFree_v2")) == 1


def test_a_kernel_trains_through_its_derived_gradient():
    check_training(torchlike.array)
