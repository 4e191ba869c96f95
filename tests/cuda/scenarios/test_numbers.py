"""A Python number for a 0-d array takes no allocation, on any stream and in a graph."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal as equal
from stand_in import gpu, kernels
from stand_in.frameworks import cupys, jaxlike, torchlike

import dlhub
from dlhub._cuda import numbers

X = np.arange(8, dtype=np.float32)

scale = dlhub.kernel(
    kernels.kernels.script("""
@T.prim_func(s_tir=True)
def scale(x: T.Buffer((8,), "float32"), by: T.Buffer((), "float32"), y: T.Buffer((8,), "float32")):
    for i in T.thread_binding(8, "threadIdx.x"):
        y[i] = x[i] * by[()]
""")
)


@pytest.mark.parametrize("framework", [torchlike, cupys, jaxlike], ids=lambda each: each.name)
def test_numbers_in_flight_on_several_streams_keep_their_values(framework):
    x, streams = framework.array(X), [None, gpu.Stream(), gpu.Stream().ptr]
    scale(x, 1.0)
    with gpu.logged() as log:
        results = [scale(x, i, stream=streams[i % 3], to="torchlike") for i in range(12)]
    assert log.host_waits + log.of("cuMemAlloc_v2") == []
    equal([each.get() for each in results], np.outer(range(12), X))


def test_a_slot_is_used_again_only_when_its_stream_is_done(monkeypatch):
    monkeypatch.setattr(numbers, "_SLOTS_PER_BLOCK", 4)
    monkeypatch.setitem(numbers._free_slots, dlhub.Device("cuda:1"), [])
    x = torchlike.array(X, 1)
    for blocks in (2, 0, 0):
        with gpu.logged() as log:
            results = [scale(x, i, stream=gpu.Stream(1)) for i in range(6)]
        assert len(log.of("cuMemAlloc_v2")) == blocks
        equal([each.get() for each in results], np.outer(range(6), X))


def test_a_refused_call_keeps_its_slot_until_the_write_is_done():
    x = torchlike.array(X)
    with pytest.raises(dlhub.ArgumentError, match="y must be"):
        scale(x, 2.0, x[:4], stream=gpu.Stream())
    equal(scale(x, 3.0, stream=gpu.Stream()).get(), 3 * X)


@pytest.mark.parametrize(
    ("dtype", "number"),
    [("bool", True), ("int8", -3), ("bfloat16", -1.5), ("float64", 0.1), ("uint64", 2**64 - 2)],
)
def test_each_width_arrives(dtype, number):
    kernel = kernels.from_python(lambda x, number: number, f"x: f32[n], number: {dtype}[]")
    x = torchlike.array(X)
    returned = kernel(x, number, to="tvm")
    gpu.synchronize()
    kernel(x, False if dtype == "bool" else 0, to="tvm")
    equal(dlhub.convert(returned, "numpy"), np.array(number, dtype), strict=True)


@pytest.mark.parametrize("framework", [torchlike, cupys], ids=lambda each: each.name)
def test_a_graph_keeps_its_number(framework, monkeypatch):
    with framework.on(gpu.Stream()) as stream:
        x, y = framework.array(X), framework.array(X)
        scale(x, 1.0, y)
        monkeypatch.setattr(numbers, "_constants", {})
        monkeypatch.setitem(numbers._free_slots, dlhub.Device("cuda:0"), [])
        with stream.capture() as replay:
            scale(x, 7.0, y)
        for other in range(3):
            scale(x, other, y)
            gpu.synchronize()
            replay()
            equal(y.get(), 7 * X)
