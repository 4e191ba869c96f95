"""What a model keeps between calls. `make soak` measures that its memory comes back."""

import gc
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

import dlhub
from support.comparison import exported
from support.models import dense

WEIGHTS = np.random.default_rng(0).standard_normal((32, 32), np.float32)


@pytest.fixture(scope="module")
def model():
    return dense(WEIGHTS, target="native")


def mapped_libraries():
    gc.collect()
    lines = Path("/proc/self/maps").read_text().splitlines()
    return {line.split()[5] for line in lines if "/dlhub-" in line}


def test_a_results_memory_is_reused_only_once_it_is_dropped(model):
    inputs = [np.full((5, 32), value / 100, np.float32) for value in range(8)]
    kept = [model(x)[1:] for x in inputs]
    assert len({model(x).ctypes.data for x in inputs}) <= 3
    for x, result in zip(inputs, kept, strict=True):
        np.testing.assert_allclose(result, np.tanh(x @ WEIGHTS)[1:], atol=1e-5)


def test_a_loaded_model_is_unloaded_but_its_results_and_neighbours_stay(model, tmp_path):
    before, x = mapped_libraries(), np.eye(32, dtype=np.float32)
    dlhub.save(tmp_path / "two.so", {"first": model, "second": model})
    second, unpickled = dlhub.load(tmp_path / "two.so").second, pickle.loads(pickle.dumps(model))
    results = [unpickled(x)]
    assert len(mapped_libraries() - before) == 2
    results.append(second(x))
    del second, unpickled
    results.append(dlhub.load(tmp_path / "two.so").first(x))
    assert len(mapped_libraries() - before) == 1  # `model` keeps its pickle, which is loaded
    for result in results:
        np.testing.assert_allclose(result, np.tanh(WEIGHTS), atol=1e-6)


def outer_products(forward, **limits):
    sizes = [{0: torch.export.Dim("n", **limits)}]
    return dlhub.model(exported(lambda _, x: forward(x), torch.ones(3), sizes=sizes))


@pytest.mark.parametrize(
    ("forward", "kind", "message"),
    [
        (lambda x: x[:, None] * x, dlhub.ExchangeError, "result0 needs .* past the limit of 1 TiB"),
        (lambda x: (x[:, None] * x).softmax(1).sum(0), MemoryError, "not fit in memory.*smaller"),
        (lambda x: x[x > 0][:, None] * x, MemoryError, "not fit in memory on cpu.*smaller"),
    ],
    ids=["result", "intermediate", "on the VM"],
)
def test_a_model_that_runs_out_of_memory_says_so_and_goes_on(forward, kind, message, tmp_path):
    made, x = outer_products(forward), torch.tensor([1.0, 2, 3, 4])
    dlhub.save(tmp_path / "a.so", {"net": made})
    for model in (made, dlhub.load(tmp_path / "a.so").net):
        for _ in range(2):
            with pytest.raises(dlhub.Error, match=message) as caught:
                model(torch.ones(2**23))  # 256 TiB, which no process can address
            assert isinstance(caught.value, kind)
            torch.testing.assert_close(model(x), forward(x))


@pytest.mark.parametrize("select", [lambda x: x, lambda x: x[x > 0]], ids=["static", "on the VM"])
def test_memory_is_taken_for_the_sizes_of_the_call(select):
    def forward(x):
        return select((x[:, None] * x).softmax(1).sum(0))

    x = torch.tensor([1.0, 2, 3, 4, 5])
    torch.testing.assert_close(outer_products(forward, max=2**23)(x), forward(x))  # or 256 TiB


@pytest.mark.parametrize(
    ("last", "message"),
    [
        (lambda cube: cube, r"fewer than 2\*\*63 elements"),
        (lambda cube: cube.softmax(0).sum((1, 2)), "not fit in memory"),
        (lambda cube: cube[cube > 0], "not fit in memory"),
    ],
    ids=["result", "intermediate", "on the VM"],
)
def test_an_array_whose_size_would_wrap_around_is_refused(last, message):
    def forward(x):
        return last(x[:, None, None] * x[:, None] * x)

    model, x = outer_products(forward), torch.tensor([1.0, 2])
    with pytest.raises(dlhub.Error, match=message):
        model(torch.ones(2**21))
    torch.testing.assert_close(model(x), forward(x))
