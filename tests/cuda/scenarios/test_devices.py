"""Any device index, the current device restored, and bad devices and streams refused."""

import ctypes
import threading

import numpy as np
import pytest
import tvm
from numpy.testing import assert_array_equal as equal
from stand_in import gpu, kernels
from stand_in.frameworks import Interface, cupys, jaxlike, torchlike
from stand_in.kernels import add

import dlhub
from dlhub import __main__ as report
from support.kernels import compiled

X = np.arange(8, dtype=np.float32)


@pytest.mark.parametrize("framework", [torchlike, jaxlike], ids=lambda each: each.name)
@pytest.mark.parametrize(("current", "device"), [(0, 1), (1, 0), (1, 1)])
def test_a_call_runs_on_its_arguments_device(run, framework, current, device):
    x = framework.array(X, device)
    with gpu.on_device(current), gpu.logged() as log:
        z = run(add, x, x)
        assert gpu.current_device() == current
    assert (log.launches, z.device) == ([(device, 0)], device)
    equal(z.get(), 2 * X)


def test_a_thread_with_no_context_is_left_with_none(run):
    x, found = torchlike.array(X, 1), []
    thread = threading.Thread(target=lambda: found.extend([run(add, x, x), gpu.current_device()]))
    thread.start(), thread.join()
    equal(found[0].get(), 2 * X)
    assert found[1] == -1


def test_a_failed_launch_restores_the_device(run):
    x = torchlike.array(X, 1)
    gpu.call("stand_in_fail_once", b"cuLaunchKernelEx")
    with pytest.raises(RuntimeError, match="STAND_IN_ERROR"):
        run(add, x, x)
    assert gpu.current_device() == 0


def test_an_array_interface_is_found_on_its_device():
    assert str(dlhub.view(Interface(X, gpu.Stream(1))).device) == "cuda:1"


def test_mixed_devices_are_refused():
    x = torchlike.array(X)
    for other, name in [
        (cupys.array(X, 1), "cuda:1"),
        (jaxlike.array(X, 1), "cuda:1"),
        (X, "cpu"),
    ]:
        with pytest.raises(
            dlhub.ExchangeError, match=f"y must be on cuda:0 like x, got one on {name}"
        ):
            add(x, other)


def test_a_kernel_for_the_other_kind_of_device_is_refused():
    x, function = torchlike.array(X), kernels.kernels.add()
    for source, target in [
        (function, "cpu"),
        (tvm.compile(function.with_attr("global_symbol", "main"), "llvm"), None),
    ]:
        with pytest.raises(dlhub.ExchangeError, match="runs on cpu, got arrays on cuda:0"):
            dlhub.kernel(source, target=target)(x, x, x)
    with pytest.raises(dlhub.ExchangeError, match="runs on cuda, got arrays on cpu"):
        dlhub.kernel(function, target="cuda")(X, X)
    with pytest.raises(ValueError, match="device"):  # a bare function checks for itself
        dlhub.kernel(compiled(function))(x, x, x)


def test_a_device_that_does_not_exist_is_refused():
    with pytest.raises(dlhub.ExchangeError, match="x needs cuda:2, but there are 2 CUDA devices"):
        dlhub.convert(X, "torchlike", device="cuda:2")
    x = torchlike.array(X)
    x.device = 5
    with pytest.raises(dlhub.ExchangeError, match="needs cuda:5, but there are 2"):
        add(x.capsule(), x.capsule())


NO_STREAM = ctypes.create_string_buffer(64)


@pytest.mark.parametrize(
    ("stream", "came"),
    [
        ("default", "got str"),
        (1.5, "got float"),
        (True, "got bool"),
        (-1, "got -1, which no stream has"),
        (2**64, "which no stream has"),
        (123456, "got 123456, which no stream has"),
        (ctypes.addressof(NO_STREAM), "which the driver doesn't know"),
        (type("Odd", (), {"__cuda_stream__": 7})(), "got Odd"),
        (gpu.Stream(1), "must belong to cuda:0 like the arrays"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_stream_is_refused(stream, came):
    x = torchlike.array(X)
    for attempt in (
        lambda: add(x, x, stream=stream),
        lambda: dlhub.convert(x, "tvm", stream=stream),
    ):
        with gpu.logged() as log, pytest.raises(dlhub.ArgumentError, match=f"stream .*{came}"):
            attempt()
        assert log.launches + log.events == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": (4096, False)}, "must point at memory that CUDA knows"),
        ({"mask": object()}, "has a mask"),
        ({"stream": 123456}, "which no stream has"),
        ({"strides": (3,)}, "whole elements"),
    ],
)
def test_a_bad_array_interface_is_refused(change, message):
    x = Interface(X, gpu.legacy())
    x.__cuda_array_interface__ |= change
    with pytest.raises(dlhub.Error, match=message):
        dlhub.view(x)


def test_running_out_of_memory_is_a_refusal():
    huge = torchlike.array(X)
    huge.outline = np.broadcast_to(huge.outline, (2**26, 8))
    with pytest.raises(
        dlhub.ExchangeError, match="x needs 2147483648 bytes, which the GPU doesn't"
    ):
        dlhub.convert(huge, "tvm")


@pytest.mark.parametrize(
    ("to", "remedy"), [("torch", "CUDA build of torch"), ("jax", "CUDA plugin")]
)
def test_a_framework_with_no_cuda_says_so(to, remedy):
    framework = __import__(to)
    has_cuda = (
        framework.cuda.is_available() if to == "torch" else framework.default_backend() == "gpu"
    )
    assert not has_cuda, "the stand-in has hidden the real driver"
    with pytest.raises(dlhub.ExchangeError, match=remedy):
        dlhub.convert(torchlike.array(X), to)


def test_the_report_lists_each_device():
    found = {title: report.outcome(check) for title, check in report.checks() if "CUDA" in title}
    assert found["CUDA driver"] == "13.0; cuda:0 stand-in (sm_90), cuda:1 stand-in (sm_90)"
    assert found["TVM's CUDA runtime"] == "loads"
