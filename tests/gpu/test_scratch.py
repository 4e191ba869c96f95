"""Kernels with scratch memory, and models, in each framework's graphs, streams and transforms."""

import cupy
import jax
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import dlhub
from support.gpu_arrays import FRAMEWORKS, make, read, stall
from support.gpu_kernels import TWO_LAYERS, library

pytestmark = pytest.mark.gpu

X = np.random.default_rng(0).standard_normal((5, 16)).astype(np.float32)


def two_layers(x):
    return np.tanh(np.tanh(x @ TWO_LAYERS[0]) @ TWO_LAYERS[1])


def centred(x):
    return (x - x.mean(0)).T / np.abs(x).sum()


@pytest.fixture(params=[two_layers, centred])
def case(request):
    """A model or a kernel that has scratch memory, and NumPy's function for it."""
    return library("derived")[request.param.__name__], request.param


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_any_framework(case, framework):
    compiled, expected = case
    for rows in (5, 1, 3):  # the later calls are native ones
        assert_allclose(read(compiled(make(framework, X[:rows]))), expected(X[:rows]), atol=1e-5)


def test_torch_replays_it(case):
    (compiled, expected), x, graph = case, make("torch", X + 1), torch.cuda.CUDAGraph()
    compiled(x)
    with torch.cuda.graph(graph):
        y = compiled(x)
    x.copy_(make("torch", X))
    others = [torch.full((128,), 7.0, device="cuda") for _ in range(64)]
    for _ in range(2):
        graph.replay()
    assert_allclose(read(y), expected(X), atol=1e-5)
    assert all((read(each) == 7).all() for each in others)


def test_cupy_replays_it(case):
    compiled, expected = case
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x = make("cupy", X + 1)
        compiled(x)
        stream.begin_capture()
        y = compiled(x)
        graph = stream.end_capture()
        x.set(X)
        others = [cupy.full(128, 7, "float32") for _ in range(64)]
        for _ in range(2):
            graph.launch()
        assert_allclose(read(y), expected(X), atol=1e-5)
        assert all((read(each) == 7).all() for each in others)


def test_jit_gives_it_scratch_memory(case):
    compiled, expected = case
    function = jax.jit(lambda x: compiled(2 * x) + compiled(x + 1))
    for x in (X, -X, X[:2], X):
        assert_allclose(function(make("jax", x)), expected(2 * x) + expected(x + 1), atol=1e-5)


def test_a_call_does_not_wait_for_one_on_another_stream(case):
    (compiled, expected), x = case, make("torch", X)
    slow, quick = torch.cuda.Stream(), torch.cuda.Stream()
    for stream in (slow, quick):
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            read(compiled(x))
    stall(slow.cuda_stream)
    with torch.cuda.stream(slow):
        late = compiled(x)
    with torch.cuda.stream(quick):
        assert_allclose(read(compiled(x)), expected(X), atol=1e-5)
    assert not slow.query()
    with torch.cuda.stream(slow):
        assert_allclose(read(late), expected(X), atol=1e-5)


def test_a_model_keeps_none_of_torchs_memory():
    model = library("derived").two_layers
    model(x := torch.ones(1000, 16, device="cuda"))
    before = torch.cuda.memory_allocated()
    for rows in range(1, 1000, 37):
        model(x[:rows])
    assert torch.cuda.memory_allocated() == before


def test_a_training_step_is_captured_with_its_derived_gradient():
    kernel, values = library("derived").weighted_softmax, np.ones(16, np.float32)
    x, w = make("torch", X), make("torch", values).requires_grad_()

    def step():
        (gradient,) = torch.autograd.grad(kernel(x, w).square().sum(), w)
        w.detach().sub_(gradient)

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        step()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            step()
        for _ in range(2):
            graph.replay()
        shares = np.exp(X) / np.exp(X).sum(1, keepdims=True)
        assert_allclose(read(w.detach()), (1 - 2 * (shares**2).sum(0)) ** 3, atol=1e-5)


@pytest.mark.parametrize("framework", ["torch", "cupy", "jax"])
def test_a_bad_index_is_raised_on_the_way_to_the_host(framework):
    gather, table = library("derived").gather, make(framework, X)
    call = jax.jit(gather) if framework == "jax" else gather
    rows = call(table, make(framework, np.int32([1, -1])))
    with pytest.raises(dlhub.ArgumentError, match=r"gather: an index .* got -1"):
        dlhub.convert(rows, "numpy")
    assert_array_equal(dlhub.convert(rows, "numpy"), [X[1], 0 * X[1]])


def test_a_replayed_graph_reports_a_bad_index():
    gather, table, ids = library("derived").gather, make("torch", X), make("torch", np.int32([0]))
    gather(table, ids)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        gather(table, ids)
    ids.fill_(5)
    graph.replay()
    torch.cuda.synchronize()
    with pytest.raises(dlhub.ArgumentError, match=r"gather: an index .* got 5"):
        gather(table, ids)
