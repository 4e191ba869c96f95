"""Random programs under `jit`: values against NumPy's, and gradients against torch's."""

import os

import numpy as np
import pytest
import torch

import dlhub
from oracle.numpy_programs import function, program

COUNT = int(os.environ.get("DLHUB_TEST_FUNCTIONS", "4"))


def gradients(f, arrays):
    """Of a weighted sum of every result."""
    x, y, ids = map(torch.tensor, arrays)
    results = f(x.requires_grad_(), y.requires_grad_(), ids)
    weights = (torch.arange(r.numel(), dtype=r.dtype).cos().reshape(r.shape) for r in results)
    loss = sum((r * w).sum() for r, w in zip(results, weights, strict=True))
    return torch.autograd.grad(loss, (x, y), materialize_grads=True)


@pytest.mark.parametrize("seed", range(COUNT))
def test_a_random_function(seed):
    source, arrays = program(seed)
    print(source, [each.shape for each in arrays])
    kernel = dlhub.jit(function(source, np))
    try:
        found = kernel(*arrays)
    except dlhub.ArgumentError as error:
        # A write through a reshape is refused where NumPy's answer depends on the layout.
        if "depends on the layout" in str(error):
            return
        raise
    for result, wanted in zip(found, function(source, np)(*arrays), strict=True):
        np.testing.assert_allclose(result, wanted, rtol=1e-10, atol=1e-10, strict=True)
    # torch keeps what it needs for a gradient, whatever is written over it.
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
        wanted = gradients(function(source, torch), arrays)
    torch.testing.assert_close(gradients(kernel, arrays), wanted, rtol=1e-9, atol=1e-9)
