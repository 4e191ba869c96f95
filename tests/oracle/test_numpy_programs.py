"""Random programs under `jit`: values against NumPy's, and gradients against torch's."""

import os

import numpy as np
import pytest
import torch

import dlhub
from oracle.numpy_programs import function, gradients, gradients_in_torch, program

COUNT = int(os.environ.get("DLHUB_TEST_FUNCTIONS", "4"))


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
    wanted = gradients_in_torch(source, arrays)
    torch.testing.assert_close(gradients(kernel, arrays), wanted, rtol=1e-9, atol=1e-9)
