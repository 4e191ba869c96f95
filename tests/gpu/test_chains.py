"""Chains of reductions in several tiles, against torch in float64."""

import numpy as np
import pytest
import torch
from gpu.test_kernels import on_gpu
from numpy.testing import assert_allclose

import dlhub
from dlhub._compiler.cuda.rules import chains
from support.chains import MASKS, masked, random_arrays, softmax

pytestmark = pytest.mark.gpu


def _across_rows(q, k):
    """Its last product reduces across the rows, as the gradient of attention's values does."""
    return softmax(masked(MASKS["causal"], q @ k.mT)).mT @ q


def test_tiles_of_rows_and_of_heads(monkeypatch):
    monkeypatch.setattr(chains, "ELEMENTS", 100)
    monkeypatch.setattr(chains, "ROWS", 25)
    kernel = dlhub.jit(_across_rows)
    for heads, rows, columns in [(2, 60, 33), (7, 11, 9), (3, 4, 70)]:
        arrays = random_arrays((heads, rows, 5), (heads, columns, 5))
        expected = _across_rows(*(torch.tensor(x.astype(np.float64)) for x in arrays))
        assert_allclose(on_gpu(kernel, *arrays), expected, atol=1e-4)
