"""Code for a GPU comes back from the disk cache with all that a launch needs."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from stand_in.frameworks import torchlike

import dlhub
from dlhub._compiler import compile as route
from support.models import dense

X = np.arange(6, dtype=np.float32).reshape(2, 3) / 10
CASES = {
    "kernel": (lambda: dlhub.kernel(lambda x: x * 2), 2 * X),
    "model": (lambda: dense(*[np.eye(3, dtype="f")] * 2), np.tanh(np.tanh(X))),
}


@pytest.mark.parametrize("name", CASES)
def test_it_is_compiled_once_for_every_device(name, cache_folder, monkeypatch):
    make, expected = CASES[name]
    assert_allclose(make()(torchlike.array(X)).get(), expected, rtol=1e-5)
    monkeypatch.delattr(route, "lower")
    for device in range(2):
        route.forget_builds()
        assert_allclose(make()(torchlike.array(X, device)).get(), expected, rtol=1e-5)
