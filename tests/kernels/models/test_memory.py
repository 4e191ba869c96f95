"""What a model keeps between calls. `make soak` measures that its memory comes back."""

import gc
import pickle
from pathlib import Path

import numpy as np
import pytest

import dlhub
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
