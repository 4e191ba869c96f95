"""A scenario starts with an idle GPU, and must end with no violation and the device restored."""

import gc

import numpy as np
import pytest
from stand_in import gpu, kernels
from stand_in.frameworks import torchlike

from dlhub._arrays.registry import framework_of
from dlhub._cuda import releases


def settle():
    gc.collect()
    for _ in range(3):  # a release may end a lease, which then needs an event of its own
        gpu.finish()
        releases.collect()


@pytest.fixture(scope="session", autouse=True)
def _warm_kernels():
    gpu.call("stand_in_set", b"lags", 1)
    for device in range(2):
        x = torchlike.array(np.ones((2, 2), np.float32), device)
        kernels.add(x[0], x[0]), kernels.pooled(x[0])
    x = torchlike.array(np.ones((2, 2), np.float32))
    kernels.copy2d(x), kernels.axpy(1.0, x[0], x[1])


@pytest.fixture(autouse=True)
def _verdict():
    gpu.synchronize()
    settle()
    gc.freeze()  # so that the next collections are quick
    with gpu.on_device(0):
        yield
        assert gpu.current_device() == 0
        settle()
    assert gpu.take_violations() == []


@pytest.fixture(name="settle")
def settle_fixture():
    return settle


@pytest.fixture(params=["native", "planned"])
def run(request, monkeypatch):
    """Calls a kernel on one of the two paths, and fails if a native call goes to the plan."""

    def natively(kernel, *args, **named):
        for value in (*args, *named.values()):
            framework_of(value)  # the first call with a type is always planned
        with monkeypatch.context() as patch:
            patch.setattr(kernel, "_call_planned", lambda *_, **__: pytest.fail("it was planned"))
            return kernel(*args, **named)

    def planned(kernel, *args, **named):
        return kernel._call_planned(*args, **named)

    return natively if request.param == "native" else planned
